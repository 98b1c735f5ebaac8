"""Finds a batch's tensors in what a back end passes around."""

from __future__ import annotations

from typing import Any

from instep.probe.keras.patches import module


def per_replica(strategy: Any, data: Any, count: int) -> list[list[Any]]:
    """Each of the `count` local replicas' dense tensors that have a batch dimension."""
    values = [
        strategy.experimental_local_results(leaf) for leaf in module("tensorflow").nest.flatten(data) if is_data(leaf)
    ]
    return [[value[place % len(value)] for value in values] for place in range(count)]


def is_data(leaf: Any) -> bool:
    tf = module("tensorflow")
    if isinstance(leaf, tf.distribute.DistributedValues) and not isinstance(leaf, tf.Variable):
        leaf = leaf.values[0]
    return isinstance(leaf, tf.Tensor) and bool(leaf.shape.rank) and leaf.dtype not in (tf.variant, tf.resource)


def batched_tensors(data: Any) -> list[Any]:
    """On torch."""
    return [leaf for leaf in module("keras").tree.flatten(data) if module("torch").is_tensor(leaf) and leaf.dim()]
