"""The adapter, the controls and then the observers. What needs a back end is imported once the script has loaded it."""

from __future__ import annotations

from typing import Any

from instep.probe import options
from instep.probe.keras.adapter import collectives, layers
from instep.probe.keras.adapter.batch_sizes import BatchSizes
from instep.probe.keras.adapter.boundaries import Boundaries
from instep.probe.keras.adapter.fit import Fit
from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.adapter.variables import Variables
from instep.probe.keras.adapter.workers import Workers
from instep.probe.keras.controls import epochs, noise, operations, shaken_evaluation
from instep.probe.keras.controls import layers as layer_controls
from instep.probe.keras.controls.batch_size import GlobalBatches
from instep.probe.keras.controls.matched_samples import CopiedSamples, join_batches
from instep.probe.keras.controls.pins import Pins
from instep.probe.keras.controls.replay import Replay
from instep.probe.keras.observers import computation, copies, own_gradients, steps
from instep.probe.keras.observers.tensors import TensorObserver
from instep.probe.session import Session


class Parts:
    def __init__(self, session: Session, workers: Workers) -> None:
        self._session, self._workers = session, workers
        self._replicas, self._variables = Replicas(session, workers), Variables(session)
        self._batch_sizes = BatchSizes(session, self._replicas)
        self._fit = Fit(session, self._replicas, self._batch_sizes)
        plan, controls = session.plan, session.plan.controls
        self._matches_samples = plan.is_reference and controls.matched_samples
        options.install(session)
        if plan.is_reference and controls.matched_batch_size:
            GlobalBatches(session)
        if plan.is_reference and controls.replayed_tape:
            Replay(session, self._replicas)
        elif self._matches_samples and plan.observed.samples:  # or the candidate has kept none
            CopiedSamples(session)
        if controls.seeded_samples:
            noise.seed_noise(session, self._replicas)
        if controls.shaken_evaluation:
            shaken_evaluation.install(session, self._replicas)
        if controls.pinned_weights:
            Pins(session)
        if controls.reset_statistics:
            layer_controls.reset_statistics(session)
        steps.install(session)
        if plan.observed.samples and not plan.is_reference:
            copies.install(session, self._replicas)
        if plan.observed.own_gradients:
            own_gradients.install(session)
        if plan.observed.tensors:
            TensorObserver(session)
        if plan.observed.computation:
            computation.install(session)

    @property
    def replicas(self) -> Replicas:
        return self._replicas

    def follow_tensorflow(self) -> None:
        from instep.probe.keras.adapter.draws import Draws
        from instep.probe.keras.adapter.graph import Graph
        from instep.probe.keras.adapter.strategies import Strategies

        session, controls = self._session, self._session.plan.controls
        # A control's patch goes on first, so that the adapter's sees the call as the script made it.
        if controls.no_dropout:
            operations.turn_dropout_off(session)
        if controls.no_xla:
            operations.turn_xla_off()
        if controls.float32:
            operations.turn_tf32_off()
        if controls.smooth_kinks:
            operations.smooth_kinks()
        Strategies(session, self._replicas, self._workers)
        self._batch_sizes.follow_datasets()
        Graph(session, self._replicas, self._variables, self._fit)
        Draws(session, self._replicas)
        if session.plan.observed.own_gradients:
            collectives.follow_tensorflow(session, self._replicas)

    def follow_keras(self, package: Any) -> None:
        session, controls, backend = self._session, self._session.plan.controls, package.backend.backend()
        if session.plan.is_reference and controls.batchnorm_by_rank:
            layer_controls.BatchNormByRank(session, self._replicas, package)
        if controls.no_statistics:
            layer_controls.ignore_the_batch(package)
        if controls.float32:
            layer_controls.keep_to_float32(session, package)
        if controls.no_xla:
            layer_controls.turn_compiler_off(session, package)
        if controls.short_epochs and backend == "tensorflow":
            epochs.shorten(session, self._replicas, self._fit, package)
        if controls.no_dropout and backend == "torch":
            layer_controls.turn_dropout_off_on_torch(session)
        elif controls.seeded_samples and backend == "torch":
            noise.seed_dropout_on_torch(session, self._replicas)
        if self._matches_samples and backend == "torch":
            join_batches(session, self._fit)
        self._fit.follow(package)
        layers.install(session, self._replicas, self._variables, package)
        if session.plan.observed.computation:
            Boundaries(session, self._replicas, package)
        if backend == "tensorflow":
            from instep.probe.keras.adapter.optimizers import Optimizers
            from instep.probe.keras.adapter.predictions import Predictions

            Optimizers(session, self._replicas, self._variables, package)
            if session.plan.observed.samples:
                Predictions(session, self._replicas, package)
        elif backend == "torch":
            from instep.probe.keras.adapter.on_torch import OnTorch

            self._workers.decide(one_process=False)
            OnTorch(session, self._replicas, self._variables, package)
            if session.plan.observed.own_gradients:
                collectives.follow_torch(self._replicas)
