"""Words for evidence about the loss and the gradients."""

from instep.render.steps.phrases import Words, first, in_tensors
from instep.stepcheck.binding import GrowsWithTheBatch, MayGrowWithTheBatch
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.rules.clipping import ClippedByHand, ClippedOtherwise
from instep.stepcheck.rules.dropout import DropoutDiffers
from instep.stepcheck.rules.replay import ComputedOtherwise, MeanOfMeans, NoMean, ScaledOnTheWay
from instep.stepcheck.rules.scale import Scaled
from instep.stepcheck.rules.unexplained import GradientDiffers, LossDiffers
from instep.stepcheck.rules.unsynced import ClippedApart, NotSynced, Reason, ScaledApart
from instep.stepcheck.rules.weighting import ShortLastBatch, UnequalWeighting

_CLIP = "Clip after the gradients are reduced, by the norm of the whole gradient."
_SCALE = (
    "DDP averages the ranks' gradients, so a mean loss needs no further factor, and a summed loss needs the world size."
)
_UNEQUAL = "The gradient is a mean of means over unequal numbers of samples or tokens."
_WEIGHT = "Sum the loss, divide by the count over all ranks and accumulation steps, and multiply by the world size."
_TELL = "To check it, give the reference the global batch through its own arguments (--reference-args)."
_OTHER_LOSS = {
    True: "Each rank computes what one process would from its batch, so a term depends on which samples share a rank: "
    "negatives, or statistics of the batch.",
    False: "A rank doesn't compute what one process would from its batch. Look for code that depends on the number of "
    "ranks, or on the model being wrapped.",
    None: "Compare the loss term by term on the two sides.",
}
_SYNC: dict[Reason, str] = {
    "no-process-group": "The script never joins a process group. Call init_process_group, and wrap the model in DDP.",
    "wrapper-bypassed": "The forward pass never went through the DistributedDataParallel wrapper. "
    "Call model(x), not model.module(x).",
    "reentrant": "A backward pass runs within another, and can add to a gradient after DDP has reduced it. "
    "Checkpoint with use_reentrant=False.",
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
        case ScaledApart():
            factors = ", ".join(f"{factor:.4g}" for factor in found.factors[:8])
            return Words(
                f"The ranks step with multiples of one gradient: {factors} times rank 0's.",
                "After the reduction, each rank scales the gradient by a number of its own, such as its loss scale.",
            )
        case ClippedOtherwise():
            what = "their own gradients before the reduction" if found.before_the_reduction else "by another norm"
            return Words(f"The gradients match until they are clipped: the ranks clip {what}.", _CLIP)
        case ClippedByHand():
            return Words("Each rank's gradient is shortened by a factor of its own.", _CLIP)
        case Scaled():
            return _scaled(found)
        case MayGrowWithTheBatch():
            return Words(
                "On the joined batch the loss and the gradient are larger, and no other reference could tell why.",
                f"That is healthy if the loss is a sum, or is divided by a fixed batch size. {_TELL}",
            )
        case GrowsWithTheBatch():
            return Words(
                "The loss grows with the batch: it is a sum, or is divided by a fixed batch size.",
                f"A sum makes the gradient depend on how many ranks share a batch, since they average it. {_TELL}",
            )
        case ComputedOtherwise():
            return Words(
                in_tensors(
                    f"From the same weights, data and draws, rank {found.ranks[0]}'s gradient is not one process's",
                    found,
                ),
                "That ran in the script's own precision. Look for code that depends on the rank or on their count.",
            )
        case NoMean():
            return Words(
                in_tensors("The ranks step with something other than the mean of their own gradients", found),
                "That ran in the script's own precision. Look at what touches the gradients between the backward pass "
                "and the optimizer on several ranks, such as a cast in which they underflow.",
            )
        case ScaledOnTheWay():
            meaning = f": {'one over ' * (found.factor < 1)}the rank count" * found.is_a_count
            return Words(
                f"Every gradient is {found.factor:.3f} times what one process gets from the same data{meaning}.", _SCALE
            )
        case MeanOfMeans(means=means):
            counts = ", ".join(map(str, means.counts[:8]))
            return Words(f"{_UNEQUAL}\nAt {means.line} the ranks divide by {counts}, and then count equally.", _WEIGHT)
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
                _OTHER_LOSS[found.replay_agrees],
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
    if found.equals == "accumulation":
        hint = "Divide the loss by the accumulation count once: a framework that accumulates does that itself."
    elif found.equals == "micro-batch":
        hint = "Divide by the number of micro-batches once: torch's schedules do that, unless scale_grads is off."
    elif found.same_loss and found.collectives and found.equals:
        hint = "The loss is the same, and a collective feeds it. Use torch.distributed.nn's, which autograd follows."
    elif found.everywhere:
        hint = (
            _SCALE if found.equals else "Look for a factor on the loss or the gradients that only several ranks apply."
        )
    else:
        hint = "Look at what scales only those tensors' gradients: hooks, a reduction of their own, a term of the loss."
    return Words(f"{which} is {found.factor:.3f} times the reference's{meaning}.{where}", hint)


def _weighting(found: UnequalWeighting) -> Words:
    if isinstance(found, ShortLastBatch):
        what = "The short last batch is a mean of means over unequal counts."
    else:
        what = _UNEQUAL
    if found.shares:
        shares = ", ".join(f"{share:.3f}" for share in found.shares[:8])
        shown_by = f"The reference weights the ranks' batches {shares}; the candidate weights them equally."
    else:
        shown_by = f"The ranks have {', '.join(map(str, found.samples))} samples."
    return Words(f"{what}\n{shown_by}", _WEIGHT)
