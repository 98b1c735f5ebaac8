"""Which loader is which, across a script's ranks."""

from __future__ import annotations

import collections
import os
import sys
import weakref
import zlib
from typing import Any

import torch

from instep.probe import frames

_TORCH_FOLDER = os.path.dirname(torch.__file__)


class Identities:
    def __init__(self) -> None:
        self._keys: dict[int, tuple[str, str]] = {}  # by the loader's id: its key, and where it was made
        self._last_key_of_dataset: dict[int, tuple[str, str]] = {}
        self._datasets_at_site: dict[str, list[int]] = collections.defaultdict(list)
        self._kept_alive: list[Any] = []

    def identify(self, loader: Any) -> tuple[str, str]:
        """Its key, which is the same on every rank, and where it was made. Keys tell a place's data sets apart."""
        if id(loader) in self._keys:
            return self._keys[id(loader)]
        inside = (_TORCH_FOLDER, frames.PROBE_FOLDER)
        outside = [f for f in frames.outwards(sys._getframe()) if not f.f_code.co_filename.startswith(inside)]
        by_library = not outside or not frames.is_users(outside[0].f_code.co_filename)
        dataset = id(loader.dataset)
        identity = self._last_key_of_dataset.get(dataset) if by_library else None  # Lightning rebuilds loaders
        if identity is None:
            site = f"{zlib.crc32(repr([(f.f_code.co_name, f.f_lineno) for f in outside[:3]]).encode()):08x}"
            known = self._datasets_at_site[site]
            if dataset not in known:
                known.append(dataset)
                self._on_death(loader.dataset, self._forget, dataset)
            identity = f"{site}.{known.index(dataset)}", site
        self._keys[id(loader)] = self._last_key_of_dataset[dataset] = identity
        self._on_death(loader, self._keys.pop, id(loader), None)
        return identity

    def _on_death(self, thing: Any, callback: Any, *args: Any) -> None:
        try:
            weakref.finalize(thing, callback, *args)
        except TypeError:  # a plain list: keep it alive, so that its id is never another's
            self._kept_alive.append(thing)

    def _forget(self, dataset: int) -> None:
        self._last_key_of_dataset.pop(dataset, None)
        for known in self._datasets_at_site.values():
            known[:] = [0 if other == dataset else other for other in known]
