"""A commit's files in a temporary folder, beside links to all that the user has and git doesn't."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from instep.bisection import redirect
from instep.records.setups import Setup
from instep.runs.repository import Repository, git, with_parents

_SHA256_DIGITS = 64


@dataclass
class WorkTree:
    """It borrows the repository's objects, and is no `git worktree`: the repository never hears of it."""

    repository: Repository
    top: Path
    entered: list[Path]  # the user's working folder and the script's, which must be folders here and not links
    _borrowed: set[Path] = field(default_factory=set)  # the user's untracked files and folders

    def check_out(self, commit: str | None) -> None:
        """None stands for HEAD with its uncommitted changes. Raises GitError or OSError."""
        if self.top.exists():
            shutil.rmtree(self.top)
        self._borrowed.clear()
        self._fill(self.repository, commit)

    def moved(self, path: Path) -> Path:
        place = self.repository.place_of(path)
        return self.top / place if place else path

    def place_of(self, file: str) -> str | None:
        return Repository(self.top).place_of(file)

    def setup_for(self, setup: Setup) -> Setup:
        """The same training, with each path into the checkout turned to this tree."""
        checkout = re.compile(rf"(?<![\w./-]){re.escape(str(self.repository.top))}(?=/|$|[:,;'\"])")

        def turned(text: str) -> str:
            return checkout.sub(lambda _: str(self.top), text)

        env = {name: turned(value) for name, value in setup.env.items()}
        env[redirect.VARIABLE] = json.dumps([str(self.repository.top), str(self.top)])
        return replace(
            setup,
            script=setup.script and self.moved(setup.script.parent.resolve() / setup.script.name),
            command=tuple(map(turned, setup.command)),
            args=tuple(map(turned, setup.args)),
            cwd=self.moved(setup.cwd.resolve()),
            python=str(setup.cwd / setup.python) if setup.python and os.sep in setup.python else setup.python,
            container=setup.container and setup.container.with_mounts(self.repository.top, self.top),
            env=env,
            python_path=(str(Path(redirect.__file__).parent),),
        )

    def todays_code(self, imported: Collection[str]) -> list[str]:
        """The tracked files that a training imported from the user's checkout after all."""
        outside = (file for file in imported if not Path(file).is_relative_to(self.top))
        places = filter(None, map(self.repository.place_of, outside))
        return sorted(place for place in places if not self._is_borrowed(place))

    def unversioned(self, imported: Collection[str]) -> list[str]:
        """The imported files that are the same whatever the commit."""
        found = []
        for file in imported:
            place = self.place_of(file) or self.repository.place_of(file)
            found += [place or file] * (place is None or self._is_borrowed(place))
        return found

    def _is_borrowed(self, place: str) -> bool:
        return any(self.repository.top / entry in self._borrowed for entry in with_parents(place))

    def _fill(self, source: Repository, commit: str | None) -> None:
        """`source` is the repository, or one of its submodules."""
        target, checked_out = self.moved(source.top), commit or git(source.top, "rev-parse", "HEAD").strip()
        target.mkdir(parents=True, exist_ok=True)
        git(target, "init", "--template=", *["--object-format=sha256"] * (len(checked_out) == _SHA256_DIGITS))
        (target / ".git/objects/info/alternates").write_bytes(os.fsencode(source.own_file("objects")) + b"\n")
        if (shallow := source.own_file("shallow")).exists():
            shutil.copyfile(shallow, target / ".git/shallow")
        git(target, "checkout", "--quiet", "--detach", "--no-recurse-submodules", checked_out)
        for place in source.uncommitted() if commit is None else ():
            self._take_change(source.top / place)
        for place, pinned in source.submodules(checked_out).items():
            if (inner := Repository(source.top / place)) == Repository.around(inner.top):  # it is initialised
                self._fill(inner, commit and pinned)
        for place in source.untracked():
            self._borrow(source.top / place)

    def _take_change(self, path: Path) -> None:
        target = self.moved(path)
        if self._make_folder(target.parent) and (target.is_symlink() or not target.is_dir()):
            target.unlink(missing_ok=True)
            if path.is_symlink() or path.is_file():
                shutil.copy2(path, target, follow_symlinks=False)

    def _borrow(self, path: Path) -> None:
        """What the commit has of its own stays."""
        target = self.moved(path)
        if path.name in ("__pycache__", ".git") or not self._make_folder(target.parent):
            return
        if path.is_dir() and (target.is_dir() or any(folder.is_relative_to(path) for folder in self.entered)):
            for inner in path.iterdir() if self._make_folder(target) else ():
                self._borrow(inner)
        elif not os.path.lexists(target):
            self._borrowed.add(path)
            # A script finds its neighbours from where its link leads.
            shutil.copy2(path, target) if path.suffix in (".py", ".sh") and path.is_file() else target.symlink_to(path)

    def _make_folder(self, folder: Path) -> bool:
        """False where the commit has a file in its place, or a link: nothing may be written through one."""
        if folder.resolve() != folder:
            return False
        with suppress(FileExistsError, NotADirectoryError):
            folder.mkdir(parents=True, exist_ok=True)
        return folder.is_dir()


@contextmanager
def work_tree(repository: Repository, setup: Setup) -> Iterator[WorkTree]:
    """Every commit gets the same path, among links to the checkout's neighbours: `../data` is still found."""
    with tempfile.TemporaryDirectory(prefix="instep-bisect-") as folder:
        root = Path(folder).resolve()
        for inner in (repository.top, *repository.top.parents)[:-1]:
            (mirror := root / inner.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
            with suppress(PermissionError):
                for name in set(os.listdir(inner.parent)) - {inner.name, ".git"}:
                    (mirror / name).symlink_to(inner.parent / name)
        entered = [path.resolve() for path in (setup.cwd, *([setup.script.parent] if setup.script else []))]
        yield WorkTree(repository, root / repository.top.relative_to("/"), entered)
