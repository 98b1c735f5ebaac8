"""Accepting real runs as baselines, and gating later ones against them."""

import json
import shutil
from pathlib import Path

import pytest
from suite_kit import run_of

from instep import InputError, read_history
from instep.cases.run import ready_suite
from instep.cli import main
from instep.flows.case import validate_case
from instep.runs import past

SCRIPT = Path(__file__).parent / "scripts" / "train.py"
CURVES = "accuracy: {val_accuracy: {margin: 0.02, from_epoch: 1}, loss: {margin: 0.1, from_epoch: 1}}"


def night(folder, checks, more="ranks: 1"):
    """One run of a suite, as the flow makes it, and its checks by name."""
    shutil.copy(SCRIPT, folder)
    case = f"name: net, script: train.py, reference: none, baseline: base.json, {more}, checks: {{{checks}}}"
    (folder / "suite.yaml").write_text(f"name: nightly\nengine: {{kind: local, cpu: true}}\ncases: [{{{case}}}]\n")
    run = run_of(ready_suite(str(folder / "suite.yaml")))
    (case,) = run.suite.cases
    run.record(validate_case(run, case))
    return run.folder, {check.check: check for check in run.result().checks}


def outcome(check):
    return check.verdict, [finding.cause for finding in check.findings]


def edit(path, change):
    document = json.loads(path.read_text())
    change(document["cases"]["net"])
    path.write_text(json.dumps(document))


