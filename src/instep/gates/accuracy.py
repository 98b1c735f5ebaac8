"""Is a result above its floor, and as good as the reference's and the baseline's?"""

import math
from collections.abc import Mapping
from statistics import fmean

import numpy as np
from scipy.special import stdtr

from instep.gates import curves
from instep.gates.limits import AccuracyLimit, Better
from instep.gates.scorecard import Scorecard
from instep.histories.names import better_way, contradiction
from instep.histories.tracks import Counterpart, Track, Tracks
from instep.records.numbers import percent, short, step_number
from instep.records.results import CheckResult

SIGNIFICANCE = 0.05
MIN_SEEDS = 3


def check_accuracy(
    limits: Mapping[str, AccuracyLimit], measured: Tracks, sides: Mapping[str, Counterpart]
) -> CheckResult:
    card = Scorecard("accuracy")
    for metric, limit in limits.items():
        if limit.min is not None or limit.max is not None:
            if (track := card.sound(metric, measured, "candidate")) is None:
                continue
            _check_bounds(card, metric, track, limit)
        for other in sides.values():
            if limit.relative and limit.against in (None, other.name):
                _check_against(card, metric, limit, other)
            elif metric in other.tracks and other.name == "reference":
                card.plot(metric, other.name, other.tracks[metric])
    return card.result()


def _check_bounds(card: Scorecard, metric: str, whole: Track, limit: AccuracyLimit) -> None:
    if (track := curves.cut(card, metric, whole, limit, "candidate")) is None:
        return
    steps, values = (track.steps, track.values) if limit.windowed else (track.steps[-1:], np.mean([track.finals], 1))
    seeds = f", the mean of {len(track.finals)} seeds" * (len(track.finals) > 1)
    for bound, sign, words, side in ((limit.min, -1, "at least", "below"), (limit.max, 1, "at most", "above")):
        if bound is None:
            continue
        worst = int(np.argmax(sign * values))
        value, step = float(values[worst]), steps[worst]
        row = metric, f"{short(value)} at {whole.axis} {step_number(step)}{seeds}", f"{words} {bound:g}"
        # Metrics are mostly float32, in which 0.9 is 0.89999998.
        if sign * (value - bound) <= 1e-7 * abs(bound):
            card.passed(*row)
        else:
            message = f"{metric} is {short(value)}{seeds}, which is {side} its limit of {bound:g}."
            about = {"metric": metric, "step": int(step), "axis": whole.axis, "observed": value, "limit": bound}
            card.failed(*row, "accuracy", message, **about)


def _check_against(card: Scorecard, metric: str, limit: AccuracyLimit, other: Counterpart) -> None:
    better = limit.better or better_way(metric)
    theirs = other.tracks.get(metric)
    doubt = contradiction(metric, theirs.values) if theirs is not None and not limit.better else ""
    if better is None or doubt:
        message = f"It is unclear which way {metric} is better{f': in the {other.name} {doubt}' if doubt else ''}."
        hint = "Add `better: higher` or `better: lower`."
        card.undecided(metric, "unclear direction", "", "unclear-direction", message, metric=metric, hint=hint)
    elif limit.windowed:
        if pairs := curves.pair(card, metric, other, limit, "candidate", exact=False):
            curves.within_margin(card, pairs, limit.margin or 0.0, better)
    elif tracks := curves.both_tracks(card, metric, other, "candidate"):
        _check_length(card, metric, *tracks, other.name)
        _check_finals(card, metric, *tracks, other.name, limit, better)


def _check_length(card: Scorecard, metric: str, ours: Track, theirs: Track, other: str) -> None:
    """A reference may stop early in another epoch. A run shorter than its baseline may have been cut off."""
    if other == "baseline" and ours.steps[-1] < theirs.steps[-1]:
        ends = step_number(ours.steps[-1]), step_number(theirs.steps[-1])
        message = f"The candidate's {metric} ends at {ours.axis} {ends[0]}, "
        message += f"and the baseline's at {theirs.axis} {ends[1]}."
        hint = "If the run is meant to be shorter, accept a new baseline."
        card.undecided(f"{metric}'s last {ours.axis}", *ends, "length", message, metric=metric, hint=hint)


