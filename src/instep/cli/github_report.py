"""Hands a result to GitHub Actions. Nothing here can change a verdict."""

import os
import sys
from pathlib import Path

from instep.cli.github_shield import SUMMARY_VARIABLE
from instep.records.results import Result
from instep.render.annotations import annotations
from instep.render.job_summary import job_summary

# The runner drops a step's whole summary if it is over 1 MiB. The rest is for the step's later commands.
SUMMARY_BYTES = 1_000_000


def annotate(result: Result) -> None:
    commands = annotations(result, Path(os.environ.get("GITHUB_WORKSPACE") or Path.cwd()))
    sys.stdout.flush()
    try:
        sys.stdout.buffer.write("".join(f"{command}\n" for command in commands).encode())
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # or Python would flush again as it ends, and change the exit code
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def append_summary(result: Result) -> None:
    if not (path := os.environ.get(SUMMARY_VARIABLE)):
        return
    try:
        with open(path, "ab") as file:
            summary = job_summary(result, room=SUMMARY_BYTES - os.fstat(file.fileno()).st_size)
            file.write(summary.encode())
        problem = None if summary else "it is full"
    except OSError as error:
        problem = error.strerror
    if problem:
        print(f"instep: The job summary {path} was not written, which changes no verdict: {problem}.", file=sys.stderr)
