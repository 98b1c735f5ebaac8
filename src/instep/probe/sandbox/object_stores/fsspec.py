"""fsspec's file systems. Each stays the object that the script asked for, with some of its methods replaced."""

from __future__ import annotations

import asyncio
import functools
import inspect
import re
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any

from fsspec.spec import AbstractFileSystem

from instep.probe.hooks import wrap
from instep.probe.sandbox.object_stores.held import Entry, Held, refusal
from instep.probe.sandbox.object_stores.view import View

# Any other is taken for remote. These are local, or lead to another file system, or are held back further down.
_LEFT_ALONE = {
    *(f"fsspec.implementations.{name}" for name in ("local", "memory", "zip", "tar", "http", "http_sync")),
    *(f"fsspec.implementations.{name}" for name in ("cached", "dirfs", "reference", "asyn_wrapper", "chained")),
    *("fsspec.generic", "s3fs.core", "huggingface_hub.hf_file_system"),
}
_WRITES = (
    *("pipe", "pipe_file", "write_bytes", "write_text", "touch", "put", "put_file", "upload"),
    *("copy", "cp", "cp_file", "mv", "mv_file", "move", "rename"),
    *("rm", "rm_file", "delete", "rmdir", "mkdir", "mkdirs", "makedir", "makedirs", "setxattrs", "chmod", "chown"),
)
_READS = (
    *("open", "cat", "cat_file", "cat_ranges", "get", "get_file", "download", "ls", "find", "glob", "walk", "du"),
    *("info", "exists", "lexists", "isdir", "isfile", "size", "sizes", "modified", "created", "checksum", "ukey"),
    "expand_path",
)


def install(spec: Any) -> None:
    wrap(type(spec.AbstractFileSystem), "__call__", _create)


