"""The checks of checkpoints: `resume` and `reload`."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from instep.gates.reload import judge_reload
from instep.gates.reload_parts import judge_parts, judge_resized_parts
from instep.gates.resume.comparing import Run
from instep.gates.resume.judge import Restart, judge_restart
from instep.gates.resume.resized import judge_resized
from instep.launch import teams
from instep.launch.training import Runner, broken, count_ranks
from instep.probe import checkpoints, snapshots
from instep.probe.checkpoints import MOST_FILES, Part, Prediction, Turn
from instep.records.folders import TrainingFolder
from instep.records.plan import Plan
from instep.records.results import CheckResult, Finding, Verdict
from instep.records.setups import Setup, Training
from instep.records.store import CaseFolder

_ENOUGH_TURNS = 2  # after a restart, to see its first update
_PLAN = Plan().controlling(no_xla=True)  # a Keras step that XLA has compiled can't be watched


def check_resume(
    runner: Runner, setup: Setup, *, args: Sequence[str] = (), after: int = 0, ranks: int | None = None
) -> CheckResult:
    """Trains once, keeping its files as a kill would have left them, then restarts from an early and a late state.

    `args` are added for a restart. `after`: no checkpoint before that many steps is restarted from.
    `ranks`: of the restarts, if not as many.
    """
    # `{output}` is one path for all runs, as checkpoints may name it. Each run sees only its own files there.
    output = runner.folder.training("shared-output").root
    setup, args = _with_output(setup, output), [word.replace("{output}", str(output)) for word in args]
    unbroken = runner.train("unbroken", setup, replace(_PLAN, restart="unbroken", snapshots_after=after))
    if refusal := _cannot_judge("resume", unbroken, ranks):
        return refusal
    turns: Run = _records(unbroken, Turn)
    keras = unbroken.is_keras
    ranks = None if ranks == len(turns) else ranks
    if not ranks and not any(any(turn.inputs) or turn.indices for turn in chain(*turns)):
        hint = "Call the model, or a DataLoader, outside of compiled code, and give it tensors."
        if keras:
            hint = "Train with fit, or call a Keras model or layer within a tf.GradientTape."
        return _undecided("resume", "data-differs", "The samples of its steps could not be seen", hint)
    kept = [place for place in range(len(turns[0])) if snapshots.snapshot(unbroken.files, place).root.exists()]
    usable = [place for place in kept if len(turns[0]) - place >= _ENOUGH_TURNS]
    if not usable:
        summary = f"It saved no checkpoint with {_ENOUGH_TURNS} steps still to go, in {turns[0][-1].step + 1} steps"
        return _undecided("resume", "no-checkpoint", summary, "Have it save more often, or let it train for longer.")
    restarts: list[Restart] = []
    for place in dict.fromkeys([usable[0], usable[-1]]):
        restarted = _restart(runner, unbroken, turns[0], place, args, ranks)
        if not restarted.ok:
            return _failed_to_restart(runner, unbroken, restarted, turns[0][place].step)
        restarts.append(_judge(unbroken, restarted, turns, place, ranks))
        if any(finding.severity == "fault" for finding in restarts[-1].findings):
            break
    return _conclude(restarts, setup, keras, ranks)


def _judge(unbroken: Training, restarted: Training, turns: Run, place: int, ranks: int | None) -> Restart:
    adaptive = unbroken.traces[0].facts.rate_follows_metric
    theirs = _records(restarted, Turn, ranks or len(turns))
    if ranks:
        replicas = [len(teams.teams(training.traces)) or 1 for training in (unbroken, restarted)]
        ratios = ranks / len(turns), replicas[1] / replicas[0]
        return judge_resized(turns, theirs, place, ratios=ratios, adaptive=adaptive)
    whole, stages = unbroken.status == restarted.status == "finished", teams.stages(unbroken.traces)
    return judge_restart(turns, theirs, place, whole=whole, adaptive=adaptive, keras=unbroken.is_keras, stages=stages)


def check_reload(runner: Runner, setup: Setup, *, ranks: int | None = None) -> CheckResult:
    """Trains, then has a fresh run of the script try the checkpoints on the model that it has just built.

    `ranks`: if they are right, another fresh run tries them on that many.
    """
    plan = replace(_PLAN, restart="saving", by_parts=bool(ranks))
    saving = runner.train("saving", setup, plan)
    if not saving.ok and checkpoints.prediction_mark(saving.files).exists():
        # A call that fails leaves a sharded model half gathered, which is not the script's fault.
        saving = runner.train("saving-again", setup, replace(plan, weights_only=True))
    if refusal := _cannot_judge("reload", saving, ranks):
        return refusal
    if not (files := checkpoints.find(saving.files, keras=saving.is_keras)):
        hint = "Have it save its model, and let it train that far."
        return _undecided("reload", "no-checkpoint", "It saved no checkpoint", hint)
    parts = _records(saving, Part)
    is_spread = any(part.spread for part in chain(*parts))
    reloading = _reload(runner, "reloading", setup, saving, by_parts=is_spread)
    if not reloading.ok:
        return broken("reload", "fresh process", reloading)
    if is_spread:
        cut_off = len(files) > MOST_FILES * len(parts)
        result = judge_parts(parts, _reloaded(reloading, saving, Part, len(parts)), cut_off=cut_off)
    else:
        reloaded = _reloaded(reloading, saving, Prediction, len(parts))
        result = judge_reload(_records(saving, Prediction), reloaded, keras=saving.is_keras)
    if result.verdict != Verdict.PASS or not ranks or ranks == len(parts):
        return result
    resized = _reload(runner, f"reloading-on-{ranks}", _on(ranks, setup), saving, by_parts=True)
    if not resized.ok:
        return broken("reload", f"fresh process on {count_ranks(ranks)}", resized)
    last = judge_resized_parts(parts, _reloaded(resized, saving, Part, ranks))
    last.details.insert(0, f"On {count_ranks(len(parts))}, as it was saved: {result.summary.lower()}.")
    return last


def _reload(runner: Runner, name: str, setup: Setup, saving: Training, *, by_parts: bool) -> Training:
    # Another seed, or a script that sets none would draw again what its checkpoint lacks.
    fresh = replace(setup, seed=setup.seed + saving.setup.ranks)
    plan = replace(_PLAN, restart="reloading", saved_by=str(saving.files.root), by_parts=by_parts, steps=1)
    return runner.train(name, fresh, plan)


def _reloaded(reloading: Training, saving: Training, kind: type, ranks: int) -> list[list[Any]]:
    """With each file as the user knows it."""
    records = _records(reloading, kind, ranks)
    for record in chain(*records):
        file = record.file.removesuffix("/.metadata").replace(str(saving.files.output), "{output}")
        record.file = file.removeprefix(f"{saving.setup.cwd.resolve()}/")
    return records


def _on(ranks: int | None, setup: Setup) -> Setup:
    return replace(setup, ranks=ranks, force_ranks=True) if ranks else setup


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


def _restart(
    runner: Runner, unbroken: Training, turns: list[Turn], place: int, args: Sequence[str], ranks: int | None
) -> Training:
    setup, turn = _on(ranks, unbroken.setup), turns[place]
    checkpoint = Path(checkpoints.for_loading(turn.saved[0]))
    fields = {"{checkpoint}": checkpoint, "{checkpoint_folder}": checkpoint.parent}
    for placeholder, value in fields.items():
        args = [word.replace(placeholder, str(value)) for word in args]
    budget = turns[-1].step + 1 - turn.step if unbroken.status == "budget" else None
    heir = replace(runner, folder=_Inheriting(runner.folder.root, snapshots.snapshot(unbroken.files, place)))
    restarted = replace(setup, args=(*setup.args, *args))
    return heir.train(f"restarted-at-{turn.step}", restarted, replace(_PLAN, restart="restarted", steps=budget))


def _records(training: Training, kind: type, ranks: int | None = None) -> list[list[Any]]:
    return [checkpoints.read(training.files, rank, kind) for rank in range(ranks or len(training.traces))]


def _cannot_judge(check: str, training: Training, ranks: int | None) -> CheckResult | None:
    if not training.ok:
        return broken(check, "training", training)
    traces = training.traces
    if not traces or not traces[0].steps:
        return _undecided(
            check, "nothing-learned", "It made no optimizer step", "Give it arguments with which it trains."
        )
    if unsupported := traces[0].facts.unsupported:
        return _undecided(check, "unsupported", f"instep can't follow {unsupported[0]}", f"Leave {check} out here.")
    if training.is_keras and ranks not in (None, len(traces)):
        return _undecided(check, "unsupported", "Under Keras, instep keeps the rank count", "Leave `ranks` out.")
    if missing := traces[0].facts.missing_patches:
        summary = f"instep can't watch {missing[0]}, which the installed version lacks"
        return _undecided(check, "unsupported", summary, "Upgrade instep, or train with an earlier version.")
    return None


def _undecided(check: str, cause: str, summary: str, hint: str) -> CheckResult:
    note = Finding(cause=cause, stage="control", severity="note", message=f"{summary}.", hint=hint)
    return CheckResult(check=check, verdict=Verdict.INCONCLUSIVE, summary=summary, findings=[note])


def _failed_to_restart(runner: Runner, unbroken: Training, restarted: Training, step: int) -> CheckResult:
    result, ranks = broken("resume", "restarted training", restarted), restarted.setup.ranks
    where = "" if ranks == unbroken.setup.ranks else f" on {count_ranks(ranks)}"
    if restarted.status != "crashed" and not (where and restarted.status == "diverged"):
        return result
    # The checkpoint is to blame only if the same script runs well without it.
    if where and not (anew := runner.train("anew", _on(ranks, unbroken.setup), replace(_PLAN, steps=1))).ok:
        return broken("resume", f"training{where}, without any checkpoint", anew)
    message = f"The training can't be restarted{where} from its files of this step. {restarted.message}"
    hint = "Save with torch.distributed.checkpoint, or as DeepSpeed's universal checkpoint, to load on any rank count."
    result.verdict, result.summary = Verdict.FAIL, f"{restarted.setup.title} breaks when it is restarted{where}"
    result.findings = [
        Finding(cause="restart-breaks", stage="control", step=step, message=message, hint=hint if where else "")
    ]
    return result


def _conclude(restarts: list[Restart], setup: Setup, keras: bool, ranks: int | None) -> CheckResult:
    resumed = [restart for restart in restarts if restart.step is not None]
    if not resumed:
        hint = 'If it resumes only when told to, say how: `resume: {args: [--resume, "{checkpoint}"]}`.'
        return _undecided("resume", "not-resumed", "Restarted with its checkpoint at hand, it began anew", hint)
    if ranks:
        return _conclude_resized(resumed, setup, ranks)
    details = [f"Restarted from step {each.step}, and compared over {each.compared} steps." for each in resumed]
    if len(resumed) < len(restarts):
        details.append("Another restart began anew: the files saved by then were none that it resumes from.")
    control = "Dropout and XLA are off" if keras else "Random draws inside a model follow from its input"
    details.append(f"{control}, in all runs.")
    findings = resumed[-1].findings or resumed[0].findings
    if faults := [finding.cause for finding in findings if finding.severity == "fault"]:
        verdict, summary = Verdict.FAIL, f"{setup.title} doesn't continue as it would have: {', '.join(faults)}"
    elif keras and findings:
        verdict, summary = Verdict.PASS, f"{setup.title} restores its weights and its optimizer after a restart"
    else:
        verdict, summary = Verdict.PASS, f"{setup.title} continues after a restart as the unbroken training does"
    return CheckResult(check="resume", verdict=verdict, summary=summary, findings=findings, details=details)


def _conclude_resized(restarts: list[Restart], setup: Setup, ranks: int) -> CheckResult:
    stepped = [each for each in restarts if not any(finding.cause == "no-step" for finding in each.findings)]
    restarts, where = stepped or restarts, f"on {count_ranks(ranks)}"
    details = [f"Restarted from step {each.step} {where}." for each in restarts]
    details.append(
        "On another rank count only whole weights, whole optimizer state and the rate are compared, at the restart. "
        "The samples, the buffers and the continuation are not."
    )
    findings = restarts[-1].findings or restarts[0].findings
    if faults := [finding.cause for finding in findings if finding.severity == "fault"]:
        verdict, summary = Verdict.FAIL, f"{setup.title} loses state when it is restarted {where}: {', '.join(faults)}"
    elif findings:
        verdict, summary = Verdict.INCONCLUSIVE, f"{setup.title} can't be compared with its restart {where}"
    else:
        verdict, summary = Verdict.PASS, f"{setup.title} restores its weights, optimizer and rate {where}"
    return CheckResult(check="resume", verdict=verdict, summary=summary, findings=findings, details=details)
