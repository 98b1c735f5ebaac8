"""pyarrow's remote file systems. They are compiled, so the script gets one in Python that only reads from them."""

from __future__ import annotations

import ctypes
import gc
from typing import Any

import pyarrow
from pyarrow._fs import FileInfo, FileSelector, FileSystem, FileSystemHandler, FileType, PyFileSystem

from instep.probe.sandbox.object_stores.held import Entry, refusal
from instep.probe.sandbox.object_stores.view import View

_REMOTE = ("S3FileSystem", "GcsFileSystem", "AzureFileSystem", "HadoopFileSystem")


def install(module: Any) -> None:
    kinds = {name: vars(module)[name] for name in _REMOTE if name in vars(module)}
    stand_ins = {kind: _stand_in(kind) for kind in kinds.values()}
    vars(module).update({name: stand_ins[kind] for name, kind in kinds.items()})
    from_uri = FileSystem.from_uri

    def held_from_uri(uri: Any) -> tuple[Any, str]:
        system, path = from_uri(uri)
        if kind := stand_ins.get(type(system)):
            native, system = system, kind.__new__(kind)
            PyFileSystem.__init__(system, _Handler(native))
        return system, path

    # The class is immutable, and its subclasses and compiled callers all find the method in this dictionary.
    gc.get_referents(vars(FileSystem))[0]["from_uri"] = staticmethod(held_from_uri)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(FileSystem))


def _stand_in(native: Any) -> Any:
    class StandIn(PyFileSystem):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(_Handler(native(*args, **kwargs)))

        def __getattr__(self, name: str) -> Any:
            return getattr(self.handler.native, name)  # its settings, such as `region`

        @property
        def type_name(self) -> Any:
            return self.handler.native.type_name

    StandIn.__name__ = StandIn.__qualname__ = native.__name__
    return StandIn


def _entry(info: Any) -> Entry:
    return Entry(info.path.rstrip("/"), info.type == FileType.Directory, native=info)


def _info(entry: Entry) -> Any:
    if entry.native is not None:
        return entry.native
    if entry.is_folder:
        return FileInfo(entry.path, FileType.Directory)
    return FileInfo(entry.path, FileType.File, size=entry.size, mtime=entry.modified)


class _Handler(View, FileSystemHandler):  # type: ignore[misc]
    def __init__(self, native: Any) -> None:
        super().__init__(native.type_name)
        self.native = native

    def __reduce__(self) -> tuple[Any, ...]:
        return _Handler, (self.native,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handler) and bool(self.native == other.native)

    def real_entry(self, path: str) -> Entry | None:
        info = self.native.get_file_info(path)
        return None if info.type == FileType.NotFound else _entry(info)

    def real_children(self, folder: str) -> list[Entry]:
        return [_entry(info) for info in self.native.get_file_info(FileSelector(folder, allow_not_found=True))]

    def real_file(self, path: str) -> Any:
        return self.native.open_input_file(path)

    def get_type_name(self) -> Any:
        return self.native.type_name

    def normalize_path(self, path: str) -> Any:
        return self.native.normalize_path(path)

    def get_file_info(self, paths: list[str]) -> list[Any]:
        entries = [(path, self.entry(path.rstrip("/"))) for path in paths]
        return [_info(entry) if entry else FileInfo(path, FileType.NotFound) for path, entry in entries]

    def get_file_info_selector(self, selector: Any) -> Any:
        folder = selector.base_dir.rstrip("/")
        if not self.held.changed(folder):
            return self.native.get_file_info(selector)
        if not selector.allow_not_found:
            self.existing(folder)
        return [_info(entry) for entry in (self.descendants if selector.recursive else self.children)(folder)]

    def create_dir(self, path: str, recursive: bool) -> None:
        self.held.make_folder(path.rstrip("/"))

    def delete_file(self, path: str) -> None:
        self.remove(path.rstrip("/"))

    delete_dir = delete_file

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        if self.entry(path := path.rstrip("/")) or not missing_dir_ok:
            self.remove(path)
            self.held.make_folder(path)

    def delete_root_dir_contents(self) -> None:
        raise refusal(f"to empty {self.held.url('')}")

    def copy_file(self, source: str, target: str) -> None:
        self.copy(source, target)

    def open_input_file(self, path: str) -> Any:
        return pyarrow.OSFile(str(self.held.local(path))) if self.held.has(path) else self.read(path)

    def open_input_stream(self, path: str) -> Any:
        return self.open_input_file(path) if self.held.changed(path) else self.native.open_input_stream(path, None)

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        return pyarrow.PythonFile(self.write(path), mode="w")

    def open_append_stream(self, path: str, metadata: Any) -> Any:
        return pyarrow.PythonFile(self.append(path), mode="w")
