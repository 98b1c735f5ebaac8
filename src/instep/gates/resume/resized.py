"""Whether a training that is restarted on another rank count has the state that the unbroken one had there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from instep.gates.resume.comparing import Run, fault_of, from_turn, note_of
from instep.gates.resume.judge import Restart, with_hints
from instep.gates.wholes import Wholes, assembled, unplaced
from instep.probe.checkpoints import DETAILED_TURNS, Places, Sketches, gap
from instep.records.results import Finding


@dataclass
class _State:
    """Of all ranks, from one turn on."""

    step: int
    weights: Wholes
    optimizer: Wholes
    by_rank: list[tuple[Sketches, Sketches]]
    counts: list[int]  # the furthest scheduler's, by step
    rates: list[list[float]]  # the distinct ones, by step


def judge_resized(
    unbroken: Run, restarted: Run, killed_at: int, *, ratios: Sequence[float], adaptive: bool = False
) -> Restart:
    """`ratios`: of the new count of ranks, and of replicas, to the old. A rate may be scaled by them."""
    saved = [place for place, turn in enumerate(unbroken[0][: killed_at + 1]) if turn.saved]
    if not all(restarted):  # its epochs have another length, so it may rightly be done
        step = unbroken[0][killed_at].step
        return with_hints(Restart(step, 0, [note_of("no-step", step, "The restarted training makes no step.")]))
    start, theirs = _state(unbroken), _state(restarted)
    states = [_state(from_turn(unbroken, place)) for place in saved]
    ours = max(reversed(states), key=lambda state: len(_kept(state.weights, theirs.weights)))
    if _began_anew(start, ours, theirs):
        return Restart(None)
    findings = list(_lost_tensors(ours, theirs))
    findings += _other_rate(start, ours, theirs, ratios, adaptive, {finding.cause for finding in findings})
    faults = [finding for finding in findings if finding.severity == "fault"]
    return with_hints(Restart(ours.step, 0, faults or findings))


def _state(run: Run) -> _State:
    by_rank: list[tuple[Sketches, Sketches]] = []
    places: list[Places] = []
    for turns in run:
        weights: Sketches = {}
        optimizer: Sketches = {}
        first = [turn for place, turn in enumerate(turns) if place < DETAILED_TURNS or turn.step == turns[0].step]
        for turn in first:
            if turn.weights.keys() - weights.keys():  # an optimizer's first turn finds what the checkpoint gave it
                weights, optimizer = turn.weights | weights, turn.optimizer | optimizer
        by_rank.append((weights, optimizer))
        places.append({name: place for turn in first for name, place in turn.places.items()})
    ordered = sorted((turn for turns in run for turn in turns), key=lambda turn: turn.step)
    steps = [list(turns) for _, turns in groupby(ordered, lambda turn: turn.step)]
    return _State(
        step=run[0][0].step,
        weights=assembled(zip((weights for weights, _ in by_rank), places, strict=True)),
        optimizer=assembled(zip((optimizer for _, optimizer in by_rank), places, strict=True)),
        by_rank=by_rank,
        counts=[max((count for turn in turns for count in turn.schedulers), default=0) for turns in steps],
        rates=[sorted({rate for turn in turns for rate in turn.lr}) for turns in steps],
    )


def _kept(ours: Wholes, theirs: Wholes) -> list[str]:
    return [name for name, whole in ours.items() if whole.matches(theirs.get(name))]


def _began_anew(start: _State, ours: _State, theirs: _State) -> bool:
    """Another rank count may draw other initial weights, so all that can be asked is that nothing came back."""
    trained = set(_kept(ours.weights, theirs.weights)) - set(_kept(start.weights, theirs.weights))
    moments = (copy for name, whole in theirs.optimizer.items() if whole.shape for copy in whole.copies)
    is_empty = not any(map(any, moments)) or len(_kept(theirs.optimizer, start.optimizer)) == len(theirs.optimizer)
    is_comparable = not unplaced(ours.weights, theirs.weights) or bool(ours.optimizer) or ours.counts[0] > 0
    return is_comparable and not trained and is_empty and theirs.counts[0] == start.counts[0]


def _lost_tensors(ours: _State, theirs: _State) -> Iterator[Finding]:
    if odd := unplaced(ours.weights, theirs.weights):
        message = f"The parts of {odd[0]} have no known place in a whole, so the weights can't be compared."
        yield note_of("parts-unplaced", ours.step, message)
        return
    kept = set(_kept(ours.weights, theirs.weights))
    if lost := [name for name in ours.weights if name not in kept]:
        count = f"{len(lost)} of {len(ours.weights)} tensors differ"
        message = f"The weights are not restored: {count} from the unbroken run's, such as {lost[0]}."
        yield fault_of("weights-not-restored", ours.step, message, tensor=lost[0])
    placed = {name: whole for name, whole in ours.optimizer.items() if whole.is_one_tensor}
    # One replica may lack what another has.
    lacking = {
        rank: [name for name in placed if name.rpartition(":")[0] in weights and name not in optimizer]
        for rank, (weights, optimizer) in enumerate(theirs.by_rank)
    }
    kept = set(_kept(placed, theirs.optimizer)).difference(*lacking.values())
    if lost := [name for name in placed if name not in kept]:
        tensor, _, entry = lost[0].rpartition(":")
        count = f"{len(lost)} of {len(placed)} tensors differ"
        message = f"The optimizer's state is not restored: {count}, such as {entry} of {tensor}."
        yield fault_of("optimizer-state", ours.step, message, [rank for rank in lacking if lacking[rank]], tensor)
    elif odd := [name for name in ours.optimizer if name not in placed]:
        tensor, _, entry = odd[0].rpartition(":")
        message = f"The optimizer's {entry} of {tensor} has no known place in a whole, so it can't be compared."
        yield note_of("parts-unplaced", ours.step, message)


def _other_rate(
    start: _State, ours: _State, theirs: _State, ratios: Sequence[float], adaptive: bool, known: set[str]
) -> Iterator[Finding]:
    factors = [1.0, *(ratio**power for ratio in ratios for power in (1, 0.5, -1, -0.5))]

    def alike(one: list[float], other: list[float]) -> bool:
        return any(gap([factor * rate for rate in one], other) < 1e-6 for factor in factors)

    def rates(one: list[float], other: list[float]) -> str:
        return f"the rate is {max(other, default=0):.6g}, where the unbroken run has {max(one, default=0):.6g}"

    count, now = ours.counts[0], theirs.counts[0]
    is_reset = now == start.counts[0] != count
    pairs = [(ours.rates[0], theirs.rates[0])]
    if is_reset and not adaptive:  # epochs have another length now, so go by how far the scheduler has moved
        later = {each - count: rate for each, rate in zip(ours.counts, ours.rates, strict=True)}
        moved = zip(theirs.counts, theirs.rates, strict=True)
        pairs += [(later[each - now], rate) for each, rate in moved if each - now in later]
    # A halving of the rate must not pass for a scaling rule, so the first step's factor holds for all.
    factors = [each for each in factors if gap([each * rate for rate in pairs[0][0]], pairs[0][1]) < 1e-6] or factors
    if not (wrong := next((pair for pair in pairs if not alike(*pair)), None)):
        return
    if is_reset:
        message = f"The scheduler's state is not restored: it counts from {now}, not {count}, and {rates(*wrong)}."
        yield fault_of("scheduler-state", ours.step, message)
    elif "optimizer-state" in known:  # the rate lives there
        return
    elif alike(start.rates[0], theirs.rates[0]):
        message = f"The scheduler's state is not restored: {rates(*wrong)}, as if it had just begun."
        yield fault_of("scheduler-state", ours.step, message)
    else:
        message = f"No linear or square-root scaling explains that {rates(*wrong)}."
        yield note_of("rate-unexplained", ours.step, message)
