"""How long histories of 100,000 and of a million rows take to read, and a year of nightly runs to load.

python benchmarks/histories.py [FORMAT ...]
python benchmarks/histories.py memory [MEGABYTES]    the peak memory that a CSV takes, as a multiple of its size
"""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from instep import read_history
from instep.histories.events import checksums
from instep.records import store
from instep.runs.measured import Measured
from instep.runs.owners import Owner
from instep.runs.trends import as_checks, load_trends

T = TypeVar("T")

# A header, and the form of a row.
TEXTS = {
    "CSV, 3 metrics a row": ("epoch,step,loss,accuracy,lr\n", "{epoch},{step},{value},{value},0.001\n"),
    "CSV, decimal commas": ("step;loss\r\n", "{step};0,{step}5\r\n"),
    "step value": ("", "{step} {value}\n"),
    "JSON Lines": ("", '{{"step": {step}, "loss": {value}, "accuracy": {value}}}\n'),
    "JSON Lines, nested": ("", '{{"step": {step}, "train": {{"loss": {value}}}}}\n'),
    "trainer_state.json": ('{"log_history": [{}', ', {{"epoch": {epoch}, "step": {step}, "loss": {value}}}'),
    "MLPerf": ("", ':::MLLOG {{"key": "loss", "value": {value}, "metadata": {{"samples_count": {step}}}}}\n'),
    "DLLogger": ("", 'DLLL {{"type": "LOG", "step": [{epoch}, {step}], "data": {{"loss": {value}}}}}\n'),
    "pattern": ("", "INFO step {step}: the loss is {value}\n"),
}

# The columns before the metrics, the number of metrics, and their decimals.
TABLES = {
    "3 metrics, 16 decimals": ("epoch,step", 3, 16),
    "10 metrics, 4 decimals": ("epoch,step", 10, 4),
    "3,000 metrics, 6 decimals": ("step", 3000, 6),
    "Phases, 2 metrics, 6 decimals": ("epoch,phase,batch", 2, 6),
}


def timed(work: Callable[[], T]) -> tuple[T, str]:
    wall, processor = time.perf_counter(), time.process_time()
    result = work()
    return result, f"{time.process_time() - processor:.2f} s ({time.perf_counter() - wall:.2f} s)"


def content(kind: str, rows: int) -> bytes:
    values = np.random.default_rng(0).random(rows).tolist()
    if kind == "TensorBoard":
        return b"".join(events(values))
    header, row = TEXTS[kind]
    lines = (row.format(epoch=step // 1000, step=step, value=value) for step, value in enumerate(values))
    return (header + "".join(lines) + "]}" * (kind == "trainer_state.json")).encode()


def events(values: list[float]) -> Iterator[bytes]:
    """TensorBoard's own writer takes minutes for as many. The steps start where all events are equally long."""
    from tensorboard.compat.proto.event_pb2 import Event

    event = Event(wall_time=1.7e9)
    scalar, payloads = event.summary.value.add(tag="loss"), []
    for event.step, scalar.simple_value in enumerate(values, 2**14):
        payloads.append(event.SerializeToString())
    length = struct.pack("<Q", len(payloads[0]))
    head = length + checksums(np.frombuffer(length, np.uint8)[None]).tobytes()
    sums = checksums(np.frombuffer(b"".join(payloads), np.uint8).reshape(len(payloads), -1)).tolist()
    return (head + payload + struct.pack("<I", crc) for payload, crc in zip(payloads, sums, strict=True))


def reading(kind: str, rows: int, path: Path) -> str:
    path.write_bytes(content(kind, rows))
    pattern = r"step (?P<step>\d+): the loss is (?P<loss>\S+)" if kind == "pattern" else None
    frame, seconds = timed(lambda: read_history(path, pattern=pattern))
    assert (frame["metric"].value_counts() == rows).all()
    return seconds


def write_table(path: Path, size: int, axes: str, metrics: int, decimals: int) -> None:
    values = np.random.default_rng(0).random((100, metrics))
    cells = [",".join(f"{value:.{decimals}f}" for value in row) for row in values]
    with path.open("w") as file:
        file.write(",".join([axes, *(f"layer{number}/loss" for number in range(metrics))]) + "\n")
        step = 0
        while size > 0:
            epoch, batch = divmod(step, 1000)
            if "phase" in axes:
                start = f"{epoch},train,{batch}" if batch < 900 else f"{epoch},val,{batch - 900}"
            else:
                start = f"{epoch},{step}" if "epoch" in axes else str(step)
            size -= file.write(f"{start},{cells[step % 100]}\n")
            step += 1


def peak_memory(*arguments: str | Path) -> int:
    """In bytes, with the interpreter and its libraries."""
    process = subprocess.Popen([sys.executable, "-m", "instep", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


def memory(megabytes: int, path: Path) -> None:
    print(f"| CSV of {megabytes} MB | `show` | `compare`, of two such files |\n| --- | --- | --- |")
    for name, shape in TABLES.items():
        write_table(path, megabytes * 10**6, *shape)
        size = path.stat().st_size
        shown, compared = peak_memory("show", path) / size, peak_memory("compare", path, path) / (2 * size)
        print(f"| {name} | {shown:.1f} | {compared:.1f} |", flush=True)


def year_of_runs() -> None:
    random, names = np.random.default_rng(0), [f"case-{number}" for number in range(50)]
    checks = [
        {"case": name, "check": "speed", "verdict": "pass", "summary": "x" * 500, "figures": [{"observed": "1"}] * 5}
        for name in names * 3
    ]
    owner = Owner.of("nightly", Path("suite.yaml").absolute())
    for night in range(365):
        run = store.RunFolder(store.suite_folder("nightly") / f"2026{night:04}-020000-aaaaaa")
        for name, (loss, accuracy, speed) in zip(names, random.normal(1, 0.02, (50, 3)).tolist(), strict=True):
            measured = Measured(
                case=name,
                versions={f"package{number}": "1.0" for number in range(50)},
                finals={"loss": loss, "val_accuracy": accuracy},
                speed={"throughput": speed * (1000 if night < 200 else 800), "memory": 2**30},
            )
            measured.write(run.case(name).measured)
        run.result.write_text(
            json.dumps({"format": 1, "checks": checks, "findings": [], "commit": f"{night:040x}"}, indent=1)
        )
        owner.write(run.owner)
    trends, loading = timed(lambda: load_trends(owner))
    results, searching = timed(lambda: as_checks(trends))
    changes = [(finding.metric, finding.step) for result in results for finding in result.findings]
    print(f"\n365 runs of 50 cases: {loading} to load {len(trends)} series, {searching} to search them")
    print(f"{changes.count(('throughput', 200))} of the 50 true changes found, of {len(changes)} in all")


def main() -> None:
    chosen = sys.argv[1:] or [*TEXTS, "TensorBoard", "trends"]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["INSTEP_HOME"] = scratch
        if chosen[0] == "memory":
            return memory(int(chosen[1]) if chosen[1:] else 350, Path(scratch, "history.csv"))
        print("Processor time (and wall time)\n\n| Format | 100,000 rows | 1,000,000 rows |\n| --- | --- | --- |")
        for kind in (kind for kind in chosen if kind != "trends"):
            _, small, large = (reading(kind, rows, Path(scratch, "history")) for rows in (10, 10**5, 10**6))
            print(f"| {kind} | {small} | {large} |", flush=True)
        if "trends" in chosen:
            year_of_runs()


if __name__ == "__main__":
    main()
