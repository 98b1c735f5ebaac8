import json
import subprocess
import sys

import pytest

from instep.suite.load import load_suite


def test_the_suite_covers_every_check():
    checks = {name for case in load_suite("pytorch").cases for name in case.checks.names}
    assert checks == {"steps", "parity", "accuracy", "speed", "resume", "reload"}


@pytest.mark.exhaustive
def test_the_suite_passes_through_the_flow(tmp_path):
    subprocess.run([sys.executable, "-m", "instep", "run", "pytorch", "--json", "result.json"], cwd=tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    # A busy machine may leave a speed undecided, which says nothing about the suite.
    unsettled = {(each["check"], each["verdict"]) for each in result["checks"] if each["verdict"] != "pass"}
    assert unsettled <= {("speed", "inconclusive")}
    assert len(result["checks"]) == 14


@pytest.mark.parametrize(("checks", "held"), [("resume: {ranks: 4}", 4), ("reload: {ranks: 3}", 3), ("resume: {}", 2)])
def test_a_case_holds_the_ranks_of_its_restarts(tmp_path, checks, held):
    (tmp_path / "train.py").touch()
    (suite := tmp_path / "suite.yaml").write_text(f"cases: [{{script: train.py, ranks: 2, checks: {{{checks}}}}}]")
    assert [case.ranks for case in load_suite(str(suite)).cases] == [held]
