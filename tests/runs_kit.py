"""Finished runs that cost no training, for the tests of what is done with runs."""

import itertools
import shutil
from pathlib import Path

from instep.cases.outcomes import Outcome, write_outcome
from instep.records.results import CheckResult, Result, Verdict
from instep.records.store import RunFolder, suite_folder
from instep.runs.measured import Measured
from instep.runs.store import write_result
from instep.suite.load import load_suite

(_TRAINED,) = (Path(__file__).parent / "compatibility" / "stored" / "home").glob("runs/*/*/cases/net")
_SECONDS = itertools.count(100_000)


def project(folder, baselines=("baseline.json",)):
    """A project whose suite has the default name, and a case for each baseline."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.py").write_text("print('training')\n")
    cases = (
        f"- {{name: net{number}, script: train.py, baseline: {baseline}, checks: [steps]}}\n"
        for number, baseline in enumerate(baselines)
    )
    (folder / "suite.yaml").write_text("cases:\n" + "".join(cases))
    return folder


def finished_run(suite, throughput=100.0, *, with_owner=True):
    """A later run than any before. Without an owner it is as instep 0.1.0 left it."""
    suite = load_suite(suite)
    second = next(_SECONDS)
    run = RunFolder(suite_folder(suite.name) / f"20260101-{second}-m{second}")
    checks = [CheckResult(case=case.name, check="steps", verdict=Verdict.PASS, summary="So.") for case in suite.cases]
    for number, (case, check) in enumerate(zip(suite.cases, checks, strict=True)):
        folder, baseline = run.case(case.name), case.full.baseline_path
        speed = {"ranks": 2, "batch_size": 16 + number, "throughput": throughput, "inference": 3 * throughput}
        Measured(case=case.name, baseline=baseline and str(baseline), speed=speed).write(folder.measured)
        write_outcome(folder, Outcome(case=case.name, checks=[check]))
        for path in (folder.history, folder.step_trace):
            shutil.copy(_TRAINED / path.name, path)
    about = {"suite": suite.name, "suite_file": str(suite.path), "run": run.id, "folder": str(run.root), "ended": "1"}
    about["cases"] = [{"name": case.name, "verdict": "pass"} for case in suite.cases]
    write_result(run.result, Result(checks=checks, about=about))
    if with_owner:
        suite.owner.write(run.owner)
    return run


def files_in(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