def _check_finals(
    card: Scorecard, metric: str, ours: Track, theirs: Track, other: str, limit: AccuracyLimit, better: Better
) -> None:
    name, mean, their_mean = f"{metric} against the {other}", fmean(ours.finals), fmean(theirs.finals)
    observed = f"{_described(ours)} against {_described(theirs)}"
    allowed, limits = 0.0, []
    if limit.margin is not None:
        allowed, limits = limit.margin * abs(their_mean), [percent(limit.margin)]
    if limit.spread is not None:
        deviation = _deviation(theirs) if len(theirs.finals) >= MIN_SEEDS else 0.0
        if not deviation and limit.margin is None:
            _lacks_spread(card, name, observed, metric, other, len(theirs.finals))
            return
        allowed = max(allowed, limit.spread * deviation)
        limits.append(f"{limit.spread:g} standard deviations ({short(limit.spread * deviation)})")
    if len(ours.finals) > 1 and not _deviation(ours):
        card.details.append(f"Every seed gave the same {metric}. If the script sets its own seed, pass it {{seed}}.")
    worse = float(their_mean - mean if better == "higher" else mean - their_mean)
    fraction = float(curves.shortfall(np.array(mean), np.array(their_mean), better))
    row = name, f"{observed}: {curves.in_words(fraction)}", f"{' or '.join(limits)} worse"
    message = f"{metric} ends at {short(mean)}, {curves.in_words(fraction)} than the {other}'s {short(their_mean)}."
    about = {"metric": metric, "step": int(ours.steps[-1]), "axis": ours.axis}
    about |= {"observed": worse, "limit": float(allowed)}
    if worse <= allowed * (1 + curves.SLACK):
        card.passed(*row)
        curves.suggest_accepting(card, metric, other, fraction, limit.margin or 0.0)
    elif _could_be_chance(ours, theirs):
        hint = "The seeds differ so much among themselves that this could be chance. More seeds would settle it."
        card.undecided(*row, "noisy", message, hint=hint, **about)
    else:
        card.failed(*row, "accuracy", message, **about)


def _lacks_spread(card: Scorecard, name: str, observed: str, metric: str, other: str, seeds: int) -> None:
    if seeds < MIN_SEEDS:
        message = f"The {other} has {seeds} of the {MIN_SEEDS} seeds that a spread needs."
        hint = "Accept a run with more seeds, or give a margin."
    else:
        message = f"Every seed of the {other} gave the same {metric}, so it has no spread."
        hint = "If the script sets its own seed, pass it {seed} in its arguments. Or give a margin."
    card.undecided(name, observed, "no spread", "no-spread", message, metric=metric, hint=hint)


def _deviation(track: Track) -> float:
    return float(np.std(track.finals, ddof=1)) if len(set(track.finals)) > 1 else 0.0


def _described(track: Track) -> str:
    mean = short(float(np.mean(track.finals)))
    return f"{mean} (sd {_deviation(track):.2g}, {len(track.finals)} seeds)" if len(track.finals) > 1 else mean


def _could_be_chance(ours: Track, theirs: Track) -> bool:
    """Welch's one-sided test of the two means. Runs of one seed have no spread to hide in."""
    variances = [(_deviation(side) ** 2 / len(side.finals), len(side.finals) - 1) for side in (ours, theirs)]
    total = sum(variance for variance, _ in variances)
    if not total:
        return False
    freedom = total**2 / sum(variance**2 / count for variance, count in variances if count)
    distance = abs(np.mean(ours.finals) - np.mean(theirs.finals)) / math.sqrt(total)
    return bool(stdtr(freedom, -distance) > SIGNIFICANCE)
