"""Tensors, modules, checkpoints, autocast and optimizers that are asked onto a GPU."""

from __future__ import annotations

import functools
import linecache
import re
import sys
from typing import Any

import torch

from instep.probe.hooks import when_imported
from instep.probe.sandbox import redirect
from instep.probe.torch.stand_in.devices import is_the_scripts, note, on_cpu, substitute, wrap

_SHAPED = ["empty", "full", "ones", "zeros", "rand", "randn", "randint"]
_FACTORIES = [*_SHAPED, *(f"{name}_like" for name in _SHAPED)]
_FACTORIES += ["arange", "range", "linspace", "logspace", "eye", "randperm", "normal", "tril_indices", "triu_indices"]
_FACTORIES += ["tensor", "as_tensor", "asarray", "scalar_tensor", "empty_strided", "empty_permuted"]
_FACTORIES += [f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")]
_FACTORIES += [f"sparse_{name}_tensor" for name in ("coo", "csr", "csc", "bsr", "bsc", "compressed")]
_METHODS = ["new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros"]
_TYPED = ["Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"]
_NEEDS_A_STAND_IN = {"device": r"""\.device\((?!f?["'])""", "Generator": r"\.Generator\((?!\))"}


def _factory(original: Any) -> Any:
    def make(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            if "device" in kwargs:
                kwargs["device"] = on_cpu(kwargs["device"])
            kwargs.pop("pin_memory", None)
        return original(*args, **kwargs)

    return make


def _mover(original: Any) -> Any:
    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (on_cpu(args[0]), *args[1:])
        elif "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        return original(self, *args, **kwargs)

    return to


def _stay(_: Any) -> Any:
    def stay(self: Any, *args: Any, **kwargs: Any) -> Any:
        note()
        return self

    return stay


def _cpu_type(name: Any, *_: Any) -> Any:
    return name.replace("torch.cuda.", "torch.") if isinstance(name, str) else name


def _device(position: int, name: str) -> Any:
    return redirect.replacing(position, name, lambda device, *_: on_cpu(device))


def _autocast(original: Any) -> Any:
    def start(self: Any, device_type: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if isinstance(device_type, str) and device_type.startswith("cuda"):
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        original(self, device_type, dtype, *args, **kwargs)

    return start


def _scaler(original: Any, scaler: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
    original(scaler, on_cpu(device), *args, **kwargs)


def _map_location(location: Any, *_: Any) -> Any:
    if isinstance(location, dict):
        return {saved: on_cpu(wanted) for saved, wanted in location.items()}
    return on_cpu(location)


def _optimizer_group(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if optimizer.param_groups[-1].get("capturable"):  # only CUDA graphs need it
        optimizer.param_groups[-1]["capturable"] = False


def _numbered(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A build without CUDA refuses `torch.device(0)`."""
    return original("cuda", args[0]) if len(args) == 1 and type(args[0]) is int else original(*args, **kwargs)


def _stand_in_for_classes() -> None:
    """These classes can't be patched, and torch tests for them by identity, so they can't be replaced either.

    The module's `__getattr__` serves them, and only a line of the script that may need a stand-in gets one.
    """
    real = {name: getattr(torch, name) for name in _NEEDS_A_STAND_IN}
    arounds = {"device": _numbered, "Generator": _device(0, "device")}
    stand_ins = {name: redirect.class_like(real[name], around) for name, around in arounds.items()}
    fallback = torch.__getattr__

    @functools.cache
    def needed(name: str, filename: str, line: int) -> bool:
        return bool(re.search(_NEEDS_A_STAND_IN[name], linecache.getline(filename, line)))

    def find(name: str) -> Any:
        if name not in real:
            return fallback(name)
        caller = sys._getframe(1)
        return (
            stand_ins if is_the_scripts(caller) and needed(name, caller.f_code.co_filename, caller.f_lineno) else real
        )[name]

    torch.__getattr__ = find
    for name in real:
        delattr(torch, name)


def install() -> None:
    from torch.utils import _device as contexts

    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _METHODS), (torch.fft, ["fftfreq", "rfftfreq"])):
        for name in names:
            substitute(owner, name, _factory)
    for owner in (torch.Tensor, torch.nn.Module, torch.nn.utils.rnn.PackedSequence):
        substitute(owner, "to", _mover)
    for owner in (torch.Tensor, torch.UntypedStorage, torch.TypedStorage):
        substitute(owner, "cuda", _stay)
    when_imported(
        "torch._subclasses.functional_tensor", lambda module: substitute(module.FunctionalTensor, "cuda", _stay)
    )
    substitute(torch.Tensor, "pin_memory", _stay)
    substitute(torch.Tensor, "record_stream", lambda _: lambda *_, **__: None)
    substitute(torch.amp.autocast_mode.autocast, "__init__", _autocast)
    for name in _TYPED:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    wrap(torch.Tensor, "type", redirect.replacing(1, "dtype", _cpu_type))
    wrap(torch, "set_default_tensor_type", redirect.replacing(0, "t", _cpu_type))
    wrap(contexts.DeviceContext, "__init__", _device(1, "device"))
    wrap(torch.random, "fork_rng", redirect.replacing(0, "devices", lambda *_: []))
    wrap(torch.amp.GradScaler, "__init__", _scaler)
    wrap(torch.optim.Optimizer, "add_param_group", _optimizer_group)
    for owner in (torch, torch.jit):
        wrap(owner, "load", redirect.replacing(1, "map_location", _map_location))
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, saved_on: storage if on_cpu(saved_on) != saved_on else None
    )
    redirect.patch("safetensors:safe_open", _device(2, "device"))
    _stand_in_for_classes()
