"""Which runs the speed gate asks for, with made-up timings in place of trainings."""

from types import SimpleNamespace

import numpy as np
import pytest

from instep.gates import repeating
from instep.gates.full_options import FullOptions
from instep.gates.full_runs import FullRuns, Side, judge_speed
from instep.gates.limits import SpeedLimits
from instep.gates.speed import Accepted, Timings
from instep.gates.timing import Timing


def training(step):
    seconds, shape = np.full(200, step), {"samples": 1, "ranks": 1, "batch_size": 1, "steps_per_epoch": 100}
    timed = {"shifts": np.arange(200) // 8, "feeding": seconds / 10, "phases": {0: {"forward": step}}}
    return SimpleNamespace(ok=True, seconds=1, timing=Timing(seconds=seconds, pause=0, warmup=1, **timed, **shape))


@pytest.fixture
def play(monkeypatch):
    def played(first, later, accepted=None, crowdings=(), **limits):
        """The candidate's steps take those seconds, and the reference's 0.01."""
        made, crowdings = [], iter(crowdings)

        def again(name):
            return training(later if name.startswith("candidate") else 0.01)

        def in_shifts(_, firsts, __):
            made.append("turns")
            return {name: again(name) for name in firsts}

        def alone(_, name, __):
            made.append(name.partition("-")[0])
            return again(name)

        launches = SimpleNamespace(alone=alone, in_shifts=in_shifts, fit_together=lambda *_: True)
        monkeypatch.setattr(repeating, "repeats", launches)
        monkeypatch.setattr(repeating, "timing_of", lambda one, _: one.timing)
        monkeypatch.setattr(repeating, "history_of", lambda _: None)
        monkeypatch.setattr(repeating, "not_finite", lambda _: None)
        monkeypatch.setattr(FullRuns, "hardware", "")
        ours, theirs = training(first), training(0.01)
        baseline = accepted and SimpleNamespace(speed=lambda *_: accepted)
        sides = Side("candidate", [ours]), Side("reference", [theirs])
        options = FullOptions(speed=SpeedLimits(**limits))
        runs = FullRuns(options, baseline, *sides, Timings([ours.timing], [theirs.timing]))
        runner = SimpleNamespace(allocation=SimpleNamespace(crowding=lambda: next(crowdings, 1.0)), remark=print)
        return judge_speed(repeating.repeat(runner, runs)).verdict, made

    return played


def test_a_comparison_is_settled_in_turns(play):
    assert play(0.01, 0.01, max_slowdown=0.05) == ("pass", ["turns"] * 2)
    assert play(0.012, 0.012, max_slowdown=0.05) == ("fail", ["turns"] * 3)


def test_turns_do_not_confirm_a_throughput_that_one_slow_run_has_failed(play):
    verdict, made = play(0.022, 0.01, max_slowdown=0.1, min_throughput=95)
    assert verdict != "fail"
    assert "candidate" in made


def test_a_run_that_may_become_a_baseline_is_made_five_times_though_a_comparison_fails(play):
    verdict, made = play(0.012, 0.012, Accepted(absent="There is none."), max_slowdown=0.05)
    assert (verdict, made) == ("fail", ["turns"] * 3 + ["candidate"] * 4)


def test_one_busy_moment_does_not_excuse_a_failure(play):
    assert play(0.03, 0.03, crowdings=[2], min_throughput=100)[0] == "fail"
    assert play(0.03, 0.03, crowdings=[4] * 9, min_throughput=100) == ("inconclusive", ["candidate"] * 2)
