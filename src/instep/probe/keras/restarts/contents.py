"""Loads a checkpoint as Keras and TensorFlow do, wherever in it the script has put the model."""

from __future__ import annotations

import functools
import importlib
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from instep.probe import checkpoints
from instep.probe.keras.adapter.variables import inner
from instep.probe.keras.patches import module

Kind = Literal["model", "weights", "other"]  # a whole model with its architecture; weights alone; none of Keras's


def kind_of(path: Path) -> Kind:
    """Raises an error if the file is damaged."""
    with path.open("rb") as file:
        start = file.read(len(checkpoints.HDF5_MARK))
    if start == checkpoints.HDF5_MARK:
        with importlib.import_module("h5py").File(path, "r") as content:  # Keras has saved with it
            return "model" if "model_config" in content.attrs else "weights"
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():  # as when several ranks write it at once
                raise zipfile.BadZipFile(f"its {damaged} is damaged")
            return "model" if "config.json" in archive.namelist() else "other"
    name = Path(checkpoints.for_loading(str(path)))
    if (name / "saved_model.pb").exists():  # without Keras's part it is an export, whose function may be any
        return "model" if (name / "keras_metadata.pb").exists() else "other"
    if not any(path.parent.glob(f"{path.stem}.data-*")):
        return "other"
    reader = module("tensorflow").train.load_checkpoint(str(name))
    for key, dtype in reader.get_variable_to_dtype_map().items():  # the index may be whole, and the data not
        if dtype.is_floating:
            reader.get_tensor(key)
    return "weights" if reader.has_tensor("_CHECKPOINTABLE_OBJECT_GRAPH") else "other"


def rebuilt(package: Any, path: Path, owners: list[Any], model: Any) -> Any:
    """The model as `load_model` gives it, or None if the file is of none of its owners. Raises what Keras raises."""
    classes = {type(layer) for owner in owners for layer in owner._flatten_layers()}
    own = {kind.__name__: kind for kind in classes if kind.__module__.partition(".")[0] != package.__name__}
    # Unpacking its code is safe: the script itself wrote it.
    loaded = package.models.load_model(checkpoints.for_loading(str(path)), own, compile=False, safe_mode=False)
    if not any(_built_alike(loaded, owner) for owner in owners):
        return None
    return next((layer for layer in loaded._flatten_layers() if _built_alike(layer, model)), None)


def _built_alike(one: Any, other: Any) -> bool:
    """The name tells a model from one that shares its layers, and has a softmax on top."""
    shapes = [sorted(tuple(weight.shape) for weight in each.weights) for each in (one, other)]
    return bool(one.name == other.name and shapes[0] == shapes[1])


def loadings(path: Path, owners: list[Any], model: Any) -> Iterator[list[str]]:
    """Loads the model's weights in each way that the file allows, and yields the names of those that it lacks."""
    fresh = model.get_weights()
    if path.suffix == ".index":
        ways = _restorations(str(path.with_suffix("")), model)
    else:
        ways = [(functools.partial(one.load_weights, str(path)), []) for one in owners if hasattr(one, "load_weights")]
    for load, lacking in ways:
        try:
            load()
        except Exception:  # another model's, of which some tensors may have been loaded
            pass
        else:
            yield lacking
        model.set_weights(fresh)


def _restorations(prefix: str, model: Any) -> list[tuple[Callable[[], None], list[str]]]:
    """A script may give `tf.train.Checkpoint` the model under any name, or just a list of its variables."""
    tf = module("tensorflow")
    nodes = module("tensorflow.python.checkpoint.checkpoint").object_metadata(prefix).nodes
    shapes = tf.train.load_checkpoint(prefix).get_variable_to_shape_map()
    trained = {id(inner(weight)) for weight in model.trainable_weights}
    lists = (list(model.weights), list(model.trainable_weights))
    ways: list[tuple[Callable[[], None], list[str]]] = []
    for holder in (model, *map(tf.__internal__.tracking.wrap, lists)):
        for node, route in _routes(nodes).items():
            fits = _fits(holder, node, nodes, shapes, set())
            if all(fits.values()) and 2 * len(fits.keys() & trained) >= max(len(trained), 1):
                lacking = [getattr(one, "path", one.name) for one in model.weights if id(inner(one)) not in fits]
                ways.append((functools.partial(_restore, prefix, route, holder, model), lacking))
        if ways:
            break
    return ways


def _restore(prefix: str, route: tuple[str, ...], holder: Any, model: Any) -> None:
    tf = module("tensorflow")
    for name in reversed(route):
        holder, child = tf.__internal__.tracking.AutoTrackable(), holder
        holder._track_trackable(child, name)
    tf.train.Checkpoint(holder).read(prefix).expect_partial()
    for layer in model._flatten_layers():  # as `load_weights` does; Normalization keeps copies of its weights
        getattr(layer, "finalize_state", lambda: None)()


def _routes(nodes: Any) -> dict[int, tuple[str, ...]]:
    """The names that lead from the checkpoint's root to each object in it."""
    routes: dict[int, tuple[str, ...]] = {0: ()}
    queue = [0]
    for node in queue:
        for child in nodes[node].children:
            if child.node_id not in routes:
                routes[child.node_id] = (*routes[node], child.local_name)
                queue.append(child.node_id)
    return routes


def _fits(trackable: Any, node: int, nodes: Any, shapes: dict[str, list[int]], seen: set[int]) -> dict[int, bool]:
    """The variables, by id, that TensorFlow would fill if it took that node for this object; and if the shape fits."""
    seen.add(node)
    if hasattr(trackable, "assign"):
        held = [shapes.get(each.checkpoint_key) for each in nodes[node].attributes]
        return {id(inner(trackable)): list(trackable.shape) in held}
    fits: dict[int, bool] = {}
    own = module("tensorflow").train.TrackableView.children(trackable) if nodes[node].children else {}
    for child in nodes[node].children:
        if child.local_name in own and child.node_id not in seen:
            fits |= _fits(own[child.local_name], child.node_id, nodes, shapes, seen)
    return fits
