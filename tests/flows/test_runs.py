"""What a run remembers: its attempts, the runs before it, and what pruning keeps."""

import errno
import json
from datetime import timedelta
from pathlib import Path

import pytest
from suite_kit import quick, write_suite

from instep.cases import run as suite_run
from instep.cases.outcomes import Outcome
from instep.cases.run import Run
from instep.launch.engines import hardware
from instep.launch.engines.survey import Usable
from instep.records.results import CheckResult, Curve, Verdict
from instep.render.notice import notice_of
from instep.render.words import news, tally
from instep.runs import past
from instep.runs.pruning import KEPT_RUNS, run_of_command, under_way
from instep.runs.store import create_run
from instep.suite.load import load_suite
from instep.suite.models import Schedule
from instep.tasks.publish import publish_result, reports_kept_true

OTHER = "name: b, script: train.py, ranks: 2, checks: [steps]"


@pytest.fixture
def path(tmp_path):
    return write_suite(tmp_path, quick("a", 1), OTHER, top="name: nightly")


def play(path, mark, *verdicts, attempt=1):
    """A run in which each case that can't be reused ends with the verdict given for it."""
    run = Run(load_suite(path), mark, attempt)
    for case, verdict in zip(run.suite.cases, verdicts, strict=False):
        curves = [Curve("loss", "candidate", [0, 1], [1.0, float("nan")])]
        check = CheckResult(case=case.name, check="steps", verdict=Verdict(verdict), summary="So.", curves=curves)
        check.seconds = float(attempt)
        reused = run.reusable(case)
        run.record(reused or Outcome(case=case.name, checks=[check]), reused=bool(reused))
    return run


def test_a_retry_reuses_what_passed_and_shows_the_earlier_attempt(path):
    play(path, "m", "pass", "fail")
    result = play(path, "m", "error", "pass", attempt=2).result()
    assert result.verdict == "pass"
    assert [case["remarks"] for case in result.about["cases"]] == [
        ["Passed in attempt 1, and was not trained again."],
        ["Attempt 1 ended as fail. steps: So."],
    ]
    assert [check.seconds for check in result.checks] == [1.0, 2.0]
    assert news(result) == ["b: passed in attempt 2, with the same code, so it may be flaky."]
    assert play(path, "next", "error", "error").result().verdict == "error"


def test_a_case_that_was_mended_is_not_called_flaky(path):
    play(path, "m", "fail", "pass")
    (path.parent / "quick.py").write_text("# mended")
    assert news(play(path, "m", "pass", "pass", attempt=2).result()) == [
        "a: passed in attempt 2, after a change to its files."
    ]


def test_a_run_of_one_case_names_the_others(path):
    result = Run(load_suite(path).only(["a"]), "m").result()
    assert tally(result) == "1 check: 1 broke; 1 other case left out"
    assert result.about["remarks"] == ["Cases that were not chosen for this run: b."]


@pytest.mark.parametrize(
    ("changed", "reused"),
    [("quick.py", False), ("suite.yaml", False), ("conf/config.yaml", False), ("model.py", False), ("notes.md", True)],
)
def test_a_case_is_not_reused_once_its_code_or_settings_changed(path, changed, reused):
    play(path, "m", "pass", "pass")
    with (path.parent / changed).open("a") as file:
        file.write("# changed\n")
    assert (play(path, "m", "fail", attempt=2).outcomes["a"].verdict == "pass") == reused


@pytest.mark.parametrize(("source", "reused"), [("pass", True), ("from second import model", False)])
def test_another_cases_script_counts_only_if_it_may_be_imported(tmp_path, source, reused):
    path = write_suite(tmp_path, "script: first.py, checks: steps", "script: second.py, checks: steps")
    (tmp_path / "first.py").write_text(source)
    (tmp_path / "second.py").touch()
    play(path, "m", "pass", "fail")
    (tmp_path / "second.py").write_text("model = 1")
    assert (play(path, "m", "fail", attempt=2).outcomes["first"].verdict == "pass") == reused


def test_a_run_that_ends_early_keeps_its_finished_cases_and_is_no_pass(path):
    stored = json.loads(play(path, "m", "pass").folder.result.read_text())
    assert [check["verdict"] for check in stored["checks"]] == ["pass", "error"]
    assert (stored["verdict"], stored["ended"]) == ("error", None)


