"""Turns a finished run into a baseline."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock
from pydantic import ValidationError

from instep.errors import InputError
from instep.histories.baseline_file import Baseline, CaseBaseline, Curve, Origin, Speed, StepTrace
from instep.histories.frame import suggest
from instep.histories.names import is_setting, measures_machine
from instep.histories.read import read_history
from instep.histories.tracks import Tracks, tracks_of
from instep.records import store
from instep.records.store import CaseFolder
from instep.runs.destinations import Destination, Destinations
from instep.runs.find import FoundRun
from instep.runs.measured import Measured
from instep.runs.output_kinds import BASELINE, Kind
from instep.runs.owners import Owner
from instep.runs.stored_files import StoredCase, StoredResult, read_result
from instep.runs.stored_traces import checksum, read_traces

DEFAULT_FILE = "baseline.json"
_TRACE = Kind("a trace", lambda path: True)  # its name holds its checksum, so a file of that name is it or its remains


@dataclass(frozen=True)
class RunCase:
    """One case of a finished run."""

    name: str
    folder: CaseFolder
    measured: Measured
    origin: Origin
    suite_file: Path  # where it was during the run
    owner: Owner  # where it is now

    @property
    def baseline_file(self) -> Path:
        """The one that the case names, or else one beside its suite, unless that is part of instep's installation."""
        if not self.owner.file:
            return Path(self.measured.baseline or Path.cwd() / DEFAULT_FILE)
        if not Path(self.owner.folder).is_dir():
            raise InputError(
                f"Run {self.origin.run} is of {self.owner.path}, which is gone. Name a file with --output."
            )
        named, then = Path(self.measured.baseline or DEFAULT_FILE), self.suite_file.parent
        return self.owner.folder / (named.relative_to(then) if named.is_relative_to(then) else named)

    def speed(self) -> Speed | None:
        if not self.measured.speed:
            return None
        try:
            return Speed.model_validate(
                self.measured.speed | {"hardware": self.measured.hardware, "run": self.origin.run}
            )
        except ValidationError:
            raise InputError(f"Can't read {self.folder.measured}: its speed is damaged. Accept another run.") from None

    def trace(self) -> bytes | None:
        """The step check's, once all of it has been read."""
        if not self.folder.step_trace.exists():
            return None
        read_traces(self.folder.step_trace, remedy="Run the suite again, and accept that run.")
        return self.folder.step_trace.read_bytes()

    def tracks(self) -> Tracks:
        if not self.folder.history.exists():
            if self.measured.finals:
                raise InputError(f"The histories of run {self.origin.run} have been pruned. Accept a newer run.")
            return {}
        frame = read_history(self.folder.history)
        seeds = [run for name, run in frame.groupby("run", sort=False) if str(name).startswith("candidate")]
        tracks = tracks_of(seeds).items()
        return {metric: track for metric, track in tracks if not (measures_machine(metric) or is_setting(metric))}


def cases_of(found: FoundRun, chosen: Sequence[str] = ()) -> list[RunCase]:
    """The chosen cases, or all that measured something. A case that broke, or met a NaN, refuses the whole run."""
    run = found.folder
    if (result := read_result(run.result)) is None:
        raise InputError(f"There is no {run.result}: that run is under way, was killed or was deleted. Give another.")
    if not (result.suite_file and found.owner):
        raise InputError(f"{run.result} is not the result of a suite's run. Only runs of `instep run` can be accepted.")
    names = [case.name for case in result.cases]
    if unknown := [name for name in chosen if name not in names]:
        raise InputError(f"Run {run.id} has no case {unknown[0]}. {suggest(unknown[0], names)}")
    cases = []
    for about in result.cases:
        if chosen and about.name not in chosen:
            continue
        folder = run.case(name := about.name)
        if left_out := result.left_out.get(name):
            raise InputError(
                f"Run {run.id} left out {', '.join(left_out)} of case {name}, so it can't be a baseline. "
                "Run the suite without --check, or give a whole run's id."
            )
        verdicts = {check.check: check.verdict.value for check in result.checks if check.case == name}
        causes = {finding.cause for finding in result.findings if finding.case == name}
        if "error" in verdicts.values() or causes & {"not-finite", "ranks-diverge"}:
            problem = "met a NaN or an infinity" if "not-finite" in causes else "broke, or has not finished"
            raise InputError(f"Case {name} of run {run.id} {problem}, so it can't be a baseline. Choose with --case.")
        if measured := Measured.read(folder.measured):
            origin = _origin(result, about, measured, verdicts)
            cases.append(RunCase(name, folder, measured, origin, Path(result.suite_file), found.owner))
    if not cases:
        raise InputError(
            f"Run {run.id} holds nothing to accept. A case needs a parity, accuracy or speed check, or a steps check "
            f"and `baseline: {DEFAULT_FILE}`."
        )
    return cases


