"""Gives a distribution strategy as many replicas as the side has ranks."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from typing import Any

import tensorflow as tf

from instep.probe.events import RankKnown
from instep.probe.hooks import expect
from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.adapter.workers import Workers
from instep.probe.keras.patches import module, wrap
from instep.probe.session import Session

_UNSUPPORTED = ["TPUStrategy", "ParameterServerStrategy", "CentralStorageStrategy"]


class Strategies:
    def __init__(self, session: Session, replicas: Replicas, workers: Workers) -> None:
        self._session, self._replicas, self._workers = session, replicas, workers
        if not session.plan.gpu:
            wrap(module("tensorflow.python.eager.context").Context, "ensure_initialized", self._with_logical_cpus)
        wrap(tf.distribute.MirroredStrategy, "__init__", self._mirrored)
        wrap(tf.distribute.MultiWorkerMirroredStrategy, "__init__", self._multi_worker)
        for name in _UNSUPPORTED:
            if kind := expect(tf.distribute.experimental, name, optional=True):
                wrap(kind, "__init__", self._unsupported)
        wrap(tf.distribute.TPUStrategy, "__init__", self._unsupported)

    def _with_logical_cpus(self, original: Any, context: Any) -> Any:
        if not context._initialized:
            plan, cpu = self._session.plan, context.list_physical_devices("CPU")[0]
            if len(context.get_logical_device_configuration(cpu) or ()) < plan.ranks:
                context.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * plan.ranks)
            if not context.intra_op_parallelism_threads and "TF_NUM_INTRAOP_THREADS" not in os.environ:
                # A rank's share of the cores, for each replica that this process holds.
                share = int(os.environ.get("OMP_NUM_THREADS", "0").partition(",")[0] or 0)
                context.intra_op_parallelism_threads = share * (1 if context._collective_leader else plan.ranks)
        return original(context)

    def _mirrored(self, original: Any, strategy: Any, devices: Any = None, cross_device_ops: Any = None) -> None:
        self._workers.decide(one_process=True)
        plan = self._session.plan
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
        self._replicas.declare("MirroredStrategy", 0, strategy.extended._num_replicas_in_sync, len(present[:count]))

    def _multi_worker(self, original: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(strategy, *args, **kwargs).arguments
        del given["self"]
        if self._workers.is_ours and not self._replicas.are_declared:
            self._workers.decide(one_process=False)
            self._workers.meet()
            if self._session.plan.gpu:
                with contextlib.suppress(RuntimeError, IndexError):  # the script has chosen its own already
                    tf.config.set_visible_devices(
                        tf.config.list_physical_devices("GPU")[int(os.environ["LOCAL_RANK"])], "GPU"
                    )
        if self._workers.is_ours:
            given.pop("cluster_resolver", None)
        original(strategy, **given)
        extended = strategy.extended
        local = len(extended.worker_devices)
        worker = getattr(extended, "_id_in_cluster", 0)
        self._session.events.send(RankKnown(worker))
        self._replicas.declare("MultiWorkerMirroredStrategy", worker * local, extended._num_replicas_in_sync, local)

    def _unsupported(self, original: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
        self._session.unsupported(type(strategy).__name__)
        self._replicas.local()
        original(strategy, *args, **kwargs)
