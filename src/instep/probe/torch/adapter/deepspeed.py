"""DeepSpeed's ZeRO. Its optimizer steps on flat buffers, which hold this rank's range of each weight."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from instep.probe.hooks import wrap_once_imported
from instep.probe.session import Session
from instep.probe.torch.adapter.holdings import Holdings, Weight
from instep.probe.torch.adapter.loop import Loop
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.events import Clipping, EngineBackward, EngineStepped
from instep.probe.torch.placements import Placement

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_ZERO_1_AND_2 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
_ZERO_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"

# A weight of the model's, the optimizer's buffer for it, its range there, and that range's place in the weight.
_Fragment = tuple[Any, torch.Tensor, slice, Placement]


class DeepSpeed:
    def __init__(self, session: Session, models: Models, holdings: Holdings, loop: Loop) -> None:
        self._session, self._models, self._holdings, self._loop = session, models, holdings, loop
        self._fragments: dict[int, list[_Fragment]] = {}  # by the id of a buffer, or of a weight
        holdings.unpackers.append(self._unpack)
        wrap_once_imported(f"{_ENGINE}.__init__", self._make)
        wrap_once_imported(f"{_ENGINE}.backward", self._backward)
        wrap_once_imported(f"{_ENGINE}._take_model_step", self._step)
        wrap_once_imported(f"{_ENGINE}.clip_fp32_gradients", self._clip_the_models)
        wrap_once_imported(f"{_ZERO_1_AND_2}.unscale_and_clip_grads", self._clip_a_buffer)
        wrap_once_imported(f"{_ZERO_3}.unscale_and_clip_grads", self._clip_a_buffer)

    def _make(self, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        if (optimizer := engine.optimizer) is None or not hasattr(engine, "basic_optimizer"):
            return
        self._session.facts.engine = "DeepSpeed"
        if hasattr(optimizer, "single_partition_of_fp32_groups") and not getattr(engine, "zenflow", False):
            fragments = list(_of_stages_1_and_2(optimizer))
        elif hasattr(optimizer, "fp32_partitioned_groups_flat") and not optimizer.swap_optimizer:
            fragments = list(_of_stage_3(optimizer))
        else:
            fragments = []
            if optimizer is not engine.basic_optimizer and hasattr(optimizer, "step"):
                self._session.unsupported(f"DeepSpeed's {type(optimizer).__name__}, as it is set up here")
        if engine.pipeline_parallelism:
            self._session.unsupported("DeepSpeed's pipeline engine")
        for fragment in fragments:
            for tensor in fragment[:2]:
                self._fragments.setdefault(id(tensor), []).append(fragment)

    def _backward(self, original: Any, engine: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("scale_wrt_gas", args[1] if args[1:] else True):
            self._session.events.send(EngineBackward(loss, engine.gradient_accumulation_steps()))
        return original(engine, loss, *args, **kwargs)

    def _step(self, original: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
        with self._loop.one_step(engine.basic_optimizer):
            original(engine, *args, **kwargs)
        if self._session.events.is_heard(EngineStepped) and engine.zero_optimization():
            self._session.events.send(EngineStepped(engine.get_global_grad_norm(), engine.gradient_clipping()))

    def _clip_the_models(self, original: Any, engine: Any) -> Any:
        self._session.events.send(Clipping(list(engine.module.parameters())))
        return original(engine)

    def _clip_a_buffer(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Only the buffer whose turn it is has a gradient."""
        if optimizer.clip_grad > 0 and optimizer.loss_scale == 1:
            buffers = getattr(optimizer, "single_partition_of_fp32_groups", None)
            self._session.events.send(Clipping(buffers or optimizer.fp32_partitioned_groups_flat))
        return original(optimizer, *args, **kwargs)

    def _unpack(self, tensor: Any) -> list[Weight] | None:
        if id(tensor) in self._fragments:
            fragments = self._fragments[id(tensor)]
            self._models.name_all(fragment[0] for fragment in fragments)
            return list(map(self._trained, fragments))
        return [self._models_own(tensor)] if hasattr(tensor, "ds_tensor") else None

    def _trained(self, fragment: _Fragment) -> Weight:
        weight, buffer, span, placement = fragment
        own = self._models_own(weight)
        return replace(self._holdings.weight(own.name, buffer, placement, span), copy=own)

    def _models_own(self, weight: Any) -> Weight:
        name = self._models.name_of(weight) or f"engine.{list(self._fragments).index(id(weight))}"
        if not hasattr(weight, "ds_tensor"):
            return self._holdings.weight(name, weight, None)
        count, placement = _partition(weight)
        return self._holdings.weight(name, weight, placement, None, functools.partial(_first, weight, count))


def _of_stages_1_and_2(optimizer: Any) -> Iterator[_Fragment]:
    """A group's weights lie end to end, and are cut into a range for each rank."""
    for number, buffer in enumerate(optimizer.single_partition_of_fp32_groups):
        groups = (optimizer.real_dp_process_group[number],)
        for weight in optimizer.bit16_groups[number]:
            if (mapping := weight._hp_mapping) is None:
                yield weight, buffer, slice(0), Placement.flat(weight.shape, 0, groups)
                continue
            at, first = mapping.hp_fragment_address, mapping.lp_fragment_address.start
            yield weight, buffer, slice(at.start, at.start + at.numel), Placement.flat(weight.shape, first, groups)


def _of_stage_3(optimizer: Any) -> Iterator[_Fragment]:
    """Each weight is padded and cut by itself, and a rank's ranges lie end to end."""
    for weights, buffer in zip(optimizer.fp16_groups, optimizer.fp32_partitioned_groups_flat, strict=True):
        start = 0
        for weight in weights:
            count, placement = _partition(weight)
            yield weight, buffer, slice(start, start + count), placement
            start += weight.partition_numel()


def _partition(weight: Any) -> tuple[int, Placement]:
    """How many of its elements this rank has under stage 3, without the padding."""
    size, group = weight.partition_numel(), weight.ds_process_group
    first = dist.get_rank(group) * size
    return max(0, min(size, weight.ds_numel - first)), Placement.flat(weight.ds_shape, first, (group,))


def _first(weight: Any, count: int) -> torch.Tensor:
    return weight.ds_tensor.data[:count]
