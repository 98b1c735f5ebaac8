"""Tells a reference's own variables that its batch is now the global one.

The probe can serve a larger batch than the script asked for, but a script also divides losses by its batch size and
derives schedules from it. So each variable that is named like a batch size, and holds the candidate's, is changed.
"""

from __future__ import annotations

import contextlib
import ctypes
import linecache
import re
import sys
from collections.abc import MutableMapping
from typing import Any

import torch

from instep.probe import frames
from instep.probe.hooks import wrap, wrap_once_imported
from instep.probe.session import Session
from instep.probe.torch.events import GroupJoined, LoaderMade

_NAMED_LIKE_A_BATCH = re.compile(
    r"^(?!.*(num_|^n_|batches|accum|idx|index|global|total|eval|val|test))(.*(batch|bsz|per_(rank|gpu|device))|(.*_)?bs$|b$)"
)

_SIZE_ARGUMENT = re.compile(r"(?:batch_size\s*=|Loader\(\s*[\w.]+,)\s*(?:\w+\.)*(\w+)\s*[,)]")


class MatchedBatchSize:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._given_to_a_loader: set[str] = set()
        wrap_once_imported("argparse:ArgumentParser.parse_known_args", self._parse)
        wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        session.events.on(GroupJoined, lambda _: self._enlarge())
        session.events.on(LoaderMade, lambda _: self._enlarge(in_this_call=True))

    def _parse(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        namespace, rest = original(*args, **kwargs)
        is_relevant = frames.users_frames(sys._getframe()) and any(map(self._is_named, vars(namespace)))
        if is_relevant and (sizes := self._session.reference.enlarge):
            self._change(vars(namespace), sizes, depth=0)
        return namespace, rest

    def _make_optimizer(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._enlarge()
        original(*args, **kwargs)

    def _enlarge(self, *, in_this_call: bool = False) -> None:
        """Changes the variables that the user's code sees from here. Those that it gives a loader need no name."""
        # After the first step, such a name may be a loop's counter.
        if self._session.recorder.steps or not (sizes := self._session.reference.enlarge):
            return
        own = frames.users_frames(sys._getframe())
        if in_this_call and own:
            call = "".join(linecache.getlines(own[0].f_code.co_filename)[own[0].f_lineno - 1 :][:8])
            self._given_to_a_loader.update(_SIZE_ARGUMENT.findall(call)[:1])
        for frame in own:
            self._change(frame.f_globals, sizes, depth=2)
            if frame.f_locals is not frame.f_globals and self._change(frame.f_locals, sizes, depth=2):  # noqa: SIM102
                if sys.version_info < (3, 13):  # until then, f_locals is a copy
                    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    def _is_named(self, name: Any) -> bool:
        return isinstance(name, str) and (
            name in self._given_to_a_loader or bool(_NAMED_LIKE_A_BATCH.match(name.lower()))
        )

    def _change(self, variables: Any, sizes: tuple[int, int], depth: int) -> bool:
        (old, new), changed = sizes, False
        for name in list(variables)[:1000]:
            with contextlib.suppress(Exception):  # a configuration object may refuse to be read or set
                value = variables[name]
                if type(value) is int:
                    if value == old and self._is_named(name):
                        variables[name] = new
                        changed = True
                elif depth and not str(name).startswith("__") and (inner := _settings(value)) is not None:
                    self._change(inner, sizes, depth - 1)
        return changed


def _settings(value: Any) -> Any:
    """The variables inside an object that may hold settings."""
    kind = type(value)
    if issubclass(kind, MutableMapping):
        return value
    module = sys.modules.get(kind.__module__)
    own = frames.is_users(getattr(module, "__file__", None) or "<")
    is_settings = own or kind.__name__ in ("Namespace", "SimpleNamespace") or hasattr(kind, "__dataclass_fields__")
    return vars(value) if is_settings else None
