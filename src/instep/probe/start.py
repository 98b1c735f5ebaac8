"""Sets the probe up in a process of a training."""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType

from instep.probe import warm, watch
from instep.probe.hooks import when_imported
from instep.probe.keras import install as keras
from instep.probe.loggers import Loggers
from instep.probe.sandbox import install as sandbox
from instep.probe.seeding import Seeding
from instep.probe.session import begin_session
from instep.records.looks import Orders
from instep.records.plan import PLAN_VARIABLE, Plan
from instep.records.versions import too_old


def start() -> None:
    plan = Plan.load(os.environ[PLAN_VARIABLE])
    session = begin_session(plan)
    when_imported("torch", _refuse_if_too_old)
    sandbox.install(plan)
    Loggers(session)
    if plan.controls.seeding:
        Seeding(session)
    keras.install(session)
    if plan.controls.pinned_weights:
        warm.watch_for_differences(plan.files)
    when_imported("torch", lambda _: importlib.import_module("instep.probe.torch.install").install(session))
    if plan.is_watched:
        watch.start(Orders.within(plan.files))


def _refuse_if_too_old(torch: ModuleType) -> None:
    if refusal := too_old("torch", getattr(torch, "__version__", "")):
        sys.exit(refusal)
