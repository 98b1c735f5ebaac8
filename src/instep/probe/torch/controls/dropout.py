"""Turns dropout off, as each side would draw other masks."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from instep.probe.hooks import substitute, wrap
from instep.probe.session import Session
from instep.probe.torch.compilers import applied
from instep.records.facts import Applied


def install(session: Session) -> None:
    def dropout(original: Any) -> Any:
        def off(input: Any, p: float = 0.5, training: bool = True, *args: Any, **kwargs: Any) -> Any:
            if p > 0 and kwargs.get("train", training):
                applied(session, Applied.NO_DROPOUT)
            return input

        return off

    def attention(original: Any) -> Any:
        def off(
            query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *a: Any, **k: Any
        ) -> Any:
            if dropout_p > 0:
                applied(session, Applied.NO_DROPOUT)
            return original(query, key, value, attn_mask, 0.0, *a, **k)

        return off

    def recurrent(original: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if module.dropout > 0:
            applied(session, Applied.NO_DROPOUT)
            module.dropout = 0.0

    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
        substitute(functional, name, dropout)
    substitute(torch, "dropout", dropout)
    substitute(functional, "scaled_dot_product_attention", attention)
    wrap(nn.RNNBase, "__init__", recurrent)
