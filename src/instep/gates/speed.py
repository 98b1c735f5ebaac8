"""Is the candidate as fast as its floors, its reference and its baseline allow, and as small?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from instep.gates.curves import LARGE_GAIN, suggest_accepting
from instep.gates.limits import SpeedLimits
from instep.gates.scorecard import Scorecard
from instep.gates.timing import MIN_TIMED_STEPS, Estimate, Timing, plain_step_seconds
from instep.histories.frame import Floats
from instep.records.numbers import counted, percent
from instep.records.results import CheckResult

NOISY = "noisy"
MIN_INFERENCE_SECONDS = 0.2  # shorter evaluations time the clock, and are judged only where asked
ALWAYS_SLOW = 12  # this many repeats in a row beyond the limit, stalls included, are no accident


@dataclass(frozen=True, kw_only=True)
class Accepted:
    """A baseline's figures for this hardware, rank count and batch size, or why it has none."""

    throughput: float | None = None
    plain_throughput: float | None = None
    inference: float | None = None
    memory: float | None = None
    absent: str = ""
    notes: list[str] = field(default_factory=list)


def check_speed(
    limits: SpeedLimits, ours: Sequence[Timing], theirs: Sequence[Timing] = (), accepted: Accepted | None = None
) -> CheckResult:
    """`ours[i]` and `theirs[i]` ran one right after the other."""
    card = Scorecard("speed")
    theirs = theirs if limits.needs_reference else ()
    if (fewest := min(len(timing.seconds) for timing in (*ours, *theirs))) < MIN_TIMED_STEPS:
        message = f"Only {counted(fewest, 'step')} could be timed after the warm-up."
        hint = "Train for more steps, or lower warmup. A step is a call of an optimizer."
        card.undecided("timed steps", str(fewest), f"at least {MIN_TIMED_STEPS}", "too-short", message, hint=hint)
        return card.result()
    if theirs:
        _against_reference(card, limits, ours, theirs)
    if limits.min_throughput is not None and _counts_samples(card, ours):
        _gate(card, "throughput", _rate, limits.min_throughput, throughput(ours), plain_throughputs(ours), floor=True)
    if limits.min_inference_throughput is not None and (rate := _inference(card, ours)):
        _gate(card, "inference throughput", _rate, limits.min_inference_throughput, rate, floor=True)
    if limits.max_memory is not None:
        _gate_memory(card, "peak memory", ours, limits.max_memory)
    if accepted:
        _against_baseline(card, limits, ours, accepted)
    card.details.append(_method(ours, theirs))
    return card.result()


def is_unclear(result: CheckResult) -> bool:
    """Whether more repeats could change the verdict."""
    causes = {finding.cause for finding in result.findings}
    return NOISY in causes and all(finding.severity != "fault" for finding in result.findings)


def throughput(repeats: Sequence[Timing]) -> Estimate:
    """Steps stand in for samples that the probe couldn't count."""
    return (repeats[0].samples or 1.0) / Estimate.of_steps(repeats)


def plain_throughputs(repeats: Sequence[Timing]) -> Floats:
    """Each repeat's, with whatever disturbed it left in."""
    return (repeats[0].samples or 1.0) / plain_step_seconds(repeats)


def inference_throughput(repeats: Sequence[Timing]) -> Estimate | None:
    times = [1 / repeat.inference for repeat in repeats if repeat.inference]
    return 1 / Estimate.of_times(times) if len(times) == len(repeats) else None


def _against_reference(card: Scorecard, limits: SpeedLimits, ours: Sequence[Timing], theirs: Sequence[Timing]) -> None:
    batches = theirs[0].samples / ours[0].samples if ours[0].samples and theirs[0].samples else 1.0
    ratio = Estimate.of_steps(ours) / Estimate.of_steps(theirs) * batches
    plain = plain_step_seconds(ours) / plain_step_seconds(theirs) * batches
    if limits.max_slowdown is not None:
        _gate(card, "slowdown", lambda times: percent(times - 1, "+"), 1 + limits.max_slowdown, ratio, plain, less=1)
    if limits.min_efficiency is not None:
        share = theirs[0].ranks / ours[0].ranks
        _gate(card, "scaling efficiency", percent, limits.min_efficiency, share / ratio, share / plain, floor=True)
    if (extra := limits.max_extra_seconds_per_epoch) is not None:
        our_epoch, their_epoch = (Estimate.of_steps(side, per_epoch=True) for side in (ours, theirs))
        usual = their_epoch.value
        epoch = our_epoch / their_epoch * usual
        _gate(card, "extra time per epoch", lambda time: f"{time - usual:+.3g} s", usual + extra, epoch, less=usual)


