"""Exchanging values between the ranks of torch's process group or of a TensorFlow strategy."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import operator
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from typing import Any

from instep.library.gpus import own_gpu
from instep.library.values import (
    is_instance,
    is_numeric,
    is_numpy,
    is_tensorflow,
    is_torch,
    leaves,
    map_leaves,
    readable,
)

_OPERATIONS = {"sum": "sum", "mean": "mean", "avg": "mean", "min": "min", "max": "max"}
_thread = threading.local()


def check_operation(op: Any) -> str:
    """The operation's own name. Members of torch's ReduceOp are understood too."""
    name = str(getattr(op, "name", op)).lower()
    if name not in _OPERATIONS:
        raise ValueError(f"There is no operation {op!r}. Use 'sum', 'mean' (or 'avg'), 'min' or 'max'.")
    return _OPERATIONS[name]


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within this block `sync` and `gather` act as if there were no other rank."""
    before, _thread.alone = getattr(_thread, "alone", False), True
    try:
        yield
    finally:
        _thread.alone = before


def gather(x: Any, *, group: Any = None) -> list[Any]:
    """Every rank's `x`, in rank order, on every rank. Sizes may differ. Without other ranks: `[x]`."""
    if getattr(_thread, "alone", False):
        return [x]
    if in_process_group(group):
        return _gather_processes(x, group)
    if replica := _replica_context():
        return _gather_replicas(x, replica)
    own = _local_replicas(x)
    strategy = _workers_strategy()
    return own if strategy is None else [item for worker in _gather_workers(own, strategy) for item in worker]


def sync(x: Any, op: Any = "sum", *, group: Any = None) -> Any:
    """Reduces each number, array and tensor in `x` across the ranks. `x` itself is never changed."""
    operation = check_operation(op)
    everyone = gather(x, group=group)
    if len(everyone) == 1:
        return x
    found = [dict(leaves(theirs)) for theirs in everyone]
    for rank, theirs in enumerate(found):
        if odd := sorted(theirs.keys() ^ found[0].keys()):
            raise ValueError(f"sync needs the same keys on every rank, but of ranks 0 and {rank} one lacks x{odd[0]}.")
    places = iter(leaves(x))

    def reduce(own: Any) -> Any:
        place, _ = next(places)
        values = [readable(theirs[place]) for theirs in found]
        if not any(map(is_numeric, values)):
            return own
        if not all(map(is_numeric, values)):
            raise TypeError(f"sync can't reduce x{place}: by rank it is {[type(v).__name__ for v in values]}.")
        # A rank with no batch often still holds the plain 0 with which its total began.
        shapes = [tuple(value.shape) for value in values if hasattr(value, "shape")]
        if len(set(shapes)) > 1:
            raise ValueError(f"sync needs one shape on every rank, but x{place} has {shapes}. Use gather for that.")
        return _reduce(values, operation)

    return map_leaves(reduce, x)


def _reduce(values: list[Any], operation: str) -> Any:
    """In rank order and in double precision, so that every rank gets the same bits."""
    if tensors := [value for value in values if is_torch(value)]:
        torch = sys.modules["torch"]
        dtype = functools.reduce(torch.promote_types, [torch.as_tensor(value).dtype for value in values])
        whole = not (dtype.is_floating_point or dtype.is_complex)
        wide = torch.promote_types(dtype, torch.int64 if whole and operation != "mean" else torch.float64)
        stack = torch.stack([torch.as_tensor(v, dtype=wide, device="cpu").expand(tensors[0].shape) for v in values])
        result = getattr(stack, {"min": "amin", "max": "amax"}.get(operation, operation))(0)
        if whole and operation in ("sum", "mean"):
            dtype = torch.int64 if operation == "sum" else torch.get_default_dtype()
        return result.to(tensors[0].device, dtype)
    if tensors := [value for value in values if is_tensorflow(value)]:
        tf, dtype = sys.modules["tensorflow"], tensors[0].dtype
        if not dtype.is_floating and operation in ("sum", "mean"):
            dtype = tf.int64 if operation == "sum" else tf.float32
        stack = tf.stack([tf.cast(value, tf.float64 if dtype.is_floating else tf.int64) for value in values])
        return tf.cast(getattr(tf, f"reduce_{operation}")(stack, axis=0), dtype)
    if any(map(is_numpy, values)):
        numpy = sys.modules["numpy"]
        dtype = numpy.result_type(*values)
        stack = numpy.stack(numpy.broadcast_arrays(*values))
        if dtype.kind != "f":
            return getattr(stack, operation)(0)
        return getattr(stack.astype(numpy.float64), operation)(0).astype(dtype)
    if operation in ("min", "max"):
        not_numbers = [value for value in values if value != value]
        return not_numbers[0] if not_numbers else {"min": min, "max": max}[operation](values)
    total = functools.reduce(operator.add, values)
    return total if operation == "sum" else total / len(values)


