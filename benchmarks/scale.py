"""How the step check grows with the ranks: on real ones, and on made-up traces of many more."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from instep.records.folders import TrainingFolder
from instep.records.trace import BUCKETS, Fact, Header, Step, pack, to_line
from instep.stepcheck.comparison import apply_rules
from instep.stepcheck.layouts.assembly import assembled_pair
from instep.stepcheck.measure.samples import count_samples
from instep.stepcheck.measure.walk import measure
from instep.stepcheck.sides import Side

WORKLOAD = Path(__file__).with_name("workload.py").absolute()
TENSORS, STEPS, TEAM = 1000, 2, 8
# Into how many pieces each tensor is cut, on that many ranks.
LAYOUTS = {"replicas": lambda ranks: 1, "shards": lambda ranks: ranks, "teams of 8": lambda ranks: TEAM}
MOST_GROWTH = 1.25  # of time and memory for each byte of the traces


def real(ranks):
    with tempfile.TemporaryDirectory() as home:
        arguments = [WORKLOAD, "--model", "small", "--batch-size", "32"]
        ours = [sys.executable, "-m", "instep", "check", "--cpu", f"--ranks={ranks}", f"--json={home}/result.json"]
        plain = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        seconds = []
        for command in (ours, plain):
            began = time.perf_counter()
            subprocess.run([*command, *arguments], capture_output=True, env=os.environ | {"INSTEP_HOME": home})
            seconds.append(time.perf_counter() - began)
        verdict = json.loads(Path(home, "result.json").read_text())["verdict"]
        size = sum(path.stat().st_size for path in Path(home).rglob("trace-*.jsonl"))
    ratio = seconds[0] / seconds[1]
    print(f"{ranks:5} ranks: {verdict}, {seconds[0]:.1f} s, {ratio:.2f} of torchrun, traces {size / 1e6:.2f} MB")


def write_traces(files, ranks, layout):
    pieces = LAYOUTS[layout](ranks) if ranks > 1 else 1
    names = [f"layers.{number}.weight" for number in range(TENSORS)]
    wholes = np.random.default_rng(0).normal(size=(TENSORS, BUCKETS))
    sketches = dict(zip(names, map(pack, wholes / pieces), strict=True))
    replicas = max(1, ranks // (TEAM if layout == "teams of 8" else 1))
    files.root.mkdir()
    for rank in range(ranks):
        replica = rank * replicas // ranks
        samples = list(range(replica, 1024, replicas))
        records = [Header(rank, ranks, "torch", "cpu", "gloo", {"torch": "2"})]
        if replicas < ranks:
            records.append(Fact("links", [["mesh", *range(replica * TEAM, (replica + 1) * TEAM)]]))
        for number in range(STEPS):
            marks = [1024 * number + sample for sample in samples]
            step = Step(number, 0.0, 0, len(marks), 1, 1.0, [0.1], marks, [marks], gradient=sketches, update=sketches)
            if number == 0:
                step.start, step.shapes = sketches, {name: [1024, 1024] for name in names}
                step.pieces = dict.fromkeys(names if pieces > 1 else (), rank % pieces)
            records.append(step)
        files.trace(rank).write_text("".join(map(to_line, records)))


def compare(folder):
    """Reads and compares. Returns the seconds, and the bytes that it added to the process's peak."""
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    ours, theirs = assembled_pair(*(Side(TrainingFolder(folder / side).traces()) for side in ("ours", "theirs")))
    found = apply_rules(measure(ours, theirs, count_samples(ours, theirs)))
    assert [row.comparable and not row.is_zero for row in found.table.rows] == [True] * STEPS
    assert not found.evidence, found.evidence
    return time.perf_counter() - began, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def made_up(layout, ranks):
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1) as fresh:
        write_traces(TrainingFolder(Path(name, "ours")), ranks, layout)
        write_traces(TrainingFolder(Path(name, "theirs")), 1, layout)
        size = sum(path.stat().st_size for path in Path(name).rglob("trace-*.jsonl"))
        seconds, memory = fresh.submit(compare, Path(name)).result()
    print(f"{ranks:5} ranks, {layout}: traces {size / 1e9:.2f} GB, {seconds:.1f} s, memory {memory / 1e9:.2f} GB")
    return np.array([seconds, memory]) / size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=int, nargs="*", default=[2, 4, 8, 16], metavar="RANKS")
    parser.add_argument("--made-up", type=int, nargs=2, default=[128, 1024], metavar="RANKS", help="0 0 for none")
    options = parser.parse_args()
    for count in options.real:
        real(count)
    for kind in LAYOUTS if all(options.made_up) else ():
        few, many = (made_up(kind, count) for count in options.made_up)
        growth = many / few
        held = "holds" if growth.max() <= MOST_GROWTH else "MISSED"
        print(f"      for each byte: time x {growth[0]:.2f}, memory x {growth[1]:.2f}; target {MOST_GROWTH} {held}")
