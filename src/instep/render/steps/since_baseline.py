"""Words for what differs from a stored trace: each says what it is now, and what it was."""

from instep.render.steps.phrases import Words, first
from instep.stepcheck.changes import is_change
from instep.stepcheck.evidence import Evidence, InTensors
from instep.stepcheck.rules.buffers import BuffersDiffer, NotSynchronized
from instep.stepcheck.rules.clipping import ClippedByHand, ClippedOtherwise
from instep.stepcheck.rules.dropout import DropoutDiffers
from instep.stepcheck.rules.metrics import FigureDiffers
from instep.stepcheck.rules.missing_samples import EndsEarly, SamplesMissing
from instep.stepcheck.rules.not_finite import ReferenceNotFinite
from instep.stepcheck.rules.nothing_compared import NothingCompared
from instep.stepcheck.rules.other_samples import OtherSamples
from instep.stepcheck.rules.scale import Scaled
from instep.stepcheck.rules.schedule import RateDiffers, RateScaled, ScheduleDiffers
from instep.stepcheck.rules.start import ModelsDiffer, StartDiffers
from instep.stepcheck.rules.unexplained import GradientDiffers, LossDiffers, OtherDraws, TooCoarse
from instep.stepcheck.rules.updates import MovedOtherwise, Unchanged, UpdateDiffers
from instep.stepcheck.rules.weighting import UnequalWeighting

BASELINE = "the baseline"

_LOOK_AT = {
    "init": "the model's layers, their initialisation, the seed, or a checkpoint that is loaded",
    "data": "the data, its preparation, the batch size, the sampler, or the length of the training",
    "loss": "the forward pass, or the loss",
    "gradient": "the backward pass, or what touches the gradients before the optimizer",
    "lr": "the learning rate, its scheduler, or the length of the training",
    "update": "the optimizer, or what touches the weights after its step",
    "buffer": "the layer that keeps it, or what that layer is fed",
    "metric": "how it is computed, or on which samples",
}


def words(found: Evidence, since: str) -> Words | None:
    """`since` names the stored run. None for what the ranks show by themselves, which keeps its own words."""
    match found:
        case ReferenceNotFinite():
            message = f"The trace of {since} holds NaN or infinity, so nothing was compared from here on."
            return Words(message, "Compare with a run whose numbers are finite.")
        case NothingCompared(reason="no-reference-step"):
            message = f"The trace of {since} holds no optimizer step, so nothing was compared."
            return Words(message, "Compare with a run that trains.")
    if not is_change(found):
        return None
    what, *how = _change(found)
    lines = [f"{what} changed since {since}.", *how]
    if isinstance(found, InTensors) and found.tensor:
        lines.append(f"In {found.count} of {found.total} tensors. {first(found.tensor, found.observed, found.limit)}")
    return Words("\n".join(lines), _hint(found))


def _change(found: Evidence) -> list[str]:
    """The subject of "... changed", and the lines that say how."""
    match found:
        case ModelsDiffer():
            now, then = ("absent" if shape is None else f"of shape {shape}" for shape in (found.shape, found.expected))
            return ["The model has", f"{found.tensor} is {now}, and was {then}."]
        case StartDiffers():
            return ["The initial weights have"]
        case OtherSamples(samples=now, reference_samples=then):
            how = "They have other values, or are others." if now == then else f"The step has {now}, and had {then}."
            return ["The samples have", how]
        case SamplesMissing():
            return ["The epoch has", f"It covers {found.samples} samples, and covered {found.expected}."]
        case EndsEarly(end=end):
            then_reached = f"{'at least ' * end.at_least}{end.reference_samples}"
            return ["The training's length has", f"It ends after {end.samples} samples, and went on to {then_reached}."]
        case DropoutDiffers():
            rates = f"{found.rates or 'off'} on rank {found.ranks[0]}, and was {found.expected or 'off'}"
            return ["The dropout has", f"It is {rates}."]
        case LossDiffers(gradient=gap):
            return [
                "The loss has",
                f"From the same weights and samples it is {found.loss:.6g}, and was {found.expected:.6g}.",
                f"The gradient differs in {found.count} of {found.total} tensors. "
                f"{first(gap.tensor, gap.observed, gap.limit)}",
            ]
        case Scaled():
            return ["The gradient's scale has", f"It is {found.factor:.3f} times what it was."]
        case ClippedOtherwise() | ClippedByHand():
            return ["The clipping has", "The gradients are as they were until they are clipped."]
        case UnequalWeighting():
            return ["The weighting of the batches has"]
        case GradientDiffers():
            return ["The gradient has", f"Its norm is {found.norm_ratio:.3g} times what it was."]
        case ScheduleDiffers(gap=rate):
            return ["The learning rate has", f"It is {rate.candidate:.6g}, and was {rate.reference:.6g}."]
        case RateDiffers() | RateScaled():
            return ["The learning rate has", f"It is {found.observed:.4g} times what it was, throughout."]
        case Unchanged():
            return ["The update has", "The optimizer leaves weights as they are that it used to move."]
        case UpdateDiffers():
            return ["The update has", "The gradient is as it was.", *_settings(found)]
        case MovedOtherwise():
            return ["What the script does to the weights between steps has", f"First: {found.tensor}."]
        case BuffersDiffer() | NotSynchronized():
            return ["The buffers have"]
        case FigureDiffers(gap=figure):
            likewise = [f"Likewise: {', '.join(found.likewise[:10])}."] * bool(found.likewise)
            how = f"It is {figure.entry.value:.6g}, and was {figure.expected:.6g}."
            return [f"The logged {found.metric} has", how, *likewise]
    return ["The gradient may have" if found.weight == "undecided" else "The gradient has"]


def _settings(found: UpdateDiffers) -> list[str]:
    now, then = found.optimizers
    if now != then:
        return [f"The optimizer is {now}, and was {then}."]
    return [f"Its {name} is {ours:g}, and was {theirs:g}." for name, (ours, theirs) in found.settings.items()]


def _hint(found: Evidence) -> str:
    match found:
        case TooCoarse():
            return "The script only runs in half precision, whose rounding can explain that. Check it in float32."
        case OtherDraws():
            return f"Other random numbers in {found.call} can explain that. Turn that randomness off for the check."
    return f"Look for a change in {_LOOK_AT[found.stage]}."
