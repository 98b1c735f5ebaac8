"""An evaluation whose result doesn't depend on the number of ranks."""

from __future__ import annotations

import inspect
import itertools
import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from instep.library import models, ranks, shards
from instep.library.history import as_float
from instep.library.reporter import Reporter, private_reporter, report
from instep.library.values import convert_to_numpy, is_numeric, is_torch, leaves, map_leaves

_Totals = dict[str, tuple[float, int]]  # by key: the sum over the samples, and their number
_NO_BATCH = object()


class Evaluator:
    """Runs `target` over `batches` and averages what it reports, over the samples of all ranks.

    A tuple or list is passed as `target(*batch)`, a dict as `target(**batch)`, anything else as `target(batch)`.
    `converter(batch)` or `converter(batch, device)` runs first; then tensors are moved to `device`.
    The target is the observer "main". With `name`, every key begins with "NAME/".
    """

    def __init__(
        self,
        batches: Iterable[Any],
        target: Callable[..., Any],
        converter: Callable[..., Any] | None = None,
        device: Any = None,
        *,
        name: str = "",
    ) -> None:
        if not callable(target):
            raise TypeError(f"The target must be a model or a function, not {type(target).__name__}.")
        self.batches, self.target, self.converter, self.device, self.name = batches, target, converter, device, name

    def __call__(self) -> dict[str, float]:
        """Evaluates, and also reports the means to the caller's reporter."""
        means = self.evaluate()
        report(means)
        return means

    def evaluate(self) -> dict[str, float]:
        """The mean of each reported value, the same on every rank. Every rank must call this."""
        found = models.models_of(self.target)
        reporter = private_reporter()
        for name, model in found.items():
            reporter.add_observers("main" if len(found) == 1 else f"main/{name}", model)
        reporter.add_observer("main", self.target)
        together = models.are_sharded(list(found.values()))
        with models.evaluating(list(found.values())), shards.without_padding(self.batches) as batches:
            try:
                totals = self._totals(batches, reporter, together)
            except Exception as error:
                if not together:  # or else the others are inside the model's own collective
                    ranks.gather(f"{type(error).__name__}: {error}")
                raise
        return self._means(ranks.gather(totals))

    def _totals(self, batches: Iterator[Any], reporter: Reporter, together: bool) -> _Totals:
        kept: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        for (raw, size), counts in _in_lockstep(batches) if together else zip(batches, itertools.repeat(True)):
            batch = self._prepared(raw)
            samples = (size or _count(batch)) if counts else 0
            if samples is None:
                raise TypeError(f"Can't tell how many samples a {type(batch).__name__} holds. Convert it to tensors.")
            if counts and not samples and not together:
                continue
            # Ranks have unequal numbers of batches, so a metric that the target calls must not wait for the others.
            with reporter.scope() as observation, ranks.alone():
                _call(self.target, batch)
            for key, value in observation.items() if samples else ():
                if is_numeric(value):
                    kept[key].append((_mean(value), samples))
        return {
            key: (_sum([as_float(value) * count for value, count in values]), sum(count for _, count in values))
            for key, values in kept.items()
        }

    def _prepared(self, batch: Any) -> Any:
        if self.converter is not None:
            batch = _convert(self.converter, batch, self.device)
        if self.device is None or "torch" not in sys.modules:
            return batch
        return map_leaves(lambda value: value.to(self.device) if hasattr(value, "to") else value, batch)

    def _means(self, everyone: list[_Totals | str]) -> dict[str, float]:
        parts: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for rank, totals in enumerate(everyone):
            if isinstance(totals, str):
                raise RuntimeError(f"The evaluation failed on rank {rank} with {totals}")
            for key, total in totals.items():
                parts[f"{self.name}/{key}" if self.name else key].append(total)
        if not parts:
            warnings.warn(
                "The evaluation has no result: the target never called report(), or there was no batch. "
                "(A generator can be evaluated only once.)",
                stacklevel=3,
            )
        return {key: _sum([total for total, _ in each]) / sum(n for _, n in each) for key, each in parts.items()}


def _in_lockstep(batches: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    """Batches, and whether each counts. A rank that has run out repeats one until all have, or borrows one."""
    spare = _NO_BATCH
    for turn in itertools.count():
        batch = next(batches, _NO_BATCH)
        busy = ranks.gather(batch is not _NO_BATCH)
        if not any(busy):
            return
        if turn == 0 and not all(busy):
            spare = ranks.gather(None if batch is _NO_BATCH else batch)[busy.index(True)]
        spare = spare if batch is _NO_BATCH else batch
        yield spare, batch is not _NO_BATCH


def _convert(converter: Callable[..., Any], batch: Any, device: Any) -> Any:
    try:
        parameters = inspect.signature(converter).parameters
    except ValueError:  # a built-in, such as torch.stack
        return converter(batch)
    required = [p for p in parameters.values() if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    if len(required) > 1:
        return converter(batch, device)
    return converter(batch, device=device) if "device" in parameters and device is not None else converter(batch)


def _call(target: Callable[..., Any], batch: Any) -> None:
    if isinstance(batch, Mapping):
        target(**batch)
    elif isinstance(batch, (tuple, list)):
        target(*batch)
    else:
        target(batch)


def _count(batch: Any) -> int | None:
    """The rows of the batch's first tensor or array, or else the length of its first list."""
    for _, value in leaves(batch):
        if len(getattr(value, "shape", ())):
            return int(value.shape[0])
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (tuple, list)) else [batch]
    lengths = [len(part) for part in parts if hasattr(part, "__len__") and not hasattr(part, "shape")]
    lone = all(is_numeric(part) or isinstance(part, str) for part in parts)
    return 1 if lone else next(iter(lengths), None)


def _mean(value: Any) -> Any:
    """It stays on its device: reading it now would make the host wait at every batch."""
    if is_torch(value):
        return value if value.numel() == 1 else (value.double() if value.is_cpu else value.float()).mean()
    return convert_to_numpy(value).mean(dtype="float64") if hasattr(value, "shape") else value


def _sum(values: list[float]) -> float:
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
