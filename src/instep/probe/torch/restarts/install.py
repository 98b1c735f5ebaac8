"""Gives a training its part in the checks of checkpoints."""

from __future__ import annotations

from instep.probe.session import Session
from instep.probe.torch.adapter.group import Group
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.restarts import predictions, progress


def install(session: Session, group: Group, models: Models) -> None:
    if session.plan.restart in ("unbroken", "restarted"):
        progress.install(session, models)
    else:
        predictions.install(session, group)
