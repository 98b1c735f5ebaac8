"""Runs `instep check` on the corpus and prints its score. Words choose the cases that contain one of them."""

import argparse
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from corpus import cases, keras_cases, parallel_cases, sharded_cases
from corpus.generated import generated
from corpus.planted import planted

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("words", nargs="*")
parser.add_argument("--keras", action="store_true", help="the Keras corpus, in place of PyTorch's")
parser.add_argument("--parallel", action="store_true", help="the corpus of sharded and split models")
parser.add_argument("--generated", type=int, nargs=2, metavar=("FIRST", "END"), help="the scripts of those seeds")
parser.add_argument("--faulty", action="store_true", help="with a fault planted in each generated script")
parser.add_argument("--planted", type=int, nargs=2, metavar=("FIRST", "END"), help="faults whose place must be named")
parser.add_argument("--python", metavar="PATH", help="the interpreter that trains, for another version of a framework")
parser.add_argument("--jobs", type=int, default=1, metavar="N", help="how many cases run at once")
parser.add_argument("--show", action="store_true", help="print every report, not only the wrong ones")
parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each case's result and run there")
options = parser.parse_args()
corpus = (keras_cases if options.keras else cases).CASES
if options.parallel:
    corpus = [*parallel_cases.CASES, *sharded_cases.CASES]
if options.generated:
    corpus = [generated(seed, faulty=options.faulty) for seed in range(*options.generated)]
if options.planted:
    corpus = list(map(planted, range(*options.planted)))
chosen = [case for case in corpus if any(word in case.id for word in options.words or [""])]


def is_right(case):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute() / re.sub(r"[^\w.]+", "-", case.id)[:80]
        folder.mkdir(parents=True, exist_ok=True)
        result = case.run(folder, options.python)
    mistakes = case.mistakes(result)
    line = f"{'WRONG' if mistakes else 'right'} {time.monotonic() - began:5.1f} s  {case.id}  {'; '.join(mistakes)}"
    print(line + f"\n{result['printed']}" * bool(mistakes or options.show), flush=True)
    return not mistakes


with ThreadPoolExecutor(options.jobs) as pool:
    right = list(compress(chosen, pool.map(is_right, chosen)))
for verdict, label in (
    ("pass", "healthy scripts passed"),
    ("fail", "faults named"),
    ("inconclusive", "left undecided"),
):
    counts = [sum(case.verdict == verdict for case in group) for group in (right, chosen)]
    print(f"{label}: {counts[0]} of {counts[1]}")
sys.exit(len(right) < len(chosen))