def _origin(result: StoredResult, about: StoredCase, measured: Measured, verdicts: dict[str, str]) -> Origin:
    folder = f"{Path(result.suite_file).parent}/"
    words = [word.removeprefix(folder) for word in (*about.candidate.program, *about.candidate.args)]
    return Origin(
        suite=result.suite,
        run=result.run,
        started=result.started,
        commit=result.commit,
        uncommitted_changes=result.uncommitted_changes,
        hardware=measured.hardware,
        versions=measured.versions,
        command=shlex.join(words),
        ranks=about.candidate.ranks,
        seeds=measured.seeds,
        verdicts=verdicts,
    )


def accept(cases: Sequence[RunCase], output: Path | None = None) -> dict[Path, dict[str, CaseBaseline]]:
    """Writes the cases into their baseline files, which keep their other cases and other hardware's speeds."""
    by_file: dict[Destination, list[RunCase]] = defaultdict(list)
    for case in cases:
        named = Destination("--output", output or case.baseline_file, BASELINE)
        named.check()
        by_file[named if named.is_stream else replace(named, path=named.file)].append(case)
    traces: dict[Path, bytes] = {}
    baselines: dict[Path, Baseline] = {}
    superseded: set[Path] = set()
    with FileLock(store.home() / "accept.lock"):
        for destination, own in by_file.items():
            path, has_cases = destination.path, not destination.is_stream and _size(destination.path) > 0
            baseline = baselines[path] = (has_cases and Baseline.load(path)) or Baseline()
            before = _own_traces(baseline, path)
            for case in own:
                baseline.conceal_as(case.name)
                baseline.cases[case.name] = _entry(case, baseline.cases.get(case.name), path, traces)
            if traces and destination.is_stream:
                raise destination.refusal("is a stream, and this baseline has traces to keep beside it")
            superseded |= before - _own_traces(baseline, path)
        # A new trace has a new name and comes first, so even after a power cut each baseline has its traces.
        files = {path: (content, _TRACE) for path, content in traces.items()}
        files |= {path: (baseline.text().encode(), BASELINE) for path, baseline in baselines.items()}
        destinations = Destinations({str(path): (path, kind) for path, (_, kind) in files.items()})
        destinations.write({str(path): content for path, (content, _) in files.items()}, superseded - traces.keys())
    return {
        each.path: {case.name: baselines[each.path].cases[case.name] for case in own} for each, own in by_file.items()
    }


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _traces_folder(baseline_file: Path) -> str:
    return f"{store.folder_name(baseline_file.stem)}-traces"


def _own_traces(baseline: Baseline, path: Path) -> set[Path]:
    """A baseline that was copied points into the folder of the one that it was copied from."""
    files = (Path(case.trace.file) for case in baseline.cases.values() if case.trace)
    return {path.parent / file for file in files if file.parent.name == _traces_folder(path)}


def _entry(case: RunCase, old: CaseBaseline | None, path: Path, traces: dict[Path, bytes]) -> CaseBaseline:
    speeds = {speed.cell: speed for speed in (old.speed if old else [])}
    if speed := case.speed():
        speeds[speed.cell] = speed
    trace = old.trace if old else None
    if content := case.trace():
        sha256 = checksum(content)
        file = f"{_traces_folder(path)}/{store.folder_name(case.name)}.{sha256[:12]}.jsonl.gz"
        traces[path.parent / file] = content
        trace = StepTrace(file=file, sha256=sha256, run=case.origin.run)
    elif trace:
        read_traces(path.parent / trace.file, trace.sha256)
    curves = {metric: Curve.of(track) for metric, track in case.tracks().items() if np.isfinite(track.values).all()}
    if not (curves or speed or content):
        raise InputError(f"Nothing of case {case.name} is left in run {case.origin.run}. Accept a newer run.")
    return CaseBaseline(origin=case.origin, speed=[speeds[cell] for cell in sorted(speeds)], curves=curves, trace=trace)
