"""Gives a reference the candidate's global batch, where the script makes its own from a replica's."""

from __future__ import annotations

import re
import sys
from typing import Any

from instep.probe import frames
from instep.probe.keras.events import BatchSizeNamed
from instep.probe.keras.patches import called_by_user, module
from instep.probe.session import Session, current_session


class _ReplicaCount(int):
    """The reference's. Times a replica's batch size, it gives the candidate's global batch."""

    def __mul__(self, other: Any) -> Any:
        plan = current_session().reference  # not kept in the number, which the script may copy or pickle
        # A PyDataset or a generator names no size, so there only the first step's tells.
        sizes = [] if plan.own_batch == "always" else [*plan.batch_sizes, plan.global_batch]
        return other * plan.ranks if type(other) is int and other * plan.ranks in sizes else int(self) * other

    __rmul__ = __mul__


def match_replica_count() -> None:
    base = module("tensorflow.python.distribute.distribute_lib").StrategyBase
    plain = base.num_replicas_in_sync

    def count(strategy: Any) -> int:
        number: int = plain.fget(strategy)
        return _ReplicaCount(number) if called_by_user() else number

    count.autograph_info__ = None  # type: ignore[attr-defined]
    base.num_replicas_in_sync = property(count)


def match_named_sizes(session: Session) -> None:
    def match(event: BatchSizeNamed) -> None:
        plan = session.reference
        if plan.own_batch == "always" or event.place >= len(plan.batch_sizes):
            return
        theirs, own = plan.batch_sizes[event.place], event.size * event.replicas
        if theirs != own and theirs * session.recorder.world == own * plan.ranks:
            _rename(event.size, theirs // event.replicas)
            event.size = theirs // event.replicas

    session.events.on(BatchSizeNamed, match)


def _rename(old: int, new: int) -> None:
    """A script may also divide its loss by the global batch that it worked out."""
    for frame in frames.users_frames(sys._getframe()):
        for name, value in list(frame.f_globals.items()):
            if type(value) is int and value == old and re.search(r"global.*(batch|bs)|batch.*global", name.lower()):
                frame.f_globals[name] = new
