"""The one way in which a command writes where the user says. It replaces only an earlier output of the same kind."""

import os
import stat
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

from instep.errors import InputError
from instep.records.paths import user_path
from instep.records.store import runs_folder
from instep.runs.output_kinds import Kind
from instep.runs.transaction import replace_together

_STDOUT, _STDERR = 1, 2


@dataclass(frozen=True)
class Destination:
    option: str
    path: Path
    kind: Kind

    @property
    def file(self) -> Path:
        """Where its links lead. They stay links."""
        return Path(os.path.realpath(self.path))

    @property
    def descriptor(self) -> int | None:
        """Ours, if the path names one, as /dev/stdout does. A file that the shell opened is not replaced."""
        numbered = self.path.name.isdecimal() and os.path.realpath(self.path.parent) == os.path.realpath("/dev/fd")
        for descriptor in [int(self.path.name)] if numbered else [_STDOUT, _STDERR]:
            with suppress(OSError, OverflowError):
                if os.path.samestat(os.fstat(descriptor), self.path.stat()):
                    return descriptor
        return None

    @property
    def is_stream(self) -> bool:
        return self.descriptor is not None or self.path.is_fifo() or self.path.is_char_device()

    def check(self) -> None:
        try:
            problem = None if self.is_stream else self._problem()
        except OSError as error:
            problem = f"can't be written: {error.strerror}"
        if problem:
            raise self.refusal(problem)

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.path} {problem}. Give {self.option} another file.")

    def _problem(self) -> str | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            found = self.path.stat()
            if not stat.S_ISREG(found.st_mode):
                return "is a folder" if stat.S_ISDIR(found.st_mode) else "is not a plain file"
            if found.st_size and not self.kind.recognises(self.path):
                return f"exists already and is not {self.kind.name}, so it is left as it is"
            if runs_folder() in self.file.parents[2:]:
                return "is part of a stored run"
            if not os.access(self.path, os.W_OK):
                return "is read-only"
        folder = next(parent for parent in self.file.parents if os.path.lexists(parent))
        if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
            return f"can't be written: {folder} is not a writable folder"
        return None

    def pour(self, content: bytes) -> None:
        sys.stdout.flush()
        descriptor = self.descriptor
        with open(self.path if descriptor is None else os.dup(descriptor), "wb") as stream:
            stream.write(content)


class Destinations:
    """A command's output options. Making it checks them, so do that before the work starts."""

    def __init__(self, options: Mapping[str, tuple[Path | None, Kind]], inputs: Iterable[Path | None] = ()) -> None:
        """An option without a path was not given. `inputs` are what the command reads, which need not exist yet."""
        self._by_option = {
            option: Destination(option, user_path(path), kind) for option, (path, kind) in options.items() if path
        }
        self._inputs = list(filter(None, inputs))
        self._check()

    def __getitem__(self, option: str) -> Destination:
        return self._by_option[option]

    def __contains__(self, option: str) -> bool:
        return option in self._by_option

    def keeping_stdout(self) -> AbstractContextManager[object]:
        """Sends what is printed to stderr if an output goes to stdout, so that the next program can parse that."""
        taken = any(each.descriptor == _STDOUT and each.path != Path(os.devnull) for each in self._by_option.values())
        return redirect_stdout(sys.stderr) if taken else nullcontext()

    def write(self, contents: Mapping[str, str | bytes], remove: Iterable[Path] = ()) -> None:
        """Checks again, as hours may have passed, and writes the options that were given: all files or none."""
        self._check()
        wanted = {
            self[option]: content.encode() if isinstance(content, str) else content
            for option, content in contents.items()
            if option in self
        }
        if files := {each.file: content for each, content in wanted.items() if not each.is_stream}:
            replace_together(files, remove)
        for each, content in wanted.items():
            if each.is_stream:
                with suppress(BrokenPipeError):  # as with `| head`
                    each.pour(content)

    def _check(self) -> None:
        earlier: list[Destination] = []
        for each in self._by_option.values():
            each.check()
            if each.path.is_char_device():  # /dev/null and a terminal take any number
                continue
            if any(_same(each.path, path) for path in self._inputs):
                raise each.refusal("is one of this command's inputs")
            for other in earlier:
                if _same(each.path, other.path):
                    raise each.refusal(f"is also where {other.option} writes")
                if each.file in other.file.parents or other.file in each.file.parents:
                    raise each.refusal(f"can't be written beside {other.path}: one would be the other's folder")
            earlier.append(each)


def _same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
