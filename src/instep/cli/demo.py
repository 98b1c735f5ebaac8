"""`instep demo`: the step check on a script with a planted fault, and on the same script without it."""

import argparse
import importlib.util
import os
from pathlib import Path

from instep import cli, configs
from instep.errors import InputError
from instep.records.results import Verdict


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no options."""


def run(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise InputError("The demo needs PyTorch: pip install torch")
    os.environ.pop("GITHUB_ACTIONS", None)  # a planted fault must not be reported as the pull request's
    script = Path(configs.__file__).parent / "demo" / "bypassed_wrapper.py"
    check = ["check", "--cpu", "--ranks", "2", str(script)]
    print(f"{script} runs without an error, and its loss goes down. Is it right?\n", flush=True)
    print(f"$ instep check {script.name}", flush=True)
    faulty = cli.main(check)
    print(f"\n$ instep check {script.name} --fixed", flush=True)
    fixed = cli.main([*check, "--fixed"])
    as_planned = (faulty, fixed) == (Verdict.FAIL.exit_code, Verdict.PASS.exit_code)
    return 0 if as_planned else Verdict.ERROR.exit_code
