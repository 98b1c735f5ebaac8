"""Gives a distribution strategy as many replicas as the side has ranks."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from typing import Any

import tensorflow as tf

from instep.probe import recorder, seeds
from instep.probe.keras import replicas, workers
from instep.probe.keras.patches import module, wrap

_UNSUPPORTED = ["TPUStrategy", "ParameterServerStrategy", "CentralStorageStrategy"]


def install() -> None:
    plan = recorder.current().plan
    context = module("tensorflow.python.eager.context")
    seeds.manage("tensorflow", tf.random, "set_seed")
    if not plan.gpu:
        wrap(context.Context, "ensure_initialized", _with_logical_cpus)
    wrap(tf.distribute.MirroredStrategy, "__init__", _mirrored)
    wrap(tf.distribute.MultiWorkerMirroredStrategy, "__init__", _multi_worker)
    for name in _UNSUPPORTED:
        wrap(getattr(tf.distribute.experimental, name, None), "__init__", _unsupported)
    wrap(tf.distribute.TPUStrategy, "__init__", _unsupported)


def _with_logical_cpus(original: Any, context: Any) -> Any:
    if not context._initialized:
        plan, cpu = recorder.current().plan, context.list_physical_devices("CPU")[0]
        if len(context.get_logical_device_configuration(cpu) or ()) < plan.ranks:
            context.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * plan.ranks)
        if not context.intra_op_parallelism_threads and "TF_NUM_INTRAOP_THREADS" not in os.environ:
            # A rank's share of the cores, for each replica that this process holds.
            share = int(os.environ.get("OMP_NUM_THREADS", "0").partition(",")[0] or 0)
            context.intra_op_parallelism_threads = share * (1 if context._collective_leader else plan.ranks)
    return original(context)


def _mirrored(original: Any, strategy: Any, devices: Any = None, cross_device_ops: Any = None) -> None:
    workers.decide(one_process=True)
    plan = recorder.current().plan
    present = [device.name for device in tf.config.list_logical_devices("GPU" if plan.gpu else "CPU")]
    count = plan.ranks if plan.force_ranks else len(devices or present)
    if plan.gpu and len(present) < count:
        sys.exit(
            f"instep: MirroredStrategy is to have {count} replicas, but TensorFlow sees {len(present)} GPUs here. "
            "It can't span nodes, and it needs a TensorFlow that was built for CUDA; --cpu runs it on logical CPUs."
        )
    if not plan.gpu and not isinstance(cross_device_ops, tf.distribute.ReductionToOneDevice):
        cross_device_ops = None  # the others are for GPUs
    original(strategy, present[:count] or devices, cross_device_ops)
    replicas.declare("MirroredStrategy", 0, strategy.extended._num_replicas_in_sync, len(present[:count]))


def _multi_worker(original: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(strategy, *args, **kwargs).arguments
    del given["self"]
    if workers.is_ours() and not replicas.declared():
        workers.decide(one_process=False)
        workers.meet()
        if recorder.current().plan.gpu:
            with contextlib.suppress(RuntimeError, IndexError):  # the script has chosen its own already
                tf.config.set_visible_devices(
                    tf.config.list_physical_devices("GPU")[int(os.environ["LOCAL_RANK"])], "GPU"
                )
    if workers.is_ours():
        given.pop("cluster_resolver", None)
    original(strategy, **given)
    extended = strategy.extended
    local = len(extended.worker_devices)
    worker = getattr(extended, "_id_in_cluster", 0)
    seeds.become_rank(worker)
    replicas.declare("MultiWorkerMirroredStrategy", worker * local, extended._num_replicas_in_sync, local)


def _unsupported(original: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
    recorder.current().add_to_fact("unsupported", type(strategy).__name__)
    replicas.local()
    original(strategy, *args, **kwargs)
