"""Gathers the looks that a job's ranks leave, and hands those of one step to the rules together."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from instep.records.looks import Look, Orders
from instep.watching.rules import Fault, Series

PATIENCE_SECONDS = 120  # for a rank's look. NFS may hide a new file for a minute
UNREAD_SECONDS = 600  # after which another node's watch is not going to read a look


@dataclass
class _Gathering:
    began: float
    looks: list[Look] = field(default_factory=list)


class _Key(NamedTuple):
    job: str
    optimizer: str
    start: int  # a job may be restarted, or train one model after another


class Watcher:
    """It judges the jobs whose rank 0 it has started, and removes each look that it reads, lest a disk fill up."""

    def __init__(self, orders: Orders, began: float = 0.0) -> None:
        """Looks whose files are older than `began` are an earlier job's."""
        self.orders = orders
        self.faults: list[Fault] = []  # the first of each kind
        self.series: dict[_Key, Series] = defaultdict(Series)
        self._worlds: dict[str, int] = {}
        self._starts: Counter[tuple[str, str, int]] = Counter()  # by job, optimizer and rank
        self._waiting: dict[tuple[_Key, int], _Gathering] = {}  # by step
        self._began = began

    @property
    def ranks_of_anothers_job(self) -> list[int]:
        """Unless it has one of its own."""
        jobs = self.orders.announced().values()
        return [] if any(0 in ranks for ranks in jobs) else sorted(set().union(*jobs))

    @property
    def unseen_ranks(self) -> list[int]:
        """Of other nodes: their looks never came, or stopped. One of its own may simply not train."""
        seen = self.orders.announced()
        for key, series in self.series.items():
            seen[key.job] |= series.ranks - series.fallen_silent
        return sorted({rank for job, world in self._worlds.items() for rank in set(range(world)) - seen[job]})

    @property
    def awaits_other_nodes(self) -> bool:
        own = self.orders.announced()
        return any(len(own[key.job]) < self._worlds[key.job] for key, _ in self._waiting)

    def report(self, tell: Callable[[Fault], None], *, finally_: bool = False) -> None:
        """Tells each new fault. An error in finding or telling one ends the watch, as the job matters more."""
        try:
            for fault in self.poll(finally_=finally_):
                tell(fault)
        except Exception as error:
            with suppress(OSError):
                self.orders.give_up(f"{type(error).__name__}: {error}")

    def poll(self, *, finally_: bool = False) -> list[Fault]:
        """Returns the faults that are new."""
        for job, ranks in self.orders.announced().items():
            self._read(job) if 0 in ranks else self._drop_unread(job)
        known = len(self.faults)
        held_up = set()
        for key, step in sorted(self._waiting):
            gathering, series = self._waiting[key, step], self.series[key]
            is_whole = len(gathering.looks) >= (len(series.ranks) or self._worlds[key.job])
            is_late = finally_ or time.monotonic() - gathering.began > PATIENCE_SECONDS
            if key in held_up or not (is_whole or is_late):
                held_up.add(key)
                continue
            for fault in series.judge(self._waiting.pop((key, step)).looks):
                self.faults += [fault] * all(fault.kind != other.kind for other in self.faults)
        return self.faults[known:]

    def close(self) -> None:
        for job in self._worlds:
            with suppress(OSError):  # the next job of that name may have begun
                self.orders.looks_of(job).rmdir()

    def _read(self, job: str) -> None:
        looks = []
        for path in self.orders.looks_of(job).glob("[!.]*.json"):
            if path.stat().st_mtime >= self._began and (look := Look.read(path)):
                looks.append(look)
            path.unlink(missing_ok=True)
        for look in sorted(looks, key=lambda look: look.time):
            self._worlds[job] = look.world
            self._starts[job, look.series, look.rank] += look.step == 0
            key = _Key(job, look.series, self._starts[job, look.series, look.rank])
            self._waiting.setdefault((key, look.step), _Gathering(time.monotonic())).looks.append(look)

    def _drop_unread(self, job: str) -> None:
        for path in self.orders.looks_of(job).glob("[!.]*.json"):
            with suppress(OSError):  # it has just been read
                if time.time() - path.stat().st_mtime > UNREAD_SECONDS:
                    path.unlink()
