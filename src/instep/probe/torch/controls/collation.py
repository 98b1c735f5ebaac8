"""A collation that draws, as token masking does: repeated for each rank's batch under a seed of its own, and joined."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from instep.probe.torch import fingerprints, generators


def seeded(collate: Any, samples: list[Any], marks: list[int], shards: tuple[int, ...]) -> list[Any]:
    """A batch for each of the candidate's batches that these samples came from."""
    parts = []
    ends = list(itertools.accumulate(shards or [len(samples)]))
    for start, end in zip([0, *ends], ends, strict=False):
        with generators.borrowed():
            generators.seed(fingerprints.of(marks[start:end]))
            parts.append(collate(samples[start:end]))
    return parts


def concatenated(parts: list[Any]) -> Any:
    """The parts as one batch, or None if their shapes or types don't allow it."""
    try:
        return _concatenate(parts) if len(parts) > 1 else parts[0]
    except (RuntimeError, TypeError):
        return None


def paste(parts: list[Any], whole: Any) -> None:
    """Writes parts that were padded to different lengths over the whole batch's own collation, which has the padding.

    The side that is padded is the one with which most values agree.
    """
    columns = zip(*map(fingerprints.tensors_in, [whole, *parts]), strict=False)
    fitting = [(target, pieces) for target, *pieces in columns if _fit(target, pieces)]
    layouts = [[pair for column in fitting for pair in _windows(*column, at_end)] for at_end in (False, True)]
    for window, piece in max(layouts, key=lambda pairs: sum(int((a == b).sum()) for a, b in pairs)):
        window.copy_(piece)


def _concatenate(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Mapping):
        return type(first)({key: _concatenate([part[key] for part in parts]) for key in first})  # type: ignore[call-arg]
    if isinstance(first, tuple | list):
        return type(first)([_concatenate(list(column)) for column in zip(*parts, strict=True)])
    return torch.cat(parts)


def _fit(target: torch.Tensor, pieces: list[torch.Tensor]) -> bool:
    if not (target.dim() and target.is_contiguous() and all(piece.dim() == target.dim() for piece in pieces)):
        return False
    within = all(inner <= outer for piece in pieces for inner, outer in zip(piece.shape, target.shape, strict=True))
    return within and sum(map(len, pieces)) == len(target)


def _windows(target: torch.Tensor, pieces: list[torch.Tensor], at_end: bool) -> list[tuple[torch.Tensor, torch.Tensor]]:
    pairs = []
    for window, piece in zip(target.split([len(piece) for piece in pieces]), pieces, strict=True):
        for axis, size in enumerate(piece.shape):
            window = window.narrow(axis, (window.shape[axis] - size) * at_end, size)
        pairs.append((window, piece))
    return pairs
