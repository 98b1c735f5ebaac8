"""The options of the `files`, `output` and `all_ranks` checks."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from instep.gates.limits import Count, Number, Options, Size


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"is not a regular expression ({error})") from None
    return pattern


def _named_is_enough(value: Any) -> Any:
    """A name, a list of names, or a name with nothing after it takes the defaults."""
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return {name: {} for name in names}
    return {name: rule or {} for name, rule in value.items()} if isinstance(value, dict) else value


Pattern = Annotated[str, Field(min_length=1, max_length=2000), AfterValidator(_compiles)]


class Compared(Options):
    """Text is compared word for word, and its numbers by |a - b| <= atol + rtol * |b|."""

    same: bool = False  # as the reference's
    atol: Size = 0.0
    rtol: Size = 0.0
    ignore: Pattern | None = None

    @property
    def compares(self) -> bool:
        return self.same or bool(self.model_fields_set & {"atol", "rtol", "ignore"})


class FileRule(Compared):
    count: Count | None = None  # of the files that match; None: at least one


class OutputRule(Compared):
    lines: Pattern  # which lines count, as frameworks print much besides
    chief_only: bool = False

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if not (self.compares or self.chief_only):
            raise ValueError("asks nothing of those lines: add `same: true`, `chief_only: true` or both")
        return self


class Condition(Options):
    """With no option, every rank must have logged the metric, and all its values must be finite."""

    min: Number | None = None
    max: Number | None = None
    same: bool = False  # on every rank

    @model_validator(mode="after")
    def _can_pass(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g}), so nothing could pass")
        return self


_Name = Annotated[str, Field(min_length=1, max_length=4000, pattern=r"^[^\x00]*$")]
Files = Annotated[dict[_Name, FileRule], BeforeValidator(_named_is_enough), Field(min_length=1)]
Conditions = Annotated[dict[_Name, Condition], BeforeValidator(_named_is_enough), Field(min_length=1)]
