"""Puts a process of a training behind an overlay, unless the kernel has, and cuts it off from other services."""

from __future__ import annotations

from instep.probe import loopback
from instep.probe.sandbox import calls, commands, downloads, hub, libraries, renames, tensorflow, trackers
from instep.probe.sandbox.object_stores import install as object_stores
from instep.probe.sandbox.overlay import Overlay
from instep.records.guarding import Guarding
from instep.records.plan import Plan


def install(plan: Plan) -> None:
    guarding = Guarding.read(plan.files) or Guarding(writable=[plan.temporary])
    overlay = None if guarding.guard == "mount" else Overlay(plan.files, guarding.writable)
    commands.install(overlay, plan)
    if overlay:
        calls.install(overlay)
        libraries.install(overlay)
        tensorflow.install(overlay)
    else:
        renames.install()
    downloads.install(plan.files)
    if guarding.one_machine:
        loopback.install(plan.files)
    object_stores.hold_back(plan)
    if plan.trackers:
        trackers.admit(plan.files)
    else:
        trackers.block(plan)
    if not plan.trackers or plan.controls.pinned_weights:
        hub.block()
    elif overlay:
        hub.admit(overlay)
