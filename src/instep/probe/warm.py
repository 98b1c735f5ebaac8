"""A warm start: the script runs in a fork of a process that has imported torch, if it can't tell the difference.

Whether it can is seen in a cold start. Other libraries are imported anew each time, since they read the rank and take
functions from torch as they are imported.
"""

from __future__ import annotations

import builtins
import os
import runpy
import sys
import tempfile
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from instep.probe import frames
from instep.probe.hooks import when_imported, wrap
from instep.records.folders import TrainingFolder, write_whole

# Every optimizer imports the compiler. The probe's modules patch nothing until they are told to.
MODULES = ("torch", "torch._dynamo", "instep.probe.start", "instep.probe.torch.install")


def watch_for_differences(files: TrainingFolder) -> None:
    """Leaves a message if the script would run otherwise after a warm start."""
    environment = dict(os.environ)

    def needs_a_cold_start() -> None:
        write_whole(files.message("cold", 0), "true")

    def compile(original: Any, *args: Any, **kwargs: Any) -> Any:
        needs_a_cold_start()  # the compiler's tables must hold the probe's patches
        return original(*args, **kwargs)

    def imported(torch: ModuleType) -> None:
        # Such a variable may have torch open a log as it is imported, which nothing would guard.
        is_configured = dict(os.environ) != environment or any(name.startswith("TORCH_") for name in environment)
        if is_configured or frames.is_users(torch.__file__ or ""):
            needs_a_cold_start()
        wrap(torch, "compile", compile)

    when_imported("torch", imported)


def run(argv: list[str]) -> None:
    """Does what `python SCRIPT ...` or `python -m MODULE ...` would, with the probe."""
    from instep.probe.start import start

    tempfile.tempdir = None
    torch = sys.modules["torch"]
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and 0 < int(threads) != torch.get_num_threads():
        torch.set_num_threads(int(threads))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    is_module = argv[1] == "-m"
    sys.orig_argv, sys.argv = argv, ["-m", *argv[3:]] if is_module else argv[1:]
    start()
    if not getattr(sys.flags, "safe_path", False):  # Python 3.10 lacks it
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(argv[1])))
    if is_module:
        runpy._run_module_as_main(argv[2])  # type: ignore[attr-defined]
        return
    loader = SourceFileLoader("__main__", argv[1])
    vars(main).update(__file__=argv[1], __cached__=None, __loader__=loader)
    exec(loader.source_to_code(loader.get_data(argv[1]), argv[1]), vars(main))
