"""The step check as an assertion."""

import os
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from instep.errors import InputError
from instep.launch.engines.local import LocalEngine, default_ranks
from instep.launch.software import check_startable
from instep.launch.training import Runner
from instep.records.results import Result, Verdict
from instep.records.setups import Setup
from instep.render.steps.result import as_result
from instep.render.terminal import as_text
from instep.runs.store import create_run, write_result
from instep.stepcheck.driver import check_steps
from instep.stepcheck.rules.registry import check_allowed

PathLike = str | os.PathLike[str]


def assert_in_step(
    script: PathLike,
    args: Sequence[object] = (),
    *,
    ranks: int | None = None,
    steps: int | None = None,
    strict: bool = False,
    allow: Collection[str] = (),
    cpu: bool = False,
    reference: PathLike | None = None,
    env: Mapping[str, str] | None = None,
    cwd: PathLike | None = None,
    timeout: float | None = None,
) -> Result:
    """Runs `instep check` on the script, and raises AssertionError with its report unless the verdict is pass.

    A relative path is looked for in the working folder, then beside the calling test. `reference` is another script
    to compare with.
    """
    __tracebackhide__ = True
    if isinstance(args, str):
        raise InputError(f"Give the arguments as a list, such as {args.split()!r}.")
    if (ranks is not None and ranks < 1) or (steps is not None and steps < 1):
        raise InputError("ranks and steps must be at least 1.")
    allowed = [allow] if isinstance(allow, str) else list(allow)
    check_allowed(allowed)
    folders = [Path(cwd or ".").resolve(), Path(sys._getframe(1).f_code.co_filename).resolve().parent]

    def find(path: PathLike) -> Path:
        return next((folder / path for folder in folders if (folder / path).exists()), folders[0] / path)

    candidate = Setup(
        script=find(script),
        args=tuple(map(str, args)),
        cwd=folders[0],
        ranks=ranks or 0,
        env=dict(env or {}),
        timeout=timeout,
    )
    candidate = replace(candidate, ranks=ranks or default_ranks(candidate))
    one_process = replace(candidate, ranks=1, script=find(reference or script))
    check_startable(candidate)
    check_startable(one_process)
    run = create_run("pytest")
    with LocalEngine().provision(candidate.ranks, [candidate], cpu=cpu) as allocation:
        runner = Runner(allocation, run.case(candidate.title))
        found = check_steps(runner, candidate, one_process, steps=steps, strict=strict, allow=allowed)
    check = as_result(found, runner.ran_on)
    check.details += runner.remarks
    result = Result(checks=[replace(check, case=candidate.title)])
    if result.verdict != Verdict.PASS:
        write_result(run.result, result)
        raise AssertionError(f"{candidate.title} is not shown to be in step: {result.verdict}\n{as_text(result)}")
    shutil.rmtree(run.root, ignore_errors=True)  # only a failure's logs are worth their space
    return result
