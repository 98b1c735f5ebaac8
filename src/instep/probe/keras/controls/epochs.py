"""Leaves the middle of each of `fit`'s epochs out, so that the budget reaches its end, an evaluation and another."""

from __future__ import annotations

from typing import Any

from instep.probe.keras.adapter.fit import Fit
from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.backends import per_replica
from instep.probe.keras.events import EpochBegins
from instep.probe.keras.patches import wrap
from instep.probe.keras.samples import Batch
from instep.probe.session import Session

_LONGEST_SHORTENED = 2000  # batches; the skipped ones are still read
_KEPT_AT_THE_END = 2


def shorten(session: Session, replicas: Replicas, fit: Fit, package: Any) -> None:
    def choose_middle(event: EpochBegins) -> None:
        plan, model, length = session.plan, event.model, event.length
        if not length or length > _LONGEST_SHORTENED or not isinstance(model, package.Model):
            return
        each = getattr(model.optimizer, "gradient_accumulation_steps", None) or plan.controls.accumulation
        kept = max(_KEPT_AT_THE_END + 1, (plan.steps or 0) // 3) * each
        together: Any = getattr(model, "_steps_per_execution", None)  # a variable in tf_keras
        together = together.numpy() if hasattr(together, "numpy") else getattr(model, "steps_per_execution", None) or 1
        if together <= 1 and length > kept * 3 // 2:
            end = length - _KEPT_AT_THE_END
            event.skipped = range(end - (length - kept) // each * each, end)

    def make_train_function(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        original(model, *args, **kwargs)
        train, logs = model.train_function, None
        if hasattr(train, "skips"):
            return train

        def train_or_skip(iterator: Any) -> Any:
            nonlocal logs
            if not fit.skips_this_batch:
                logs = train(iterator)
                return logs
            local = replicas.local()
            for replica, shard in zip(
                local, per_replica(model.distribute_strategy, next(iterator), len(local)), strict=True
            ):
                replica.passes.add(Batch.of([tensor.numpy() for tensor in shard]), training=True)
            return logs

        train_or_skip.skips = True  # type: ignore[attr-defined]
        model.train_function = train_or_skip
        return train_or_skip

    session.events.on(EpochBegins, choose_middle)
    wrap(package.Model, "make_train_function", make_train_function)
