"""Plans a reference from the candidate's traces, so that it trains on the same samples in each step."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal

from instep.launch.samples import is_sliced, same_data
from instep.records.reference import CandidateLoader, CandidatePass, ReferencePlan
from instep.records.setups import Setup, Training
from instep.records.trace import NO_LOADER, Pass, RankTrace

_BATCH_ARGUMENT = re.compile(r"batch|(^|[-_.])(bs|bsz)($|=)|^-b$", re.IGNORECASE)


@dataclass(frozen=True)
class Matching:
    """How the candidate's batches become the reference's. Each attempt of the reference corrects it."""

    batches: Fraction = Fraction(1)  # the reference's batches per step, over a candidate rank's
    enlarge: bool = True  # change the script's batch-size variables
    widen: bool = False  # answer a random draw with all ranks' draws, though it asks for one rank's
    merge_evaluation: bool = False  # evaluate in global batches, not in batches of a rank's size
    spare_devices: int = 0  # for a script that demands several, however many ranks it has
    evaluate_rank: int | None = None  # evaluate this rank's shard alone


def corrected(matching: Matching, candidate: Training, reference: Training) -> Matching | None:
    """The matching to try next, or None if this one worked or no other would."""
    spare = len(candidate.traces) - reference.setup.ranks
    if not reference.traces and reference.status in ("finished", "crashed") and matching.spare_devices < spare:
        return replace(matching, spare_devices=spare)
    if reference.status == "crashed" and matching.enlarge and _sizes(candidate, reference.setup, matching):
        return replace(matching, enlarge=False)
    if not (reference.ok and reference.traces and all(t.steps for t in [*candidate.traces, *reference.traces])):
        return None
    theirs, ours = ([trace.steps[0] for trace in side.traces] for side in (candidate, reference))
    if same_data(theirs, ours) or matching.batches != 1 or matching.widen:
        return None
    if theirs[0].backwards and ours[0].backwards and theirs[0].backwards != ours[0].backwards:
        return replace(matching, batches=Fraction(ours[0].backwards, theirs[0].backwards))
    if sum(step.samples for step in ours) < sum(step.samples for step in theirs) and _drawing_ranks(candidate):
        return replace(matching, widen=True)
    return None


def reference_plan(
    candidate: Training, reference: Setup, matching: Matching, *, same_batch: bool, last_try: bool
) -> ReferencePlan:
    """`same_batch`: the reference gets the candidate's global batch even if its own arguments name another."""
    traces = candidate.traces
    ranks, first = len(traces), traces[0]
    own_batch: Literal["never", "if-changed", "always"] = "never"
    if not same_batch and not reference.match_batch:
        own_batch = "always" if any(map(_BATCH_ARGUMENT.search, reference.args)) else "if-changed"
    samples = sum(trace.steps[0].samples for trace in traces if trace.steps)
    weights: dict[str, list[int]] = {}
    buffers: dict[str, list[int]] = {}
    for step in first.steps:
        for name, shape in step.shapes.items():
            (buffers if name in step.buffer else weights)[name] = shape
    may_stop = not last_try and own_batch == "never" and _can_be_corrected(candidate)
    return ReferencePlan(
        source=str(candidate.files.root),
        ranks=ranks,
        other_script=(reference.script, reference.module) != (candidate.setup.script, candidate.setup.module),
        global_batch=samples,
        first_step_samples=samples / reference.ranks if may_stop else None,
        merged=max(1, int(ranks / matching.batches / reference.ranks)),
        in_turn=matching.batches > 1,
        enlarge=None if own_batch == "always" else _sizes(candidate, reference, matching),
        own_batch=own_batch,
        batch_sizes=list(first.facts.batch_sizes),
        loaders=_loaders(traces, reference.ranks, matching),
        exported=first.facts.exported,
        inputs=_inputs(traces) if matching.batches == 1 and reference.ranks == 1 else [],
        drawing_ranks=_drawing_ranks(candidate),
        widen=matching.widen,
        weights=weights,
        buffers=buffers,
        batchnorm_layers=list(first.facts.batchnorm_layers),
        batchnorm_sizes=list(first.facts.batchnorm_sizes),
    )


def _can_be_corrected(candidate: Training) -> bool:
    return any(one.training for one in candidate.traces[0].passes) or bool(_drawing_ranks(candidate))


def _drawing_ranks(candidate: Training) -> list[int]:
    ranks = [trace.header.rank for trace in candidate.traces if trace.facts.draws]
    return ranks if len(ranks) == len(candidate.traces) else []


def _sizes(candidate: Training, reference: Setup, matching: Matching) -> tuple[int, int] | None:
    """A rank's batch size, and what the reference's must be."""
    traces = candidate.traces
    loader = next((one for one in traces[0].passes if one.training), None)
    rows = next((len(step.inputs[0]) for step in traces[0].steps if step.inputs), 0)
    size = loader.batch_size if loader and not is_sliced(loader, len(traces)) else rows
    wanted = (size or 0) * len(traces) / matching.batches / reference.ranks
    return (size, int(wanted)) if matching.enlarge and size and wanted != size and wanted.denominator == 1 else None


def _inputs(traces: list[RankTrace]) -> list[list[list[list[int]]]]:
    """By step, forward pass and rank, the fingerprints of the model's input."""
    return [
        [list(ranks) for ranks in zip(*(step.inputs for step in steps), strict=False)]
        for steps in zip(*(trace.steps for trace in traces), strict=False)
    ]


def _loaders(traces: list[RankTrace], ranks: int, matching: Matching) -> list[CandidateLoader]:
    by_loader: dict[str, dict[int, list[Pass]]] = defaultdict(lambda: defaultdict(list))
    for trace in traces:
        for one in trace.passes:
            if one.loader != NO_LOADER:
                by_loader[one.loader][trace.header.rank].append(one)
    loaders = []
    for key, by_rank in by_loader.items():
        lead = next(iter(by_rank.values()))
        described = []
        for place, one in enumerate(lead):
            # Only rank 0 may evaluate on the training set, so passes are paired within their kind.
            ordinal = sum(other.training == one.training for other in lead[:place])
            kind = {rank: [p for p in passes if p.training == one.training] for rank, passes in by_rank.items()}
            peers = {rank: passes[ordinal] for rank, passes in kind.items() if ordinal < len(passes)}
            described.append(_pass(one, peers, len(traces), ranks, matching))
        first = lead[0]
        loaders.append(
            CandidateLoader(key, first.site, first.dataset_size, first.shuffled, first.batch_size, described)
        )
    return loaders


def _pass(one: Pass, peers: dict[int, Pass], world: int, ranks: int, matching: Matching) -> CandidatePass:
    batches = matching.batches
    if one.training and is_sliced(one, world):
        peers = dict([next(iter(peers.items()))])
    elif one.training and len(peers) < world and one.fingerprints:
        batches = batches * len(peers) / world  # one rank reads for all, and deals the batches out
    sharded = len({tuple(peer.fingerprints[0]) for peer in peers.values() if peer.fingerprints}) > 1
    size = one.batch_size if ranks == 1 else None
    return CandidatePass(
        training=one.training,
        listed=one.training or (one.whole_samples is not None and bool(one.dropped or size)),
        numbers=[(rank, peer.number) for rank, peer in peers.items()],
        take=batches.denominator,
        give=batches.numerator,
        length=one.length,
        dropped=one.dropped,
        dataset_size=one.dataset_size,
        batch_size=size * len(peers) if size and sharded and matching.merge_evaluation else size,
        ranks_kept=list(peers) if matching.evaluate_rank is None else [matching.evaluate_rank],
    )
