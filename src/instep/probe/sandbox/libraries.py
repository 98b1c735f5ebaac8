"""Where no overlay can be mounted: hands real paths to the libraries that trainings commonly save with.

They open files in compiled code, so Landlock would refuse their writes.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from instep.probe.sandbox.overlay import Overlay
from instep.probe.sandbox.redirect import Convert, argument, converted, patch, redirect, replacing

# Each row names a function, and the position and keyword of its path. A method's `self` counts.
_READERS = [
    ("torch:_C.PyTorchFileReader.__init__", 1, ""),
    ("torch:_C.import_ir_module", 1, ""),
    ("torch:_C._load_for_lite_interpreter", 0, ""),
    ("safetensors:safe_open", 0, "filename"),
    ("tokenizers:Tokenizer.from_file", 0, "path"),
    ("tokenizers:Tokenizer.train", 1, "files"),
    ("sentencepiece:SentencePieceProcessor.LoadFromFile", 1, "arg"),
    ("cv2:imread", 0, "filename"),
    ("torchvision.io.image:read_file", 0, "path"),
    ("pyarrow.parquet.core:ParquetFile.__init__", 1, "source"),
    ("pyarrow.parquet.core:ParquetDataset.__init__", 1, "path_or_paths"),
    ("pyarrow.parquet.core:read_metadata", 0, "where"),
    ("pyarrow.parquet.core:read_schema", 0, "where"),
    ("pyarrow.feather:read_table", 0, "source"),
    ("pyarrow.csv:read_csv", 0, "input_file"),
    ("pyarrow.json:read_json", 0, "input_file"),
    ("pyarrow.dataset:dataset", 0, "source"),
    ("pyarrow.ipc:open_file", 0, "source"),
    ("pyarrow.ipc:open_stream", 0, "source"),
    ("pyarrow:input_stream", 0, "source"),
    ("numpy.lib._npyio_impl:_load_from_filelike", 0, "file"),
]
_WRITERS = [
    ("torch:_C.PyTorchFileWriter.__init__", 1, ""),
    ("torch:_C.ScriptModule.save", 1, "filename"),
    ("torch:_C.ScriptModule._save_for_mobile", 1, "filename"),
    ("torch:_C.ScriptFunction.save", 1, "filename"),
    ("torch.distributed:FileStore.__init__", 1, "file_name"),
    ("torch.autograd.profiler:profile.export_chrome_trace", 1, "path"),
    ("safetensors:serialize_file", 1, "filename"),
    ("tokenizers:Tokenizer.save", 1, "path"),
    ("cv2:imwrite", 0, "filename"),
    ("torchvision.io.image:write_file", 0, "filename"),
    ("pyarrow.parquet.core:ParquetWriter.__init__", 1, "where"),
    ("pyarrow.feather:write_feather", 1, "dest"),
    ("pyarrow.csv:write_csv", 1, "output_file"),
    ("pyarrow.ipc:RecordBatchFileWriter.__init__", 1, "sink"),
    ("pyarrow.ipc:RecordBatchStreamWriter.__init__", 1, "sink"),
    ("pyarrow:output_stream", 0, "source"),
    ("pyarrow:create_memory_map", 0, "path"),
]
_FOLDER_WRITERS = [("pyarrow.dataset:write_dataset", 1, "base_dir"), ("tokenizers:models.Model.save", 1, "folder")]


def install(overlay: Overlay) -> None:
    for rows, convert in ((_READERS, overlay.to_read), (_WRITERS, overlay.to_replace)):
        for row in rows:
            redirect(*row, convert)
    for row in _FOLDER_WRITERS:
        redirect(*row, lambda folder: overlay.to_read(overlay.to_fill(folder)))

    def by_mode(mode: Any) -> Convert:
        if mode in ("r", "rb", False, None):
            return overlay.to_read
        return overlay.to_replace if mode in ("w", "wb") else overlay.to_change

    def with_mode(position: int, name: str) -> Any:
        return lambda path, args, kwargs: converted(path, by_mode(argument(args, kwargs, position, name)))

    patch("h5py._hl.files:make_fid", replacing(0, "name", with_mode(1, "mode")))
    redirect("h5py._hl.base:is_hdf5", 0, "fname", overlay.to_read)
    patch("pyarrow:memory_map", replacing(0, "path", with_mode(1, "mode")))
    patch("torch:from_file", replacing(0, "filename", with_mode(1, "shared")))
    patch("torch.storage:UntypedStorage.from_file", replacing(0, "filename", with_mode(1, "shared")))
    patch("pyarrow:OSFile", replacing(0, "path", with_mode(1, "mode")))
    real_file = replacing(0, "incomplete_path", lambda path, *_: type(path)(overlay.to_change(path)))
    patch("huggingface_hub.file_download:xet_get", real_file)
    patch("sqlite3.dbapi2:connect", replacing(0, "database", functools.partial(_database, overlay)))


def _database(overlay: Overlay, database: Any, *_: Any) -> Any:
    from urllib.parse import quote, unquote, urlsplit

    def with_its_log(path: str) -> str:
        for suffix in ("-wal", "-journal"):  # committed rows may be in them alone
            if os.path.exists(path + suffix):
                overlay.to_change(path + suffix)
                overlay.hide(overlay.locate(path + suffix))  # or it would come back once SQLite has removed it
        return overlay.to_change(path)

    name = os.fsdecode(database)
    if name in ("", ":memory:"):
        return database
    if not name.startswith("file:"):
        return with_its_log(name)
    address = urlsplit(name)
    if address.path in ("", ":memory:") or "mode=memory" in address.query:
        return database
    only_read = "mode=ro" in address.query or "immutable=1" in address.query
    return f"file:{quote((overlay.to_read if only_read else with_its_log)(unquote(address.path)))}?{address.query}"
