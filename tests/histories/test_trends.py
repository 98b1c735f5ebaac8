import json

import numpy as np
import pytest

from instep.cli import main
from instep.records import store
from instep.render.trends import as_markdown
from instep.runs.changes import level_changes
from instep.runs.measured import Measured
from instep.runs.owners import Owner
from instep.runs.past import runs_of
from instep.runs.trends import Night, Trend, as_checks, trend_checks


@pytest.mark.parametrize(
    ("series", "places"),
    [
        ([10] * 20, []),
        ([10] * 10 + [5] + [10] * 10, []),
        ([10] * 10 + [5, 5] + [10] * 10, []),
        ([5] + [10] * 20 + [5], []),
        ([10] * 20 + [5, 5], []),
        ([10] * 20 + [5, 5, 5], [20]),
        ([10] * 3 + [5] * 3, [3]),
        ([10] * 10 + [8] * 10 + [10] * 10, [10, 20]),
        ([10] * 10 + [10.2] * 10, []),
        ([10] * 10 + [np.nan] + [8] * 10, [11]),
        ([0] * 10 + [1] * 10, [10]),
        ([0] * 10, []),
    ],
)
def test_levels_change_and_spikes_do_not(series, places):
    assert [change.place for change in level_changes(np.array(series, float), 0.05)] == places


@pytest.mark.parametrize("nights", [8, 20, 365])
def test_noise_is_seldom_a_change_and_a_step_in_it_is_found(nights):
    years = 100 * np.exp(np.random.default_rng(0).normal(0, 0.05, (40, nights)))
    assert sum(bool(level_changes(year, 0.05)) for year in years) <= 1
    years[:, nights // 2 :] *= 0.6
    found = [[change.place for change in level_changes(year, 0.05)] for year in years]
    assert sum(places == [nights // 2] for places in found) >= 36


@pytest.fixture
def nights(tmp_path):
    owner = Owner.of("nightly", tmp_path / "suite.yaml")
    for night in range(12):
        run = store.RunFolder(store.suite_folder("nightly") / f"202601{night + 10}-020000-aaaaaa")
        versions = {"torch": "2.13.0" if night < 7 else "2.14.0", "numpy": "2.4"}
        speed = {"throughput": 500 if night == 3 else 1000 + night if night < 7 else 800 + night}
        measured = Measured(case="<b>net", versions=versions, finals={"val_acc": 0.9}, speed=speed)
        measured.write(run.case("net").measured)
        run.result.write_text(json.dumps({"format": 1, "checks": [], "findings": [], "commit": f"c{night}"}))
        owner.write(run.owner)
    return owner


def test_trend_names_the_commit_and_the_package(nights, capsys):
    assert main(["trend", "nightly"]) == 0
    shown = capsys.readouterr().out
    assert "1 change of level in 12 runs" in shown
    assert "worse) in run 20260117-020000-aaaaaa. Changed with it: commit c6 to c7; torch 2.13.0 to 2.14.0." in shown
    page = store.trend_page("nightly", nights.mark).read_text()
    assert (page.count("<img"), "<b>" in page) == (2, False)


def test_the_artifact_marks_the_change(nights):
    damaged = runs_of(nights)[0].case("other")
    damaged.root.mkdir()
    damaged.measured.write_text('{"case": "oth')
    (check,) = trend_checks(nights)
    assert [(curve.metric, curve.marks) for curve in check.curves] == [("throughput", {7: "c7"}), ("val_acc", {})]
    page = as_markdown([check])
    assert (page.count("](data:image/png"), "<b>" in page) == (2, False)


@pytest.mark.parametrize("arguments", [["nightly", "--case", "nope"], ["nightly", "--last", "0"], ["absent"]])
def test_wrong_usage(nights, arguments):
    assert main(["trend", *arguments]) == 2


def test_memory_is_shown_in_mebibytes():
    nights = [Night(str(number)) for number in range(20)]
    [check] = as_checks([Trend("a", "peak memory", nights, [2**30] * 10 + [2**31] * 10)])
    assert check.findings[0].message.startswith("peak memory (MiB) went from 1024 to 2048")
    assert (check.curves[0].metric, check.curves[0].values[0]) == ("peak memory (MiB)", 1024)
