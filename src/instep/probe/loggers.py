"""Records the scalars that a script sends to its loggers."""

from __future__ import annotations

import functools
import math
import numbers
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from instep.probe.hooks import expect_module, wrap_once_imported
from instep.probe.sandbox.redirect import argument
from instep.probe.session import Session

# Reads a call's arguments, and gives (value by name, the step it was logged under) for each group of values.
Reader = Callable[..., list[tuple[Any, Any]]]

# Lightning's placeholder for TensorBoard, and MLflow's monitoring of the machine.
_NOT_THE_SCRIPTS = ("hp_metric", "system/")


def _scalar(value: Any) -> float | None:
    if isinstance(value, numbers.Real):
        return float(value)
    try:
        return float(value.item()) if math.prod(value.shape) == 1 else None
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None


def _scalars(values: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items() if isinstance(values, Mapping) else ():
        if isinstance(value, Mapping):
            yield from _scalars(value, f"{prefix}{name}/")
        elif (number := _scalar(value)) is not None:
            yield f"{prefix}{name}", number


def _mapping(name: str, position: int = 1) -> Reader:
    return lambda args, kwargs: [(argument(args, kwargs, position, name), argument(args, kwargs, position + 1, "step"))]


def _lightning(args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
    trainer, values, step = (
        args[0].trainer,
        dict(argument(args, kwargs, 1, "metrics")),
        argument(args, kwargs, 2, "step"),
    )
    if step is None:
        step = values.pop("step", getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))
    return [(values, step), ({}, trainer.current_epoch)]


def _trainer(args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
    state, values = argument(args, kwargs, 2, "state"), dict(argument(args, kwargs, 4, "logs"))
    epoch = values.pop("epoch", None)
    return [(values, state.global_step), ({}, epoch)]


def _tagged(tag: str, value: str) -> Reader:
    def read(args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
        values = {argument(args, kwargs, 1, tag): argument(args, kwargs, 2, value)}
        return [(values, argument(args, kwargs, 3, "global_step"))]

    return read


def _mlflow_metric(args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
    values = {argument(args, kwargs, 2, "key"): argument(args, kwargs, 3, "value")}
    return [(values, argument(args, kwargs, 5, "step"))]


def _mlflow_batch(args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
    return [({metric.key: metric.value}, metric.step) for metric in argument(args, kwargs, 2, "metrics", ())]


class Loggers:
    def __init__(self, session: Session) -> None:
        self._recorder = session.recorder
        self._forwarding = threading.local()  # its `values` are those that an outer logger is passing on to others
        # Where a framework calls its loggers on rank 0 alone, the hook sits above that test, and so sees every rank.
        connector = "trainer.connectors.logger_connector.logger_connector:_LoggerConnector.log_metrics"
        mlflow = "tracking._tracking_service.client:TrackingServiceClient"
        hooks: list[tuple[str, str, str, Reader]] = [
            ("accelerate", "accelerate", "accelerator:Accelerator.log", _mapping("values")),
            ("transformers", "transformers", "trainer_callback:CallbackHandler.on_log", _trainer),
            ("wandb", "wandb", "sdk.wandb_run:Run.log", _mapping("data")),
            ("mlflow", "mlflow", f"{mlflow}.log_metric", _mlflow_metric),
            ("mlflow", "mlflow", f"{mlflow}.log_batch", _mlflow_batch),
        ]
        for package, fabric in (("lightning.pytorch", "lightning.fabric"), ("pytorch_lightning", "lightning_fabric")):
            hooks.append(("lightning", package, connector, _lightning))
            wrap_once_imported(f"{package}.core.module:LightningModule.log", self._note_line, optional=True)
            hooks.append(("lightning", fabric, "fabric:Fabric.log_dict", _mapping("metrics")))
            hooks.append(("lightning", fabric, "loggers.csv_logs:CSVLogger.log_metrics", _mapping("metrics")))
        for package in ("torch.utils.tensorboard", "tensorboardX"):
            hooks.append(("tensorboard", package, "writer:SummaryWriter.add_scalar", _tagged("tag", "scalar_value")))
            hooks.append(
                ("tensorboard", package, "writer:SummaryWriter.add_scalars", _tagged("main_tag", "tag_scalar_dict"))
            )
        for source, package, target, read in hooks:
            expect_module(package, target.partition(":")[0])
            wrap_once_imported(f"{package}.{target}", functools.partial(self._record, source, read))
        # Each version of wandb has one of these two kinds of disabled run.
        disabled = functools.partial(self._record, "wandb", _mapping("data"))
        wrap_once_imported("wandb.sdk.lib.noop_run:NoopRun.log", disabled, optional=True)
        wrap_once_imported("wandb:init", self._watch_disabled_run, optional=True)

    def _record(self, source: str, read: Reader, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer: set[str] = getattr(self._forwarding, "values", set())
        seen = set(outer)
        for values, step in read(args, kwargs):
            label = _scalar(step)
            seen.add(repr(label))
            for name, value in _scalars(values):
                seen.add(repr(value))  # by value, as loggers rename what they pass on; as text, for NaN's sake
                if repr(value) not in outer and not name.startswith(_NOT_THE_SCRIPTS):
                    self._recorder.log(name, value, source, label)
        self._forwarding.values = seen
        try:
            return call(*args, **kwargs)
        finally:
            self._forwarding.values = outer

    def _note_line(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Lightning passes the figure to its loggers much later."""
        self._recorder.called("logs", str(argument(args, kwargs, 1, "name")))
        return call(*args, **kwargs)

    def _watch_disabled_run(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Older versions of wandb give a disabled run a `log` of its own, outside any class."""
        run = call(*args, **kwargs)
        if "log" in vars(run):
            log = functools.partial(self._record, "wandb", _mapping("data", 0), run.log)
            run.log = vars(sys.modules["wandb"])["log"] = log
        return run
