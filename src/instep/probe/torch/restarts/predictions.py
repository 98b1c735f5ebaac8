"""A model's predictions whenever the script saves it, and those of each checkpoint in a fresh process."""

from __future__ import annotations

import contextlib
import copy
import importlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from instep.library import models as modes
from instep.probe import checkpoints
from instep.probe.checkpoints import Prediction
from instep.probe.hooks import wrap
from instep.probe.session import Session
from instep.probe.torch import fingerprints
from instep.probe.torch.adapter.group import Group
from instep.probe.torch.restarts import calls, contents
from instep.probe.torch.sketches import Sketcher
from instep.records.folders import TrainingFolder

_MOST_FILES = 16  # of the newest, that are opened
_MOST_STATES = 4  # of them that hold the model, and are tried


class Saving:
    """In the run that writes the checkpoints. What is saved is what a model held at one of these moments."""

    def __init__(self, session: Session, group: Group) -> None:
        self._files, self._recorder, self._group = session.files, session.recorder, group
        self._models: list[nn.Module] = []
        self._batches: list[Any] = []
        self._last: dict[int, int] = {}  # by model: the step of its latest prediction
        self._busy = False

    def forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        model = calls.unwrapped(module)
        if not self._recorder.steps and model not in self._models:
            self._group.declare()
            device = next(model.parameters()).device
            inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), (args, kwargs))
            autocast = (device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type))
            with contextlib.suppress(Exception), self._quietly():  # inputs that can't be pickled: it isn't judged
                torch.save((inputs, autocast), self._files.data("inputs", self._recorder.rank, len(self._models)))
            self._models.append(model)
            self._batches.append((inputs, autocast))
        return calls.run(module, args, kwargs)

    def state_dict(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self.predict(module)
        with self._quietly():
            return original(module, *args, **kwargs)

    def save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.predict()
        return original(*args, **kwargs)

    def predict(self, saved: nn.Module | None = None) -> None:
        this = self._recorder
        if self._busy or not this.steps or threading.current_thread() is not threading.main_thread():
            return
        parts = list(saved.modules()) if saved is not None else []
        for number, (model, batch) in enumerate(zip(self._models, self._batches, strict=True)):
            # A sharded model needs all ranks, and only its `state_dict` is sure to be called by all.
            own = [model] if model in parts or not modes.are_sharded([model]) else []
            for each in own + [part for part in parts if part is not model and _built_alike(part, model)]:  # an EMA
                if self._last.get(id(each)) != this.steps or each in parts:
                    self._last[id(each)] = this.steps
                    with self._quietly():
                        checkpoints.append(self._files, this.rank, _predict(number, each, batch, this.steps))

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        before, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = before


class Reloading:
    """In the fresh process. The script builds each model as ever; at its first call the checkpoints are tried on it."""

    def __init__(self, session: Session, group: Group) -> None:
        self._files, self._recorder, self._group = session.files, session.recorder, group
        self._source = TrainingFolder(Path(session.plan.saved_by))
        self._models: list[nn.Module] = []

    def forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        model = calls.unwrapped(module)
        if not self._recorder.steps and model not in self._models:
            self._group.declare()
            rank, number = self._recorder.rank, len(self._models)
            self._models.append(model)
            with contextlib.suppress(FileNotFoundError, RuntimeError):  # the other run could not keep its inputs
                batch = torch.load(self._source.data("inputs", rank, number), weights_only=False)
                for prediction in self._tried(number, model, batch):
                    checkpoints.append(self._files, rank, prediction)
        return calls.run(module, args, kwargs)

    def _tried(self, number: int, model: nn.Module, batch: Any) -> Iterator[Prediction]:
        fresh, holders = copy.deepcopy(model.state_dict()), 0
        # In one order on every rank, which is the newest first.
        for path in [path for path in reversed(checkpoints.find(self._source)) if path.suffix != ".distcp"][
            :_MOST_FILES
        ]:
            file = checkpoints.as_seen(self._source, path)
            try:
                content = contents.load(path)
            except Exception as error:
                yield Prediction(-1, "", 0, error=f"{type(error).__name__}: {error}", file=file)
                continue
            whole = [calls.unwrapped(value) for _, value in contents.flattened(content) if isinstance(value, nn.Module)]
            found = [_predict(number, each.to(batch[1][0]), batch) for each in whole if _built_alike(each, model)]
            for state, wrapped in contents.states_in(content, model):
                if not any(hasattr(value, "placements") for value in state.values()):  # not just one rank's shards
                    found.append(replace(_loaded(number, model, batch, state, fresh), wrapped=wrapped))
            yield from (replace(prediction, file=file) for prediction in found)
            if (holders := holders + bool(found)) == _MOST_STATES:
                break
        model.load_state_dict(fresh)


def _built_alike(one: nn.Module, other: nn.Module) -> bool:
    if type(one) is not type(other):
        return False
    return [tensor.shape for tensor in one.parameters()] == [tensor.shape for tensor in other.parameters()]


def _loaded(number: int, model: nn.Module, batch: Any, state: dict[str, Any], fresh: dict[str, Any]) -> Prediction:
    for name, value in state.items():
        if hasattr(own := fresh[name], "placements"):
            distribute = importlib.import_module("torch.distributed.tensor").distribute_tensor
            state[name] = distribute(value, own.device_mesh, own.placements, src_data_rank=None)
    model.load_state_dict(fresh)
    model.load_state_dict(state, strict=False)
    tensors = model.state_dict(keep_vars=True)
    filled = {id(tensors[name]) for name in state}  # a tied weight is saved under one of its names
    frozen = {id(tensor) for tensor in model.parameters() if not tensor.requires_grad}
    missing = [name for name, tensor in tensors.items() if id(tensor) not in filled | frozen]
    rounded = any(getattr(value, "itemsize", 8) < getattr(fresh[name], "itemsize", 0) for name, value in state.items())
    return replace(_predict(number, model, batch), missing=missing, rounded=rounded)


def _predict(number: int, model: nn.Module, batch: Any, step: int = 0) -> Prediction:
    (args, kwargs), autocast = tree_map_only(torch.Tensor, torch.clone, batch[0]), batch[1]
    prediction = Prediction(number, type(model).__name__, step)
    sketcher = Sketcher()
    try:
        with calls.seeded(0), modes.evaluating([model]), torch.autocast(*autocast, cache_enabled=False):
            output = calls.run(model, args, kwargs)
    except Exception as error:
        return replace(prediction, error=f"{type(error).__name__}: {error}")
    with torch.no_grad(), torch.autocast(autocast[0], enabled=False):
        for place, tensor in enumerate(model.parameters()):
            sketcher.add(str(place), tensor, into="weights")
        for place, tensor in enumerate(fingerprints.tensors_in(output)):
            # Masked logits are infinite, or nearly so, and would drown the rest.
            sketcher.add(str(place), tensor.masked_fill(tensor.float().abs() > 1e30, 0), into="outputs")
        found = sketcher.values()
    return replace(prediction, weights=found["weights"], outputs=found.get("outputs", []))


def install(session: Session, group: Group) -> None:
    if session.plan.restart == "reloading":
        calls.intercept(Reloading(session, group).forward)
        return
    saving = Saving(session, group)
    calls.intercept(saving.forward)
    wrap(nn.Module, "state_dict", saving.state_dict)
    wrap(torch, "save", saving.save)
    session.before_end.append(saving.predict)