def in_process_group(group: Any = None) -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1)


def _gather_processes(x: Any, group: Any) -> list[Any]:
    """Not through `all_gather_object`, which needs NumPy and leaves tensors on their sender's GPU."""
    torch, dist = sys.modules["torch"], sys.modules["torch.distributed"]
    on_gpu = "gloo" not in dist.get_backend(group) and torch.cuda.is_available()
    wire = own_gpu() if on_gpu else torch.device("cpu")

    def exchange(own: Any) -> list[Any]:
        received = [torch.empty_like(own, device=wire) for _ in range(dist.get_world_size(group))]
        dist.all_gather(received, own.to(wire), group=group)
        return received

    # A copy, or a slice would take all of its storage along.
    packed = pickle.dumps(map_leaves(lambda v: v.detach().to("cpu", copy=True) if is_torch(v) else v, x))
    sizes = [int(size) for size in exchange(torch.tensor([len(packed)]))]
    buffer = bytearray(packed.ljust(max(sizes)))
    window = torch.frombuffer(buffer, dtype=torch.uint8)
    devices = {place: value.device for place, value in leaves(x) if is_torch(value)}
    gathered = []
    for received in exchange(window):
        window.copy_(received)
        gathered.append(_placed(pickle.loads(buffer), devices))
    return gathered


def _placed(theirs: Any, devices: dict[str, Any]) -> Any:
    """Puts each tensor on the device on which this rank holds its own."""
    places = iter(leaves(theirs))
    usual = next(iter(devices.values()), "cpu")

    def move(value: Any) -> Any:
        place, _ = next(places)
        return value.to(devices.get(place, usual)) if is_torch(value) else value

    return map_leaves(move, theirs)


def _replica_context() -> Any:
    """TensorFlow's, inside `strategy.run` (and so inside `train_step`) with several replicas."""
    tf = sys.modules.get("tensorflow")
    context = tf.distribute.get_replica_context() if hasattr(tf, "distribute") and tf else None
    return context if context and context.num_replicas_in_sync > 1 else None


def _gather_replicas(x: Any, context: Any) -> list[Any]:
    tf = sys.modules["tensorflow"]

    def exchange(value: Any) -> list[Any]:
        if not is_numeric(value):
            return [value] * int(context.num_replicas_in_sync)
        tensor = tf.convert_to_tensor(value)
        if tensor.shape.rank == 0:
            return list(tf.unstack(context.all_gather(tensor[None], axis=0), context.num_replicas_in_sync))
        rows = context.all_gather(tf.shape(tensor)[:1], axis=0)
        return list(tf.split(context.all_gather(tensor, axis=0), rows, num=context.num_replicas_in_sync))

    return _by_replica(x, [exchange(readable(value)) for _, value in leaves(x)], context.num_replicas_in_sync)


def _local_replicas(x: Any) -> list[Any]:
    """`x` as each replica of this process has it, if it holds what `strategy.run` returned."""
    values = [value for _, value in leaves(x)]
    spread = [is_instance(value, "tensorflow.python.distribute.values", "PerReplica") for value in values]
    if not any(spread):
        return [x]
    count = len(values[spread.index(True)].values)
    return _by_replica(x, [v.values if each else [v] * count for v, each in zip(values, spread, strict=True)], count)


def _by_replica(x: Any, columns: list[Any], count: int) -> list[Any]:
    def row(replica: int) -> Any:
        remaining = iter(columns)
        return map_leaves(lambda _: next(remaining)[replica], x)

    return [row(replica) for replica in range(count)]


def _workers_strategy() -> Any:
    tf = sys.modules.get("tensorflow")
    if tf is None or not hasattr(tf, "distribute"):
        return None
    kind = tf.distribute.MultiWorkerMirroredStrategy
    if isinstance(strategy := tf.distribute.get_strategy(), kind):
        return strategy
    if not getattr(_thread, "strategy", None) and json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster"):
        # Outside its scope TensorFlow has no way to name the strategy, and not reducing would be silently wrong.
        _thread.strategy = next((found for found in gc.get_objects() if issubclass(type(found), kind)), None)
    return getattr(_thread, "strategy", None)


def _gather_workers(own: list[Any], strategy: Any) -> list[list[Any]]:
    tf = sys.modules["tensorflow"]
    packed = pickle.dumps(map_leaves(readable, own))

    def exchange(numbers: Any) -> Any:
        each = strategy.experimental_distribute_values_from_function(lambda _: tf.cast(numbers, tf.int32))
        return strategy.gather(each, axis=0).numpy()

    sizes = exchange([len(packed)])
    received = exchange(tf.io.decode_raw(packed.ljust(int(sizes.max())), tf.uint8)).astype("uint8")
    rows = received.reshape(len(sizes), -1)[:: len(strategy.extended.worker_devices)]
    return [pickle.loads(row.tobytes()) for row in rows]
