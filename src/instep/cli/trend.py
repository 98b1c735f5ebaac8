"""instep trend SUITE"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from instep.errors import InputError
from instep.records.paths import user_path

if TYPE_CHECKING:
    from instep.runs.owners import Owner
    from instep.runs.trends import Trend


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", metavar="SUITE", help="a suite's file or name, or a history with a value per run")
    parser.add_argument("--case", action="append", default=[], metavar="NAME", help="this case only; repeatable")
    parser.add_argument("--metric", action="append", default=[], metavar="NAME", help="this one only; repeatable")
    parser.add_argument("--last", type=int, metavar="N", help="the suite's newest N runs only")
    parser.add_argument("--min-change", type=float, metavar="X", help="the smallest fraction that counts as a change")
    parser.add_argument("--html", type=Path, metavar="FILE", help="where to write the plots")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the changes there")


def run(options: argparse.Namespace) -> int:
    from instep.histories.frame import suggest
    from instep.records import store
    from instep.records.folders import write_whole
    from instep.records.results import Result
    from instep.render.trends import as_page, as_text
    from instep.render.words import printable
    from instep.runs.destinations import Destinations
    from instep.runs.output_kinds import RESULT, TRENDS
    from instep.runs.store import result_text
    from instep.runs.trends import LEAST_CHANGE, as_checks

    if options.last is not None and options.last < 1:
        raise InputError("--last counts runs, so it must be at least 1.")
    if options.min_change is not None and not 0 < options.min_change < 1:
        raise InputError("--min-change is a fraction between 0 and 1, such as 0.05 for 5%.")
    wanted_files = {"--json": (options.json, RESULT), "--html": (options.html, TRENDS)}
    destinations = Destinations(wanted_files, inputs=[user_path(options.suite)])
    name, trends, suite = _load(options.suite, options.last)
    for field in ("case", "metric"):
        wanted, known = getattr(options, field), list(dict.fromkeys(getattr(trend, field) for trend in trends))
        if unknown := [each for each in wanted if each not in known]:
            raise InputError(f"{name} has no {field} {unknown[0]}. {suggest(unknown[0], known)}")
        trends = [trend for trend in trends if not wanted or getattr(trend, field) in wanted]
    checks = as_checks(trends, options.min_change or (None if suite else LEAST_CHANGE))
    contents = {"--json": result_text(Result(checks=checks, about={"suite": name}))}
    if page := options.html:
        contents["--html"] = as_page(name, checks)
    elif suite and len(trends) <= 12:  # plots take a tenth of a second each
        write_whole(page := store.trend_page(name, suite.mark), as_page(name, checks))
    with destinations.keeping_stdout():
        sys.stdout.flush()
        sys.stdout.buffer.write(as_text(checks).encode() + b"\n")
        sys.stdout.buffer.flush()
    destinations.write(contents)
    with destinations.keeping_stdout():
        print(f"\nPlots: {printable(str(page))}" if page else "\nFor plots, add --html FILE.")
    return 0


def _load(given: str, last: int | None) -> tuple[str, list["Trend"], "Owner | None"]:
    from instep.histories.frame import one_run
    from instep.histories.read import read_history
    from instep.records import store
    from instep.runs.trends import load_trends, trends_of_history

    path = user_path(given)
    if path.is_file() and path.suffix not in (".yaml", ".yml"):
        return path.name, trends_of_history(path.name, one_run(read_history(path))), None
    suite = _suite(given, path)
    if not (trends := load_trends(suite, last, strict=True)):
        raise InputError(
            f"No run of the suite {suite.name} of {suite.folder} has measured anything. Trends come from `instep run` "
            f"of cases with a parity, accuracy or speed check. Runs are kept in {store.home()}."
        )
    return suite.name, trends, suite


def _suite(given: str, path: Path) -> "Owner":
    """Outside any project, a name will do as long as only one project's suite has it."""
    from instep.histories.frame import listed
    from instep.runs.find import is_project, suite_here, suites_named
    from instep.suite.load import load_suite, ready_suites

    if path.is_file() or is_project(path):
        return load_suite(given).owner
    if suite := suite_here(given):
        return suite
    elsewhere = {} if given in ready_suites() else {str(each.path): each for each in suites_named(given)}
    if not elsewhere:
        return load_suite(given).owner
    if len(elsewhere) > 1 or is_project(Path.cwd()):
        raise InputError(f"No suite {given} has run here, only {listed(elsewhere, 5)}. Give the file that you mean.")
    return elsewhere.popitem()[1].refreshed()
