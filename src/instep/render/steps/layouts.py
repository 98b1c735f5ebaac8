"""Words for evidence about a model that is split over the ranks, or trained by an engine."""

from instep.launch import teams
from instep.render.steps.phrases import Words, in_tensors
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.inquiry import UnknownLayout
from instep.stepcheck.layouts.cuts import Unknown
from instep.stepcheck.rules.clipping import ClippedByAnotherNorm
from instep.stepcheck.rules.engines import ClippedInVain, DividedTwice, MayBeDividedTwice
from instep.stepcheck.rules.scale import Scaled
from instep.stepcheck.rules.sharding import NotSharded
from instep.stepcheck.rules.start import StartApart
from instep.stepcheck.rules.teams import BatchesDiffer
from instep.stepcheck.rules.unexplained import GradientDiffers
from instep.stepcheck.rules.unsynced import ClippedApart, NotSynced
from instep.stepcheck.sides import Side

_SAME_MODEL = "On one process the script must build the same model, whole. Or name a reference that does."
_WHOLE_NORM = "Add up the squares of all parts of the model, and count a tensor that several ranks hold once."
_UNKNOWN: dict[Unknown, Words] = {
    "no-links": Words(
        "One process builds another model than the ranks, and no collective was seen to join their parts.",
        _SAME_MODEL,
    ),
    "no-match": Words(
        "The ranks' weights could not be put together as the reference's.",
        f"{_SAME_MODEL} One common obstacle is padding that depends on the number of ranks, as of a vocabulary.",
    ),
    "same-size": Words("The ranks hold different parts of a model, each as large as one process's.", _SAME_MODEL),
    "reference-in-parts": Words(
        "The reference is split by hand too, in another way.", "Name a reference that has the model whole."
    ),
    "other-forward": Words(
        "The ranks' weights were put together as the reference's, but the forward pass doesn't bear that out.",
        "A fused weight may be laid out in a way that doesn't show in how its output is cut. Check it unfused.",
    ),
    "alone": Words(
        "The script breaks on one process, and no weight is known to be held by several ranks.",
        "Name a smaller layout (--reference-ranks). With a DataLoader, the ranks can be compared with themselves.",
    ),
    "broke": Words(
        "The script broke once its weights were given their places in the whole model.",
        "A suite's parity, accuracy and speed checks still work on it.",
    ),
}


def words(found: Evidence, side: Side) -> Words | None:
    match found:
        case UnknownLayout():
            return _UNKNOWN[found.reason]
        case BatchesDiffer():
            return Words(
                f"Ranks {_listed(found.ranks)} compute one model together, and don't get the same samples.",
                "Give the sampler and the seed of the data the rank among the replicas, not among all ranks.",
            )
        case DividedTwice():
            doubt = " What it divides is a sum, so that may be meant." * isinstance(found, MayBeDividedTwice)
            return Words(
                f"The script divides the loss by {found.count}, the accumulation count, and {found.engine} does so "
                f"again.{doubt}",
                "Pass the plain loss to the engine's backward.",
            )
        case ClippedInVain():
            return Words(
                f"The script clips the gradients, but {found.engine} steps with longer ones: it keeps its own.",
                "Set gradient_clipping in its configuration, in place of the call.",
            )
        case ClippedByAnotherNorm():
            return Words(
                "The reference clips its gradient, and the ranks shorten the same one by another factor.", _WHOLE_NORM
            )
    return _of_a_split_model(found, side) if side.is_split else None


def _of_a_split_model(found: Evidence, side: Side) -> Words | None:
    match found:
        case NotSynced() if not side.facts.ddp or side.facts.ddp_called:
            return Words(
                in_tensors("Ranks that hold the same weight step with different gradients", found),
                "Add them up where each rank has only its share: of a weight that is tied across stages, of a norm "
                "under sequence parallelism, or of what goes into a split layer, in the backward pass. Average them "
                "over the replicas.",
            )
        case StartApart():
            return Words(
                in_tensors("Ranks that hold the same weight begin with different values", found),
                "Only the parts may have seeds of their own. Broadcast the replicated weights, and the tied ones.",
            )
        case GradientDiffers() if teams.groups(side.traces, "exchanges"):
            return Words(
                in_tensors("The gradient differs from the reference's", found),
                "If those are experts, average their gradients only over ranks that hold the same ones.",
            )
        case ClippedApart():
            return Words("The ranks clip their parts of the gradient by different factors.", _WHOLE_NORM)
        case NotSharded() if side.readers.world > 1:
            return Words(
                f"The {side.readers.world} replicas of the model read the same samples, and do the work of one.",
                "Give the sampler the number of replicas, and the rank among them.",
            )
        case Scaled(equals="rank" | "group"):
            which = "Every gradient" if found.everywhere else f"In {found.count} of {found.total} tensors the gradient"
            count = f"{'one over ' * (found.factor < 1)}the number of ranks{' in a group' * (found.equals == 'group')}"
            return Words(
                f"{which} is {found.factor:.3f} times the reference's: {count}."
                + f"\nFirst: {found.tensor}." * (not found.everywhere),
                "Count the tokens, and average the gradients, over the ranks that have different ones. An expert's "
                "gradient is a sum over the ranks that send it tokens, so divide it by their number.",
            )
    return None


def mesh_of(side: Side, ranks: list[int]) -> dict[int, dict[str, int]]:
    """Those ranks' places: in the script's own terms, if it has named the dimensions of its mesh."""
    if not (side.layout and (side.is_split or side.traces[0].facts.mesh[1:])):
        return {}
    traces = side.layout.recorded
    within = teams.groups(traces, *teams.WITHIN_A_STAGE)
    linked = teams.connected(traces, [*within, *teams.groups(traces, *teams.PIPES)])
    stages = teams.connected(traces, within)
    parts = [stages[seat].index(rank) for rank, seat in enumerate(teams.seats(traces, stages))]
    places = {"replica": list(teams.seats(traces, linked)), "stage": side.layout.stages, "part": parts}
    varying = {name: by_rank for name, by_rank in places.items() if any(by_rank[rank] for rank in side.ranks)}
    return {
        rank: dict(traces[rank].facts.mesh) or {name: by_rank[rank] for name, by_rank in varying.items()}
        for rank in ranks
    }


def in_the_mesh(mesh: dict[int, dict[str, int]]) -> str:
    shown = [f"{rank} is {', '.join(f'{name} {at}' for name, at in place.items())}" for rank, place in mesh.items()]
    return f"Rank {'; rank '.join(shown[:4])}{'; and so on' * (len(shown) > 4)}."


def _listed(ranks: list[int]) -> str:
    return f"{', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"
