"""instep baseline accept RUN, and instep baseline export RUN"""

import argparse
import json
from pathlib import Path

from instep.errors import InputError
from instep.records.store import RunFolder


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

    print(printable("\n".join(_accept(options) if options.action == "accept" else _export(options))))
    return 0


def _accept(options: argparse.Namespace) -> list[str]:
    from instep.records.numbers import counted
    from instep.runs.accept import accept, cases_of

    found = _find_run(options.given)
    cases = cases_of(found, options.case)
    lines = []
    for path, entries in accept(cases, options.output).items():
        lines.append(f"Accepted run {found.id} into {path}")
        for name, entry in entries.items():
            held = [counted(len(entry.curves), "curve"), counted(len(entry.speed), "speed")]
            lines.append(f"  {name}: {', '.join(held)}{f', the steps in {entry.trace.file}' if entry.trace else ''}")
            if failed := [check for check, verdict in entry.origin.verdicts.items() if verdict == "fail"]:
                lines.append(f"    Warning: it failed {' and '.join(failed)} in that run. Is that as it should be?")
        if unnamed := [case.name for case in cases if case.name in entries and not case.measured.baseline]:
            lines.append(f"To gate against it, add `baseline: {path.name}` to {', '.join(unnamed)}.")
    return [*lines, "Review the change, and commit it with the suite."]


def _export(options: argparse.Namespace) -> list[str]:
    from instep.records.folders import write_whole
    from instep.runs.accept import cases_of, nvidia_curves, nvidia_throughput

    if not (options.throughput or options.inference or options.curves):
        raise InputError("Say what to write, with --throughput, --inference or --curves.")
    cases = cases_of(_find_run(options.given), options.case)
    documents = [
        (options.throughput, options.throughput and nvidia_throughput(cases)),
        (options.inference, options.inference and nvidia_throughput(cases, inference=True)),
        (options.curves, options.curves and nvidia_curves(cases)),
    ]
    for path, _ in documents:
        if path and path.exists() and (path.is_dir() or b'"metric_keys"' not in path.read_bytes()):
            raise InputError(f"{path} exists and is not in NVIDIA's format, so it is left as it is. Name another file.")
    for path, document in documents:
        if path:
            write_whole(path, json.dumps(document, indent=4, allow_nan=False) + "\n")
    return [f"Wrote {path}" for path, _ in documents if path]


def _find_run(given: str) -> RunFolder:
    from instep.runs.accept import find_run
    from instep.suite.load import load_suite

    path = Path(given).expanduser()
    return find_run(load_suite(path).name if path.is_file() and path.suffix != ".json" else given)
