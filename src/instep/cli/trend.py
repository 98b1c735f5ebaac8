"""instep trend SUITE"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from instep.errors import InputError

if TYPE_CHECKING:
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
    from instep.runs.trends import LEAST_CHANGE, as_checks

    if options.last is not None and options.last < 1:
        raise InputError("--last counts runs, so it must be at least 1.")
    if options.min_change is not None and not 0 < options.min_change < 1:
        raise InputError("--min-change is a fraction between 0 and 1, such as 0.05 for 5%.")
    for path in filter(None, (options.html, options.json)):
        if path.is_dir() or path.resolve() == Path(options.suite).resolve():
            raise InputError(f"{path} is a folder or the input itself. Give the name of another file to write.")
    name, trends, is_suite = _load(options.suite, options.last)
    for field in ("case", "metric"):
        wanted, known = getattr(options, field), list(dict.fromkeys(getattr(trend, field) for trend in trends))
        if unknown := [each for each in wanted if each not in known]:
            raise InputError(f"{name} has no {field} {unknown[0]}. {suggest(unknown[0], known)}")
        trends = [trend for trend in trends if not wanted or getattr(trend, field) in wanted]
    checks = as_checks(trends, options.min_change or (None if is_suite else LEAST_CHANGE))
    sys.stdout.flush()
    sys.stdout.buffer.write(as_text(checks).encode() + b"\n")
    sys.stdout.buffer.flush()
    if options.json:
        store.write_result(options.json, Result(checks=checks, about={"suite": name}))
    # Plots take a tenth of a second each, so a large suite gets them only on request.
    if page := options.html or (store.trend_page(name) if is_suite and len(trends) <= 12 else None):
        write_whole(page, as_page(name, checks))
    print(f"\nPlots: {printable(str(page))}" if page else "\nFor plots, add --html FILE.")
    return 0


def _load(given: str, last: int | None) -> tuple[str, list["Trend"], bool]:
    from instep.histories.frame import one_run
    from instep.histories.read import read_history
    from instep.records import store
    from instep.runs.trends import load_trends, trends_of_history
    from instep.suite.load import load_suite

    path = Path(given).expanduser()
    if path.is_file() and path.suffix not in (".yaml", ".yml"):
        return path.name, trends_of_history(path.name, one_run(read_history(path))), False
    name = given if not path.is_file() and store.suite_folder(given).is_dir() else load_suite(given).name
    if not (trends := load_trends(name, last)):
        raise InputError(
            f"No run of {name} in {store.home()} has measured anything. Trends come from `instep run` of cases with a "
            "parity, accuracy or speed check; INSTEP_HOME says where runs are kept."
        )
    return name, trends, True
