"""Works out where the ranks' weights belong in the reference's, where the script has split its model by hand."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from instep.launch import teams
from instep.records.plan import Placed
from instep.records.trace import RankTrace
from instep.stepcheck.layouts.naming import Held, Pairs, pair_up
from instep.stepcheck.measure import rounding
from instep.stepcheck.sides import Side, names_in

Unknown = Literal["no-links", "no-match", "same-size", "reference-in-parts", "other-forward", "broke", "alone"]


@dataclass(frozen=True)
class Placing:
    """By rank, the weights that have another name in the reference, or are a part of one."""

    placements: list[dict[str, Placed]]
    sizes: dict[str, float]  # the RMS of those that are cut, which no rank knows

    @property
    def axes(self) -> dict[str, int]:
        return {one.name: one.axis for rank in self.placements for one in rank.values() if one.strips}


def place(candidate: Side, reference: Side, strips: Mapping[str, Sequence[int]]) -> Placing | Unknown | None:
    """None where every weight has its place already. `strips`: the lengths of the fused parts of the reference's."""
    assert candidate.layout
    traces = candidate.layout.recorded
    if reference.layout and _hold_different_tensors(reference, [tuple(reference.ranks)]):
        return "reference-in-parts"
    if (pairs := pair_up(traces, reference.traces[0])) is None:
        return "no-match" if candidate.shapes != reference.shapes and _may_be_in_parts(candidate) else None
    placements: list[dict[str, Placed]] = [{} for _ in traces]
    parts = {(own.rank, whole.name): own for own, whole in pairs.items()}
    linked, of_experts = teams.groups(traces, *teams.WITHIN_A_STAGE), teams.groups(traces, "exchanges")
    groups = [{group: group in of_experts for group in linked if rank in group} for rank in range(len(traces))]
    for own, whole in pairs.items():
        if own.shape != whole.shape:
            if (cut := _cut(own, whole, parts, groups[own.rank], strips.get(whole.name, ()))) is None:
                return "no-match"
            placements[own.rank][own.name] = cut
        elif own.name != whole.name:
            placements[own.rank][own.name] = Placed(whole.name, list(whole.shape))
    if _stages_repeat(pairs, traces) or (not any(placements) and _parts_look_whole(candidate)):
        return "same-size"
    sizes = {whole.name: whole.size for own, whole in pairs.items() if own.shape != whole.shape and whole.size}
    return Placing(placements, sizes) if any(placements) else None


def _cut(
    own: Held, whole: Held, parts: dict[tuple[int, str], Held], groups: dict[teams.Group, bool], strips: Sequence[int]
) -> Placed | None:
    """`groups`: the rank's, each with whether it exchanges tokens. Stacked experts look fused, and are not."""
    axis = next(axis for axis, length in enumerate(own.shape) if length != whole.shape[axis])
    length, cuts = whole.shape[axis], []
    for group, exchanges in groups.items():
        if not all((rank, whole.name) in parts for rank in group):
            continue
        lengths, position = [parts[rank, whole.name].shape[axis] for rank in group], group.index(own.rank)
        copies, rest = divmod(sum(lengths), length)  # as of keys and values that have fewer heads than there are ranks
        if rest or len(group) % copies or (copies > 1 and len(set(lengths)) > 1):
            continue
        count, position = len(group) // copies, position // copies
        are_experts = exchanges and axis == 0
        if len(strips) > 1 and len(set(lengths)) == 1 and not (are_experts or any(one % count for one in strips)):
            starts = zip(itertools.accumulate(strips, initial=0), strips, strict=False)
            ranges = [[at + one // count * position, at + one // count * (position + 1)] for at, one in starts]
        else:
            ranges = [[start := sum(lengths[:position]), start + own.shape[axis]]]
        cuts.append((copies, Placed(whole.name, list(whole.shape), axis, ranges)))
    return min(cuts, key=lambda cut: cut[0])[1] if cuts else None


def _may_be_in_parts(side: Side) -> bool:
    """Replicas may pool activations too, as they do negatives."""
    assert side.layout
    return side.layout.has_parts or len(side.layout.teams) < side.world or bool(teams.groups(side.traces, "exchanges"))


def _stages_repeat(pairs: Pairs, traces: Sequence[RankTrace]) -> bool:
    """Then each stage adds layers, and one process builds a smaller model."""
    trained = [set(names_in(trace.steps, "gradient")) for trace in traces]
    stages: dict[tuple[str, str], set[int]] = defaultdict(set)
    for own, whole in pairs.items():
        if own.name in trained[own.rank]:
            stages[whole.name, whole.kind].add(own.stage[1])
    return 4 * sum(len(found) > 1 for found in stages.values()) > len(stages)


def _parts_look_whole(side: Side) -> bool:
    """The ranks combine what they make of different weights, which have the shapes that one process builds."""
    assert side.layout
    traces = side.layout.recorded
    in_teams = [group for group in teams.groups(traces, "sums") if any({*group} <= {*one} for one in side.layout.teams)]
    groups = [*in_teams, *teams.groups(traces, "exchanges")]
    is_stated = any(teams.groups(traces, "mesh")) or len({frozenset(one.steps[0].shapes) for one in traces}) > 1
    return not is_stated and _hold_different_tensors(side, groups)


def _hold_different_tensors(side: Side, groups: Sequence[teams.Group]) -> bool:
    gradients = side.sketches(0, "gradient", names_in(side.records[0], "gradient"))
    return any(rounding.ranks_apart(gradients[list(group)]).any() for group in groups)
