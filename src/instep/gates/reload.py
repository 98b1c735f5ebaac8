"""Whether each checkpoint, loaded in a fresh process, predicts as the model did that was saved."""

import math
from collections import defaultdict

from instep.probe.checkpoints import RESTORED, Prediction, gap
from instep.records.results import CheckResult, Figure, Finding, Verdict

SAME = 1e-4
ROUNDED = 5e-2  # for weights that were saved in half precision

Run = list[list[Prediction]]  # by rank

# For PyTorch, and for Keras.
_HINTS = {
    "checkpoint-incomplete": (
        "Save the whole state_dict, which has the buffers as well as the parameters.",
        "Give the checkpoint the model itself, which has the non-trainable weights as well.",
    ),
    "predictions-differ": (
        "The model has state outside its state_dict. Register it as a persistent buffer.",
        "The model has state outside its weights. Make it one with add_weight, or return it from get_config.",
    ),
    "no-checkpoint": (
        "Have the script save its model's state_dict with torch.save, safetensors or torch.distributed.checkpoint.",
        "Have the script save the model that it trains with save, save_weights or tf.train.Checkpoint.",
    ),
}


def judge_reload(saved: Run, reloaded: Run, *, keras: bool = False) -> CheckResult:
    result = CheckResult(check="reload", verdict=Verdict.PASS, summary="")
    tried: dict[tuple[int, str], list[tuple[int, Prediction]]] = defaultdict(list)
    for rank, predictions in enumerate(reloaded):
        for prediction in predictions:
            if prediction.unbuilt and not (prediction.weights or prediction.error):
                detail = f"{prediction.file} is not judged: it doesn't fit {prediction.name}, and load_model fails with"
                result.details += [f"{detail} {prediction.unbuilt}"] * (rank == 0)
            else:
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
    return concluded(result, "the same predictions in a fresh process", keras=keras)


def concluded(result: CheckResult, given: str, *, keras: bool = False) -> CheckResult:
    if any(finding.severity == "fault" for finding in result.findings):
        result.verdict, result.summary = Verdict.FAIL, "A checkpoint doesn't give the trained model back"
    elif result.figures:
        files = "The checkpoint gives" if len(result.figures) == 1 else f"{len(result.figures)} checkpoints give"
        result.summary = f"{files} {given}"
    else:
        result.verdict, result.summary = Verdict.INCONCLUSIVE, "No checkpoint could be compared with the trained model"
        message = f"{result.summary}."
        result.findings.append(Finding(cause="no-checkpoint", stage="control", severity="note", message=message))
    for finding in result.findings:
        if not finding.hint and finding.cause in _HINTS:
            finding.hint = _HINTS[finding.cause][keras]
    return result


def not_finite(file: str) -> Finding:
    return Finding(cause="not-finite", stage="init", message=f"{file} has weights or predictions that are not finite.")


def wrapper_note(file: str) -> Finding:
    message = f"The names in {file} carry a wrapper's prefix, so it loads only into a model wrapped alike."
    hint = "Save the state_dict of the model inside DDP or torch.compile."
    return Finding(cause="wrapper-names", stage="init", severity="note", message=message, hint=hint)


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
        result.findings.append(_fault(now, observed, limit) if finite else not_finite(now.file))
    elif now.wrapped and not any(finding.cause == "wrapper-names" for finding in result.findings):
        result.findings.append(wrapper_note(now.file))
    elif now.unbuilt and not any(finding.cause == "weights-only" for finding in result.findings):
        message = f"load_model can't rebuild the model in {now.file}, so only its weights were tried: {now.unbuilt}"
        hint = "Give each custom layer a get_config, and register custom code with register_keras_serializable."
        result.findings.append(Finding(cause="weights-only", stage="init", severity="note", message=message, hint=hint))


def _fault(now: Prediction, observed: float, limit: float) -> Finding:
    finding = Finding(cause="predictions-differ", stage="init", message="", observed=observed, limit=limit)
    effect = f"fails with {now.error}" if now.error else f"predicts otherwise, by {observed:.2%}"
    finding.message = f"Loaded from {now.file} in a fresh process, {now.name} {effect}."
    if now.missing:
        finding.cause, finding.tensor = "checkpoint-incomplete", now.missing[0]
        finding.message += f" The file lacks {len(now.missing)} of its tensors, such as {now.missing[0]}."
    return finding
