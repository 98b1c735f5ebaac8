"""The JUnit file and the HTML page of `instep check` and `instep bisect`, each made only if it is asked for."""

import shlex
from dataclasses import replace
from pathlib import Path

from instep import __version__
from instep.records.results import Result
from instep.records.setups import Setup
from instep.runs.destinations import Destinations
from instep.runs.owners import checkout_top, git


def reports_of(
    result: Result, destinations: Destinations, candidate: Setup, reference: Setup | None
) -> dict[str, bytes]:
    reports = {}
    if "--junit" in destinations:
        from instep.render.junit import as_junit

        reports["--junit"] = as_junit(result, checkout_top(candidate.cwd))
    if "--html" in destinations:
        from instep.render.html import as_html  # matplotlib takes a second to import

        facts = {"Candidate": _command_line(candidate)} | ({"Reference": _command_line(reference)} if reference else {})
        facts |= {"Run in": str(candidate.cwd), "Commit": _commit(candidate.cwd), "instep": __version__}
        facts |= {"Logs and traces": result.about["folder"]}
        reports["--html"] = as_html(replace(result, about={"facts": facts})).encode()
    return reports


def _command_line(setup: Setup) -> str:
    """With the names of its variables alone: people put tokens there."""
    script = setup.script and setup.script.is_relative_to(setup.cwd) and setup.script.relative_to(setup.cwd)
    program = setup.command or (("-m", setup.module) if setup.module else (str(script or setup.script),))
    python = [setup.python] if setup.python and not setup.command else []
    words = shlex.join(setup.concealer.words((*python, *program, *setup.args)))
    return f"{words} (with {', '.join(setup.env)} set)" if setup.env else words


def _commit(folder: Path) -> str:
    if not (commit := git(folder, "rev-parse", "HEAD")):
        return "not in a git repository"
    return f"{commit}, with uncommitted changes" if git(folder, "status", "--porcelain", "-uno") else commit
