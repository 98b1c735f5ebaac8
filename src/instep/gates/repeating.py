"""Adds to a case's first pair: further seeds, and repeats until the speed is clear."""

import time
from collections import Counter
from dataclasses import replace

from instep.gates.full_runs import FullRuns, Side, judge_speed, not_finite
from instep.gates.limits import SpeedLimits
from instep.gates.ratios import Pair, why_turns_mislead
from instep.gates.speed import BUSY, COMPARISONS, NOISY
from instep.gates.timing import ENOUGH_REPEATS, timing_of
from instep.histories.training import history_of
from instep.launch import repeats
from instep.launch.pairs import train_reference
from instep.launch.training import Runner
from instep.records.results import Finding

# A figure must fail after this many runs in a row before repeating stops.
CONFIRMATIONS, CONFIRMATIONS_IN_SHIFTS = 3, 2
# A shift is short beside the machine's changes of mood, and long beside the step that each rest costs.
SHIFT_STEPS, SHIFT_SECONDS = 8, 0.08
FEWEST_SHIFTS, SHORTEST_SHIFT = 6, 3
GOLDEN_RATIO = 1.618  # whose multiples spread evenly between whole numbers


def repeat(runner: Runner, runs: FullRuns) -> FullRuns:
    """It stops at the first training that breaks."""
    options = runs.options
    for seed in options.seeds[1:] if options.accuracy else ():  # only accuracy looks at further seeds
        if not runs.ok:
            break
        ours = runner.train(f"candidate-seed-{seed}", replace(runs.candidate.seeds[0].setup, seed=seed))
        runs.candidate.seeds.append(ours)
        if ours.ok and runs.reference.seeds and options.uses_reference("accuracy"):
            setup = replace(runs.reference.seeds[0].setup, seed=seed)
            runs.reference.seeds.append(train_reference(runner, setup, ours, f"reference-seed-{seed}"))
    has_both = options.speed and (runs.reference.seeds or not options.speed.needs_reference)
    if options.speed and has_both and runs.ok and not not_finite(history_of(runs.candidate.seeds[0])):
        _SpeedRepeats(runner, runs, options.speed).run()
    return runs


class _SpeedRepeats:
    def __init__(self, runner: Runner, runs: FullRuns, limits: SpeedLimits) -> None:
        self._runner, self._runs, self._limits, self._timings = runner, runs, limits, runs.timings
        self._sides = runs.sides[: 1 + limits.needs_reference]
        self._can_take_turns = limits.needs_reference and self._suit_turns()
        self._failures: Counter[str] = Counter()  # of each figure: the runs in a row after which it has failed

    def run(self) -> None:
        last_start = time.monotonic() + self._limits.budget - sum(side.seeds[0].seconds for side in self._sides)
        took_turns = False
        for done in range(1, self._limits.max_repeats + 1):
            self._timings.crowdings.append(self._runner.allocation.crowding())
            unsettled = self._unsettled(judge_speed(self._runs).findings, took_turns)
            if not (unsettled and self._runs.ok) or done == self._limits.max_repeats or time.monotonic() > last_start:
                return
            compares = not unsettled.isdisjoint(COMPARISONS)
            sides = self._sides if compares or not self._timings.in_shifts else self._sides[:1]
            # Each side goes first every other time, so that a machine that drifts favours neither.
            named = {f"{side.name}-repeat-{done}": side for side in sides[:: (-1) ** done]}
            if not (took_turns := compares and self._can_take_turns):
                self._repeat_alone(named)
            elif obstacle := self._repeat_in_shifts(named):
                self._runner.remark(f"The speeds were measured one after the other, not in turns, as {obstacle}.")
                self._can_take_turns, self._timings.in_shifts = False, []
                self._failures = Counter({name: 1 for name in self._failures if name not in COMPARISONS})

    def _unsettled(self, findings: list[Finding], took_turns: bool) -> set[str]:
        """The figures that want another run. One in turns tells nothing new of a throughput."""
        failed = {finding.metric or "" for finding in findings if finding.severity == "fault"}
        measured = failed.intersection(COMPARISONS) if took_turns else failed
        self._failures = Counter({name: self._failures[name] + (name in measured) for name in failed})
        needed = dict.fromkeys(COMPARISONS, CONFIRMATIONS_IN_SHIFTS) if self._timings.in_shifts else {}
        if any(count >= needed.get(name, CONFIRMATIONS) for name, count in self._failures.items()):
            unsettled = set()
        else:
            causes = (NOISY, BUSY) if len(self._timings.crowdings) < CONFIRMATIONS else (NOISY,)
            unsettled = failed or {finding.metric or "" for finding in findings if finding.cause in causes}
        may_be_accepted = any(finding.cause in ("no-baseline", "improved") for finding in findings)
        return unsettled | {"throughput"} if may_be_accepted and len(self._timings.ours) < ENOUGH_REPEATS else unsettled

    def _suit_turns(self) -> bool:
        """Without phases, a loader that gains by the rests could not be told."""
        firsts = self._timings.ours[0], self._timings.theirs[0]
        is_enough = all(first.phases and len(first.seconds) >= FEWEST_SHIFTS * SHORTEST_SHIFT for first in firsts)
        return is_enough and repeats.fit_together(self._runner, [side.seeds[0] for side in self._sides])

    def _repeat_in_shifts(self, named: dict[str, Side]) -> str:
        """Returns what speaks against such repeats. A script that ran alone is not to blame if they break."""
        firsts = Pair(self._timings.ours[0], self._timings.theirs[0])
        most = min(min(len(first.seconds) / SHIFT_STEPS, first.seconds.sum() / SHIFT_SECONDS) for first in firsts)
        # Up to a fifth more, so that each repeat rests at other steps: the one after a rest is not timed.
        count = max(FEWEST_SHIFTS, most) * (1 + (len(self._timings.in_shifts) + 1) * GOLDEN_RATIO % 1 / 5)
        try:
            pair = repeats.in_shifts(self._runner, {name: side.seeds[0] for name, side in named.items()}, count)
        except repeats.BrokenTogether as error:
            return f"they broke side by side ({error})"
        for name, side in named.items():
            side.repeats.append(pair[name])
        timed = Pair(*(timing_of(side.repeats[-1], self._limits.warmup) for side in self._sides))
        self._timings.in_shifts.append(timed)
        return why_turns_mislead(firsts, timed, self._timings.crowding)

    def _repeat_alone(self, named: dict[str, Side]) -> None:
        for name, side in named.items():
            side.repeats.append(repeats.alone(self._runner, name, side.seeds[0]))
            if not self._runs.ok:
                return
        for side, timed in zip(self._sides[: len(named)], (self._timings.ours, self._timings.theirs), strict=False):
            timed.append(timing_of(side.repeats[-1], self._limits.warmup))
