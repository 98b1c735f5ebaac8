"""What an optimizer was told, on any back end."""

from __future__ import annotations

from typing import Any

_NUMBERS = ("momentum", "nesterov", "beta_1", "beta_2", "rho", "epsilon", "weight_decay")


def describe(optimizer: Any) -> tuple[str, dict[str, list[float]]]:
    values = {name: vars(optimizer).get(name) for name in _NUMBERS}
    return type(optimizer).__name__, {name: [float(v)] for name, v in values.items() if isinstance(v, (int, float))}


def accumulates(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "gradient_accumulation_steps", None))


def clips(optimizer: Any) -> bool:
    return any(getattr(optimizer, name, None) for name in ("clipnorm", "clipvalue", "global_clipnorm"))