def _create(call: Any, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    system = call(kind, *args, **kwargs)
    if kind is _Overlaid or "_instep" in vars(system) or _LEFT_ALONE & {base.__module__ for base in kind.__mro__}:
        return system

    @functools.cache
    def untouched() -> Any:
        options = {name: value for name, value in kwargs.items() if name not in ("asynchronous", "loop")}
        return call(kind, *args, **{**options, "skip_instance_cache": True})

    overlaid = _Overlaid(system, untouched)
    for name in (*_READS, *_WRITES):
        for attribute in (name, f"_{name}"):
            original = getattr(system, attribute, None)
            if callable(original) and (attribute in (name, "_open") or inspect.iscoroutinefunction(original)):
                setattr(system, attribute, _replacement(overlaid, name, original))
    if hasattr(system, "open_async"):
        wrap(system, "open_async", functools.partial(_open_async, overlaid.view.held), optional=True)
    system._instep = True
    return system


def _replacement(overlaid: _Overlaid, name: str, original: Any) -> Any:
    def ours(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call to make in its place, or None for a read of what the training has not changed."""
        first, *others = inspect.signature(original).parameters.values() if kwargs or name == "ls" else [None]
        if not args and first and first.name in kwargs:  # the classes don't agree on its name
            kwargs = dict(kwargs)
            args = (kwargs.pop(first.name),)
        mode = (args[1] if len(args) > 1 else kwargs.get("mode", "r")) if name == "open" else "r"
        if name in _READS and not set(mode) & set("wax+") and not (args and overlaid.changed(args[0])):
            return None
        if name == "ls" and len(args) < 2:  # nor on this default
            kwargs = {**{each.name: each.default for each in others if each and each.name == "detail"}, **kwargs}
        return functools.partial(getattr(overlaid, name), *args, **kwargs)

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return call() if (call := ours(args, kwargs)) else original(*args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await (asyncio.to_thread(call) if (call := ours(args, kwargs)) else original(*args, **kwargs))

    return functools.wraps(original)(awaited if inspect.iscoroutinefunction(original) else blocking)


def _open_async(held: Held, call: Any, path: str, mode: str = "rb", /, *args: Any, **kwargs: Any) -> Any:
    if "r" not in (mode := kwargs.pop("mode", mode)):
        raise refusal(f"open_async of {held.url(path.rpartition('://')[2])}")
    return call(path, mode, *args, **kwargs)


class _View(View):
    def __init__(self, scheme: str, real: Callable[[], Any]) -> None:
        super().__init__(scheme)
        self.real = real

    def real_entry(self, path: str) -> Entry | None:
        try:
            return _entry(self.real().info(path))._replace(path=path)
        except FileNotFoundError:
            return None

    def real_children(self, folder: str) -> list[Entry]:
        return [_entry(info) for info in self.real().ls(folder, detail=True)]

    def real_file(self, path: str) -> Any:
        return self.real().open(path, "rb")


def _entry(info: dict[str, Any]) -> Entry:
    return Entry(info["name"].rstrip("/"), info["type"] == "directory", native=info)


def _info(entry: Entry) -> Any:
    kind = "directory" if entry.is_folder else "file"
    return entry.native or {"name": entry.path, "type": kind, "size": entry.size, "mtime": entry.modified}


class _Overlaid(AbstractFileSystem):  # type: ignore[misc]
    """fsspec derives its other methods from these."""

    cachable = False

    def __init__(self, system: Any, real: Callable[[], Any]) -> None:
        super().__init__()
        self.protocol, self.root_marker = system.protocol, system.root_marker
        self._strip_protocol, self._parent = system._strip_protocol, system._parent
        self.view = _View(self.protocol if isinstance(self.protocol, str) else self.protocol[0], real)

    def _path(self, path: Any) -> str:
        return str(self._strip_protocol(path).rstrip("/") or self.root_marker)

    def changed(self, paths: Any) -> bool:
        if not self.view.held.changed(""):
            return False
        if isinstance(paths, (list, tuple, set)):
            return any(map(self.changed, paths))
        path = self._path(paths)
        return self.view.held.changed(path) or self.view.held.changed(re.sub(r"/?[^/]*[*?[].*", "", path))

    def info(self, path: Any, **_: Any) -> Any:
        return _info(self.view.existing(self._path(path)))

    def ls(self, path: Any, detail: bool = True, **_: Any) -> list[Any]:
        top = self.view.existing(self._path(path))
        entries = self.view.children(top.path) if top.is_folder else [top]
        return [_info(entry) if detail else entry.path for entry in entries]

    def modified(self, path: Any) -> Any:
        entry = self.view.existing(self._path(path))
        return self.view.real().modified(path) if entry.native else datetime.fromtimestamp(entry.modified, timezone.utc)

    created = modified

    def _open(self, path: Any, mode: str = "rb", **_: Any) -> Any:
        path = self._path(path)
        if "+" in mode:
            raise refusal(f"to update {self.view.held.url(path)} in place")
        if "x" in mode and self.exists(path):
            raise FileExistsError(path)
        file: Any = (self.view.read if "r" in mode else self.view.append if "a" in mode else self.view.write)(path)
        if "r" in mode and self.view.held.has(path):
            file.size = self.size(path)
        return file

    def pipe_file(self, path: Any, value: Any = None, mode: str = "overwrite", data: Any = None, **_: Any) -> None:
        with self._open(path, "xb" if mode == "create" else "wb") as file:
            file.write(data if value is None else value)

    def cp_file(self, path1: Any, path2: Any, **_: Any) -> None:
        self.view.copy(self._path(path1), self._path(path2))

    def mv_file(self, path1: Any, path2: Any, **_: Any) -> None:
        self.view.move(self._path(path1), self._path(path2))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any) -> None:
        found = self.expand_path(path, recursive=recursive, maxdepth=maxdepth)
        for entry in reversed([self.view.existing(self._path(each)) for each in found]):
            (self.view.held.remove_folder if entry.is_folder else self.view.held.remove)(entry.path)

    def rm_file(self, path: Any, **_: Any) -> None:
        self.view.held.remove(self.view.existing(self._path(path)).path)

    def rmdir(self, path: Any, **_: Any) -> None:
        self.view.held.remove_folder(self._path(path))

    def mkdir(self, path: Any, *_: Any, **__: Any) -> None:
        self.view.held.make_folder(self._path(path))

    makedirs = mkdir

    def chmod(self, path: Any, *_: Any, **__: Any) -> None:
        self.view.held.note(self._path(path))

    chown = setxattrs = chmod
