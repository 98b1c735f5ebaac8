import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from instep.gates.reload import judge_reload
from instep.gates.resume.judge import judge_restart
from instep.probe.checkpoints import Prediction, Turn
from instep.probe.torch.restarts import contents


def turn(step):
    return Turn(
        step=step,
        first=step == 0,
        lr=[0.1 if step < 6 else 0.05],
        schedulers=[step],
        generators=step // 4,
        inputs=[100 + step],
        indices=[200 + step],
        labels=[300 + step],
        saved=["last.pt"] * (step in (2, 4)),
        weights={"w": [1.0, step / 10]},
        buffers={"mean": [float(step)]},
        optimizer={"w:momentum": [float(step)]} if step else {},
    )


UNBROKEN = [turn(step) for step in range(8)]


def restart(start=4, end=8, change=lambda step: {}, adaptive=False):
    """Rank 0 goes on from that step as it should; rank 1's turns are changed."""
    right = [replace(turn(step), step=step - start, first=step == start) for step in range(start, end)]
    changed = [replace(each, **change(each.step + start)) for each in right]
    return judge_restart([UNBROKEN] * 2, [right, changed], 4, whole=True, adaptive=adaptive)


@pytest.mark.parametrize(("start", "compared"), [(4, 4), (2, 6)])
def test_a_restart_may_go_back_to_an_earlier_checkpoint(start, compared):
    assert vars(restart(start)) == {"step": start, "compared": compared, "findings": []}


def test_beginning_anew_is_no_resumption():
    assert restart(0).step is None


@pytest.mark.parametrize(
    ("change", "cause", "step"),
    [
        (lambda step: {"weights": {"w": [1.0, 0.0]}}, "weights-not-restored", 4),
        (lambda step: {"weights": {"w": [math.nan, 0.4]}}, "weights-not-restored", 4),
        (lambda step: {"optimizer": {}}, "optimizer-state", 4),
        (lambda step: {"lr": [0.2]}, "optimizer-state", 4),
        (lambda step: {"lr": [0.1], "schedulers": [step - 4]}, "scheduler-state", 6),
        (lambda step: {"inputs": [1], "indices": [2]} if step == 7 else {}, "sampler-state", 7),
        (lambda step: {"inputs": [1], "labels": [2]}, "sampler-state", 4),
        (lambda step: {"weights": {"w": [1.0, 0.4 + (step - 4) / 5]}}, "other-state", 4),
    ],
)
def test_what_one_rank_lacks_is_named(change, cause, step):
    found = restart(change=change).findings
    assert [(each.cause, each.severity, each.step, each.ranks) for each in found] == [(cause, "fault", step, [1])]


@pytest.mark.parametrize("end", [4, 7, 9])
def test_a_restart_must_make_the_steps_that_were_left(end):
    assert [each.cause for each in restart(end=end).findings] == ["progress-state"]


def test_augmentation_is_a_note_even_where_the_rate_then_follows_another_metric():
    found = restart(change=lambda step: {"inputs": [1], "lr": [0.1]}, adaptive=True).findings
    assert [(each.cause, each.severity) for each in found] == [("random-state", "note")]


@pytest.mark.parametrize(("stages", "expected"), [((0, 0), []), ((0, 1), ["weights-not-restored"])])
def test_running_statistics_may_be_those_of_any_rank_in_the_stage(stages, expected):
    unbroken = [UNBROKEN, [replace(each, buffers={"mean": [-1.0]}) for each in UNBROKEN]]
    restarted = [[replace(each, first=each.step == 4) for each in unbroken[1][4:]]] * 2
    found = judge_restart(unbroken, restarted, 4, whole=True, adaptive=False, stages=stages).findings
    assert [each.cause for each in found] == expected


def test_a_stage_may_have_more_optimizers_than_another():
    unbroken = [UNBROKEN, [each for each in UNBROKEN for _ in range(2)]]
    restarted = [[replace(each, first=each.step == 4) for each in rank if each.step >= 4] for rank in unbroken]
    assert judge_restart(unbroken, restarted, 4, whole=True, adaptive=False).findings == []


