"""Records what a restarted training must carry on with: samples, rates, weights and the optimizer's state."""

from __future__ import annotations

import collections
import shutil
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils import data
from torch.utils.data import dataloader

from instep.library.ranks import gather
from instep.probe import checkpoints
from instep.probe.checkpoints import Sketches, Turn
from instep.probe.hooks import wrap
from instep.probe.session import Session
from instep.probe.torch import fingerprints, generators
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.compilers import untraced
from instep.probe.torch.restarts import calls
from instep.probe.torch.sketches import Sketcher
from instep.probe.turns import Turns

_DETAILED_TURNS = 4
_EVERY_SAVE_UP_TO = 8  # later on, only the 16th, 32nd and so on get a snapshot


class Progress:
    def __init__(self, session: Session, models: Models) -> None:
        self._plan, self._recorder, self._models = session.plan, session.recorder, models
        self._steps = Turns()
        self._turns = self._depth = self._saves = 0
        self._detailed_until = _DETAILED_TURNS
        self._known: set[int] = set()  # optimizers
        self._turn = Turn(0, True, [], [], 0)
        self._delivered: tuple[list[int], list[int]] = ([], [])  # the last batch's indices and labels
        self._ordered: weakref.WeakKeyDictionary[Any, collections.deque[Any]] = weakref.WeakKeyDictionary()
        self._schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._files: dict[Path, tuple[int, int]] = {}
        self._snapshots: list[int] = []

    def forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Draws inside a model follow from its input, so dropout is the same whether or not its state was saved."""
        rows, _ = fingerprints.of_rows((args, kwargs))
        turn = self._turn
        turn.inputs.append(fingerprints.of(rows))
        turn.indices += self._delivered[0]
        turn.labels += self._delivered[1]
        with calls.seeded(fingerprints.of(turn.inputs)):
            before = generators.marks()
            output = calls.run(module, args, kwargs)
            turn.drew = turn.drew or generators.marks() != before
        return output

    def order(self, original: Any, iterator: Any) -> Any:
        indices = original(iterator)
        self._ordered.setdefault(iterator, collections.deque()).append(indices)
        return indices

    def forget_orders(self, original: Any, iterator: Any, *args: Any, **kwargs: Any) -> None:
        self._ordered.pop(iterator, None)
        original(iterator, *args, **kwargs)

    def deliver(self, original: Any, iterator: Any) -> Any:
        batch = original(iterator)
        indices, dataset = (self._ordered.get(iterator) or collections.deque([None])).popleft(), iterator._dataset
        self._delivered = ([], [])
        if isinstance(indices, list) and not isinstance(dataset, data.IterableDataset):
            while isinstance(dataset, data.Subset):
                indices, dataset = [int(dataset.indices[index]) for index in indices], dataset.dataset
            whole = [tensor for tensor in fingerprints.tensors_in(batch) if not tensor.is_floating_point()]
            self._delivered = ([fingerprints.of(list(indices))], [fingerprints.of(tensor) for tensor in whole])
        return batch

    def add_scheduler(self, original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        self._schedulers.add(scheduler)
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            self._recorder.facts.rate_follows_metric = True

    def before_step(self, optimizer: Any, *_: Any) -> None:
        self._depth += 1
        if self._depth > 1:  # ZeRO and other wrappers call an inner optimizer
            return
        turn = self._turn
        turn.step, turn.first = self._steps.take(id(optimizer)), id(optimizer) not in self._known
        self._known.add(id(optimizer))
        turn.schedulers = sorted(int(scheduler.last_epoch) for scheduler in self._schedulers)
        turn.generators = fingerprints.of(list(generators.marks().values()))
        turn.lr = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        if self._plan.restart == "unbroken" and not self._recorder.facts.unsupported:
            # The first exchange waits until every rank has saved; the second, until the files are copied.
            gather(None)
            turn.saved = gather(self._new_checkpoints() if self._recorder.rank == 0 else None)[0]
        if turn.saved:
            self._detailed_until = self._turns + _DETAILED_TURNS
        if self._turns < self._detailed_until:
            _record_state(turn, getattr(optimizer, "optim", optimizer), self._models)

    def after_step(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            checkpoints.append(self._plan.files, self._recorder.rank, self._turn)
            self._turns += 1
            self._turn = Turn(0, False, [], [], 0)

    def _new_checkpoints(self) -> list[str]:
        files = self._plan.files
        before, self._files = self._files, checkpoints.find(files)
        new = [path for path, state in self._files.items() if before.get(path) != state]
        if not new or not self._turns:
            return []
        if self._steps.step >= self._plan.snapshots_after:
            self._saves += 1
            if self._saves <= _EVERY_SAVE_UP_TO or self._saves.bit_count() == 1:
                checkpoints.take_snapshot(files, self._turns)
                self._snapshots.append(self._turns)
            if len(self._snapshots) > 3:  # the first and the last two stay
                shutil.rmtree(checkpoints.snapshot(files, self._snapshots.pop(1)).root)
        return [checkpoints.as_seen(files, path) for path in sorted(new, key=lambda path: -self._files[path][1])]


def _record_state(turn: Turn, optimizer: Any, models: Models) -> None:
    held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    models.name_all(held)
    weights = {models.name_of(tensor) or f"parameter {place}": tensor for place, tensor in enumerate(held)}
    state = {
        f"{name}:{key}": torch.as_tensor(value)
        for name, tensor in weights.items()
        for key, value in optimizer.state.get(tensor, {}).items()
        if isinstance(value, torch.Tensor | int | float)
    }
    turn.weights, turn.optimizer, turn.buffers = _sketch(weights), _sketch(state), _sketch(_saved_buffers(held, models))


def _saved_buffers(held: list[torch.Tensor], models: Models) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}".lstrip("."): tensor
        for model in sorted(map(calls.unwrapped, models.owners(held)), key=lambda model: type(model).__name__)
        for path, part in model.named_modules()
        for name, tensor in part.named_buffers(recurse=False)
        if name not in part._non_persistent_buffers_set
    }


def _sketch(tensors: dict[str, torch.Tensor]) -> Sketches:
    sketcher = Sketcher()
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for name, tensor in tensors.items():
            if not nn.parameter.is_lazy(tensor):
                sketcher.add(name, tensor.nan_to_num(torch.nan, 0, 0) if tensor.numel() == 1 else tensor)
        return sketcher.values()


def install(session: Session, models: Models) -> None:
    progress = Progress(session, models)
    calls.intercept(progress.forward)
    wrap(dataloader._BaseDataLoaderIter, "_next_index", progress.order)
    wrap(dataloader._BaseDataLoaderIter, "_reset", progress.forget_orders)
    wrap(dataloader._BaseDataLoaderIter, "__next__", progress.deliver)
    for kind in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
        wrap(kind, "__init__", progress.add_scheduler)
    register_optimizer_step_pre_hook(untraced(progress.before_step))
    register_optimizer_step_post_hook(untraced(progress.after_step))
