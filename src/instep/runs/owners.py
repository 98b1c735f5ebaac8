"""Whose a run is: which suite of which project. Projects share one INSTEP_HOME, and often their suites' names."""

import hashlib
import json
import os
import re
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from instep import configs
from instep.records.folders import write_whole
from instep.records.store import home
from instep.runs import repository

FORMAT = 1


def git(folder: Path, *arguments: str) -> str | None:
    """For what a run can do without."""
    try:
        return repository.git(folder, *arguments, seconds=30).strip()
    except repository.GitError:
        return None


def checkout_top(folder: Path) -> Path:
    """Where CI systems start the paths of a report. Without git, the folder itself."""
    return Path(git(folder, "rev-parse", "--show-toplevel") or folder)


@dataclass(frozen=True)
class Checkout:
    """A git work tree, and what its repository is known by wherever it is cloned."""

    top: Path
    marks: tuple[str, ...]  # of its origin's address and of its first commit, where it has them

    @classmethod
    def around(cls, folder: Path) -> "Checkout | None":
        if not (top := git(folder, "rev-parse", "--show-toplevel")):
            return None
        # A CI job's address holds a token of its own.
        origin = re.sub(r"(?<=://)[^/]*@|(\.git)?/*$", "", git(folder, "config", "remote.origin.url") or "")
        first = git(folder, "rev-list", "--max-parents=0", "--first-parent", "HEAD")
        return cls(Path(top).resolve(), tuple(_digest(mark) for mark in (origin, first) if mark))


@dataclass(frozen=True, kw_only=True)
class Owner:
    name: str
    folder: str  # the project: the suite's folder, or the one that a ready suite was run in. Empty if unknown
    file: str = ""  # the suite's, in that folder. Empty for a ready suite
    started_in: str = ""
    repository: tuple[str, ...] = ()  # the marks of its checkout
    place: str = ""  # of the folder within that checkout

    @classmethod
    def of(cls, name: str, suite_file: Path) -> "Owner":
        here = str(_lasting_folder())
        owner = cls.by_path(name, suite_file)
        return replace(owner, folder=owner.folder or here, started_in=here).refreshed()

    @classmethod
    def by_path(cls, name: str, suite_file: Path) -> "Owner":
        """All that the path tells, which is all that instep 0.1.0 stored."""
        folder = Path(os.path.realpath(suite_file.parent))
        if folder.parent == Path(configs.__file__).resolve().parent:
            return cls(name=name, folder="")
        return cls(name=name, folder=str(folder), file=suite_file.name)

    def refreshed(self) -> "Owner":
        """With the repository that its folder holds now."""
        if not (checkout := Checkout.around(Path(self.folder))):
            return replace(self, repository=(), place="")
        return replace(self, repository=checkout.marks, place=os.path.relpath(self.folder, checkout.top))

    @property
    def path(self) -> Path:
        return Path(self.folder, self.file)

    @property
    def mark(self) -> str:
        return _digest(str(self.path))[:8]

    @property
    def gone(self) -> bool:
        return not os.path.exists(self.path)

    def owns(self, past: "Owner") -> bool:
        """Whether a run of `past` is this suite's. A copy of a project inherits only once the other is gone."""
        if self.name != past.name or bool(self.file) != bool(past.file):
            return False
        if self.repository and past.repository and set(self.repository).isdisjoint(past.repository):
            return False  # as where CI checks every project out in the same folder
        if past.folder in (self.folder, ""):
            return self.file == past.file or past.gone
        return (self.file, self.place) == (past.file, past.place) and past._moved_to(self.repository)

    def followed_to(self, checkout: Checkout | None) -> "Owner":
        """The same suite in that checkout, if it has moved there."""
        if checkout and self._moved_to(checkout.marks):
            return replace(self, folder=str(checkout.top / self.place))
        return self

    def _moved_to(self, repository: tuple[str, ...]) -> bool:
        # By the origin where both have one: projects made from one template share their first commit.
        deciding = 0 if len(self.repository) == len(repository) else -1
        return bool(repository and self.repository) and self.repository[deciding] == repository[deciding] and self.gone

    def write(self, path: Path) -> None:
        write_whole(path, json.dumps({"format": FORMAT, **asdict(self)}) + "\n")


def _lasting_folder() -> Path:
    """A worker whose deployment names no working folder makes a new one for each run, which is no project."""
    here = Path.cwd()
    throwaway = here.parent == Path(tempfile.gettempdir()).resolve() and re.fullmatch(r"tmp\w{8}prefect", here.name)
    return home() if throwaway else here


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
