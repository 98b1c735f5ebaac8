"""What instep costs, as ratios to the same work without it. The two sides of each ratio take turns."""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from instep.launch.engines.local import LocalEngine
from instep.launch.environment import STEADY_HEAP
from instep.launch.training import Runner
from instep.records.plan import Plan
from instep.records.setups import Setup
from instep.records.store import CaseFolder
from instep.records.trace import BUCKETS, Header, RankTrace, Step, pack
from instep.stepcheck.comparison import apply_rules
from instep.stepcheck.measure.samples import count_samples
from instep.stepcheck.measure.walk import measure as measure_pair
from instep.stepcheck.sides import Side

WORKLOAD = Path(__file__).with_name("workload.py").absolute()
PROGRAMS = Path(sys.executable).parent
WATCH = (PROGRAMS / "instep", "watch", "--")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def seconds(*command, prints=""):
    began = time.perf_counter()
    done = subprocess.run([str(word) for word in command], check=not prints, capture_output=True, text=True)
    assert prints in done.stdout, done.stdout
    return time.perf_counter() - began


def in_turn(ours, theirs, repeats):
    return [(ours(), theirs()) for _ in range(repeats)]


def whole_check(repeats, *args, prints=""):
    return in_turn(
        lambda: seconds(PROGRAMS / "instep", "check", "--cpu", "--ranks", 2, WORKLOAD, *args, prints=prints),
        lambda: seconds(PROGRAMS / "torchrun", "--standalone", "--nproc-per-node", 2, WORKLOAD, *args),
        repeats,
    )


def measured(output, column):
    return float(output.partition("measured")[2].split()[column])


def one_rank(plan, env, *args, ranks=1):
    """What the workload prints on its first rank: under the probe, under `WATCH`, or bare where there is no plan."""
    if plan in (None, WATCH):
        command = [*(plan or ()), PROGRAMS / "torchrun", "--standalone", f"--nproc-per-node={ranks}", WORKLOAD, *args]
        return subprocess.run(command, check=not plan, capture_output=True, text=True, env=os.environ | env).stdout
    with LocalEngine().provision(ranks, cpu=True) as allocation, tempfile.TemporaryDirectory() as folder:
        setup = Setup(script=WORKLOAD, args=args, cwd=WORKLOAD.parent, ranks=ranks, env=env)
        return Runner(allocation, CaseFolder(Path(folder))).train("probed", setup, plan).files.log(0).read_text()


def steps_in_turn(plan, steps=300):
    """Mean step times of two live trainings that alternate step by step, so that the machine's moods hit both."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server, ThreadPoolExecutor() as pool:
        server.bind(f"{folder}/turns")
        server.listen()
        server.settimeout(120)
        args = ("--steps", str(steps), "--turns", server.getsockname())
        outputs = [pool.submit(one_rank, side, ONE_THREAD | STEADY_HEAP, *args) for side in (plan, None)]
        with server.accept()[0] as first, server.accept()[0] as second:
            first.recv(1)
            second.recv(1)
            for training in [first, second] * (steps - 1):
                training.sendall(b".")
                training.recv(1)
        return tuple(measured(output.result(), 0) for output in outputs)


def peak_memory(plan):
    return measured(one_rank(plan, ONE_THREAD, "--model", "gpt2", "--batch-size", "1", "--steps", "3"), 1)


def added_memory(ranks):
    """To a rank's peak under FSDP2, in KiB. glibc is made to give each freed tensor back."""
    env, args = ONE_THREAD | {"MALLOC_MMAP_THRESHOLD_": str(2**16)}, ("--model", "sharded", "--steps", "3")
    pinned, bare = (measured(one_rank(plan, env, *args, ranks=ranks), 1) for plan in (PINNED, None))
    return pinned - bare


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
        candidate, reference = Side(traces), Side(traces[:1])
        table = apply_rules(measure_pair(candidate, reference, count_samples(candidate, reference))).table
        assert sum(not row.is_zero for row in table.rows) == steps
        return time.perf_counter() - began

    return once


PINNED = Plan.step_check(1000)
MEASURES = {
    "small": (
        "instep check, small script / torchrun",
        1.1,
        lambda: whole_check(5, "--model", "small", "--batch-size", 32),
    ),
    "located": (
        "the same, with a fault to locate / torchrun",
        2.5,
        lambda: whole_check(5, "--model", "small", "--batch-size", 32, "--fault", prints="inputs[0].mean(0)"),
    ),
    "large": ("instep check, compute dominates / torchrun", 2.2, lambda: whole_check(3, "--batch-size", 4096)),
    "pinned": ("a pinned step / a bare step", 1.25, lambda: [steps_in_turn(PINNED) for _ in range(5)]),
    "recorded": (
        "a step of a full run / a bare step",
        1.02,
        lambda: [steps_in_turn(Plan(is_watched=True)) for _ in range(5)],
    ),
    "watched": ("a watched step / a bare step", 1.02, lambda: [steps_in_turn(WATCH, 501) for _ in range(5)]),
    "noise": ("a bare step / a bare step", 1.02, lambda: [steps_in_turn(None) for _ in range(5)]),
    "memory": (
        "peak memory, GPT-2 pinned / bare",
        1.35,
        lambda: [(peak_memory(PINNED), peak_memory(None))],
    ),
    "shards": ("the probe's memory on 4 ranks / on 2", 0.6, lambda: [(added_memory(4), added_memory(2))]),
    "steps": ("comparing ten times the steps", 11, lambda: in_turn(comparing(400, 50), comparing(40, 50), 5)),
    "tensors": ("comparing ten times the tensors", 11, lambda: in_turn(comparing(40, 500), comparing(40, 50), 5)),
    "help": (
        "instep --help, in seconds",
        0.3,
        lambda: in_turn(lambda: seconds(PROGRAMS / "instep", "--help"), lambda: 1, 9),
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(MEASURES)}; default: all")
    with tempfile.TemporaryDirectory() as home:
        os.environ["INSTEP_HOME"] = home
        for key in parser.parse_args().measures or MEASURES:
            name, target, measure = MEASURES[key]
            pairs = measure()
            ratios = [ours / theirs for ours, theirs in pairs]
            figure = statistics.median(ratios)
            ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
            held = "holds" if figure <= target else "MISSED"
            detail = f"{min(ratios):.3f} to {max(ratios):.3f}; {ours:.4g} against {theirs:.4g}"
            print(f"{name:44} {figure:6.3f}  target {target:<5} {held}  ({detail})", flush=True)
