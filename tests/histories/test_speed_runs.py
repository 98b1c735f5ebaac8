"""The speed gate on real trainings: their phases, their turns, and what keeps them from taking turns."""

import os
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest

from instep.gates.full_options import FullOptions
from instep.gates.full_runs import FullRuns, judge_speed
from instep.gates.limits import SpeedLimits
from instep.gates.phases import usual_phases
from instep.gates.repeating import repeat
from instep.gates.timing import timing_of
from instep.launch import repeats
from instep.launch.engines.local import LocalAllocation, LocalEngine, free_port
from instep.launch.pairs import train_reference
from instep.launch.training import Runner
from instep.records.plan import Plan
from instep.records.setups import Setup
from instep.records.store import CaseFolder

PACED = Path(__file__).parent / "scripts" / "paced.py"
TIMED = Plan(is_timed=True)
WIDE_KERAS_MODEL = """
import keras, numpy, tensorflow
with tensorflow.distribute.MirroredStrategy().scope():
    model = keras.Sequential([keras.Input((8,)), *(keras.layers.Dense(width) for width in (768, 768, 1))])
    model.compile("sgd", "mse")
model.fit(numpy.zeros((20480, 8)), numpy.zeros(20480), batch_size=512, verbose=0)
"""


@pytest.fixture
def runner(tmp_path):
    with LocalEngine().provision(2, cpu=True) as allocation:
        yield Runner(allocation, CaseFolder(tmp_path / "case"))


def paced(runner, args, ranks=1):
    return Setup(script=PACED, args=tuple(args.split()), cwd=runner.folder.root.parent, ranks=ranks, timeout=300)


def compare(runner, ours, theirs, **limits):
    first = runner.train("candidate", ours, TIMED)
    options = FullOptions(speed=SpeedLimits(**limits))
    return repeat(runner, FullRuns.of(options, first, train_reference(runner, theirs, first)))


def assert_they_took_turns(trainings):
    """After the first shift, which they work together, each works a whole shift while the other rests."""
    steps = sorted((step.time, step.shift, side) for side, one in enumerate(trainings) for step in one.traces[0].steps)
    order = [key for key, _ in groupby(step[1:] for step in steps if step[1])]
    assert len(order) == len(set(order)) >= 10
    assert [shift for shift, _ in order] == sorted(shift for shift, _ in order)


def test_each_phase_gets_its_own_time_and_a_rank_that_waits_is_communicating(runner):
    args = "--data 20 --forward 40 --backward 60 --optimizer 80 --logging 100 --on-rank 1 --steps 6"
    timing = timing_of(runner.train("candidate", paced(runner, args, ranks=2), TIMED))
    slept = {"data": 0.02, "forward": 0.04, "backward": 0.06, "optimizer": 0.08, "between steps": 0.1}
    assert all(timing.phases[1][phase] >= seconds for phase, seconds in slept.items())
    assert sum(timing.phases[1].values()) == pytest.approx(timing.seconds.mean(), rel=0.2)
    assert max(timing.phases[0], key=timing.phases[0].get) == "communication"
    assert timing.phases[0]["backward"] >= 0.06


@pytest.mark.slow
def test_a_failure_in_turns_names_the_phase_and_the_rank(runner):
    ours, theirs = (paced(runner, f"--backward 10 {more}", ranks=2) for more in ("--forward 60 --on-rank 1", ""))
    runs = compare(runner, ours, theirs, max_slowdown=0.05)
    (finding,) = judge_speed(runs).findings
    assert (finding.cause, finding.ranks) == ("speed", [1])
    assert "Rank 1 is slow" in finding.message
    assert "the most time went into: forward." in finding.message
    assert_they_took_turns([side.repeats[0] for side in runs.sides])


@pytest.mark.slow
def test_rests_are_not_allowed_to_hide_a_slow_loader(runner):
    ours, theirs = (paced(runner, f"--backward 40 --workers 4 --steps 48 {more}") for more in ("--data 280", ""))
    runs = compare(runner, ours, theirs, max_slowdown=0.3, max_repeats=2)
    assert "rests may let a slow loader catch up" in runner.remarks[0]
    assert not runs.timings.in_shifts
    assert judge_speed(runs).verdict != "pass"


@pytest.mark.slow
def test_a_script_that_cannot_live_twice_is_measured_apart_and_not_blamed(runner):
    setup = paced(runner, f"--backward 20 --exclusive instep-test-{os.getpid()}")
    runs = compare(runner, setup, setup, max_slowdown=0.5, max_repeats=3)
    assert "they broke side by side" in runner.remarks[0]
    assert "took the port" in runner.remarks[0]
    assert (runs.ok, len(runs.timings.ours), len(runs.timings.theirs)) == (True, 2, 2)
    assert judge_speed(runs).verdict != "fail"


@pytest.mark.slow
def test_a_thread_that_works_through_the_rests_ends_the_turns(runner):
    ours, theirs = (paced(runner, f"--backward 20 {more}") for more in ("--spinning-thread", ""))
    first = runner.train("candidate", ours, TIMED)
    pair = repeats.in_shifts(runner, {"a": first, "b": train_reference(runner, theirs, first)}, 6.5)
    assert timing_of(pair["a"]).unrest > 5 * timing_of(pair["b"]).unrest


def test_a_change_of_epoch_is_timed_though_a_rest_falls_on_it(runner):
    first = runner.train("candidate", paced(runner, "--backward 5 --steps 12 --epochs 2 --pause 500"), TIMED)
    pair = repeats.in_shifts(runner, {"a": first, "b": first}, 6)
    assert all(one.traces[0].steps[12].rest for one in pair.values())
    assert min(timing_of(one).pause for one in pair.values()) > 0.4


def test_trainings_that_start_together_never_get_one_port():
    assert len({free_port() for _ in range(1000)}) == 1000


def test_sides_that_would_not_fit_take_no_turns(runner, monkeypatch):
    first = runner.train("candidate", paced(runner, "--steps 3"), TIMED)
    end = first.traces[0].end
    monkeypatch.setattr(LocalAllocation, "spare_memory", lambda _: 4 * end.resident)
    assert repeats.fit_together(runner, [first, first])
    end.share_of_gpu = 0.4
    assert not repeats.fit_together(runner, [first, first])
    end.share_of_gpu = 0.0
    monkeypatch.setattr(LocalAllocation, "spare_memory", lambda _: 3 * end.resident)
    assert not repeats.fit_together(runner, [first, first])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_other_programs_crowd_the_machine(runner, request):
    for _ in range(cores := sum(slot.threads for slot in runner.allocation.slots)):
        spinner = subprocess.Popen(["sh", "-c", "while :; do :; done"])
        request.addfinalizer(spinner.wait)
        request.addfinalizer(spinner.kill)
    assert runner.allocation.crowding() >= 2 * cores / max(cores, os.cpu_count())


@pytest.mark.slow
def test_keras_takes_turns_and_its_model_is_not_taken_for_its_data(runner, tmp_path):
    (tmp_path / "train.py").write_text(WIDE_KERAS_MODEL)
    first = runner.train("candidate", Setup(script=tmp_path / "train.py", cwd=tmp_path, ranks=2, timeout=300), TIMED)
    pair = repeats.in_shifts(runner, {"a": first, "b": first}, 7.5)
    assert_they_took_turns(pair.values())
    timing = timing_of(pair["a"])
    data, the_rest = usual_phases([timing]).items()
    assert (data[0], the_rest[0], data[1] < the_rest[1]) == ("data", "forward to optimizer", True)
    assert sum(timing.phases[0].values()) == pytest.approx(timing.seconds.mean(), rel=0.01)
