"""Gathers the looks that a job's ranks leave, and hands those of one step to the rules together."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from instep.records.looks import Look, Orders
from instep.watching.rules import Fault, Series

PATIENCE_SECONDS = 120  # for a rank's look. NFS may hide a new file for a minute
UNREAD_SECONDS = 600  # after which another node's watch is not going to read a look


@dataclass
class _Gathering:
    began: float
    looks: list[Look] = field(default_factory=list)


class Watcher:
    """It judges the jobs whose rank 0 it has started, and removes each look that it reads, lest a disk fill up."""

    def __init__(self, orders: Orders, began: float = 0.0) -> None:
        """Looks whose files are older than `began` are an earlier job's."""
        self.orders = orders
        self.faults: list[Fault] = []  # the first of each kind
        self.series: dict[tuple[str, str], Series] = defaultdict(Series)  # by job and optimizer
        self.worlds: dict[str, int] = {}
        self._waiting: dict[tuple[int, str, str], _Gathering] = {}
        self._began = began

    @property
    def ranks_of_anothers_job(self) -> list[int]:
        """Unless it has one of its own."""
        jobs = self.orders.announced().values()
        return [] if any(0 in ranks for ranks in jobs) else sorted(set().union(*jobs))

    @property
    def unseen_ranks(self) -> list[int]:
        """Of other nodes. One of its own may simply not train."""
        seen = self.orders.announced()
        for (job, _), series in self.series.items():
            seen[job] |= series.ranks
        return sorted({rank for job, world in self.worlds.items() for rank in set(range(world)) - seen[job]})

    @property
    def awaits_other_nodes(self) -> bool:
        own = self.orders.announced()
        return any(len(own[job]) < self.worlds[job] for _, job, _ in self._waiting)

    def poll(self, *, finally_: bool = False) -> list[Fault]:
        """Returns the faults that are new."""
        for job, ranks in self.orders.announced().items():
            self._read(job) if 0 in ranks else self._drop_unread(job)
        known = len(self.faults)
        held_up = set()
        for step, job, name in sorted(self._waiting):
            gathering, series = self._waiting[step, job, name], self.series[job, name]
            is_whole = len({look.rank for look in gathering.looks}) >= (len(series.ranks) or self.worlds[job])
            is_late = finally_ or time.monotonic() - gathering.began > PATIENCE_SECONDS
            if (job, name) in held_up or not (is_whole or is_late):
                held_up.add((job, name))
                continue
            del self._waiting[step, job, name]
            for fault in (fault for looks in _by_training(gathering.looks) for fault in series.judge(looks)):
                self.faults += [fault] * all(fault.kind != other.kind for other in self.faults)
        return self.faults[known:]

    def close(self) -> None:
        for job in self.worlds:
            with suppress(OSError):  # the next job of that name may have begun
                self.orders.looks_of(job).rmdir()

    def _read(self, job: str) -> None:
        for path in self.orders.looks_of(job).glob("[!.]*.json"):
            if path.stat().st_mtime >= self._began and (look := Look.read(path)):
                self.worlds[job] = look.world
                self._waiting.setdefault((look.step, job, look.series), _Gathering(time.monotonic())).looks.append(look)
            path.unlink(missing_ok=True)

    def _drop_unread(self, job: str) -> None:
        for path in self.orders.looks_of(job).glob("[!.]*.json"):
            with suppress(OSError):  # it has just been read
                if time.time() - path.stat().st_mtime > UNREAD_SECONDS:
                    path.unlink()


def _by_training(looks: list[Look]) -> Iterator[list[Look]]:
    """A command may run one training after another, which must not be held against each other."""
    by_rank: dict[int, list[Look]] = defaultdict(list)
    for look in sorted(looks, key=lambda look: look.time):
        by_rank[look.rank].append(look)
    if len(counts := set(map(len, by_rank.values()))) > 1:
        return
    for place in range(counts.pop()):
        yield [own[place] for own in by_rank.values()]
