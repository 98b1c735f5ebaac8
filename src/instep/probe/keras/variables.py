"""Names for the script's variables, and which of them are running state."""

from __future__ import annotations

from typing import Any

from instep.probe import recorder

_names: dict[int, str] = {}
_named: list[Any] = []  # keeps their ids from being reused
buffers: list[Any] = []


def inner(variable: Any) -> Any:
    """The back end's variable inside a Keras 3 one, and the whole of which a replica's copy is part."""
    if hasattr(variable, "path"):
        return variable.value
    holder = getattr(variable, "_distributed_container", None)
    return holder() if holder else variable


def name_of(variable: Any, *, weight: bool = True) -> str:
    key = id(inner(variable))
    if key not in _names:
        own = variable.path if hasattr(variable, "path") else inner(variable).name.partition(":")[0]
        name = _candidates(own, list(variable.shape), "weights" if weight else "buffers")
        taken = set(_names.values())
        _names[key] = next(n for n in (name, *(f"{name}#{i}" for i in range(2, len(taken) + 3))) if n not in taken)
        _named.append(variable)
    return _names[key]


def _candidates(name: str, shape: list[int], kind: str) -> str:
    """Another script, or the other Keras, may name the same model otherwise: then tensors pair by order and shape."""
    theirs: dict[str, list[int]] = recorder.current().guide.get(kind, {})
    if name in theirs:
        return name
    unused = next((other for other in theirs if other not in _names.values()), None)
    return unused if unused and theirs[unused] == shape else name


def named_buffers() -> dict[str, Any]:
    return {name_of(variable, weight=False): variable for variable in buffers}
