"""Compares lines of text, with a tolerance for the numbers in them."""

import re
from collections.abc import Sequence
from itertools import zip_longest

from instep.gates.outputs.options import Compared

_NUMBER = re.compile(r"((?<![\w.])[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.]))")
_SHOWN = 200


def first_difference(ours: Sequence[str], theirs: Sequence[str], rule: Compared) -> str:
    """Where the lines part, in a sentence; empty if they don't."""
    for number, (line, expected) in enumerate(zip_longest(ours, theirs), start=1):
        if line is None or expected is None or not _agree(line, expected, rule):
            return f"Line {number} is {_quote(line)}, and the reference's is {_quote(expected)}."
    return ""


def _agree(line: str, expected: str, rule: Compared) -> bool:
    ours, theirs = (_NUMBER.split(re.sub(rule.ignore, "", text) if rule.ignore else text) for text in (line, expected))
    if ours[::2] != theirs[::2]:
        return False
    numbers = zip(ours[1::2], theirs[1::2], strict=True)
    return all(a == b or abs(float(a) - float(b)) <= rule.atol + rule.rtol * abs(float(b)) for a, b in numbers)


def _quote(line: str | None) -> str:
    return "missing" if line is None else repr(line[:_SHOWN] + "..." * (len(line) > _SHOWN))


def limit_of(rule: Compared) -> str:
    return f"the same, within atol {rule.atol:g}, rtol {rule.rtol:g}" if rule.atol or rule.rtol else "the same"
