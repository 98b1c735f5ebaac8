"""Under the kernel's overlays, renames fail that would have worked: each top folder is a file system of its own."""

from __future__ import annotations

import errno
import os
import shutil
from typing import Any

from instep.probe.sandbox.calls import replace_everywhere
from instep.probe.sandbox.overlay import refusal


def install() -> None:
    replace_everywhere({os.rename: _rename, os.replace: _rename})


def _rename(call: Any, src: Any, dst: Any, **folders: Any) -> None:
    """An unprivileged overlay also refuses to rename a folder of the user's."""
    try:
        call(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or any(folder is not None for folder in folders.values()):
            raise
        source, target = os.fsdecode(src), os.fsdecode(dst)
        is_folder = os.path.isdir(source) and not os.path.islink(source)
        if is_folder and os.path.isdir(target) and os.listdir(target):
            raise refusal(errno.ENOTEMPTY) from None
        draft = os.path.join(os.path.dirname(target.rstrip("/")), f".instep-{os.urandom(6).hex()}")
        if is_folder:
            shutil.copytree(source, draft, symlinks=True)
        else:
            shutil.copy2(source, draft, follow_symlinks=False)
        try:
            call(draft, target)
            _remove(source)
        finally:
            _remove(draft)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
