"""Sets the probe up in a process of a training."""

from __future__ import annotations

import importlib
import os

from instep.probe import loggers, recorder, seeds
from instep.probe.hooks import when_imported
from instep.probe.keras import install as keras
from instep.probe.sandbox import install as sandbox
from instep.records.plan import PLAN_VARIABLE, Plan


def start() -> None:
    plan = Plan.load(os.environ[PLAN_VARIABLE])
    recorder.begin(plan)
    sandbox.install(plan)
    loggers.install()
    seeds.install(plan)
    when_imported("torch", lambda _: importlib.import_module("instep.probe.torch.install").install(plan))
    keras.install(plan)
