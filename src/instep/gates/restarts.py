"""The checks of checkpoints: `resume` and `reload`."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from instep.gates.reload import judge_reload
from instep.gates.resume import Restart, Run, judge_restart
from instep.launch.training import Runner, broken
from instep.probe import checkpoints
from instep.probe.checkpoints import Prediction, Turn
from instep.records.folders import TrainingFolder
from instep.records.plan import Plan
from instep.records.results import CheckResult, Finding, Verdict
from instep.records.setups import Setup, Training
from instep.records.store import CaseFolder

_ENOUGH_TURNS = 2  # after a restart, to see its first update


def check_resume(runner: Runner, setup: Setup, *, args: Sequence[str] = (), after: int = 0) -> CheckResult:
    """Trains once, keeping its files as a kill would have left them, then restarts from an early and a late state.

    `args` are added for a restart. `after`: no checkpoint before that many steps is restarted from.
    """
    # `{output}` is one path for all runs, as checkpoints may name it. Each run sees only its own files there.
    output = runner.folder.training("shared-output").root
    setup, args = _with_output(setup, output), [word.replace("{output}", str(output)) for word in args]
    unbroken = runner.train("unbroken", setup, Plan(restart="unbroken", snapshots_after=after))
    if refusal := _cannot_judge("resume", unbroken):
        return refusal
    turns: Run = _records(unbroken, Turn)
    if not any(any(turn.inputs) or turn.indices for turn in turns[0]):
        hint = "Call the model, or a DataLoader, outside of compiled code, and give it tensors."
        return _undecided("resume", "data-differs", "The samples of its steps could not be seen", hint)
    kept = [place for place in range(len(turns[0])) if checkpoints.snapshot(unbroken.files, place).root.exists()]
    usable = [place for place in kept if len(turns[0]) - place >= _ENOUGH_TURNS]
    if not usable:
        summary = f"It saved no checkpoint with {_ENOUGH_TURNS} steps still to go, in {turns[0][-1].step + 1} steps"
        return _undecided("resume", "no-checkpoint", summary, "Have it save more often, or let it train for longer.")
    restarts: list[Restart] = []
    for place in dict.fromkeys([usable[0], usable[-1]]):
        restarted = _restart(runner, unbroken, turns[0], place, args)
        if not restarted.ok:
            return _failed_to_restart(restarted, turns[0][place].step)
        whole = unbroken.status == restarted.status == "finished"
        adaptive = unbroken.traces[0].facts.rate_follows_metric
        theirs = _records(restarted, Turn, len(turns))
        restarts.append(judge_restart(turns, theirs, place, whole=whole, adaptive=adaptive))
        if any(finding.severity == "fault" for finding in restarts[-1].findings):
            break
    return _conclude(restarts, setup)


def check_reload(runner: Runner, setup: Setup) -> CheckResult:
    """Trains, then has a fresh run of the script try the checkpoints on the model that it has just built."""
    saving = runner.train("saving", setup, Plan(restart="saving"))
    if refusal := _cannot_judge("reload", saving):
        return refusal
    if not checkpoints.find(saving.files):
        hint = "Have it save its model, and let it train that far."
        return _undecided("reload", "no-checkpoint", "It saved no checkpoint", hint)
    # Another seed, or a script that sets none would draw again what its checkpoint lacks.
    fresh = replace(setup, seed=setup.seed + setup.ranks)
    reloading = runner.train("reloading", fresh, Plan(restart="reloading", saved_by=str(saving.files.root), steps=1))
    if not reloading.ok:
        return broken("reload", "fresh process", reloading)
    saved = _records(saving, Prediction)
    reloaded = _records(reloading, Prediction, len(saved))
    for prediction in chain(*reloaded):
        file = prediction.file.removesuffix("/.metadata").replace(str(saving.files.output), "{output}")
        prediction.file = file.removeprefix(f"{setup.cwd.resolve()}/")
    return judge_reload(saved, reloaded)


def _with_output(setup: Setup, output: Path) -> Setup:
    def fill(text: str) -> str:
        return text.replace("{output}", str(output))

    env = {name: fill(value) for name, value in setup.env.items()}
    return replace(setup, args=tuple(map(fill, setup.args)), command=tuple(map(fill, setup.command)), env=env)


@dataclass(frozen=True)
class _Inheriting(CaseFolder):
    """Gives a new training the files that another has left."""

    left: TrainingFolder

    def training(self, name: str) -> TrainingFolder:
        files = super().training(name)
        for source, target in ((self.left.written, files.written), (self.left.removed, files.removed)):
            if source.exists():
                shutil.move(source, target)
        return files


def _restart(runner: Runner, unbroken: Training, turns: list[Turn], place: int, args: Sequence[str]) -> Training:
    setup, turn = unbroken.setup, turns[place]
    checkpoint = Path(turn.saved[0])
    fields = {"{checkpoint}": checkpoint, "{checkpoint_folder}": checkpoint.parent}
    for placeholder, value in fields.items():
        args = [word.replace(placeholder, str(value)) for word in args]
    budget = turns[-1].step + 1 - turn.step if unbroken.status == "budget" else None
    heir = replace(runner, folder=_Inheriting(runner.folder.root, checkpoints.snapshot(unbroken.files, place)))
    restarted = replace(setup, args=(*setup.args, *args))
    return heir.train(f"restarted-at-{turn.step}", restarted, Plan(restart="restarted", steps=budget))


def _records(training: Training, kind: type, ranks: int | None = None) -> list[list[Any]]:
    return [checkpoints.read(training.files, rank, kind) for rank in range(ranks or len(training.traces))]


def _cannot_judge(check: str, training: Training) -> CheckResult | None:
    if not training.ok:
        return broken(check, "training", training)
    traces = training.traces
    if traces and traces[0].header.framework != "torch":
        return _undecided(check, "unsupported", f"{check} follows PyTorch scripts only", "Leave it out for Keras.")
    if not traces or not traces[0].steps:
        return _undecided(
            check, "nothing-learned", "It made no optimizer step", "Give it arguments with which it trains."
        )
    if unsupported := traces[0].facts.unsupported:
        return _undecided(check, "unsupported", f"instep can't follow {unsupported[0]}", f"Leave {check} out here.")
    if missing := traces[0].facts.missing_patches:
        summary = f"instep can't watch {missing[0]}, which the installed version lacks"
        return _undecided(check, "unsupported", summary, "Upgrade instep, or train with an earlier version.")
    return None


def _undecided(check: str, cause: str, summary: str, hint: str) -> CheckResult:
    note = Finding(cause=cause, stage="control", severity="note", message=f"{summary}.", hint=hint)
    return CheckResult(check=check, verdict=Verdict.INCONCLUSIVE, summary=summary, findings=[note])


def _failed_to_restart(restarted: Training, step: int) -> CheckResult:
    result = broken("resume", "restarted training", restarted)
    if restarted.status == "crashed":  # the same script ran well without the checkpoint
        message = f"The training can't be restarted from its files of this step. {restarted.message}"
        result.verdict, result.summary = Verdict.FAIL, f"{restarted.setup.title} breaks when it is restarted"
        result.findings = [Finding(cause="restart-breaks", stage="control", step=step, message=message)]
    return result


def _conclude(restarts: list[Restart], setup: Setup) -> CheckResult:
    resumed = [restart for restart in restarts if restart.step is not None]
    if not resumed:
        hint = 'If it resumes only when told to, say how: `resume: {args: [--resume, "{checkpoint}"]}`.'
        return _undecided("resume", "not-resumed", "Restarted with its checkpoint at hand, it began anew", hint)
    details = [f"Restarted from step {each.step}, and compared over {each.compared} steps." for each in resumed]
    if len(resumed) < len(restarts):
        details.append("Another restart began anew: the files saved by then were none that it resumes from.")
    details.append("Random draws inside a model follow from its input, in all runs.")
    findings = resumed[-1].findings or resumed[0].findings
    if faults := [finding.cause for finding in findings if finding.severity == "fault"]:
        verdict, summary = Verdict.FAIL, f"{setup.title} doesn't continue as it would have: {', '.join(faults)}"
    else:
        verdict, summary = Verdict.PASS, f"{setup.title} continues after a restart as the unbroken training does"
    return CheckResult(check="resume", verdict=verdict, summary=summary, findings=findings, details=details)
