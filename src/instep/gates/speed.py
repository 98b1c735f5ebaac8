"""Is the candidate as fast as its floors, its reference and its baseline allow, and as small?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from instep.gates.curves import LARGE_GAIN, suggest_accepting
from instep.gates.limits import SpeedLimits
from instep.gates.phases import Whereabouts, usual_phases, where_time_went
from instep.gates.ratios import Pair, ratios_of
from instep.gates.scorecard import Scorecard
from instep.gates.timing import MIN_TIMED_STEPS, Estimate, PhaseSeconds, Timing, plain_step_seconds
from instep.histories.frame import Floats
from instep.records.numbers import counted, percent
from instep.records.results import CheckResult

NOISY, BUSY = "noisy", "busy"
COMPARISONS = SLOWDOWN, EFFICIENCY, EXTRA_TIME = "slowdown", "scaling efficiency", "extra time per epoch"
MIN_INFERENCE_SECONDS = 0.2  # shorter evaluations time the clock, and are judged only where asked
ALWAYS_SLOW = 12  # this many repeats in a row beyond the limit, stalls included, are no accident


@dataclass(frozen=True, kw_only=True)
class Accepted:
    """A baseline's figures for this hardware, rank count and batch size, or why it has none."""

    throughput: float | None = None
    plain_throughput: float | None = None
    inference: float | None = None
    memory: float | None = None
    phases: PhaseSeconds = field(default_factory=dict)
    absent: str = ""
    notes: list[str] = field(default_factory=list)


@dataclass
class Timings:
    """A case's runs. Figures of the candidate's own come from those that it made alone, as users run it."""

    ours: list[Timing] = field(default_factory=list)
    theirs: list[Timing] = field(default_factory=list)  # each right before or after its counterpart
    in_shifts: list[Pair] = field(default_factory=list)
    crowdings: list[float] = field(default_factory=list)  # see `Allocation.crowding`

    @property
    def crowding(self) -> float:
        return float(np.median(self.crowdings or [1.0]))


@dataclass(frozen=True)
class _Figure:
    name: str
    show: Callable[[float], str]
    estimate: Estimate
    limit: float
    is_floor: bool = False
    less: float = 0.0  # users know it as the estimate minus this
    why: str = ""  # where the limit comes from
    # Each repeat's figure with its stalls left in. If that is beyond the limit every time, they may be the script's
    # own, at steps that differ from run to run.
    plain: Floats | None = None
    stalls_fail: bool = True
    crowding: float = 1.0  # by which other programs may have made it worse
    where: Whereabouts = field(default_factory=Whereabouts)


def check_speed(limits: SpeedLimits, timings: Timings, accepted: Accepted | None = None) -> CheckResult:
    card, ours = Scorecard("speed"), timings.ours
    theirs = timings.theirs if limits.needs_reference else []
    if (fewest := min(len(timing.seconds) for timing in (*ours, *theirs))) < MIN_TIMED_STEPS:
        message = f"Only {counted(fewest, 'step')} could be timed after the warm-up."
        hint = "Train for more steps, or lower warmup. A step is a call of an optimizer."
        card.undecided("timed steps", str(fewest), f"at least {MIN_TIMED_STEPS}", "too-short", message, hint=hint)
        return card.result()
    if theirs:
        _against_reference(card, limits, timings)
    if limits.min_throughput is not None and _counts_samples(card, ours):
        floor = _rate_figure("throughput", throughput(ours), limits.min_throughput, timings)
        _gate(card, replace(floor, plain=plain_throughputs(ours), where=where_time_went(ours, {})))
    if limits.min_inference_throughput is not None and (rate := _inference(card, ours)):
        _gate(card, _rate_figure("inference throughput", rate, limits.min_inference_throughput, timings))
    if limits.max_memory is not None:
        _gate_memory(card, "peak memory", ours, limits.max_memory)
    if accepted:
        _against_baseline(card, limits, timings, accepted)
    if not theirs or (timings.in_shifts and len(ours) > 1):
        card.details.append(f"Alone, a step takes {_duration(Estimate.of_steps(ours).value)}: {_method(ours)}.")
    if timings.crowding > 1:
        card.details.append(
            f"The machine was busy: other programs left the ranks {percent(1 / timings.crowding)} of it."
        )
    card.details.append("In brackets is what so many runs leave open.")
    return card.result()


def throughput(repeats: Sequence[Timing]) -> Estimate:
    """Steps stand in for samples that the probe couldn't count."""
    return (repeats[0].samples or 1.0) / Estimate.of_steps(repeats)


