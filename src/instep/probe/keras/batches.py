"""Gives a reference the candidate's global batch, where the script makes its own from a replica's."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

import tensorflow as tf

from instep.probe import frames, recorder
from instep.probe.keras import replicas
from instep.probe.keras.patches import called_by_user, module, wrap

_MOST_CALLS = 200

_sizes: list[int] = []  # the global batch of each call that has named one
_per_replica = False  # within a function that makes one replica's batches


class _Replicas(int):
    """The reference's number of replicas. Times a replica's batch size, it gives the candidate's global batch."""

    def __mul__(self, other: Any) -> Any:
        guide = recorder.current().guide
        if type(other) is int and other * guide["ranks"] in _candidates_sizes(observed=True):
            return other * guide["ranks"]
        return int(self) * other

    __rmul__ = __mul__


def install() -> None:
    base = module("tensorflow.python.distribute.distribute_lib").StrategyBase
    plain = base.num_replicas_in_sync

    def count(strategy: Any) -> int:
        number: int = plain.fget(strategy)
        return _Replicas(number) if recorder.current().plan.is_reference and called_by_user() else number

    count.autograph_info__ = None  # type: ignore[attr-defined]
    base.num_replicas_in_sync = property(count)
    wrap(base, "distribute_datasets_from_function", _from_function)
    for name in ("batch", "padded_batch", "ragged_batch"):
        wrap(tf.data.Dataset, name, _batch)


def matched(size: Any) -> Any:
    """The batch size to use where the script has just named this one."""
    if not isinstance(size, int) or len(_sizes) >= _MOST_CALLS:
        return size
    this, world = recorder.current(), replicas.world()
    factor, theirs = world if _per_replica else 1, _candidates_sizes()[len(_sizes) :][:1]
    if theirs and theirs[0] != size * factor and theirs[0] * world == size * factor * this.guide["ranks"]:
        _rename(size, theirs[0] // factor)
        size = theirs[0] // factor
    _sizes.append(size * factor)
    this.fact("batch_sizes", list(_sizes))
    return size


def _candidates_sizes(*, observed: bool = False) -> list[int]:
    """Those that it named. A PyDataset or a generator names none, so there only the first step's size tells."""
    guide = recorder.current().guide
    named: list[int] = guide.get("batch_sizes", [])
    return [] if guide.get("own_batch") == "always" else named + [guide.get("global_batch", 0)] * observed


def _rename(old: int, new: int) -> None:
    """A script may also divide its loss by the global batch that it worked out."""
    for frame in frames.users_frames(sys._getframe()):
        for name, value in list(frame.f_globals.items()):
            if type(value) is int and value == old and re.search(r"global.*(batch|bs)|batch.*global", name.lower()):
                frame.f_globals[name] = new


def _batch(original: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    helper = "keras" in sys._getframe(2).f_code.co_filename and "utils" in sys._getframe(2).f_code.co_filename
    if tf.executing_eagerly() and (helper or called_by_user()):  # image_dataset_from_directory is such a helper
        if args:
            args = (matched(args[0]), *args[1:])
        with contextlib.suppress(KeyError):
            kwargs["batch_size"] = matched(kwargs["batch_size"])
    return original(dataset, *args, **kwargs)


def _from_function(original: Any, *args: Any, **kwargs: Any) -> Any:
    global _per_replica
    _per_replica = True
    try:
        return original(*args, **kwargs)
    finally:
        _per_replica = False