@pytest.fixture(scope="module")
def first_night(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INSTEP_HOME", str(folder / "home"))
        run, checks = night(folder, f"{CURVES}, speed: {{max_repeats: 1}}", "ranks: 1, history: log.csv")
    return folder, run, checks


@pytest.fixture
def accepted(first_night, tmp_path):
    assert main(["baseline", "accept", str(first_night[1].root), "--output", str(tmp_path / "base.json")]) == 0
    return tmp_path / "base.json"


def test_without_a_baseline_nothing_passes(first_night):
    for check in first_night[2].values():
        assert outcome(check) == ("inconclusive", ["no-baseline"])
        assert "instep baseline accept" in check.findings[0].message


def test_the_file_is_small_and_says_where_it_came_from(first_night, accepted):
    text = accepted.read_text()
    entry = json.loads(text)["cases"]["net"]
    assert (entry["origin"]["run"], entry["origin"]["command"]) == (first_night[1].id, "train.py")
    assert "torch" in entry["origin"]["versions"]
    assert [(speed["ranks"], speed["batch_size"]) for speed in entry["speed"]] == [(1, 16)]
    assert set(entry["curves"]) == {"loss", "logged/loss", "val_accuracy"}
    assert len(text.splitlines()) < 100
    assert str(first_night[0]) not in text
    assert main(["compare", str(first_night[1].root), str(accepted), "--metric", "loss", "--rtol", "0"]) == 0


def test_accepting_keeps_other_hardware_and_other_cases(first_night, accepted):
    edit(accepted, lambda case: case["speed"][0].update(hardware="gpu: other"))
    document = json.loads(accepted.read_text())
    accepted.write_text(json.dumps(document | {"cases": document["cases"] | {"second": {}}}))
    assert main(["baseline", "accept", str(first_night[1].result), "--output", str(accepted)]) == 0
    cases = json.loads(accepted.read_text())["cases"]
    assert (list(cases), len(cases["net"]["speed"])) == (["net", "second"], 2)


@pytest.mark.parametrize(
    "content", ["epoch,loss\n0,1\n", '{"instep": "baseline", "format": 9}', '{"instep": "baseline"']
)
def test_accepting_replaces_no_other_file(first_night, tmp_path, content):
    (tmp_path / "golden").write_text(content)
    assert main(["baseline", "accept", str(first_night[1].root), "--output", str(tmp_path / "golden")]) == 2
    assert (tmp_path / "golden").read_text() == content


def test_runs_are_found_by_id_or_suite_until_pruned(first_night, instep_home, tmp_path, capsys):
    shutil.copytree(first_night[0] / "home", instep_home, dirs_exist_ok=True)
    output = ["--output", str(tmp_path / "base.json")]
    for given in (first_night[1].id, first_night[1].id[-6:], "nightly", "latest", str(first_night[0] / "suite.yaml")):
        assert main(["baseline", "accept", given, *output]) == 0
    assert main(["baseline", "accept", "19990101", *output]) == 2
    past.prune(ready_suite(str(first_night[0])).owner, keep=0)
    assert main(["baseline", "accept", "latest", *output]) == 2
    assert "pruned" in capsys.readouterr().err


def test_nvidias_formats_are_written(first_night, tmp_path):
    files = {kind: tmp_path / f"{kind}.json" for kind in ("throughput", "inference", "curves")}
    assert main(["baseline", "export", str(first_night[1].root), *(f"--{kind}={files[kind]}" for kind in files)]) == 0
    table = json.loads(files["throughput"].read_text())
    assert (table["ngpus"], table["bs"], table["metric_keys"]) == ([1], [16], ["images_per_second"])
    measured = json.loads(first_night[1].case("net").measured.read_text())
    assert table["metrics"]["1"]["16"]["images_per_second"] == measured["speed"]["throughput"]
    curves = json.loads(files["curves"].read_text())["metrics"]
    frame = read_history(first_night[1].root)
    assert curves["val_accuracy"] == frame.query("metric == 'val_accuracy'")["value"].tolist()
    assert curves["loss"] == pytest.approx(frame.query("metric == 'loss'").groupby("epoch")["value"].mean().tolist())


@pytest.mark.slow
def test_later_nights_are_gated(accepted, tmp_path):
    checks, more = f"{CURVES}, speed: {{margin: 0.9, max_repeats: 1}}", "ranks: 1, history: log.csv"
    edit(accepted, lambda case: case["speed"][0].update(throughput=500_000, plain_throughput=None))
    _, slowed = night(tmp_path, checks, f"{more}, args: [--epochs=2, --sleep=0.08]")
    assert outcome(slowed["accuracy"]) == ("fail", ["length", "length"])
    assert outcome(slowed["speed"]) == ("fail", ["speed"])
    edit(accepted, lambda case: case["speed"][0].update(hardware="gpu: other"))
    _, elsewhere = night(tmp_path, checks, more)
    assert outcome(elsewhere["accuracy"]) == ("pass", [])
    assert elsewhere["speed"].verdict == "inconclusive"
    assert "other hardware (gpu: other)" in elsewhere["speed"].findings[0].message


@pytest.mark.slow
def test_a_run_with_a_nan_is_not_accepted(tmp_path):
    night(tmp_path, "accuracy: {loss: {max: 9}}", "ranks: 1, args: [--nan-at=3]")
    assert main(["baseline", "accept", "latest"]) == 2
    assert not (tmp_path / "base.json").exists()


def test_a_malformed_baseline_stops_the_suite_before_it_starts(accepted, tmp_path):
    edit(accepted, lambda case: case["speed"][0].update(throughput=-1))
    with pytest.raises(InputError, match=r"cases\.net\.speed\.0\.throughput"):
        night(tmp_path, "speed: {}")


@pytest.mark.slow
def test_a_trace_survives_other_rounding_where_golden_losses_do_not(tmp_path):
    checks = "steps: {steps: 8}, parity: {loss: {rtol: 1e-8}}"

    def run(env, *args, checks=checks):
        return night(
            tmp_path, checks, f"ranks: 2, env: {{{env}}}, args: {['--width=256', '--lr=1.0', '--epochs=20', *args]}"
        )[1]

    assert outcome(run("OMP_NUM_THREADS: 1")["steps"]) == ("inconclusive", ["no-baseline"])
    assert main(["baseline", "accept", "latest"]) == 0
    (trace,) = (tmp_path / "base-traces").iterdir()
    assert trace.stat().st_size < 200_000

    rounded = run("OMP_NUM_THREADS: 2, ATEN_CPU_CAPABILITY: default, MKL_ENABLE_INSTRUCTIONS: SSE4_2")
    print(rounded["parity"].figures, rounded["steps"])
    assert outcome(rounded["steps"]) == ("pass", [])
    assert outcome(rounded["parity"]) == ("fail", ["parity", "amplified-rounding"])

    changed = run("OMP_NUM_THREADS: 1", "--smoothing=0.01", checks="steps: {steps: 8}")["steps"]
    assert (changed.verdict, changed.findings[0].step) == ("fail", 0)
    assert "cross_entropy" in changed.findings[0].lines[0].text

    trace.write_bytes(trace.read_bytes()[:-1])
    assert "not the trace that its baseline was accepted with" in run("", checks="steps: {}")["steps"].summary
