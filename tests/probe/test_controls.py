"""The probe can look without interfering, and each control does its own part alone."""

import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from instep.records.facts import Applied
from instep.records.plan import Controls, Observed, Plan
from instep.stepcheck.sides import unpack

SCRIPT = Path(__file__).parent / "scripts" / "eventful.py"
CHOSEN = {"computation": (1, 2), "strips": {"0.weight": 0}}
EVERYTHING = Observed(**{field.name: True for field in fields(Observed)} | CHOSEN)


def states(folder):
    return [json.loads((folder / f"state-{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    # Not its status: without the probe, a late gloo thread may abort a rank as Python shuts down.
    subprocess.run([*launch, SCRIPT, folder], timeout=900, check=False)
    return states(folder)


@pytest.mark.slow
def test_a_plan_without_controls_changes_no_bit_of_the_training(bare, train):
    training = train(SCRIPT, Plan(observed=EVERYTHING, controls=Controls()), "{output}", ranks=2)
    assert states(training.files.output) == bare
    for trace in training.traces:
        assert len(trace.steps) == 24
        assert all(s.gradient and s.update and s.buffer and s.before_clipping and s.parts for s in trace.steps)
        assert all(step.fetched and step.noise and not step.moved for step in trace.steps)
        assert np.linalg.norm(unpack(trace.steps[5].update["0.weight"])) > 0
        assert [logged.collectives for logged in trace.logged] == [1, 1]
        assert trace.facts.exported and trace.facts.draws and trace.facts.batchnorm
        assert not trace.facts.controls and not trace.facts.missing_patches


@pytest.mark.exhaustive
def test_nor_does_it_under_keras(train, tmp_path):
    script = SCRIPT.with_name("eventful_keras.py")
    subprocess.run([sys.executable, script, tmp_path], timeout=900, check=True)
    training = train(script, Plan(observed=EVERYTHING, controls=Controls()), "{output}", ranks=2)
    assert (training.files.output / "state").read_text() == (tmp_path / "state").read_text()
    assert [len(trace.steps) for trace in training.traces] == [24, 24]
    for step in training.traces[1].steps:
        assert step.gradient and step.update and step.buffer and step.before_clipping and step.parts and step.fetched
        assert not step.moved


@pytest.mark.parametrize(
    ("controls", "changed", "applied"),
    [
        pytest.param(Controls(pinned_weights=True), {"weights", "optimizer", "losses"}, (), marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                (Controls(seeding=True), set(), ()),  # the script seeds itself
                (Controls(reset_statistics=True), {"weights", "losses"}, ()),
                (Controls(float32=True), {"weights", "optimizer", "losses"}, (Applied.NO_AUTOCAST,)),
                (Controls(no_dropout=True), {"weights", "optimizer", "losses", "generators"}, (Applied.NO_DROPOUT,)),
                (Controls(smooth_kinks=True), {"weights", "optimizer", "losses"}, ()),
                (Controls(rescaled_weights=True), {"weights", "optimizer", "losses"}, ()),
                (Controls(short_epochs=True), {"weights", "optimizer", "losses", "generators", "steps"}, ()),
            ]
        ),
    ],
)
def test_a_control_works_alone(bare, train, controls, changed, applied):
    training = train(SCRIPT, Plan(controls=controls, steps=25 - controls.short_epochs), "{output}", ranks=2)
    state = states(training.files.output)[0]
    assert {name for name in state if state[name] != bare[0][name]} == changed
    assert training.traces[0].facts.controls == applied
    assert not training.traces[0].steps[0].gradient
