"""What instep 0.1.0 stored opens whole."""

import csv
import gzip
import io
import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest

from instep.cases.outcomes import read_outcome
from instep.cli import main
from instep.gates.baseline import BaselineSource
from instep.records.folders import TrainingFolder
from instep.records.store import CaseFolder
from instep.runs.measured import Measured
from instep.suite.load import load_suite


def holds(now, stored):
    """Whether every stored value is still there. Fields may have been added since."""
    if isinstance(stored, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


def assert_whole(trace, lines):
    records = [json.loads(line) for line in lines]
    steps = [record for record in records if record.pop("kind") == "step"]
    assert (trace.header.rank, trace.header.world) == (records[0]["rank"], 2)
    assert steps and holds([asdict(step) for step in trace.steps], steps)
    assert trace.passes and trace.end


def test_show_prints_every_value_of_the_history(stored_run, capsys):
    stored = pd.read_parquet(stored_run / "cases" / "net" / "history.parquet")
    assert main(["show", str(stored_run), "--csv"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    shown = sorted((row["run"], row["metric"], float(row["step"]), float(row["value"])) for row in rows)
    assert len(shown) > 24
    assert shown == sorted(zip(stored["run"], stored["metric"], stored["step"], stored["value"], strict=True))


def test_the_run_equals_the_baseline_made_of_it(stored_run):
    compare = ["compare", str(stored_run), "baseline.json", "--run=candidate", "--rtol=0"]
    assert main([*compare, "--metric=loss", "--metric=val_accuracy"]) == 0
    baseline = Path("baseline.json")
    baseline.write_text(baseline.read_text().replace("0.90625", "0.95"))
    assert main([*compare, "--metric=val_accuracy"]) == 1


@pytest.mark.parametrize("suite", ["suite.yaml", "nightly"])
def test_trend_finds_the_run(project, suite, capsys):
    assert main(["trend", suite]) == 0
    shown = capsys.readouterr().out
    assert "1 run so far" in shown and "0.90625" in shown


@pytest.mark.parametrize("given", ["latest", "suite.yaml", "nightly", "{run.name}", "{run}", "{run}/result.json"])
def test_accepting_the_run_again_gives_the_same_baseline(stored_run, given):
    baseline = Path("baseline.json")
    stored = json.loads(baseline.read_text())
    stored_trace = Path(stored["cases"]["net"]["trace"].pop("file")).read_bytes()
    baseline.write_text(baseline.read_text().replace("0.90625", "0.95"))
    assert main(["baseline", "accept", given.format(run=stored_run)]) == 0
    accepted = json.loads(baseline.read_text())
    assert holds(accepted["cases"], stored["cases"])
    (trace,) = Path("baseline-traces").iterdir()
    assert (str(trace), trace.read_bytes()) == (accepted["cases"]["net"]["trace"]["file"], stored_trace)


def test_the_outcome_and_the_figures_are_read_back(stored_run):
    case = CaseFolder(stored_run / "cases" / "net")
    for read, path in ((read_outcome(case), case.outcome), (Measured.read(case.measured), case.measured)):
        stored = json.loads(path.read_text())
        del stored["format"]
        assert holds(asdict(read), stored)


def test_a_trainings_traces_are_read_back(stored_run):
    training = TrainingFolder(stored_run / "cases" / "net" / "candidate")
    for rank, trace in zip((0, 1), training.traces(), strict=True):
        assert_whole(trace, training.trace(rank).read_text().splitlines())


def test_the_suite_leads_to_its_baselines_trace(project):
    (case,) = load_suite("suite.yaml").cases
    assert (case.checks.names, case.ranks) == (["steps", "parity", "accuracy"], 2)
    ranks = gzip.decompress(Path("baseline-traces/net.jsonl.gz").read_bytes()).decode().strip().split("\n\n")
    for trace, stored in zip(BaselineSource.of(case.full).traces(), ranks, strict=True):
        assert_whole(trace, stored.splitlines())


@pytest.mark.slow
def test_the_stored_trace_passes_its_script_and_fails_one_with_other_maths(project, stored_run, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(project.parent / "prefect"))
    script = Path("train.py").read_text()
    Path("smoothed.py").write_text(script.replace("), targets)", "), targets, label_smoothing=0.01)"))
    baseline = json.loads(Path("baseline.json").read_text())
    baseline["cases"]["smoothed"] = baseline["cases"]["net"]
    Path("baseline.json").write_text(json.dumps(baseline))
    head, _, case = Path("suite.yaml").read_text().partition("      parity")[0].partition("cases:\n")
    case += "    reference: none\n"
    other = case.replace("name: net", "name: smoothed").replace("train.py", "smoothed.py")
    Path("suite.yaml").write_text(f"{head}cases:\n{case}{other}")
    done = subprocess.run([sys.executable, "-m", "instep", "run", "suite.yaml", "--json", "result.json"])
    result = json.loads(Path("result.json").read_text())
    assert (done.returncode, [check["verdict"] for check in result["checks"]]) == (1, ["pass", "fail"])
    assert {(finding["case"], finding["step"]) for finding in result["findings"]} == {("smoothed", 0)}
    assert result["cases"][0]["last_run"]["run"] == stored_run.name
