"""Which loader is which: across a script's ranks, and between the candidate and its reference."""

from __future__ import annotations

import collections
import os
import sys
import weakref
import zlib
from typing import Any

from torch.utils import data

from instep.probe import frames, recorder

_TORCH_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(data.__file__)))

_keys: dict[int, tuple[str, str]] = {}  # by the loader's id: its key, and where it was made
_last_key_of_dataset: dict[int, tuple[str, str]] = {}
_datasets_at_site: dict[str, list[int]] = collections.defaultdict(list)
_matches: dict[str, dict[str, Any] | None] = {}  # a reference's loaders, to the candidate's
_kept_alive: list[Any] = []


def identify(loader: Any) -> tuple[str, str]:
    """A key for the loader that is the same on every rank: where it was made, and which data set of that place."""
    if id(loader) in _keys:
        return _keys[id(loader)]
    outside = [f for f in frames.outwards(sys._getframe()) if not f.f_code.co_filename.startswith(_TORCH_FOLDER)]
    outside = [f for f in outside if os.path.dirname(os.path.dirname(__file__)) not in f.f_code.co_filename]
    by_library = not outside or not frames.is_users(outside[0].f_code.co_filename)
    identity = _last_key_of_dataset.get(id(loader.dataset)) if by_library else None  # Lightning rebuilds loaders
    if identity is None:
        site = f"{zlib.crc32(repr([(f.f_code.co_name, f.f_lineno) for f in outside[:3]]).encode()):08x}"
        known = _datasets_at_site[site]
        if id(loader.dataset) not in known:
            known.append(id(loader.dataset))
            _on_death(loader.dataset, _forget, id(loader.dataset))
        identity = f"{site}.{known.index(id(loader.dataset))}", site
    _keys[id(loader)] = _last_key_of_dataset[id(loader.dataset)] = identity
    _on_death(loader, _keys.pop, id(loader), None)
    return identity


def _on_death(thing: Any, callback: Any, *args: Any) -> None:
    try:
        weakref.finalize(thing, callback, *args)
    except TypeError:  # a plain list: keep it alive, so that its id is never another's
        _kept_alive.append(thing)


def _forget(dataset: int) -> None:
    _last_key_of_dataset.pop(dataset, None)
    for known in _datasets_at_site.values():
        known[:] = [0 if other == dataset else other for other in known]


def _likeliest(key: str, site: str, size: int | None, shuffled: bool) -> dict[str, Any] | None:
    """The candidate's loader that this one of the reference's stands for."""
    free = [theirs for theirs in recorder.current().guide.get("loaders", []) if theirs not in _matches.values()]

    def likeness(theirs: dict[str, Any]) -> int:
        return int(8 * (theirs["key"] == key) + 4 * (theirs["dataset_size"] == size) + 2 * (theirs["site"] == site))

    best = max(free, key=lambda theirs: likeness(theirs) + (theirs["shuffled"] == shuffled), default=None)
    return best if best and (likeness(best) or best["shuffled"] == shuffled) else None


def counterpart(key: str, site: str, size: int | None, shuffled: bool) -> dict[str, Any]:
    """What the guide says of the loader; empty for the candidate, and where nothing fits."""
    if key not in _matches:
        _matches[key] = _likeliest(key, site, size, shuffled)
    return _matches[key] or {}
