"""Records each pass over a loader, and keeps for the reference which samples the candidate was served."""

from __future__ import annotations

import pickle

import torch
from torch.utils._pytree import tree_map_only

from instep.probe.events import OptionsParsed
from instep.probe.session import Session
from instep.probe.torch import fingerprints
from instep.probe.torch.adapter.passes import Passes
from instep.probe.torch.events import (
    Batch,
    BatchTrained,
    EvaluationBegins,
    Forward,
    PassFinished,
    PassLeft,
    PassTrains,
    SamplesRead,
    Updated,
    WholeBatch,
)
from instep.records.trace import NO_LOADER, Pass

_MOST_EVALUATED_BATCHES = 4096
_MOST_TIMED_PASSES = 64


class SampleObserver:
    def __init__(self, session: Session, passes: Passes) -> None:
        self._session, self._recorder, self._passes = session, session.recorder, passes
        self._evaluated_rows: list[list[int]] = []
        self._inputs: list[object] = []  # of the calls that await their backward pass, where there is no loader
        self._options: dict[str, int] = {}
        self._batch_size: int | None = None
        self._logs_before = 0  # the evaluation
        on, observed = session.events.on, session.plan.observed
        on(Batch, lambda event: event.epoch.record.fingerprints.append(event.batch.fingerprints))
        on(PassFinished, self._time_evaluation)
        on(PassLeft, self._write_pass)
        if not session.plan.is_reference:
            on(OptionsParsed, lambda event: self._options.update(event.values))
            on(PassTrains, self._note_batch_size)
            on(Updated, self._note_options)
        if observed.samples:
            on(PassTrains, lambda event: self._recorder.write(event.epoch.record))  # the rank may hang before its end
            on(EvaluationBegins, self._evaluation_begins)
            on(Forward, self._forward)
            on(BatchTrained, self._sum_elements)
            on(BatchTrained, lambda _: self._write_evaluation())
            session.before_end.append(self._write_evaluation)
        if observed.sample_copies:
            on(SamplesRead, self._copy)
            on(Batch, self._note_copy)
            on(WholeBatch, self._copy_whole)

    def _time_evaluation(self, event: PassFinished) -> None:
        if not event.epoch.record.training and event.epoch.samples:
            facts = self._session.facts
            facts.inference = (*facts.inference, (event.epoch.samples, event.seconds))[-_MOST_TIMED_PASSES:]

    def _write_pass(self, event: PassLeft) -> None:
        epoch = event.epoch
        if self._recorder.header and not self._session.plan.is_reference:
            path = self._session.files.data("served", self._recorder.rank, epoch.record.number)
            path.write_bytes(pickle.dumps((epoch.served, epoch.exported), protocol=4))
        self._recorder.write(epoch.record)

    def _evaluation_begins(self, _: EvaluationBegins) -> None:
        self._logs_before = self._recorder.logs

    def _forward(self, event: Forward) -> None:
        if event.place is not None and not (self._passes.under_way or event.is_evaluation):
            self._inputs.append(event.inputs)
        if event.is_evaluation and len(self._evaluated_rows) < _MOST_EVALUATED_BATCHES:
            self._evaluated_rows.append(event.samples.marks)

    def _sum_elements(self, _: BatchTrained) -> None:
        inputs, self._inputs = self._inputs, []
        if self._session.facts.links or self._session.reference.cuts_samples:
            self._recorder.step.elements += sum(map(fingerprints.of_elements, inputs))

    def _write_evaluation(self) -> None:
        """The samples behind the figures that were just logged, for an evaluation that has no loader."""
        if self._evaluated_rows and self._recorder.logs > self._logs_before:
            seen = Pass(self._passes.next_number(), NO_LOADER, first_step=self._recorder.steps)
            seen.fingerprints = self._evaluated_rows
            self._recorder.write(seen)
        self._evaluated_rows = []

    def _copy(self, event: SamplesRead) -> None:
        if isinstance(event.samples, list):
            kept = tree_map_only(torch.Tensor, torch.clone, event.samples)  # a view would take its whole storage along
            path = self._session.files.data("samples", event.order.rank, event.order.number)
            path.write_bytes(pickle.dumps(kept, protocol=4))

    def _copy_whole(self, event: WholeBatch) -> None:
        record = event.epoch.record
        path = self._session.files.data(f"batch-{record.number}", self._recorder.rank, record.batches)
        path.write_bytes(pickle.dumps(tree_map_only(torch.Tensor, torch.clone, event.data), protocol=4))

    def _note_options(self, event: Updated) -> None:
        """Which of the script's options may be its batch size. The reference finds out whether one is."""
        if event.step == 0 and not self._session.facts.batch_options:
            size = self._batch_size or len(next(iter(event.inputs.inputs), ()))
            self._session.facts.batch_options = tuple(name for name, value in self._options.items() if value == size)

    def _note_batch_size(self, event: PassTrains) -> None:
        self._batch_size = self._batch_size or event.epoch.record.batch_size

    def _note_copy(self, event: Batch) -> None:
        self._session.facts.exported = True
        event.epoch.exported.append((event.batch.number, event.batch.samples))
