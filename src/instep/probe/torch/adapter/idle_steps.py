"""Hides the optimizer step, at a rate of 0, by which torch.distributed.checkpoint makes an optimizer's state."""

from __future__ import annotations

import sys
from typing import Any

from instep.probe.hooks import wrap_once_imported


def install() -> None:
    wrap_once_imported("torch.distributed.checkpoint.state_dict:_init_optim_state", _unseen)


def _unseen(original: Any, *args: Any, **kwargs: Any) -> Any:
    module = sys.modules["torch.optim.optimizer"]
    tables = [module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks]
    hooks = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        return original(*args, **kwargs)
    finally:
        for table, kept in zip(tables, hooks, strict=True):
            table.update(kept)
