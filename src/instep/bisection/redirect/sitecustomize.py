"""Turns imports from the user's checkout to the work tree, or every commit would train with today's code.

An editable install, PYTHONPATH and the script's own `sys.path.insert` can all lead into the checkout.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
_LIBRARIES = (Path(os.__file__).resolve().parent, _HERE.parents[2])  # Python's, and instep


class _Redirect:
    def __init__(self, checkout: str, tree: str) -> None:
        self._checkout, self._tree = Path(checkout), Path(tree)

    def moved(self, path: str) -> str | None:
        """None for a path that stays as it is."""
        real = Path(os.path.realpath(path))
        is_library = any(map(real.is_relative_to, _LIBRARIES)) or any(part.endswith("-packages") for part in real.parts)
        # The work tree's own links to untracked files lead back into the checkout.
        if is_library or not real.is_relative_to(self._checkout) or Path(path).absolute().is_relative_to(self._tree):
            return None
        return str(self._tree / real.relative_to(self._checkout))

    def path_hook(self, entry: str) -> Any:
        if (folder := self.moved(entry)) is None:
            raise ImportError
        return pkgutil.get_importer(folder) or importlib.machinery.FileFinder(folder)  # which finds nothing


class _EditableFinder:
    """Some editable installs know each package's file, and never look at sys.path."""

    def __init__(self, finder: Any, redirect: _Redirect) -> None:
        self._finder, self._redirect = finder, redirect

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finder, name)

    def find_spec(self, name: str, *where: Any, **options: Any) -> Any:
        spec = self._finder.find_spec(name, *where, **options)
        if not (spec and spec.has_location and (file := self._redirect.moved(spec.origin))):
            return spec
        return importlib.util.spec_from_file_location(name, file) if os.path.isfile(file) else None


def _install() -> None:
    redirect = _Redirect(*json.loads(os.environ["INSTEP_REDIRECT"]))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != str(_HERE)]
    sys.path_hooks.insert(0, redirect.path_hook)
    sys.path_importer_cache.clear()
    sys.meta_path[:] = [
        _EditableFinder(finder, redirect) if "editable" in finder.__module__ else finder for finder in sys.meta_path
    ]
    if (hidden := importlib.machinery.PathFinder.find_spec("sitecustomize")) and hidden.loader:
        module = sys.modules[hidden.name] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


if __name__ == "sitecustomize":
    _install()
