"""Fills the table, step by step, for as long as the two sides can be compared."""

import numpy as np

from instep.launch.samples import same_data, same_inputs
from instep.records.trace import Step
from instep.stepcheck.measure import fits, updates, weights
from instep.stepcheck.measure.endings import early_end
from instep.stepcheck.measure.finite import first_non_finite
from instep.stepcheck.measure.gaps import Gap, PerTensor
from instep.stepcheck.measure.gradients import StepGradients
from instep.stepcheck.measure.logged import compare_figures
from instep.stepcheck.measure.pipelines import count_pipeline
from instep.stepcheck.measure.rates import compare_rates
from instep.stepcheck.measure.rounding import Noise
from instep.stepcheck.measure.samples import Samples
from instep.stepcheck.measure.table import Row, Table
from instep.stepcheck.measure.unoptimized import first_parted
from instep.stepcheck.sides import Side


def measure(
    candidate: Side, reference: Side, samples: Samples, earlier: Table | None = None, noise: Noise | None = None
) -> Table:
    """`earlier` is the table of the same pair under other pins, and `noise` widens the limits."""
    pipeline = count_pipeline(candidate, reference) if candidate.on_tensorflow else None
    whole = compare_rates(candidate, reference), early_end(candidate, reference), first_parted(candidate)
    table = Table(candidate, reference, samples, pipeline, *whole)
    with np.errstate(invalid="ignore"):  # a buffer may be a mask of minus infinity
        _Walk(table, earlier, noise or Noise()).fill()
    return table


