"""Records each named tensor's start, gradient and update, and the buffers."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from instep.probe.session import Session
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.events import (
    Clipping,
    Overwriting,
    SeeChange,
    TrainedForward,
    Update,
    Updated,
    UpdateSkipped,
    WrappedInDdp,
)
from instep.probe.torch.sketches import HALF, Shard, Sketcher, glance, is_sharded, sketch_all
from instep.records.facts import including
from instep.records.trace import Step


class TensorObserver:
    def __init__(self, session: Session, models: Models, weights: Weights) -> None:
        self._session, self._recorder, self._facts = session, session.recorder, session.facts
        self._models, self._weights = models, weights.follow()
        self._is_shown_changes = session.plan.controls.pinned_weights
        self._seen: set[str] = set()
        self._gradients: dict[str, torch.Tensor] = {}
        self._before: dict[str, torch.Tensor] = {}  # the flat shards, where nobody shows what an update has changed
        self._updates = Sketcher()
        self._left: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # each tensor, and a glance at it after its step
        on = session.events.on
        on(WrappedInDdp, self._wrapped_in_ddp)
        on(TrainedForward, self._look_for_moves)
        on(Clipping, self._clipping)
        on(Update, self._update)
        on(UpdateSkipped, self._update_skipped)
        on(Overwriting, self._overwriting)
        on(Updated, self._updated)

    def _wrapped_in_ddp(self, _: WrappedInDdp) -> None:
        if not self._weights.have_begun:
            self._recorder.step = Step(0, 0.0)  # an earlier trial call doesn't count

    def _look_for_moves(self, _: TrainedForward) -> None:
        """For tensors that the script has changed since their step, judging by a few elements."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            moved = {name: t for name, (t, then) in self._left.items() if not torch.equal(then, glance(t))}
            self._recorder.step.moved.update(sketch_all(moved))
        self._left = {}

    @torch.no_grad()
    def _clipping(self, event: Clipping) -> None:
        self._facts.clips = True
        self._models.name_all(event.parameters)
        named = {self._models.name_of(tensor): tensor.grad for tensor in event.parameters if tensor.grad is not None}
        before = self._recorder.step.before_clipping
        before.update(sketch_all({name: g for name, g in named.items() if name and name not in before}))

    @torch.no_grad()
    def _update(self, event: Update) -> None:
        step, weights, known = self._recorder.step, self._weights, self._models.parameters()
        stepping = {trained.name: trained.tensor for trained in weights.stepping}
        self._record_start({**known, **stepping})
        if not self._facts.low_precision:
            self._facts.low_precision = next((str(t.dtype) for t in stepping.values() if t.dtype in HALF), "")
        self._gradients = {name: tensor.grad for name, tensor in stepping.items() if tensor.grad is not None}
        if not self._is_shown_changes:
            self._before = {name: Shard.of(stepping[name]).flat().clone() for name in self._gradients}
        scale = getattr(event.optimizer, "grad_scale", None)  # a fused optimizer unscales for itself
        step.gradient = sketch_all({name: g if scale is None else g / scale for name, g in self._gradients.items()})
        step.unheld = [name for name, t in known.items() if id(t) not in weights.held and t.grad is not None]
        step.stale += weights.stale
        step.optimizer, step.settings = type(event.optimizer).__name__, _settings(event.optimizer)

    def _record_start(self, weights: dict[str, torch.Tensor]) -> None:
        step, buffers = self._recorder.step, self._weights.first_buffers
        new = {name: tensor for name, tensor in {**weights, **buffers}.items() if name not in self._seen}
        new = {name: tensor for name, tensor in new.items() if not nn.parameter.is_lazy(tensor)}
        self._seen.update(new)
        step.start.update(sketch_all(new))
        step.shapes.update({name: list(tensor.shape) for name, tensor in new.items()})
        step.sharded += [name for name, tensor in new.items() if is_sharded(tensor)]
        if any(name in buffers for name in new):
            facts = self._facts
            facts.batchnorm_buffers = tuple(self._models.batchnorm_buffers())
            facts.instancenorm_buffers = including(facts.instancenorm_buffers, *self._models.instancenorm_buffers())
            facts.instancenorm = bool(facts.instancenorm_buffers)

    def _update_skipped(self, _: UpdateSkipped) -> None:
        step = self._recorder.step
        self._gradients, self._before, self._recorder.step = {}, {}, Step(0, 0.0, start=step.start, shapes=step.shapes)

    def _overwriting(self, event: Overwriting) -> None:
        if event.name in self._gradients:
            event.see = self._sketching_change(event.name)

    def _sketching_change(self, name: str) -> SeeChange:
        slope, updates = Shard.of(self._gradients[name]).flat(), self._updates
        updates.open(name, slope.device)
        # Where the optimizer reduces, each rank has another gradient to weight the same update by.
        is_plain = self._facts.reduces_in_step or self._session.reference.plain_updates

        def see(change: torch.Tensor, shard: Shard, start: int) -> None:
            if not is_plain:
                change.mul_(slope[start : start + change.numel()])
            updates.add_span(name, change, shard.offset + start, 1 / shard.copies)

        return see

    @torch.no_grad()
    def _updated(self, _: Updated) -> None:
        step, stepping = self._recorder.step, self._weights.stepping
        for trained in stepping:
            if (before := self._before.pop(trained.name, None)) is not None:
                shard, see = Shard.of(trained.tensor), self._sketching_change(trained.name)
                change = torch.sub(shard.flat(), before, out=before)
                for start, end in shard.spans():
                    see(change[start:end], shard, start)
            self._left[trained.name] = trained.tensor, glance(trained.tensor)
        step.update = self._updates.packed()
        step.size = {trained.name: trained.size for trained in stepping if trained.name in step.start}
        mine = {name: sketch for name, sketch in step.before_clipping.items() if name in step.gradient}
        clipped = any(step.gradient[name] != sketch for name, sketch in mine.items())
        step.before_clipping = {**step.gradient, **mine} if clipped else {}
        step.buffer = sketch_all(self._models.buffers())
        self._gradients, self._updates = {}, Sketcher()


def _settings(optimizer: Any) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    for settings in optimizer.param_groups:
        for name in ("momentum", "dampening", "nesterov", "betas", "eps", "weight_decay", "alpha", "rho", "initial_lr"):
            value = settings.get(name)
            values = value if isinstance(value, tuple | list) else [value]
            if all(isinstance(item, int | float) for item in values):
                found.setdefault(name, []).extend(float(item) for item in values)
    return found
