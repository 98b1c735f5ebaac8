"""The checks as pure functions, on made-up histories."""

import json
import math

import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError

from instep import InputError
from instep.cli import main
from instep.gates import limits
from instep.gates.accuracy import check_accuracy
from instep.gates.full_options import FullOptions
from instep.gates.limits import AccuracyLimit, SpeedLimits, Tolerance
from instep.gates.parity import check_parity
from instep.histories.names import better_way, measures_machine
from instep.histories.tracks import Counterpart, Track

LOSS = {step: 2 - step / 10 for step in range(10)}


def without(steps):
    return {step: value for step, value in LOSS.items() if step not in steps}


def outcome(result):
    return result.verdict, [finding.cause for finding in result.findings]


@pytest.mark.parametrize(
    ("measured", "baseline", "options", "code", "causes"),
    [
        (LOSS, LOSS, "--rtol 0", 0, []),
        (LOSS | {0: 2.25}, LOSS, "--atol 0.05 --rtol 0.1", 0, []),  # exactly on the limit
        (LOSS | {0: 2.26}, LOSS, "--atol 0.05 --rtol 0.1", 1, ["parity"]),
        (LOSS | {3: 1.0}, LOSS, "--rtol 0.1", 1, ["parity"]),
        (LOSS | {3: 1.0}, LOSS, "--margin 0.1", 0, []),
        (LOSS | {3: 1.0}, LOSS, "--margin 0.1 --better higher", 1, ["accuracy"]),
        (LOSS | {3: 9.0}, LOSS, "--margin 0.1 --from-step 3", 1, ["accuracy"]),
        (LOSS | {3: 9.0}, LOSS, "--margin 0.1 --from-step 4", 0, []),
        (LOSS | {9: 0.5}, LOSS, "--margin 0.1", 0, ["improved"]),
        ({0: -0.95}, {0: -1.0}, "--margin 0.1", 0, []),
        ({0: -0.85}, {0: -1.0}, "--margin 0.1", 1, ["accuracy"]),
        ({0: 1e-9}, {0: 0.0}, "--margin 0.1", 1, ["accuracy"]),
        (LOSS | {1: math.nan}, LOSS, "--margin 0.1 --from-step 4", 1, ["not-finite"]),
        (LOSS, LOSS | {9: math.inf}, "--margin 0.1", 1, ["not-finite"]),
        (LOSS, LOSS, "--margin 0.1 --from-step 10", 3, ["empty-window"]),
        (LOSS, LOSS, "--margin 0.1 --from-epoch 1", 3, ["empty-window"]),
        (without([9]), LOSS, "--margin 0.1", 1, ["length"]),
        (LOSS, without([9]), "--margin 0.1", 3, ["length"]),
        (LOSS, without([9]), "--rtol 0.1", 1, ["length"]),
        (without([0]), LOSS, "--rtol 0.1", 1, ["length"]),
        (without([5]), LOSS, "--margin 0.1", 1, ["length"]),
        (without([0, 1, 2]), LOSS, "--rtol 0.1 --from-step 3", 0, []),
        (without([0, 2, 4, 6, 8]), LOSS, "--rtol 0", 0, []),
        (LOSS, without([1, 2, 4, 5, 7, 8]), "--rtol 0", 0, []),
        (without(range(1, 9)), LOSS, "--rtol 0", 1, ["length"]),
        (without(range(9)), LOSS, "--rtol 0", 1, ["length"]),
        (LOSS, LOSS, "--margin 10", 2, None),
        (LOSS, LOSS, "--margin 0.1 --rtol 0.1", 2, None),
        (LOSS, LOSS, "--rtol 0.1 --metric los", 2, None),
    ],
)
def test_compare(tmp_path, measured, baseline, options, code, causes):
    for name, values in (("a", measured), ("b", baseline)):
        (tmp_path / name).write_text("step,loss\n" + "".join(f"{step},{value}\n" for step, value in values.items()))
    files = [str(tmp_path / name) for name in ("a", "b", "result.json")]
    assert main(["compare", *files[:2], "--json", files[2], *options.split()]) == code
    if code != 2:
        assert [
            finding["cause"] for finding in json.loads((tmp_path / "result.json").read_text())["findings"]
        ] == causes