def plain_throughputs(repeats: Sequence[Timing]) -> Floats:
    """Each repeat's, with whatever disturbed it left in."""
    return (repeats[0].samples or 1.0) / plain_step_seconds(repeats)


def inference_throughput(repeats: Sequence[Timing]) -> Estimate | None:
    times = [1 / repeat.inference for repeat in repeats if repeat.inference]
    return 1 / Estimate.of_times(times) if len(times) == len(repeats) else None


def _against_reference(card: Scorecard, limits: SpeedLimits, timings: Timings) -> None:
    ratios = ratios_of(list(map(Pair, timings.ours, timings.theirs)), timings.in_shifts, timings.crowding)
    ours, theirs = zip(*ratios.pairs, strict=True)
    batches = theirs[0].samples / ours[0].samples if ours[0].samples and theirs[0].samples else 1.0
    share = theirs[0].ranks / ours[0].ranks
    ratio, plain = ratios.step * batches, None if ratios.plain is None else ratios.plain * batches
    expected = {phase: seconds * share / batches for phase, seconds in usual_phases(theirs).items()}
    where = where_time_went(ours, expected, "the reference" + " on as many samples as a rank" * (share != batches))
    if limits.max_slowdown is not None:
        slowdown = _Figure(SLOWDOWN, lambda times: percent(times - 1, "+"), ratio, 1 + limits.max_slowdown, less=1)
        _gate(card, replace(slowdown, plain=plain, where=where))
    if limits.min_efficiency is not None:
        efficiency = _Figure(EFFICIENCY, percent, share / ratio, limits.min_efficiency, is_floor=True, where=where)
        crowding = timings.crowding if share != 1 else 1.0  # more ranks feel it more
        _gate(card, replace(efficiency, plain=None if plain is None else share / plain, crowding=crowding))
    if (extra := limits.max_extra_seconds_per_epoch) is not None:
        usual = ratios.their_epoch
        pauses = [_duration(float(np.median([timing.pause for timing in side]))) for side in (ours, theirs)]
        lines = [*where.lines, f"A change of epoch takes {pauses[0]}, and in the reference {pauses[1]}."]
        epoch = _Figure(EXTRA_TIME, lambda time: f"{time - usual:+.3g} s", ratios.epoch * usual, usual + extra)
        _gate(card, replace(epoch, less=usual, where=where._replace(lines=lines)))
    step = ratios.their_step
    card.details.append(
        f"A step takes {_duration(step * ratios.step.value)} and in the reference {_duration(step)}: {_method(ours)} "
        f"of each side, {'taking turns' if timings.in_shifts else 'one after the other'}."
    )


def _against_baseline(card: Scorecard, limits: SpeedLimits, timings: Timings, accepted: Accepted) -> None:
    ours = timings.ours
    name = f"throughput, {counted(ours[0].ranks, 'rank')}, batch {ours[0].batch_size}"
    card.details += accepted.notes
    if accepted.absent or not accepted.throughput:
        card.undecided(name, _rate(throughput(ours).value), "no baseline", "no-baseline", accepted.absent)
        return
    plain = None
    if accepted.plain_throughput:  # each is held against its own kind
        plain = plain_throughputs(ours) * accepted.throughput / accepted.plain_throughput
    base = _rate_figure(name, throughput(ours), accepted.throughput, timings)
    where = where_time_went(ours, accepted.phases, "the baseline")
    _gate_with_margin(card, replace(base, plain=plain, where=where), limits.margin)
    asked = limits.inference_margin is not None
    if asked and not accepted.inference:
        _not_accepted(card, "inference throughput")
    elif accepted.inference and (asked or not 0 < ours[0].inference_seconds < MIN_INFERENCE_SECONDS):
        if rate := _inference(card, ours):
            margin = limits.margin if limits.inference_margin is None else limits.inference_margin
            _gate_with_margin(card, _rate_figure("inference throughput", rate, accepted.inference, timings), margin)
    elif accepted.inference:
        card.details.append("Evaluation is too brief to time well. Set inference_margin to judge it all the same.")
    if accepted.memory:
        margin = limits.margin if limits.memory_margin is None else limits.memory_margin
        _gate_memory(card, "peak memory against the baseline", ours, accepted.memory * (1 + margin))
    elif limits.memory_margin is not None:
        _not_accepted(card, "peak memory")


def _not_accepted(card: Scorecard, name: str) -> None:
    message, hint = f"The baseline lacks {name}.", "Accept a run that measured it."
    card.undecided(name, "not in the baseline", "", "no-baseline", message, metric=name, hint=hint)


