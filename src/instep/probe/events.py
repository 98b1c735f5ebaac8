"""How adapters tell controls and observers what the script does. Each framework's `events` module lists its events."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

_Event = TypeVar("_Event")


class Events:
    """Listeners hear an event in the order in which they asked for it.

    Controls ask before observers. Some events have a field that a control may set, and observers see the result.
    """

    def __init__(self) -> None:
        self._listeners: dict[type, list[Callable[[Any], object]]] = {}

    def on(self, kind: type[_Event], listener: Callable[[_Event], object]) -> None:
        self._listeners.setdefault(kind, []).append(listener)

    def is_heard(self, kind: type) -> bool:
        """An adapter spares the script a patch whose events nobody wants."""
        return kind in self._listeners

    def send(self, event: _Event) -> _Event:
        for listener in self._listeners.get(type(event), ()):
            listener(event)
        return event


@dataclass
class RankKnown:
    """The process learns its rank, which need not be the one that it was started with."""

    rank: int


@dataclass
class OptionsParsed:
    """The script has read its command line with argparse."""

    values: dict[str, int]  # the whole numbers, by option; a control may set them


class KerasTakesOver:
    """Keras trains on torch, with optimizers and loaders of its own, so torch's adapter stands aside."""
