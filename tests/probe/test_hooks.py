import sys
from types import ModuleType

import pytest

from instep.probe import session as sessions
from instep.probe.hooks import expect_module, unpatched, when_imported, wrap, wrap_once_imported
from instep.records.plan import Plan


@pytest.fixture
def session(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "_current", sessions.Session(Plan(folder=str(tmp_path))))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    return sessions.current_session()


def test_a_module_is_patched_once_its_body_has_run_even_if_it_asks_halfway(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    (tmp_path / "outer_library.py").write_text("import inner_framework\nTRAINER = 1\n")
    (tmp_path / "inner_framework.py").write_text("")
    seen = []
    when_imported("inner_framework", lambda _: when_imported("outer_library", lambda outer: seen.append(outer.TRAINER)))
    import outer_library  # noqa: F401

    assert seen == [1]


def test_a_missing_target_is_recorded_unless_it_is_optional(session, tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "renamed_library"
    (package / "kept").mkdir(parents=True)
    (package / "__init__.py").write_text("class Trainer:\n    def fit(self):\n        return 1\n")
    (package / "kept" / "inner.py").write_text("raise ImportError('the probe must only look')")
    monkeypatch.syspath_prepend(package.parent)
    for target in ("Trainer.fit", "Trainer.log", "Logger.log"):
        wrap_once_imported(f"renamed_library:{target}", lambda original, *args: original(*args) + 1)
    wrap_once_imported("renamed_library:Trainer.new", print, optional=True)
    for module in ("kept.inner", "kept.gone"):
        expect_module("renamed_library", module)
    assert session.facts.missing_patches == ()
    import renamed_library

    assert renamed_library.Trainer().fit() == 2
    assert session.facts.missing_patches == tuple(
        f"renamed_library.{n}" for n in ("Trainer.log", "Logger", "kept.gone")
    )


@pytest.mark.parametrize(("framework", "missing"), [("torch", ()), ("keras", ("tensorflow.nn.relu",))])
def test_what_tensorflow_lacks_matters_only_to_keras(session, monkeypatch, framework, missing):
    monkeypatch.setattr(sessions.HeartbeatThread, "start", lambda _: None)
    wrap(ModuleType("tensorflow.nn"), "relu", print)
    session.open(rank=0, world=1, framework=framework, device="cpu", backend="")
    assert session.files.traces()[0].facts.missing_patches == missing


def test_the_original_is_found_under_several_patches():
    module = ModuleType("library")
    module.size = len
    for _ in range(2):
        wrap(module, "size", lambda original, sized: original(sized) + 1)
    assert module.size("ab") == 4
    assert unpatched(module.size) is len is unpatched(len)
