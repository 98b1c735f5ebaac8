"""Gives a training its part in the checks of checkpoints."""

from __future__ import annotations

from instep.probe.events import KerasTakesOver
from instep.probe.session import Session
from instep.probe.torch.adapter.group import Group
from instep.probe.torch.adapter.holdings import Holdings
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.restarts import calls, progress, saving
from instep.probe.torch.restarts.layout import Layout
from instep.probe.torch.restarts.reloading import Reloading
from instep.probe.torch.restarts.reloading_parts import ReloadingParts


def install(session: Session, group: Group, models: Models, holdings: Holdings) -> None:
    session.events.on(KerasTakesOver, lambda _: calls.stand_aside())
    layout = Layout(session, models, holdings)
    if session.plan.restart in ("unbroken", "restarted"):
        progress.install(session, layout)
    elif session.plan.restart == "saving":
        saving.install(session, group, layout)
    elif session.plan.by_parts:
        calls.intercept(ReloadingParts(session, layout).forward)
    else:
        calls.intercept(Reloading(session, group).forward)
