"""Which batches a loader serves: its own, with the middle of a long epoch left out, or the candidate's."""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import json
import operator
import os
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from instep.probe import recorder
from instep.probe.torch.fetching import Exported, Order
from instep.records.folders import TrainingFolder, read_json

MOST_SAMPLES = 20_000_000  # in an epoch that is listed beforehand; a longer one is taken for endless


def plain(batch: Iterable[Any]) -> list[Any]:
    try:
        return list(map(operator.index, batch))
    except TypeError:
        return list(batch)


@functools.cache
def batches_to_drop(loader: str, length: int) -> int:
    """How many batches to leave out, so that the budget reaches three epochs. All ranks get the first one's answer.

    Ranks whose epochs differ in length thus still differ by as much, and an epoch's length modulo the
    accumulation count is kept, so shortening neither makes nor hides a fault.
    """
    plan = recorder.current().plan
    budget, accumulation = plan.steps or 0, plan.controls.accumulation
    drop = 0
    if (
        plan.controls.pinned_weights
        and loader not in plan.controls.whole_loaders
        and length > max(2, (budget - 1) // 2) * accumulation
    ):
        most = max(2, budget // 3) * accumulation
        unit = accumulation if accumulation > 1 else 4 if most >= 8 else 1
        drop = -((most - length) // unit) * unit
    agreed, draft = plan.files.message("drop", loader), plan.files.message("draft", os.urandom(4).hex())
    draft.write_text(json.dumps(drop))
    with contextlib.suppress(FileExistsError):
        os.link(draft, agreed)
    drop = read_json(agreed)
    return drop if drop < length else 0


def save_order(path: Path, batches: list[Any]) -> None:
    """The whole epoch's indices, for the rules on overlap and order."""
    with contextlib.suppress(TypeError, OverflowError):
        path.write_bytes(array.array("q", itertools.chain.from_iterable(batches)).tobytes())


def candidates_batches(entry: dict[str, Any], own_size: int | None) -> Iterator[Order]:
    """The samples of one of the candidate's training epochs, regrouped for this rank of the reference."""
    this = recorder.current()
    guide, world = this.guide, this.header.world if this.header else 1
    per_rank = [_served(guide["source"], rank, number) for rank, number in entry["passes"]]
    rounds = [[batch for batch in column if batch] for column in itertools.zip_longest(*per_rank)]
    take, give = entry["take"], entry["give"] * world
    if own_size:
        stream = [index for batches in rounds for batch in batches for index in batch]
        for start in range(0, len(stream), own_size * world):
            yield Order(stream[start : start + own_size * world][this.rank :: world])
        return
    for start in range(0, len(rounds), take):
        pool = [batch for batches in rounds[start : start + take] for batch in batches]
        if len(pool) % give:
            samples = [index for batch in pool for index in batch]
            pool = [samples[len(samples) * part // give : len(samples) * (part + 1) // give] for part in range(give)]
        merge = len(pool) // give
        for part in range(this.rank, give, world):
            merged = pool[part * merge : (part + 1) * merge]
            order = Order(index for batch in merged for index in batch)
            order.shards = tuple(map(len, merged))
            if order:
                yield order


def indices_left_out(entry: dict[str, Any]) -> set[int]:
    """The samples that the candidate's shortened evaluation skipped on every rank."""
    source = recorder.current().guide["source"]
    left_out: set[int] = set()
    for rank, number in entry["passes"]:
        with contextlib.suppress(FileNotFoundError):
            left_out.update(array.array("q", TrainingFolder(Path(source)).data("order", rank, number).read_bytes()))
    for rank, number in entry["passes"]:
        if rank in entry["ranks_kept"]:
            left_out.difference_update(index for batch in _stored(source, rank, number)[0] for index in batch)
    return left_out


def _stored(source: str, rank: int, number: int) -> tuple[list[list[Any]], list[tuple[int, int]]]:
    """A pass's batches as indices, and the number and size of each one whose samples were copied."""
    batches, exported = pickle.loads(TrainingFolder(Path(source)).data("served", rank, number).read_bytes())
    return batches, exported


def _served(source: str, rank: int, number: int) -> list[list[Any]]:
    batches, exported = _stored(source, rank, number)
    if not exported:
        return batches
    return [[Exported(source, rank, batch, position) for position in range(size)] for batch, size in exported]
