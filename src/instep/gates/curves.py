"""Two curves, step by step: which steps they share, and where they first lie too far apart."""

from dataclasses import dataclass

import numpy as np

from instep.gates.limits import Better, Window
from instep.gates.scorecard import ACCEPT, Scorecard
from instep.histories.frame import UNNAMED, Floats, listed, suggest
from instep.histories.tracks import Counterpart, Track
from instep.histories.training import FILE
from instep.records.numbers import counted, percent, short, step_number

SLACK = 1e-12  # so that a value exactly on its limit isn't failed by the limit's own rounding
LARGE_GAIN = 0.1


@dataclass(frozen=True)
class Pairs:
    metric: str
    other: str  # "reference" or "baseline"
    steps: Floats
    ours: Floats
    theirs: Floats
    axis: str = "step"

    def place(self, number: int) -> str:
        return f"{self.axis} {step_number(self.steps[number])}"

    @property
    def name(self) -> str:
        return f"{self.metric} against the {self.other}"


def both_tracks(card: Scorecard, metric: str, other: Counterpart, side: str) -> tuple[Track, Track] | None:
    """The measured track and the other side's, or None once the card says why they can't be compared."""
    if (ours := card.sound(metric, other.measured, side)) is None:
        return None
    tracks = {metric: other.tracks[UNNAMED]} if list(other.tracks) == [UNNAMED] else other.tracks
    if other.absent:
        card.undecided(f"{metric} against the {other.name}", "no baseline", "", "no-baseline", other.absent)
    elif metric not in tracks and other.name == "baseline":
        message, hint = f"The baseline lacks {metric}.", suggest(metric, list(tracks))
        name = f"{metric} against the baseline"
        card.undecided(name, "not in the baseline", "", "no-baseline", message, metric=metric, hint=hint)
    elif (theirs := card.sound(metric, tracks, other.name)) is not None:
        card.details += other.notes
        return ours, theirs
    return None


def cut(card: Scorecard, metric: str, track: Track, window: Window, side: str) -> Track | None:
    """The track within the window, or None once the card says that nothing is."""
    inside = np.ones(len(track), bool)
    for unit, first, places in (("step", window.from_step, track.steps), ("epoch", window.from_epoch, track.epochs)):
        if first is None:
            continue
        inside &= places >= first
        if np.isnan(places).all():
            message, hint = f"The {side}'s {metric} has no epochs.", "Give from_step in place of from_epoch."
            card.undecided(metric, "no epochs", f"from epoch {first}", "empty-window", message, hint=hint)
            return None
        if not inside.any():
            end = f"{unit} {step_number(np.nanmax(places))}"
            message = f"The {side}'s {metric} ends at {end}, before the window begins at {unit} {first}."
            hint = "Nothing was compared. Train for longer, or begin the window earlier."
            card.undecided(metric, f"ends at {end}", f"from {unit} {first}", "empty-window", message, hint=hint)
            return None
    return track.at(np.flatnonzero(inside))


