"""The modules of torch's classes that have moved since its oldest supported version."""

from __future__ import annotations

import sys


def of_fsdp2() -> str:
    return "torch.distributed._composable.fsdp" if _is_before("2.6") else "torch.distributed.fsdp"


def of_placements() -> str:
    return f"torch.distributed.{'_tensor' if _is_before('2.5') else 'tensor'}.placement_types"


def _is_before(release: str) -> bool:
    version = getattr(sys.modules.get("torch"), "__version__", None)
    return version is not None and bool(
        version < f"{release}.0.dev0"
    )  # torch's own kind of text, which orders versions