@pytest.mark.parametrize(
    ("measured", "options", "code"),
    [
        ({"loss": [1, 1, 1], "step_time": [9, 9, 9]}, "--rtol 0.1", 0),
        ({"loss": [1, 1, 1], "step_time": [9, 9, 9]}, "--margin 0.1", 1),
        ({"loss": [1, 1, 1], "step_time": [9, 1, 1]}, "--margin 0.1", 0),
        ({"loss": [1, 1, 1], "step_time": [1, 1, 1], "accuracy": [1, 1, 1]}, "--margin 0.1", 3),
        ({"step_time": [1, 1, 1]}, "--rtol 0.1", 1),
    ],
)
def test_compare_all_metrics(tmp_path, measured, options, code):
    (tmp_path / "a").write_text(json.dumps(measured))
    (tmp_path / "b").write_text(json.dumps({"loss": [1, 1, 1], "step_time": [1, 1, 1]}))
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), *options.split()]) == code


def test_compare_never_writes_over_its_input(tmp_path):
    (path := tmp_path / "a").write_text("1 2\n")
    assert main(["compare", str(path), str(path), "--json", str(path)]) == 2
    assert path.read_text() == "1 2\n"


@pytest.mark.parametrize(
    ("name", "way", "machine"),
    [
        ("val_loss", "lower", False),
        ("lm loss", "lower", False),
        ("val.acc", "higher", False),
        ("mAP", "higher", False),
        ("mean_io_u_5", None, False),
        ("loss_scale", None, False),
        ("accuracy_loss", None, False),
        ("eval_runtime", "lower", True),
        ("train_frames/s", "higher", True),
        ("eval_samples_per_second", "higher", True),
        ("mem-allocated-bytes", "lower", True),
        ("loss/s1", "lower", False),
        ("time_distributed_mae", "lower", False),
    ],
)
def test_what_names_say(name, way, machine):
    assert (better_way(name), measures_machine(name)) == (way, machine)


def track(*values, finals=None):
    steps = np.arange(len(values), dtype=float)
    return Track(steps, np.array(values, float), steps, finals or values[-1:])


def against(name, ours, theirs):
    return {name: Counterpart(name, theirs, ours)}


def test_parity_names_the_first_step_outside():
    sides = against("reference", {"loss": track(1, 1.2, 2)}, {"loss": track(1, 1, 1)})
    (finding,) = check_parity({"loss": Tolerance(atol=0.1)}, sides).findings
    assert (finding.step, finding.observed, finding.limit) == (1, pytest.approx(0.2), 0.1)


@pytest.mark.parametrize(
    ("ours", "by_design", "expected"),
    [
        ({"val_loss": track(1, 1)}, [], ("fail", ["length"])),
        ({"val_loss": track(1, 1)}, ["dropout"], ("inconclusive", ["by-design"])),
        ({"val_loss": track(1, 1, math.nan)}, ["dropout"], ("fail", ["not-finite"])),
        ({"val_loss": track(1, 1, 2)}, [], ("fail", ["parity"])),
        ({}, ["dropout"], ("fail", ["missing-metric"])),
    ],
)
def test_parity_of_all_metrics(ours, by_design, expected):
    sides = against("reference", ours, {"val_loss": track(1, 1, 1)})
    assert outcome(check_parity({"all": Tolerance()}, sides, same_ranks=False, by_design=by_design)) == expected


def test_parity_of_timings_alone_compares_nothing():
    sides = against("reference", {"step_time": track(1)}, {"step_time": track(1)})
    assert check_parity({"all": Tolerance()}, sides).verdict == "inconclusive"


SEEDS = track(0.9, finals=(0.89, 0.9, 0.91, 0.9))


