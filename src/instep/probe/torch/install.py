"""Sets the probe up, right after the script has imported torch."""

from __future__ import annotations

import importlib

import torch

from instep.probe import batch_size, seeds
from instep.probe.torch import (
    controls,
    draws,
    group,
    idle_steps,
    launchers,
    loaders,
    models,
    patches,
    shutdown,
    stand_in,
    steps,
)
from instep.records.plan import Plan


def install(plan: Plan) -> None:
    seeds.manage("torch", torch, "manual_seed")
    if not plan.gpu:
        stand_in.install()
    patches.install()
    launchers.install(plan)
    group.install()
    shutdown.install()
    models.install()
    loaders.install()
    draws.install()
    steps.install(plan)
    idle_steps.install()
    if plan.controls.pinned_weights:
        controls.install(plan)
    if plan.restart:
        importlib.import_module("instep.probe.torch.restarts.install").install(plan)
    if plan.is_reference:
        batch_size.install()
