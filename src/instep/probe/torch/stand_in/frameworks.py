"""Lightning, Ignite, DeepSpeed and the Transformers Trainer, when the script tells them to use GPUs."""

from __future__ import annotations

import os
from typing import Any

from instep.probe.sandbox.redirect import patch, replacing
from instep.probe.torch.stand_in.devices import note, on_cpu
from instep.records.facts import Applied

_ON_THE_CPU = "ACCELERATE_USE_CPU"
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
    arguments.use_cpu, arguments.tf32 = not arguments.deepspeed, None
    if arguments.deepspeed:
        os.environ.pop(_ON_THE_CPU, None)
    if arguments.ddp_backend == "nccl":
        arguments.ddp_backend = "gloo"
    return original(arguments)


def _accelerate(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Told to use the CPU, it leaves DeepSpeed out, which finds the CPU by itself. Its FSDP needs a GPU."""
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        os.environ.pop(_ON_THE_CPU, None)
    elif os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        note(Applied.DDP_FOR_FSDP)
    return original(*args, **kwargs)


def _accelerates_backend(original: Any, state: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
    """Or it would take each of DeepSpeed's ranks for the only one."""
    return original(state, True, *args, **kwargs)


def _device_map(devices: Any, *_: Any) -> Any:
    return {name: on_cpu(device) for name, device in devices.items()} if isinstance(devices, dict) else on_cpu(devices)


def _backend(name: Any, *_: Any) -> Any:
    if name != "nccl":
        return name
    note(Applied.GLOO_FOR_NCCL)
    return "gloo"


def _torchs_adam(original: Any, engine: Any, parameters: Any) -> Any:
    """DeepSpeed would compile its own for the CPU, in each training."""
    if engine.optimizer_name() in ("adam", "adamw"):
        engine._config.optimizer_params = {**(engine.optimizer_params() or {}), "torch_adam": True}
    return original(engine, parameters)


def install() -> None:
    patch("ignite.distributed.launcher:Parallel.__init__", replacing(1, "backend", _backend))
    for name in ("initialize", "spawn"):
        patch(f"ignite.distributed.utils:{name}", replacing(0, "backend", _backend))
    for connector in _CONNECTORS:
        patch(f"{connector}.__init__", _lightning)
    patch("deepspeed.comm.torch:build_shm_op", lambda original: None)  # which it would compile too; gloo does
    patch("deepspeed.runtime.engine:DeepSpeedEngine._configure_basic_optimizer", _torchs_adam)
    patch("accelerate.state:AcceleratorState.__init__", _accelerate)
    patch("accelerate.state:PartialState._prepare_backend", _accelerates_backend)
    patch("transformers.training_args:TrainingArguments.__post_init__", _training_arguments)
    patch("transformers.training_args:is_torch_bf16_gpu_available", lambda original: True)
    patch("transformers.modeling_utils:check_and_set_device_map", replacing(0, "device_map", _device_map))
