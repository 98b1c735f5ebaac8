"""Do the candidate's histories agree with the reference's, or the baseline's, at every step?"""

from collections.abc import Mapping, Sequence

from instep.gates.curves import pair, within_tolerance
from instep.gates.limits import ALL, Tolerance
from instep.gates.scorecard import Scorecard
from instep.histories.frame import UNNAMED, listed
from instep.histories.names import is_evaluation, is_setting, measures_machine
from instep.histories.tracks import Counterpart, Track
from instep.histories.training import LOSS, PROBE
from instep.records.results import CheckResult, Finding, Verdict

# About ten times the most that one operation rounds by.
_RTOL = {"TF32": 5e-3, "float16": 5e-3, "bfloat16": 4e-2}
_STEPS_TO_GROW = 20  # a gap beyond that, so early, is no rounding
_PER_RANK = "Scripts often log one rank's share of a training metric. `loss` is instep's own mean over all ranks."


def check_parity(
    tolerances: Mapping[str, Tolerance],
    sides: Mapping[str, Counterpart],
    *,
    same_ranks: bool = True,
    by_design: Sequence[str] = (),
    precisions: Sequence[str] = (),
) -> CheckResult:
    """`by_design` gives the reasons why even a healthy candidate would differ from its reference.

    `precisions` are those below float32 in which either side computed.
    """
    coarsest = max(precisions, key=_RTOL.__getitem__, default="")
    card = Scorecard("parity")
    for metric, tolerance in tolerances.items():
        other = sides[tolerance.against or ("reference" if "reference" in sides else "baseline")]
        sharded = other.name == "reference" and not same_ranks
        names = [metric] if metric != ALL else [name for name in _every_metric(card, other) if name not in tolerances]
        rounds = coarsest if tolerance.is_default else ""
        bounds = (tolerance.bounds[0], _RTOL[rounds]) if rounds else tolerance.bounds
        for name in names:
            own = Scorecard("parity")
            partial = sharded and name in other.measured and _may_cover_one_rank(name, other.measured[name])
            if pairs := pair(own, name, other, tolerance, "candidate", exact=True):
                within_tolerance(own, pairs, *bounds, hint=_PER_RANK if partial else "")
            differs_only = {finding.cause for finding in own.findings} <= {"parity", "length"}
            if metric == ALL and partial and own.findings and differs_only:
                message = f"{name} differs, but was not judged: it may cover one rank only."
                card.note("per-rank-metric", message, metric=name, hint="Name it under parity to judge it.")
                continue
            if by_design and other.name == "reference" and own.findings and differs_only:
                _excuse(own, by_design)
            elif rounds and own.findings and all(map(_may_have_grown, own.findings)):
                _excuse(own, [f"rounding in {rounds} grows from step to step"])
            card.take(own)
    if coarsest and any(tolerance.is_default for tolerance in tolerances.values()):
        card.details.append(f"The training computes in {coarsest}, so the default rtol is {_RTOL[coarsest]:g}.")
    return card.result()


def _may_have_grown(finding: Finding) -> bool:
    return finding.cause == "parity" and (finding.step or 0) > _STEPS_TO_GROW


def _every_metric(card: Scorecard, other: Counterpart) -> list[str]:
    """Metrics that one side lacks are in: they must not drop out unseen."""
    names = [name for name in dict.fromkeys([*other.measured, *other.tracks]) if name != UNNAMED]
    if list(other.tracks) == [UNNAMED]:
        return [LOSS]
    if left_out := [name for name in names if measures_machine(name) or is_setting(name)]:
        card.details.append(f"Timings, memory and settings are left out unless named: {listed(left_out)}.")
    return [name for name in names if name not in left_out]


def _may_cover_one_rank(metric: str, track: Track) -> bool:
    return track.source not in (PROBE, "keras") and not is_evaluation(metric)


def _excuse(card: Scorecard, reasons: Sequence[str]) -> None:
    for figure in card.figures:
        if figure.verdict == Verdict.FAIL:
            figure.verdict = Verdict.INCONCLUSIVE
    card.findings.clear()
    hint = "The steps check controls for this, and accuracy with a margin allows for it. Use those."
    card.note("by-design", f"The sides differ by design: {'; '.join(reasons)}.", hint=hint)
