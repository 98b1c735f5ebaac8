"""Words for evidence about initial weights, updates and buffers, and about NaN."""

from instep.render.steps.phrases import Words, in_tensors
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.rules.buffers import BuffersDiffer, NotSynchronized, StatisticsPerRank
from instep.stepcheck.rules.not_finite import NotFinite, ReferenceNotFinite, StatisticsOfNothing
from instep.stepcheck.rules.start import IdleApart, ModelsDiffer, Redrawn, StartApart, StartDiffers
from instep.stepcheck.rules.updates import ChangedApart, MovedOtherwise, NotHeld, Unchanged, UpdateDiffers, UpdatesApart

WHOLE_BATCHES = "Use a global batch that divides by the replicas, and drop a short last one (drop_remainder=True)."
REDUCE_STATE = "Running state that is computed from a batch must be reduced across the replicas."
_UNREPEATED = {
    "initialised-in-shards": "are initialised shard by shard, so their values depend on the rank count",
    "unrepeatable": "start from other values in every run, as the ranks set no seed, or take it from the clock",
}


def words(found: Evidence) -> Words | None:
    return _start(found) or _update(found) or _buffer(found) or _not_finite(found)


def _start(found: Evidence) -> Words | None:
    match found:
        case StartApart():
            return Words(
                in_tensors("The ranks begin with different values", found),
                "Build the model from one seed on every rank, or broadcast rank 0's tensors after the last change. "
                "A forward pass that changes weights, as Embedding's max_norm does, parts them too.",
            )
        case IdleApart():
            return Words(
                in_tensors("The ranks begin with different weights, which are never trained,", found),
                "If they are a moving average that keeps some of its start, copy the model after DDP has wrapped it.",
            )
        case ModelsDiffer():
            ours, theirs = (
                "no such tensor" if one is None else f"shape {one}" for one in (found.shape, found.expected)
            )
            return Words(
                f"The models differ at {found.tensor}: the candidate has {ours}, the reference {theirs}.",
                "Both sides must build the same model. Tensors are paired by name, or else by order and shape.",
            )
        case StartDiffers():
            return Words(
                in_tensors("The ranks begin with other values than the reference", found),
                "Something that builds or loads those tensors depends on the number of ranks, or isn't seeded.",
            )
        case Redrawn():
            return Words(
                f"{found.count} tensors {_UNREPEATED[found.reason]}.",
                "Both sides started them from the same noise. For repeatable runs, use a checkpoint or a fixed seed.",
            )
    return None


def _update(found: Evidence) -> Words | None:
    match found:
        case NotHeld():
            return Words(
                f"{found.count} tensors get a gradient, but no optimizer holds them.\nFirst: {found.tensor}.",
                "Build the optimizer last: after the model is moved, wrapped, sharded or has a layer replaced.",
            )
        case Unchanged():
            return Words(
                in_tensors("The optimizer changes nothing", found),
                "The optimizer skips them, or something restores their old values. Check what it holds, and its rates.",
            )
        case UpdateDiffers(optimizers=(ours, theirs)):
            changed = [f"{name} is {a:g}, and {b:g} in the reference" for name, (a, b) in found.settings.items()]
            hint = "Compare the optimizer's settings and state between the sides, and look for changes inside its step."
            if changed or ours != theirs:
                hint = f"The optimizers differ: {'; '.join(changed) or f'{ours} against {theirs}'}."
            return Words(in_tensors("From the same gradient the update differs", found), hint)
        case UpdatesApart():
            return Words(
                in_tensors("From the same gradient the ranks make different updates", found),
                "Compare the optimizer's settings and state between the ranks.",
            )
        case ChangedApart(unchanged_on=[rank, *_]):
            return Words(
                f"Several ranks compute with {found.model}, but rank {rank} never updates it.\nFirst: {found.tensor}.",
                "Update it on every rank, or broadcast it before it is used.",
            )
        case ChangedApart():
            return Words(
                f"No optimizer holds {found.model}, and each rank changes it in its own way.\nFirst: {found.tensor}.",
                "Reduce what goes into its update across the ranks.",
            )
        case MovedOtherwise():
            return Words(
                f"After the optimizer's step, the script changes {found.tensor} otherwise than the reference does.",
                "Whatever clamps, renormalises or reloads the weights must do the same on every rank.",
            )
    return None


def _buffer(found: Evidence) -> Words | None:
    match found:
        case BuffersDiffer():
            return Words(
                in_tensors("The buffers differ from the reference's", found),
                "Running state that is computed from a batch must be reduced across the ranks, or DDP keeps rank 0's.",
            )
        case NotSynchronized():
            message = (
                f"BatchNormalization ignores synchronized=True: each replica keeps its own {found.statistic}.\n"
                "The loss and the gradients differ with it."
            )
            if not found.masked:
                return Words(message, REDUCE_STATE)
            return Words(
                f"{message} This is a fault of Keras 3, whose layer doesn't synchronize under a mask.",
                "Keep the mask from that layer (no Masking or mask_zero before it), or use tf_keras.",
            )
        case StatisticsPerRank(layer="BatchNorm"):
            return Words(
                "BatchNorm takes its statistics over each rank's own samples, so results depend on the rank count.",
                "That is often meant. Synchronized BatchNorm takes them over the global batch.",
            )
        case StatisticsPerRank():
            return Words(
                "InstanceNorm's running statistics are each rank's own, so evaluations depend on the rank count.",
                "That is often meant. With track_running_stats=False it keeps none.",
            )
    return None


def _not_finite(found: Evidence) -> Words | None:
    if isinstance(found, StatisticsOfNothing):
        message = f"{found.tensor} holds NaN on rank {found.ranks[0]}, which got no sample in this step."
        return Words(message, WHOLE_BATCHES)
    if not isinstance(found, NotFinite):
        return None
    tensor = found.tensor if found.stage == "buffer" else f"The {found.stage} of {found.tensor}"
    what = f"The loss is {found.loss}" if found.stage == "loss" else f"{tensor} holds NaN or infinity"
    message = f"{'In the reference: ' * isinstance(found, ReferenceNotFinite)}{what} on rank {found.ranks[0]}."
    if found.empty_rank is not None:
        return Words(f"{message}\nRank {found.empty_rank} got no sample in this step.", WHOLE_BATCHES)
    return Words(message, "Look for a division by a count that can be zero on one rank, or a logarithm of zero.")
