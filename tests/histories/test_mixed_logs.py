"""Logs with several phases, runs or restarts in them, and columns that only look like steps."""

import json
import math
import sqlite3

import pytest

from instep import InputError, read_history
from instep.cli import main
from instep.gates.baseline import BaselineSource
from instep.histories.frame import one_run
from instep.histories.training import _appended_run
from instep.testing import assert_histories_close


@pytest.fixture
def write(tmp_path):
    def write(content, name="log"):
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return write


def steps(frame):
    return {metric: own["step"].tolist() for metric, own in one_run(frame).groupby("metric", observed=True)}


def phased(column, train, val, form, worst=0.5):
    rows = [
        {"epoch": epoch, column: phase, "batch": batch, "loss": worst if (epoch, batch) == (0, 2) else 0.5}
        for epoch in range(2)
        for phase, batches in ((train, 3), (val, 2))
        for batch in range(batches)
    ]
    if form == "lines":
        return "".join(json.dumps(row) + "\n" for row in rows)
    if form == "list":
        return json.dumps(rows)
    return "".join(form.join(map(str, row)) + "\n" for row in [rows[0], *(row.values() for row in rows)])


@pytest.mark.parametrize("form", [",", "lines", "list"])
@pytest.mark.parametrize(
    ("column", "values", "names"),
    [
        ("phase", ("train", "val"), ("train/loss", "val/loss")),
        ("Mode", ("Training", "Eval"), ("training/loss", "eval/loss")),
        ("data_split", ("source", "target"), ("source/loss", "target/loss")),
        ("what", ("train", "test"), ("train/loss", "test/loss")),
        ("is_train", (True, False), ("train/loss", "val/loss")),
    ],
)
def test_phases_are_one_run(write, form, column, values, names):
    good = write(phased(column, *values, form), "good")
    assert steps(read_history(good)) == {names[0]: list(range(6)), names[1]: list(range(4))}
    assert main(["compare", str(good), str(good)]) == 0
    assert main(["compare", str(write(phased(column, *values, form, math.nan))), str(good)]) == 1


def test_a_bare_name_stands_for_every_phase(write):
    good, bad = (write(phased("phase", "train", "val", " ", worst), str(worst)) for worst in (0.5, 0.7))
    assert [main(["compare", str(one), str(good), "--metric", "loss"]) for one in (good, bad)] == [0, 1]
    assert_histories_close(good, good, metrics="loss")
    with pytest.raises(AssertionError, match="train/loss"):
        assert_histories_close(bad, good, metrics="loss")


def test_mmengine_counts_validation_in_epochs(write):
    rows = []
    for epoch in (1, 2, 3):
        common = {"time": 0.5, "data_time": 0.1, "loss": 1 / epoch}
        rows += [{**common, "lr": 0.1, "epoch": epoch, "iter": at, "step": at} for at in (4 * epoch - 2, 4 * epoch)]
        rows.append({**common, "coco/mAP": epoch / 10, "step": epoch})
    found = steps(read_history(write("".join(json.dumps(row) + "\n" for row in rows))))
    assert found["loss"] == found["time"] == [2, 4, 6, 8, 10, 12]
    assert found["val/loss"] == found["val/time"] == found["coco/mAP"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("epoch,batch,loss\n0,32,.9\n1,32,.5\n2,32,.4\n", {"loss": [0, 1, 2]}),
        ("epoch,batch,loss\n0,32,.9\n1,64,.5\n2,128,.4\n", {"loss": [0, 1, 2]}),
        ("epoch,batch,loss\n5,32,.9\n", {"loss": [5]}),
        ("batch,loss\n32,.9\n32,.5\n17,.4\n32,.3\n", {"loss": [0, 1, 2, 3]}),
        ("step,iter,loss\n0,10,.9\n0,20,.5\n", {"loss": [10, 20]}),
        ("epoch,step,loss\n1,.52,.9\n2,.49,.5\n3,.51,.4\n", {"loss": [1, 2, 3]}),
        ("epochs,loss\n10,.9\n10,.5\n", {"loss": [0, 1]}),
        ("epoch,batch,loss\n0,100,.9\n0,200,.5\n1,100,.4\n1,200,.3\n", {"loss": [100, 200, 300, 400]}),
        (
            "{'step': 1, 'mode': 'train', 'loss': 0.9}\n{'step': 1, 'mode': 'val', 'loss': 0.8}",
            {"train/loss": [1], "val/loss": [1]},
        ),
        ("epoch,loss\n1/3,.9\n2/3,.5\n", {"loss": [1, 2]}),
        ("epoch loss\n[1/3] .9\n[2/3] .5\n", {"loss": [1, 2]}),
        ('{"epoch": "1/3", "loss": 0.9}\n{"epoch": "2/3", "loss": 0.5}\n', {"loss": [1, 2]}),
        ("step,phase,loss\n1,Train,.9\n2,train:,.5\n2,VAL,.6\n", {"train/loss": [1, 2], "val/loss": [2]}),
        ("step,phase,loss\n1,warmup,.9\n2,decay,.5\n", {"loss": [1, 2]}),
        ("epoch,mode,loss,val_acc\n1,train,.9,\n1,val,.8,.5\n", {"train/loss": [1], "val/loss": [1], "val_acc": [1]}),
        ("step,split,metric,value\n1,train,loss,.9\n1,val,loss,.8\n", {"train/loss": [1], "val/loss": [1]}),
    ],
)
def test_the_column_that_counts_is_the_step(write, content, expected):
    assert steps(read_history(write(content))) == expected


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ("step,loss\n0,nan\n1,nan\n0,.5\n1,.4\n", "holds 2 runs"),
        ("step,loss,run\n0,nan,0\n0,.5,1\n", "holds 2 runs"),
        ("step,loss\n1,.9\n2,.8\n3,.7\n4,.6\n2,.8\n3,.7\n", "goes back from step 4 to 2"),
    ],
)
def test_an_ambiguous_file_is_shown_but_not_judged(write, capsys, rows, reason):
    path = write(rows)
    assert main(["show", str(path), "--run", "0"]) == 0
    assert main(["compare", str(path), str(path)]) == 2
    assert reason in capsys.readouterr().err
    with pytest.raises(InputError, match=reason):
        assert_histories_close(path, path)
    options = type("Options", (), {"baseline": type("Baseline", (), {"pattern": None}), "baseline_path": path})
    with pytest.raises(InputError, match=reason):
        BaselineSource.of(options)


