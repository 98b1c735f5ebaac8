"""What the tests of suites and flows share."""

import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from instep.cases.run import Run
from instep.flows.case import validate_case

SCRIPTS = Path(__file__).parent / "flows" / "scripts"


def write_suite(folder, *cases, top=""):
    """A suite of cases, each the inside of a YAML mapping, beside a copy of the scripts."""
    if not (folder / "train.py").exists():
        shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
    path = folder / "suite.yaml"
    path.write_text(f"{top}\ncases:\n" + "".join(f"  - {{{' '.join(case.split())}}}\n" for case in cases))
    return path


class AllProved(dict):
    """Spares a test the preflight."""

    def __contains__(self, key):
        return True

    def __missing__(self, key):
        return []


def run_of(suite):
    run = Run(suite, secrets.token_hex(3))
    run.proofs = AllProved()
    return run


def validate_only_case(suite):
    """Its chain of tasks, which outside a flow are plain functions."""
    [case] = suite.cases
    return validate_case(run_of(suite), case)


def quick(name, *args, more=""):
    """A case that passes if the script's first argument is a score of 0.9 or more."""
    return (
        f"name: '{name}', script: quick.py, args: {[str(word) for word in args]}, ranks: 1, reference: none, "
        f"history: log.csv, checks: {{accuracy: {{val_accuracy: {{min: 0.9}}}}}}, {more}"
    )


def processes_with(word):
    return [each for each in psutil.process_iter(["cmdline"]) if str(word) in (each.info["cmdline"] or [])]


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.3)
    return value


def gone(processes):
    """A zombie has ended: it only waits for the system to reap it."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True
