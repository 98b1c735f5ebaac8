"""In the fresh process, for models that each rank holds whole: the checkpoints are tried at a model's first call."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from instep.probe import checkpoints
from instep.probe.checkpoints import MOST_FILES, MOST_STATES, Prediction
from instep.probe.session import Session
from instep.probe.torch.adapter.group import Group
from instep.probe.torch.restarts import calls, contents
from instep.probe.torch.restarts.predictions import built_alike, predict
from instep.probe.torch.restarts.stored import Stored
from instep.records.folders import TrainingFolder


class Reloading:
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
        # Each rank may write files of its own.
        for path in contents.newest_first(self._source)[: MOST_FILES * self._recorder.world]:
            file = checkpoints.as_seen(self._source, path)
            try:
                content = contents.load(path)
            except Exception as error:
                yield Prediction(-1, "", 0, error=f"{type(error).__name__}: {error}", file=file)
                continue
            whole = [calls.unwrapped(value) for _, value in contents.flattened(content) if isinstance(value, nn.Module)]
            found = [predict(number, each.to(batch[1][0]), batch) for each in whole if built_alike(each, model)]
            for state in contents.states_in(content, model):
                found.append(replace(_loaded(number, model, batch, state.values, fresh), wrapped=state.wrapped))
            yield from (replace(prediction, file=file) for prediction in found)
            if (holders := holders + bool(found)) == MOST_STATES:
                break
        model.load_state_dict(fresh)


def _loaded(number: int, model: nn.Module, batch: Any, state: dict[str, Any], fresh: dict[str, Any]) -> Prediction:
    state = {name: value.whole() if isinstance(value, Stored) else value for name, value in state.items()}
    model.load_state_dict(fresh)
    model.load_state_dict(state, strict=False)
    tensors = model.state_dict(keep_vars=True)
    filled = {id(tensors[name]) for name in state}  # a tied weight is saved under one of its names
    frozen = {id(tensor) for tensor in model.parameters() if not tensor.requires_grad}
    missing = [name for name, tensor in tensors.items() if id(tensor) not in filled | frozen]
    rounded = any(getattr(value, "itemsize", 8) < getattr(fresh[name], "itemsize", 0) for name, value in state.items())
    return replace(predict(number, model, batch), missing=missing, rounded=rounded)
