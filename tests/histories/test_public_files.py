"""Real logs and baselines from public repositories, read in place from ../shared. Values are checked against the raw
files, with parsers that share nothing with instep's."""

import csv
import json
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from instep import InputError, read_history
from instep.cli import main
from instep.runs.changes import level_changes

FILES = Path(__file__).parents[3] / "shared" / "histories"
pytestmark = pytest.mark.skipif(not FILES.is_dir(), reason="the public histories are not beside the checkout")


def each(*patterns):
    paths = sorted(path for pattern in patterns for path in FILES.glob(pattern))
    return pytest.mark.parametrize("path", paths, ids=lambda path: "/".join(path.parts[-2:]))


def assert_holds(path, points):
    """`points` has every metric, step and value, and no others."""
    frame = read_history(path)
    found = zip(frame["metric"], frame["step"], frame["value"], strict=True)
    assert sorted((m, int(s), repr(float(v))) for m, s, v in found) == sorted(
        (m, int(s), repr(float(v))) for m, s, v in points
    )


def compare(tmp_path, measured, baseline, *options):
    code = main(["compare", str(FILES / measured), str(FILES / baseline), *options, "--json", str(tmp_path / "r.json")])
    return code, json.loads((tmp_path / "r.json").read_text()) if code != 2 else None


@each("keras-csv/*/*", "lightning-csv/*/*")
def test_csv_logs(path):
    rows = list(csv.DictReader(path.read_text().splitlines()))
    cells = [(name, row.get("step", row["epoch"]), cell) for row in rows for name, cell in row.items() if cell]
    assert_holds(path, [cell for cell in cells if cell[0] not in ("step", "epoch")])


def test_appended_runs_are_told_apart():
    frame = read_history(FILES / "keras-csv/ssd_keras_TensorFlow2/ssd7_training_log.csv")
    assert frame[frame["metric"] == "loss"].groupby("run").size().tolist() == [20, 20, 100]


@each("hf-trainer/*/*")
def test_trainer_states(path):
    rows = json.loads(path.read_text())["log_history"]
    assert_holds(path, [(name, row["step"], row[name]) for row in rows for name in row.keys() - {"step", "epoch"}])


@each("torchtitan/**/*.txt")
def test_golden_losses(path):
    assert_holds(path, [("value", *line.split()) for line in path.read_text().splitlines()])


@each("megatron/*/*")
def test_megatron(path):
    points = []
    for name, entry in json.loads(path.read_text()).items():
        if isinstance(entry, float):
            points.append((name, 45, entry))
        elif isinstance(entry["values"], list):
            points += [(name, 5 * place, value) for place, value in enumerate(entry["values"])]
        else:
            points += [(name, step, value) for step, value in entry["values"].items() if value != "nan"]
    assert_holds(path, points)


@each("mlperf/*/*.out")
def test_mlperf(path):
    form = r'(eval_accuracy|reduced_train_loss)"(?:, "value")?: ([\d.]+).*"samples_count": (\d+)'
    assert_holds(path, [(name, step, value) for name, value, step in re.findall(form, path.read_text())])


@each("dllogger/**/*.json")
def test_dllogger(path):
    points = []
    for event in (json.loads(line[5:]) for line in path.read_text().splitlines()):
        if (step := event.get("step", "PARAMETER")) != "PARAMETER":
            suffix, step = (f"/{step}", 0) if isinstance(step, str) else ("", step and step[1])
            points += [(name + suffix, step, v) for name, v in event["data"].items() if not isinstance(v, str)]
    assert_holds(path, points)


@each("tfevents/*/events*", "tfevents/fastpitch/train/*")
def test_event_files(path):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = LegacyEventFileLoader(str(path)).Load()
    assert_holds(path, [(one.tag, event.step, one.simple_value) for event in events for one in event.summary.value])


@each("nvidia-ssd/curve_baselines/*")
def test_nvidia_curves(path):
    curves = json.loads(path.read_text())["metrics"]
    assert_holds(path, [(name, epoch, value) for name in curves for epoch, value in enumerate(curves[name])])
    assert ("whole number" in "".join(read_history(path).attrs["notes"])) == ("full_run" in path.name)


@each("nvidia-ssd/benchmark_baselines/*", "nvidia-ssd/history/*")
def test_nvidia_throughput(path):
    found = defaultdict(dict)
    for row in read_history(path).itertuples():
        found[str(row.gpus)][str(row.batch_size)] = {row.metric: row.value}
    assert found == json.loads(path.read_text())["metrics"]


@each("changepoints/tcpd/*_*.json")
def test_change_point_series(path):
    series = json.loads(path.read_text())["series"]
    assert_holds(path, [(one["label"], step, value) for one in series for step, value in enumerate(one["raw"])])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("mlperf/rcps_llama31_8b.json", "reference convergence points"),
        ("mlperf/rcps_deepseekv3_671b.json", "reference convergence points"),
        ("changepoints/tcpd/annotations.json", "no metric's values over steps"),
        ("tfevents/fastpitch/val/events.out.tfevents.1594037160.host", "it is empty"),
        ("tfevents/fastpitch/val", "hold no scalars"),
    ],
)
def test_what_is_no_history_is_refused(name, reason):
    with pytest.raises(InputError, match=reason):
        read_history(FILES / name)