def test_a_full_disk_leaves_the_last_whole_files_and_loses_no_verdict(path, monkeypatch):
    folder = play(path, "m", "pass", "fail").folder
    before = {file: file.read_bytes() for file in folder.root.rglob("*") if file.is_file()}

    def write_half(file, content):
        with file.open("wb") as opened:
            opened.write(content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    result = play(path, "m", "pass", "pass", attempt=2).result()
    assert result.verdict == "pass" and "No space left" in result.about["remarks"][0]
    assert {file: file.read_bytes() for file in folder.root.rglob("*") if file.is_file()} == before


def test_a_failure_and_a_recovery_send_a_notice_and_a_quiet_night_none(path):
    nights = [("pass", "pass"), ("pass", "fail"), ("pass",), ("pass", "pass"), ("pass", "pass")]
    results = [play(path, f"m{number}", *verdicts).result() for number, verdicts in enumerate(nights)]
    del results[2]  # cancelled
    assert [(notice := notice_of(result)) and notice.subject for result in results] == [
        None,
        "instep nightly: FAIL (2 checks: 1 failed, 1 passed)",
        "instep nightly: RECOVERED (2 checks: 2 passed)",
        None,
    ]
    assert news(results[1]) == [f"b: fail now, pass in run {results[0].about['run']}."]


def test_a_missed_night_is_measured_from_the_schedules_longest_gap():
    from instep.server.deploy import longest_gap

    assert longest_gap(Schedule(cron="0 2 * * 1-5")) == timedelta(days=3)
    assert longest_gap(Schedule(cron="0 2 1 1 *")) == timedelta(days=366)
    assert longest_gap(Schedule(cron="0 4 * * *", timezone="Europe/Berlin")) == timedelta(hours=25)


def test_pruning_keeps_results_and_figures_and_spares_what_is_new_in_use_or_a_baseline(path):
    old, busy, baseline, new = made = [play(path, f"m{number}", "pass", "pass") for number in range(4)]
    for run in made:
        run.folder.case("a").measured.write_text("{}")
        run.folder.case("a").training("candidate").log(0).touch()
    (old.folder.case("a").root / "link").symlink_to(path.parent)
    with under_way(busy.folder):
        assert past.prune(new.suite.owner, 1, [baseline.folder.case("a").history]) == [old.folder.id]
    kept = {file.name for file in old.folder.root.rglob("*") if not file.is_dir()}
    assert kept == {"owner.json", "result.json", "measured.json", "under-way.lock"}
    assert all(run.folder.case("a").outcome.exists() for run in (busy, baseline, new)) and path.exists()


def test_a_commands_old_runs_keep_their_results_alone_and_a_suite_of_its_name_is_spared(tmp_path):
    suite = play(write_suite(tmp_path, quick("a", 1), top="name: check"), "0", "pass").folder
    busy, old, *new = runs = [create_run("check", f"{number:02}") for number in range(1, KEPT_RUNS + 2)]
    for run in runs:
        run.case("check").training("candidate").log(0).touch()
        run.result.touch()
    with under_way(busy), run_of_command("check") as latest:
        latest.root.rename(latest.root.with_name("99999999-000000-0"))  # ids of one second sort by chance
    assert [run for run in runs if not list(run.root.rglob("*.log"))] == [old]
    assert old.result.exists() and suite.case("a").outcome.exists() and len(new) == KEPT_RUNS - 1


@pytest.mark.parametrize(("gpus", "cores", "width"), [(0, 2, 1), (0, 8, 4), (4, 2, 4), (1, 4, 2)])
def test_cases_run_side_by_side_as_devices_allow_and_timed_ones_alone(tmp_path, monkeypatch, gpus, cores, width):
    monkeypatch.setattr(suite_run, "usable_gpus", lambda sides: Usable((None,) * gpus))
    monkeypatch.setattr(hardware, "cores", lambda: cores)
    timed = "name: t, script: train.py, checks: {speed: {min_throughput: 1}}"
    batches = Run(load_suite(write_suite(tmp_path, timed, quick("a", 1), OTHER)), "m").batches()
    assert [([case.name for case in cases], at_once) for cases, at_once in batches] == [(["a", "b"], width), (["t"], 1)]


def test_an_interrupted_retry_leaves_no_file_that_shows_the_attempt_before(path):
    first = play(path, "m", "pass", "fail")
    first.folder.report.write_text("attempt 1")
    publish_result(first)
    again = Run(load_suite(path), "m", attempt=2)
    with reports_kept_true(again):  # as a kill would leave them
        for file in (again.folder.report, again.folder.junit, again.folder.result):
            assert "had not finished this case" in file.read_text()
