import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instep import read_history
from instep.suite.load import load_suite
from instep.text import decode

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufeff")))
def test_utf_8_is_never_misread(text):
    assert decode(text.encode()) == decode(text.encode("utf-8-sig")) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "text", ["é", "a", "µs,€", "Größe", "# coding: koi8-r\né", "1,0.5\n" * 100_000 + "ü"], ids=lambda text: text[:6]
)
def test_short_and_long_files(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_histories_and_suites_from_windows(tmp_path, encoding):
    (tmp_path / "h.csv").write_bytes("step,précision\r\n1,0.5\r\n".encode(encoding))
    assert list(read_history(tmp_path / "h.csv")["metric"]) == ["précision"]
    (tmp_path / "train.py").touch()
    suite = "cases: [{script: train.py, args: [café], checks: [steps]}]\r\n"
    (tmp_path / "suite.yaml").write_bytes(suite.encode(encoding))
    assert load_suite(tmp_path / "suite.yaml").cases[0].candidate.args == ("café",)
