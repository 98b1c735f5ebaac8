"""What a gate on full runs consists of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from instep.gates.histories import Histories
from instep.records.results import CheckResult


@dataclass(frozen=True, kw_only=True)
class Gate:
    name: str  # its key under a case's `checks`
    options: Any  # the type of what stands under that key, such as a subclass of `limits.Options`
    judge: Callable[[Histories, Any], CheckResult]  # gets those options, and only trainings that ended well
    needs_reference: Callable[[Any], bool] = lambda _: False  # with those options
    reads_histories: bool = True  # then it is an error if one can't be read, and a loss of NaN fails it
