"""Words for why the step check can't decide."""

from instep.render.steps.phrases import Words
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.obstacles import NoTraining, RanksMissing, Unsupported, Unwatched
from instep.stepcheck.rules.nothing_compared import NothingCompared, Reason
from instep.stepcheck.rules.other_samples import OtherSamples
from instep.stepcheck.rules.unexplained import JoinedByRows, OtherDraws, TooCoarse

_NO_STEP = "It may have resumed from a finished checkpoint, or may change its weights without an optimizer."
_NOTHING_COMPARED: dict[Reason, Words] = {
    "no-step": Words("The script made no optimizer step, so nothing was compared.", _NO_STEP),
    "no-reference-step": Words("The reference made no optimizer step, so nothing was compared.", _NO_STEP),
    "weights-parted": Words(
        "After the allowed difference, the gradients can't be compared.", "Remove that difference to check the rest."
    ),
    "zero-gradients": Words(
        "Every gradient is zero, so nothing was compared.",
        "Check the loss: a cross-entropy over a single class, for one, is always zero.",
    ),
    "too-noisy": Words(
        "Rounding alone moves this model's gradients by over 5%, which would hide a fault.",
        "Check a shallower model, or one in float64.",
    ),
}


def source(found: OtherDraws) -> str:
    return found.call or "a generator or other state of each rank's own"


def words(found: Evidence) -> Words | None:
    match found:
        case NothingCompared():
            return _NOTHING_COMPARED[found.reason]
        case OtherSamples(samples=ours, reference_samples=theirs):
            what = "it read others" if ours == theirs else f"it had {theirs} samples where the ranks had {ours}"
            return Words(
                f"The reference could not be given the candidate's samples: {what}.",
                "Give the reference arguments with which it reads the ranks' samples in each step (--reference-args), "
                "cut each rank's batch from one global batch, or read the data through a DataLoader.",
            )
        case OtherDraws():
            return Words(
                f"The gradients differ, but the sides could not be given the same random numbers in {source(found)}.",
                "Turn that randomness off for the check, or draw it per sample with torch.rand or torch.randn.",
            )
        case JoinedByRows():
            return Words(
                "The gradients differ, but the data set makes its own batches, which may not join row by row.",
                "Give the reference the global batch through its own arguments (--reference-args).",
            )
        case TooCoarse():
            return Words(
                "The gradients differ, but the script only runs in half precision, whose rounding can explain that.",
                "Run the check with the script's option for float32.",
            )
        case Unsupported():
            return Words(
                f"The step check can't vouch for {found.what}.",
                "A suite's parity, accuracy and speed checks still work on it.",
            )
        case Unwatched():
            return Words(
                f"The step check can't watch {', '.join(found.functions)}, which the installed version lacks.",
                "Upgrade instep, or train with an earlier version of that library.",
            )
        case NoTraining():
            return Words(
                "No PyTorch or Keras training was seen, so nothing was compared.",
                "Python must see PYTHONPATH and INSTEP_PLAN: -I, -E, -S, containers and ssh all shut the probe out.",
            )
        case RanksMissing():
            return Words(
                f"Only {found.trained} of {found.started} ranks trained.",
                "Build and compile the model within the scope of a distribution strategy."
                if found.under_keras
                else "A command must start its own ranks, as `torchrun --nproc-per-node {ranks} train.py` does.",
            )
    return None
