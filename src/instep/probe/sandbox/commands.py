"""Other programs that a training starts. Python among them keeps the probe, whatever its environment."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from instep.probe import boot
from instep.probe.hooks import wrap
from instep.probe.sandbox.object_stores import programs
from instep.probe.sandbox.overlay import Overlay
from instep.probe.sandbox.redirect import patch
from instep.records.folders import TrainingFolder, write_whole
from instep.records.plan import PLAN_VARIABLE, Plan

TOOLS = ("rm", "rmdir", "mv", "cp", "mkdir", "touch", "ln", "tee")  # see tools.py
_LAUNCHERS = ("python", "python3", "torchrun", "accelerate")
_BOOT = os.path.dirname(boot.__file__)
_RUN_TOOL = "import sys; del sys.path[0]; from instep.probe.sandbox.tools import main; main()"  # 3.10 has no -P
_WITH_PROBE = """#!/bin/sh
export {variable}={plan}
case ":$PYTHONPATH:" in *:{boot}:*) ;; *) export PYTHONPATH={boot}${{PYTHONPATH:+:$PYTHONPATH}} ;; esac
"""
_NEXT_ON_PATH = """IFS=:
for folder in $PATH; do
  if [ -x "$folder/{name}" ] && ! [ "$folder/{name}" -ef "$0" ]; then exec "$folder/{name}" "$@"; fi
done
echo "{name}: not found" >&2
exit 127
"""


def guards(plan: Plan, search_path: str) -> str:
    """A folder for the front of that PATH. Its `python` can't lose the probe."""
    if not (plan.files.programs / _LAUNCHERS[-1]).exists():
        _write_programs(plan.files, {name: _NEXT_ON_PATH.format(name=name) for name in _LAUNCHERS})
    programs.add_guards(plan, search_path)
    return str(plan.files.programs)


def write_file_tools(files: TrainingFolder) -> None:
    """Where no overlay can be mounted: an `rm`, a `cp` and others that see Python's."""
    tool = shlex.join([sys.executable, "-c", _RUN_TOOL])
    _write_programs(files, {name: f'exec {tool} {name} "$@"\n' for name in TOOLS})


def _write_programs(files: TrainingFolder, bodies: dict[str, str]) -> None:
    start = _WITH_PROBE.format(variable=PLAN_VARIABLE, plan=shlex.quote(str(files.plan)), boot=shlex.quote(_BOOT))
    for name, body in bodies.items():
        draft = files.programs / f".{name}-{os.urandom(4).hex()}"
        write_whole(draft, start + body)
        draft.chmod(0o755)
        draft.replace(files.programs / name)


def install(overlay: Overlay | None, plan: Plan) -> None:
    def guarded(env: Mapping[Any, Any]) -> dict[str, str]:
        plain = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        folder = guards(plan, plain.get("PATH", os.defpath))
        for name, entry, default in (("PATH", folder, os.defpath), ("PYTHONPATH", _BOOT, "")):
            others = [other for other in plain.get(name, default).split(":") if other and other != entry]
            plain[name] = ":".join([entry, *others])
        return {**plain, PLAN_VARIABLE: str(plan.files.plan)}

    def popen(call: Any, process: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        if len(rest) < 7:  # the others are as good as always given by name
            kwargs["env"] = guarded(os.environ if kwargs.get("env") is None else kwargs["env"])
            if overlay:
                args, kwargs["cwd"] = _in_the_overlay(overlay, args, kwargs.get("cwd"))
        return call(process, args, *rest, **kwargs)

    def system(call: Any, command: Any) -> Any:
        env = guarded(os.environ)
        exports = " ".join(f"{name}={shlex.quote(env[name])}" for name in ("PATH", "PYTHONPATH", PLAN_VARIABLE))
        return call(f"export {exports}; {os.fsdecode(command)}")

    patch("subprocess:Popen.__init__", popen)
    wrap(os, "system", system)


def _is_git(args: Any) -> bool:
    words = args.split() if isinstance(args, str) else args
    return isinstance(words, (list, tuple)) and bool(words) and os.path.basename(os.fsdecode(words[0])) == "git"


def _in_the_overlay(overlay: Overlay, args: Any, cwd: Any) -> tuple[Any, str | None]:
    """Real paths for the working folder, and for each argument that names a file which the training wrote."""

    def real(word: Any) -> Any:
        with contextlib.suppress(OSError, ValueError):
            place = overlay.locate(os.path.join(os.fsdecode(cwd or "."), text := os.fsdecode(word)))
            if place.upper and ("/" in text or "." in text) and overlay.real(place) != (place.path or "/"):
                return overlay.real(place)
        return word

    if isinstance(args, (list, tuple)) and args:
        # Python sees the overlay, once it has found its script.
        count = 2 if os.path.basename(os.fsdecode(args[0])).startswith(_LAUNCHERS) else len(args)
        args = [*map(real, args[:count]), *args[count:]]
    folder = overlay.locate(cwd or ".") if cwd or _is_git(args) else None
    while folder and not folder.lower and folder.upper and _is_git(args):  # it looks upwards for the repository
        folder = overlay.locate(os.path.dirname(folder.path))
    return args, overlay.real(folder) if folder else None
