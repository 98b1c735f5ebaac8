"""Counts the step check's false alarms over healthy scripts, across models, seeds and rank counts."""

import argparse
import collections
import itertools
import re
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from corpus.cases import healthy

SCRIPTS = [
    "classifier.py --model mlp",
    "classifier.py --model mlp --optimizer sgd --samples 250 --with clipping",
    "classifier.py --model mlp --optimizer rmsprop --with autocast",
    "classifier.py --model dropout --accumulate 2 --with no-sync",
    "classifier.py --model convnet --samples 250",
    "classifier.py --model deep",
    "classifier.py --model resnet --optimizer sgd --batch-size 8",
    "language_model.py",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=200)
runs = parser.parse_args().runs
verdicts, confirmed, gaps = collections.Counter(), 0, []
for seed, script in zip(range(runs), itertools.cycle(SCRIPTS)):
    turn = seed // len(SCRIPTS)
    case = healthy(f"{script} --seed {seed}", ranks=(2, 3, 2, 4)[turn % 4], steps=300 if turn == 0 else 20)
    with tempfile.TemporaryDirectory() as folder:
        result = case.run(Path(folder))
    verdicts[result["verdict"]] += 1
    details = " ".join(result["checks"][0]["details"])
    confirmed += "kinks smoothed" in details
    gaps += [float(gap) for gap in re.findall(r"largest gap was (\S+)\.", details)]
    print(result["verdict"], case.id, f"{case.steps} steps", flush=True)
    if result["verdict"] != "pass":
        print(result["printed"], flush=True)
print(f"{verdicts['pass']} of {runs} passed, {verdicts['fail']} failed; {confirmed} needed a confirming pair.")
print(f"The largest gap of the whole gradient in a passing run: {max(gaps):.0e}")
sys.exit(verdicts["pass"] < runs)
