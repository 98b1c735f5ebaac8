"""Follows a training on TensorFlow from inside its graph, so that `fit` and loops of the script's own look alike."""

from __future__ import annotations

from collections import Counter
from typing import Any

import tensorflow as tf

from instep.probe import recorder
from instep.probe.keras import fit, replicas, samples, variables
from instep.probe.keras.patches import call_back, called_by_user, in_xla, local_replica, module, wrap
from instep.probe.keras.samples import Batch

_calls: Counter[str] = Counter()
_unscaled: dict[int, tuple[Any, Any]] = {}  # by replica: the last scaled loss, and what it was made from
_depth = 0  # of Strategy.run
_same_batch_size: bool | None = None


def install() -> None:
    wrap(module("tensorflow.python.distribute.distribute_lib").StrategyBase, "run", _run)
    wrap(tf.GradientTape, "gradient", _gradient)
    inputs = module("tensorflow.python.distribute.input_lib")
    for kind in (inputs.DistributedDataset, inputs.DistributedDatasetsFromFunction):
        wrap(kind, "__iter__", _iterate)
    wrap(tf.summary, "scalar", _scalar)
    plan = recorder.current().plan
    if plan.steps and not plan.controls.pinned_weights:
        wrap(module("tensorflow.python.eager.polymorphic_function.polymorphic_function").Function, "__call__", _call)


def in_step() -> bool:
    return _depth > 0


def scale_loss(original: Any, optimizer: Any, loss: Any) -> Any:
    scaled = original(optimizer, loss)
    _unscaled[local_replica()] = scaled, loss
    return scaled


def per_replica(strategy: Any, data: Any) -> list[list[Any]]:
    """Each local replica's dense tensors that have a batch dimension."""
    count, leaves = len(replicas.local()), [leaf for leaf in tf.nest.flatten(data) if _is_data(leaf)]
    values = [strategy.experimental_local_results(leaf) for leaf in leaves]
    return [[value[place % len(value)] for value in values] for place in range(count)]


def _is_data(leaf: Any) -> bool:
    if isinstance(leaf, tf.distribute.DistributedValues) and not isinstance(leaf, tf.Variable):
        leaf = leaf.values[0]
    return isinstance(leaf, tf.Tensor) and bool(leaf.shape.rank) and leaf.dtype not in (tf.variant, tf.resource)


def _run(original: Any, strategy: Any, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
    global _depth
    if tf.executing_eagerly() and not _depth:
        replicas.stop_if_over_budget()
    header = recorder.current().header
    if not (_depth or in_xla() or (header and header.framework == "torch")):  # which may evaluate with a Keras model
        # A script may train and evaluate with one function, and tell it which by a flag.
        flags = [leaf for leaf in tf.nest.flatten((args, kwargs)) if isinstance(leaf, (bool, str))]
        args, kwargs = _watch(strategy, f"{getattr(fn, '__qualname__', '')}{flags}", (args, kwargs))
    _depth += 1
    try:
        return original(strategy, fn, args, kwargs, options)
    finally:
        _depth -= 1


def _watch(strategy: Any, function: str, data: Any) -> Any:
    this, shards = recorder.current(), per_replica(strategy, data)
    width = len(shards[0])
    if not width:
        return data
    replaceable = this.plan.controls.pinned_weights and this.plan.is_reference and replicas.world() == 1

    def receive(*arrays: Any) -> Any:
        _calls[function] += 1
        for place, replica in enumerate(replicas.local()):
            own = Batch.of(arrays[place * width : (place + 1) * width], fingerprinted=replica.watching)
            own.call = function, _calls[function]
            served = _candidates(own, shards[0]) if replaceable else own
            replica.receives(own, served)
        return list(served.arrays) if replaceable else None

    if not this.plan.controls.pinned_weights:
        call_back(receive, [_row_sums(tensor) for shard in shards for tensor in shard])
        return data
    if variables.buffers:
        call_back(_see_buffers(), _buffer_values())
    served = iter(call_back(receive, [tensor for shard in shards for tensor in shard], shards[0] * replaceable))
    return tf.nest.map_structure(lambda leaf: next(served) if _is_data(leaf) else leaf, data) if replaceable else data


def _row_sums(tensor: Any) -> Any:
    """Enough to tell samples apart, and cheap to fetch from a device."""
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer):
        return tf.zeros(tf.shape(tensor)[:1])
    return tf.reduce_sum(tf.abs(tf.cast(tensor, tf.float32)), axis=list(range(1, tensor.shape.rank)))


def _candidates(own: Batch, tensors: list[Any]) -> Batch:
    """The candidate's samples, where the reference has read others: it may shuffle or augment them otherwise."""
    global _same_batch_size
    theirs = samples.candidates(own)
    if theirs is None:
        return own
    if _same_batch_size is None:  # otherwise the script would divide its loss by the wrong number
        _same_batch_size = theirs.rows == own.rows
    fits = all(tensor.shape.is_compatible_with(a.shape) for tensor, a in zip(tensors, theirs.arrays, strict=True))
    if not (_same_batch_size and fits):
        return own
    if sorted(theirs.marks) != sorted(own.marks):
        replicas.add_to_fact("controls", "the candidate's samples copied to the reference")
    return theirs


def copy_on(variable: Any, place: int) -> Any:
    """One replica's own copy. Reading or writing the whole could be a collective."""
    copies = getattr(variables.inner(variable), "values", None) or [variables.inner(variable)]
    return copies[place % len(copies)]


def _buffer_values() -> list[Any]:
    count = len(replicas.local())
    return [tf.identity(copy_on(buffer, place)) for place in range(count) for buffer in variables.buffers]


def _see_buffers() -> Any:
    names = list(variables.named_buffers())

    def see(*values: Any) -> None:
        for place, replica in enumerate(replicas.local()):
            replica.sees_buffers(dict(zip(names, values[place * len(names) :], strict=False)))

    return see


def _gradient(original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    gradients = original(tape, target, sources, *args, **kwargs)
    pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=False)
    learned = [(source, g) for source, g in pairs if g is not None and hasattr(source, "trainable")]
    if not learned or in_xla():
        return gradients
    place = local_replica()
    replica, world = replicas.local()[place], replicas.world()
    scaled, loss = _unscaled.pop(place, (None, None))
    loss = loss if scaled is target else target
    loss = tf.add_n([tf.reduce_sum(tf.cast(part, tf.float32)) for part in tf.nest.flatten(loss)])
    names = [variables.name_of(source) for source, _ in learned] if replica.plan.controls.smooth_kinks else []

    def record(value: Any, *own: Any) -> None:
        replica.backward(float(value), dict(zip(names, own, strict=True)), factor=world)

    call_back(record, [loss, *(tf.convert_to_tensor(gradient) for _, gradient in learned[: len(names)])])
    return gradients


def _iterate(original: Any, dataset: Any) -> Any:
    def begin() -> None:
        for replica in replicas.local():
            replica.iterates()

    if not fit.is_running():
        call_back(begin, [])
    return original(dataset)


def _scalar(original: Any, name: str, data: Any, step: Any = None, *args: Any, **kwargs: Any) -> Any:
    if tf.executing_eagerly() and replicas.declared() and called_by_user() and not in_step():
        for replica in replicas.local():
            replica.settle()
        recorder.current().log(name, float(data), "tensorboard", None if step is None else float(tf.identity(step)))
    return original(name, data, step, *args, **kwargs)


def _call(original: Any, *args: Any, **kwargs: Any) -> Any:
    if tf.executing_eagerly() and not in_step():
        replicas.stop_if_over_budget()
    return original(*args, **kwargs)
