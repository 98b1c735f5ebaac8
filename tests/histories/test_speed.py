"""The speed gate as a pure function, on made-up timings."""

from dataclasses import replace

import numpy as np
import pytest

from instep.gates.limits import SpeedLimits
from instep.gates.ratios import Pair, why_turns_mislead
from instep.gates.speed import Accepted, Timings, check_speed
from instep.gates.timing import Timing

FIVE_PERCENT = SpeedLimits(max_slowdown=0.05)


def outcome(result):
    return result.verdict, [finding.cause for finding in result.findings]


def is_unclear(result):
    return outcome(result) == ("inconclusive", ["noisy"])


def timings(repeats, *, seed=0, pace=1.0, stalls=None, ranks=1, noise=0.02, **more):
    """Steps of 10 ms, of which another process holds up one in twenty."""
    random = np.random.default_rng(seed)
    made = []
    for _ in range(repeats):
        seconds = 0.01 * pace * (1 + random.exponential(noise)) + 0.004 * (random.random(200) < 0.05)
        if stalls:
            seconds[slice(None, None, 10) if stalls == "regular" else random.choice(200, 20)] += 0.05
        about = {"samples": 32, "batch_size": 32 // ranks, "steps_per_epoch": 100, "pause": 0.0, "warmup": 1} | more
        about = {"shifts": np.arange(200) // 8, "feeding": seconds / 10, "phases": {}} | about
        made.append(Timing(seconds=seconds, ranks=ranks, **about))
    return made


@pytest.mark.parametrize(
    ("repeats", "ours", "verdict"),
    [
        (1, {}, "inconclusive"),
        (1, {"pace": 3}, "fail"),
        (1, {"pace": 0.4}, "pass"),
        (6, {}, "pass"),
        (6, {"pace": 1.25}, "fail"),
        (30, {"pace": 1.1}, "inconclusive"),
        (6, {"stalls": "regular"}, "fail"),
        (6, {"stalls": "random"}, "inconclusive"),
        (12, {"stalls": "random"}, "fail"),
    ],
)
def test_slowdown(repeats, ours, verdict):
    result = check_speed(SpeedLimits(max_slowdown=0.1), Timings(timings(repeats, **ours), timings(repeats, seed=1)))
    assert result.verdict == verdict
    assert is_unclear(result) == (verdict == "inconclusive")


@pytest.mark.parametrize(
    ("limit", "ours", "verdict"),
    [
        ({"min_efficiency": 0.7}, {"ranks": 2, "pace": 0.6}, "pass"),
        ({"min_efficiency": 0.7}, {"ranks": 2, "pace": 0.9}, "fail"),
        ({"max_extra_seconds_per_epoch": 0.3}, {"pause": 0.1}, "pass"),
        ({"max_extra_seconds_per_epoch": 0.3}, {"pause": 0.6}, "fail"),
        ({"min_throughput": 2800}, {}, "pass"),
        ({"min_throughput": 3600}, {}, "fail"),
        ({"min_throughput": 1}, {"samples": 0}, "inconclusive"),
        ({"min_inference_throughput": 1}, {}, "inconclusive"),
        ({"max_memory": "1 GiB"}, {}, "inconclusive"),
    ],
)
def test_other_speed_limits(limit, ours, verdict):
    assert check_speed(SpeedLimits(**limit), Timings(timings(6, **ours), timings(6, seed=1))).verdict == verdict


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, ("pass", [])),
        ({"pace": 1.3}, ("fail", ["speed"])),
        ({"pace": 0.7}, ("pass", ["improved"])),
        ({"stalls": "random"}, ("inconclusive", ["noisy"])),
        ({"inference": 700}, ("fail", ["speed"])),
        ({"inference": 700, "inference_seconds": 0.001}, ("pass", [])),
        ({"inference": None, "inference_seconds": 0}, ("inconclusive", ["missing-metric"])),
        ({"memory": 120}, ("fail", ["memory"])),
    ],
)
def test_speed_against_a_baseline(change, expected):
    accepted = Accepted(throughput=3150, plain_throughput=3100, inference=1000, memory=100)
    ours = timings(12, **{"inference": 1000, "inference_seconds": 5, "memory": 100} | change)
    assert outcome(check_speed(SpeedLimits(), Timings(ours), accepted=accepted)) == expected


def in_turns(random, slowdown=0.0, luck=0.01, stall=0.0):
    """A pair on a machine whose speed wanders by a third, and whose steps scatter by a fifth."""
    mood = np.repeat(np.exp(random.normal(0, 0.3, 25)), 8)
    ours, theirs = (0.01 * mood * np.exp(random.normal(0, luck) + random.normal(0, 0.2, 200)) for _ in range(2))
    ours = ours * (1 + slowdown)
    ours[random.choice(200, 10)] += stall
    return Pair(*(replace(timings(1)[0], seconds=seconds) for seconds in (ours, theirs)))


def verdict_in_turns(seed, most=12, **kind):
    random, seen = np.random.default_rng(seed), Timings(timings(1), timings(1, seed=1))
    while is_unclear(result := check_speed(FIVE_PERCENT, seen)) and len(seen.in_shifts) < most:
        seen.in_shifts.append(in_turns(random, **kind))
    return result.verdict


