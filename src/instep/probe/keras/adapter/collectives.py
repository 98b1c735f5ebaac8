"""Sees the collectives that come between a batch and its backward pass, and so may feed the loss."""

from __future__ import annotations

from typing import Any

from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.patches import call_back, local_replica, module, wrap
from instep.probe.session import Session

_OF_TORCH = ("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_to_all", "broadcast")


def follow_tensorflow(session: Session, replicas: Replicas) -> None:
    tf, library = module("tensorflow"), module("tensorflow.python.distribute.distribute_lib")

    def collective(original: Any, *args: Any, **kwargs: Any) -> Any:
        if replicas.in_step:
            call_back(replicas.local()[local_replica()].calls_a_collective, [])
            types = (leaf.dtype for leaf in tf.nest.flatten((args, kwargs)) if isinstance(leaf, tf.Tensor))
            if any(kind in (tf.float16, tf.bfloat16) for kind in types):
                session.facts.half_reduction = True
        return original(*args, **kwargs)

    wrap(library.ReplicaContextBase, "all_reduce", collective)
    wrap(library.ReplicaContext, "all_gather", collective)
    wrap(library.StrategyBase, "reduce", collective)  # within a merge_call
    wrap(library.Strategy, "gather", collective)


def follow_torch(replicas: Replicas) -> None:
    def collective(original: Any, *args: Any, **kwargs: Any) -> Any:
        if replicas.are_declared:
            replicas.local()[0].calls_a_collective()
        return original(*args, **kwargs)

    for name in _OF_TORCH:
        wrap(module("torch").distributed, name, collective, optional=True)
