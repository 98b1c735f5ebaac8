"""Turns a finished run into a baseline: instep's own file, or NVIDIA's two."""

import json
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from instep import configs
from instep.errors import InputError
from instep.histories import nvidia
from instep.histories.baseline_file import Baseline, CaseBaseline, Curve, Origin, Speed, StepTrace
from instep.histories.frame import listed, suggest
from instep.histories.names import is_setting, measures_machine
from instep.histories.read import read_history
from instep.histories.tracks import Tracks, tracks_of
from instep.histories.training import PROBE
from instep.records import results, store
from instep.records.folders import write_whole
from instep.records.store import CaseFolder, RunFolder
from instep.runs.measured import Measured
from instep.runs.past import runs_of
from instep.runs.stored_traces import checksum

DEFAULT_FILE = "baseline.json"


@dataclass(frozen=True)
class RunCase:
    """One case of a finished run."""

    name: str
    folder: CaseFolder
    measured: Measured
    origin: Origin
    suite_file: Path

    @property
    def baseline_file(self) -> Path:
        """The one that the case names, or else one beside its suite, unless that is part of instep's installation."""
        if self.measured.baseline:
            return Path(self.measured.baseline)
        ready = self.suite_file.resolve().is_relative_to(Path(configs.__file__).resolve().parent)
        return (Path.cwd() if ready else self.suite_file.parent) / DEFAULT_FILE

    def tracks(self) -> Tracks:
        if not self.folder.history.exists():
            if self.measured.finals:
                raise InputError(f"The histories of run {self.origin.run} have been pruned. Accept a newer run.")
            return {}
        frame = read_history(self.folder.history)
        seeds = [run for name, run in frame.groupby("run", sort=False) if str(name).startswith("candidate")]
        tracks = tracks_of(seeds).items()
        return {metric: track for metric, track in tracks if not (measures_machine(metric) or is_setting(metric))}


def find_run(given: str) -> RunFolder:
    """By its id or either end of it, by its folder or result file, or the latest: of a suite, or of all."""
    path = Path(given).expanduser()
    if path.is_dir() and RunFolder(path).result.is_file():
        return RunFolder(path.resolve())
    if path.suffix == ".json" and path.is_file():
        return RunFolder(Path(_read_result(path)["folder"]))
    known = [run for run in store.suite_runs() if run.result.is_file()]
    if given == "latest":
        found = [run for run in known if "cases" in json.loads(run.result.read_bytes())][:1]
    else:
        found = [run for run in known if given and (run.id.startswith(given) or run.id.endswith(given))]
        found = runs_of(given)[:1] or found
    if len(found) == 1:
        return found[0]
    problem = f"{len(found)} runs match {given}" if found else f"There is no run {given} in {store.home()}"
    newest = f" The newest are {listed((run.id for run in found or known), 5)}." if known else ""
    raise InputError(f"{problem}. Give a run's id or folder, a suite, or `latest`.{newest}")


def _read_result(path: Path) -> dict[str, Any]:
    try:
        result: dict[str, Any] = json.loads(path.read_bytes())
        if result["format"] > results.FORMAT:
            raise InputError(f"{path} is a result of format {result['format']}. Upgrade instep to read it.")
        if all(key in result for key in ("folder", "cases", "suite_file")):
            return result
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        pass
    raise InputError(f"{path} is not the result of a suite's run. Only `instep run` makes runs that can be accepted.")


def cases_of(run: RunFolder, chosen: Sequence[str] = ()) -> list[RunCase]:
    """The chosen cases, or all that measured something. A case that broke, or met a NaN, refuses the whole run."""
    result = _read_result(run.result)
    names = [case["name"] for case in result["cases"]]
    if unknown := [name for name in chosen if name not in names]:
        raise InputError(f"Run {run.id} has no case {unknown[0]}. {suggest(unknown[0], names)}")
    cases = []
    for about in result["cases"]:
        if chosen and about["name"] not in chosen:
            continue
        folder = run.case(name := about["name"])
        verdicts = {check["check"]: check["verdict"] for check in result["checks"] if check["case"] == name}
        causes = {finding["cause"] for finding in result["findings"] if finding["case"] == name}
        if "error" in verdicts.values() or causes & {"not-finite", "ranks-diverge"}:
            problem = "met a NaN or an infinity" if "not-finite" in causes else "broke, or has not finished"
            raise InputError(f"Case {name} of run {run.id} {problem}, so it can't be a baseline. Choose with --case.")
        if measured := Measured.read(folder.measured):
            origin = _origin(result, about, measured, verdicts)
            cases.append(RunCase(name, folder, measured, origin, Path(result["suite_file"])))
    if not cases:
        raise InputError(
            f"Run {run.id} holds nothing to accept. A case needs a parity, accuracy or speed check, or a steps check "
            f"and `baseline: {DEFAULT_FILE}`."
        )
    return cases


