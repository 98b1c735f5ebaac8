"""The versions of the frameworks that instep supports. The extras in pyproject.toml start at the same ones."""

from __future__ import annotations

import re
from collections.abc import Mapping

# The oldest, and the newest that it was run on.
SUPPORTED = {
    "torch": ("2.4", "2.14"),
    "tensorflow": ("2.18", "2.22"),
    "tf_keras": ("2.18", "2.22"),
    "keras": ("3.8", "3.16"),
}


def too_old(package: str, version: str) -> str:
    """The message for such a version, or nothing."""
    oldest, newest = SUPPORTED[package]
    if not _release(version) or _release(version) >= _release(oldest):
        return ""
    return (
        f"{package} {version} is too old: instep supports {oldest} to {newest}. "
        "Upgrade it, or name another interpreter with --python, or `python` in a suite."
    )


def outside_the_range(versions: Mapping[str, str]) -> list[str]:
    messages = []
    for package, (oldest, newest) in SUPPORTED.items():
        version = versions.get(package, "")
        if _release(version) > _release(newest):
            messages.append(
                f"{package} {version} is newer than instep has been run on ({oldest} to {newest}). "
                "If a check is inconclusive or breaks for no reason of the script's, upgrade instep."
            )
        messages += filter(None, [too_old(package, version)])
    return messages


def _release(version: str) -> tuple[int, ...]:
    found = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, found.groups())) if found else ()
