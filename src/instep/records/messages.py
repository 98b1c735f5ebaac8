"""What the processes of a running training tell the orchestrator, each in a small JSON file."""

from __future__ import annotations

import math
from dataclasses import dataclass

from instep.records.trace import EndReason


@dataclass(frozen=True)
class Heartbeat:
    """From a rank, once a second, by way of its node's supervisor."""

    number: int  # a later one has a higher
    steps: int
    world: int
    where: str  # the script's line at which it stands
    waiting_since: float | None  # idle in a collective, by its own monotonic clock
    patience: int  # how many times the usual wait it takes to call that a hang


@dataclass(frozen=True)
class RankEnd:
    reason: EndReason
    time: float  # wall clock
    steps: int
    world: int
    where: str  # the script's last known line
    traceback: str = ""


@dataclass(frozen=True)
class ProcessExit:
    """From the supervisor."""

    code: int  # negative for a signal
    time: float  # wall clock


@dataclass(frozen=True)
class Collectives:
    """What one rank got from them."""

    over: str  # the back end or strategy
    sum: float  # of ones
    mean: float  # of the ranks
    gather: list[float]  # of the ranks


@dataclass(frozen=True)
class Proof:
    """From a rank of the preflight."""

    node: str
    versions: dict[str, str]
    collectives: Collectives | None = None  # None without a framework, or where one process holds all replicas
    shared_memory: float = math.inf  # bytes free in /dev/shm, where there is one
