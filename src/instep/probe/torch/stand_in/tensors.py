"""Tensors, modules, checkpoints, autocast and optimizers that are asked onto a GPU."""

from __future__ import annotations

import functools
import linecache
import re
import sys
from typing import Any

import torch

from instep.probe.hooks import wrap
from instep.probe.sandbox import redirect
from instep.probe.torch.patches import patch
from instep.probe.torch.stand_in.devices import CPU, Device, is_the_scripts, note, on_cpu

_SHAPED = ["empty", "full", "ones", "zeros", "rand", "randn", "randint"]
_FACTORIES = [*_SHAPED, *(f"{name}_like" for name in _SHAPED)]
_FACTORIES += ["arange", "range", "linspace", "logspace", "eye", "randperm", "normal", "tril_indices", "triu_indices"]
_FACTORIES += ["tensor", "as_tensor", "asarray", "scalar_tensor", "empty_strided", "empty_permuted"]
_FACTORIES += [f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")]
_FACTORIES += [f"sparse_{name}_tensor" for name in ("coo", "csr", "csc", "bsr", "bsc", "compressed")]
_METHODS = ["new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros"]
_TYPED = ["Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"]
_DEVICE_FROM_A_VALUE = re.compile(r"""\.device\(\s*(?!f?["'])""")


def _factory(original: Any) -> Any:
    def make(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            if "device" in kwargs:
                kwargs["device"] = on_cpu(kwargs["device"])
            if "pin_memory" in kwargs:
                del kwargs["pin_memory"]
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


def _number_devices() -> None:
    """A build without CUDA refuses `torch.device(0)`, and the class can't be patched or, for torch's sake, replaced.

    So it is served by the module's `__getattr__`, and only a line of the script that may pass a number gets another.
    """

    def numbered(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original("cuda", args[0]) if len(args) == 1 and type(args[0]) is int else original(*args, **kwargs)

    @functools.cache
    def may_pass_a_number(filename: str, line: int) -> bool:
        return bool(_DEVICE_FROM_A_VALUE.search(linecache.getline(filename, line)))

    lenient, fallback = redirect.class_like(Device, numbered), torch.__getattr__

    def find(name: str) -> Any:
        if name != "device":
            return fallback(name)
        caller = sys._getframe(1)
        ours = is_the_scripts(caller) and may_pass_a_number(caller.f_code.co_filename, caller.f_lineno)
        return lenient if ours else Device

    torch.__getattr__ = find
    del torch.device


def install() -> None:
    from torch.utils import _device as contexts

    contexts._device_constructors()  # cached from now on: `with torch.device(...)` must know the originals
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _METHODS), (torch.fft, ["fftfreq", "rfftfreq"])):
        for name in names:
            patch(owner, name, _factory)
    for owner in (torch.Tensor, torch.nn.Module, torch.nn.utils.rnn.PackedSequence):
        patch(owner, "to", _mover)
    for owner in (torch.Tensor, torch.UntypedStorage, torch.TypedStorage):
        patch(owner, "cuda", _stay)
    patch(torch.Tensor, "pin_memory", _stay)
    patch(torch.Tensor, "record_stream", lambda _: lambda *_, **__: None)
    patch(torch.amp.autocast_mode.autocast, "__init__", _autocast)
    for name in _TYPED:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    wrap(torch.Tensor, "type", redirect.replacing(1, "dtype", _cpu_type))
    wrap(torch, "set_default_tensor_type", redirect.replacing(0, "t", _cpu_type))
    wrap(contexts.DeviceContext, "__init__", _device(1, "device"))
    wrap(torch.amp.GradScaler, "__init__", _scaler)
    wrap(torch.optim.Optimizer, "add_param_group", _optimizer_group)
    for owner in (torch, torch.jit):
        wrap(owner, "load", redirect.replacing(1, "map_location", _map_location))
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, saved_on: storage if on_cpu(saved_on) != saved_on else None
    )
    redirect.patch("safetensors:safe_open", _device(2, "device"))
    _stand_in_for_generators()
    if not torch.backends.cuda.is_built():
        _number_devices()


def _stand_in_for_generators() -> None:
    original = torch.Generator

    class Kind(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __call__(cls, device: Any = CPU) -> Any:
            return original(on_cpu(device))

    torch.Generator = Kind("Generator", (original,), {"__module__": "torch"})
