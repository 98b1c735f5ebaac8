"""Finds the moment at which an optimizer is built and has changed nothing yet, and the state that it has then."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from instep.probe.keras.patches import module, wrap


def intercept(package: Any, before: Callable[[Any, list[Any]], None]) -> None:
    """`before(optimizer, weights)` is called ahead of each update. In a graph, that is when it is traced."""

    def apply(original: Any, optimizer: Any, gradients: Any, weights: Any) -> Any:
        before(optimizer, list(weights))
        return original(optimizer, gradients, weights)

    def decay(original: Any, optimizer: Any, weights: Any) -> Any:
        before(optimizer, list(weights))
        return original(optimizer, weights)

    def transform(original: Any, optimizer: Any, pairs: Any) -> Any:
        before(optimizer, [weight for _, weight in pairs])
        return original(optimizer, pairs)

    if package.__name__ == "keras":
        wrap(package.optimizers.Optimizer, "_backend_apply_gradients", apply)
    else:
        wrap(module("tf_keras.src.optimizers.optimizer").Optimizer, "_apply_weight_decay", decay)
        wrap(module("tf_keras.src.optimizers.legacy.optimizer_v2").OptimizerV2, "_transform_gradients", transform)


def rate_of(optimizer: Any) -> Any:
    return optimizer._decayed_lr("float32") if _is_legacy(optimizer) else optimizer.learning_rate


def state_of(optimizer: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """Its variables but the rate, each under "owner:entry"."""
    if _is_legacy(optimizer):  # it makes its slots in another order when it is restored
        state = {
            f"{name}:{slot}": variable
            for name, weight in weights.items()
            for slot, variable in optimizer._slots.get(_legacy_key(weight), {}).items()
        }
    else:
        apart = (optimizer._iterations, optimizer._learning_rate)
        state = {
            f"the optimizer:variables[{place}]": variable
            for place, variable in enumerate(optimizer.variables)
            if not any(variable is other for other in apart)
        }
    # Plain SGD's count acts through a schedule alone, and then the rate shows it.
    return {"the optimizer:iterations": optimizer._iterations, **state} if state else {}


def _is_legacy(optimizer: Any) -> bool:
    return hasattr(optimizer, "_decayed_lr")


def _legacy_key(weight: Any) -> Any:
    return module("tf_keras.src.optimizers.legacy.optimizer_v2")._var_key(weight)
