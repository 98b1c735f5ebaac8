"""instep in pytest: assertions, and a marker that runs a test on several ranks.

pytest imports this package at every start, in every project, so the assertions load on first use.
"""

from typing import Any

import instep

__all__ = ["assert_histories_close", "assert_in_step", "assert_on_all_ranks"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'instep.testing' has no attribute {name!r}")
    return getattr(instep, name)
