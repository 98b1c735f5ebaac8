"""Keras 3 on torch. Its optimizers and loaders are its own, so once it trains, PyTorch's adapter stands aside."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import torch

from instep.probe.events import KerasTakesOver
from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.adapter.settings import accumulates, clips, describe
from instep.probe.keras.adapter.variables import Variables
from instep.probe.keras.backends import batched_tensors, with_arrays
from instep.probe.keras.events import BatchRead, Clipping
from instep.probe.keras.patches import module, trainer_class, wrap
from instep.probe.keras.samples import Batch
from instep.probe.session import Session
from instep.records.trace import Phase


class OnTorch:
    def __init__(self, session: Session, replicas: Replicas, variables: Variables, package: Any) -> None:
        self._session, self._replicas, self._variables = session, replicas, variables
        self._before: dict[str, Any] = {}  # the weights of the update that is under way
        self._model: Any = None  # that got the latest batch
        self._calls: Counter[str] = Counter()
        # Not on Model: `load_model` leaves a model uncompiled whose `compile` is not the trainer's.
        wrap(trainer_class(), "compile", self._compile)
        wrap(package.distribution.ModelParallel, "__init__", self._unsupported)
        for name in ("make_train_function", "make_test_function"):
            wrap(package.Model, name, self._watched)
        optimizer = module("keras.src.optimizers.base_optimizer").BaseOptimizer
        wrap(optimizer, "apply", self._apply)
        wrap(optimizer, "_clip_gradients", self._clip)
        wrap(module("keras.src.backend.torch.random"), "dropout", self._dropout)
        wrap(package.optimizers.LossScaleOptimizer, "apply", self._apply_or_skip)

    def _unsupported(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._session.unsupported("keras.distribution.ModelParallel")
        return original(*args, **kwargs)

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._take_over()
        return original(*args, **kwargs)

    def _take_over(self) -> None:
        if self._replicas.are_declared:
            return
        session, dist = self._session, torch.distributed
        session.events.send(KerasTakesOver())
        wrap(torch.autograd, "backward", self._backward)
        if dist.is_available() and dist.is_initialized():
            self._replicas.declare(str(dist.get_backend()), dist.get_rank(), dist.get_world_size(), 1)
        else:
            world = session.plan.ranks if session.plan.layout == "ranks" else 1
            self._replicas.declare("", session.recorder.rank, world, 1)
        session.facts.no_parts = session.facts.keras_on_torch = True

    def _watched(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        original(model, *args, **kwargs)
        name = original.__name__.removeprefix("make_")
        run = getattr(model, name)
        if hasattr(run, "watched"):
            return run

        def each_batch(batches: Any) -> Any:
            replica, logs = self._replicas.local()[0], {}
            for data in batches:
                leaves = batched_tensors(data)
                rows = len(leaves[0]) if leaves else 0
                batch = Batch.of(list(map(_array, leaves))) if replica.is_fingerprinting else Batch(rows)
                self._calls[name] += 1
                self._model, batch.call = model, (name, self._calls[name])
                served = self._session.events.send(BatchRead(replica, batch, lambda _: True, batch)).served
                replica.receives(batch, served)
                replica.begins(Phase.FORWARD)
                replica.sees_buffers(self._buffers())
                logs = run([data if served is batch else with_arrays(data, served.arrays)])
            return logs

        each_batch.watched = True  # type: ignore[attr-defined]
        object.__setattr__(model, name, each_batch)
        return each_batch

    def _buffers(self) -> dict[str, Any]:
        return {name: _array(buffer.value) for name, buffer in self._variables.named_buffers().items()}

    def _backward(self, original: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        own: dict[str, Any] = {}

        def keep(name: str, gradient: Any) -> None:
            own[name] = _array(gradient)

        # A tensor's hook runs before DistributedDataParallel's, which reduces the gradient.
        shown = self._model.trainable_weights if self._model and self._session.plan.observed.own_gradients else []
        named = {self._variables.name_of(one): one.value for one in shown if one.value.requires_grad}
        hooks = [tensor.register_hook(functools.partial(keep, name)) for name, tensor in named.items()]
        replica = self._replicas.local()[0]
        replica.begins(Phase.BACKWARD_AND_COMMUNICATION)
        result = original(loss, *args, **kwargs)
        replica.begins(Phase.OPTIMIZER)
        for hook in hooks:
            hook.remove()
        replica.backward(float(loss.detach().sum()) if isinstance(loss, torch.Tensor) else None, own)
        return result

    def _apply_or_skip(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        if self._session.plan.observed.own_gradients and not accumulates(scaler.inner_optimizer):
            self._replicas.local()[0].forget_skipped_update()
        return result

    @torch.compiler.disable
    def _apply(self, original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        self._take_over()
        self._replicas.stop_if_over_budget()
        replica, rate, variables = self._replicas.local()[0], float(optimizer.learning_rate), self._variables
        if not self._replicas.show_tensors:
            result = original(optimizer, grads, trainable_variables)
            if replica.recorder.step.backwards >= (optimizer.gradient_accumulation_steps or 0):
                replica.end_step(id(optimizer), rate)
            return result
        if not replica.trained:
            self._session.unsupported("a Keras optimizer on torch outside fit")
            if self._session.plan.controls.pinned_weights:
                self._session.stop_at_budget()
        held = optimizer._trainable_variables if trainable_variables is None else list(trainable_variables)
        named = {
            variables.name_of(variable): variable for g, variable in zip(grads, held, strict=True) if g is not None
        }
        self._before = {name: _array(variable.value) for name, variable in named.items()}
        result = original(optimizer, grads, held)
        replica.recorder.step.optimizer, replica.recorder.step.settings = describe(optimizer)
        weights = {name: _array(variable.value) for name, variable in named.items()}
        both = {**named, **variables.named_buffers()}
        for name, values in replica.after_update(id(optimizer), rate, weights, self._buffers()).items():
            both[name].assign(values)
        return result

    def _clip(self, original: Any, optimizer: Any, grads: Any) -> Any:
        """Every update passes through here, with gradients that DistributedDataParallel has reduced."""
        if not self._replicas.show_tensors:
            return original(optimizer, grads)
        replica = self._replicas.local()[0]
        if clips(optimizer):
            self._session.events.send(Clipping(replica, dict(zip(self._before, map(_array, grads), strict=True)), 1))
        clipped = original(optimizer, grads)
        replica.before_update(dict(zip(self._before, map(_array, clipped), strict=True)), self._before)
        return clipped

    def _dropout(self, original: Any, inputs: Any, rate: float, *args: Any, **kwargs: Any) -> Any:
        if rate > 0 and self._replicas.are_declared:
            self._session.facts.dropout = True
        return original(inputs, rate, *args, **kwargs)


def _array(tensor: Any) -> Any:
    tensor = tensor.detach().to_dense().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()
