"""Plans a reference from the candidate's traces, so that it trains on the same samples in each step."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal

from instep.launch.samples import batches_per_step, is_sliced, same_data
from instep.records.facts import Facts
from instep.records.reference import CandidateLoader, CandidatePass, Deal, ReferencePlan, WholeBatches
from instep.records.setups import Setup, Training
from instep.records.trace import NO_LOADER, Pass, RankTrace

_BATCH_ARGUMENT = re.compile(r"batch|(^|[-_.])(bs|bsz)($|=)|^-b$", re.IGNORECASE)
_MOST_OPTIONS = 2


@dataclass(frozen=True)
class Matching:
    """How the candidate's batches become the reference's. Each attempt of the reference corrects it."""

    batches: Fraction = Fraction(1)  # the reference's batches per step, over a candidate rank's
    deal: Deal = "joined"
    options_tried: int = 0  # of the script's own, which turned out not to set its batch size
    widen: bool = False  # answer a random draw with all ranks' draws, though it asks for one rank's
    reshapes: bool = False  # see `ReferencePlan`. The script may not bear that
    is_final: bool = False  # nothing is left to correct, so the reference trains on whatever it reads
    merge_evaluation: bool = False  # evaluate in global batches, not in batches of a rank's size
    spare_devices: int = 0  # for a script that demands several, however many ranks it has
    evaluate_rank: int | None = None  # evaluate this rank's shard alone


def corrected(matching: Matching, candidate: Training, reference: Training) -> Matching | None:
    """The matching to try next, or None if this one worked or no other would."""
    spare = len(candidate.traces) - reference.setup.ranks
    if not reference.traces and reference.status in ("finished", "crashed") and matching.spare_devices < spare:
        return replace(matching, spare_devices=spare)
    facts = Facts.of_any(trace.facts for trace in reference.traces)
    next_option = replace(matching, options_tried=matching.options_tried + 1)
    if reference.status == "crashed" and matching.widen:
        return replace(matching, widen=False, is_final=True)
    if reference.status == "crashed" and _option(candidate, reference.setup, matching):
        return next_option
    if not (reference.ok and reference.traces and all(t.steps for t in [*candidate.traces, *reference.traces])):
        return None
    theirs, ours = ([trace.steps[0] for trace in side.traces] for side in (candidate, reference))
    fits = same_data(theirs, ours)
    backwards = theirs[0].backwards and Fraction(ours[0].backwards, theirs[0].backwards)
    if not fits and matching.batches == 1 and not matching.widen and backwards not in (0, 1):
        return replace(matching, batches=Fraction(backwards))
    samples, wanted = (sum(step.samples for step in steps) for steps in (ours, theirs))
    if facts.given_option and (facts.enlarged or samples != wanted):
        return next_option
    may_widen = matching.deal == "joined" and matching.batches == 1 and not (matching.widen or matching.is_final)
    if not fits and may_widen and samples < wanted and _drawing_ranks(candidate):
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
    is_joined = matching.deal == "joined"
    may_stop = is_joined and not last_try and own_batch == "never" and _can_be_corrected(candidate)
    return ReferencePlan(
        source=str(candidate.files.root),
        ranks=ranks,
        other_script=(reference.script, reference.module) != (candidate.setup.script, candidate.setup.module),
        deal=matching.deal,
        global_batch=samples,
        first_step_samples=samples / reference.ranks if may_stop else None,
        merged=max(1, int(ranks / matching.batches / reference.ranks)),
        in_turn=matching.batches > 1,
        option=None if own_batch == "always" else _option(candidate, reference, matching),
        own_batch=own_batch,
        batch_sizes=list(first.facts.batch_sizes),
        loaders=_loaders(traces, reference.ranks, matching),
        whole_batches=_whole_batches(traces) if first.facts.exported and matching.batches in (1, ranks) else [],
        exported=first.facts.exported,
        inputs=_inputs(traces) if is_joined and matching.batches == 1 and reference.ranks == 1 else [],
        drawing_ranks=_drawing_ranks(candidate),
        widen=_rows(first) if matching.widen else 0,
        tapes=_tapes(traces, in_turn=matching.batches > 1) if matching.deal == "replayed" else [],
        reshapes=matching.reshapes,
        plain_updates=first.facts.reduces_in_step,
        weights=weights,
        buffers=buffers,
        batchnorm_layers=list(first.facts.batchnorm_layers),
        batchnorm_sizes=list(first.facts.batchnorm_sizes),
    )


def _can_be_corrected(candidate: Training) -> bool:
    first = candidate.traces[0]
    return any(one.training and not one.whole_batches for one in first.passes) or bool(_drawing_ranks(candidate))


def _drawing_ranks(candidate: Training) -> list[int]:
    ranks = [trace.header.rank for trace in candidate.traces if trace.facts.draws]
    return ranks if len(ranks) == len(candidate.traces) else []


def _option(candidate: Training, reference: Setup, matching: Matching) -> tuple[str, int] | None:
    """The option to try for the batch size, and its value. Names only order them: the reference's batches decide."""
    traces = candidate.traces
    loader = next((one for one in traces[0].passes if one.training), None)
    if matching.deal != "joined" or (loader and is_sliced(loader, len(traces))):
        return None
    size = (loader and loader.batch_size) or _rows(traces[0])
    wanted = size * len(traces) / matching.batches / reference.ranks
    options = sorted(traces[0].facts.batch_options, key=lambda name: (not _BATCH_ARGUMENT.search(name), "val" in name))
    untried = options[matching.options_tried : _MOST_OPTIONS]
    return (untried[0], int(wanted)) if untried and wanted != size and wanted.denominator == 1 else None


def _rows(trace: RankTrace) -> int:
    return next((len(step.inputs[0]) for step in trace.steps if step.inputs), 0)


def _tapes(traces: list[RankTrace], *, in_turn: bool) -> list[tuple[int, int]]:
    """A replay takes another rank in each step. A script that accumulates more when it is alone takes them all."""
    steps = [step.step for step in traces[0].steps for _ in range(step.backwards)]
    ranks = range(len(traces))
    return [(rank, number) for number, step in enumerate(steps) for rank in (ranks if in_turn else [step % len(ranks)])]


def _whole_batches(traces: list[RankTrace]) -> list[WholeBatches]:
    found = []
    for one in (one for one in traces[0].passes if one.whole_batches):
        peers = [peer for trace in traces for peer in trace.passes if peer.whole_batches and peer.number == one.number]
        batches = min(peer.batches for peer in peers) if one.training and len(peers) == len(traces) else 0
        found.append(WholeBatches(one.number, batches, one.finished, one.first_step, batches_per_step(traces[0])))
    return found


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
            if one.loader != NO_LOADER and not one.whole_batches:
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
            described.append(_pass(one, peers, traces, ranks, matching))
        first = lead[0]
        loaders.append(
            CandidateLoader(key, first.site, first.dataset_size, first.shuffled, first.batch_size, described)
        )
    return loaders


def _pass(one: Pass, peers: dict[int, Pass], traces: list[RankTrace], ranks: int, matching: Matching) -> CandidatePass:
    batches, world = matching.batches, len(traces)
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
        first_step=one.first_step,
        batches_per_step=batches_per_step(traces[0]),
    )
