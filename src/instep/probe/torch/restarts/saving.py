"""In the run that writes the checkpoints: what each model holds and predicts whenever the script saves."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from instep.probe import checkpoints
from instep.probe.checkpoints import Part
from instep.probe.events import KerasTakesOver
from instep.probe.hooks import wrap, wrap_once_imported
from instep.probe.session import Session
from instep.probe.torch.adapter.group import Group
from instep.probe.torch.events import Update, Updated
from instep.probe.torch.restarts import calls
from instep.probe.torch.restarts.layout import Layout
from instep.probe.torch.restarts.meetings import Meetings
from instep.probe.torch.restarts.parts import Parts, Stepping
from instep.probe.torch.restarts.predictions import built_alike, predict


class Saving:
    """What is saved is what a model held at one of these moments."""

    def __init__(self, session: Session, group: Group, layout: Layout) -> None:
        self._files, self._recorder, self._group, self._layout = session.files, session.recorder, group, layout
        self._by_parts, self._weights_only = session.plan.by_parts, session.plan.weights_only
        self._models: list[nn.Module] = []
        self._batches: list[Any] = []
        self._parts: list[Parts] = []
        self._last: dict[int, int] = {}  # by model: the step of its latest prediction
        self._held: dict[int, Part] = {}  # by model: its latest record
        self._busy = self._within_a_step = False
        self._meetings = Meetings(session)
        session.events.on(KerasTakesOver, self._stand_aside)
        session.events.on(Update, self._catch_up)
        session.events.on(Updated, lambda _: setattr(self, "_within_a_step", False))
        self._stepping = Stepping(session, layout, self._stepped)

    def _stand_aside(self, _: KerasTakesOver) -> None:
        """What was called so far were Keras's layers, being built. Without inputs, the fresh process skips them."""
        for number in range(len(self._models)):
            self._files.data("inputs", self._recorder.rank, number).unlink(missing_ok=True)
        self._models, self._batches = [], []

    def forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        model, self._within_a_step = calls.unwrapped(module), True
        if not self._recorder.steps and model not in self._models:
            self._group.declare()
            device = next(model.parameters()).device
            if self._layout.is_spread([model]):  # its weights may be offloaded
                device = next((one.device for one in args if isinstance(one, torch.Tensor)), device)
            inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), (args, kwargs))
            autocast = (device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type))
            with contextlib.suppress(Exception), self._quietly():  # inputs that can't be pickled: it isn't judged
                torch.save((inputs, autocast), self._files.data("inputs", self._recorder.rank, len(self._models)))
            self._stepping.expect(len(self._models), model)
            self._models.append(model)
            self._batches.append((inputs, autocast))
        return calls.run(module, args, kwargs)

    def _stepped(self, number: int, model: nn.Module) -> None:
        if self._by_parts or self._layout.is_spread(self._models):
            self._parts.append(Parts(number, model, self._layout))

    def state_dict(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self.record(module)
        with self._quietly():
            return original(module, *args, **kwargs)

    def save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.record()
        return original(*args, **kwargs)

    def record(self, saved: nn.Module | None = None) -> None:
        this = self._recorder
        if self._busy or not this.steps or threading.current_thread() is not threading.main_thread():
            return
        asked, is_spread = list(saved.modules()) if saved is not None else [], self._layout.is_spread(self._models)
        with self._quietly():
            if not is_spread:
                self._predict(asked)
            if self._parts:
                self._files.message("saved", this.steps).touch()
                for parts in self._parts:
                    self._record_parts(parts, parts.model in asked, is_spread)

    def _predict(self, asked: list[nn.Module]) -> None:
        this = self._recorder
        for number, (model, batch) in enumerate(zip(self._models, self._batches, strict=True)):
            for each in [model, *(part for part in asked if part is not model and built_alike(part, model))]:  # an EMA
                if self._last.get(id(each)) != this.steps or each in asked:
                    self._last[id(each)] = this.steps
                    checkpoints.append(self._files, this.rank, predict(number, each, batch, this.steps))

    def _record_parts(self, parts: Parts, is_asked: bool, is_spread: bool) -> None:
        this, last = self._recorder, self._held.get(parts.number)
        if last and last.step == this.steps and not is_asked:
            return
        held = self._held[parts.number] = parts.record(step=this.steps, spread=is_spread, unpredicted=parts.obstacle())
        if self._weights_only:
            held.unpredicted = "the training broke after a call of it in evaluation mode"
        if not held.unpredicted:
            is_ready = is_asked and not self._within_a_step and parts.is_idle()
            if not is_spread or (is_ready and self._meetings.all_come(parts.number)):
                if is_spread:
                    checkpoints.prediction_mark(self._files).touch()
                held.outputs, held.unpredicted = parts.predict(self._batches[parts.number])
            else:
                held.unpredicted = (
                    "the ranks did not all ask for its state between two steps, and a call needs them all"
                )
        if held != last:
            checkpoints.append(self._files, this.rank, held)

    def _catch_up(self, _: Update) -> None:
        """Another rank may have saved alone since the last step. The weights are still what they were then."""
        if self._parts and self._files.message("saved", self._recorder.steps).exists():
            self.record()

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        before, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = before


def install(session: Session, group: Group, layout: Layout) -> None:
    saving = Saving(session, group, layout)
    calls.intercept(saving.forward)
    wrap(nn.Module, "state_dict", saving.state_dict)
    wrap(torch, "save", saving.save)
    wrap_once_imported("deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint", saving.state_dict)
    session.before_end.append(saving.record)
