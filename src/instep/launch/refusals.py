"""What a guard refused, and whether that is why a training broke."""

import os
import re
from pathlib import Path

from instep.errors import InputError
from instep.records.folders import TrainingFolder
from instep.records.guarding import Guarding

_SHOWN = 5
_DENIED = re.compile(r"denied|permi(ssion|tted)|read-?only|unable to (open|create)|can(no|')t (open|create)", re.I)
_WORD = re.compile(r"[^\s'\"`‘’:,()\[\]]+")  # noqa: RUF001
_TO_OUTPUT = "Give the script {output} as the folder for it"
_UNDER_LANDLOCK = f"{_TO_OUTPUT}, or use a machine that allows user namespaces, where every write is kept apart."


def require_guard(guarding: Guarding | None) -> None:
    if guarding and guarding.guard is None:
        raise InputError(
            f"Nothing was trained, as the kernel can't guard your files here ({'; '.join(guarding.unavailable)}). "
            "Without a guard, compiled code and shell commands can overwrite real checkpoints with junk weights. "
            "To train all the same, give `--guard none`, `guard: none` in a suite, or INSTEP_GUARD=none."
        )


def refused_paths(files: TrainingFolder) -> list[str]:
    return os.fsdecode(files.refused.read_bytes()).split("\0")[:-1] if files.refused.exists() else []


def remark(paths: list[str]) -> str:
    listed = ", ".join(paths[:_SHOWN]) + (f" and {len(paths) - _SHOWN} more" if len(paths) > _SHOWN else "")
    return f"instep's guard refused a write by compiled code to {listed}. {_UNDER_LANDLOCK}"


def blame(files: TrainingFolder, cwd: Path, error: str) -> str | None:
    """The guard's part in a crash with that error, and the remedy. None if the crash is the script's own."""
    guarding = Guarding.read(files) or Guarding()
    paths = refused_paths(files)
    last_lines = error.splitlines()[-12:]
    if paths and any(_DENIED.search(line) or any(path in line for path in paths) for line in last_lines):
        return remark(paths[::-1])
    for line in reversed(last_lines):
        if "instep refused " in line:  # a write to an object store; the message has its remedy
            return line[line.index("instep refused ") :]
        named = [Path(os.path.normpath(cwd / word)) for word in _WORD.findall(line) if len(word) < 250 or "/" in word]
        if guarding.guard == "mount" and _is_of_the_mounts(line, named, guarding):
            return (
                f"instep's overlay could not take a write: {line.strip()[:400]}. {_TO_OUTPUT}, or choose the other "
                "guard with `--guard landlock` or `guard: landlock`."
            )
        if guarding.guard != "mount" and re.search("no such file|not found|does not exist", line, re.I):
            for path in named:
                if os.path.exists(files.as_written(path)) and not os.path.lexists(path):
                    return (
                        f"{path} was written in instep's overlay, where only Python sees it, and other code then "
                        f"looked for it. {_UNDER_LANDLOCK}"
                    )
    return None


def _is_of_the_mounts(line: str, named: list[Path], guarding: Guarding) -> bool:
    if "Read-only file system" in line:
        return any(path.is_relative_to(folder) for path in named for folder in guarding.read_only)
    return bool(re.search("Value too large for defined data type|Invalid cross-device link|resource busy: ", line))
