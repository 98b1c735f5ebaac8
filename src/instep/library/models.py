"""The torch models behind an evaluation's target, and the state that they are in meanwhile."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from instep.library import torch_homes
from instep.library.values import is_instance


def models_of(target: Any) -> dict[str, Any]:
    """The models that a function, method or object names, by those names. A model gives itself, under ""."""
    if _is_model(target):
        return {"": target}
    if isinstance(target, functools.partial):
        named = {**{str(place): value for place, value in enumerate(target.args)}, **target.keywords}
        return {**models_of(target.func), **{name: value for name, value in named.items() if _is_model(value)}}
    if inspect.ismethod(target):
        return models_of(target.__self__)
    if inspect.isfunction(target):
        visible = inspect.getclosurevars(inspect.unwrap(target))
        defaults = {name: part.default for name, part in inspect.signature(target).parameters.items()}
        named = {**visible.globals, **visible.nonlocals, **defaults}
    else:
        named = getattr(target, "__dict__", {})
    return {name: value for name, value in named.items() if _is_model(value)}


def _is_model(value: Any) -> bool:
    kinds = [("torch.nn", "Module"), ("keras", "Layer"), ("tf_keras.layers", "Layer")]
    return any(is_instance(value, *kind) for kind in kinds)


def _modules(models: list[Any]) -> list[Any]:
    return [part for model in models if is_instance(model, "torch.nn", "Module") for part in model.modules()]


def are_sharded(models: list[Any]) -> bool:
    """Whether a forward pass needs every rank, because each holds only a part of the weights."""
    kinds = [(torch_homes.of_fsdp2(), "FSDPModule"), ("torch.distributed.fsdp", "FullyShardedDataParallel")]
    return any(is_instance(part, *kind) for part in _modules(models) for kind in kinds)


@contextlib.contextmanager
def evaluating(models: list[Any]) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each module has its own mode back."""
    modules = _modules(models)
    modes = [module.training for module in modules]
    with contextlib.ExitStack() as undo:
        if "torch" in sys.modules:
            undo.enter_context(sys.modules["torch"].no_grad())
        for module, mode in reversed(list(zip(modules, modes, strict=True))):
            undo.callback(module.train, mode)
        for module in modules:
            if module.training:
                module.eval()
            if is_instance(module, "torch.nn.parallel", "DistributedDataParallel"):
                # DDP would share rank 0's buffers in its first forward pass, which a rank with no batch never makes.
                if module.will_sync_module_buffers():
                    module._sync_buffers()
                module.require_forward_param_sync = False
            elif is_instance(module, torch_homes.of_fsdp2(), "FSDPModule"):
                undo.callback(module.reshard)  # the root stays whole until a backward pass, and none will come
        yield
