"""An epoch, or a whole training, that covers less than the reference's."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, Rule
from instep.stepcheck.measure.endings import EarlyEnd
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class SamplesMissing(Evidence):
    """More are missing than a dropped last batch explains."""

    cause = "samples-missing"
    stage = "data"

    samples: int
    expected: int
    at_least: bool  # the reference's stream may hold more


@dataclass(kw_only=True)
class EndsEarly(Evidence):
    """The script ends on several ranks where it goes on alone."""

    cause = "samples-missing"
    stage = "data"

    end: EarlyEnd


def find(table: Table) -> Iterator[Evidence]:
    for sizes in (one for one in table.samples.sizes if not one.is_in_doubt):
        # drop_last may cost up to a global batch, and a sampler that evens out the ranks a sample each.
        slack = ((sizes.first.batch_size or 1) + 1) * table.candidate.readers.world
        if sizes.candidate <= sizes.reference - slack or 0 < sizes.candidate <= sizes.reference / 2:
            yield SamplesMissing(
                step=sizes.first.first_step,
                ranks=table.candidate.ranks,
                samples=sizes.candidate,
                expected=sizes.reference,
                at_least=sizes.reference_is_cut_short,
            )
    if (end := table.early_end) and end.is_short and not end.is_in_doubt:
        yield EndsEarly(step=end.steps, ranks=table.candidate.ranks, end=end)


RULE = Rule(find, (SamplesMissing, EndsEarly))
