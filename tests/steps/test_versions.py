import sys
import types

import pandas

from instep.probe import versions


def test_every_imported_package_counts_and_none_is_asked_for_more(monkeypatch):
    lazy = types.ModuleType("lazy")
    lazy.__file__, lazy.__getattr__ = "/venv/site-packages/lazy/__init__.py", lambda name: 1 / 0
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    monkeypatch.setitem(sys.modules, "blocked", None)
    found = versions.loaded()
    assert found["pandas"] == pandas.__version__
    assert not {"lazy", "blocked", "json", "re"} & set(found)
