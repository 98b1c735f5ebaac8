import json
import subprocess
import sys
from pathlib import Path

import pytest

import instep


@pytest.mark.slow
def test_a_padded_evaluation_fails_the_check(tmp_path):
    script, result = Path(__file__).with_name("evaluates.py"), tmp_path / "result.json"
    command = [sys.executable, "-m", "instep", "check", "--cpu", "--ranks", "2", "--json", result, script, "padded"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 1
    assert [(f["cause"], f["metric"]) for f in json.loads(result.read_text())["findings"]] == [
        ("metric-differs", "val_loss")
    ]


@pytest.mark.parametrize(
    ("ranks", "samples"),
    [
        pytest.param(2, 21, marks=pytest.mark.slow),
        pytest.param(3, 2, marks=pytest.mark.exhaustive),
        pytest.param(2, 801, marks=pytest.mark.exhaustive),  # long enough to be shortened, with 101 and 100 batches
    ],
)
def test_it_passes_with_the_evaluator(ranks, samples):
    (check,) = instep.assert_in_step("evaluates.py", ["evaluator", samples], ranks=ranks, cpu=True, strict=True).checks
    assert not check.findings
    assert "val_loss" in " ".join([check.summary, *check.details])


@pytest.mark.exhaustive
def test_the_assertion_carries_the_report():
    with pytest.raises(AssertionError, match=r"val_loss(.|\n)*metric-differs"):
        instep.assert_in_step("evaluates.py", ["padded"], ranks=2, cpu=True)


@pytest.mark.parametrize("options", [{"script": "missing.py"}, {"args": "-x 1"}, {"ranks": 0}, {"allow": ["nope"]}])
def test_misuse_starts_nothing(options, instep_home):
    with pytest.raises(instep.InputError):
        instep.assert_in_step(**{"script": "evaluates.py", **options})
    assert not list(instep_home.iterdir())
