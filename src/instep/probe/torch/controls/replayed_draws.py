"""Gives the reference the random numbers that the ranks drew inside each step, joined or in turn.

So noise (of a VAE, of diffusion) and randomly chosen batches don't depend on how the batch is split.
"""

from __future__ import annotations

import collections
import pickle
import sys
from functools import cached_property
from typing import Any

import torch

from instep.probe.session import Session
from instep.probe.torch import fingerprints
from instep.probe.torch.adapter.draws import Draws
from instep.probe.torch.controls.shards import Shards
from instep.probe.torch.events import Draw
from instep.records.facts import PERMUTATIONS, Applied
from instep.records.reference import redealt

# What every rank drew at one line the first time, the second time, and so on: the value, and its `Draw.bounds`.
_Rounds = collections.deque[list[tuple[Any, tuple[int, ...]]]]


class ReplayedDraws:
    def __init__(self, session: Session, draws: Draws, shards: Shards) -> None:
        self._session, self._draws, self._shards = session, draws, shards
        self._aliases: dict[str, str] = {}
        session.events.on(Draw, self._replace)

    @cached_property
    def _theirs(self) -> dict[str, _Rounds]:
        plan = self._session.reference
        ranks = [pickle.loads(plan.files.data("draws", rank, 0).read_bytes()) for rank in plan.drawing_ranks]
        common = [site for site in (ranks[0] if ranks else ()) if all(site in rank for rank in ranks)]
        return {site: _Rounds(map(list, zip(*(rank[site] for rank in ranks), strict=False))) for site in common}

    def _rounds(self, site: str) -> _Rounds | None:
        theirs, aliases = self._theirs, self._aliases
        if site not in theirs and site not in aliases and self._draws.training and self._session.reference.other_script:
            # In a refactored script the lines differ: the same functions are paired in order.
            free = [other for other in theirs if other not in aliases.values() and other.split()[0] == site.split()[0]]
            aliases[site] = free[0] if free else site
        return theirs.get(aliases.get(site, site))

    def _replace(self, event: Draw) -> None:
        if not (rounds := self._rounds(event.site)):
            return
        session, own = self._session, event.value
        plan, (rank, world) = session.reference, session.seat
        count = plan.merged * world if plan.in_turn else len(rounds[0])
        served, rounds[0] = rounds[0][:count], rounds[0][count:]
        if not rounds[0]:
            rounds.popleft()
        parts = [part for part, _ in served]
        if plan.deal == "redealt":
            value = None if event.function in PERMUTATIONS else self._redeal(parts, own)
        else:
            mine = parts[len(parts) * rank // world : len(parts) * (rank + 1) // world]
            value = self._join(event.site, mine or parts[:1], own)
        if value is None or any(bounds != event.bounds for _, bounds in served):
            session.unmatched(event.site)
            return
        session.applied(Applied.REPLAYED_DRAWS)
        if not isinstance(own, torch.Tensor):
            event.value = value
        elif own.shape != value.shape:
            event.value = value.to(own.device, own.dtype).requires_grad_(own.requires_grad)
        else:
            own.data.copy_(value)

    def _join(self, site: str, parts: list[Any], own: Any) -> Any:
        """The ranks' draws as the one that the reference asked for, or None if it can't be made of them."""
        shape, first = tuple(getattr(own, "shape", ())), tuple(getattr(parts[0], "shape", ()))
        if shape == first and len({fingerprints.of(part) for part in parts}) == 1:
            return parts[0]
        concatenate = torch.cat if isinstance(own, torch.Tensor) else sys.modules["numpy"].concatenate
        for axis in range(len(shape) if len(shape) == len(first) else 0):
            others_agree = all(p.shape[:axis] + p.shape[axis + 1 :] == shape[:axis] + shape[axis + 1 :] for p in parts)
            if others_agree and sum(part.shape[axis] for part in parts) == shape[axis]:
                joined = concatenate(parts, axis)
                # Several rows for each sample, as for its crops, may be ordered by sample or by crop.
                if (
                    len(parts) > 1
                    and self._draws.marks
                    and shape[axis] not in (self._draws.rows, self._draws.batch_size)
                ):
                    self._session.unmatched(site)
                by_rank = self._shards.split(len(joined)) if axis == 0 and self._draws.marks else []
                rows = [row for rank in by_rank for row in rank]
                return joined[sorted(range(len(rows)), key=rows.__getitem__)] if rows else joined
        if shape != first or shape[:1] != (self._session.reference.widen,):
            return None
        self._session.facts.enlarged = len(parts)
        return concatenate(parts)

    def _redeal(self, parts: list[Any], own: Any) -> Any:
        """A draw with a row for each sample goes with the samples."""
        rank, world = self._session.seat
        if isinstance(own, torch.Tensor) and own.dim() and all(part.shape == own.shape for part in parts):  # noqa: SIM102
            if len(own) == self._draws.batch_size:
                return torch.cat(parts)[redealt(len(own) * len(parts), rank, world)]
        return parts[0] if len({fingerprints.of(part) for part in parts}) == 1 else None