def pair(card: Scorecard, metric: str, other: Counterpart, window: Window, side: str, *, exact: bool) -> Pairs | None:
    """The values at shared steps. What one side has beyond them goes on the card; if `exact`, all of it fails."""
    if (tracks := both_tracks(card, metric, other, side)) is None:
        return None
    ours, theirs = tracks
    name, ends = f"{metric}'s last {ours.axis}", (step_number(ours.steps[-1]), step_number(theirs.steps[-1]))
    if ours.steps[-1] != theirs.steps[-1]:
        shorter = ours.steps[-1] < theirs.steps[-1]
        message = f"The {side}'s {metric} ends at {ours.axis} {ends[0]}, "
        message += f"and the {other.name}'s at {theirs.axis} {ends[1]}."
        hint = "One run was cut short, stopped early in another epoch, or counts its steps otherwise."
        about = {"metric": metric, "hint": hint, "observed": ours.steps[-1], "limit": theirs.steps[-1]}
        (card.failed if shorter or exact else card.undecided)(name, *ends, "length", message, **about)
    if (ours_cut := cut(card, metric, ours, window, side)) is None:
        return None
    if window.from_epoch is not None and np.isnan(theirs.epochs).all():
        window = Window(from_step=int(ours_cut.steps[0]))
    if (theirs_cut := cut(card, metric, theirs, window, other.name)) is None:
        return None
    ours, theirs = ours_cut, theirs_cut
    if not np.array_equal(ours.steps, theirs.steps):
        if not (_told_apart(card, metric, ours, side) and _told_apart(card, metric, theirs, other.name)):
            return None
        ours, theirs = _last_per_step(card, metric, ours, side), _last_per_step(card, metric, theirs, other.name)
        _account_for_holes(card, metric, (side, ours), (other.name, theirs), fails=True)
        _account_for_holes(card, metric, (other.name, theirs), (side, ours), fails=exact)
        _, here, there = np.intersect1d(ours.steps, theirs.steps, return_indices=True)
        ours, theirs = ours.at(here), theirs.at(there)
    if not len(ours):
        message = f"The {side} and the {other.name} logged {metric} at no common step."
        card.undecided(metric, "no common step", "", "empty-window", message, metric=metric)
        return None
    return Pairs(metric, other.name, ours.steps, ours.values, theirs.values, tracks[0].axis)


def _told_apart(card: Scorecard, metric: str, track: Track, side: str) -> bool:
    """A resumed run repeats some later steps. Where a file repeats its first, no value can stand for the others."""
    if track.source != FILE or not np.ptp(track.values[track.steps == track.steps[0]]):
        return True
    message = f"The {side} has several values of {metric} at a step, and the other side's rows don't pair with them."
    hint = "Give each row a step of its own, or name the rows' phases in a column `phase`."
    card.undecided(metric, "several values a step", "", "length", message, metric=metric, hint=hint)
    return False


def _last_per_step(card: Scorecard, metric: str, track: Track, side: str) -> Track:
    last = np.flatnonzero(np.diff(track.steps, append=np.inf) > 0)
    if len(last) < len(track):
        card.details.append(f"The {side} logged {metric} more than once at some steps; the last value counts.")
    return track.at(last)


def _account_for_holes(
    card: Scorecard, metric: str, lacking: tuple[str, Track], having: tuple[str, Track], *, fails: bool
) -> None:
    """Logging less often is harmless. A late start or a hole may hide anything, a NaN saved as a blank above all."""
    (side, track), (other, fuller) = lacking, having
    missing = np.setdiff1d(fuller.steps[fuller.steps < track.steps[-1]], track.steps)
    if not len(missing):
        return
    gaps, their_gaps = np.diff(track.steps), np.diff(fuller.steps)
    usual, their_usual = (float(np.median(each)) if len(each) else 0.0 for each in (gaps, their_gaps))
    late = track.steps[0] - missing[0] > (usual if usual > their_usual else 0)
    if not late and len(gaps) > 1 and gaps.max() < 2 * usual and usual != their_usual:
        card.details.append(f"The two sides have {metric} at other intervals; their common steps are compared.")
        return
    steps = listed(map(step_number, missing[:100]), 3).partition(" and ")[0] + ", ..." * (len(missing) > 3)
    message = f"The {side} lacks {metric} at {counted(len(missing), fuller.axis)} that the {other} has: {steps}."
    hint = f"If one run was resumed, compare from {track.axis} {step_number(track.steps[0])} on." if late else ""
    enter = card.failed if fails else card.undecided
    enter(f"{metric}'s {track.axis}s", f"{len(missing)} missing", "none", "length", message, metric=metric, hint=hint)