def _origin(result: dict[str, Any], about: dict[str, Any], measured: Measured, verdicts: dict[str, str]) -> Origin:
    folder = f"{Path(result['suite_file']).parent}/"
    words = [word.removeprefix(folder) for word in (*about["candidate"]["program"], *about["candidate"]["args"])]
    return Origin(
        **{key: result[key] for key in ("suite", "run", "started", "commit", "uncommitted_changes")},
        hardware=measured.hardware,
        versions=measured.versions,
        command=shlex.join(words),
        ranks=about["candidate"]["ranks"],
        seeds=measured.seeds,
        verdicts=verdicts,
    )


def accept(cases: Sequence[RunCase], output: Path | None = None) -> dict[Path, dict[str, CaseBaseline]]:
    """Writes the cases into their baseline files, which keep their other cases and other hardware's speeds."""
    by_file: dict[Path, list[RunCase]] = defaultdict(list)
    for case in cases:
        by_file[(output or case.baseline_file).resolve()].append(case)
    with FileLock(store.home() / "accept.lock"):
        baselines = {path: _existing(path) for path in by_file}
        traces: dict[Path, bytes] = {}
        for path, own in by_file.items():
            for case in own:
                baselines[path].cases[case.name] = _entry(case, baselines[path].cases.get(case.name), path, traces)
        for path, content in traces.items():
            write_whole(path, content)
        for path, baseline in baselines.items():
            baseline.write(path)
    return {path: {case.name: baselines[path].cases[case.name] for case in own} for path, own in by_file.items()}


def _existing(path: Path) -> Baseline:
    if not path.exists():
        return Baseline()
    if (baseline := Baseline.load(path)) is None:
        raise InputError(f"{path} is not a baseline of instep, so it is left as it is. Name another with --output.")
    return baseline


def _entry(case: RunCase, old: CaseBaseline | None, path: Path, traces: dict[Path, bytes]) -> CaseBaseline:
    speeds = {speed.cell: speed for speed in (old.speed if old else [])}
    if case.measured.speed:
        speed = Speed(hardware=case.measured.hardware, run=case.origin.run, **case.measured.speed)
        speeds[speed.cell] = speed
    trace = old.trace if old else None
    if case.folder.step_trace.exists():
        file = f"{store.folder_name(path.stem)}-traces/{store.folder_name(case.name)}.jsonl.gz"
        content = traces[path.parent / file] = case.folder.step_trace.read_bytes()
        trace = StepTrace(file=file, sha256=checksum(content), run=case.origin.run)
    curves = {metric: Curve.of(track) for metric, track in case.tracks().items() if np.isfinite(track.values).all()}
    if not (curves or case.measured.speed or case.folder.step_trace.exists()):
        raise InputError(f"Nothing of case {case.name} is left in run {case.origin.run}. Accept a newer run.")
    return CaseBaseline(origin=case.origin, speed=[speeds[cell] for cell in sorted(speeds)], curves=curves, trace=trace)


def nvidia_throughput(cases: Sequence[RunCase], *, inference: bool = False) -> dict[str, Any]:
    cells: dict[nvidia.Cell, float] = {}
    for case in cases:
        if rate := (speed := case.measured.speed).get("inference" if inference else "throughput"):
            if (cell := nvidia.Cell(nvidia.THROUGHPUT, speed["ranks"], speed["batch_size"])) in cells:
                raise InputError(f"Two cases measured {cell}, and the file holds one. Choose with --case.")
            cells[cell] = rate
    if not cells:
        raise InputError("No case of this run measured that throughput. That takes a speed check.")
    return nvidia.throughput_document(cells, cases[0].origin.suite)


def nvidia_curves(cases: Sequence[RunCase]) -> dict[str, Any]:
    if len(cases) > 1:
        raise InputError(f"A curve file holds one case. Choose with --case: {listed(case.name for case in cases)}.")
    (case,) = cases
    curves: dict[str, list[float | None]] = {}
    for metric, track in case.tracks().items():
        if np.isfinite(track.epochs).all() and np.isfinite(track.values).all():
            epochs = track.by_epoch(mean=track.source == PROBE)
            by_epoch = dict(zip(epochs.steps.tolist(), epochs.values.tolist(), strict=True))
            curves[metric] = [by_epoch.get(epoch) for epoch in range(int(max(by_epoch)) + 1)]
    if not curves:
        raise InputError(f"Case {case.name} has no curves by epoch.")
    return nvidia.curves_document(curves, case.name, case.origin.ranks, case.measured.speed.get("batch_size"))
