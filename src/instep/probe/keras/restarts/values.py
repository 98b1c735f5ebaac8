"""Gets at the values of tensors and variables, in a graph or outside, on either back end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from instep.probe.keras.adapter.variables import copy_on
from instep.probe.keras.patches import call_back, local_replica, module


def on_torch(package: Any) -> bool:
    return bool(package.backend.backend() == "torch")


def place(package: Any) -> int:
    """Which of this process's replicas the calling code runs for."""
    return 0 if on_torch(package) else local_replica()


def read(package: Any, variable: Any) -> Any:
    """What the calling replica's copy holds at this point of the program."""
    if on_torch(package):
        return variable.value.detach().clone()
    return module("tensorflow").identity(copy_on(variable, local_replica()))


def fetch(package: Any, function: Callable[..., None], tensors: Sequence[Any]) -> None:
    """Has `function` called with the tensors as arrays, each time that this point of the program runs."""
    if on_torch(package):
        function(*map(as_array, tensors))
    else:
        call_back(function, tensors)


def as_array(tensor: Any) -> Any:
    if hasattr(tensor, "detach"):
        return module("keras").ops.convert_to_numpy(tensor)
    return np.asarray(tensor)


def is_tensor(leaf: Any) -> bool:
    """Not Keras's symbolic kind, with which a model is put together."""
    tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if torch and isinstance(leaf, torch.Tensor):
        return not leaf.is_meta
    if tf and isinstance(leaf, tf.Tensor):
        return leaf.dtype not in (tf.variant, tf.resource)
    return isinstance(leaf, np.ndarray)


def leaves(package: Any, structure: Any) -> list[Any]:
    """Ragged and sparse tensors are taken apart."""
    if on_torch(package):
        return list(package.tree.flatten(structure))
    return list(module("tensorflow").nest.flatten(structure, expand_composites=True))


def with_tensors(package: Any, structure: Any, arrays: Sequence[Any]) -> Any:
    """The structure, with these values in place of its tensors."""
    convert = package.ops.convert_to_tensor if on_torch(package) else module("tensorflow").convert_to_tensor
    remaining = iter(arrays)
    filled = [convert(next(remaining)) if is_tensor(leaf) else leaf for leaf in leaves(package, structure)]
    if on_torch(package):
        return package.tree.pack_sequence_as(structure, filled)
    return module("tensorflow").nest.pack_sequence_as(structure, filled, expand_composites=True)
