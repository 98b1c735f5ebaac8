"""The options of a case's parity, accuracy and speed checks, and of the histories and seeds that feed them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

ALL = "all"  # in place of a metric's name: every metric that two healthy runs share
MAX_SEEDS = 100


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _fraction(value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError(f"must be a fraction from 0 up to 1, such as 0.1 for 10%, not {value:g}")
    return value


Number = Annotated[float, BeforeValidator(_no_truth_value), Field(allow_inf_nan=False)]
Size = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Count = Annotated[int, BeforeValidator(_no_truth_value), Field(ge=0)]
Fraction = Annotated[Number, AfterValidator(_fraction)]
Better = Literal["higher", "lower"]
Side = Literal["reference", "baseline"]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Window(Options):
    """Where a comparison begins. Both are inclusive; epochs count as the history does."""

    from_step: Count | None = None
    from_epoch: Count | None = None

    @property
    def windowed(self) -> bool:
        return self.from_step is not None or self.from_epoch is not None


class Tolerance(Window):
    """Parity holds where |a - b| <= atol + rtol * |b|."""

    atol: Size | None = None
    rtol: Size | None = None
    against: Side | None = None  # None: the reference, or the baseline where there is no reference

    @property
    def is_default(self) -> bool:
        return self.atol is None and self.rtol is None

    @property
    def bounds(self) -> tuple[float, float]:
        """atol and rtol. Once one is given the other is 0, as a default could hide a difference."""
        if self.is_default:
            return 1e-6, 1e-4
        return self.atol or 0.0, self.rtol or 0.0


class AccuracyLimit(Window):
    """Limits on a metric's last value or, with a window, on every value in it."""

    min: Number | None = None
    max: Number | None = None
    margin: Fraction | None = None  # no more than this fraction worse than the reference and the baseline
    spread: Positive | None = None  # over seeds: no worse than their mean by more than this many standard deviations
    better: Better | None = None
    against: Side | None = None  # None: whichever of the two the case has

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if self.min is None and self.max is None and not self.relative:
            raise ValueError("sets no limit: give min, max, margin or spread")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g}), so nothing could pass")
        if self.spread is not None and self.windowed:
            raise ValueError("spread judges the last values, so it can't have from_step or from_epoch")
        return self

    @property
    def relative(self) -> bool:
        return self.margin is not None or self.spread is not None


class SpeedLimits(Options):
    """Throughputs are samples per second over all ranks."""

    max_slowdown: Size | None = None  # time per sample, as a fraction above the reference's
    max_extra_seconds_per_epoch: Size | None = None
    min_efficiency: Positive | None = None  # throughput per rank, as a fraction of the reference's
    min_throughput: Positive | None = None
    min_inference_throughput: Positive | None = None
    max_memory: ByteSize | None = None  # the largest rank's peak: "2 GiB"
    # Against the baseline.
    margin: Fraction = 0.1
    inference_margin: Fraction | None = None
    memory_margin: Fraction | None = None
    # How it is measured.
    warmup: Count | None = None  # steps left out; None: the first tenth
    max_repeats: Annotated[Count, Field(ge=1, le=1000)] = 30  # runs of each side
    budget: Positive = 600  # seconds that repeats may take

    @property
    def needs_reference(self) -> bool:
        return self.like_for_like or self.min_efficiency is not None

    @property
    def like_for_like(self) -> bool:
        return self.max_slowdown is not None or self.max_extra_seconds_per_epoch is not None


class HistoryFile(Options):
    """A history that the script writes. A bare string stands for `path`."""

    path: str | None = None  # a file or folder, from the case's `cwd`; may hold * and {output}. None: its output
    pattern: str | None = None  # a regular expression whose named groups are the metrics, `step` and `epoch`

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @field_validator("pattern")
    @classmethod
    def _names_a_metric(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and not set(re.compile(pattern).groupindex) - {"step", "epoch"}:
                raise ValueError(r"names no metric: write a group such as (?P<loss>\S+)")
        except re.error as error:
            raise ValueError(f"is no regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if not self.path and not self.pattern:
            raise ValueError("needs a path or a pattern")
        return self


class BaselineFile(HistoryFile):
    """A file of `instep baseline accept`, or any history. Its path starts at the suite's folder."""

    path: str


def _seed_list(value: Any) -> Any:
    if isinstance(value, str):
        value = int(value) if value.isdecimal() and len(value) < 10 else 0
    if isinstance(_no_truth_value(value), int):
        if not 1 <= value <= MAX_SEEDS:
            raise ValueError(f"must be a count from 1 to {MAX_SEEDS}, or a list of seeds")
        return list(range(value))
    return value


def _distinct(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if not 1 <= len(seeds) <= MAX_SEEDS or len(set(seeds)) < len(seeds) or max(seeds) >= 2**31:
        raise ValueError(f"must list 1 to {MAX_SEEDS} different seeds, each below 2**31")
    return seeds


def _every_metric_if_empty(value: Any) -> Any:
    """`parity: {}` stands for all metrics, and so does `parity: {atol: 1e-4}`."""
    if isinstance(value, dict) and all(key in ("atol", "rtol") for key in value):
        return {ALL: value}
    return {name: limit or {} for name, limit in value.items()} if isinstance(value, dict) else value


Parity = Annotated[dict[str, Tolerance], BeforeValidator(_every_metric_if_empty)]
Accuracy = Annotated[dict[str, AccuracyLimit], Field(min_length=1)]
Seeds = Annotated[tuple[Count, ...], BeforeValidator(_seed_list), AfterValidator(_distinct)]
