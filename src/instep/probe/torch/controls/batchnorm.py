"""BatchNorm's statistics are each rank's own. These controls keep that from passing for a fault."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from instep.probe.hooks import substitute, wrap
from instep.probe.session import Session
from instep.probe.torch.adapter.models import UNNAMED, Models
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.compilers import applied, untraced
from instep.probe.torch.controls.shards import Shards
from instep.probe.torch.events import StepEnded
from instep.records.facts import Applied


class ResetStatistics:
    """Each rank's would otherwise leak into its evaluation, and pass for a wrong metric."""

    def __init__(self, session: Session, models: Models, weights: Weights) -> None:
        self._models, self._weights = models, weights.follow()
        session.events.on(StepEnded, self._reset)

    def _reset(self, _: StepEnded) -> None:
        first, buffers = self._weights.first_buffers, self._models.buffers()
        for name in self._models.batchnorm_buffers():
            if name in first and name in buffers:
                buffers[name].data.copy_(first[name])


def ignore_the_batch() -> None:
    """BatchNorm then only scales and shifts, by statistics of zero and one."""

    def batch_norm(original: Any) -> Any:
        def fixed(
            input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None, *a: Any, **k: Any
        ) -> Any:
            return original(input, input.new_zeros(input.shape[1]), input.new_ones(input.shape[1]), weight, bias)

        return fixed

    substitute(functional, "batch_norm", batch_norm)


class BatchNormByRank:
    """The reference normalises each rank's rows separately, as the candidate does, and keeps rank 0's statistics."""

    def __init__(self, session: Session, models: Models, weights: Weights, shards: Shards) -> None:
        self._session, self._models, self._shards = session, models, shards
        weights.follow()  # which names the layers
        substitute(functional, "batch_norm", self._batch_norm)
        wrap(torch, "compile", self._compile)

    def _batch_norm(self, original: Any) -> Any:
        rows_by_rank = untraced(self._rows_by_rank)

        def per_rank(input: Any, running_mean: Any, running_var: Any, weight: Any = None, *a: Any, **k: Any) -> Any:
            training = a[1] if len(a) > 1 else k.get("training", False)
            rows = rows_by_rank(weight, input.shape[0]) if training else []
            if len(rows) < 2:
                return original(input, running_mean, running_var, weight, *a, **k)
            parts = [original(input[rows[0]], running_mean, running_var, weight, *a, **k)]
            parts += [original(input[rank], None, None, weight, *a, **k) for rank in rows[1:]]
            order = [row for rank in rows for row in rank]
            return torch.cat(parts)[sorted(range(len(order)), key=order.__getitem__)]

        return per_rank

    def _rows_by_rank(self, weight: Any, size: int) -> list[list[int]]:
        plan = self._session.reference
        if plan.merged < 2 or not {self._models.layer_of(weight), UNNAMED} & set(plan.batchnorm_layers):
            return []
        # A trial call has the same size on both sides, as has a batch of a script that accumulates more when alone.
        is_one_ranks = not self._shards.are_located() and size in plan.batchnorm_sizes
        return [] if is_one_ranks else self._shards.split(size)

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A compiled graph can't follow shards that change from step to step."""
        compiled, plan = original(*args, **kwargs), self._session.reference
        if plan.batchnorm_layers and plan.merged > 1:
            applied(self._session, Applied.NOT_COMPILED)
            torch._dynamo.config.disable = True
        return compiled
