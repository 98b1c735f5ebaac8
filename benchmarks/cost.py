"""What instep costs, as ratios to the same work without it. The two sides of each ratio take turns."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from instep.checks.steps.comparison import compare
from instep.checks.steps.sides import Side
from instep.engines.local import LocalEngine
from instep.probe.plan import Plan
from instep.procedures.training import Bench
from instep.setups import Setup
from instep.store import CaseFolder
from instep.trace import BUCKETS, Header, RankTrace, Step, pack

WORKLOAD = Path(__file__).with_name("workload.py").absolute()
PROGRAMS = Path(sys.executable).parent
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def seconds(*command):
    began = time.perf_counter()
    subprocess.run([str(word) for word in command], check=True, capture_output=True)
    return time.perf_counter() - began


def ratio(ours, theirs, repeats):
    pairs = [(ours(), theirs()) for _ in range(repeats)]
    return statistics.median(a / b for a, b in pairs), *(statistics.median(side) for side in zip(*pairs, strict=True))


def whole_check(repeats, *args):
    return ratio(
        lambda: seconds(PROGRAMS / "instep", "check", "--cpu", "--ranks", 2, WORKLOAD, *args),
        lambda: seconds(PROGRAMS / "torchrun", "--standalone", "--nproc-per-node", 2, WORKLOAD, *args),
        repeats,
    )


def measured(output, column):
    return float(output.partition("measured")[2].split()[column])


def one_rank(plan, column, repeats, *args):
    """A figure that the workload prints, under the probe and bare, on one rank with one thread."""

    def probed():
        with LocalEngine().provision(1, cpu=True) as allocation, tempfile.TemporaryDirectory() as folder:
            setup = Setup(script=WORKLOAD, args=args, cwd=WORKLOAD.parent, ranks=1, env=ONE_THREAD)
            training = Bench(allocation, CaseFolder(Path(folder))).train("probed", setup, plan)
            return measured(training.files.log(0).read_text(), column)

    def bare():
        command = [PROGRAMS / "torchrun", "--standalone", WORKLOAD, *args]
        done = subprocess.run(command, check=True, capture_output=True, text=True, env=os.environ | ONE_THREAD)
        return measured(done.stdout, column)

    return ratio(probed, bare, repeats)


def comparing(steps, tensors):
    random = np.random.default_rng(0)
    sketches = {f"layer{number}.weight": pack(random.normal(size=BUCKETS)) for number in range(tensors)}
    records = [
        Step(n, 0.0, samples=8, fetched=[n], loss=1.0, lr=[0.1], gradient=sketches, update=sketches)
        for n in range(steps)
    ]
    traces = [RankTrace(Header(rank, 2, "torch", "cpu", "gloo", {}), records) for rank in range(2)]

    def once():
        began = time.perf_counter()
        assert compare(Side(traces), Side(traces[:1])).compared == steps
        return time.perf_counter() - began

    return once


PINNED = Plan(pinned=True, steps=1000)
MEASURES = {
    "small": (
        "instep check, small script / torchrun",
        1.3,
        lambda: whole_check(5, "--model", "small", "--batch-size", 32),
    ),
    "large": ("instep check, compute dominates / torchrun", 2.4, lambda: whole_check(3, "--batch-size", 4096)),
    "pinned": ("a pinned step / a bare step", 1.25, lambda: one_rank(PINNED, 0, 7, "--steps", "60")),
    "recorded": ("a step of a full run / a bare step", 1.02, lambda: one_rank(Plan(), 0, 5, "--steps", "100")),
    "memory": (
        "peak memory, GPT-2 pinned / bare",
        1.35,
        lambda: one_rank(PINNED, 1, 1, "--model", "gpt2", "--batch-size", "1", "--steps", "3"),
    ),
    "steps": ("comparing ten times the steps", 11, lambda: ratio(comparing(400, 50), comparing(40, 50), 5)),
    "tensors": ("comparing ten times the tensors", 11, lambda: ratio(comparing(40, 500), comparing(40, 50), 5)),
    "help": (
        "instep --help, in seconds",
        0.3,
        lambda: ratio(lambda: seconds(PROGRAMS / "instep", "--help"), lambda: 1, 9),
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(MEASURES)}; default: all")
    with tempfile.TemporaryDirectory() as home:
        os.environ["INSTEP_HOME"] = home
        for key in parser.parse_args().measures or MEASURES:
            name, target, measure = MEASURES[key]
            figure, ours, theirs = measure()
            held = "holds" if figure <= target else "MISSED"
            print(f"{name:44} {figure:5.2f}  target {target:<5} {held}  ({ours:.4g} against {theirs:.4g})", flush=True)
