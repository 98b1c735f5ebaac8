"""The speed gate's verdicts and launches at a limit of 5%, from `instep run` on two ranks a side.

The plain rule beside it compares the mean step times of each case's first two runs.

    python benchmarks/speed_gate.py [--same 60] [--slowed 20] [--busy 1]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from instep.records.folders import TrainingFolder

LIMIT, SLOWDOWN = 0.05, 0.15
ADDED_WORK = 0.13  # of a step. It makes one 15% longer, as the ranks also wait for each other's
SCRIPT = Path(__file__).with_name("timed.py").absolute()


def cases(same, slowed, models):
    """The two kinds are mixed evenly, so that both meet the same noise."""
    kinds = [(place / same, "same", place) for place in range(same)]
    kinds += [(place / slowed, "slowed", place) for place in range(slowed)]
    for _, kind, place in sorted(kinds):
        args = ["--model", model := models[place % len(models)]]
        yield {
            "name": f"{kind}-{model}-{place}",
            "script": str(SCRIPT),
            "ranks": 2,
            "args": [*args, *["--slowdown", str(ADDED_WORK)] * (kind == "slowed")],
            "reference": {"ranks": 2, "args": args},
            "checks": {"speed": {"max_slowdown": LIMIT}},
        }


def mean_step(training):
    times = [step.time for step in TrainingFolder(training).traces()[0].steps]
    return np.diff(times)[len(times) // 10 :].mean()


def report(home, result):
    print("| Comparison | Rule | Pass | Fail | Inconclusive | Launches a side, mean and most |\n" + "| --- " * 6 + "|")
    for kind, title in (("same", "with itself"), ("slowed", f"{SLOWDOWN:.0%} slower")):
        if not (own := [check for check in result["checks"] if check["case"].startswith(kind)]):
            continue
        folders = [next(home.glob(f"**/{check['case']}/candidate")).parent for check in own]
        launches = [len(list(folder.glob("candidate*"))) for folder in folders]
        ratios = [mean_step(folder / "candidate") / mean_step(folder / "reference") for folder in folders]
        for rule, verdicts, cost in (
            ("instep", [check["verdict"] for check in own], f"{statistics.mean(launches):.1f}, {max(launches)}"),
            ("plain", ["fail" if ratio > 1 + LIMIT else "pass" for ratio in ratios], "1"),
        ):
            counts = " | ".join(str(Counter(verdicts)[verdict]) for verdict in ("pass", "fail", "inconclusive"))
            print(f"| {len(own)} {title} | {rule} | {counts} | {cost} |")
    if caught := [finding["observed"] for finding in result["findings"] if finding["cause"] == "speed"]:
        print(f"\nFailed by {min(caught):.1%} to {max(caught):.1%}, {statistics.mean(caught):.1%} on average")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--same", type=int, default=60, help="comparisons of the script with itself")
    parser.add_argument("--slowed", type=int, default=20, help="comparisons with a slowed copy")
    parser.add_argument("--models", nargs="+", default=["mlp", "convnet"])
    parser.add_argument("--busy", type=int, default=0, help="programs that each keep a core busy meanwhile")
    parser.add_argument("--keep", type=Path, help="a folder for the run")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        suite, result, home = folder / "suite.yaml", folder / "result.json", folder.absolute() / "home"
        suite.write_text(json.dumps({"cases": list(cases(options.same, options.slowed, options.models))}))
        for _ in range(options.busy):
            stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True).kill)
        command = [Path(sys.executable).with_name("instep"), "run", suite, "--json", result]
        env = os.environ | {"INSTEP_HOME": str(home), "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(command, env=env, stdout=sys.stderr, check=False)
        report(home, json.loads(result.read_text()))


if __name__ == "__main__":
    main()
