"""Which interpreter and framework a set-up trains with, and whether it can start at all."""

import os
import re
import shutil
import sys
from importlib.util import find_spec

from instep.errors import InputError
from instep.records.containers import Container
from instep.records.setups import Setup
from instep.text import decode

_IMPORTS = r"^\s*(from\s+|import\s+([\w. ]+,\s*)*)"
_IMPORTS_KERAS = re.compile(_IMPORTS + r"(tensorflow|keras|tf_keras)\b", re.MULTILINE)
_IMPORTS_TORCH = re.compile(_IMPORTS + r"torch\b|KERAS_BACKEND.*torch", re.MULTILINE)


def check_startable(setup: Setup) -> None:
    for name, value in setup.env.items():
        if not name or "=" in name or "\0" in name + value:
            shown = "=...".join([name.partition("=")[0], *[""] * ("=" in name)])  # what follows may be a secret
            raise InputError(
                f"{shown!r} can't be set: a variable needs a name without `=`, and holds no NUL character."
            )
    if not setup.cwd.is_dir():
        raise InputError(f"The working folder {setup.cwd} does not exist.")
    if setup.guard != "none" and setup.cwd.resolve().is_relative_to("/dev"):
        raise InputError(f"Writes under /dev can't be guarded, and {setup.cwd} lies there. Move the project.")
    if setup.script and not setup.script.is_file():
        problem = "is a folder; name the file in it" if setup.script.is_dir() else "does not exist; check its path"
        raise InputError(f"The script {setup.script} {problem}.")
    if setup.script and setup.script.suffix in (".sh", ".bash", ".ipynb"):
        raise InputError(
            f"{setup.script.name} is not a Python script. Give a launch command instead: `-- bash train.sh` "
            "after instep check's options, or `command:` in a suite."
        )
    if setup.container:  # its programs can't be seen from here
        return _check_container(setup.container)
    if setup.python and not _find(setup.python, setup):
        raise InputError(f"The interpreter {setup.python} does not exist or is not executable; check its path.")
    if setup.command and not _find(setup.command[0], setup):
        program = setup.concealer.text(setup.command[0])  # it may be a whole line of shell
        raise InputError(f"The program {program} was not found or is not executable; check PATH or its path.")


def _check_container(container: Container) -> None:
    if not container.image or container.image.startswith("-"):
        raise InputError(f"{container.image!r} is no image. Give a file, such as train.sif, or a name in a registry.")
    if container.is_on_disk and not os.path.exists(container.image):
        raise InputError(f"The image {container.image} does not exist; check its path.")
    for folder in container.mounts:
        if not os.path.exists(folder):
            raise InputError(
                f"{folder} is to be mounted, and does not exist. A mount is one path, the same inside and outside; "
                "for any other, give the runtime's own option."
            )


def interpreter(setup: Setup) -> str:
    if setup.python is None:
        return "python3" if setup.container else _default_interpreter()
    if os.sep in setup.python:
        return str(setup.cwd / setup.python)
    return setup.python if setup.container else shutil.which(setup.python) or setup.python


def _default_interpreter() -> str:
    """instep's own, unless that has no framework, as under pipx, and another environment is active."""
    active = (os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
    others = (os.path.join(folder, "bin", "python") for folder in active if folder)
    has_framework = find_spec("torch") or find_spec("tensorflow")
    return sys.executable if has_framework else next(filter(os.path.exists, others), sys.executable)


def programs_folder(setup: Setup) -> str:
    """It goes first on PATH: a command's `python` and `torchrun` are the case's, whether or not they were activated."""
    return "" if setup.env.get("PATH") else os.path.dirname(interpreter(setup))


def _find(program: str, setup: Setup) -> str | None:
    path = setup.env.get("PATH") or os.pathsep.join([programs_folder(setup), os.environ.get("PATH", "")])
    return shutil.which(str(setup.cwd / program) if os.sep in program else program, path=path)


def framework_of(setup: Setup) -> str:
    if setup.framework:
        return setup.framework
    text = decode(setup.script.read_bytes()) if setup.script and setup.script.is_file() else ""
    on_torch = _IMPORTS_TORCH.search(text) or setup.env.get("KERAS_BACKEND") == "torch"
    return "tensorflow" if _IMPORTS_KERAS.search(text) and not on_torch else "torch"
