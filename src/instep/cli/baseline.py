"""instep baseline accept RUN, and instep baseline export RUN"""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from instep.errors import InputError
from instep.records.paths import user_path
from instep.runs.destinations import Destinations
from instep.runs.output_kinds import BASELINE, CURVES, THROUGHPUT

if TYPE_CHECKING:
    from instep.runs.find import FoundRun


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    accept = actions.add_parser("accept", help="make a run the baseline of its cases")
    accept.add_argument("--output", type=Path, metavar="FILE", help="in place of the file that each case names")
    export = actions.add_parser("export", help="write a run's figures in NVIDIA's QA formats")
    export.add_argument("--throughput", type=Path, metavar="FILE", help="training throughput by GPUs and batch size")
    export.add_argument("--inference", type=Path, metavar="FILE", help="the same for inference")
    export.add_argument("--curves", type=Path, metavar="FILE", help="one case's metrics by epoch")
    for action in (accept, export):
        action.add_argument("given", metavar="RUN", help="a run's id or folder, a suite (its latest run), or `latest`")
        action.add_argument("--case", action="append", default=[], metavar="NAME", help="this case only; repeatable")


def run(options: argparse.Namespace) -> int:
    from instep.render.words import printable

    destinations, lines = _accept(options) if options.action == "accept" else _export(options)
    with destinations.keeping_stdout():
        print(printable("\n".join(lines)))
    return 0


def _accept(options: argparse.Namespace) -> tuple[Destinations, list[str]]:
    from instep.records.numbers import counted
    from instep.runs.accept import accept, cases_of

    destinations = Destinations({"--output": (options.output, BASELINE)})
    found = _find_run(options.given)
    cases = cases_of(found, options.case)
    lines = []
    for path, entries in accept(cases, destinations["--output"].path if options.output else None).items():
        lines.append(f"Accepted run {found.folder.id} into {path}")
        for name, entry in entries.items():
            held = [counted(len(entry.curves), "curve"), counted(len(entry.speed), "speed")]
            lines.append(f"  {name}: {', '.join(held)}{f', the steps in {entry.trace.file}' if entry.trace else ''}")
            if failed := [check for check, verdict in entry.origin.verdicts.items() if verdict == "fail"]:
                lines.append(f"    Warning: it failed {' and '.join(failed)} in that run. Is that as it should be?")
        if unnamed := [case.name for case in cases if case.name in entries and not case.measured.baseline]:
            lines.append(f"To gate against it, add `baseline: {path.name}` to {', '.join(unnamed)}.")
    return destinations, [*lines, "Review the change, and commit it with the suite."]


def _export(options: argparse.Namespace) -> tuple[Destinations, list[str]]:
    from instep.runs.accept import cases_of
    from instep.runs.export import nvidia_curves, nvidia_throughput

    if not (options.throughput or options.inference or options.curves):
        raise InputError("Say what to write, with --throughput, --inference or --curves.")
    destinations = Destinations(
        {
            "--throughput": (options.throughput, THROUGHPUT),
            "--inference": (options.inference, THROUGHPUT),
            "--curves": (options.curves, CURVES),
        }
    )
    cases = cases_of(_find_run(options.given), options.case)
    documents = {
        "--throughput": options.throughput and nvidia_throughput(cases),
        "--inference": options.inference and nvidia_throughput(cases, inference=True),
        "--curves": options.curves and nvidia_curves(cases),
    }
    texts = {option: json.dumps(one, indent=4, allow_nan=False) + "\n" for option, one in documents.items() if one}
    destinations.write(texts)
    return destinations, [f"Wrote {destinations[option].path}" for option in texts]


def _find_run(given: str) -> "FoundRun":
    from instep.runs.find import LATEST, find_run, is_project, latest_run
    from instep.suite.load import load_suite

    path = user_path(given)
    if given != LATEST and (is_project(path) or (path.is_file() and path.suffix != ".json")):
        return latest_run(load_suite(path).owner)
    return find_run(given)
