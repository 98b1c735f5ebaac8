"""Finds a model's tensors in a checkpoint, however the script has nested and prefixed them."""

from __future__ import annotations

import collections
import contextlib
import importlib
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from instep.probe import checkpoints
from instep.probe.torch.adapter.models import WRAPPED_AS
from instep.probe.torch.restarts import dcp_folders, zero_folders
from instep.probe.torch.restarts.stored import mapped
from instep.records.folders import TrainingFolder

WRAPPERS = ("module", "_orig_mod")
# PEFT saves an adapter's tensors without the adapter's name.
_SILENT = {*WRAPPERS, *WRAPPED_AS, "default"}


class State(NamedTuple):
    prefix: str
    values: dict[str, Any]  # by the model's names
    wrapped: bool  # the file's names are a wrapper's


def newest_first(files: TrainingFolder) -> list[Path]:
    """One file for each checkpoint that is known to have several. The order is the same on every rank."""
    paths = reversed(checkpoints.find(files))
    return list(dict.fromkeys(zero_folders.first_file(path) for path in paths if path.suffix != ".distcp"))


def load(path: Path) -> Any:
    """The content, or None for a file that torch didn't write. Unpickling is safe: the script itself wrote it."""
    if path.name == ".metadata":
        return dcp_folders.load(path.parent)
    if zero_folders.is_partitioned(path):
        return zero_folders.load(path)
    with path.open("rb") as file:
        start = file.read(16)
    if start[8:9] == b"{":
        parts = sorted(path.parent.glob("*-of-*.safetensors")) if "-of-" in path.name else [path]
        load_file = importlib.import_module("safetensors.torch").load_file
        return {name: tensor for part in parts for name, tensor in load_file(part).items()}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = [name.partition("/")[2] for name in archive.namelist()]
        if "data.pkl" not in names or "constants.pkl" in names:  # NumPy's, or TorchScript
            return None
    elif start.startswith(b"\x80") and b"\x8a\nl\xfc\x9cF\xf9 j" not in start:  # torch's old format has this mark
        with contextlib.suppress(Exception):  # it may be no checkpoint at all
            return pickle.loads(path.read_bytes())
        return None
    return mapped(path)


def flattened(content: Any, path: tuple[str, ...] = (), depth: int = 5) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(content, nn.Module):
        yield path, content
    elif depth and isinstance(content, Mapping | list | tuple) and path[-1:] != ("_extra_state",):
        for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from flattened(value, (*path, *str(key).split(".")), depth - 1)
    else:
        yield path, content


def states_in(content: Any, model: nn.Module) -> Iterator[State]:
    """For a model that this rank holds whole."""
    own = model.state_dict()
    trained = {name for name, tensor in model.named_parameters() if tensor.requires_grad}

    def fits(name: str, value: Any) -> bool:
        return getattr(value, "shape", None) == getattr(own[name], "shape", None)

    return states_named(content, {name: name for name in own}, trained, fits)


def states_named(
    content: Any, names: Mapping[str, str], trained: set[str], fits: Callable[[str, Any], bool]
) -> Iterator[State]:
    """Each state dict that has at least half of the trained tensors. `names` has a tensor's for each of its keys."""
    wanted = {_plain(key.split(".")): key for key in names}
    by_prefix: dict[tuple[str, ...], dict[str, Any]] = collections.defaultdict(dict)
    wrapped, foreign = set(), set()
    for path, value in flattened(content):
        plain = _plain(path)
        for cut in range(len(plain)):
            if not (key := wanted.get(plain[cut:])):
                continue
            if fits(names[key], value):
                by_prefix[plain[:cut]][names[key]] = value
                if any(path.count(part) > key.split(".").count(part) for part in WRAPPERS):
                    wrapped.add(plain[:cut])
            elif names[key] in trained:  # another model, whose layers have the same names
                foreign.add(plain[:cut])
    trained_keys = {_plain(name.split(".")) for name in trained}
    for prefix, state in by_prefix.items():
        held = sum(_plain(name.split(".")) in trained_keys for name in state)
        if 2 * held >= len(trained_keys) and prefix not in foreign:
            yield State(".".join(prefix), state, prefix in wrapped)


def _plain(path: Any) -> tuple[str, ...]:
    return tuple(part for part in path if part not in _SILENT)
