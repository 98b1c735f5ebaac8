"""Lightning and the Transformers Trainer, when the script tells them to use GPUs."""

from __future__ import annotations

from typing import Any

from instep.probe.sandbox.redirect import patch, replacing
from instep.probe.torch.stand_in.devices import note, on_cpu

_CONNECTORS = [
    "lightning.pytorch.trainer.connectors.accelerator_connector:_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector:_AcceleratorConnector",
    "lightning.fabric.connector:_Connector",
    "lightning_fabric.connector:_Connector",
]


def _lightning(original: Any, *args: Any, **kwargs: Any) -> Any:
    asked = kwargs.get("accelerator", "auto")
    if asked in ("gpu", "cuda") or type(asked).__name__ == "CUDAAccelerator":
        note()
        kwargs["accelerator"] = "cpu"
    elif asked == "auto":
        kwargs["accelerator"] = "cpu"  # and not Apple's GPU
    devices = kwargs.get("devices")
    if isinstance(devices, (list, tuple)):
        kwargs["devices"] = len(devices)
    return original(*args, **kwargs)


def _training_arguments(original: Any, arguments: Any) -> Any:
    if arguments.bf16 or arguments.fp16 or arguments.tf32 or arguments.ddp_backend == "nccl":
        note()
    arguments.use_cpu, arguments.tf32 = True, None
    if arguments.ddp_backend == "nccl":
        arguments.ddp_backend = "gloo"
    return original(arguments)


def _device_map(devices: Any, *_: Any) -> Any:
    return {name: on_cpu(device) for name, device in devices.items()} if isinstance(devices, dict) else on_cpu(devices)


def install() -> None:
    for connector in _CONNECTORS:
        patch(f"{connector}.__init__", _lightning)
    patch("transformers.training_args:TrainingArguments.__post_init__", _training_arguments)
    patch("transformers.modeling_utils:check_and_set_device_map", replacing(0, "device_map", _device_map))