@pytest.mark.parametrize(
    ("kind", "verdict", "least", "most"),
    [
        ({}, "pass", 96, 100),
        ({"slowdown": 0.15}, "fail", 100, 100),
        ({"stall": 0.04}, "fail", 100, 100),  # at other steps in each run
        ({"slowdown": 0.07}, "pass", 0, 2),
        ({"luck": 0.05}, "fail", 0, 3),  # launches differ far more than the gate expects
    ],
)
def test_error_rates_in_turns(kind, verdict, least, most):
    assert least <= [verdict_in_turns(seed, **kind) for seed in range(100)].count(verdict) <= most


@pytest.mark.parametrize(("pace", "verdict"), [(1.0, "pass"), (1.15, "fail")])
@pytest.mark.parametrize("is_steady", [True, False])
def test_three_pairs_in_a_row_are_enough_only_if_they_are_steady(pace, verdict, is_steady):
    drift = np.ones(200) if is_steady else np.linspace(0.9, 1.1, 200)
    ours, theirs = ([replace(timings(1)[0], seconds=np.full(200, 0.01) * factor)] * 3 for factor in (pace * drift, 1.0))
    assert check_speed(FIVE_PERCENT, Timings(ours, theirs)).verdict == (verdict if is_steady else "inconclusive")


@pytest.mark.parametrize(
    ("limit", "repeats", "pace", "crowding", "expected"),
    [
        ({"min_efficiency": 0.1}, 1, 0.15, 1, ("pass", [])),
        ({"min_efficiency": 0.2}, 1, 0.15, 8, ("inconclusive", ["noisy"])),  # 333%, as the reference was held up
        ({"min_efficiency": 0.7}, 6, 0.9, 1.5, ("inconclusive", ["busy"])),
        ({"min_efficiency": 0.7}, 6, 3.0, 1.5, ("fail", ["speed"])),
        ({"min_throughput": 3600}, 6, 1.0, 1.5, ("inconclusive", ["busy"])),
    ],
)
def test_a_busy_machine_is_not_held_against_the_script(limit, repeats, pace, crowding, expected):
    seen = Timings(timings(repeats, ranks=2, pace=pace), timings(repeats, seed=1), crowdings=[crowding])
    assert outcome(check_speed(SpeedLimits(**limit), seen)) == expected


USUAL = {"data": 0.001, "forward": 0.003, "backward": 0.004, "communication": 0.001, "optimizer": 0.001}


@pytest.mark.parametrize("phase", USUAL)
def test_a_failure_names_the_phase_that_grew_against_the_baseline(phase):
    grown = USUAL | {phase: USUAL[phase] + 0.003}
    ours = timings(6, ranks=2, pace=1.3, phases={0: grown, 1: grown})
    (finding,) = check_speed(SpeedLimits(), Timings(ours), Accepted(throughput=3150, phases=USUAL)).findings
    assert f"{phase} {grown[phase] * 1000:.1f} (+3.0)" in finding.message
    assert finding.message.endswith(f"the most time went into: {phase}.\nNo rank stands out.")
    assert finding.ranks == []


def test_the_slow_rank_is_the_one_that_the_others_wait_for():
    waiting = USUAL | {"communication": 0.004}
    ours = timings(6, ranks=3, pace=1.3, phases={0: waiting, 1: waiting, 2: USUAL | {"data": 0.004}})
    theirs = timings(6, ranks=3, seed=1, phases=dict.fromkeys(range(3), USUAL))
    (finding,) = check_speed(FIVE_PERCENT, Timings(ours, theirs)).findings
    assert finding.ranks == [2]
    assert finding.message.splitlines()[1:] == [
        "Rank 2 is slow: the others wait 3.0 ms a step for it.",
        "Its step, in ms: data 4.0 (+3.0), forward 3.0 (+0.0), backward 4.0 (+0.0), communication 1.0 (+0.0), "
        "optimizer 1.0 (+0.0).",
        "Against the reference (in brackets), the most time went into: data.",
    ]


BURSTS = np.tile([0.0] * 7 + [0.056], 25)  # of a loader with eight workers


@pytest.mark.parametrize(
    ("alone", "in_shifts", "why"),
    [
        ({}, {}, ""),
        ({}, {"feeding": np.full(200, 0.003)}, ""),
        ({"feeding": BURSTS[:27], "seconds": 0.01 + BURSTS[:27]}, {}, "rests may let a slow loader catch up"),
        ({}, {"unrest": 0.9}, "a thread goes on working while its side rests"),
        ({"seconds": np.full(200, 0.04)}, {}, "they compare otherwise in turns than alone"),
        ({}, {"seconds": np.full(2, 0.01)}, "too few steps were left to time"),
    ],
)
def test_what_speaks_against_turns(alone, in_shifts, why):
    (usual,) = timings(1)
    assert why_turns_mislead(Pair(replace(usual, **alone), usual), Pair(replace(usual, **in_shifts), usual), 1) == why


def test_extra_time_per_epoch_in_turns_counts_the_references_own_stalls():
    def pair(offset):
        seconds = np.roll(np.tile([0.01] * 9 + [0.11], 20), offset)  # as each repeat leaves out other steps
        return Pair(*(replace(timings(1)[0], seconds=seconds * factor) for factor in (1.4, 1.0)))

    seen = Timings(timings(1), timings(1), [pair(offset) for offset in range(3)])
    (finding,) = check_speed(SpeedLimits(max_extra_seconds_per_epoch=0.6), seen).findings
    assert (finding.cause, finding.observed) == ("speed", pytest.approx(0.8))
