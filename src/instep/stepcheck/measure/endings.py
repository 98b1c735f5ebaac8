"""Whether the candidate's training ends before the reference's."""

from dataclasses import dataclass

from instep.stepcheck.sides import Side, batch_ratio


@dataclass(frozen=True)
class EarlyEnd:
    """The candidate ended by itself, and the reference went on."""

    steps: int
    samples: int
    reference_samples: int  # at least, if the budget ended it
    at_least: bool
    is_short: bool  # of samples, by more than dropped last batches explain
    is_in_doubt: bool  # the reference was given larger batches than its script takes, so it may only count them wrongly


def early_end(candidate: Side, reference: Side) -> EarlyEnd | None:
    ours, theirs = (side.traces[0].end if side.records else None for side in (candidate, reference))
    if not (ours and theirs and ours.reason == "exit" and reference.steps > candidate.steps):
        return None
    samples, expected = (sum(map(side.samples, range(len(side.records)))) for side in (candidate, reference))
    # Without a loader its epochs can't be counted, and each may drop up to half of its samples.
    dropped = len(candidate.epochs) * candidate.samples(0) if candidate.epochs else samples
    return EarlyEnd(
        steps=candidate.steps,
        samples=samples,
        reference_samples=expected,
        at_least=theirs.reason == "budget",
        is_short=expected >= samples + dropped > 0,
        is_in_doubt=batch_ratio(candidate, reference) > 1
        and bool(reference.facts.enlarged or reference.facts.given_option),
    )