def within_tolerance(card: Scorecard, pairs: Pairs, atol: float, rtol: float, hint: str = "") -> None:
    gaps, allowed = np.abs(pairs.ours - pairs.theirs), atol + rtol * np.abs(pairs.theirs)
    outside = np.flatnonzero(gaps > allowed * (1 + SLACK))
    with np.errstate(all="ignore"):
        nearest = int(np.argmax(np.where(gaps > 0, gaps / np.maximum(allowed, 1e-300), 0)))
    relative = not atol and pairs.theirs[nearest] != 0
    largest = f"{gaps[nearest] / abs(pairs.theirs[nearest]):.2g} relative" if relative else f"{gaps[nearest]:.2g}"
    observed = f"gap {largest} at {pairs.place(nearest)}, the worst of {len(gaps):,}"
    limit = " + ".join([f"atol {atol:g}"] * bool(atol) + [f"rtol {rtol:g}"] * bool(rtol)) or "equal"
    if not len(outside):
        card.passed(pairs.name, observed, limit)
        return
    first = outside[0]
    now, then = f"{pairs.ours[first]:.9g}", f"{pairs.theirs[first]:.9g}"
    if pairs.other == "baseline":
        headline = f"{pairs.metric} has changed since the baseline: it is {now}, and was {then}."
    else:
        headline = f"{pairs.metric} is {now} where the {pairs.other} has {then}."
    message = (
        f"{headline}\n"
        f"The gap is {gaps[first]:.3g} and {allowed[first]:.3g} is allowed; "
        f"{len(outside)} of {counted(len(gaps), 'value')} lie outside."
    )
    if not atol and pairs.theirs.min() <= 0 <= pairs.theirs.max():
        hint = f"The curve touches zero, where a relative tolerance allows nothing: add atol. {hint}".strip()
    about = {"step": int(pairs.steps[first]), "observed": float(gaps[first]), "limit": float(allowed[first])}
    card.failed(
        pairs.name, observed, limit, "parity", message, metric=pairs.metric, axis=pairs.axis, hint=hint, **about
    )


def shortfall(ours: Floats, theirs: Floats, better: Better) -> Floats:
    """How much worse our values are, as a fraction of theirs."""
    worse = theirs - ours if better == "higher" else ours - theirs
    with np.errstate(all="ignore"):
        return np.where(worse == 0, 0.0, worse / np.abs(theirs))


def in_words(worse: float) -> str:
    return f"{percent(abs(worse))} {'worse' if worse > 0 else 'better'}" if worse else "equal"


def within_margin(card: Scorecard, pairs: Pairs, margin: float, better: Better) -> None:
    worse = shortfall(pairs.ours, pairs.theirs, better)
    outside, nearest = np.flatnonzero(worse > margin + SLACK), int(np.argmax(worse))
    observed = f"{in_words(worse[nearest])} at {pairs.place(nearest)}, the worst of {len(worse):,}"
    limit = f"{percent(margin)} worse ({better} is better)"
    if not len(outside):
        card.passed(pairs.name, observed, limit)
        suggest_accepting(card, pairs.metric, pairs.other, float(worse[-1]), margin)
        return
    first = outside[0]
    message = (
        f"{pairs.metric} is {short(pairs.ours[first])}, {in_words(worse[first])} than the {pairs.other}'s "
        f"{short(pairs.theirs[first])}.\n{len(outside)} of {counted(len(worse), 'value')} lie outside the margin."
    )
    about = {"step": int(pairs.steps[first]), "observed": float(worse[first]), "limit": margin}
    card.failed(pairs.name, observed, limit, "accuracy", message, metric=pairs.metric, axis=pairs.axis, **about)


def suggest_accepting(card: Scorecard, metric: str, other: str, worse: float, margin: float) -> None:
    if other == "baseline" and -worse > max(margin, LARGE_GAIN):
        message = f"{metric} is {in_words(worse)} than the baseline's, so a regression of that size would pass unseen."
        card.note("improved", message, metric=metric, hint=ACCEPT)
