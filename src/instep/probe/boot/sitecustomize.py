"""Starts the probe in every Python process of a training, under whichever interpreter it runs."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys


def _run(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start(here: str, module: str) -> None:
    # By its path, so that nothing else of instep's environment becomes importable.
    package = os.path.dirname(os.path.dirname(here))
    _run(importlib.util.spec_from_file_location("instep", os.path.join(package, "__init__.py")))
    importlib.import_module(module).start()


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if os.environ.get("INSTEP_PLAN"):
        if sys.version_info < (3, 10):  # noqa: UP036
            version = sys.version.split()[0]
            sys.stderr.write(f"instep needs Python 3.10 or later to train, and {sys.executable} is {version}.\n")
            os._exit(70)
        try:
            _start(here, "instep.probe.start")
        except Exception as error:
            # Python would carry on without the probe, and the script could then overwrite the user's files.
            sys.stderr.write(f"instep's probe could not start under Python {sys.version.split()[0]}: {error!r}\n")
            os._exit(70)
    elif os.environ.get("INSTEP_WATCH"):
        with contextlib.suppress(Exception):  # the watch then says that it saw nothing
            _start(here, "instep.probe.watch")
    _run(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # the one that this file hides


if __name__ == "sitecustomize":
    _boot()
