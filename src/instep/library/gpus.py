"""Which GPU is this rank's."""

from __future__ import annotations

import sys
from typing import Any

_found: list[Any] = []


def own_gpu() -> Any:
    """torch's current device stays 0 in a script that only moves its tensors, as with `.to(rank)`."""
    torch = sys.modules["torch"]
    if current := torch.cuda.current_device():
        return torch.device("cuda", current)
    if not _found:  # asking every device is slow
        used = [torch.cuda.memory_allocated(index) for index in range(torch.cuda.device_count())]
        if not any(used):
            return torch.device("cuda", 0)
        _found.append(torch.device("cuda", used.index(max(used))))
    return _found[0]


def used_gpu() -> Any:
    """None while the rank has put nothing on one."""
    torch = sys.modules["torch"]
    return own_gpu() if torch.cuda.is_initialized() and torch.cuda.max_memory_allocated(own_gpu()) else None