def test_a_chosen_run_says_what_it_leaves_out(write, capsys):
    path = str(write("step,loss\n0,nan\n1,nan\n0,.5\n1,.4\n"))
    assert main(["compare", path, path, "--run", "1", "--baseline-run", "1"]) == 0
    assert "NaN or infinite: 0" in " ".join(capsys.readouterr().out.split())


def test_only_the_run_that_a_training_appended_is_its_own(write):
    before, run = "epoch,loss\n0,.9\n1,.8\n", "0,.5\n1,.4\n"
    original = write(before, "original")
    written = [before + run, before + run + run, "epoch,loss\n" + run + run]
    assert [_appended_run(read_history(write(text)), original, None) for text in written] == ["1", None, None]


def test_rows_that_share_a_step_are_all_judged_or_none(write):
    both, last = write("step,loss\n1,9\n1,.5\n2,9\n2,.4\n"), write("step,loss\n1,.5\n2,.4\n", "last")
    assert [main(["compare", str(both), str(other)]) for other in (both, last)] == [0, 3]


@pytest.mark.parametrize("purges", [True, False])
def test_tensorboard_after_a_restart(tmp_path, purges):
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    for span, value in ((range(15), 1.0), (range(10, 12), 2.0)):
        writer = EventFileWriter(str(tmp_path))
        if purges and span.start:
            writer.add_event(Event(step=span.start, session_log=SessionLog(status=SessionLog.START)))
        for step in span:
            writer.add_event(Event(step=step, summary=Summary(value=[Summary.Value(tag="loss", simple_value=value)])))
        writer.close()
    frame = read_history(tmp_path)
    if purges:
        assert one_run(frame)["value"].tolist() == [1.0] * 10 + [2.0] * 2
        assert "purged 5 values" in frame.attrs["notes"][0]
    else:
        with pytest.raises(InputError, match="purge_step"):
            one_run(frame)


def test_mlruns_beside_a_database(tmp_path):
    first, second, old = "a" * 32, "b" * 32, tmp_path / "mlruns" / "0" / ("c" * 32)
    for run in (first, second):
        (artifacts := tmp_path / "mlruns" / "1" / run / "artifacts").mkdir(parents=True)
    (artifacts / "table.csv").write_text("step,price\n1,2\n")
    with pytest.raises(InputError, match="artifacts, and no metrics"):
        read_history(tmp_path / "mlruns")
    database = sqlite3.connect(tmp_path / "mlflow.db")
    database.executescript(f"""
        CREATE TABLE runs (run_uuid, name, start_time, experiment_id, lifecycle_stage);
        CREATE TABLE metrics (run_uuid, key, timestamp, value, step, is_nan);
        INSERT INTO runs VALUES ('{first}', 'first', 2, 1, 'active'), ('{second}', 'second', 3, 1, 'active');
        INSERT INTO metrics VALUES ('{first}', 'loss', 0, 0.5, 0, 0), ('{second}', 'loss', 0, 0.25, 0, 0);
    """)
    database.close()
    (old / "metrics").mkdir(parents=True)
    (old / "meta.yaml").write_text("run_name: old\nstart_time: 1\n")
    (old / "metrics" / "loss").write_text("1 0.75 0\n")
    every = [0.75, 0.5, 0.25]
    for name, values in {".": every, "mlruns": every, "mlruns/1": [0.5, 0.25], f"mlruns/1/{first}": [0.5]}.items():
        assert read_history(tmp_path / name)["value"].tolist() == values
