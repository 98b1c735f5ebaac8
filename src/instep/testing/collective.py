"""An assertion that all ranks make together."""

from __future__ import annotations

from typing import Any

from instep.library.ranks import gather


def assert_on_all_ranks(condition: Any, message: str = "") -> None:
    """Fails on every rank if the condition is false on any, and names those ranks. Every rank must call this.

    A plain `assert` that fails on one rank leaves the others waiting in their next collective. The condition may
    be a function, which holds unless it raises or returns a false value other than None.
    """
    __tracebackhide__ = True
    failure: str | None
    cause = None
    try:
        if callable(condition):
            result = condition()
            condition = result is None or result
        failure = None if condition else message or "the condition is false"
    except Exception as error:
        cause, failure = error, ": ".join(filter(None, [message, type(error).__name__, str(error)]))
    everyone = gather(failure)
    if failed := [f"  rank {rank}: {text}" for rank, text in enumerate(everyone) if text is not None]:
        raise AssertionError("\n".join([f"Failed on {len(failed)} of {len(everyone)} ranks:", *failed])) from cause
