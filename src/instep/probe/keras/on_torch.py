"""Keras 3 on torch. Its optimizers and loaders are its own, so once it trains, PyTorch's probe stands aside."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from instep.probe import recorder
from instep.probe.keras import fit, replicas, tensors, variables, workers
from instep.probe.keras.patches import module, wrap
from instep.probe.keras.samples import Batch
from instep.probe.keras.settings import clips, describe
from instep.probe.torch import models

_before: dict[str, Any] = {}


def install(package: Any) -> None:
    workers.decide(one_process=False)
    wrap(package.Model, "compile", _compile)
    wrap(package.distribution.ModelParallel, "__init__", _unsupported)
    for name in ("make_train_function", "make_test_function"):
        wrap(package.Model, name, _watched)
    optimizer = module("keras.src.optimizers.base_optimizer").BaseOptimizer
    wrap(optimizer, "apply", _apply)
    wrap(optimizer, "_clip_gradients", _clip)
    wrap(module("keras.src.backend.torch.trainer").TorchEpochIterator, "__next__", _next)
    wrap(module("keras.src.backend.torch.random"), "dropout", _dropout)


def _unsupported(original: Any, *args: Any, **kwargs: Any) -> Any:
    recorder.current().add_to_fact("unsupported", "keras.distribution.ModelParallel")
    return original(*args, **kwargs)


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    if recorder.current().plan.controls.pinned_weights:
        kwargs["jit_compile"] = False
    _take_over()
    return original(*args, **kwargs)


def _take_over() -> None:
    if replicas.declared():
        return
    models.listen(None)
    data = torch.utils.data
    for owner, name in ((torch.autograd, "backward"), (data.dataloader._BaseDataLoaderIter, "__next__")):
        setattr(owner, name, inspect.unwrap(getattr(owner, name)))
    for fetcher in (data._utils.fetch._MapDatasetFetcher, data._utils.fetch._IterableDatasetFetcher):
        fetcher.fetch = inspect.unwrap(fetcher.fetch)
    data.DataLoader._index_sampler = property(
        lambda loader: loader.batch_sampler if loader._auto_collation else loader.sampler
    )
    wrap(torch.autograd, "backward", _backward)
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        replicas.declare(str(distributed.get_backend()), distributed.get_rank(), distributed.get_world_size(), 1)
    else:
        this = recorder.current()
        replicas.declare("", this.rank, this.plan.ranks if this.plan.layout == "ranks" else 1, 1)
    replicas.fact("no_parts")
    replicas.fact("keras_on_torch")


def _array(tensor: Any) -> Any:
    tensor = tensor.detach().to_dense().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


def _leaves(data: Any) -> list[Any]:
    return [leaf for leaf in module("keras").tree.flatten(data) if isinstance(leaf, torch.Tensor) and leaf.dim()]


def _watched(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    original(model, *args, **kwargs)
    name = original.__name__.removeprefix("make_")
    run = getattr(model, name)
    if hasattr(run, "watched"):
        return run

    def each_batch(batches: Any) -> Any:
        replica, logs = replicas.local()[0], {}
        for data in batches:
            leaves = _leaves(data)
            batch = Batch.of(list(map(_array, leaves))) if replica.watching else Batch(len(leaves[0]) if leaves else 0)
            batch.arrays = ()
            replica.receives(batch)
            if replica.plan.controls.pinned_weights:
                replica.sees_buffers(_buffers())
            logs = run([data])
        return logs

    each_batch.watched = True  # type: ignore[attr-defined]
    object.__setattr__(model, name, each_batch)
    return each_batch


def _buffers() -> dict[str, Any]:
    return {name: _array(buffer.value) for name, buffer in variables.named_buffers().items()}


def _next(original: Any, epochs: Any) -> Any:
    """Keras deals whole batches to the ranks, so a reference joins as many as make up the candidate's step."""
    begin, end, batches = original(epochs)
    guide = recorder.current().guide
    if not (guide.get("inputs") and guide["inputs"][0] and fit.is_training()) or guide["own_batch"] == "always":
        return begin, end, batches
    if not hasattr(epochs, "joined"):
        wanted, rows = sum(map(len, guide["inputs"][0][0])), len(_leaves(batches[0])[0])
        epochs.joined = guide["ranks"] if wanted == rows * guide["ranks"] else 1
    for _ in range(epochs.joined - 1):
        try:
            if epochs.steps_per_epoch:
                batches += [next(epochs._current_iterator) for _ in range(epochs.steps_per_execution)]
                epochs._steps_seen += epochs.steps_per_execution
            else:
                batches += original(epochs)[2]
        except StopIteration:
            epochs._epoch_iterator = iter(())
            break
    join, count = module("keras").tree.map_structure, epochs.joined
    groups = [batches[first : first + count] for first in range(0, len(batches), count)]
    batches = [join(lambda *parts: None if parts[0] is None else torch.cat(parts), *group) for group in groups]
    begin = begin if epochs.steps_per_epoch else begin // count
    return begin, begin + len(batches) - 1, batches


def _backward(original: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    replicas.local()[0].backward(float(loss.detach().sum()) if isinstance(loss, torch.Tensor) else None)
    return original(loss, *args, **kwargs)


@torch.compiler.disable
def _apply(original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    _take_over()
    replicas.stop_if_over_budget()
    replica, rate = replicas.local()[0], float(optimizer.learning_rate)
    if not replica.plan.controls.pinned_weights:
        result = original(optimizer, grads, trainable_variables)
        if replica.next.backwards >= (optimizer.gradient_accumulation_steps or 0):
            replica.end_step(id(optimizer), rate)
        return result
    if not replica.trained:
        replicas.add_to_fact("unsupported", "a Keras optimizer on torch outside fit")
        recorder.current().stop_at_budget()
    held = optimizer._trainable_variables if trainable_variables is None else list(trainable_variables)
    named = {variables.name_of(variable): variable for g, variable in zip(grads, held, strict=True) if g is not None}
    _before.clear()
    _before.update({name: _array(variable.value) for name, variable in named.items()})
    result = original(optimizer, grads, held)
    replica.next.optimizer, replica.next.settings = describe(optimizer)
    weights = {name: _array(variable.value) for name, variable in named.items()}
    both = {**named, **variables.named_buffers()}
    for name, values in replica.after_update(id(optimizer), rate, weights, _buffers()).items():
        both[name].assign(values)
    return result


def _clip(original: Any, optimizer: Any, grads: Any) -> Any:
    """Every update passes through here, with gradients that DistributedDataParallel has reduced."""
    replica = replicas.local()[0]
    if not replica.plan.controls.pinned_weights:
        return original(optimizer, grads)
    unclipped = tensors.sketches(dict(zip(_before, map(_array, grads), strict=True))) if clips(optimizer) else {}
    clipped = original(optimizer, grads)
    replica.before_update(dict(zip(_before, map(_array, clipped), strict=True)), dict(_before))
    if unclipped:
        replicas.fact("clips")
        replica.next.before_clipping = {} if unclipped == replica.next.gradient else unclipped
    return clipped


def _dropout(original: Any, inputs: Any, rate: float, *args: Any, **kwargs: Any) -> Any:
    if rate > 0 and replicas.declared():
        replicas.fact("dropout")
    if rate > 0 and recorder.current().plan.controls.pinned_weights:
        replicas.add_to_fact("controls", "dropout off")
        rate = 0.0
    return original(inputs, rate, *args, **kwargs)
