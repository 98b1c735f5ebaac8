"""Experiment trackers: each runs in a mode that sends nothing, so that the script needs no change."""

from __future__ import annotations

import functools
import os
from typing import Any

from instep.probe.hooks import when_imported
from instep.probe.sandbox.redirect import argument, patch, replacing
from instep.probe.session import current_session
from instep.records.folders import TrainingFolder
from instep.records.guarding import Kept
from instep.records.plan import Plan

_QUIET = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_START_ONLINE": "0",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}
# A script's own arguments beat those variables, so these calls have theirs overruled.
_OVERRULED: list[tuple[str, str, dict[str, Any]]] = [
    ("wandb", "wandb.sdk.wandb_init:init", {"mode": "disabled"}),
    ("comet", "comet_ml:Experiment.__init__", {"disabled": True}),
    ("comet", "comet_ml:ExistingExperiment.__init__", {"disabled": True}),
    ("comet", "comet_ml:start", {"online": False}),
    ("neptune", "neptune:Run.__init__", {"mode": "debug"}),
    ("neptune", "neptune:Project.__init__", {"mode": "debug"}),
    ("neptune", "neptune:Model.__init__", {"mode": "debug"}),
    ("neptune", "neptune:ModelVersion.__init__", {"mode": "debug"}),
    ("clearml", "clearml:Task.init", {}),
]
_MLFLOW_STORES = [
    "mlflow.tracking._tracking_service.registry:TrackingStoreRegistry._get_store_with_resolved_uri",
    "mlflow.tracking._model_registry.registry:ModelRegistryStoreRegistry._get_store_with_resolved_uri",
]


def blocked(what: str) -> None:
    current_session().blocked(what)


def block(plan: Plan) -> None:
    os.environ.update(_QUIET)
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # they name records of the real store
        os.environ.pop(name, None)
    for tracker, target, settings in _OVERRULED:
        patch(target, functools.partial(_overrule, tracker, settings))
    patch("wandb:login", lambda *_, **__: True)
    patch("wandb:sweep", lambda *_, **__: "blocked")
    patch("wandb:agent", lambda _, *args, **kwargs: argument(args, kwargs, 1, "function", lambda: None)())
    patch("comet_ml:login", lambda *_, **__: None)
    when_imported("clearml", _keep_clearml_offline)
    for name in ("check_new_package_available", "get_version_from_updates_server"):  # it asks even when offline
        patch(f"clearml.utilities.check_updates:CheckPackageUpdates.{name}", lambda *_, **__: None)

    def local_store(*_: Any) -> str:
        blocked("mlflow")
        return plan.files.mlflow.as_uri()

    for target in _MLFLOW_STORES:
        patch(target, replacing(1, "resolved_store_uri", local_store))
    store = "mlflow.store.tracking.file_store:FileStore"
    patch(f"{store}.create_experiment", replacing(2, "artifact_location", lambda *_: None))
    patch(f"{store}.__init__", _one_rank_at_a_time)


def _overrule(tracker: str, settings: dict[str, Any], call: Any, /, *args: Any, **kwargs: Any) -> Any:
    blocked(tracker)
    return call(*args, **{**kwargs, **settings})


def _keep_clearml_offline(clearml: Any) -> None:
    clearml.Task.set_offline(True)
    clearml.Task.set_offline = staticmethod(lambda *_, **__: None)


def _one_rank_at_a_time(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A server would have had its default experiment already; ranks that each make it collide."""
    import fcntl

    with open(current_session().files.work / "trackers.lock", "a") as lock:  # NFS locks only for a writer
        fcntl.flock(lock, fcntl.LOCK_EX)
        return call(*args, **kwargs)


def admit(files: TrainingFolder) -> None:
    """The case asked for its trackers, so their local stores become real when the training ends."""

    @functools.cache
    def keep(path: str) -> None:
        Kept(path, updates=True).announce(files)

    def wandb_folder(call: Any, settings: Any) -> Any:
        for name in ("wandb", ".wandb"):
            keep(os.path.realpath(os.path.join(settings.root_dir, name)))
        return call(settings)

    def mlflow_store(uri: Any, *_: Any) -> Any:
        from urllib.parse import unquote

        scheme, path = str(uri).rpartition("://")[::2]
        if scheme in ("", "file", "sqlite"):
            keep(os.path.realpath(unquote(path[1:] if scheme == "sqlite" else path)))
            keep(os.path.realpath("mlruns"))
        return uri

    patch("wandb.sdk.wandb_init:try_create_root_dir", wandb_folder)
    for target in _MLFLOW_STORES:
        patch(target, replacing(1, "resolved_store_uri", mlflow_store))
