"""Where a result came from: the commit, the set-ups, the devices, the versions and the files."""

import hashlib
import os
import platform
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from instep import __version__
from instep.launch.software import interpreter
from instep.records import store
from instep.records.folders import TrainingFolder
from instep.records.setups import Devices, Setup
from instep.runs.owners import git
from instep.suite.cases import Case
from instep.suite.load import Suite
from instep.text import decode

MAX_FILES = 50_000  # a fingerprint looks at no more; past that a retry trains again
_CODE = {".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".cfg", ".ini", ".gin", ".so"}


def of_suite(suite: Suite) -> dict[str, Any]:
    commit = git(suite.path.parent, "rev-parse", "HEAD")
    return {
        "suite": suite.name,
        "suite_file": str(suite.path),
        "commit": commit,
        "uncommitted_changes": bool(commit and git(suite.path.parent, "status", "--porcelain", "-uno")),
        "host": platform.node(),
        "versions": {"instep": __version__, "python": platform.python_version()},
    }


def of_case(case: Case) -> dict[str, Any]:
    return {"candidate": _of_setup(case.candidate), "reference": case.reference and _of_setup(case.reference)}


def _of_setup(setup: Setup) -> dict[str, Any]:
    words = setup.concealer.words((*setup.command, *setup.args))
    program = words[: len(setup.command)] or (["-m", setup.module] if setup.module else [str(setup.script)])
    return {
        "program": program,
        "args": words[len(setup.command) :],
        "ranks": setup.ranks,
        "python": setup.python or interpreter(setup),
        **({"container": setup.concealer.text(setup.container.image)} if setup.container else {}),
        "cwd": str(setup.cwd),
        "env": sorted({*setup.env, *setup.secrets}),  # names alone: people put tokens there
    }


def of_devices(devices: Devices) -> dict[str, Any]:
    about = {"kind": devices.kind, "backend": devices.backend, "names": list(devices.names)}
    return about | {"description": devices.describe()}


def of_frameworks(trained: Iterable[tuple[str, TrainingFolder]]) -> dict[str, dict[str, str]]:
    """The versions that each side's first training loaded."""
    versions: dict[str, dict[str, str]] = {}
    for name, files in trained:
        side = "reference" if "reference" in name else "candidate"
        if name != "preflight" and side not in versions and (traces := files.traces()):
            versions[side] = traces[0].header.versions
    return versions


def fingerprint(suite: Suite, case: Case) -> str | None:
    """Changes with the suite, with any code or settings in the case's folders, and with its installed packages.

    Other cases' scripts are left out unless some file mentions them, so that mending one doesn't retrain the rest.
    """
    images = [side.container for side in case.sides if side.container]
    if not all(image.is_on_disk and os.path.isfile(image.image) for image in images):
        return None  # a name may have come to mean another image
    folders = {suite.path.parent, *(side.cwd for side in case.sides)}
    folders |= {side.script.parent for side in case.sides if side.script}
    for side in case.sides:
        search_path = side.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        folders |= {side.cwd / entry for entry in search_path.split(os.pathsep) if entry}
    own = {suite.path, *(path for side in case.sides for path in files_named_by(side))}
    own |= {Path(image.image) for image in images}
    if (baseline := case.full.baseline_path) and os.path.isfile(baseline):
        own.add(baseline)
    code = set()
    for count, path in enumerate(path for folder in folders for path in _files_under(folder)):
        if count > MAX_FILES:
            return None
        if path.suffix in _CODE:
            code.add(path)
    foreign = {side.script for other in suite.cases for side in other.sides if side.script} - own
    try:
        used = _with_mentioned((code | own) - foreign, foreign & code)
        marks = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(used)]
    except OSError:
        return None
    return hashlib.sha256(repr((__version__, marks, [_packages(side) for side in case.sides])).encode()).hexdigest()


def files_named_by(setup: Setup) -> list[Path]:
    """Its script, and those in its command, arguments and variables."""
    named = (setup.cwd / word.rpartition("=")[2] for word in (*setup.command, *setup.args, *setup.env.values()))
    return [path for path in (*named, setup.script) if path and os.path.isfile(path)]


def _files_under(folder: Path) -> Iterator[Path]:
    home = store.home()
    for parent, folders, files in os.walk(folder):
        if "pyvenv.cfg" in files or Path(parent) == home:
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
        yield from (Path(parent, name) for name in files)


def _with_mentioned(used: set[Path], scripts: set[Path]) -> set[Path]:
    unread = list(used)
    while unread and (left := scripts - used):
        if (path := unread.pop()).suffix in (".py", ".sh"):
            text = decode(path.read_bytes())
            found = [script for script in left if re.search(rf"\b{re.escape(script.stem)}\b", text)]
            used.update(found)
            unread += found
    return used


def _packages(setup: Setup) -> list[str]:
    """The names of the folders that record an interpreter's packages hold their versions."""
    python = Path(interpreter(setup))
    return sorted(path.name for path in python.parent.parent.glob("lib/*/*-packages/*.dist-info"))
