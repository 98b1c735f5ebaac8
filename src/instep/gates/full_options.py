"""Everything that a case asks of its full runs, and the combinations that can't be judged."""

from dataclasses import dataclass, field
from pathlib import Path

from instep.errors import InputError
from instep.gates.limits import AccuracyLimit, BaselineFile, HistoryFile, SpeedLimits, Tolerance
from instep.histories.names import better_way
from instep.records.paths import user_path


@dataclass(frozen=True, kw_only=True)
class FullOptions:
    case: str = ""  # its entry in the baseline file
    parity: dict[str, Tolerance] | None = None
    accuracy: dict[str, AccuracyLimit] | None = None
    speed: SpeedLimits | None = None
    history: HistoryFile | None = None
    baseline: BaselineFile | None = None
    seeds: tuple[int, ...] = ()  # empty: the set-up's own
    has_reference: bool = False
    comparing: tuple[str, ...] = ()  # the registered gates that need the reference
    folder: Path = field(default_factory=Path.cwd)  # the suite's

    @property
    def checks(self) -> list[str]:
        return [name for name in ("parity", "accuracy", "speed") if getattr(self, name) is not None]

    @property
    def baseline_path(self) -> Path | None:
        return user_path(self.baseline.path, self.folder) if self.baseline else None

    def uses_reference(self, check: str | None = None) -> bool:
        """Whether that check, or any, compares with the reference."""
        uses = {
            "parity": any(tolerance.against != "baseline" for tolerance in (self.parity or {}).values()),
            "accuracy": any(limit.relative and limit.against != "baseline" for limit in (self.accuracy or {}).values()),
            "speed": bool(self.speed and self.speed.needs_reference),
            **dict.fromkeys(self.comparing, True),
        }
        return uses.get(check, False) if check else any(uses.values())

    def verify(self, ranks: int, reference_ranks: int | None) -> None:
        """Refuses, before anything starts, a check that could compare nothing."""
        sides = {"reference": reference_ranks is not None, "baseline": self.baseline is not None}
        for metric, tolerance in (self.parity or {}).items():
            _need_side(f"parity of {metric}", tolerance.against, sides)
        for metric, limit in (self.accuracy or {}).items():
            if limit.relative:
                self._verify_relative(metric, limit, sides)
        if self.speed:
            _verify_speed(self.speed, ranks, reference_ranks, sides["baseline"])

    def _verify_relative(self, metric: str, limit: AccuracyLimit, sides: dict[str, bool]) -> None:
        _need_side(f"the margin or spread of {metric}", limit.against, sides)
        if not (limit.better or better_way(metric)):
            raise InputError(f"It is unclear which way {metric} is better. Add `better: higher` or `better: lower`.")
        if limit.spread is not None and len(self.seeds) < 3:
            raise InputError(f"The spread of {metric} needs at least 3 seeds. Add `seeds: 5` to the case.")


def _need_side(what: str, against: str | None, sides: dict[str, bool]) -> None:
    if not (sides[against] if against else any(sides.values())):
        wanted = against or "reference or a baseline"
        raise InputError(f"There is nothing to judge {what} against. Give the case a {wanted}.")


def _verify_speed(speed: SpeedLimits, ranks: int, reference_ranks: int | None, baseline: bool) -> None:
    if speed.needs_reference and reference_ranks is None:
        raise InputError(
            "max_slowdown, max_extra_seconds_per_epoch and min_efficiency need a reference. "
            "Without one, use min_throughput or a baseline."
        )
    if speed.like_for_like and ranks != reference_ranks:
        raise InputError(
            f"max_slowdown and max_extra_seconds_per_epoch compare like with like, but the candidate has {ranks} "
            f"ranks and the reference {reference_ranks}. Use min_efficiency, or give both the same ranks."
        )
    if baseline:
        return
    if margins := sorted(speed.model_fields_set & {"margin", "inference_margin", "memory_margin"}):
        raise InputError(f"speed's {margins[0]} is measured from a baseline. Give the case one, or use max_slowdown.")
    floors = (speed.min_throughput, speed.min_inference_throughput, speed.max_memory)
    if not speed.needs_reference and all(floor is None for floor in floors):
        raise InputError("speed sets no limit. Give min_efficiency, max_slowdown or min_throughput, or a baseline.")
