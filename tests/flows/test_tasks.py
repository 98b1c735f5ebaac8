"""The tasks as Prefect records them, in instep's flow and in the manual's."""

import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from suite_kit import write_suite

DOCS = Path(__file__).parents[2] / "docs"
PAIR = "name: pair, script: quick.py, args: ['0.95'], ranks: 1, history: log.csv"
TOY_GATE = """
from instep.gates import registry
from instep.gates.gate import Gate
from instep.gates.limits import Options
from instep.gates.scorecard import Scorecard

class Rows(Options):
    at_least: int

def judge(histories, options):
    card, rows = Scorecard("rows"), len(histories.frame)
    limit = f"at least {options.at_least}"
    card.passed("rows", str(rows), limit) if rows >= options.at_least else card.failed("rows", str(rows), limit, "few-rows", "Too few.")
    return card.result()

registry.GATES["rows"] = Gate(name="rows", options=Rows, judge=judge)

from suite_kit import run_of, validate_case
from instep.suite.load import load_suite
run = run_of(load_suite("suite.yaml"))
print(*(validate_case(run, case).verdict for case in run.suite.cases))
"""  # noqa: E501


@pytest.fixture(autouse=True)
def no_server(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    monkeypatch.delenv("PREFECT_API_URL", raising=False)


@pytest.mark.slow
def test_every_training_is_a_task_run_and_edges_join_a_cases_tasks(tmp_path, instep_home):
    steps = "name: net, script: train.py, ranks: 2, checks: {steps: {steps: 4, args: [--summed]}}"
    full = (
        f"{PAIR}, seeds: 2, checks: {{parity: {{val_accuracy: {{atol: 0}}}}, accuracy: {{val_accuracy: {{min: 1}}}}}}"
    )
    write_suite(tmp_path, steps, full)
    done = subprocess.run([sys.executable, "-m", "instep", "run", "suite.yaml"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 1, done.stderr.decode()
    with closing(sqlite3.connect(tmp_path / "prefect/prefect.db")) as stored:
        rows = stored.execute("select id, name, state_name, task_inputs from task_run").fetchall()
    names, states = {row[0]: row[1] for row in rows}, {row[1]: row[2] for row in rows}
    before = {row[1]: {names[one["id"]] for each in json.loads(row[3]).values() for one in each} for row in rows}

    trained = {
        path.parent for path in instep_home.glob("runs/*/*/cases/*/*/plan.json") if path.parent.name != "preflight"
    }
    assert {f"{path.parent.name}: train {path.name}" for path in trained} == {n for n in states if ": train " in n}
    assert (states["net: check steps"], states["net: train steps-candidate"]) == ("Fail", "Completed")
    assert "net: check steps" in before["net: train steps-reference"]
    assert "pair: provision devices" in before["pair: train candidate"]
    assert "pair: train candidate" in before["pair: train reference"]
    assert {"pair: train candidate", "pair: train reference", "pair: repeat"} <= before["pair: collect histories"]
    assert before["pair: check parity"] == before["pair: check accuracy"] == {"pair", "pair: collect histories"}
    assert states["pair"] == "Fail" and "pair" in before["pair: publish"]
    assert all(earlier.startswith("pair") for name in before if name.startswith("pair:") for earlier in before[name])


@pytest.mark.slow
def test_the_manuals_own_flow_runs(tmp_path):
    blocks = (
        block for page in DOCS.glob("*.md") for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    )
    (tmp_path / "own.py").write_text(next(block for block in blocks if "@flow" in block))
    write_suite(tmp_path, f"{PAIR}, reference: {{args: ['0.5']}}, checks: {{parity: {{val_accuracy: {{atol: 0.1}}}}}}")
    env = {**os.environ, "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300"}
    printed = subprocess.check_output([sys.executable, "own.py", "suite.yaml"], cwd=tmp_path, env=env, text=True)
    assert re.search(r"candidate +0.95\n +reference +0.50", printed) and printed.endswith("fail\n")


@pytest.mark.slow
def test_a_gate_needs_only_to_be_registered(tmp_path):
    cases = (f"{PAIR.replace('pair', f'n{count}')}, checks: {{rows: {{at_least: {count}}}}}" for count in (1, 99))
    write_suite(tmp_path, *cases)
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    assert subprocess.check_output([sys.executable, "-c", TOY_GATE], cwd=tmp_path, env=env, text=True) == "pass fail\n"