def _rate_figure(name: str, rate: Estimate, floor: float, timings: Timings) -> _Figure:
    return _Figure(name, _rate, rate, floor, is_floor=True, crowding=timings.crowding)


def _gate_with_margin(card: Scorecard, figure: _Figure, margin: float) -> None:
    """Its limit is the baseline's rate."""
    base, rate = figure.limit, figure.estimate
    why = f" ({percent(margin)} below the baseline's {_rate(base)})"
    # The baseline ran on another day, so stalls may be those of a busier machine: they leave a doubt, and fail nothing.
    _gate(card, replace(figure, limit=base * (1 - margin), why=why, stalls_fail=False))
    if rate.interval[0] > base * (1 + max(margin, LARGE_GAIN)):
        suggest_accepting(card, figure.name, "baseline", 1 - rate.value / base, margin)


def _gate(card: Scorecard, figure: _Figure) -> None:
    """Judges a positive figure by its interval."""
    name, show, limit, plain = figure.name, figure.show, figure.limit, figure.plain
    way = -1 if figure.is_floor else 1
    value, (low, high) = figure.estimate.value, figure.estimate.interval
    best, worst = (high, low) if figure.is_floor else (low, high)
    fails = way * (best - limit) > 0
    stalls = plain is not None and bool((way * (plain - limit) > 0).all())
    if plain is not None and stalls and figure.stalls_fail and not fails and len(plain) >= ALWAYS_SLOW:
        value, low, high, fails = float(np.median(plain)), plain.min(), plain.max(), True
        card.details.append(f"The {name} includes stalls that came at other steps in each repeat, but in every one.")
    bound = f"{'at least' if figure.is_floor else 'at most'} {show(limit)}{figure.why}"
    row = name, f"{show(value)} ({show(low)} to {show(high)})", bound
    about: dict[str, Any] = {"metric": name, "observed": value - figure.less, "limit": limit - figure.less}
    within = way * (worst - limit) <= 0
    if fails and figure.is_floor and high * figure.crowding >= limit:
        message = f"The {name} is {show(value)}, but other programs kept the machine busy enough to explain that."
        card.undecided(*row, BUSY, message, hint="Run the case when the machine is idle.", **about)
    elif fails:
        message = "\n".join([f"The {name} is {row[1]}, and should be {bound}.", *figure.where.lines])
        card.failed(*row, "speed", message, ranks=list(figure.where.slow_ranks), **about)
    elif within and not stalls:
        card.passed(*row)
    else:
        problem = "is within its limit only without the stalls seen in" if within else "can't be told from its limit in"
        message = f"The {name} {problem} {counted(figure.estimate.repeats, 'repeat')}."
        hint = "Raise max_repeats and budget, use a quieter machine, or widen the limit. Short runs need more steps."
        card.undecided(*row, NOISY, message, hint=hint, **about)


def _gate_memory(card: Scorecard, name: str, ours: Sequence[Timing], limit: float) -> None:
    if not (peaks := [timing.memory for timing in ours if timing.memory]):
        card.undecided(name, "not measured", _size(limit), "missing-metric", "No rank recorded its peak memory.")
        return
    peak = float(np.median(peaks))
    row = name, _size(peak), f"at most {_size(limit)}"
    if peak <= limit:
        card.passed(*row)
    else:
        message = f"The peak memory is {_size(peak)}, and should be at most {_size(limit)}."
        card.failed(*row, "memory", message, metric="peak memory", observed=peak, limit=float(limit))


def _inference(card: Scorecard, ours: Sequence[Timing]) -> Estimate | None:
    if (rate := inference_throughput(ours)) is None:
        message = "The script ran no evaluation that instep could time."
        card.undecided("inference throughput", "not measured", "", "missing-metric", message)
    return rate


def _counts_samples(card: Scorecard, ours: Sequence[Timing]) -> bool:
    if not ours[0].samples:
        message = "The probe could not count this script's samples, so it has no throughput."
        card.undecided("throughput", "not measured", "", "missing-metric", message)
    return bool(ours[0].samples)


def _method(repeats: Sequence[Timing]) -> str:
    steps = counted(len(repeats[0].seconds), "step")
    return f"{steps} timed after {repeats[0].warmup} of warm-up, in {counted(len(repeats), 'run')}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:,.2f} s"


def _rate(samples_per_second: float) -> str:
    return f"{samples_per_second:,.0f}/s" if samples_per_second >= 100 else f"{samples_per_second:.3g}/s"


def _size(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"