@each(
    "*-csv/*/*", "hf-trainer/law-llm/*", "torchtitan/*.txt", "megatron/*pp2*/*a100*", "mlperf/*/*1.out", "dllo*/*/*.*"
)
def test_resaved_files_read_the_same(path, tmp_path):
    text = path.read_text()
    forms = [text.replace("\n", "\r\n").encode("utf-8-sig"), text.replace("\n", "\r\n").encode("utf-16")]
    if "csv" in path.parts[-3]:
        forms += [text.replace(",", ";").replace(".", ",").encode(), text.replace(",", "\t").upper().encode()]
    for form in forms:
        (tmp_path / "again").write_bytes(form)
        again, clean = (read_history(file) for file in (tmp_path / "again", path))
        ordered = [
            one.assign(metric=one["metric"].str.lower()).sort_values(["run", "metric", "step"])
            for one in (again, clean)
        ]
        pd.testing.assert_frame_equal(*(one.reset_index(drop=True) for one in ordered), check_exact=True)


SSD = "nvidia-ssd/benchmark_baselines/SSD300_pytorch_{}_inference_fp16.json".format
LLAMA = "torchtitan/history/llama3_cuda@{}.txt".format
CURVES = "nvidia-ssd/curve_baselines/SSD300_pytorch_{}_run_acc_baseline.json".format
PP2 = "megatron/gpt3_mcore_tp1_pp2/golden_values_{}.json".format
SEED = "mlperf/deepseekv3_gbs16384/seed_{}.out".format
BRAIN = "keras-csv/braincnn/BrainCNN.log"


@pytest.mark.parametrize(
    ("measured", "baseline", "verdicts"),
    [
        ("19.05", "19.01", ["pass"] * 5),
        ("19.01", "18.08", ["fail"] * 5),
        ("18.08", "19.01", ["pass"] * 5 + ["inconclusive"] * 2),
    ],
)
def test_nvidias_containers(tmp_path, measured, baseline, verdicts):
    code, result = compare(tmp_path, SSD(measured), SSD(baseline))
    assert [figure["verdict"] for figure in result["checks"][0]["figures"]] == verdicts
    assert code == {"pass": 0, "fail": 1, "inconclusive": 3}[verdicts[-1]]
    assert any(finding["cause"] == "improved" for finding in result["findings"]) == (measured == "18.08")


@pytest.mark.parametrize(
    ("measured", "baseline", "options", "code"),
    [
        (LLAMA("77444f3d3"), LLAMA("11f8dd125"), "--rtol 1e-4", 0),
        ("torchtitan/llama3_rocm_mi350x.txt", LLAMA("15db18b9c"), "--rtol 1e-4 --metric loss", 0),
        (LLAMA("3f71477c8"), LLAMA("15db18b9c"), "--rtol 1e-4", 1),
        (LLAMA("3f71477c8"), LLAMA("15db18b9c"), "--margin 0.01", 2),
        (CURVES("18.08_fp16_full"), CURVES("18.08_fp32_full"), "--margin 0.1 --from-step 44 --metric val.acc", 0),
        (CURVES("19.01_fp16_1epoch"), CURVES("19.01_fp32_1epoch"), "--margin 0.1 --from-step 44", 3),
        (CURVES("19.01_fp16_1epoch"), CURVES("18.08_fp32_full"), "--margin 0.1 --from-step 44", 1),
        (SEED(3), SEED(1), "--margin 0.2 --metric eval_accuracy", 2),
        (SEED(3), SEED(1), "--margin 0.05 --metric eval_accuracy --better lower --from-step 600000", 0),
        (BRAIN, BRAIN, "--rtol 1", 1),
        (SSD("19.01"), BRAIN, "", 2),
    ],
)
def test_verdicts(tmp_path, measured, baseline, options, code):
    assert compare(tmp_path, measured, baseline, *options.split())[0] == code


@pytest.mark.parametrize(
    ("measured", "baseline", "rtol", "code"),
    [
        ("dev_dgx_h100", "dev_dgx_gb200", "0.005", 0),
        ("dev_dgx_h100", "dev_dgx_gb200", "0.004", 1),
        ("lts_dgx_a100", "dev_dgx_a100", "0.05", 0),
        ("dev_dgx_a100", "lts_dgx_a100", "0.05", 0),
        ("dev_dgx_a100", "lts_dgx_a100", "0.04", 1),
    ],
)
def test_megatrons_hardware_and_step_grids(tmp_path, measured, baseline, rtol, code):
    assert compare(tmp_path, PP2(measured), PP2(baseline), "--metric", "lm loss", "--rtol", rtol)[0] == code


def test_tigerbeetle_changes_at_15_and_71_and_not_at_its_dip(tmp_path):
    path = FILES / "changepoints/nyrkio/tigerbeetle.json"
    assert main(["trend", str(path), "--metric", "load_accepted", "--json", str(tmp_path / "r.json")]) == 0
    findings = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert [finding["step"] for finding in findings] == [15, 71]
    commit = sorted(json.loads(path.read_text()), key=lambda result: result["timestamp"])[15]["attributes"][
        "git_commit"
    ]
    assert f"to {commit[:12]}" in findings[0]["hint"]


@pytest.mark.parametrize(("number", "places"), [(2, [97]), (3, [179]), (5, [])])
def test_known_changes_of_mean(number, places):
    values = read_history(FILES / f"changepoints/tcpd/quality_control_{number}.json")["value"].to_numpy()
    found = [change.place for change in level_changes(values, 0.05)]
    assert len(found) == len(places)
    assert np.allclose(found, places, atol=3)
