"""Questions to a git repository. None of them writes to it, not even to refresh its index."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from instep.errors import MachineError
from instep.records.changes import Commit

# Git sets these for its hooks. They would turn a command to the user's repository, whichever folder it runs in.
_OF_ONE_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_NO_PROGRAMS = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false")
_SUBMODULE = "160000"


class GitError(MachineError):
    """Git could not be started, or refused."""


def git(folder: Path, *arguments: str, seconds: float | None = None) -> str:
    """What it printed, with file names as the file system has them."""
    env = {name: value for name, value in os.environ.items() if name not in _OF_ONE_REPOSITORY}
    command = ["git", "--no-optional-locks", *_NO_PROGRAMS, *arguments]
    try:
        done = subprocess.run(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise GitError(f"git {arguments[0]} did not answer in {folder}.") from None
    except OSError as error:
        raise GitError(f"git can't be started in {folder}: {error.strerror}.") from None
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise GitError(f"git {arguments[0]} failed in {folder}: {complaint}")
    return os.fsdecode(done.stdout)


def with_parents(place: str) -> list[str]:
    """Git's lists may name a submodule or a folder in place of the files in it."""
    return [place, *map(str, PurePosixPath(place).parents)]


@dataclass(frozen=True)
class Repository:
    top: Path  # of its work tree, without links

    @classmethod
    def around(cls, folder: Path) -> "Repository | None":
        try:
            return cls(Path(git(folder, "rev-parse", "--show-toplevel").removesuffix("\n")).resolve())
        except GitError:
            return None

    def place_of(self, path: str | Path) -> str | None:
        """As git names it, or None if it lies outside."""
        return str(Path(path).relative_to(self.top)) if Path(path).is_relative_to(self.top) else None

    def own_file(self, name: str) -> Path:
        """Such as `objects`, wherever a linked work tree or a submodule has it."""
        return self.top / git(self.top, "rev-parse", "--git-path", name).removesuffix("\n")

    def commit(self, name: str) -> Commit | None:
        """By its id, a branch, a tag or an expression such as HEAD~3."""
        try:
            found = git(self.top, "rev-parse", "--verify", "--end-of-options", name).strip()
            return self.log(git(self.top, "rev-parse", "--verify", f"{found}^{{commit}}").strip(), most=1)[0]
        except (GitError, IndexError, ValueError):
            return None

    def log(self, revisions: str, most: int) -> list[Commit]:
        """The newest first."""
        listed = git(self.top, "rev-list", f"--max-count={most}", "--format=%an%x00%s", revisions, "--")
        lines = listed.encode(errors="replace").decode().split("\n")
        return [
            Commit(head.removeprefix("commit "), *about.split("\0", 1))
            for head, about in zip(lines[::2], lines[1::2], strict=False)
        ]

    def count(self, revisions: str) -> int:
        return int(git(self.top, "rev-list", "--count", revisions, "--"))

    def parents_between(self, old: str, new: str) -> dict[str, list[str]]:
        """Of each commit that descends from `old` and leads to `new`."""
        lines = git(self.top, "rev-list", "--parents", "--ancestry-path", f"{old}..{new}", "--").splitlines()
        return {commit: parents for commit, *parents in map(str.split, lines)}

    def common_ancestor(self, one: str, other: str) -> str | None:
        try:
            return git(self.top, "merge-base", one, other).strip()
        except GitError:
            return None

    def changed_between(self, old: str, new: str) -> list[str]:
        return self._listed("diff-tree", "-r", "--name-only", "--no-renames", old, new)

    def uncommitted(self) -> list[str]:
        """The tracked files that differ from HEAD's. Unlike `git diff`, `git status` can leave the index alone."""
        entries = self._listed("status", "--porcelain", "-uno", "--no-renames", "--ignore-submodules=untracked")
        return [entry[3:] for entry in entries]

    def tracked(self) -> list[str]:
        return self._listed("ls-files")

    def untracked(self) -> list[str]:
        """Ignored ones too. A folder without tracked files stands for all that it holds."""
        return [entry.removesuffix("/") for entry in self._listed("ls-files", "--others", "--directory")]

    def submodules(self, commit: str) -> dict[str, str]:
        """Each one's commit, by its place."""
        entries = (entry.split("\t", 1) for entry in self._listed("ls-tree", "-r", commit))
        return {place: about.split()[2] for about, place in entries if about.startswith(_SUBMODULE)}

    def _listed(self, command: str, *arguments: str) -> list[str]:
        return git(self.top, command, "-z", *arguments).split("\0")[:-1]
