"""Runs a test's body on fresh processes, and brings back how each ended."""

import inspect
import pickle
import secrets
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import cloudpickle
import pytest

from instep.launch import environment
from instep.launch.engines.base import Job, JobSpec
from instep.launch.engines.local import LocalEngine
from instep.records.folders import TrainingFolder
from instep.records.plan import PLAN_VARIABLE, Plan
from instep.records.setups import Setup
from instep.testing.plugin import Options

# After one rank has failed, the time in which the others may still tell their own end.
_GRACE_SECONDS = 1.0


def run_on_ranks(item: pytest.Function, options: Options) -> None:
    ranks: Any = item.callspec.params["ranks"]
    with (
        tempfile.TemporaryDirectory(prefix="instep-") as folder,
        LocalEngine().provision(ranks, cpu=options.cpu) as allocation,
    ):
        files = TrainingFolder(Path(folder))
        files.work.mkdir()
        test = files.work / "test.pickle"
        test.write_bytes(pickle.dumps({**_describe(item), **asdict(options), "backend": allocation.devices.backend}))
        temporary = Path(tempfile.gettempdir()) / f"instep-{secrets.token_hex(4)}"
        setup = Setup(module="instep.testing.rank", args=(folder, str(test)), cwd=Path.cwd(), ranks=ranks)
        plan = Plan(folder=folder, temporary=str(temporary), gpu=allocation.devices.kind == "gpu")
        # A test is not a training: it runs without the probe.
        processes = [
            replace(process, env={**process.env, PLAN_VARIABLE: ""})
            for process in environment.processes(setup, plan, allocation)
        ]
        job = allocation.start(
            JobSpec(processes=processes, files=files, temporary=temporary, guard=None, one_machine=True)
        )
        try:
            outcomes = _wait(job, files, ranks, options.timeout)
        finally:
            job.stop()
        logs = [files.log(rank).read_text(errors="replace") for rank in range(ranks)]
    concealer = setup.concealer
    for rank, log in enumerate(logs):
        item.add_report_section("call", f"rank {rank}", concealer.text(log))
    _conclude({rank: told | {"text": concealer.excerpt(told["text"])} for rank, told in outcomes.items()}, ranks)


def _describe(item: pytest.Function) -> dict[str, Any]:
    if inspect.iscoroutinefunction(item.obj):
        pytest.fail("The ranks marker can't run an async test. Call asyncio.run in a plain one.", pytrace=False)
    arguments = {}
    for name in inspect.signature(item.obj).parameters.keys() & item.funcargs.keys():
        try:
            arguments[name] = cloudpickle.dumps(item.funcargs[name])
        except Exception as error:
            advice = "Fixtures are made once and pickled: make this value in the test's body."
            raise pytest.fail.Exception(f"Can't send {name!r} to the ranks: {error}. {advice}", pytrace=False) from None
    return {
        "search_path": sys.path,
        "file": item.module.__file__,
        "module": item.module.__name__,
        "name": item.originalname,
        "instance": cloudpickle.dumps(item.instance),
        "arguments": arguments,
    }


def _wait(job: Job, files: TrainingFolder, ranks: int, timeout: float) -> dict[int, dict[str, Any]]:
    # Each rank times its own body, and reports where it stands. This limit is for one that can't.
    deadline = time.monotonic() + timeout + 120
    while True:
        job.verify()
        outcomes = {
            rank: {"kind": "failed", "time": status.time - _GRACE_SECONDS, "text": _died(status.code)}
            for rank, status in files.exits().items()
        } | files.messages("outcome")
        if any(outcome["kind"] != "passed" for outcome in outcomes.values()):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if len(outcomes) == ranks or time.monotonic() > deadline:
            return outcomes
        time.sleep(0.02)


def _died(code: int) -> str:
    return f"The process {f'was ended by signal {-code}' if code < 0 else f'exited with status {code}'}."


def _conclude(outcomes: dict[int, dict[str, Any]], ranks: int) -> None:
    by_time = sorted(outcomes.items(), key=lambda entry: entry[1]["time"])
    if failed := [(rank, outcome["text"]) for rank, outcome in by_time if outcome["kind"] == "failed"]:
        (first, text), later = failed[0], [str(rank) for rank, _ in sorted(failed[1:])]
        others = f"\nFailed after it: rank {', '.join(later)}." if later else ""
        pytest.fail(f"Rank {first} of {ranks} failed first.\n{text.rstrip()}{others}", pytrace=False)
    if late := [f"Rank {rank} {outcome['text']}" for rank, outcome in sorted(by_time) if outcome["kind"] == "timeout"]:
        pytest.fail("\n".join(late), pytrace=False)
    for _, outcome in by_time:
        if outcome["kind"] != "passed":
            (pytest.skip if outcome["kind"] == "skipped" else pytest.xfail)(outcome["text"])
    if silent := [str(rank) for rank in range(ranks) if rank not in outcomes]:
        pytest.fail(f"Rank {', '.join(silent)} of {ranks} ran into the timeout.", pytrace=False)
