"""Names for the script's variables, and which of them are running state."""

from __future__ import annotations

from typing import Any

from instep.probe.session import Session


class Variables:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._names: dict[int, str] = {}
        self._named: list[Any] = []  # keeps their ids from being reused
        self.buffers: list[Any] = []

    def name_of(self, variable: Any, *, weight: bool = True) -> str:
        key, names = id(inner(variable)), self._names
        if key not in names:
            own = variable.path if hasattr(variable, "path") else inner(variable).name.partition(":")[0]
            plan = self._session.reference
            name = self._candidates(own, list(variable.shape), plan.weights if weight else plan.buffers)
            taken = set(names.values())
            names[key] = next(n for n in (name, *(f"{name}#{i}" for i in range(2, len(taken) + 3))) if n not in taken)
            self._named.append(variable)
        return names[key]

    def named_buffers(self) -> dict[str, Any]:
        return {self.name_of(variable, weight=False): variable for variable in self.buffers}

    def _candidates(self, name: str, shape: list[int], theirs: dict[str, list[int]]) -> str:
        """Another script, or the other Keras, may name the model otherwise: then tensors pair by order and shape."""
        if name in theirs:
            return name
        unused = next((other for other in theirs if other not in self._names.values()), None)
        return unused if unused and theirs[unused] == shape else name


def inner(variable: Any) -> Any:
    """The back end's variable inside a Keras 3 one, and the whole of which a replica's copy is part."""
    if hasattr(variable, "path"):
        return variable.value
    holder = getattr(variable, "_distributed_container", None)
    return holder() if holder else variable


def copy_on(variable: Any, place: int) -> Any:
    """One replica's own copy, on TensorFlow. Reading or writing the whole could be a collective."""
    copies = getattr(inner(variable), "values", None) or [inner(variable)]
    return copies[place % len(copies)]
