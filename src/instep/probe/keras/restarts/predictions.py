"""A model's predictions whenever the script saves it, and those of each checkpoint in a fresh process."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from instep.probe import checkpoints
from instep.probe.checkpoints import MOST_FILES, MOST_STATES, Prediction
from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.adapter.variables import inner
from instep.probe.keras.patches import module, wrap
from instep.probe.keras.restarts import contents, values
from instep.probe.keras.restarts.calls import Call, Calls
from instep.probe.keras.restarts.predictor import Predictor, described
from instep.probe.session import Session
from instep.records.folders import TrainingFolder

# Every way of saving a model ends in one of these, or in a `tf.train.Checkpoint`.
_SAVERS: dict[str, dict[str, tuple[str, ...]]] = {
    "keras": {
        "saving.saving_lib": ("save_model", "save_weights_only"),
        "legacy.saving.legacy_h5_format": ("save_model_to_hdf5",),
    },
    "tf_keras": {
        "saving.saving_lib": ("save_model", "save_weights_only"),
        "saving.legacy.save": ("save_model", "save_weights"),
    },
}


class _Models:
    """Those that the first step trains, in the order of their first calls. A process's first replica stands for it."""

    def __init__(self, session: Session) -> None:
        self._recorder = session.recorder
        self.calls: list[Call] = []

    def number_of(self, call: Call) -> int | None:
        if self._recorder.steps or values.place(call.package) or not call.model.trainable_weights:
            return None
        if not any(known.model is call.model for known in self.calls):
            self.calls.append(call)
        return next(number for number, known in enumerate(self.calls) if known.model is call.model)


class Saving:
    """In the run that writes the checkpoints. What is saved is what a model held at one of these moments."""

    def __init__(self, session: Session, calls: Calls) -> None:
        self._session, self._models, self._predictor = session, _Models(session), Predictor(session, calls)
        self._batches: dict[int, tuple[Call, list[Any]]] = {}
        self._busy = False

    def follow(self, package: Any) -> None:
        for path, names in _SAVERS[package.__name__].items():
            for name in names:
                wrap(module(f"{package.__name__}.src.{path}"), name, self._save)
        if not values.on_torch(package):
            wrap(module("tensorflow").train.Checkpoint, "_write", self._write)

    def forward(self, call: Call, run: Callable[[], Any]) -> Any:
        output = run()  # which may build the model
        if (number := self._models.number_of(call)) is not None:

            def keep(*arrays: Any) -> None:
                if number not in self._batches:
                    self._batches[number] = call, list(map(np.array, arrays))

            values.fetch(call.package, keep, call.tensors)
        return output

    def _save(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._saving(getattr(model, "weights", ())):
            return original(model, *args, **kwargs)

    def _write(self, original: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        eager = module("tensorflow").executing_eagerly()
        with self._saving(checkpoint._saver._graph_view.breadth_first_traversal()[0] if eager else ()):
            return original(checkpoint, *args, **kwargs)

    @contextlib.contextmanager
    def _saving(self, objects: Iterable[Any]) -> Iterator[None]:
        """Only what is saved predicts: reading its statistics may take all workers, and then so does saving them."""
        before, self._busy = self._busy, True
        try:
            saved = {id(inner(each)) for each in objects if hasattr(each, "assign")}
            for number, (call, arrays) in self._batches.items():
                if not before and any(id(inner(weight)) in saved for weight in call.model.weights):
                    self._predict(number, call, arrays)
            yield
        finally:
            self._busy = before

    def _predict(self, number: int, call: Call, arrays: list[Any]) -> None:
        files, recorder = self._session.files, self._session.recorder
        try:
            args, kwargs = values.with_tensors(call.package, (call.args, call.kwargs), arrays)
            files.data("keras-inputs", recorder.rank, number).write_bytes(pickle.dumps((args, kwargs)))
        except Exception as error:
            prediction = Prediction(number, call.model.name, recorder.steps, error=described(error))
        else:
            prediction = self._predictor.predict(number, replace(call, args=args, kwargs=kwargs), recorder.steps)
        checkpoints.append(files, recorder.rank, prediction)


class Reloading:
    """In the fresh process. Its first step builds each model as ever, and then the checkpoints are tried on it."""

    def __init__(self, session: Session, replicas: Replicas, calls: Calls) -> None:
        self._session, self._replicas = session, replicas
        self._models, self._predictor = _Models(session), Predictor(session, calls)
        self._source = TrainingFolder(Path(session.plan.saved_by))
        self._fitted: list[Any] = []  # a GAN is saved as a whole, and called in parts
        session.before_end.append(self._try_all)

    def follow(self, package: Any) -> None:
        def fit(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            self._fitted.append(model)
            return original(model, *args, **kwargs)

        wrap(package.Model, "fit", fit)

    def forward(self, call: Call, run: Callable[[], Any]) -> Any:
        output = run()
        self._models.number_of(call)
        return output

    def _try_all(self) -> None:
        recorder = self._session.recorder
        if not (recorder.steps and self._models.calls):
            return
        for replica in self._replicas.local():  # or a `tf.function` in a model would end the script a second time
            replica.over_budget = False
        for number, call in enumerate(self._models.calls):
            if (inputs := self._source.data("keras-inputs", recorder.rank, number)).exists():
                args, kwargs = pickle.loads(inputs.read_bytes())
                for prediction in self._tried(number, replace(call, args=args, kwargs=kwargs)):
                    checkpoints.append(self._session.files, recorder.rank, prediction)

    def _tried(self, number: int, call: Call) -> Iterator[Prediction]:
        holders = 0
        # In one order on every worker, which is the newest first.
        for path in list(reversed(checkpoints.find(self._source, keras=True)))[: MOST_FILES * self._replicas.world]:
            file = checkpoints.for_loading(checkpoints.as_seen(self._source, path))
            try:
                kind = contents.kind_of(path)
            except Exception as error:
                yield Prediction(-1, "", 0, error=described(error), file=file)
                continue
            found = [] if kind == "other" else self._loaded(number, call, path, whole=kind == "model")
            yield from (replace(prediction, file=file) for prediction in found)
            if (holders := holders + bool(found)) == MOST_STATES:
                break

    def _loaded(self, number: int, call: Call, path: Path, *, whole: bool) -> list[Prediction]:
        model, unbuilt = call.model, ""
        owners = [model, *(one for one in self._fitted if one is not model and model in one._flatten_layers())]
        if whole:
            try:
                if (loaded := contents.rebuilt(call.package, path, owners, model)) is not None:
                    return [self._predictor.predict(number, replace(call, model=loaded))]
            except Exception as error:  # the script may read the file with `load_weights`, or name more of its code
                unbuilt = described(error)
        found = [
            replace(self._predictor.predict(number, call), missing=missing, unbuilt=unbuilt)
            for missing in contents.loadings(path, owners, model)
        ]
        return found or [Prediction(number, model.name, 0, unbuilt=unbuilt)] * bool(unbuilt)
