"""Runs the corpus and prints its score. Words on the command line choose the cases that contain one of them."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from corpus.cases import CASES
from corpus.warm import warm_allocation

from instep.engines.local import LocalEngine
from instep.render.terminal import as_text
from instep.results import Result

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("words", nargs="*")
parser.add_argument("--cold", action="store_true", help="start every rank from nothing, as instep check does")
parser.add_argument("--warm-only", action="store_true", help="leave out the cases that need that")
parser.add_argument("--show", action="store_true", help="print every report, not only the wrong ones")
options = parser.parse_args()
chosen = [case for case in CASES if any(word in case.id for word in options.words or [""])]
chosen = [case for case in chosen if not (case.cold and options.warm_only)]
right = []
with warm_allocation() as warm, LocalEngine().provision(4, cpu=True) as cold:
    for case in chosen:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            result = case.run(cold if case.cold or options.cold else warm, Path(folder))
        mistakes = case.mistakes(result)
        right += [case] * (not mistakes)
        print(
            f"{'WRONG' if mistakes else 'right'} {time.monotonic() - began:5.1f} s  {case.id}  {'; '.join(mistakes)}",
            flush=True,
        )
        if mistakes or options.show:
            print(as_text(Result(checks=[result])), flush=True)
for verdict, label in (
    ("pass", "healthy scripts passed"),
    ("fail", "faults named"),
    ("inconclusive", "left undecided"),
):
    counts = [sum(case.verdict == verdict for case in cases) for cases in (right, chosen)]
    print(f"{label}: {counts[0]} of {counts[1]}")
sys.exit(len(right) < len(chosen))
