import sys

from instep.probe.hooks import when_imported


def test_a_module_is_patched_once_its_body_has_run_even_if_it_asks_halfway(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    (tmp_path / "outer_library.py").write_text("import inner_framework\nTRAINER = 1\n")
    (tmp_path / "inner_framework.py").write_text("")
    seen = []
    when_imported("inner_framework", lambda _: when_imported("outer_library", lambda outer: seen.append(outer.TRAINER)))
    import outer_library  # noqa: F401

    assert seen == [1]
