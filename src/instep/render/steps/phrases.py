"""What the step check's messages have in common."""

from collections.abc import Collection
from typing import NamedTuple

from instep.stepcheck.evidence import InTensors


class Words(NamedTuple):
    message: str
    hint: str = ""


def one_digit(number: float) -> str:
    """6e-1."""
    mantissa, _, exponent = f"{number:.0e}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def first(tensor: str | None, gap: float | None, limit: float | None) -> str:
    return f"First: {tensor}, gap {one_digit(gap or 0)}; rounding explains up to {one_digit(limit or 0)}."


def in_tensors(what: str, found: InTensors) -> str:
    return f"{what} in {found.count} of {found.total} tensors.\n{first(found.tensor, found.observed, found.limit)}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:6]) + " and more" * (len(names) > 6)
