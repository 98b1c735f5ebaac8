"""Words for evidence about the loss and the gradients."""

from instep.render.steps.phrases import Words, first, in_tensors
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.rules.clipping import ClippedByHand, ClippedOtherwise
from instep.stepcheck.rules.dropout import DropoutDiffers
from instep.stepcheck.rules.scale import Scaled
from instep.stepcheck.rules.unexplained import GradientDiffers, LossDiffers
from instep.stepcheck.rules.unsynced import ClippedApart, NotSynced, Reason
from instep.stepcheck.rules.weighting import ShortLastBatch, UnequalWeighting

_CLIP = "Clip after the gradients are reduced, by the norm of the whole gradient."
_SYNC: dict[Reason, str] = {
    "no-process-group": "The script never joins a process group. Call init_process_group, and wrap the model in DDP.",
    "wrapper-bypassed": "The forward pass never went through the DistributedDataParallel wrapper. "
    "Call model(x), not model.module(x).",
    "outside-the-reduction": "Those tensors are outside the reduction: they were added or replaced after the model was "
    "wrapped, belong to a module that isn't wrapped, or got their last gradient under no_sync().",
    "no-sync": "The step's last forward and backward passes must go through the DDP wrapper, outside no_sync().",
    "no-wrapper": "Nothing reduces the gradients. Wrap the model in DistributedDataParallel, or all-reduce them.",
}


def words(found: Evidence) -> Words | None:
    match found:
        case NotSynced():
            own = " Each rank holds only its own." * found.each_its_own
            return Words(in_tensors("The ranks step with different gradients", found) + own, _SYNC[found.reason])
        case ClippedApart():
            return Words("Each rank clips the same gradient by another factor.", _CLIP)
        case ClippedOtherwise():
            what = "their own gradients before the reduction" if found.before_the_reduction else "by another norm"
            return Words(f"The gradients match until they are clipped: the ranks clip {what}.", _CLIP)
        case ClippedByHand():
            return Words("Each rank's gradient is shortened by a factor of its own.", _CLIP)
        case Scaled():
            return _scaled(found)
        case UnequalWeighting():
            return _weighting(found)
        case DropoutDiffers():
            return Words(
                f"Rank {found.ranks[0]} trains with dropout {found.rates or 'off'}, the reference with "
                f"{found.expected or 'none'}.",
                "After an evaluation, call model.train() on every rank that called model.eval().",
            )
        case LossDiffers(gradient=gap):
            return Words(
                f"From the same weights and samples the loss is {found.loss:.6g}, and the reference's "
                f"{found.expected:.6g}.\nThe gradient differs in {found.count} of {found.total} tensors. "
                f"{first(gap.tensor, gap.observed, gap.limit)}",
                "Look for a term that depends on which samples share a rank (negatives, batch statistics), "
                "or a penalty that is counted once per rank.",
            )
        case GradientDiffers():
            return Words(
                in_tensors("The gradient differs from the reference's", found)
                + f" Its norm is {found.norm_ratio:.3g} times the reference's, and no factor or weighting explains it.",
                "Look at what touches that tensor's gradient: hooks, custom backward passes, collectives in the "
                "forward.",
            )
    return None


def _scaled(found: Scaled) -> Words:
    which = "Every gradient" if found.everywhere else f"In {found.count} of {found.total} tensors the gradient"
    meaning = f": {'one over ' * (found.factor < 1)}the {found.equals} count" if found.equals else ""
    where = "" if found.everywhere else f"\nFirst: {found.tensor}."
    return Words(
        f"{which} is {found.factor:.3f} times the reference's{meaning}.{where}",
        "DDP averages the ranks' gradients, so a mean loss needs no further factor, and a summed loss needs the "
        "world size. Divide by the accumulation count once. Gather or reduce within a loss through "
        "torch.distributed.nn, as the plain collectives are outside autograd.",
    )


def _weighting(found: UnequalWeighting) -> Words:
    if isinstance(found, ShortLastBatch):
        what = "The short last batch is a mean of means over unequal counts."
    else:
        what = "The gradient is a mean of means over unequal numbers of samples or tokens."
    if found.shares:
        shares = ", ".join(f"{share:.3f}" for share in found.shares[:8])
        shown_by = f"The reference weights the ranks' batches {shares}; the candidate weights them equally."
    else:
        shown_by = f"The ranks have {', '.join(map(str, found.samples))} samples."
    return Words(
        f"{what}\n{shown_by}",
        "Sum the loss, divide by the count over all ranks and accumulation steps, and multiply by the world size.",
    )
