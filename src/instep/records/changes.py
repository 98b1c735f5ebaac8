"""What has changed between a case's last good run and a run that fails. `render/changes.py` words it."""

from dataclasses import dataclass, field
from typing import Literal

# Why commits and files can't be listed.
Untold = Literal["no-repository", "no-commit-recorded", "commit-unknown"]


@dataclass(frozen=True)
class Commit:
    id: str
    author: str
    subject: str

    @property
    def short(self) -> str:
        return self.id[:12]


@dataclass(frozen=True)
class ChangedFile:
    path: str  # from the repository's top
    uncommitted: bool


@dataclass(frozen=True)
class ChangedPackage:
    name: str
    was: str
    now: str


@dataclass(frozen=True, kw_only=True)
class GoodRun:
    run: str
    is_baseline: bool
    commit: str | None
    uncommitted_changes: bool


@dataclass(kw_only=True)
class Changes:
    since: GoodRun
    untold: Untold | None = None
    commits: list[Commit] = field(default_factory=list)  # the newest first, and perhaps not all
    commit_count: int = 0
    commits_lost: int = 0  # that the good run had and this one lacks, as after a rebase
    files: list[ChangedFile] = field(default_factory=list)  # that the training imports, or that its arguments name
    other_files: list[ChangedFile] = field(default_factory=list)  # perhaps not all
    other_file_count: int = 0
    imports_seen: bool = True
    unversioned: list[str] = field(default_factory=list)  # imported files of which git knows nothing
    packages: list[ChangedPackage] | None = None  # None if either run recorded no versions
    bisect: str = ""  # a shell's command
