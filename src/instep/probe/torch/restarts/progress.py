"""Records what a restarted training must carry on with: samples, rates, weights and the optimizer's state."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data
from torch.utils.data import dataloader

from instep.library.ranks import gather
from instep.probe import checkpoints
from instep.probe.checkpoints import DETAILED_TURNS, Sketches, Turn
from instep.probe.hooks import wrap, wrap_once_imported
from instep.probe.session import Session
from instep.probe.snapshots import Snapshots
from instep.probe.torch import fingerprints, generators
from instep.probe.torch.adapter.holdings import Weight
from instep.probe.torch.adapter.models import plain_name
from instep.probe.torch.events import TrialsEnded, Update, Updated
from instep.probe.torch.placements import Shard
from instep.probe.torch.restarts import calls
from instep.probe.torch.restarts.layout import Layout, place_of
from instep.probe.torch.sketches import Sketcher
from instep.probe.turns import Turns


class Progress:
    def __init__(self, session: Session, layout: Layout) -> None:
        self._plan, self._recorder, self._layout = session.plan, session.recorder, layout
        self._steps = Turns()
        self._turns = 0
        self._detailed_until, self._detailed_step = DETAILED_TURNS, 0
        self._known: set[int] = set()  # optimizers
        self._turn = Turn(0, True, [], [], 0)
        self._has_begun = False  # the turn's update, which an engine may make portion by portion
        self._statistics: dict[tuple[int, str], torch.Tensor] = {}  # by layer and name, before the turn's calls
        self._delivered: tuple[list[int], list[int]] = ([], [])  # the last batch's indices and labels
        self._ordered: weakref.WeakKeyDictionary[Any, collections.deque[Any]] = weakref.WeakKeyDictionary()
        self._schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._snapshots = Snapshots(session.plan)
        session.events.on(TrialsEnded, self._forget_calls)
        session.events.on(Update, self._update)
        session.events.on(Updated, self._updated)

    def forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Draws inside a model follow from its input, so dropout is the same whether or not its state was saved."""
        inputs: Any = (args, kwargs)
        if self._layout.is_piped:  # an earlier stage's output is no sample
            inputs = [tensor for tensor in fingerprints.tensors_in(inputs) if not tensor.requires_grad]
        turn = self._turn
        turn.inputs.append(fingerprints.of(fingerprints.of_rows(inputs).marks))
        turn.indices += self._delivered[0]
        turn.labels += self._delivered[1]
        self._keep_statistics(module)
        with calls.seeded(fingerprints.of(turn.inputs)):
            before = generators.marks()
            output = calls.run(module, args, kwargs)
            turn.drew = turn.drew or generators.marks() != before
        return output

    def _keep_statistics(self, module: nn.Module) -> None:
        """A checkpoint may hold any rank's, which could not be told once this rank's batch is mixed in."""
        for layer in module.modules():
            if isinstance(layer, nn.modules.batchnorm._NormBase):
                for name, tensor in layer.named_buffers(recurse=False):
                    if (id(layer), name) not in self._statistics and not nn.parameter.is_lazy(tensor):
                        self._statistics[id(layer), name] = tensor.detach().clone()

    def _forget_calls(self, _: TrialsEnded) -> None:
        self._turn.inputs, self._turn.indices, self._turn.labels = [], [], []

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

    def _update(self, event: Update) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._begin(event.number)
        if self._turns < self._detailed_until or self._turn.step == self._detailed_step:
            self._record_state(getattr(event.optimizer, "optim", event.optimizer))

    def _begin(self, optimizer: int) -> None:
        turn = self._turn
        turn.step, turn.first = self._steps.take(optimizer), optimizer not in self._known
        self._known.add(optimizer)
        turn.schedulers = sorted(int(scheduler.last_epoch) for scheduler in self._schedulers)
        turn.generators = fingerprints.of(list(generators.marks().values()))
        # Once a step, as the stages of a pipeline need not have as many optimizers each.
        if self._plan.restart == "unbroken" and self._steps.is_first and not self._recorder.facts.unsupported:
            # The first exchange waits until every rank has saved; the second, until the files are copied.
            gather(None)
            is_chief = self._recorder.rank == 0
            turn.saved = gather(self._snapshots.new_checkpoints(self._turns, turn.step) if is_chief else None)[0]
        if turn.saved:
            self._detailed_until, self._detailed_step = self._turns + DETAILED_TURNS, turn.step

    def _updated(self, event: Updated) -> None:
        self._turn.lr = event.lr
        checkpoints.append(self._plan.files, self._recorder.rank, self._turn)
        self._turns += 1
        self._turn, self._has_begun, self._statistics = Turn(0, False, [], [], 0), False, {}

    def _record_state(self, optimizer: Any) -> None:
        turn, weights = self._turn, self._layout.weights_of(optimizer)
        values: dict[str, Shard] = {}
        state: dict[str, Shard] = {}
        for weight in weights:
            if (shard := weight.values()).local.numel():
                values[weight.name], turn.places[weight.name] = shard, place_of(shard)
                for name, part, is_placed in _state_of(weight, optimizer):
                    state[name] = part
                    turn.places |= {name: place_of(part)} if is_placed else {}
        turn.weights |= _sketch(values)
        turn.optimizer |= _sketch(state)
        turn.buffers |= _sketch(self._saved_buffers(weights))

    def _saved_buffers(self, weights: list[Weight]) -> dict[str, Shard]:
        owners = self._layout.models.owners(weight.in_the_model.holder for weight in weights)
        return {
            plain_name(f"{path}.{name}"): Shard.of(self._statistics.get((id(part), name), tensor))
            for model in sorted(map(calls.core, owners), key=lambda model: type(model).__name__)
            for path, part in model.named_modules()
            for name, tensor in part.named_buffers(recurse=False)
            if name not in part._non_persistent_buffers_set and not nn.parameter.is_lazy(tensor)
        }


def _state_of(weight: Weight, optimizer: Any) -> Iterator[tuple[str, Shard, bool]]:
    """Each entry's name and values, and whether their place in a whole is known."""
    for key, value in optimizer.state.get(weight.holder, {}).items():
        if isinstance(value, torch.Tensor | int | float):
            name, tensor = f"{weight.name}:{key}", torch.as_tensor(value)
            if tensor.dim() and tensor.shape == weight.holder.shape:
                yield name, weight.part_of(tensor), True
            else:  # a count, or statistics by row or by block
                yield name, Shard.of(tensor), not (tensor.dim() and weight.placement) or hasattr(tensor, "placements")


def _sketch(shards: Mapping[str, Shard]) -> Sketches:
    sketcher = Sketcher()
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for name, shard in shards.items():
            is_a_number = shard.local.numel() == 1
            sketcher.add(
                name, Shard(shard.local.nan_to_num(torch.nan, 0, 0), shard.placement) if is_a_number else shard
            )
        return sketcher.values()


def _save_at_once(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Files that a thread is still writing would be copied by halves, and at another step than theirs."""
    pending = original(*args, **kwargs)
    getattr(pending, "upload_completion", pending).exception()
    return pending


def install(session: Session, layout: Layout) -> None:
    progress = Progress(session, layout)
    calls.intercept(progress.forward)
    wrap(dataloader._BaseDataLoaderIter, "_next_index", progress.order)
    wrap(dataloader._BaseDataLoaderIter, "_reset", progress.forget_orders)
    wrap(dataloader._BaseDataLoaderIter, "__next__", progress.deliver)
    for kind in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
        wrap(kind, "__init__", progress.add_scheduler)
    wrap_once_imported("torch.distributed.checkpoint.state_dict_saver:async_save", _save_at_once, optional=True)
