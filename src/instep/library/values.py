"""Numbers, arrays and tensors, alone or in nested collections, of whichever framework is loaded."""

from __future__ import annotations

import copy
import dataclasses
import importlib
import importlib.util
import numbers
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance`, for a class that can have instances only if the script has imported its module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_torch(value: Any) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_tensorflow(value: Any) -> bool:
    return is_instance(value, "tensorflow", "Tensor") or is_instance(value, "tensorflow", "Variable")


def is_numpy(value: Any) -> bool:
    return is_instance(value, "numpy", "ndarray") or is_instance(value, "numpy", "generic")


def is_numeric(value: Any) -> bool:
    if is_numpy(value):
        return bool(value.dtype.kind in "biufc")
    return isinstance(value, numbers.Number) or is_torch(value) or is_tensorflow(value)


def map_leaves(change: Callable[[Any], Any], data: Any) -> Any:
    """The same collections, of the same types, with every leaf changed."""
    if isinstance(data, Mapping):
        changed = copy.copy(data) if isinstance(data, MutableMapping) else {}
        for key, item in data.items():
            changed[key] = map_leaves(change, item)
        return changed
    if isinstance(data, (list, tuple)):
        items = [map_leaves(change, item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        twin = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(twin, field.name, map_leaves(change, getattr(data, field.name)))
        return twin
    return change(data)


def leaves(data: Any, path: str = "") -> list[tuple[str, Any]]:
    """Every leaf with its place, such as "['loss'][0]", in the order of `map_leaves`."""
    if isinstance(data, Mapping):
        parts = [(f"[{key!r}]", item) for key, item in data.items()]
    elif isinstance(data, (list, tuple)):
        parts = [(f"[{index}]", item) for index, item in enumerate(data)]
    elif dataclasses.is_dataclass(data) and not isinstance(data, type):
        parts = [(f".{field.name}", getattr(data, field.name)) for field in dataclasses.fields(data)]
    else:
        return [(path, data)]
    return [leaf for step, item in parts for leaf in leaves(item, path + step)]


def readable(value: Any) -> Any:
    """A Keras variable's value; anything else as it is."""
    return value.value if is_instance(value, "keras", "Variable") else value


def convert_to_numpy(data: Any) -> Any:
    """Numbers and tensors become NumPy arrays, in any nesting. Text, None and other objects stay as they are."""
    numpy = importlib.import_module("numpy")

    def convert(value: Any) -> Any:
        value = readable(value)
        if is_torch(value):
            lacking_in_numpy = value.is_floating_point() and value.itemsize <= 2 and str(value.dtype) != "torch.float16"
            return (value.float() if lacking_in_numpy else value).numpy(force=True)
        return numpy.asarray(value) if is_numeric(value) else value

    return map_leaves(convert, data)


def convert_to_tensor(data: Any, dtype: Any = None, device: Any = None) -> Any:
    """Numbers and arrays become tensors, in any nesting. Text, None and other objects stay as they are."""
    return to_framework(framework_for(data), data, dtype, device)


def framework_for(data: Any) -> str | None:
    """That of the tensors in `data`, or else the one that the script uses. None if none is installed."""
    if any(is_tensorflow(readable(value)) for _, value in leaves(data)):
        return "tensorflow"
    names = ("torch", "tensorflow")
    loaded = [name for name in names if name in sys.modules]
    return next(iter(loaded or [name for name in names if importlib.util.find_spec(name)]), None)


def to_framework(name: str | None, data: Any, dtype: Any = None, device: Any = None) -> Any:
    if name is None:
        raise ImportError("Making tensors needs torch or TensorFlow, and neither is installed.")
    framework = importlib.import_module(name)

    def convert(value: Any) -> Any:
        value = readable(value)
        if not is_numeric(value):
            return value
        if name == "tensorflow":
            tensor = framework.convert_to_tensor(convert_to_numpy(value) if is_torch(value) else value)
            return tensor if dtype is None else framework.cast(tensor, dtype)
        if is_instance(value, "numpy", "ndarray"):
            # A copy, as torch takes no array that is read-only, reversed or of the other byte order.
            value = value.astype(value.dtype.newbyteorder("="), order="C")
        return framework.as_tensor(value, dtype=dtype, device=device)

    return map_leaves(convert, data)
