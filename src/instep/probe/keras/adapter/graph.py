"""Follows a training on TensorFlow from inside its graph, so that `fit` and loops of the script's own look alike."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import tensorflow as tf

from instep.probe.keras.adapter.fit import Fit
from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.adapter.variables import Variables, copy_on
from instep.probe.keras.backends import is_all_data, per_replica, with_shards
from instep.probe.keras.events import BatchRead
from instep.probe.keras.patches import call_back, called_by_user, in_xla, local_replica, module, wrap
from instep.probe.keras.samples import Batch
from instep.probe.session import Session
from instep.records.trace import Phase


class Graph:
    def __init__(self, session: Session, replicas: Replicas, variables: Variables, fit: Fit) -> None:
        self._session, self._replicas, self._variables, self._fit = session, replicas, variables, fit
        self._calls: Counter[str] = Counter()
        wrap(module("tensorflow.python.distribute.distribute_lib").StrategyBase, "run", self._run)
        wrap(tf.GradientTape, "gradient", self._gradient)
        inputs = module("tensorflow.python.distribute.input_lib")
        for kind in (inputs.DistributedDataset, inputs.DistributedDatasetsFromFunction):
            wrap(kind, "__iter__", self._iterate)
        for namespace in {tf.nn, tf.compat.v2.nn} if session.plan.observed.tensors else ():
            wrap(namespace, "compute_average_loss", self._average)
        wrap(tf.summary, "scalar", self._scalar)
        if (session.plan.steps or session.plan.is_reference) and not session.plan.controls.pinned_weights:
            functions = module("tensorflow.python.eager.polymorphic_function.polymorphic_function")
            wrap(functions.Function, "__call__", self._call)

    def _run(
        self, original: Any, strategy: Any, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None
    ) -> Any:
        replicas, header = self._replicas, self._session.recorder.header
        if tf.executing_eagerly() and not replicas.in_step:
            replicas.stop_if_over_budget()
        # A PyTorch script may evaluate with a Keras model.
        if not (replicas.in_step or in_xla() or (header and header.framework == "torch")):
            # A script may train and evaluate with one function, and tell it which by a flag.
            flags = [leaf for leaf in tf.nest.flatten((args, kwargs)) if isinstance(leaf, (bool, str))]
            args, kwargs = self._watch(strategy, f"{getattr(fn, '__qualname__', '')}{flags}", (args, kwargs))
        replicas.runs += 1
        try:
            return original(strategy, fn, args, kwargs, options)
        finally:
            replicas.runs -= 1

    def _watch(self, strategy: Any, function: str, data: Any) -> Any:
        events, shards = self._session.events, per_replica(strategy, data, len(self._replicas.local()))
        width = len(shards[0])
        if not width:
            return data
        replaceable = events.is_heard(BatchRead)
        specs, is_whole = [[self._spec(tensor) for tensor in shard] for shard in shards], is_all_data(data)

        def fits(place: int, batch: Batch) -> bool:
            return all(s.shape.is_compatible_with(a.shape) for s, a in zip(specs[place], batch.arrays, strict=True))

        def receive(*arrays: Any) -> Any:
            self._calls[function] += 1
            results: list[Any] = []
            for place, replica in enumerate(self._replicas.local()):
                own = Batch.of(arrays[place * width : (place + 1) * width], fingerprinted=replica.is_fingerprinting)
                own.call, own.is_whole = (function, self._calls[function]), is_whole
                served = events.send(BatchRead(replica, own, functools.partial(fits, place), own)).served
                replica.receives(own, served)
                replica.begins(Phase.IN_GRAPH)
                results += served.arrays
            return results if replaceable else None

        if self._variables.buffers:
            self._show_buffers()
        tensors = [tensor for shard in shards for tensor in shard]
        tensors = tensors if self._session.plan.observed.samples else list(map(_row_sums, tensors))
        if self._session.plan.is_timed and not replaceable:
            # The model must wait for the call, or its work would come first and be taken for the loading of data.
            received = call_back(lambda *arrays: receive(*arrays) or [True], tensors, [tf.TensorSpec([], tf.bool)])
            return with_shards(data, [[_after(received, tensor) for tensor in shard] for shard in shards])
        if not (served := call_back(receive, tensors, [spec for shard in specs for spec in shard] * replaceable)):
            return data
        return with_shards(data, [served[first : first + width] for first in range(0, len(served), width)])

    def _spec(self, tensor: Any) -> Any:
        """Of what may take its place. One replica's shard is shorter than the batch that a function is traced for."""
        rows = tensor.shape[0] if self._session.reference.evaluated_rank is None else None
        return tf.TensorSpec([rows, *tensor.shape[1:]], tensor.dtype)

    def _show_buffers(self) -> None:
        names, local = list(self._variables.named_buffers()), self._replicas.local()

        def see(*values: Any) -> None:
            for place, replica in enumerate(local):
                replica.sees_buffers(dict(zip(names, values[place * len(names) :], strict=False)))

        copies = [copy_on(buffer, place) for place in range(len(local)) for buffer in self._variables.buffers]
        call_back(see, list(map(tf.identity, copies)))

    def _gradient(self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = original(tape, target, sources, *args, **kwargs)
        pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=False)
        learned = [(source, g) for source, g in pairs if g is not None and hasattr(source, "trainable")]
        if not learned or in_xla():
            return gradients
        place = local_replica()
        replica, world = self._replicas.local()[place], self._replicas.world
        scaled, loss = self._replicas.unscaled.pop(place, (None, None))
        loss = loss if scaled is target else target
        loss = tf.add_n([tf.reduce_sum(tf.cast(part, tf.float32)) for part in tf.nest.flatten(loss)])
        observed = self._session.plan.observed
        shown = learned if observed.backward_passes or observed.own_gradients else []
        names = [self._variables.name_of(source) for source, _ in shown]

        def record(value: Any, *own: Any) -> None:
            replica.backward(float(value), dict(zip(names, own, strict=True)), factor=world)

        call_back(record, [loss, *(tf.convert_to_tensor(gradient) for _, gradient in shown)])
        return gradients

    def _average(
        self, original: Any, per_example_loss: Any, sample_weight: Any = None, global_batch_size: Any = None
    ) -> Any:
        if self._replicas.in_step and isinstance(global_batch_size, int):
            recorder = self._replicas.local()[local_replica()].recorder
            call_back(lambda: recorder.step.divisors.append(global_batch_size), [])
        return original(per_example_loss, sample_weight, global_batch_size)

    def _iterate(self, original: Any, dataset: Any) -> Any:
        def begin() -> None:
            for replica in self._replicas.local():
                replica.iterates()

        if not self._fit.is_running:
            call_back(begin, [])
        return original(dataset)

    def _scalar(self, original: Any, name: str, data: Any, step: Any = None, *args: Any, **kwargs: Any) -> Any:
        replicas = self._replicas
        if tf.executing_eagerly() and replicas.are_declared and called_by_user() and not replicas.in_step:
            label = None if step is None else float(tf.identity(step))
            self._session.recorder.log(name, float(data), "tensorboard", label)
        return original(name, data, step, *args, **kwargs)

    def _call(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly() and not self._replicas.in_step:
            self._replicas.stop_if_over_budget()
        return original(*args, **kwargs)


def _after(others: list[Any], tensor: Any) -> Any:
    with tf.control_dependencies(others), tf.device(tensor.device):
        return tf.identity(tensor)


def _row_sums(tensor: Any) -> Any:
    """Enough to tell samples apart, and cheap to fetch from a device."""
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer):
        return tf.zeros(tf.shape(tensor)[:1])
    return tf.reduce_sum(tf.abs(tf.cast(tensor, tf.float32)), axis=list(range(1, tensor.shape.rank)))
