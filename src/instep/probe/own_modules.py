"""The files of the user's own that this process has imported."""

from __future__ import annotations

import os
import sys

from instep.probe import frames

_OURS = os.path.dirname(os.path.realpath(frames.PROBE_FOLDER)) + os.sep


def files() -> list[str]:
    # Not getattr: a lazy module would import more of itself.
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    found = [names.get("__file__") for names in modules]
    # Python takes the script's `__file__` away before the exit handlers run.
    found.append(getattr(getattr(sys.modules.get("__main__"), "__loader__", None), "path", None))
    own = (file for file in found if isinstance(file, str) and frames.is_users(file) and os.path.isfile(file))
    return sorted(file for file in set(map(os.path.realpath, own)) if not file.startswith(_OURS))
