"""The file and line that a CI system is to point at."""

import os
from dataclasses import dataclass
from pathlib import Path

from instep.records.results import CheckResult, Finding


@dataclass(frozen=True)
class Place:
    file: str  # from the root that it was asked for
    line: int | None = None  # from 1


def place_of(check: CheckResult, finding: Finding | None, root: Path) -> Place | None:
    """The finding's line, or else the check's script. CI can show no file outside `root`."""
    if finding and finding.lines and (file := _inside(root, finding.lines[0].file)):
        return Place(file, finding.lines[0].line)
    return Place(file) if check.script and (file := _inside(root, check.script)) else None


def _inside(root: Path, file: str) -> str | None:
    # Either may have been reached through a link, and a link in the checkout may lead out of it.
    for spelled in (os.path.realpath, os.path.abspath):
        if (path := Path(spelled(file))).is_relative_to(top := spelled(root)):
            return str(path.relative_to(top))
    return None
