"""Finds a batch's tensors in what a back end passes around."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from instep.probe.keras.patches import module


def per_replica(strategy: Any, data: Any, count: int) -> list[list[Any]]:
    """Each of the `count` local replicas' dense tensors that have a batch dimension."""
    values = [
        strategy.experimental_local_results(leaf) for leaf in module("tensorflow").nest.flatten(data) if is_data(leaf)
    ]
    return [[value[place % len(value)] for value in values] for place in range(count)]


def with_shards(data: Any, shards: list[list[Any]]) -> Any:
    """The inverse of `per_replica`."""
    spread = module("tensorflow.python.distribute.values").PerReplica
    leaves = (spread(each) if len(each) > 1 else each[0] for each in zip(*shards, strict=True))
    return module("tensorflow").nest.map_structure(lambda leaf: next(leaves) if is_data(leaf) else leaf, data)


def is_data(leaf: Any) -> bool:
    tf, leaf = module("tensorflow"), _first(leaf)
    return isinstance(leaf, tf.Tensor) and bool(leaf.shape.rank) and leaf.dtype not in (tf.variant, tf.resource)


def is_all_data(data: Any) -> bool:
    """Whether `per_replica` finds all that may differ from one call to the next."""
    tf = module("tensorflow")
    return all(is_data(leaf) or isinstance(leaf, tf.Variable) or not _varies(leaf) for leaf in tf.nest.flatten(data))


def _varies(leaf: Any) -> bool:
    tf = module("tensorflow")
    return bool(tf.is_tensor(leaf) or isinstance(leaf, (tf.distribute.DistributedValues, module("numpy").ndarray)))


def _first(leaf: Any) -> Any:
    tf = module("tensorflow")
    is_spread = isinstance(leaf, tf.distribute.DistributedValues) and not isinstance(leaf, tf.Variable)
    return leaf.values[0] if is_spread else leaf


def batched_tensors(data: Any) -> list[Any]:
    """On torch."""
    return list(filter(_is_batched, module("keras").tree.flatten(data)))


def with_arrays(data: Any, arrays: Sequence[Any]) -> Any:
    """The inverse of `batched_tensors`."""
    tree, rest = module("keras").tree, iter(arrays)
    leaves = [leaf.new_tensor(next(rest)) if _is_batched(leaf) else leaf for leaf in tree.flatten(data)]
    return tree.pack_sequence_as(data, leaves)


def _is_batched(leaf: Any) -> bool:
    return bool(module("torch").is_tensor(leaf) and leaf.dim())