def _batches(step: Step) -> list[list[int]]:
    """As they were read, if a loader tells: noise makes the model's inputs differ between the sides."""
    if not step.fetched:
        return step.inputs
    size = -(-len(step.fetched) // max(1, step.backwards))
    return [step.fetched[start : start + size] for start in range(0, len(step.fetched), size)]


class _Walk:
    def __init__(self, table: Table, earlier: Table | None, noise: Noise) -> None:
        self.table, self.earlier, self.noise = table, earlier, noise
        self.candidate, self.reference = table.candidate, table.reference
        self.sizes: dict[str, float] = {}  # the weights' RMS
        self.samples = -1, False  # a step, and whether its samples were the same
        self.same_batches = True  # so far, as the models saw them: running state follows from all of them
        self.were_apart = table.rates.apart is not None  # the ranks' optimizers then have other states

    def fill(self) -> None:
        table, candidate, reference = self.table, self.candidate, self.reference
        ours = first_non_finite(candidate, len(candidate.records))
        finite = ours.record if ours else len(candidate.records)
        table.reference_non_finite = theirs = first_non_finite(reference, finite)
        for record in range(theirs.record if theirs else min(finite, len(reference.records))):
            table.rows.append(self._row(record))
        if ours:
            table.non_finite, table.same_weights = ours, False
        if table.same_weights and reference.traces and candidate.records:
            table.figures = compare_figures(candidate, reference)

    def _row(self, record: int) -> Row:
        table, candidate, reference = self.table, self.candidate, self.reference
        row = Row(record, candidate.records[record][0].step, candidate.records[record], reference.records[record])
        step = StepGradients(candidate, reference, record, self.noise)
        self.sizes.update(row.ours[0].size)
        row.unheld = updates.unheld(candidate, reference, record)
        if row.unheld and not row.ours[0].gradient:
            table.same_weights = False
        if table.same_weights and (row.ours[0].start or row.theirs[0].start):
            self._start(row, step)
            table.same_weights = not (row.start_apart or row.shapes or row.start_gap)
        if table.same_weights and record:
            row.moved = weights.moved(candidate, reference, record)
            table.same_weights = not row.moved
        if not step.names:
            return row
        # In a split model, a fault of the forward pass parts the ranks' gradients too.
        has_other_loss = candidate.is_split and table.same_weights and step.losses and not step.same_loss
        row.gradients_apart = None if has_other_loss and step.telling.outside else fits.ranks_apart(step)
        if table.same_weights:
            row.comparable = True
            self._gradients(row, step)
            self.same_batches = self.same_batches and not (row.other_samples or row.other_draw)
            row.buffer_gap = weights.buffer_gap(candidate, reference, record) if self.same_batches else None
            table.same_weights = not row.buffer_gap
        self.were_apart = self.were_apart or bool(step.final.apart or row.start_apart)
        if not self.were_apart:
            row.updates_apart = updates.between_ranks(step)
            self.were_apart = bool(row.updates_apart)
        return row

    def _start(self, row: Row, step: StepGradients) -> None:
        candidate, reference = self.candidate, self.reference
        apart = weights.start_between_ranks(candidate, row.record)
        if apart and not self._is_idle(apart, row, step):
            row.start_apart = apart
            return
        row.idle_apart = apart
        row.shapes = weights.other_shapes(candidate, reference, row.record)
        if not row.shapes:
            row.start_gap = weights.start_gap(candidate, reference, row.record, apart.each if apart else ())

    def _is_idle(self, apart: Gap, row: Row, step: StepGradients) -> bool:
        """Like a moving average that was copied before DDP's broadcast, and unlike a frozen teacher."""
        if not step.names or not weights.never_trained(self.candidate, apart.each):
            return False
        other_result = step.telling.outside and not (fits.factor(step) or step.same_loss)
        return not (other_result and not self._draws_apart(row) and same_data(row.ours, row.theirs))

    def _draws_apart(self, row: Row) -> str | None:
        """A draw that the sides didn't share. One that was joined may still have met other samples, as in mixup."""
        ours, theirs = self.candidate.facts, self.reference.facts
        is_split_alike = self.candidate.readers.world == self.reference.readers.world
        is_split_alike = is_split_alike and row.ours[0].fetched == row.theirs[0].fetched
        doubtful = () if is_split_alike or same_inputs(row.ours, row.theirs) else ours.draws
        return next(iter(ours.unmatched_draws or theirs.unmatched_draws or doubtful), None)

    def _have_the_same_data(self, row: Row) -> bool:
        if self.candidate.layout and self.candidate.layout.cuts_samples:
            return sum(step.elements for step in row.ours) == sum(step.elements for step in row.theirs) > 0
        return same_data(row.ours, row.theirs)

    def _is_regrouped(self, row: Row) -> bool:
        """Whether BatchNorm saw the same rows in other company, in a reference that makes more passes than a rank."""
        if not self.candidate.facts.batchnorm or len(row.theirs[0].inputs) <= len(row.ours[0].inputs):
            return False
        if row.ours[0].fetched and (self.candidate.facts.exported or not self.candidate.reads_a_stream):
            return False  # its loaders serve the ranks' batches in turn
        ours, theirs = ({frozenset(one) for step in side for one in _batches(step)} for side in (row.ours, row.theirs))
        return ours != theirs

    def _gradients(self, row: Row, step: StepGradients) -> None:
        telling, factor = step.telling, fits.factor(step)
        recorded = any(one.fetched or one.inputs for one in row.ours)
        if recorded or row.step != self.samples[0]:  # a second optimizer works on the samples of the first
            self.samples = row.step, self._have_the_same_data(row) and not self._is_regrouped(row)
        # Where no samples could be seen at all, a matching loss or an exact factor vouches for them.
        vouched = not recorded and (factor or step.same_loss or self.candidate.world == self.reference.world)
        if telling.outside or row.gradients_apart:
            self._stop_updates(row.step)
        if telling.outside and not self.samples[1] and not vouched:
            row.other_samples = True
            return
        row.losses = step.losses
        row.gradients = PerTensor.of(step.names, telling.ranks, telling.reference, telling.limits)
        row.is_zero = not (row.gradients.norms.any() or telling.mean.any())
        if row.gradients_apart:
            row.factor = factor
        elif telling.outside:
            gap, before = telling.gap(telling.outside, self.candidate.ranks), self._before(row).gradient_gap
            recurs = self.earlier is None or gap.resembles(before.gap if before else None)
            row.factor, row.gradient_gap = factor, fits.gradient_gap(step, gap, recurs=recurs)
            row.other_draw = self._draws_apart(row)
        else:
            self._updates(row, step)

    def _updates(self, row: Row, step: StepGradients) -> None:
        if (parted := self.table.rates.parted_at) is not None and row.step >= parted:
            self._stop_updates(parted)
        if step.coarse:
            self._stop_updates(0)
        if self.table.updates_until is not None:
            return
        row.updates, gap, is_zero = updates.compare_updates(step, self.sizes)
        if gap:
            until, before = self.earlier.updates_until if self.earlier else 0, self._before(row).update_gap
            unseen = until is not None and until <= row.step  # no earlier run could look
            row.update_gap = updates.UpdateGap(gap, unseen or gap.resembles(before.gap if before else None), is_zero)

    def _before(self, row: Row) -> Row:
        """The earlier table's row, or an empty one."""
        rows = self.earlier.rows if self.earlier else []
        return rows[row.record] if row.record < len(rows) else Row(row.record, row.step, [], [])

    def _stop_updates(self, step: int) -> None:
        """A different gradient or rate stays in the optimizer's state."""
        if self.table.updates_until is None:
            self.table.updates_until = step
