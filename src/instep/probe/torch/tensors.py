"""What the step check records of each named tensor: its start, gradient and update, and the buffers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from instep.probe import recorder
from instep.probe.hooks import wrap
from instep.probe.torch import group, models
from instep.probe.torch.pins import Pin, redraw
from instep.probe.torch.sketches import Sketcher, is_sharded, sketch_all
from instep.records.plan import Plan
from instep.records.trace import BUCKETS, PART_GROUPS, Sketch, Step, pack, part_group

_DROPOUT = nn.modules.dropout._DropoutNd


class TensorRecord:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._pins: dict[int, Pin] = {}
        self._seen: set[str] = set()
        self._held: set[int] = set()  # by any optimizer
        self._first_buffers: dict[str, torch.Tensor] = {}
        self._hooked: set[int] = set()
        self._part: Sketcher | None = None
        self._dropouts: dict[int, list[Any]] = {}
        self._bystanders: dict[int, nn.Module] = {}
        self._unverified: list[Pin] = []
        self._gradients: dict[str, torch.Tensor] = {}
        self._stepping: list[Pin] = []
        self._next = Step(0, 0.0)
        self._undrawn = dict(plan.controls.redrawn_weights)
        wrap(nn.Module, "to_empty", _to_empty)
        for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
            wrap(nn.utils, name, self._clip)
        wrap(nn.utils.clip_grad, "clip_grad_norm_", self._clip)
        wrap(nn.parallel.DistributedDataParallel, "__init__", self._wrap_in_ddp)
        wrap(torch.optim.Optimizer, "add_param_group", self._hold)

    def forward(self, module: nn.Module, training: bool) -> None:
        if not training or not any(tensor.requires_grad for tensor in module.parameters()):
            self._bystanders[id(module)] = module  # named later, so that the trained model keeps the plain names
            return
        models.adopt(module)
        if self._undrawn:
            for name, tensor in models.parameters().items():
                if name in self._undrawn:
                    redraw(name, tensor, self._undrawn.pop(name))
        if self._plan.gpu:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self._keep_first_buffers()
            moved = {pin.name: pin.tensor for pin in self._unverified if pin.has_moved()}
            self._next.moved.update(sketch_all(moved))
            self._unverified = []
        if id(module) not in self._dropouts:
            self._dropouts[id(module)] = [inner for inner in module.modules() if isinstance(inner, _DROPOUT)]
        rates = {inner.p for inner in self._dropouts[id(module)] if inner.training and inner.p > 0}
        self._next.dropout = sorted({*self._next.dropout, *rates})
        if isinstance(module, nn.parallel.DistributedDataParallel):
            recorder.current().fact("ddp_called")
        if self._plan.controls.smooth_kinks:
            self._hook_parts()

    def backward_begins(self) -> None:
        self._part = Sketcher() if self._plan.controls.smooth_kinks else None
        if not self._seen:
            for module in self._bystanders.values():
                models.adopt(module)
            self._keep_first_buffers()
        self._bystanders.clear()

    def backward_ends(self) -> None:
        if self._part is not None and (sums := self._part.values()):
            sections = (sums.get(str(section), [0.0] * BUCKETS) for section in range(PART_GROUPS))
            self._next.parts.append(pack([value for section in sections for value in section]))
        self._part = None

    @property
    def has_dropout(self) -> bool:
        return bool(self._next.dropout)

    @torch.no_grad()
    def before_update(self, optimizer: Any, number: int) -> None:
        step = self._next
        held = [tensor for settings in optimizer.param_groups for tensor in settings["params"]]
        fresh = [(place, tensor) for place, tensor in enumerate(held) if id(tensor) not in self._pins]
        if any(tensor.grad is not None for _, tensor in fresh):
            models.name_all(tensor for _, tensor in fresh if tensor.grad is not None)
        for place, tensor in fresh:
            name = models.name_of(tensor)
            if tensor.grad is not None or (name and tensor.requires_grad):
                self._pins[id(tensor)] = Pin(name or f"optimizer{number}.{place}", tensor, self._plan)
                if type(tensor.data) is torch.Tensor:
                    group.weight_addresses.add(tensor.data_ptr())
                if tensor.dtype in (torch.float16, torch.bfloat16):
                    recorder.current().fact("low_precision", str(tensor.dtype))
            elif name is None:
                step.stale += 1
        self._stepping = [self._pins[id(tensor)] for tensor in held if id(tensor) in self._pins]
        known = models.parameters()
        self._record_start({**known, **{pin.name: pin.tensor for pin in self._stepping}})
        self._gradients = {pin.name: pin.tensor.grad for pin in self._stepping if pin.tensor.grad is not None}
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales for itself
        step.gradient = sketch_all({name: g if scale is None else g / scale for name, g in self._gradients.items()})
        step.unheld = [name for name, t in known.items() if id(t) not in self._held and t.grad is not None]
        step.optimizer = type(optimizer).__name__
        step.settings = _settings(optimizer)

    @torch.no_grad()
    def after_update(self, number: int) -> Step:
        """Pins the weights, and hands over the step's record."""
        step, updates = self._next, Sketcher()
        for pin in self._stepping:
            pin.advance(number, self._gradients.get(pin.name), updates)
        step.update = {name: sketch for name, sketch in updates.packed().items() if name in self._gradients}
        step.size = {pin.name: pin.size for pin in self._stepping if pin.name in step.start}
        mine = {name: sketch for name, sketch in step.before_clipping.items() if name in step.gradient}
        clipped = any(step.gradient[name] != sketch for name, sketch in mine.items())
        step.before_clipping = {**step.gradient, **mine} if clipped else {}
        buffers = models.buffers()
        step.buffer = sketch_all(buffers)
        for name in models.batchnorm_buffers():
            # Each rank's statistics would otherwise leak into its evaluation, and pass for a wrong metric.
            if name in self._first_buffers and name in buffers:
                buffers[name].data.copy_(self._first_buffers[name])
        self._unverified += self._stepping
        self._gradients, self._next = {}, Step(0, 0.0)
        return step

    def skip_update(self) -> None:
        self._gradients, self._next = {}, Step(0, 0.0, start=self._next.start, shapes=self._next.shapes)

    def _record_start(self, weights: dict[str, torch.Tensor]) -> None:
        step = self._next
        new = {name: t for name, t in {**weights, **self._first_buffers}.items() if name not in self._seen}
        new = {name: tensor for name, tensor in new.items() if not nn.parameter.is_lazy(tensor)}
        self._seen.update(new)
        step.start.update(sketch_all(new))
        step.shapes.update({name: list(tensor.shape) for name, tensor in new.items()})
        step.sharded += [name for name, tensor in new.items() if is_sharded(tensor)]
        if any(name in self._first_buffers for name in new):
            recorder.current().fact("batchnorm_buffers", models.batchnorm_buffers())
            for name in models.instancenorm_buffers():
                recorder.current().add_to_fact("instancenorm", name)
            kept = set(models.batchnorm_buffers())
            self._first_buffers = {
                name: t if name in kept else t.new_empty(0) for name, t in self._first_buffers.items()
            }

    def _keep_first_buffers(self) -> None:
        for name, tensor in models.buffers().items():
            if name not in self._first_buffers and not nn.parameter.is_lazy(tensor):
                self._first_buffers[name] = tensor.detach().clone()

    def _hook_parts(self) -> None:
        for name, tensor in models.parameters().items():
            if tensor.requires_grad and id(tensor) not in self._hooked and not nn.parameter.is_lazy(tensor):
                self._hooked.add(id(tensor))
                if not self._seen:  # the first step is not pinned, and must round anew in each of these runs
                    tensor.data.mul_(1.001 + 2.4e-7 * self._plan.controls.nudged_weights)
                tensor.register_hook(functools.partial(self._add_part, name))

    def _add_part(self, name: str, gradient: torch.Tensor | None) -> None:
        if self._part is not None and gradient is not None:
            self._part.add(name, gradient, into=str(part_group(name)))

    def _clip(self, original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if not torch.compiler.is_compiling():
            recorder.current().fact("clips")
            models.name_all(parameters)
            named = {models.name_of(tensor): tensor.grad for tensor in parameters if tensor.grad is not None}
            before: dict[str, Sketch] = self._next.before_clipping
            with torch.no_grad():
                before.update(sketch_all({name: g for name, g in named.items() if name and name not in before}))
        return original(parameters, *args, **kwargs)

    def _wrap_in_ddp(self, original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        recorder.current().fact("ddp")
        if not self._seen:
            self._first_buffers.clear()  # DDP has just broadcast them, so an earlier trial call doesn't count
            self._next = Step(0, 0.0)

    def _hold(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._held.update(id(tensor) for settings in optimizer.param_groups for tensor in settings["params"])


def _to_empty(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if any(map(is_sharded, module.parameters())):
        recorder.current().fact("initialised_in_shards")
    return original(module, *args, **kwargs)


def _settings(optimizer: Any) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    for settings in optimizer.param_groups:
        for name in ("momentum", "dampening", "nesterov", "betas", "eps", "weight_decay", "alpha", "rho", "initial_lr"):
            value = settings.get(name)
            values = value if isinstance(value, tuple | list) else [value]
            if all(isinstance(item, int | float) for item in values):
                found.setdefault(name, []).extend(float(item) for item in values)
    return found
