import json
import subprocess
import sys
from dataclasses import replace

import pytest
from corpus.keras_cases import SCRIPT

from instep.histories.training import history_of
from instep.launch.engines.local import LocalEngine
from instep.launch.pairs import differs_by_design, train_reference
from instep.launch.training import Runner
from instep.records.setups import Setup
from instep.records.store import CaseFolder

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture
def runner(tmp_path):
    with LocalEngine().provision(4, cpu=True) as allocation:
        yield Runner(allocation, CaseFolder(tmp_path))


def setup(switches, ranks, **more):
    return Setup(script=SCRIPT, args=tuple(switches.split()), cwd=SCRIPT.parent, ranks=ranks, timeout=900, **more)


def curve(training, metric):
    history = history_of(training)
    return history[history["metric"] == metric]["value"].tolist()


@pytest.mark.parametrize(
    ("switches", "framework"),
    [
        pytest.param("tf.data per-replica-batch schedule", "keras", marks=slow),
        pytest.param("tf_keras workers tf.data per-worker-batch schedule", "tf_keras", marks=slow),
        pytest.param("loop option schedule", "keras", marks=exhaustive),
        pytest.param("torch schedule", "keras", marks=exhaustive),
    ],
)
def test_the_reference_follows_the_candidate(runner, switches, framework):
    candidate = runner.train("candidate", setup(switches, 2))
    assert candidate.status == "finished", candidate.log
    reference = train_reference(runner, setup(switches, 1), candidate)
    assert [(trace.header.rank, trace.header.framework) for trace in candidate.traces] == [
        (0, framework),
        (1, framework),
    ]
    assert [[(step.samples, step.epoch) for step in trace.steps] for trace in candidate.traces + reference.traces] == [
        [(samples, step // 10) for step in range(30)] for samples in (12, 12, 24)
    ]
    assert curve(candidate, "lr") == pytest.approx([0.05 * 0.5 ** (step / 10) for step in range(30)])
    for metric, count in {"loss": 30, "val_accuracy": 0 if "loop" in switches else 3}.items():
        assert len(curve(candidate, metric)) == count
        assert curve(candidate, metric) == pytest.approx(curve(reference, metric), abs=1e-5)
    assert differs_by_design(candidate, reference) == []


@exhaustive
@pytest.mark.parametrize(
    ("switches", "reason"),
    [
        ("loop per-replica-batch regularizer", "divided by a batch size that the reference was not told"),
        ("loop per-replica-batch mean-over-replicas counted-steps", "counted by a batch size"),
        ("loop per-replica-batch sized-beforehand", "could not be given the candidate's samples"),
    ],
)
def test_a_script_that_goes_by_its_own_batch_size_differs_by_design(runner, switches, reason):
    candidate = runner.train("candidate", setup(switches, 2))
    reference = train_reference(runner, setup(switches, 1), candidate)
    assert reference.status == "finished", reference.log
    assert reason in differs_by_design(candidate, reference)[0]


@slow
def test_a_budget_ends_the_run_and_what_differs_by_design_is_known(runner):
    candidate = runner.train("candidate", setup("dropout batchnorm twice", 2, max_steps=35))
    assert candidate.status == "budget", candidate.log
    assert [[step.step for step in trace.steps] for trace in candidate.traces] == [list(range(35))] * 2
    alone = replace(candidate)
    alone.traces = candidate.traces[:1]
    assert [reason.split()[0] for reason in differs_by_design(candidate, alone)] == ["dropout", "BatchNorm"]


@exhaustive
def test_steps_under_xla_are_timed(runner):
    training = runner.train("candidate", setup("xla no-strategy", 1))
    assert [step.samples for step in training.traces[0].steps] == [24] * 30
    assert len(curve(training, "loss")) == 3


@slow
def test_the_command_works_out_the_strategy_and_imports_tensorflow_once_a_side(tmp_path, instep_home):
    command = [sys.executable, "-m", "instep", "check", "--cpu", "--json", "result.json"]
    done = subprocess.run([*command, setup("", 2).script, "clipnorm"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    assert json.loads((tmp_path / "result.json").read_text())["findings"][0]["cause"] == "clipped-per-rank"
    assert [log.read_text() for log in instep_home.rglob("rank-1.log")] == [""]


@exhaustive
def test_the_ready_suite_passes_with_no_surprise(tmp_path):
    command = [sys.executable, "-m", "instep", "run", "keras", "--json", "result.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Passes now" not in done.stdout
