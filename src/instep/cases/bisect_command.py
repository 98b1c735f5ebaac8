"""The command that bisects a case, ready for a shell."""

import math
import os
import shlex
from dataclasses import replace

from instep.records.setups import Setup
from instep.suite.cases import Case
from instep.suite.load import Suite
from instep.suite.models import StepOptions


def bisect_command(suite: Suite, case: Case, good: str, bad: str | None) -> str:
    """Without `bad`, the search takes in the uncommitted changes."""
    words = ["instep", "bisect", "--good", good[:12], *(("--bad", bad[:12]) if bad else ())]
    options = case.checks.steps or StepOptions()
    setup = replace(case.candidate, args=(*case.candidate.args, *options.args))
    program = _program(setup)
    # The values of variables are never shown, and a concealed argument would not run.
    if setup.env or case.secrets or setup.concealer.words(program) != program:
        return shlex.join([*words, "--suite", str(suite.path), f"--case={case.name}"])
    given = {
        "--ranks": setup.force_ranks and setup.ranks,
        "--steps": options.steps,
        "--seed": setup.seed,
        "--timeout": setup.timeout and math.ceil(setup.timeout),
        "--python": setup.python,
        "--guard": setup.guard != "auto" and setup.guard,
    }
    words += [word for option, value in given.items() if value for word in (option, str(value))]
    words += ["--cpu"] * suite.settings.engine.cpu + ["--strict"] * options.strict
    words += [word for cause in case.allow for word in ("--allow", cause)]
    return f"cd {shlex.quote(str(setup.cwd))} && {shlex.join([*words, *program])}"


def _program(setup: Setup) -> list[str]:
    if setup.script:
        script = os.path.relpath(setup.script, setup.cwd)
        return [f"./{script}" if script.startswith("-") else script, *setup.args]
    return ["-m", setup.module, *setup.args] if setup.module else ["--", *setup.command, *setup.args]
