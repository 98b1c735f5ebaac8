"""Puts a process of a training behind the overlay, and cuts it off from trackers and hubs."""

from __future__ import annotations

from instep.probe.sandbox import caches, calls, commands, hub, libraries, tensorflow, trackers
from instep.probe.sandbox.overlay import Overlay
from instep.records.plan import Plan

overlay: Overlay


def install(plan: Plan) -> None:
    global overlay
    caches.share_compiled_code(plan)
    overlay = Overlay(plan.files, [plan.temporary, *caches.folders()])
    commands.install(overlay, plan)
    calls.install(overlay)
    libraries.install(overlay)
    tensorflow.install(overlay)
    caches.keep_downloads(overlay)
    if plan.trackers:
        trackers.admit(overlay)
    else:
        trackers.block(plan)
    if plan.trackers and not plan.controls.pinned_weights:
        hub.admit(overlay)
    else:
        hub.block()
