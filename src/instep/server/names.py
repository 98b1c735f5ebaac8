"""Which deployments on a server are whose."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from instep.records.store import folder_name
from instep.suite.load import Suite


@dataclass(frozen=True)
class Names:
    """Those of one suite's deployments, automations and work queue. The server's first suite has no suffix."""

    suffix: str = ""

    def deployment(self, kind: str) -> str:
        return f"{kind}-{self.suffix}" if self.suffix else kind

    def automation(self, name: str) -> str:
        return f"{name} ({self.suffix})" if self.suffix else name

    @property
    def queue(self) -> str:
        """Its own, so that its runs get the machine and the variables of its own `instep up`."""
        return f"suite-{self.suffix}" if self.suffix else "default"


def allot(suites: Sequence[Suite], taken: Mapping[Names, Path], *, is_alone: bool) -> dict[Names, Suite]:
    """A suite keeps the names that it has. The plain ones pass on only where nobody can be serving their suite."""
    known = {os.path.realpath(path): names for names, path in taken.items()}
    wanted = {os.path.realpath(suite.path): suite for suite in suites}
    held = set(taken)
    if is_alone and all(known.get(path) != Names() for path in wanted):
        held.discard(Names())
    allotted = {}
    for path, suite in wanted.items():
        name = folder_name(suite.name)
        choices = [Names(), Names(name), Names(f"{name}-{suite.owner.mark}")]
        names = known.get(path) or next(each for each in choices if each not in held)
        held.add(names)
        allotted[names] = suite
    return allotted
