"""Starts the watch in a process of a job. Nothing here, and nothing that it installs, may ever stop that job."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
from collections.abc import Callable
from typing import Any

from instep.probe.hooks import when_imported
from instep.records.looks import WATCH_VARIABLE, Orders
from instep.records.versions import too_old


class Fuse:
    """After an error of ours, the rank is watched no further."""

    def __init__(self, orders: Orders) -> None:
        self._orders, self._is_blown = orders, False

    def guarding(self, work: Callable[..., object]) -> Callable[..., None]:
        @functools.wraps(work)
        def guarded(*args: Any) -> None:
            if not self._is_blown:
                try:
                    work(*args)
                except Exception as error:
                    self.blow(f"{type(error).__name__}: {error}")

        return guarded

    def blow(self, reason: str) -> None:
        self._is_blown = True
        with contextlib.suppress(OSError, UnicodeError):
            self._orders.give_up(reason)


def start(orders: Orders | None = None) -> None:
    orders = orders or Orders(**json.loads(os.environ[WATCH_VARIABLE]))
    fuse = Fuse(orders)

    def install(torch: Any) -> None:
        if refusal := too_old("torch", getattr(torch, "__version__", "")):
            fuse.blow(refusal)
        else:
            importlib.import_module("instep.probe.torch.watch.looker").Looker(orders, fuse)

    when_imported("torch", fuse.guarding(install))