@pytest.mark.parametrize(
    ("limit", "ours", "theirs", "expected"),
    [
        ({"min": 0.9}, track(0.1, float(np.float32(0.9))), None, ("pass", [])),
        ({"min": 0.9}, track(0.95, 0.89), None, ("fail", ["accuracy"])),
        ({"min": 0.9, "from_epoch": 1}, track(0.1, 0.8, 0.95), None, ("fail", ["accuracy"])),
        ({"min": 0.9, "from_epoch": 3}, track(1, 1, 1), None, ("inconclusive", ["empty-window"])),
        ({"margin": 0.05}, track(0.1, 0.86), track(0.8, 0.9), ("pass", [])),
        ({"margin": 0.05}, track(0.8, 0.85), track(0.8, 0.9), ("fail", ["accuracy"])),
        ({"margin": 0.05}, track(0.9), track(0.8, 0.9), ("inconclusive", ["length"])),
        ({"margin": 0.05, "from_epoch": 0}, track(0.1, 0.9), track(0.8, 0.9), ("fail", ["accuracy"])),
        ({"margin": 0.05}, track(5, 3), track(5, 3), ("inconclusive", ["unclear-direction"])),
        ({"margin": 0.05, "better": "lower"}, track(5, 4), track(5, 3), ("fail", ["accuracy"])),
        ({"spread": 3}, track(0.89, finals=(0.88, 0.89, 0.9)), SEEDS, ("pass", [])),
        ({"spread": 3}, track(0.85, finals=(0.84, 0.85, 0.86)), SEEDS, ("fail", ["accuracy"])),
        ({"spread": 3}, track(0.85, finals=(0.75, 0.85, 0.95)), SEEDS, ("inconclusive", ["noisy"])),
        ({"spread": 3}, SEEDS, track(0.9, finals=(0.9,) * 3), ("inconclusive", ["no-spread"])),
    ],
)
def test_accuracy(limit, ours, theirs, expected):
    sides = against("baseline", {"acc": ours}, {"acc": theirs}) if theirs else {}
    assert outcome(check_accuracy({"acc": AccuracyLimit(**limit)}, {"acc": ours}, sides)) == expected


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ({}, ("fail", ["missing-metric"])),
        ({"acc": track(1, math.nan, 1)}, ("fail", ["not-finite"])),
        ({"acc": track(1, 1, 1)}, ("inconclusive", ["empty-window"])),
    ],
)
def test_a_flaw_of_the_candidate_is_told_once_against_two_counterparts(ours, expected):
    theirs = {"acc": track(1, 1, 1)}
    sides = against("reference", ours, theirs) | against("baseline", ours, theirs)
    result = check_accuracy({"acc": AccuracyLimit(margin=0.1, from_epoch=5)}, ours, sides)
    assert (outcome(result), len(result.figures)) == (expected, 1)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (limits.Accuracy, {}),
        (limits.Accuracy, {"acc": {"better": "higher"}}),
        (limits.Accuracy, {"acc": {"margin": 5}}),
        (limits.Accuracy, {"acc": {"min": "nan"}}),
        (limits.Parity, {"loss": {"atol": -1}}),
        (limits.Parity, {"loss": {"atol": "inf"}}),
        (limits.Seeds, [1, 1]),
        (limits.HistoryFile, {"pattern": r"loss (\S+)"}),
    ],
)
def test_limits_that_mean_nothing_are_refused(kind, given):
    with pytest.raises(ValidationError):
        TypeAdapter(kind).validate_python(given)


def test_a_count_of_seeds_may_come_as_text():
    assert TypeAdapter(limits.Seeds).validate_python("3") == (0, 1, 2)


@pytest.mark.parametrize(
    ("options", "reference_ranks", "reason"),
    [
        ({"speed": SpeedLimits(max_slowdown=0.1)}, 1, "Use min_efficiency"),
        ({"speed": SpeedLimits(min_efficiency=0.5)}, None, "need a reference"),
        ({"speed": SpeedLimits()}, 1, "sets no limit"),
        ({"parity": {"loss": Tolerance()}}, None, "nothing to judge"),
        ({"accuracy": {"score": AccuracyLimit(margin=0.1)}}, 1, "which way"),
        ({"accuracy": {"acc": AccuracyLimit(spread=3)}}, 1, "3 seeds"),
    ],
)
def test_checks_that_could_compare_nothing_are_refused(options, reference_ranks, reason):
    with pytest.raises(InputError, match=reason):
        FullOptions(**options).verify(2, reference_ranks)
