"""Each check passing and failing on real trainings."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from instep import read_history
from instep.gates import full_runs, limits, repeating
from instep.gates.baseline import BaselineSource
from instep.gates.full_options import FullOptions
from instep.gates.histories import collect
from instep.gates.judge import judge as judge_histories
from instep.launch.engines.local import LocalEngine
from instep.launch.pairs import train_reference
from instep.launch.training import Runner
from instep.records.plan import Plan
from instep.records.setups import Setup
from instep.records.store import CaseFolder

SCRIPT = Path(__file__).parent / "scripts" / "train.py"
TYPES = {
    "parity": limits.Parity,
    "accuracy": limits.Accuracy,
    "speed": limits.SpeedLimits,
    "history": limits.HistoryFile,
    "baseline": limits.BaselineFile,
    "seeds": limits.Seeds,
}


def options(folder, **given):
    return FullOptions(folder=folder, **{key: TypeAdapter(TYPES[key]).validate_python(given[key]) for key in given})


def train(folder, ours=(), theirs=(), *, ranks=2, **given):
    shutil.copy(SCRIPT, folder)
    candidate = Setup(script=folder / "train.py", args=ours, cwd=folder, ranks=ranks, timeout=300)
    reference = None if theirs is None else replace(candidate, args=theirs, ranks=1)
    with LocalEngine().provision(ranks, cpu=True) as allocation:
        runner = Runner(allocation, CaseFolder(folder / "case"))
        asked = options(folder, **given)
        seed = asked.seeds[0] if asked.seeds else 0
        first = runner.train("candidate", replace(candidate, seed=seed), Plan(is_timed="speed" in given))
        wanted = first.ok and reference and asked.uses_reference()
        second = train_reference(runner, replace(reference, seed=seed), first) if wanted else None
        return repeating.repeat(runner, full_runs.FullRuns.of(asked, first, second))


def judge(runs, check, **given):
    """Judges the same trainings by other options."""
    asked = options(runs.options.folder, **given) if given else runs.options
    runs = replace(runs, options=asked, baseline=BaselineSource.of(asked))
    return judge_histories(collect(runs, CaseFolder(asked.folder / "case")), check)


def causes(result):
    return [finding.cause for finding in result.findings]


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    (folder / "stale.csv").write_text("epoch,val_accuracy\n0,1.0\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INSTEP_HOME", str(folder / "home"))
        return train(folder, parity={}, history="log.csv", speed={"min_efficiency": 1e-3, "max_repeats": 1})


def test_all_metrics_agree_though_the_logged_loss_and_time_do_not(healthy):
    result = judge(healthy, "parity")
    assert result.verdict == "pass"
    assert [figure.name.split()[0] for figure in result.figures] == ["loss", "val_accuracy"]
    assert [(note.cause, note.metric) for note in result.findings] == [("per-rank-metric", "logged/loss")]
    assert {(curve.metric, curve.label) for curve in result.curves} >= {("loss", "candidate"), ("loss", "reference")}


def test_a_per_rank_loss_fails_when_named(healthy):
    result = judge(healthy, "parity", parity={"logged/loss": {"atol": 1e-4}}, history="log.csv")
    assert result.verdict == "fail"
    assert "one rank's share" in result.findings[0].hint


def test_the_frame_is_stored_and_reads_back(healthy):
    judge(healthy, "parity")
    frame = read_history(healthy.options.folder / "case")
    counts = frame.groupby(["run", "metric"]).size()
    for run in ("candidate", "reference"):
        assert (counts[run]["loss"], counts[run]["step_time"], counts[run]["val_accuracy"]) == (48, 47, 3)
    assert not (healthy.options.folder / "log.csv").exists()


@pytest.mark.parametrize(
    ("limit", "verdict"),
    [({"min": 0.8}, "pass"), ({"min": 1.01}, "fail"), ({"max": 0.5}, "fail"), ({"margin": 0.01}, "pass")],
)
def test_floors_ceilings_and_margins(healthy, limit, verdict):
    assert judge(healthy, "accuracy", accuracy={"val_accuracy": limit}, history="log.csv").verdict == verdict


@pytest.mark.parametrize(("check", "limit"), [("accuracy", {"min": 0}), ("parity", {"atol": 1})])
def test_a_metric_that_was_never_logged_fails(healthy, check, limit):
    result = judge(healthy, check, history="log.csv", **{check: {"val_acuracy": limit}})
    assert (result.verdict, causes(result)) == ("fail", ["missing-metric"])
    assert "Did you mean val_accuracy?" in result.findings[0].hint


def test_a_file_from_before_the_run_is_not_its_history(healthy):
    result = judge(healthy, "accuracy", accuracy={"val_accuracy": {"min": 0.9}}, history="stale.csv")
    assert result.verdict == "error"
    assert "was not read" in result.summary
    assert "It wrote: log.csv" in result.summary


@pytest.mark.parametrize("history", ["l*.csv", {"pattern": r"epoch (?P<epoch>\d+): score (?P<val_accuracy>\S+)"}])
def test_a_history_by_wildcard_or_pattern(healthy, history):
    assert judge(healthy, "parity", parity={"val_accuracy": {"atol": 0.01}}, history=history).verdict == "pass"


def test_what_reading_the_history_noted_reaches_the_result(healthy):
    result = judge(healthy, "accuracy", accuracy={"score": {"min": 0}}, history={"pattern": r": score (?P<score>\S+)"})
    assert any("numbered from 0" in detail for detail in result.details)


def test_speed_figures(healthy):
    (ours,), (theirs,) = healthy.timings.ours, healthy.timings.theirs
    assert (ours.ranks, ours.batch_size, ours.samples, ours.steps_per_epoch) == (2, 16, 32, 16)
    assert (theirs.ranks, theirs.batch_size, theirs.samples) == (1, 32, 32)
    assert len(ours.seconds) == 48 - 4 - 2  # without the warm-up, and the first steps of two epochs
    assert judge(healthy, "speed").verdict == "pass"
    assert judge(healthy, "speed", speed={"min_inference_throughput": 1, "max_memory": "64 GiB"}).verdict == "pass"
    for limit in ({"min_throughput": 1e9}, {"min_inference_throughput": 1e12}, {"max_memory": "1 MiB"}):
        assert judge(healthy, "speed", speed=limit).verdict == "fail"


def test_another_tools_files_serve_as_baselines(healthy):
    folder = healthy.options.folder
    written = healthy.candidate.seeds[0].files.as_written(folder / "log.csv")
    shutil.copy(written, folder / "old.csv")
    against = {"atol": 1e-9, "against": "baseline"}
    assert judge(healthy, "parity", parity={"all": against}, history="log.csv", baseline="old.csv").verdict == "pass"
    losses = read_history(folder / "case").query("run == 'candidate' and metric == 'loss'")["value"]
    for factor, verdict in ((1, "pass"), (1.001, "fail")):
        (folder / "golden.txt").write_text("".join(f"{n} {loss * factor!r}\n" for n, loss in enumerate(losses, 1)))
        assert judge(healthy, "parity", parity={"loss": against}, baseline="golden.txt").verdict == verdict


@pytest.mark.slow
def test_another_learning_rate_and_a_slowed_step_fail(tmp_path):
    speed = {"max_slowdown": 0.1, "max_extra_seconds_per_epoch": 0.2}
    given = {"parity": {"loss": {"atol": 1e-4}}, "speed": speed}
    runs = train(tmp_path, ("--epochs=1", "--lr=0.3", "--sleep=0.1"), ("--epochs=1",), ranks=1, **given)
    parity = judge(runs, "parity")
    assert (parity.verdict, parity.findings[0].step) == ("fail", 1)
    result = judge(runs, "speed")
    assert [(figure.name, figure.verdict) for figure in result.figures] == [
        ("slowdown", "fail"),
        ("extra time per epoch", "fail"),
    ]
    assert len(runs.candidate.repeats) == len(runs.reference.repeats) >= 1


@pytest.mark.slow
def test_a_nan_loss_fails_every_check(tmp_path):
    given = {"accuracy": {"val_accuracy": {"min": 0}}, "speed": {"min_throughput": 1}, "history": "log.csv"}
    runs = train(tmp_path, ("--nan-at=5",), ("--nan-at=5",), ranks=1, parity={}, **given)
    for check in ("parity", "accuracy", "speed"):
        result = judge(runs, check)
        assert (result.verdict, causes(result), result.findings[0].step) == ("fail", ["not-finite"], 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "metric", "reason"),
    [("--dropout=0.3", "loss", "dropout"), ("--instancenorm", "val_accuracy", "InstanceNorm")],
)
def test_a_difference_by_design_leaves_parity_undecided(option, metric, reason, tmp_path):
    runs = train(tmp_path, (option,), (option,), parity={metric: {"atol": 1e-4}}, history="log.csv")
    result = judge(runs, "parity")
    assert (result.verdict, causes(result)) == ("inconclusive", ["by-design"])
    assert reason in result.findings[0].message


@pytest.mark.slow
def test_seeds_give_the_reference_a_spread(tmp_path):
    runs = train(tmp_path, ("--lr=0.001",), ranks=1, seeds=3, accuracy={"loss": {"spread": 3}})
    result = judge(runs, "accuracy")
    assert result.verdict == "fail"
    assert result.figures[0].observed.count("3 seeds") == 2
    itself = replace(runs, candidate=replace(runs.reference, name="candidate"))
    assert judge(itself, "accuracy").verdict == "pass"
