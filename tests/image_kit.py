"""An image with the oldest Python and torch that instep supports, and without instep."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

_PROGRAMS = ("sh", "rm", "mkdir", "sleep", "env")
_ETC = {"passwd": "root:x:0:0::/root:/bin/sh", "group": "root:x:0:", "hosts": "127.0.0.1 localhost"}
_OF_GLIBC = ("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1", "libresolv.so.2")


def oldest_python():
    if not (python := os.environ.get("INSTEP_OLDEST_PYTHON")):
        pytest.skip("INSTEP_OLDEST_PYTHON names no conda environment with the oldest torch; .ci/run makes one")
    return Path(python)


def build(root):
    """That conda environment, which needs nothing but glibc, and a shell."""
    prefix = oldest_python().parents[1]
    for folder in ("opt", "bin", "etc", "tmp", "proc", "sys", "dev", "var/tmp", ".singularity.d/env"):
        (root / folder).mkdir(parents=True)
    if subprocess.run(["cp", "-al", prefix, root / "opt/torch"], capture_output=True).returncode:
        shutil.rmtree(root / "opt/torch", ignore_errors=True)
        subprocess.run(["cp", "-a", prefix, root / "opt/torch"], check=True)
    programs = [shutil.which(name) for name in _PROGRAMS]
    libraries = set(re.findall(r"/\S+\.so[.\d]*", subprocess.check_output(["ldd", *programs], text=True)))
    glibc = next(Path(path).parent for path in libraries if "/libc.so" in path)
    for library in (*map(Path, libraries), *(glibc / name for name in _OF_GLIBC)):
        (copy := root / library.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, copy)
    for program in programs:
        shutil.copy(program, root / "bin")
    (root / ".singularity.d/env/90-image.sh").write_text("export PATH=/opt/torch/bin:/bin IN_IMAGE=yes\n")
    for name, text in _ETC.items():
        (root / "etc" / name).write_text(text + "\n")
    return root