def _against_baseline(card: Scorecard, limits: SpeedLimits, ours: Sequence[Timing], accepted: Accepted) -> None:
    cell = f"{counted(ours[0].ranks, 'rank')}, batch {ours[0].batch_size}"
    card.details += accepted.notes
    if accepted.absent or not accepted.throughput:
        card.undecided(
            f"throughput, {cell}", _rate(throughput(ours).value), "no baseline", "no-baseline", accepted.absent
        )
        return
    plain = None
    if accepted.plain_throughput:  # each is held against its own kind
        plain = plain_throughputs(ours) * accepted.throughput / accepted.plain_throughput
    _gate_rate(card, f"throughput, {cell}", accepted.throughput, limits.margin, throughput(ours), plain)
    asked = limits.inference_margin is not None
    if asked and not accepted.inference:
        _not_accepted(card, "inference throughput")
    elif accepted.inference and (asked or not 0 < ours[0].inference_seconds < MIN_INFERENCE_SECONDS):
        if rate := _inference(card, ours):
            margin = limits.margin if limits.inference_margin is None else limits.inference_margin
            _gate_rate(card, "inference throughput", accepted.inference, margin, rate)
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


def _gate_rate(
    card: Scorecard, name: str, base: float, margin: float, rate: Estimate, plain: Floats | None = None
) -> None:
    why = f" ({percent(margin)} below the baseline's {_rate(base)})"
    # The baseline ran on another day, so stalls may be those of a busier machine: they leave a doubt, and fail nothing.
    _gate(card, name, _rate, base * (1 - margin), rate, plain, floor=True, why=why, stalls_fail=False)
    if rate.interval[0] > base * (1 + max(margin, LARGE_GAIN)):
        suggest_accepting(card, name, "baseline", 1 - rate.value / base, margin)


def _gate(
    card: Scorecard,
    name: str,
    show: Callable[[float], str],
    limit: float,
    figure: Estimate,
    plain: Floats | None = None,
    *,
    floor: bool = False,
    less: float = 0.0,
    why: str = "",
    stalls_fail: bool = True,
) -> None:
    """Judges a positive figure by its interval. Users know it as that figure minus `less`.

    `plain` is each repeat's figure with its stalls left in. If that is beyond the limit every time, they may be the
    script's own, at steps that differ from run to run.
    """
    way = -1 if floor else 1
    value, (low, high) = figure.value, figure.interval
    best, worst = (high, low) if floor else (low, high)
    fails = way * (best - limit) > 0
    stalls = plain is not None and bool((way * (plain - limit) > 0).all())
    if plain is not None and stalls and stalls_fail and not fails and len(plain) >= ALWAYS_SLOW:
        value, low, high, fails = float(np.median(plain)), plain.min(), plain.max(), True
        card.details.append(f"The {name} includes stalls that came at other steps in each repeat, but in every one.")
    bound = f"{'at least' if floor else 'at most'} {show(limit)}{why}"
    row = name, f"{show(value)} ({show(low)} to {show(high)})", bound
    about: dict[str, Any] = {"metric": name, "observed": value - less, "limit": limit - less}
    within = way * (worst - limit) <= 0
    if fails:
        card.failed(*row, "speed", f"The {name} is {show(value)}, and should be {bound}.", **about)
    elif within and not stalls:
        card.passed(*row)
    else:
        problem = "is within its limit only without the stalls seen in" if within else "can't be told from its limit in"
        hint = "Raise max_repeats and budget, time more steps, use a quieter machine, or widen the limit."
        card.undecided(*row, NOISY, f"The {name} {problem} {counted(figure.repeats, 'repeat')}.", hint=hint, **about)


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


def _method(ours: Sequence[Timing], theirs: Sequence[Timing]) -> str:
    times = [f"{Estimate.of_steps(side).value * 1000:.3g} ms" for side in (ours, theirs) if side]
    runs = f"{counted(len(ours), 'run')}{' of each side, interleaved' if theirs else ''}"
    return (
        f"A step takes {' and in the reference '.join(times)}: {counted(len(ours[0].seconds), 'step')} timed after "
        f"{ours[0].warmup} of warm-up, in {runs}. In brackets is what so many runs leave open."
    )


def _rate(samples_per_second: float) -> str:
    return f"{samples_per_second:,.0f}/s" if samples_per_second >= 100 else f"{samples_per_second:.3g}/s"


def _size(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"
