"""Reads a folder of torch.distributed.checkpoint, a box of one tensor at a time and without other ranks."""

from __future__ import annotations

import functools
import importlib
import math
from pathlib import Path
from typing import Any

import torch

from instep.probe.torch.restarts.stored import Box, Incomplete, Stored

_PACKAGE = "torch.distributed.checkpoint"


def load(folder: Path) -> dict[str, Any]:
    reader = importlib.import_module(_PACKAGE).FileSystemReader(folder)
    metadata = reader.read_metadata()
    reader.set_up_storage_reader(metadata, False)
    for name, end in sorted({(one.relative_path, one.offset + one.length) for one in metadata.storage_data.values()}):
        if not (folder / name).exists():
            raise Incomplete(f"its file {name} is missing")
        if (folder / name).stat().st_size < end:
            raise EOFError(f"its file {name} is cut short")
    content: dict[str, Any] = {}
    extra: dict[str, Any] = {}
    for key, entry in metadata.state_dict_metadata.items():
        if hasattr(entry, "chunks"):
            itemsize = entry.properties.dtype.itemsize
            content[key] = Stored(entry.size, itemsize, functools.partial(_read, reader, key, entry))
        elif "_extra_state" in key.split("."):
            extra[key] = None
    if extra:
        importlib.import_module(_PACKAGE).load(extra, checkpoint_id=folder, no_dist=True)
    return _with_extra_states_nested(content | extra)


def _with_extra_states_nested(content: dict[str, Any]) -> dict[str, Any]:
    """A module's extra state may be a dict, which was saved key by key."""
    for key in [key for key in content if "_extra_state." in key]:
        start, mark, rest = key.partition("_extra_state")
        *outer, last = [start + mark, *rest.split(".")[1:]]
        value = content.pop(key)
        table = functools.reduce(lambda table, name: table.setdefault(name, {}), outer, content)
        table[last] = value.whole() if isinstance(value, Stored) else value
    return content


def _read(reader: Any, key: str, entry: Any, box: Box) -> torch.Tensor:
    dcp, helpers = (importlib.import_module(_PACKAGE + name) for name in ("", ".planner_helpers"))
    target = torch.empty([span.stop - span.start for span in box], dtype=entry.properties.dtype, device="cpu")
    wanted = dcp.ChunkStorageMetadata(torch.Size(span.start for span in box), target.shape)
    items = helpers.create_read_items_for_chunk_list(key, entry, [wanted])
    if sum(math.prod(item.lengths) for item in items) < target.numel():
        raise Incomplete(f"it has only some shards of {key}")
    reader.read_data(dcp.LoadPlan(items), _Filling(target)).wait()
    return target


class _Filling:
    """As much of a planner as a reader asks for."""

    def __init__(self, target: torch.Tensor) -> None:
        self._target = target

    def resolve_tensor(self, item: Any) -> torch.Tensor:
        spans = zip(item.dest_offsets, item.lengths, strict=True)
        return self._target[tuple(slice(start, start + length) for start, length in spans)]

    def commit_tensor(self, item: Any, tensor: torch.Tensor) -> None:
        pass
