"""Finds a model's tensors in a checkpoint, however the script has nested and prefixed them."""

from __future__ import annotations

import collections
import contextlib
import importlib
import io
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

WRAPPERS = ("module", "_orig_mod")
# PEFT saves an adapter's tensors without the adapter's name.
_SILENT = {*WRAPPERS, "_checkpoint_wrapped_module", "_forward_module", "default"}


def load(path: Path) -> Any:
    """The content, or None for a file that torch didn't write. Unpickling is safe: the script itself wrote it."""
    with path.open("rb") as file:
        start = file.read(16)
    if path.name == ".metadata":
        return _load_distributed(path.parent)
    if path.suffix == ".distcp":
        return None
    if start[8:9] == b"{":
        parts = sorted(path.parent.glob("*-of-*.safetensors")) if "-of-" in path.name else [path]
        load_file = importlib.import_module("safetensors.torch").load_file
        return {name: tensor for part in parts for name, tensor in load_file(part).items()}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = [name.partition("/")[2] for name in archive.namelist()]
        if "data.pkl" not in names or "constants.pkl" in names:  # NumPy's, or TorchScript
            return None
    elif start.startswith(b"\x80") and b"\x8a\nl\xfc\x9cF\xf9 j" not in start:  # torch's old format has this mark
        with contextlib.suppress(Exception):  # it may be no checkpoint at all
            return pickle.loads(path.read_bytes())
        return None
    return torch.load(path, map_location="cpu", weights_only=False)


def _load_distributed(folder: Path) -> Any:
    whole = io.BytesIO()
    importlib.import_module("torch.distributed.checkpoint.format_utils").dcp_to_torch_save(folder, whole)
    return torch.load(io.BytesIO(whole.getvalue()), weights_only=False)


def flattened(content: Any, path: tuple[str, ...] = (), depth: int = 5) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(content, nn.Module):
        yield path, content
    elif depth and isinstance(content, Mapping | list | tuple) and path[-1:] != ("_extra_state",):
        for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from flattened(value, (*path, *str(key).split(".")), depth - 1)
    else:
        yield path, content


def states_in(content: Any, model: nn.Module) -> Iterator[tuple[dict[str, Any], bool]]:
    """Each state dict that has at least half of the model's trained tensors, and whether its names are a wrapper's."""
    own = model.state_dict()
    trained = {name for name, tensor in model.named_parameters() if tensor.requires_grad}
    wanted = {_plain(name.split(".")): name for name in own}
    by_prefix: dict[tuple[str, ...], dict[str, Any]] = collections.defaultdict(dict)
    wrapped, foreign = set(), set()
    for path, value in flattened(content):
        key = _plain(path)
        for cut in range(len(key)):
            name = wanted.get(key[cut:])
            if name and getattr(value, "shape", None) == getattr(own[name], "shape", None):
                by_prefix[key[:cut]][name] = value
                if any(path.count(part) > name.split(".").count(part) for part in WRAPPERS):
                    wrapped.add(key[:cut])
            elif name in trained:  # another model, whose layers have the same names
                foreign.add(key[:cut])
    trained_keys = {_plain(name.split(".")) for name in trained}
    for prefix, state in by_prefix.items():
        held = sum(_plain(name.split(".")) in trained_keys for name in state)
        if 2 * held >= len(trained_keys) and prefix not in foreign:
            yield state, prefix in wrapped


def _plain(path: Any) -> tuple[str, ...]:
    return tuple(part for part in path if part not in _SILENT)
