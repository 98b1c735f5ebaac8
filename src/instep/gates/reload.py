"""Whether each checkpoint, loaded in a fresh process, predicts as the model did that was saved."""

import math
from collections import defaultdict

from instep.gates.resume import RESTORED, gap
from instep.probe.checkpoints import Prediction
from instep.records.results import CheckResult, Figure, Finding, Verdict

SAME = 1e-4
ROUNDED = 5e-2  # for weights that were saved in half precision

Run = list[list[Prediction]]  # by rank


def judge_reload(saved: Run, reloaded: Run) -> CheckResult:
    result = CheckResult(check="reload", verdict=Verdict.PASS, summary="")
    tried: dict[tuple[int, str], list[tuple[int, Prediction]]] = defaultdict(list)
    for rank, predictions in enumerate(reloaded):
        for prediction in predictions:
            tried[prediction.model, prediction.file].append((rank, prediction))
    complete = {model for (model, _), attempts in tried.items() if any(not each.missing for _, each in attempts)}
    for (model, file), attempts in tried.items():
        if model < 0:
            message = f"{file} doesn't load in a fresh process: {attempts[0][1].error}"
            hint = "Let one rank write it, under another name, and rename it once it is whole."
            result.findings.append(Finding(cause="checkpoint-unreadable", stage="init", message=message, hint=hint))
        elif model in complete and all(each.missing for _, each in attempts):
            result.details.append(f"{file} holds only a part of the model, and other files hold all: it is not judged.")
        else:
            _judge_file(result, saved, attempts)
    held = {model for model, _ in tried}
    unsaved = {each.name for each in saved[0] if each.model not in held} if saved else set()
    result.details += [f"No checkpoint was found to hold the model {name}." for name in sorted(unsaved)]
    if any(finding.severity == "fault" for finding in result.findings):
        result.verdict, result.summary = Verdict.FAIL, "A checkpoint doesn't give the trained model back"
    elif result.figures:
        files = "The checkpoint gives" if len(result.figures) == 1 else f"{len(result.figures)} checkpoints give"
        result.summary = f"{files} the same predictions in a fresh process"
    else:
        result.verdict, result.summary = Verdict.INCONCLUSIVE, "No checkpoint could be compared with the trained model"
        hint = (
            "Have the script save its model's state_dict with torch.save, safetensors or torch.distributed.checkpoint."
        )
        message = f"{result.summary}."
        result.findings.append(
            Finding(cause="no-checkpoint", stage="control", severity="note", message=message, hint=hint)
        )
    return result


def _judge_file(result: CheckResult, saved: Run, attempts: list[tuple[int, Prediction]]) -> None:
    """A file may hold several states, and may be any rank's. It is right if one of them predicts as on that rank."""
    pairs = [(then, now) for rank, now in attempts for then in saved[rank] if then.model == now.model and then.outputs]
    if not pairs:
        errors = [then.error for then in saved[0] if then.error] or ["it returns no tensor"]
        result.details.append(f"{attempts[0][1].name} can't predict a training batch in evaluation mode: {errors[0]}.")
        return
    limit = ROUNDED if any(now.rounded for _, now in attempts) else SAME
    alike = [
        (then, now) for then, now in pairs if gap(then.weights, now.weights) <= (limit if now.rounded else RESTORED)
    ]
    then, now = min(alike or pairs, key=lambda pair: gap(pair[0].outputs, pair[1].outputs))
    observed = gap(then.outputs, now.outputs)
    finite = all(map(math.isfinite, [*now.weights, *now.outputs]))
    if observed > limit and finite and not (alike or now.missing or now.error):
        result.details.append(
            f"{now.file} holds weights that {now.name} never had when it was saved: it is not judged."
        )
        return
    verdict = Verdict.PASS if observed <= limit else Verdict.FAIL
    result.figures.append(
        Figure(f"{now.name}'s gap, from {now.file}", f"{observed:.1e}", f"at most {limit:.0e}", verdict)
    )
    if verdict == Verdict.FAIL:
        result.findings.append(_fault(now, observed, limit, finite))
    elif now.wrapped and not any(finding.cause == "wrapper-names" for finding in result.findings):
        message = f"The names in {now.file} carry a wrapper's prefix, so it loads only into a model wrapped alike."
        hint = "Save the state_dict of the model inside DDP or torch.compile."
        result.findings.append(
            Finding(cause="wrapper-names", stage="init", severity="note", message=message, hint=hint)
        )


def _fault(now: Prediction, observed: float, limit: float, finite: bool) -> Finding:
    finding = Finding(cause="predictions-differ", stage="init", message="", observed=observed, limit=limit)
    effect = f"fails with {now.error}" if now.error else f"predicts otherwise, by {observed:.2%}"
    finding.message = f"Loaded from {now.file} in a fresh process, {now.name} {effect}."
    if not finite:
        finding.cause, finding.message = "not-finite", f"{now.file} has weights or predictions that are not finite."
    elif now.missing:
        finding.cause, finding.tensor = "checkpoint-incomplete", now.missing[0]
        finding.message += f" The file lacks {len(now.missing)} of its tensors, such as {now.missing[0]}."
        finding.hint = "Save the whole state_dict, which has the buffers as well as the parameters."
    else:
        finding.hint = "The model has state outside its state_dict. Register it as a persistent buffer."
    return finding
