"""Gives a training its part in the checks of checkpoints."""

from __future__ import annotations

from instep.probe.torch.restarts import predictions, progress
from instep.records.plan import Plan


def install(plan: Plan) -> None:
    if plan.restart in ("unbroken", "restarted"):
        progress.install(plan)
    else:
        predictions.install(plan)
