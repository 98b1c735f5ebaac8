"""TensorFlow's own file systems, such as gs://. Its compiled writers are given a local path for the URL."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from instep.probe.sandbox.object_stores.held import Entry
from instep.probe.sandbox.object_stores.view import View
from instep.probe.sandbox.redirect import argument, patch, replacing

LOCAL_SCHEMES = {"file", "ram"}
_PYTHON = "tensorflow.python"
_FILES = f"{_PYTHON}.lib.io._pywrap_file_io"
_SAVER = "checkpoint.functional_saver:MultiDeviceSaver"
# Each row names a function, and the position and keyword of its path. A method's `self` counts.
_FILE_WRITERS = [
    ("lib.io._pywrap_file_io:WriteStringToFile", 0, "filename"),
    ("lib.io._pywrap_record_io:RecordWriter.__init__", 1, ""),
    ("ops.gen_io_ops:write_file", 0, "filename"),
    ("ops.gen_io_ops:save_v2", 0, "prefix"),
    ("ops.gen_io_ops:merge_v2_checkpoints", 0, "checkpoint_prefixes"),
    ("ops.gen_io_ops:merge_v2_checkpoints", 1, "destination_prefix"),
    (f"{_SAVER}.save", 1, "file_prefix"),
    ("data.ops.cache_op:_cache", 1, "filename"),
    ("client._pywrap_events_writer:EventsWriter.__init__", 1, ""),
]
_FOLDER_WRITERS = [
    ("ops.gen_summary_ops:create_summary_file_writer", 1, "logdir"),
    ("saved_model.save:save_and_return_nodes", 1, "export_dir"),
    ("data.ops.save_op:_save", 1, "path"),
    ("data.ops.snapshot_op:_snapshot", 1, "path"),
    ("profiler.profiler_v2:start", 0, "logdir"),
]
# These rows end with what, added to the path, names the object that tells whether the training changed it.
_READERS = [
    ("lib.io._pywrap_file_io:ReadFileToString", 0, "filename", ""),
    ("lib.io._pywrap_file_io:BufferedInputStream.__init__", 1, "filename", ""),
    ("lib.io._pywrap_record_io:RecordIterator.__init__", 1, "", ""),
    ("ops.gen_io_ops:read_file", 0, "filename", ""),
    ("data.ops.readers:_create_or_validate_filenames_dataset", 0, "filenames", ""),
    ("ops.gen_io_ops:restore_v2", 0, "prefix", ".index"),
    (f"{_SAVER}.restore", 1, "file_prefix", ".index"),
    ("training.py_checkpoint_reader:NewCheckpointReader", 0, "filepattern", ".index"),
    ("saved_model.load:load_partial", 0, "export_dir", "/saved_model.pb"),
    ("data.ops.load_op:_load", 0, "path", "/dataset_spec.pb"),
]

_real = SimpleNamespace()  # TensorFlow's functions, as they were


def install(module: Any) -> None:
    vars(_real).update(vars(module))
    rows: list[tuple[str, int, str, Callable[[_View, str], Any]]] = [
        *((*row, lambda view, path: view.held.to_write(path)) for row in _FILE_WRITERS),
        *((*row, _to_fill) for row in _FOLDER_WRITERS),
        *((*row[:3], functools.partial(_to_read, row[3])) for row in _READERS),
    ]
    for target, position, name, convert in rows:
        patch(f"{_PYTHON}.{target}", replacing(position, name, functools.partial(_converted, convert)))
    patch(f"{_FILES}:WritableFile.__init__", replacing(1, "filename", _opened))
    for name, action in _ACTIONS.items():
        patch(f"{_FILES}:{name}", functools.partial(_in_view, action, name in _QUESTIONS))
    patch(f"{_FILES}:GetMatchingFiles", _matching)
    patch(f"{_FILES}:CopyFile", functools.partial(_transfer, False))
    patch(f"{_FILES}:RenameFile", functools.partial(_transfer, True))


def _errors() -> Any:
    return sys.modules[f"{_PYTHON}.framework.errors_impl"]


class _View(View):
    def __init__(self, scheme: str) -> None:
        super().__init__(scheme)
        self.start = f"{scheme}://"

    def missing(self, path: str) -> Any:
        return _errors().NotFoundError(None, None, f"{self.start}{path} not found")

    def real_entry(self, path: str) -> Entry | None:
        try:
            status = _real.Stat(self.start + path)
        except _errors().NotFoundError:
            return None
        return Entry(path, _real.IsDirectory(self.start + path), status.length, status.mtime_nsec / 1e9)

    def real_children(self, folder: str) -> list[Entry]:
        with contextlib.suppress(_errors().NotFoundError):
            paths = [f"{folder}/{name}".rstrip("/") for name in _real.GetChildren(self.start + folder)]
            return [Entry(path, _real.IsDirectory(self.start + path)) for path in paths]
        return []

    def real_file(self, path: str) -> Any:
        _real.CopyFile(self.start + path, str(copy := self.held.scratch()), True)
        file = copy.open("rb")
        copy.unlink()
        return file


def _remote(value: Any) -> tuple[_View, str] | None:
    found = isinstance(value, (str, bytes, os.PathLike)) and re.match(r"([a-z]\w*)://(.*)", os.fsdecode(value))
    # One that TensorFlow doesn't know is left to fail, as it would without instep.
    if not found or found[1] in LOCAL_SCHEMES or found[1] not in _real.GetRegisteredSchemes():
        return None
    return _View(found[1]), found[2].rstrip("/")


def _converted(convert: Callable[[_View, str], Any], value: Any, *_: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_converted(convert, item) for item in value)
    is_tensor = sys.modules[f"{_PYTHON}.framework.tensor_util"].is_tf_type(value)
    known = sys.modules[f"{_PYTHON}.framework.tensor_util"].constant_value(value) if is_tensor else value
    if not (remote := _remote(known)) or not (local := convert(*remote)):
        return value
    if not is_tensor:
        return str(local)
    with sys.modules[f"{_PYTHON}.framework.ops"].device("CPU:0"):
        return sys.modules[f"{_PYTHON}.framework.constant_op"].constant(str(local))


def _to_fill(view: _View, path: str) -> Any:
    view.held.note(path)
    return view.held.make_folder(path)


def _to_read(suffix: str, view: _View, path: str) -> Any:
    return view.held.changed(path + suffix) and view.held.local(path)


def _opened(name: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def local(view: _View, path: str) -> Any:
        if b"a" in os.fsencode(argument(args, kwargs, 2, "mode")) and not view.held.has(path):
            view.append(path).close()
        return view.held.to_write(path)

    return _converted(local, name)


def _in_view(action: Callable[[_View, str], Any], only_asks: bool, call: Any, name: Any) -> Any:
    remote = _remote(name)
    return call(name) if not remote or (only_asks and not remote[0].held.changed(remote[1])) else action(*remote)


def _status(view: _View, path: str) -> Any:
    entry = view.existing(path)
    return SimpleNamespace(length=entry.size, is_directory=entry.is_folder, mtime_nsec=int(entry.modified * 1e9))


_QUESTIONS: dict[str, Callable[[_View, str], Any]] = {
    "FileExists": _status,
    "Stat": _status,
    "IsDirectory": lambda view, path: bool((entry := view.entry(path)) and entry.is_folder),
    "GetChildren": lambda view, path: [entry.path.rpartition("/")[2] for entry in view.children(path)],
}
_ACTIONS: dict[str, Callable[[_View, str], Any]] = {
    **_QUESTIONS,
    **dict.fromkeys(["CreateDir", "RecursivelyCreateDir"], lambda view, path: view.held.make_folder(path)),
    **dict.fromkeys(["DeleteFile", "DeleteRecursively"], View.remove),
}


def _matching(call: Any, pattern: Any) -> Any:
    if not (remote := _remote(pattern)):
        return call(pattern)
    view, path = remote

    def held_matches(folder: str, parts: list[str]) -> Iterator[str]:
        for entry in view.held.children(folder):
            if fnmatch.fnmatchcase(entry.path.rpartition("/")[2], parts[0]):
                yield from held_matches(entry.path, parts[1:]) if parts[1:] else [entry.path]

    real: list[str] = []
    with contextlib.suppress(_errors().NotFoundError):
        real = [name.removeprefix(view.start) for name in call(pattern)]
    remaining = [name for name in real if not view.held.changed(name) or view.entry(name)]
    return [view.start + name for name in dict.fromkeys([*remaining, *held_matches("", path.split("/"))])]


def _transfer(moves: bool, call: Any, source: Any, target: Any, overwrite: bool) -> Any:
    origin, destination = _remote(source), _remote(target)
    if not origin and not destination:
        return call(source, target, overwrite)
    if destination and not overwrite and destination[0].entry(destination[1]):
        raise _errors().AlreadyExistsError(None, None, "file already exists")
    if moves and origin and destination and origin[0].start == destination[0].start:
        return origin[0].move(origin[1], destination[1])
    readable = _converted(functools.partial(_to_read, ""), source)
    writable = str(destination[0].held.to_write(destination[1])) if destination else target
    _real.CopyFile(readable, writable, overwrite)
    return sys.modules[_FILES].DeleteFile(source) if moves else None
