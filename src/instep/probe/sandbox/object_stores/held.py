"""What a training believes it changed in a store. All of it is on disk, so every rank and client sees the same.

`objects/SCHEME/BUCKET/KEY` holds an object that it wrote, and `objects/removed/` marks those that it deleted. An
object beats its mark, so no mark is ever taken back.
"""

from __future__ import annotations

import contextlib
import io
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from instep.probe.session import current_session

_SAME_STORE = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}
# A key is any text, but these can't be the names of files.
_NO_NAMES = {"": "%", ".": "%2E", "..": "%2E%2E"}
_MARK = "%removed"


class Entry(NamedTuple):
    path: str
    is_folder: bool = False
    size: int = 0
    modified: float = 0
    native: Any = None  # the client's own description, of what is really in the store


def refusal(what: str) -> PermissionError:
    current_session().files.note_held_back(what)
    return PermissionError(
        f"instep refused {what}: a training that it checks must not change a store, and this write can't be "
        "simulated. Make it with boto3 or with fsspec's open, put or pipe, write under {output} instead, or skip it "
        "when INSTEP_PLAN is set."
    )


def only_reads(method: str, url: str) -> None:
    if method.upper() not in ("GET", "HEAD", "OPTIONS"):
        raise refusal(f"{method} {url.partition('?')[0]}")  # a query may hold a signature


def requested_span(header: str | None, size: int) -> range:
    """The bytes that an HTTP Range header asks for."""
    first, _, last = (header or "0-").removeprefix("bytes=").partition("-")
    if not first:
        return range(size)[-int(last) :]
    return range(size)[int(first) : int(last) + 1 if last else None]


class _Slice(io.RawIOBase):
    def __init__(self, path: Path, span: range) -> None:
        self._file, self._end = path.open("rb"), span.stop
        self._file.seek(span.start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer).cast("B")[: max(0, self._end - self._file.tell())])

    def close(self) -> None:
        self._file.close()
        super().close()


def open_span(path: Path, span: range) -> io.BufferedReader:
    return io.BufferedReader(_Slice(path, span))


class Upload(io.BufferedWriter):
    """A file that becomes an object when it is closed."""

    def __init__(self, draft: Path, target: Path) -> None:
        super().__init__(open(draft, "ab", buffering=0))  # noqa: SIM115
        self._draft, self._target = draft, target

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._draft.replace(self._target)


class Held:
    """One scheme's changes. A path is `bucket/key`."""

    def __init__(self, scheme: str) -> None:
        self.scheme = _SAME_STORE.get(scheme, scheme)
        self.files = current_session().files
        self._objects = self.files.objects / self.scheme
        self._marks = self.files.objects / "removed" / self.scheme

    def url(self, path: str) -> str:
        return f"{self.scheme}://{path}"

    def note(self, path: str) -> None:
        self.files.note_held_back(self.url(path))

    def local(self, path: str) -> Path:
        return self._objects / _escaped(path)

    def _mark(self, path: str) -> Path:
        return self._marks / (_escaped(path) + _MARK)

    def entry(self, path: str) -> Entry | None:
        try:
            status = self.local(path).stat()
        except OSError:
            return None
        is_folder = os.path.isdir(self.local(path))
        return Entry(path, is_folder, 0 if is_folder else status.st_size, status.st_mtime)

    def has(self, path: str) -> bool:
        return os.path.isfile(self.local(path))

    def is_removed(self, path: str) -> bool:
        return os.path.exists(self._mark(path)) and not self.has(path)

    def removed_under(self, folder: str) -> bool:
        return os.path.isdir(self._marks / _escaped(folder))

    def changed(self, path: str) -> bool:
        """At that path or under it."""
        return os.path.exists(self.local(path)) or self.is_removed(path) or self.removed_under(path)

    def children(self, folder: str) -> list[Entry]:
        names = os.listdir(self.local(folder)) if os.path.isdir(self.local(folder)) else []
        start = f"{folder}/" if folder else ""
        return [entry for name in names if (entry := self.entry(start + ("" if name == "%" else unquote(name))))]

    def objects(self, folder: str) -> Iterator[Entry]:
        for entry in self.children(folder):
            yield from self.objects(entry.path) if entry.is_folder else [entry]

    def scratch(self, name: str = "") -> Path:
        folder = self.files.work / "uploads"
        folder.mkdir(parents=True, exist_ok=True)
        return folder / (name or os.urandom(8).hex())

    def make_folder(self, path: str) -> Path:
        try:
            self.local(path).mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise refusal(f"to make {self.url(path)} both an object and a folder") from None
        return self.local(path)

    def to_write(self, path: str) -> Path:
        self.note(path)
        self.make_folder(path.rpartition("/")[0])
        if self.local(path).is_dir():
            if any(self.objects(path)):
                raise refusal(f"to make {self.url(path)} both an object and a folder")
            shutil.rmtree(self.local(path), ignore_errors=True)
        return self.local(path)

    def upload(self, path: str) -> Upload:
        return Upload(self.scratch(), self.to_write(path))

    def remove(self, path: str) -> None:
        self.note(path)
        self._mark(path).parent.mkdir(parents=True, exist_ok=True)
        self._mark(path).touch()
        if self.has(path):
            self.local(path).unlink(missing_ok=True)

    def remove_folder(self, path: str) -> None:
        """Of one that is empty by now."""
        (self._marks / _escaped(path)).mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            self.local(path).rmdir()


def _escaped(path: str) -> str:
    parts = path.lstrip("/").split("/") if path.lstrip("/") else []
    return "/".join(_NO_NAMES.get(part) or part.replace("%", "%25") for part in parts)
