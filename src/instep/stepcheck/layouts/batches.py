"""What the ranks that compute one model together are given."""

from dataclasses import dataclass

from instep.launch import teams
from instep.stepcheck.sides import Side


@dataclass(frozen=True)
class BatchesApart:
    record: int
    ranks: list[int]
    are_added: bool  # the ranks add their results up sample by sample, and never pool their samples


def first_apart(side: Side) -> BatchesApart | None:
    """Ranks that hold parts of a model or of its sequences, and different samples. Experts' ranks are meant to."""
    if not side.layout or side.layout.cuts_samples:
        return None
    traces, stages = side.layout.recorded, side.layout.stages
    pooling = teams.groups(traces, "gathers", "exchanges")
    sharing = teams.groups(traces, "sums", "gathers") if side.layout.has_parts else []
    sharing = [group for group in sharing if group not in teams.groups(traces, "exchanges")]
    sharing = [group for group in [*sharing, *teams.groups(traces, "attends")] if not stages[group[0]]]
    pipelines = [group for group in teams.connected(traces, teams.groups(traces, *teams.PIPES)) if len(group) > 1]
    for record, steps in enumerate(zip(*(trace.steps for trace in traces), strict=False)):
        for group in [*sharing, *pipelines]:
            own = [steps[rank] for rank in group if group in sharing or steps[rank].fetched]
            if own and not teams.have_one_batch(own):
                return BatchesApart(record, sorted(group), are_added=group in sharing and group not in pooling)
    return None


def idle_team(side: Side) -> list[int]:
    """Ranks that read the same samples, and then give each other the same activations: each does all of the work."""
    if not side.layout or side.layout.has_parts:
        return []
    traces = side.layout.recorded
    if side.layout.by_position and teams.groups(traces, "sums"):  # they may hold parts that one seed has made alike
        return []
    marks = [[step.shared for step in trace.steps[:2]] for trace in traces]
    alike = (team for team in side.layout.teams if team[1:] and marks[team[0]] == marks[team[1]])
    return next((list(team) for team in alike if any(marks[team[0]])), [])
