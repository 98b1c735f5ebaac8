"""Turns the traces of ranks that share a model into traces of replicas, so that every rule can read them."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from instep.launch import teams
from instep.records.trace import RankTrace, Step
from instep.stepcheck.sides import Layout, Side, names_in

_BY_TENSOR = ("shapes", "pieces", "start", "gradient", "before_clipping", "update", "size", "moved")


def assembled_pair(ours: Side, theirs: Side, *, one_layout: bool = False) -> tuple[Side, Side]:
    """Where both have one layout, their parts need no place in a whole: each is compared with the same rank's."""
    in_stages = ours.facts.pipelined or theirs.facts.pipelined
    same_links = set(ours.facts.links) == set(theirs.facts.links)
    by_position = one_layout or (same_links and _local_shapes(ours) == _local_shapes(theirs))
    return _assembled(ours, in_stages, by_position), _assembled(theirs, in_stages, by_position)


def _local_shapes(side: Side) -> list[dict[str, list[int]]]:
    return [step.shapes for trace in side.traces for step in trace.steps[:1]]


def _assembled(side: Side, in_stages: bool, by_position: bool) -> Side:
    traces = (
        [replace(trace, steps=_one_call_a_step(trace.steps)) for trace in side.traces] if in_stages else side.traces
    )
    if not side.facts.links or not all(trace.steps for trace in traces):
        return replace(side, traces=traces)
    linked = teams.connected(traces, teams.groups(traces, *teams.PIPES, *teams.WITHIN_A_STAGE))
    is_piped, readers = bool(teams.groups(traces, *teams.PIPES)), teams.readers(traces)
    placed = side.facts.placed
    layout = Layout(
        recorded=traces,
        teams=teams.teams(traces),
        readers=[trace.header.rank for trace in readers],
        stages=teams.stages(traces),
        has_parts=placed or is_piped or bool(teams.groups(traces, "mesh")),
        cuts_samples=bool(teams.cutting_samples(traces)) and not is_piped,
        by_position=by_position and not placed and (is_piped or not teams.groups(traces, "mesh")),
    )
    if not layout.has_parts and len(readers) == len(traces) and not teams.groups(traces, "exchanges"):
        return replace(
            side, traces=traces, layout=replace(layout, by_position=False)
        )  # replicas, which only pool something
    whole = [replace(trace, steps=[_copy(step) for step in trace.steps]) for trace in traces]
    _drop_local_buffers(whole)
    if layout.by_position:
        _number_by_position(whole, linked)
    if is_piped or placed or teams.groups(traces, "exchanges"):
        for group in linked:
            _complete([whole[rank] for rank in group], drop_unused=is_piped)
    if is_piped:
        _level_stages(whole, layout)
    for trace in whole:
        for step in () if trace.header.rank in layout.readers else trace.steps:
            step.samples, step.fetched, step.inputs, step.content = 0, [], [], 0.0
    return replace(side, traces=whole, layout=layout)


def _copy(step: Step) -> Step:
    copies: dict[str, Any] = {field: dict(getattr(step, field)) for field in (*_BY_TENSOR, "buffer")}
    return replace(step, **copies)


def _one_call_a_step(steps: list[Step]) -> list[Step]:
    """Each stage may have an optimizer of its own."""
    merged = []
    for _, (first, *later) in groupby(steps, lambda step: step.step):
        calls = [first, *later]
        fields: dict[str, Any] = {
            field: {name: value for call in calls for name, value in getattr(call, field).items()}
            for field in _BY_TENSOR
        }
        if fields["before_clipping"]:
            fields["before_clipping"] = fields["gradient"] | fields["before_clipping"]
        merged.append(replace(first, **fields, unheld=calls[-1].unheld))
    return merged


def _drop_local_buffers(traces: list[RankTrace]) -> None:
    """A buffer that the ranks don't begin with alike belongs to a rank's part: its heads, or its positions."""
    firsts = [trace.steps[0] for trace in traces]
    local = [name for name in names_in(firsts, "buffer") if len({step.start.get(name) for step in firsts}) > 1]
    for step in (step for trace in traces for step in trace.steps):
        _forget(step, local, ("buffer", "start", "shapes"))


def _number_by_position(traces: list[RankTrace], linked: Sequence[teams.Group]) -> None:
    for position, rank in (pair for group in linked for pair in enumerate(group)):
        for step in traces[rank].steps:
            step.pieces = {name: zlib.crc32(f"{position} {step.pieces.get(name)}".encode()) for name in step.shapes}


def _complete(group: list[RankTrace], *, drop_unused: bool) -> None:
    """Gives each rank the tensors that only others of its group hold. A stage may have built more than it uses."""
    trained = [set(names_in(trace.steps, "gradient")) for trace in group]
    for trace, names_trained in zip(group, trained, strict=True):
        unused = set().union(*trained) - names_trained if drop_unused else set()
        for step in trace.steps:
            _forget(step, list(unused), _BY_TENSOR)
    held = [names_in(trace.steps, "shapes") for trace in group]
    holders = {name: place for place, names in reversed(list(enumerate(held))) for name in names}
    order = list(dict.fromkeys(name for names in held for name in names))
    sources = [holders | dict.fromkeys(names, place) for place, names in enumerate(held)]
    for steps in zip(*(trace.steps for trace in group), strict=False):
        if any(step.before_clipping for step in steps):
            for step in steps:
                step.before_clipping = step.gradient | step.before_clipping
        for field in _BY_TENSOR:
            own = [getattr(step, field) for step in steps]
            for step, source in zip(steps, sources, strict=True):
                setattr(step, field, {name: own[source[name]][name] for name in order if name in own[source[name]]})


def _level_stages(traces: list[RankTrace], layout: Layout) -> None:
    """Only the last stage has the loss, and the stages' optimizers may have different groups."""
    for team in layout.teams:
        for steps in zip(*(traces[rank].steps for rank in team), strict=False):
            by_stage = {
                layout.stages[rank]: step for rank, step in zip(team, steps, strict=True) if step.loss is not None
            }
            last = by_stage[max(by_stage)] if by_stage else steps[0]
            for rank, step in zip(team, steps, strict=True):
                if step.loss is None or layout.stages[rank] != max(by_stage):
                    step.loss = last.loss
                step.lr = sorted(step.lr)[-1:]


def _forget(step: Step, names: list[str], fields: Sequence[str]) -> None:
    for field in fields:
        for name in names:
            getattr(step, field).pop(name, None)
