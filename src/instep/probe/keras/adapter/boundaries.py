"""Sees the tensors that enter and leave each layer in a training step, and the gradients that come back."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.events import Crossed
from instep.probe.keras.patches import call_back, local_replica, module, wrap
from instep.probe.session import Session

_See = Callable[[bool, Any], None]  # gets whether it is a gradient, and the values


class Boundaries:
    def __init__(self, session: Session, replicas: Replicas, package: Any) -> None:
        self._send, self._replicas = session.events.send, replicas
        self._on_torch = package.backend.backend() == "torch"
        self._tap = _tap_on_torch if self._on_torch else _tap_on_tensorflow
        self._thread = threading.local()  # each replica is traced in its own
        wrap(package.layers.Layer, "__call__", self._call)

    def _call(self, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer: list[str] = getattr(self._thread, "names", [])
        if not self._is_training(is_outermost=not outer):
            return original(layer, *args, **kwargs)
        name = f"{outer[-1]}/{layer.name}" if len(outer) > 1 else layer.name
        parent = outer[-1] if outer else None
        self._thread.names = [*outer, name]
        try:
            return self._cross(name, parent, True, original(layer, *self._cross(name, parent, False, args), **kwargs))
        finally:
            self._thread.names = outer

    def _is_training(self, *, is_outermost: bool) -> bool:
        if not self._replicas.are_declared:
            return False
        if self._on_torch:
            return bool(self._replicas.local()[0].batch and module("torch").is_grad_enabled())
        graph = module("tensorflow").compat.v1.get_default_graph()
        if is_outermost:
            self._thread.graph = graph
        # A loop's body or a branch has a graph of its own, which may run any number of times.
        is_recorded = module("tensorflow.python.eager.record").could_possibly_record()
        return bool(self._replicas.in_step and graph is self._thread.graph and is_recorded)

    def _cross(self, layer: str, parent: str | None, leaves: bool, tensors: Any) -> Any:
        replica = self._replicas.local()[0 if self._on_torch else local_replica()]
        places = itertools.count()

        def see(place: int, is_gradient: bool, values: Any) -> None:
            self._send(Crossed(replica, layer, parent, leaves, place, is_gradient, values))

        def tap(leaf: Any) -> Any:
            tapped = self._tap(leaf, functools.partial(see, next(places)))
            if tapped is not leaf and hasattr(leaf, "_keras_mask"):
                tapped._keras_mask = leaf._keras_mask
            return tapped

        tree = module("keras").tree if self._on_torch else module("tensorflow").nest
        return tree.map_structure(tap, tensors)


def _tap_on_torch(tensor: Any, see: _See) -> Any:
    if not module("torch").is_tensor(tensor) or tensor.is_meta or tensor.is_sparse or tensor.is_complex():
        return tensor
    see(False, tensor.detach().float().cpu().numpy())
    if tensor.requires_grad:
        tensor = tensor.clone()  # so that its gradient is this layer's share alone
        tensor.register_hook(lambda gradient: see(True, gradient.float().cpu().numpy()))
    return tensor


def _tap_on_tensorflow(tensor: Any, see: _See) -> Any:
    tf = module("tensorflow")
    if not isinstance(tensor, tf.Tensor) or not (tensor.dtype.is_floating or tensor.dtype.is_integer):
        return tensor
    call_back(functools.partial(see, False), [tf.cast(tensor, tf.float32)])

    def backward(gradient: Any) -> Any:
        call_back(functools.partial(see, True), [tf.cast(tf.convert_to_tensor(gradient), tf.float32)])
        return gradient

    return tf.custom_gradient(lambda x: (tf.identity(x), backward))(tensor) if tensor.dtype.is_floating else tensor
