"""instep compare MEASURED BASELINE"""

import argparse
import math
from pathlib import Path

from instep.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("measured", type=Path, metavar="MEASURED", help="a history file or folder, of any format")
    parser.add_argument("baseline", type=Path, metavar="BASELINE", help="the one to hold it against")
    parser.add_argument("--metric", action="append", default=[], metavar="NAME", help="this one only; repeatable")
    parser.add_argument("--rtol", type=_size, metavar="X", help="two-sided: |a - b| <= atol + rtol * |b| at each step")
    parser.add_argument("--atol", type=_size, metavar="X")
    parser.add_argument("--margin", type=_size, metavar="X", help="one-sided: at most this fraction worse at each step")
    parser.add_argument("--better", choices=["higher", "lower"], help="where the metric's name doesn't say")
    parser.add_argument("--from-step", type=_count, metavar="N", help="compare from this step on, inclusive")
    parser.add_argument("--from-epoch", type=_count, metavar="N", help="compare from this epoch on, inclusive")
    parser.add_argument("--pattern", metavar="REGEX", help=r"for a script's output: 'loss (?P<loss>\S+)'")
    parser.add_argument("--run", dest="measured_run", metavar="NAME", help="which run, if MEASURED holds several")
    parser.add_argument("--baseline-run", metavar="NAME", help="the same for BASELINE")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result there")


def _size(text: str) -> float:
    try:
        if math.isfinite(number := float(text)) and number >= 0:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up, such as 0.1 or 1e-4")


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def run(options: argparse.Namespace) -> int:
    from instep.cli.results import deliver
    from instep.gates.compare import Question, compare
    from instep.gates.limits import Tolerance
    from instep.histories.frame import one_run
    from instep.histories.read import read_either_way
    from instep.records.paths import user_path
    from instep.records.results import Result
    from instep.runs.destinations import Destinations
    from instep.runs.output_kinds import RESULT

    _check_usage(options)
    inputs = map(user_path, (options.measured, options.baseline))
    destinations = Destinations({"--json": (options.json, RESULT)}, inputs)
    tolerance = Tolerance(
        atol=options.atol, rtol=options.rtol, from_step=options.from_step, from_epoch=options.from_epoch
    )
    question = Question(metrics=options.metric, tolerance=tolerance, margin=options.margin, better=options.better)
    measured, baseline = read_either_way([options.measured, options.baseline], options.pattern)
    measured = one_run(measured, options.measured_run)
    baseline = one_run(baseline, options.baseline_run, how="--baseline-run")
    check = compare(measured, baseline, question)
    check.case = options.measured.name
    result = Result(checks=[check], about={"measured": str(options.measured), "baseline": str(options.baseline)})
    return deliver(result, destinations)


def _check_usage(options: argparse.Namespace) -> None:
    two_sided = options.rtol is not None or options.atol is not None
    if options.margin is not None and two_sided:
        raise InputError("--margin is one-sided, and --rtol and --atol are two-sided. Give one kind.")
    if options.margin is not None and options.margin >= 1:
        raise InputError(f"--margin is a fraction between 0 and 1, such as 0.1 for 10%, not {options.margin:g}.")
    if options.better and two_sided:
        raise InputError("--better goes with --margin: --rtol and --atol allow no more either way.")
