"""A store as a tree of files, with the training's changes laid over it. For the clients that see it so."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from instep.probe.sandbox.object_stores.held import Entry, Held, Upload


class View(ABC):
    """A client's subclass says how to read the real store. Nothing here can write to it."""

    def __init__(self, scheme: str) -> None:
        self.held = Held(scheme)

    @abstractmethod
    def real_entry(self, path: str) -> Entry | None: ...

    @abstractmethod
    def real_children(self, folder: str) -> list[Entry]: ...

    @abstractmethod
    def real_file(self, path: str) -> Any: ...

    def missing(self, path: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.held.url(path))

    def entry(self, path: str) -> Entry | None:
        if own := self.held.entry(path):
            return own
        real = self.real_entry(path)
        return real if real and self.remains(real) else None

    def existing(self, path: str) -> Entry:
        if entry := self.entry(path):
            return entry
        raise self.missing(path)

    def remains(self, real: Entry) -> bool:
        if not real.is_folder:
            return not self.held.is_removed(real.path)
        return not self.held.removed_under(real.path) or any(map(self.remains, self._listed(real.path)))

    def _listed(self, folder: str) -> list[Entry]:
        with contextlib.suppress(FileNotFoundError):
            return [entry for entry in self.real_children(folder) if entry.path.strip("/") != folder.strip("/")]
        return []

    def children(self, folder: str) -> list[Entry]:
        real = filter(self.remains, self._listed(folder))
        found = {entry.path.strip("/"): entry for entry in (*real, *self.held.children(folder))}
        return [found[name] for name in sorted(found) if name != folder.strip("/")]

    def descendants(self, folder: str) -> Iterator[Entry]:
        """Each folder comes after what it holds."""
        for entry in self.children(folder):
            if entry.is_folder:
                yield from self.descendants(entry.path)
            yield entry

    def read(self, path: str) -> Any:
        if self.held.is_removed(path):
            raise self.missing(path)
        return self.held.local(path).open("rb") if self.held.has(path) else self.real_file(path)

    def write(self, path: str, start: str | None = None) -> Upload:
        """A new object, which begins with the content of the one at `start`."""
        if start is None:
            return self.held.upload(path)
        with contextlib.closing(self.read(start)) as source:
            upload = self.held.upload(path)
            shutil.copyfileobj(source, upload, 1 << 22)
        return upload

    def append(self, path: str) -> Upload:
        return self.write(path, path if self.entry(path) else None)

    def copy(self, source: str, target: str) -> None:
        if self.existing(source).is_folder:
            self.held.make_folder(target)
        else:
            self.write(target, source).close()

    def move(self, source: str, target: str) -> None:
        if source == target:
            return
        if self.existing(source).is_folder:
            for entry in list(self.descendants(source)):
                self.copy(entry.path, target + entry.path[len(source) :])
        self.copy(source, target)
        self.remove(source)

    def remove(self, path: str) -> None:
        """With all that is under it."""
        top = self.existing(path)
        for entry in [*(self.descendants(path) if top.is_folder else ()), top]:
            (self.held.remove_folder if entry.is_folder else self.held.remove)(entry.path)
