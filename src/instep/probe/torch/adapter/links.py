"""Sees which ranks compute one model together: those between which its activations travel."""

from __future__ import annotations

import functools
import inspect
import math
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from instep.library import torch_homes
from instep.probe import frames
from instep.probe.hooks import when_imported, wrap, wrap_once_imported
from instep.probe.session import Session
from instep.probe.torch import fingerprints
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.compilers import is_real
from instep.probe.torch.events import Backward, Forward, TrialsEnded, Updated
from instep.probe.torch.sketches import glance
from instep.records.facts import Applied, LinkKind, including

_STEPS = 2  # that are watched. The second is the first with pinned weights, which differ between shards
_KINDS: dict[str, LinkKind] = {"all_reduce": "sums", "all_to_all": "exchanges"}
_KINDS |= {"all_gather": "gathers", "reduce_scatter": "gathers"}  # by the beginning of a collective's name
_AXES_OF_KEYS = {"gathers": 3, "exchanges": 4}  # at least. Negatives have two, and the tokens for experts up to three
_SUFFIXES = ("", "_single", "_tensor", "_into_tensor")
_INPUTS = ("input", "input_tensor", "input_list", "input_tensor_list", "tensor", "self")
# These move weights and their gradients, from within a model's passes.
_SHARDERS = ("torch/distributed/fsdp", "torch/distributed/_composable/fsdp", "deepspeed/runtime/zero")
_FORWARD = nn.Module._call_impl.__code__
_CUSTOM_BACKWARD = os.path.join("autograd", "function.py")