def keras_restart(change=lambda step: {}, end=8, whole=True, adaptive=False, **both):
    """Epochs have four steps. Both ranks go on from step 4."""
    unbroken = [replace(turn(step), **{"schedulers": [], "epochs_left": 2 - step // 4, **both}) for step in range(12)]
    right = [replace(unbroken[step], step=step - 4, first=step == 4) for step in range(4, end)]
    changed = [replace(each, **change(each.step + 4)) for each in right]
    found = judge_restart([unbroken[:8]] * 2, [changed] * 2, 4, whole=whole, adaptive=adaptive, keras=True).findings
    assert not any("state_dict" in each.hint or "torch" in each.hint for each in found)
    return [f"{each.severity} {each.cause}" for each in found]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, []),
        ({"change": lambda step: {"inputs": [1], "indices": [], "labels": [2]}}, ["note sampler-state"]),
        ({"change": lambda step: {"generators": 9}}, ["note random-state"]),
        ({"change": lambda step: {"inputs": [1], "buffers": {"mean": [0.0]}}}, ["fault weights-not-restored"]),
        ({"change": lambda step: {"inputs": [1], "optimizer": {"w:momentum": [0.0]}}}, ["fault optimizer-state"]),
        ({"change": lambda step: {"lr": [0.1]}}, ["fault scheduler-state"]),
        ({"change": lambda step: {"lr": [0.1]}, "adaptive": True}, ["note callback-state"]),
        ({"change": lambda step: {"lr": [0.3]}, "adaptive": True}, ["fault scheduler-state"]),
        ({"end": 12}, ["fault progress-state"]),
        ({"end": 10, "into_epoch": 2}, ["note progress-state"]),
        ({"end": 12, "into_epoch": 2}, ["fault progress-state"]),
        ({"end": 12, "stops_early": True}, ["note callback-state"]),
        ({"change": lambda step: {"epochs_left": 2}, "stops_early": True}, ["fault progress-state"]),
        ({"change": lambda step: {"epochs_left": 2}, "whole": False}, ["fault progress-state"]),
    ],
)
def test_what_keras_itself_does_not_restore_is_a_note(case, expected):
    assert keras_restart(**case) == expected


SAVED = Prediction(0, "Net", 4, weights=[1.0], outputs=[2.0], file="last.pt")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([{}], "pass"),
        ([{"weights": [5.0], "outputs": [6.0]}, {}], "pass"),  # an average of the weights, beside the weights
        ([{"missing": ["b"], "outputs": [6.0], "file": "encoder.pt"}, {}], "pass"),
        ([{"weights": [1.001], "outputs": [2.002], "rounded": True}], "pass"),
        ([{"outputs": [2.002]}], "fail predictions-differ"),
        ([{"outputs": [6.0], "file": "best.pt"}, {}], "fail predictions-differ"),
        ([{"outputs": [6.0], "missing": ["mean"]}], "fail checkpoint-incomplete"),
        ([{"weights": [math.nan], "outputs": [math.nan]}], "fail not-finite"),
        ([{"weights": [5.0], "outputs": [6.0]}], "inconclusive no-checkpoint"),
        ([], "inconclusive no-checkpoint"),
    ],
)
def test_reloaded_predictions(files, expected):
    result = judge_reload([[SAVED]], [[replace(SAVED, **change) for change in files]])
    assert " ".join([result.verdict, *(finding.cause for finding in result.findings)]) == expected


def test_a_models_tensors_are_found_under_any_prefix():
    model, other = (nn.Sequential(nn.Linear(2, width), nn.Linear(width, 1, bias=False)) for width in (3, 4))
    checkpoint = {
        "state": {f"module.net.{name}": tensor for name, tensor in model.state_dict().items()},
        "more": [{"ema": model.state_dict()}, other.state_dict()],
        "optimizer": torch.optim.Adam(model.parameters()).state_dict(),
    }
    found = [(list(state.values), state.wrapped) for state in contents.states_in(checkpoint, model)]
    assert found == [(list(model.state_dict()), True), (list(model.state_dict()), False)]
