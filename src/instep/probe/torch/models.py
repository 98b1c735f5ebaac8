"""The script's models: when they are called, and what their tensors are named."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from instep.probe import frames, recorder
from instep.probe.hooks import when_imported, wrap

_WRAPPED_AS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}

_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_named: dict[int, tuple[torch.Tensor, str, str]] = {}  # by id: the tensor, its name, its model's prefix
_buffers: dict[tuple[int, str], tuple[nn.Module, str]] = {}  # by owner and attribute, as scripts rebind buffers
_adopted: set[int] = set()
_roots: dict[int, str] = {}  # each model's prefix
_plain_call = nn.Module._call_impl
_listener: Callable[[nn.Module, Any], None] | None = None


def install() -> None:
    def track(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            _modules[id(module)] = module
        original(module, *args, **kwargs)

    wrap(nn.Module, "__init__", track)
    wrap(nn.Module, "__setstate__", track)
    when_imported("torch._dynamo", _hide_from_the_compiler)


def listen(listener: Callable[[nn.Module, Any], None] | None) -> None:
    """Calls the listener before each outermost call of a model; None ends that."""
    global _listener
    _listener = listener
    nn.Module._call_impl = _outermost_call if listener else _plain_call


def _outermost_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return _plain_call(module, *args, **kwargs)
    if _listener is None or not _notify(module, (args, kwargs)):
        return _plain_call(module, *args, **kwargs)
    # Stepping aside makes the inner calls free, and leaves nothing for torch.compile to trace.
    nn.Module._call_impl = _plain_call
    try:
        return _plain_call(module, *args, **kwargs)
    finally:
        listen(_listener)


def _notify(module: nn.Module, inputs: Any) -> bool:
    is_model = threading.current_thread() is threading.main_thread() and next(module.parameters(), None) is not None
    if is_model and _listener:
        _listener(module, inputs)
    return is_model


def _hide_from_the_compiler(dynamo: Any) -> None:
    global _notify
    dynamo.eval_frame.skip_code(_outermost_call.__code__)
    _notify = dynamo.disable(_notify)


def adopt(module: nn.Module) -> None:
    """Names the tensors of the whole model that the module is part of."""
    if id(module) not in _adopted:
        _adopted.add(id(module))
        _name(_root(module, _parents()))


def name_of(tensor: torch.Tensor) -> str | None:
    return _named[id(tensor)][1] if id(tensor) in _named else None


def owners(tensors: Iterable[torch.Tensor]) -> list[nn.Module]:
    """The models that these tensors are parameters of."""
    wanted = {id(tensor) for tensor in tensors}
    if not wanted:
        return []
    parents = _parents()
    direct = (m for m in list(_modules.values()) if wanted & set(map(id, vars(m).get("_parameters", {}).values())))
    return list({id(root): root for root in (_root(module, parents) for module in direct)}.values())


def name_all(tensors: Iterable[torch.Tensor]) -> None:
    """Names the models that own these tensors, where no call has led to them."""
    for root in owners(tensor for tensor in tensors if id(tensor) not in _named):
        _name(root)


def parameters() -> dict[str, torch.Tensor]:
    return {name: tensor for tensor, name, _ in _named.values()}


def buffers() -> dict[str, torch.Tensor]:
    found = {name: owner._buffers.get(attribute) for (_, attribute), (owner, name) in _buffers.items()}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def batchnorm_buffers() -> list[str]:
    return [name for owner, name in _buffers.values() if isinstance(owner, nn.modules.batchnorm._NormBase)]


def instancenorm_buffers() -> list[str]:
    return [name for owner, name in _buffers.values() if keeps_instance_statistics(owner)]


def keeps_instance_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.instancenorm._InstanceNorm) and module.track_running_stats


def _parents() -> dict[int, nn.Module]:
    return {id(child): module for module in list(_modules.values()) for child in _children(module).values()}


def _children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in vars(module).get("_modules", {}).items() if child is not None}


def _root(module: nn.Module, parents: dict[int, nn.Module]) -> nn.Module:
    seen = {id(module)}
    while id(module) in parents and id(parents[id(module)]) not in seen:
        module = parents[id(module)]
        seen.add(id(module))
    return module


def _walk(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(module) not in seen:
        seen.add(id(module))
        yield path, module
        is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        for name, child in _children(module).items():
            yield from _walk(child, path if is_wrapper or name in _WRAPPED_AS else f"{path}{name}.", seen)


def _name(root: nn.Module) -> None:
    walked = list(_walk(root, "", set()))
    own: dict[int, tuple[torch.Tensor, str]] = {}
    for path, module in walked:
        for name, tensor in module._parameters.items():
            if tensor is not None:
                own.setdefault(id(tensor), (tensor, path + name))
    prefix = next((_named[key][2] for key in own if key in _named), None)
    if prefix is None:
        taken = set(parameters())
        clash = id(root) not in _roots and any(name in taken for _, name in own.values())
        prefix = _label(walked, taken) if clash else _roots.get(id(root), "")
    _roots[id(root)] = prefix
    as_candidate = _candidates_names([(prefix + name, _shape(tensor)) for tensor, name in own.values()], "weights")
    for key, (tensor, name) in own.items():
        _named.setdefault(key, (tensor, as_candidate.get(prefix + name, prefix + name), prefix))
    held = [(m, key, prefix + path + key) for path, m in walked for key, t in m._buffers.items() if t is not None]
    as_candidate = _candidates_names([(name, _shape(m._buffers[key])) for m, key, name in held], "buffers")
    for module, key, name in held:
        _buffers.setdefault((id(module), key), (module, as_candidate.get(name, name)))


def _shape(tensor: torch.Tensor) -> list[int]:
    """A lazy module's tensors have none before its first call."""
    return [] if nn.parameter.is_lazy(tensor) else list(tensor.shape)


def _label(walked: list[tuple[str, nn.Module]], taken: set[str]) -> str:
    """A prefix for a second model whose names clash with the first's: the script's variable for it, or its class."""
    cores = [module for path, module in walked if not path]
    variables = (item for frame in frames.users_frames(sys._getframe()) for item in frame.f_locals.items())
    known = [name for name, value in variables if name != "self" and any(value is core for core in cores)]
    label = min(known, key=len, default=type(cores[-1]).__name__)
    while any(name.startswith(f"{label}.") for name in taken):
        label += "_"
    return f"{label}."


def _candidates_names(own: list[tuple[str, list[int]]], kind: str) -> dict[str, str]:
    """A refactored reference takes the candidate's names, as they seed the pins: the next unused of each shape."""
    theirs: dict[str, list[int]] = recorder.current().guide.get(kind, {})
    if all(name in theirs for name, _ in own):
        return {}
    used = {*parameters(), *buffers()}
    free = [(name, shape) for name, shape in theirs.items() if name not in used][: len(own)]
    if [shape for _, shape in free] != [shape for _, shape in own]:
        return {}
    return {name: other for (name, _), (other, _) in zip(own, free, strict=True)}
