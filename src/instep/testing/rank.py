"""One rank of a test that has the ranks marker. Run as a module."""

import ast
import importlib
import importlib.util
import json
import os
import pickle
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from _pytest.assertion.rewrite import rewrite_asserts

from instep.probe import loopback
from instep.probe.hooks import when_imported
from instep.records.folders import TrainingFolder, write_whole


def main(files: TrainingFolder, test: dict[str, Any]) -> None:
    def tell(kind: str, text: str = "") -> None:
        outcome = {"kind": kind, "text": text, "time": time.time()}
        write_whole(files.message("outcome", os.environ["RANK"]), json.dumps(outcome))

    def overdue() -> None:
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        own = [entry for entry in stack if entry.filename != __file__ and not entry.filename.startswith("<frozen")]
        tell("timeout", f"ran into the timeout of {test['timeout']:g} s at\n{''.join(traceback.format_list(own))}")

    timer = threading.Timer(test["timeout"], overdue)
    try:
        body = _prepare(test)
        timer.start()
        body()
    except pytest.skip.Exception as skipped:
        tell("skipped", str(skipped))
    except pytest.xfail.Exception as expected:
        tell("xfailed", str(expected))
    except BaseException as error:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [entry for entry in report.stack if entry.filename != __file__]
        tell("failed", "".join(report.format()))
    else:
        tell("passed")
    timer.cancel()
    # Leaving would break a peer's collective, and its error would bury the real one. The test's process ends us.
    threading.Event().wait()


def _prepare(test: dict[str, Any]) -> Callable[[], None]:
    sys.path[:] = test["search_path"]
    _seed(test["seed"])
    module = _load(test["module"], test["file"])
    instance = pickle.loads(test["instance"])
    function = getattr(module if instance is None else instance, test["name"])
    arguments = {name: pickle.loads(value) for name, value in test["arguments"].items()}
    if test["process_group"] and importlib.util.find_spec("torch"):
        torch, dist = importlib.import_module("torch"), importlib.import_module("torch.distributed")
        if test["backend"] == "nccl":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(test["backend"])
    _seed(test["seed"])
    return lambda: function(**arguments)


def _load(name: str, file: str) -> ModuleType:
    """Imports the test's module with pytest's rewritten assertions, which show the values that they compared."""
    source = Path(file).read_bytes()
    tree = ast.parse(source, file)
    rewrite_asserts(tree, source, file)
    _import_parents(name, Path(file))
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = file, name.rpartition(".")[0]
    exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
    return module


def _import_parents(name: str, file: Path) -> None:
    """In pytest's importlib mode, the packages in a test module's name need not be importable."""
    if parent := name.rpartition(".")[0]:
        _import_parents(parent, file.parent)
        try:
            importlib.import_module(parent)
        except ModuleNotFoundError:
            sys.modules[parent] = ModuleType(parent)
            sys.modules[parent].__path__ = [str(file.parent)]


def _seed(seed: int) -> None:
    random.seed(seed)
    when_imported("numpy.random", lambda module: module.seed(seed))
    when_imported("torch", lambda module: module.manual_seed(seed))
    when_imported("tensorflow", lambda module: module.random.set_seed(seed))


if __name__ == "__main__":
    loopback.install(TrainingFolder(Path(sys.argv[1])))
    main(TrainingFolder(Path(sys.argv[1])), pickle.loads(Path(sys.argv[2]).read_bytes()))
