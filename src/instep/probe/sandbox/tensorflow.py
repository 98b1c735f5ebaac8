"""TensorFlow's own file system layer, checkpoints and summary writers."""

from __future__ import annotations

import errno
import functools
import glob
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

from instep.probe.sandbox.overlay import Overlay, refusal
from instep.probe.sandbox.redirect import Convert, converted, patch, redirect, replacing

_FILES = "tensorflow.python.lib.io._pywrap_file_io"
_RECORDS = "tensorflow.python.lib.io._pywrap_record_io"
_OPS = "tensorflow.python.ops.gen_io_ops"
_SAVER = "tensorflow.python.checkpoint.functional_saver:MultiDeviceSaver"


def install(overlay: Overlay) -> None:
    def checkpoint(prefix: str) -> str:
        index = f"{prefix}.index"
        if not os.path.exists(index):
            return overlay.to_read(prefix)
        if overlay.locate(index).upper:  # it may have been renamed, or copied over another
            for shard in glob.glob(f"{glob.escape(prefix)}.data-*"):
                overlay.to_change(shard)
        return overlay.to_read(index).removesuffix(".index")

    def in_new_folder(path: str) -> str:
        overlay.to_fill(os.path.dirname(path) or ".")
        return overlay.to_replace(path)

    rows: list[tuple[str, int, str, Convert]] = [
        *((f"{_FILES}:{name}", 0, "", overlay.to_read) for name in ("Stat", "ReadFileToString")),
        (f"{_FILES}:BufferedInputStream.__init__", 1, "filename", overlay.to_read),
        (f"{_RECORDS}:RecordIterator.__init__", 1, "", overlay.to_read),
        (f"{_RECORDS}:RecordWriter.__init__", 1, "", overlay.to_replace),
        (f"{_OPS}:read_file", 0, "filename", overlay.to_read),
        (f"{_OPS}:write_file", 0, "filename", in_new_folder),
        (f"{_OPS}:save_v2", 0, "prefix", in_new_folder),
        (f"{_OPS}:restore_v2", 0, "prefix", checkpoint),
        (f"{_SAVER}.save", 1, "file_prefix", in_new_folder),
        (f"{_SAVER}.restore", 1, "file_prefix", checkpoint),
        ("tensorflow.python.training.py_checkpoint_reader:NewCheckpointReader", 0, "filepattern", checkpoint),
        ("tensorflow.python.ops.gen_summary_ops:create_summary_file_writer", 1, "logdir", overlay.to_fill),
        ("tensorflow.python.saved_model.save:save_and_return_nodes", 1, "export_dir", overlay.to_fill),
        ("tensorflow.python.saved_model.load:load_partial", 0, "export_dir", overlay.to_read),
        ("tensorflow.python.data.ops.readers:_create_or_validate_filenames_dataset", 0, "filenames", overlay.to_read),
        ("tensorflow.python.data.ops.cache_op:_cache", 1, "filename", overlay.to_replace),
        ("tensorflow.python.data.ops.save_op:_save", 1, "path", overlay.to_fill),
        ("tensorflow.python.data.ops.load_op:_load", 0, "path", overlay.to_read),
        ("tensorflow.python.profiler.profiler_v2:start", 0, "logdir", overlay.to_fill),
    ]
    for target, position, name, convert in rows:
        patch(target, replacing(position, name, functools.partial(_path_or_tensor, convert)))

    def opened(path: Any, args: tuple[Any, ...], _: Any) -> Any:
        return converted(path, overlay.to_change if b"a" in os.fsencode(args[2]) else overlay.to_replace)

    patch(f"{_FILES}:WritableFile.__init__", replacing(1, "", opened))
    redirect(f"{_FILES}:WriteStringToFile", 0, "", overlay.to_replace)
    for name, action in _IN_PYTHON.items():
        patch(f"{_FILES}:{name}", functools.partial(_in_python, action))


def _path_or_tensor(convert: Convert, value: Any, *_: Any) -> Any:
    if not hasattr(value, "numpy") or getattr(value, "dtype", None) != "string" or value.shape.rank != 0:
        return converted(value, convert)  # which leaves a graph's tensor alone, as its value isn't known yet
    with sys.modules["tensorflow.python.framework.ops"].device("CPU:0"):
        return sys.modules["tensorflow.python.framework.constant_op"].constant(converted(value.numpy(), convert))


def _in_python(action: Callable[..., Any], call: Any, /, *args: Any) -> Any:
    """Does a local file operation with `os`, which sees the overlay, and raises TensorFlow's errors."""
    plain = [os.fsdecode(arg).removeprefix("file://") if isinstance(arg, (str, bytes)) else arg for arg in args]
    if any("://" in arg for arg in plain if isinstance(arg, str)):
        return call(*args)
    try:
        return action(*plain)
    except OSError as error:
        errors = sys.modules["tensorflow.python.framework.errors_impl"]
        kinds = {errno.ENOENT: errors.NotFoundError, errno.EEXIST: errors.AlreadyExistsError}
        raise kinds.get(error.errno or 0, errors.FailedPreconditionError)(None, None, str(error)) from None


def _transfer(action: Callable[[str, str], Any], source: str, target: str, overwrite: bool) -> None:
    if not overwrite and os.path.exists(target):
        raise refusal(errno.EEXIST)
    action(source, target)


def _remove_tree(path: str) -> None:
    shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.remove(path)


_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "FileExists": lambda path: os.stat(path),
    "IsDirectory": lambda path: os.path.isdir(path),
    "GetChildren": lambda path: os.listdir(path),
    "GetMatchingFiles": lambda pattern: glob.glob(pattern),
    "CreateDir": lambda path: None if os.path.isdir(path) else os.mkdir(path),
    "RecursivelyCreateDir": lambda path: os.makedirs(path or ".", exist_ok=True),
    "DeleteFile": lambda path: os.remove(path),
    "DeleteRecursively": _remove_tree,
    "CopyFile": lambda *args: _transfer(shutil.copy, *args),
    "RenameFile": lambda *args: _transfer(os.replace, *args),
}
