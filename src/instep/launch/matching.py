"""Plans a reference from the candidate's traces, so that it trains on the same samples in each step."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal

from instep.launch import teams
from instep.launch.counting import Way, ways_to_count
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
    own_batch: bool = False  # Keras: the reference broke on a larger batch than its script asks for
    widen: bool = False  # answer a random draw with all ranks' draws, though it asks for one rank's
    reshapes: bool = False  # see `ReferencePlan`. The script may not bear that
    is_final: bool = False  # nothing is left to correct, so the reference trains on whatever it reads
    merge_evaluation: bool = False  # evaluate in global batches, not in batches of a rank's size
    spare_devices: int = 0  # for a script that demands several, however many ranks it has
    counted_by: Way | None = None  # for a script that starts its own ranks, and needs to be told their number
    evaluate_rank: int | None = None  # evaluate this rank's shard alone
    seats: tuple[int, ...] = ()  # for a reference whose own ranks share a model: each one's team


def corrected(matching: Matching, candidate: Training, reference: Training) -> Matching | None:
    """The matching to try next, or None if this one worked or no other would."""
    if reference.files.messages("count") or (
        matching.counted_by and reference.status == "crashed" and not reference.traces
    ):
        ways = ways_to_count(candidate)
        untried = ways[ways.index(matching.counted_by) + 1 :] if matching.counted_by in ways else ways
        return replace(matching, counted_by=untried[0]) if untried else None
    spare = len(candidate.traces) - reference.setup.ranks
    if not reference.traces and reference.status in ("finished", "crashed") and matching.spare_devices < spare:
        return replace(matching, spare_devices=spare)
    facts = Facts.of_any(trace.facts for trace in reference.traces)
    next_option = replace(matching, options_tried=matching.options_tried + 1)
    if candidate.is_keras and (matching.deal != "joined" or matching.own_batch):
        return None
    if candidate.is_keras and reference.status == "crashed" and facts.enlarged:
        has_options = any(_options(candidate, reference.setup, matching))
        return next_option if has_options else replace(matching, own_batch=True, is_final=True)
    if reference.status == "crashed" and matching.widen:
        return replace(matching, widen=False, is_final=True)
    if reference.status == "crashed" and _option(candidate, reference.setup, matching):
        return next_option
    if not (reference.ok and reference.traces and all(t.steps for t in [*candidate.traces, *reference.traces])):
        return None
    if not matching.seats and (seats := _seats(candidate, reference)):
        return replace(matching, seats=seats)
    theirs, ours = ([trace.steps[0] for trace in teams.readers(side.traces)] for side in (candidate, reference))
    fits = same_data(theirs, ours)
    backwards = theirs[0].backwards and Fraction(ours[0].backwards, theirs[0].backwards)
    if not fits and matching.batches == 1 and not matching.widen and backwards not in (0, 1):
        return replace(matching, batches=Fraction(backwards))
    samples, wanted = (sum(step.samples for step in steps) for steps in (ours, theirs))
    may_go_on = facts.given_option or len(_options(candidate, reference.setup, matching)) > 1
    if may_go_on and (facts.enlarged or samples != wanted):
        return next_option
    may_widen = matching.deal == "joined" and matching.batches == 1 and not (matching.widen or matching.is_final)
    if not fits and may_widen and samples < wanted and _drawing_ranks(candidate):
        return replace(matching, widen=True)
    return None


def _seats(candidate: Training, reference: Training) -> tuple[int, ...]:
    """Its ranks were given different samples, so only the way in which they work together tells its teams."""
    ours, theirs = candidate.traces, reference.traces
    in_teams = [{*team} for team in teams.teams(ours)]
    kinds = [
        kind
        for kind in (*teams.PIPES, *teams.WITHIN_A_STAGE)
        if any({*group} <= team for group in teams.groups(ours, kind) for team in in_teams)
    ]
    found = teams.connected(theirs, teams.groups(theirs, *kinds, *teams.PIPES))
    return teams.seats(theirs, found) if len(found) < len(theirs) else ()


def reference_plan(
    candidate: Training, reference: Setup, matching: Matching, *, same_batch: bool, last_try: bool
) -> ReferencePlan:
    """`same_batch`: the reference gets the candidate's global batch even if its own arguments name another."""
    traces = teams.readers(candidate.traces)
    ranks, first, shares = len(traces), traces[0], _shares(reference, matching)
    own_batch: Literal["never", "if-changed", "always"] = "never"
    if matching.own_batch:
        own_batch = "always"
    elif not same_batch and not reference.match_batch:
        own_batch = "always" if any(map(_BATCH_ARGUMENT.search, reference.args)) else "if-changed"
    samples = sum(trace.steps[0].samples for trace in traces if trace.steps)
    weights: dict[str, list[int]] = {}
    buffers: dict[str, list[int]] = {}
    # A stage's own names may be any of the reference's.
    named = (
        [] if first.facts.pipelined and not first.facts.placed else candidate.traces if first.facts.links else [first]
    )
    for step in (step for trace in named for step in trace.steps):
        for name, shape in step.shapes.items():
            (buffers if name in step.buffer else weights)[name] = shape
    is_joined = matching.deal == "joined"
    may_stop = is_joined and not last_try and own_batch == "never" and _can_be_corrected(candidate)
    return ReferencePlan(
        source=str(candidate.files.root),
        readers=[trace.header.rank for trace in traces],
        seats=list(matching.seats),
        other_script=(reference.script, reference.module) != (candidate.setup.script, candidate.setup.module),
        deal=matching.deal,
        first_step_samples=samples / shares if may_stop else None,
        merged=max(1, int(ranks / matching.batches / shares)),
        in_turn=matching.batches > 1,
        option=None if own_batch == "always" else _option(candidate, reference, matching),
        has_other_options=len(_options(candidate, reference, matching)) > 1,
        own_batch=own_batch,
        batch_sizes=list(first.facts.batch_sizes),
        lengths=list(first.facts.lengths),
        evaluated_rank=matching.evaluate_rank,
        loaders=_loaders(traces, shares, matching),
        whole_batches=_whole_batches(traces) if first.facts.exported and matching.batches in (1, ranks) else [],
        cuts_samples=bool(teams.cutting_samples(candidate.traces)),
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


def _shares(reference: Setup, matching: Matching) -> int:
    """Among how many the reference's samples are dealt."""
    return max(matching.seats) + 1 if matching.seats else reference.ranks


def _can_be_corrected(candidate: Training) -> bool:
    first = candidate.traces[0]
    return any(one.training and not one.whole_batches for one in first.passes) or bool(_drawing_ranks(candidate))


def _drawing_ranks(candidate: Training) -> list[int]:
    traces = teams.readers(candidate.traces)
    return [trace.header.rank for trace in traces] if all(trace.facts.draws for trace in traces) else []


def _option(candidate: Training, reference: Setup, matching: Matching) -> tuple[str, int] | None:
    """The option to try for the batch size, and its value."""
    return next(iter(_options(candidate, reference, matching)), None)


def _options(candidate: Training, reference: Setup, matching: Matching) -> list[tuple[str, int] | None]:
    """The attempts that are left. The reference's batches decide, but it may take the global batch whatever it is
    told. So an option that isn't named for the batch is tried only after an attempt without any has fallen short.
    """
    traces = teams.readers(candidate.traces)
    loader = next((one for one in traces[0].passes if one.training), None)
    # A Keras replay may repeat its batch to fill the global one.
    if not (matching.deal == "joined" or candidate.is_keras) or (loader and is_sliced(loader, len(traces))):
        return []
    size = (loader and loader.batch_size) or _rows(traces[0])
    wanted = size * len(traces) / matching.batches / _shares(reference, matching)
    if wanted == size or wanted.denominator != 1:
        return []
    names = sorted(traces[0].facts.batch_options, key=lambda name: not _is_named_for_the_batch(name))[:_MOST_OPTIONS]
    attempts: list[tuple[str, int] | None] = [(name, int(wanted)) for name in names]
    attempts.insert(sum(map(_is_named_for_the_batch, names)), None)
    return attempts[matching.options_tried :]


def _is_named_for_the_batch(option: str) -> bool:
    return bool(_BATCH_ARGUMENT.search(option)) and not re.search("val|test|batches", option)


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
