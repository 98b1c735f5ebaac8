"""Records each named tensor's start, gradient and update, and the buffers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from instep.probe.session import Session
from instep.probe.torch.adapter.holdings import Weight
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.events import (
    Clipping,
    Overwriting,
    SeeChange,
    Stepped,
    TrainedForward,
    Update,
    Updated,
    UpdateSkipped,
    WrappedInDdp,
)
from instep.probe.torch.placements import Position, Shard
from instep.probe.torch.sketches import HALF, Sketcher, glance, sketch_all
from instep.records.facts import including
from instep.records.trace import Step


class TensorObserver:
    def __init__(self, session: Session, models: Models, weights: Weights) -> None:
        self._session, self._recorder, self._facts = session, session.recorder, session.facts
        self._models, self._weights = models, weights.follow()
        self._is_shown_changes = session.plan.controls.pinned_weights
        self._seen: set[str] = set()
        self._gradients: dict[str, Shard] = {}
        self._before: dict[str, torch.Tensor] = {}  # the flat shards, where nobody shows what an update has changed
        self._updates = Sketcher()
        self._left: dict[str, tuple[Weight, torch.Tensor]] = {}  # each with a glance at it after its step
        on = session.events.on
        on(WrappedInDdp, self._wrapped_in_ddp)
        on(TrainedForward, self._look_for_moves)
        on(Clipping, self._clipping)
        on(Update, self._update)
        on(UpdateSkipped, self._update_skipped)
        on(Overwriting, self._overwriting)
        on(Stepped, self._stepped)
        on(Updated, self._updated)

    def _wrapped_in_ddp(self, _: WrappedInDdp) -> None:
        if not self._weights.have_begun:
            self._recorder.step = Step(0, 0.0)  # an earlier trial call doesn't count

    def _look_for_moves(self, _: TrainedForward) -> None:
        """For tensors that the script has changed since their step, judging by a few elements."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            now = {weight.name: (weight.values(), then) for weight, then in self._left.values()}
            moved = {name: shard for name, (shard, then) in now.items() if not torch.equal(then, glance(shard.local))}
            self._recorder.step.moved.update(sketch_all(moved))
        self._left = {}

    @torch.no_grad()
    def _clipping(self, event: Clipping) -> None:
        self._facts.clips = True
        self._models.name_all(event.parameters)
        before = self._recorder.step.before_clipping
        weights = (weight for tensor in event.parameters for weight in self._weights.holdings.of(tensor))
        before.update(sketch_all(_gradients_of(weight for weight in weights if weight.name not in before)))

    @torch.no_grad()
    def _update(self, event: Update) -> None:
        step, weights = self._recorder.step, self._weights
        stepping = {trained.weight.name: trained.weight for trained in weights.stepping}
        self._record_start(stepping)
        if not self._facts.low_precision:
            kinds = (weight.holder.dtype for weight in stepping.values())
            self._facts.low_precision = next((str(kind) for kind in kinds if kind in HALF), "")
        self._gradients = gradients = _gradients_of(stepping.values())
        if not self._is_shown_changes:
            self._before = {name: stepping[name].values().flat().clone() for name in gradients}
        if (scale := getattr(event.optimizer, "grad_scale", None)) is not None:  # a fused optimizer unscales for itself
            gradients = {name: replace(shard, local=shard.local / scale) for name, shard in gradients.items()}
        step.gradient |= sketch_all(gradients)
        known = self._models.parameters()
        step.unheld = [name for name, t in known.items() if id(t) not in weights.held and t.grad is not None]
        step.stale += weights.stale
        step.optimizer, step.settings = type(event.optimizer).__name__, _settings(event.optimizer)

    def _record_start(self, stepping: dict[str, Weight]) -> None:
        step, buffers = self._recorder.step, self._weights.first_buffers
        if self._seen.issuperset([*self._models.parameters(), *stepping, *buffers]):
            return
        weights = self._weights.holdings.all() | stepping
        new = {name: weight.values() for name, weight in weights.items() if name not in self._seen}
        new |= {name: Shard.of(tensor) for name, tensor in buffers.items() if name not in self._seen}
        self._seen.update(new)
        step.start.update(sketch_all(new))
        step.shapes.update({name: shard.shape for name, shard in new.items()})
        step.pieces.update({name: piece for name, shard in new.items() if (piece := shard.piece) is not None})
        if any(name in buffers for name in new):
            facts = self._facts
            facts.batchnorm_buffers = tuple(self._models.batchnorm_buffers())
            facts.instancenorm_buffers = including(facts.instancenorm_buffers, *self._models.instancenorm_buffers())
            facts.instancenorm = bool(facts.instancenorm_buffers)

    def _update_skipped(self, _: UpdateSkipped) -> None:
        step, self._gradients, self._before = self._recorder.step, {}, {}
        self._recorder.step = Step(0, 0.0, start=step.start, shapes=step.shapes, pieces=step.pieces)

    def _overwriting(self, event: Overwriting) -> None:
        if event.name in self._gradients:
            event.see = self._sketching_change(event.name)

    def _sketching_change(self, name: str) -> SeeChange:
        slope, updates = self._gradients[name].flat(), self._updates
        updates.open(name, slope.device)
        # Where the optimizer reduces, each rank has another gradient to weight the same update by.
        is_plain = self._facts.reduces_in_step or self._session.reference.plain_updates

        def see(change: torch.Tensor, start: int, position: Position) -> None:
            if not is_plain:
                change.mul_(slope[start : start + change.numel()])
            updates.add_span(name, change, position)

        return see

    @torch.no_grad()
    def _stepped(self, _: Stepped) -> None:
        step = self._recorder.step
        for trained in self._weights.stepping:
            name, shard = trained.weight.name, trained.weight.values()
            if (before := self._before.pop(name, None)) is not None:
                see, change = self._sketching_change(name), torch.sub(shard.flat(), before, out=before)
                for start, end in shard.spans():
                    see(change[start:end], start, shard.position(start, end))
            self._left[name] = trained.weight, glance(shard.local)
            if name in step.start:
                step.size[name] = trained.size
        self._gradients = {}

    @torch.no_grad()
    def _updated(self, _: Updated) -> None:
        step = self._recorder.step
        step.update, self._updates = self._updates.packed(), Sketcher()
        mine = {name: sketch for name, sketch in step.before_clipping.items() if name in step.gradient}
        clipped = any(step.gradient[name] != sketch for name, sketch in mine.items())
        step.before_clipping = {**step.gradient, **mine} if clipped else {}
        step.buffer = sketch_all(self._models.buffers())


def _gradients_of(weights: Iterable[Weight]) -> dict[str, Shard]:
    return {weight.name: gradient for weight in weights if (gradient := weight.gradient()) is not None}


def _settings(optimizer: Any) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    for settings in optimizer.param_groups:
        for name in ("momentum", "dampening", "nesterov", "betas", "eps", "weight_decay", "alpha", "rho", "initial_lr"):
            value = settings.get(name)
            values = value if isinstance(value, tuple | list) else [value]
            if all(isinstance(item, int | float) for item in values):
                found.setdefault(name, []).extend(float(item) for item in values)
    return found
