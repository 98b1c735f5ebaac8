"""The speed gate's error rates with a 10% limit, beside the plain rule's: one run of each side, and the same 10%.

Every comparison trains for real, under the probe, and instep's own procedure decides how often to repeat. To keep
thousands of trainings affordable they are short, have one rank, and are forked from a process that has imported torch.

    python benchmarks/speed_gate.py [--same 100] [--slowed 20]
"""

import argparse
import gc
import json
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import patch

import psutil
import torch

from instep.gates.full_options import FullOptions
from instep.gates.full_runs import FullRuns, repeat
from instep.gates.limits import SpeedLimits
from instep.gates.speed import check_speed
from instep.launch.engines import hardware
from instep.probe import start
from instep.probe.session import current_session
from instep.records.folders import TrainingFolder
from instep.records.plan import PLAN_VARIABLE, Plan
from instep.records.setups import Devices, Setup, Training
from instep.records.store import CaseFolder

LIMIT = 0.1
SLOWDOWN = 0.25
STEPS = 100


def script(slowdown: float) -> None:
    """A slowed step goes on computing until it has taken that much more processor time."""
    torch.manual_seed(0)
    rows = torch.utils.data.TensorDataset(torch.randn(STEPS * 8, 64), torch.randint(10, (STEPS * 8,)))
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    began = time.thread_time()
    for inputs, targets in torch.utils.data.DataLoader(rows, batch_size=8):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        until = (now := time.thread_time()) + slowdown * (now - began)
        while (began := time.thread_time()) < until:
            pass


class Forker:
    """A process with torch imported and the probe started, which forks once for each training."""

    def __init__(self, folder: Path) -> None:
        self.files = CaseFolder(folder).training("forked")
        (self.files.work / "data").mkdir(parents=True)
        plan = Plan(folder=str(self.files.root), temporary=str(self.files.work))
        self.files.plan.write_text(json.dumps(asdict(plan)))
        self.requests, theirs = multiprocessing.Pipe()
        if not os.fork():
            self.requests.close()
            self._serve(theirs)

    def _serve(self, requests: Connection) -> NoReturn:
        status = 1
        try:
            os.environ[PLAN_VARIABLE] = str(self.files.plan)
            start.start()
            gc.freeze()  # or each child would copy the pages that its collector walks
            while True:
                slowdown = requests.recv()
                if not (child := os.fork()):
                    script(slowdown)
                    current_session().end("exit")
                    status = 0
                    break
                requests.send(os.waitpid(child, 0)[1])
        finally:
            os._exit(status)

    def train(self, slowdown: float, files: TrainingFolder) -> None:
        self.requests.send(slowdown)
        assert self.requests.recv() == 0, "a training broke"
        self.files.trace(0).rename(files.trace(0))


def processor_seconds() -> float:
    family = [psutil.Process(), *psutil.Process().children()]
    return sum(sum(process.cpu_times()[:4]) for process in family)


def comparison(forker: Forker, slowdown: float) -> dict[str, Any]:
    limits = SpeedLimits(max_slowdown=LIMIT)
    with tempfile.TemporaryDirectory() as scratch:
        folder, setup = CaseFolder(Path(scratch)), Setup(module="script", cwd=Path(scratch), ranks=1)

        def forked(name: str, setup: Setup, *_: object) -> Training:
            files, began = folder.training(name), time.monotonic()
            forker.train(slowdown if name.startswith("candidate") else 0.0, files)
            devices, seconds = Devices("cpu", "gloo", ("",)), time.monotonic() - began
            return Training(setup=setup, files=files, given=devices, status="finished", seconds=seconds)

        first = [forked(name, setup) for name in ("candidate", "reference")]
        runner: Any = SimpleNamespace(train=forked)
        with patch("instep.gates.full_runs.train_reference", lambda _, setup, __, name: forked(name, setup)):
            runs = repeat(runner, FullRuns.of(FullOptions(speed=limits), *first))
    ours, theirs = runs.candidate.timings, runs.reference.timings
    return {
        "slowdown": slowdown,
        "gate": check_speed(limits, ours, theirs).verdict,
        "plain": "fail" if ours[0].seconds.mean() > (1 + LIMIT) * theirs[0].seconds.mean() else "pass",
        "load": os.getloadavg()[0],
        "seconds": [[timing.seconds.round(7).tolist() for timing in side] for side in (ours, theirs)],
    }


def report(results: list[dict[str, Any]]) -> None:
    print("| Comparison | Rule | Pass | Fail | Inconclusive | Runs of each side, mean |\n" + "| --- " * 6 + "|")
    for slowdown, title in ((0.0, "with itself"), (SLOWDOWN, f"{SLOWDOWN:.0%} slower")):
        if own := [result for result in results if result["slowdown"] == slowdown]:
            repeats = sum(len(result["seconds"][0]) for result in own) / len(own)
            for rule, runs in (("gate", repeats), ("plain", 1)):
                counts = Counter(result[rule] for result in own)
                verdicts = " | ".join(str(counts[verdict]) for verdict in ("pass", "fail", "inconclusive"))
                print(f"| {len(own)} {title} | {rule} | {verdicts} | {runs:.1f} |")
    loads = sorted(result["load"] for result in results)
    print(f"\n{hardware.cores()} cores, load {loads[0]:.1f} to {loads[-1]:.1f}, median {loads[len(loads) // 2]:.1f}")
    print(f"{processor_seconds():.0f} s of processor time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--same", type=int, default=100, help="comparisons of the script with itself")
    parser.add_argument("--slowed", type=int, default=20, help="comparisons with a slowed copy")
    parser.add_argument("--cpu-seconds", type=float, default=3600, help="stop once this much has been used")
    parser.add_argument("--keep", type=Path, help="append each comparison's step times to this JSON Lines file")
    options = parser.parse_args()
    torch.set_num_threads(1)
    script(0.0)  # loads what torch imports on first use
    scratch = tempfile.TemporaryDirectory()
    forker = Forker(Path(scratch.name))
    # The two kinds are mixed evenly, so that both meet the same noise.
    kinds = [(place / options.same, 0.0) for place in range(options.same)]
    kinds += [(place / options.slowed, SLOWDOWN) for place in range(options.slowed)]
    results = []
    for _, slowdown in sorted(kinds):
        results.append(comparison(forker, slowdown))
        if options.keep:
            with options.keep.open("a") as kept:
                print(json.dumps(results[-1]), file=kept)
        if processor_seconds() > options.cpu_seconds:
            break
    report(results)
    scratch.cleanup()


if __name__ == "__main__":
    main()