class Links:
    def __init__(self, session: Session, models: Models) -> None:
        self._session, self._recorder, self._facts, self._models = session, session.recorder, session.facts, models
        self._awaits_backward = self._has_gradients = False
        self._shared = 0
        self._most_dimensions = 0  # of a mesh of all ranks
        on = session.events.on
        on(Forward, self._forward)
        on(Backward, self._backward)
        on(Updated, self._updated)
        wrap(torch, "compile", self._compile)
        self._watch(dist)
        when_imported("torch.distributed._functional_collectives", self._watch)
        wrap(dist.ProcessGroup, "send", self._send)  # `P2POp` knows torch's own functions by their identity
        for style in ("ColwiseParallel", "RowwiseParallel"):
            wrap_once_imported(f"torch.distributed.tensor.parallel:{style}._apply", self._distribute)
        for reduce in ("_reduce_value", "_reduce_shard_value"):
            wrap_once_imported(f"{torch_homes.of_placements()}:Partial.{reduce}", self._add_up)
        stage = "torch.distributed.pipelining.stage"
        wrap_once_imported(f"{stage}:_PipelineStageBase.__init__", self._stage)
        wrap_once_imported(f"{stage}:PipelineStage._prepare_forward_infra", self._infer_shapes, optional=True)
        wrap_once_imported("torch.distributed.device_mesh:DeviceMesh.__init__", self._mesh)

    def _watch(self, module: Any) -> None:
        for name, kind in _KINDS.items():
            for suffix in _SUFFIXES:
                wrap(module, name + suffix, functools.partial(self._collective, kind), optional=True)

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._facts.compiled = True
            if self._session.plan.controls.no_compile:
                self._session.applied(Applied.UNCOMPILED)
        return original(*args, **kwargs)

    def _forward(self, event: Forward) -> None:
        self._awaits_backward = self._awaits_backward or event.with_gradients

    def _backward(self, _: Backward) -> None:
        self._awaits_backward, self._has_gradients = False, True

    def _updated(self, _: Updated) -> None:
        self._recorder.step.shared, self._shared = self._shared, 0

    def _collective(self, kind: LinkKind, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._recorder.steps < _STEPS and (direction := _pass_under_way()):
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            sent = next(fingerprints.tensors_in([given.get(name) for name in _INPUTS]), None)
            if sent is not None and _is_an_activation(sent) and len(ranks := _ranks_of(given.get("group"))) > 1:
                self._link(kind if direction == "forward" else "backward", ranks, sent)
        return original(*args, **kwargs)

    def _send(self, original: Any, group: Any, tensors: Any, peer: int, *args: Any, **kwargs: Any) -> Any:
        if self._recorder.steps < _STEPS and _is_an_activation(tensors[0]):
            ranks = _ranks_of(group)
            if direction := _pass_under_way():  # as in ring attention
                self._link("gathers" if direction == "forward" else "backward", ranks, tensors[0])
            elif self._awaits_backward and not self._recorder.steps and not self._facts.stages:
                self._facts.pipelined = True
                self._link("feeds", [dist.get_rank(), ranks[peer]])
        return original(group, tensors, peer, *args, **kwargs)

    def _distribute(self, original: Any, style: Any, module: Any, device_mesh: Any) -> Any:
        if device_mesh.size() > 1:
            self._link("mesh", device_mesh.mesh.flatten().tolist())
        return original(style, module, device_mesh)

    def _add_up(self, original: Any, placement: Any, tensor: Any, mesh: Any, mesh_dim: int, *args: Any) -> Any:
        """Until there are gradients, a DTensor's partial sums are activations, also outside any module."""
        is_early = not (torch.compiler.is_compiling() or self._has_gradients or torch._C._current_graph_task_id() >= 0)
        if is_early and _is_an_activation(tensor) and len(ranks := _ranks_of((mesh, mesh_dim))) > 1:
            self._link("sums", ranks)
            self._link("mesh", ranks)
        return original(placement, tensor, mesh, mesh_dim, *args)

    def _stage(self, original: Any, stage: Any, /, *args: Any, **kwargs: Any) -> None:
        original(stage, *args, **kwargs)
        self._facts.pipelined = True
        self._facts.stages = including(self._facts.stages, stage.stage_index)
        self._models.stage_of |= dict.fromkeys(map(id, stage.submod.modules()), stage.stage_index)
        if len(ranks := _ranks_of(stage.group)) > 1:
            self._link("pipeline", ranks)

    def _infer_shapes(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._session.events.send(TrialsEnded())
        return result

    def _mesh(self, original: Any, mesh: Any, /, *args: Any, **kwargs: Any) -> None:
        original(mesh, *args, **kwargs)
        names = mesh.mesh_dim_names or ()
        if len(names) > self._most_dimensions and dist.is_initialized() and mesh.size() == dist.get_world_size():
            self._most_dimensions = len(names)
            place = (mesh.mesh == dist.get_rank()).nonzero()[0].tolist()
            self._facts.mesh = tuple(
                one for one, size in zip(zip(names, place, strict=True), mesh.shape, strict=True) if size > 1
            )

    def _link(self, kind: LinkKind, ranks: list[int], sent: torch.Tensor | None = None) -> None:
        self._facts.links = including(self._facts.links, (kind, *ranks))
        if sent is not None and sent.dim() >= _AXES_OF_KEYS.get(kind, math.inf):
            self._link("attends", ranks)
        if sent is not None and is_real(sent):
            self._shared = fingerprints.of(glance(sent), self._shared)


def _is_an_activation(tensor: torch.Tensor) -> bool:
    """Statistics, counts and metrics have fewer axes."""
    before = getattr(tensor.grad_fn, "_saved_self_sym_sizes", ()) or getattr(tensor._base, "shape", ())
    was_flattened = math.prod(before) == tensor.numel() and sum(size > 1 for size in before) > 1
    return bool(tensor.is_floating_point() and (tensor.dim() > 1 or was_flattened))


def _pass_under_way() -> str | None:
    """In the backward pass only a custom function counts: hooks reduce the weights' gradients."""
    for frame in frames.outwards(sys._getframe()):
        code = frame.f_code
        if code is _FORWARD:
            return "forward"
        if code.co_name == "apply" and code.co_filename.endswith(_CUSTOM_BACKWARD) and "self" in code.co_varnames[:1]:
            return "backward"
        if code.co_name == "_engine_run_backward" or any(folder in code.co_filename for folder in _SHARDERS):
            return None
    return None


def _ranks_of(group: Any) -> list[int]:
    """Functional collectives also take a mesh, one of its dimensions, or a group's name."""
    if isinstance(group, tuple):
        group = group[0].get_group(group[1])
    elif isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    elif hasattr(group, "get_group"):
        group = group.get_group()
    if group is not None and not isinstance(group, dist.ProcessGroup):
        return []
    return list(dist.get_process_group_ranks(group or dist.group.WORLD))
