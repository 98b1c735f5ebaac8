"""Which ranks compute one replica of the model together, on the same samples."""

from collections import Counter
from collections.abc import Iterable, Sequence

from instep.records.facts import LinkKind
from instep.records.trace import RankTrace, Step

PIPES: tuple[LinkKind, ...] = ("pipeline", "feeds")
WITHIN_A_STAGE: tuple[LinkKind, ...] = ("exchanges", "sums", "mesh", "gathers", "backward")

Group = tuple[int, ...]  # of ranks


def groups(traces: Sequence[RankTrace], *kinds: LinkKind) -> list[Group]:
    """In the order of the kinds."""
    links = [link for trace in traces for link in trace.facts.links if max(link[1:]) < len(traces)]
    links = [link for link in links if link[0] != "feeds" or not _are_replicas(*(traces[rank] for rank in link[1:]))]
    return list(dict.fromkeys(tuple(link[1:]) for kind in kinds for link in links if link[0] == kind))


def _are_replicas(sender: RankTrace, receiver: RankTrace) -> bool:
    """They may pass their negatives round a ring."""
    firsts = [*sender.steps[:1], *receiver.steps[:1]]
    return all(step.loss is not None and step.gradient.keys() == firsts[0].gradient.keys() for step in firsts)


def connected(traces: Sequence[RankTrace], by: Iterable[Group]) -> list[Group]:
    """Every rank, in a group with all that those groups connect it to. Earlier stages come first."""
    parts = {rank: frozenset([rank]) for rank in range(len(traces))}
    for group in by:
        joined = frozenset().union(*(parts[rank] for rank in group))
        parts |= dict.fromkeys(joined, joined)
    stage = stages(traces)
    return [tuple(sorted(part, key=lambda rank: (stage[rank], rank))) for part in dict.fromkeys(parts.values())]


def stages(traces: Sequence[RankTrace]) -> list[int]:
    """Each rank's first, in its pipeline."""
    fed_by = {group[1]: group[0] for group in groups(traces, "feeds")}

    def depth(rank: int) -> int:
        chain = [rank]
        while chain[-1] in fed_by and fed_by[chain[-1]] not in chain:
            chain.append(fed_by[chain[-1]])
        return sorted(chain).index(rank) if chain[-1] in fed_by else len(chain) - 1  # interleaved stages make a ring

    return [min(trace.facts.stages) if trace.facts.stages else depth(rank) for rank, trace in enumerate(traces)]


def have_one_batch(steps: Sequence[Step]) -> bool:
    """As it was read, or as it reached the model: one rank may read for the others."""
    fetched = [Counter(step.fetched) for step in steps if step.fetched]
    inputs = [step.inputs for step in steps]
    same_inputs = all(one == inputs[0] for one in inputs)
    if not fetched:
        return same_inputs
    return all(one == fetched[0] for one in fetched) or (same_inputs and any(inputs))


def teams(traces: Sequence[RankTrace]) -> list[Group]:
    """Under data parallelism each rank is one. Ranks that share a model's parts and not its samples are too."""
    if not all(trace.steps for trace in traces):
        return connected(traces, [])
    linked = groups(traces, *WITHIN_A_STAGE)
    alike = [group for group in linked if have_one_batch([traces[rank].steps[0] for rank in group])]
    return connected(traces, [*groups(traces, *PIPES), *alike, *cutting_samples(traces)])


def cutting_samples(traces: Sequence[RankTrace]) -> list[Group]:
    """Ranks that seem to have a part of each sample, where no loader tells. The reference's inputs must prove it."""
    meshes = set(groups(traces, "mesh"))
    found = [group for group in groups(traces, "attends") if group not in meshes]
    firsts = {group: [step for rank in group for step in traces[rank].steps[:1]] for group in found}
    return [group for group, steps in firsts.items() if not (any(s.fetched for s in steps) or have_one_batch(steps))]


def readers(traces: Sequence[RankTrace]) -> list[RankTrace]:
    """For each team, the rank whose samples stand for all of its ranks'."""
    if not any(trace.facts.links for trace in traces):
        return list(traces)
    return [traces[_reader(traces, team)] for team in teams(traces)]


def _reader(traces: Sequence[RankTrace], team: Group) -> int:
    return next((rank for rank in team if any(step.fetched for step in traces[rank].steps[:1])), team[0])


def seats(traces: Sequence[RankTrace], found: Sequence[Group]) -> tuple[int, ...]:
    """For each rank, the number of its group."""
    numbers = {rank: number for number, group in enumerate(found) for rank in group}
    return tuple(numbers[rank] for rank in range(len(traces)))
