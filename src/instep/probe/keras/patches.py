"""Patches that AutoGraph leaves alone, and calls from a TensorFlow graph back into Python."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from instep.probe import frames, hooks


def wrap(owner: Any, name: str, around: Callable[..., Any], *, optional: bool = False) -> None:
    if (original := hooks.expect(owner, name, optional=optional)) is None:
        return
    hooks.wrap(owner, name, around)
    wrapper = getattr(owner, name)
    wrapper.autograph_info__ = None  # how AutoGraph marks what it must not convert
    with contextlib.suppress(TypeError, ValueError):
        wrapper.__signature__ = inspect.signature(original)  # tf_keras looks for `training` and `mask` in it


def module(name: str) -> Any:
    return sys.modules[name]


def trainer_class() -> Any:
    """The one that has `compile`. Keras 3 has renamed it."""
    trainers = module("keras.src.trainers.trainer")
    return getattr(trainers, "BaseTrainer", None) or trainers.Trainer


def called_by_user() -> bool:
    """Whether the script itself made the call that the probe is now handling."""
    for frame in frames.outwards(sys._getframe()):
        filename = frame.f_code.co_filename
        if not frame.f_globals.get("__name__", "").startswith("instep.probe") and "traceback_utils" not in filename:
            return frames.is_users(filename)
    return False


def in_xla() -> bool:
    tf = module("tensorflow")
    return not tf.executing_eagerly() and bool(
        tf.__internal__.get_enclosing_xla_context()
        or module("tensorflow.python.ops.control_flow_util").GraphOrParentsInXlaContext(
            tf.compat.v1.get_default_graph()
        )
    )


def call_back(function: Callable[..., Any], tensors: Sequence[Any], like: Sequence[Any] = ()) -> list[Any]:
    """Has `function` called with the tensors' values each time that this point of the program runs.

    Such calls keep the program's order. The function returns an array for each tensor in `like`.
    """
    tf = module("tensorflow")
    if tf.executing_eagerly():
        results = function(*(tf.convert_to_tensor(tensor).numpy() for tensor in tensors))
        return [tf.convert_to_tensor(result, model.dtype) for result, model in zip(results or (), like, strict=False)]

    def call(*arrays: Any) -> Any:
        results = function(*arrays)
        return results if like else True

    with tf.device("/device:CPU:0"):
        with tf.control_dependencies(_take_turn()):
            results = tf.numpy_function(call, list(tensors), [model.dtype for model in like] or [tf.bool])
        results = results if isinstance(results, list) else [results]
        with tf.control_dependencies(results):
            _take_turn()
    if not like:
        return []
    for result, model in zip(results, like, strict=True):
        result.set_shape(model.shape)
    return results


def _take_turn() -> list[Any]:
    """TensorFlow orders a nested function or branch only by the variables that it writes, so each call writes one."""
    if module("tensorflow.python.saved_model.save_context").in_save_context():
        return []  # a saved function may not refer to a variable of the probe's
    return [module("tensorflow").raw_ops.AssignVariableOp(resource=_turn().handle, value=0)]


@functools.cache
def _turn() -> Any:
    tf = module("tensorflow")
    with tf.init_scope(), tf.device("/device:CPU:0"):  # by its class, or the strategy would mirror it
        return module("tensorflow.python.ops.resource_variable_ops").ResourceVariable(0, trainable=False)


def local_replica() -> int:
    """Which of this process's replicas the calling code runs for."""
    tf = module("tensorflow")
    context = tf.distribute.get_replica_context()
    if context is None or not tf.distribute.has_strategy():
        return 0
    return int(context._replica_id or 0) % len(context.strategy.extended.worker_devices)
