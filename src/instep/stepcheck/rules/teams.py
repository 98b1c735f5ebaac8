"""Ranks that compute one model together, and don't get the same samples."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import UNEXPLAINED, Evidence, Rule
from instep.stepcheck.layouts.batches import first_apart
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class BatchesDiffer(Evidence):
    """Each holds a part of the model, and applies it to other samples."""

    cause = "batches-differ"
    stage = "data"
    certain = True
    explains = (
        *UNEXPLAINED,
        *("gradients-not-synced", "gradient-scale", "unequal-weighting", "clipped-per-rank"),
        *("not-sharded", "shards-overlap", "samples-missing", "metric-differs", "metric-not-reduced"),
    )


def find(table: Table) -> Iterator[Evidence]:
    if not (apart := first_apart(table.candidate)) or apart.record >= len(table.candidate.records):
        return
    # They may pool their samples, or a stage may be sent its labels, and then the loss is the reference's.
    losses = table.rows[apart.record].losses if apart.record < len(table.rows) else None
    if apart.are_added or (losses and not losses.agree):
        yield BatchesDiffer(step=table.candidate.records[apart.record][0].step, record=apart.record, ranks=apart.ranks)


RULE = Rule(find, (BatchesDiffer,))
