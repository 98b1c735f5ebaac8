import json
import math
import struct
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instep import InputError, read_history
from instep.cli import main
from instep.histories import tables
from instep.histories.frame import one_run
from instep.render.history import as_csv

POINTS = [("loss", 1, 0.5), ("loss", 2, 0.25), ("loss", 1000, 1234.5)]
MLLOG = ':::MLLOG {{"key": "loss", "value": {1}, "metadata": {{"step_num": {0}}}}}'
DLLL = 'DLLL {{"type": "LOG", "step": {0}, "data": {{"loss": {1}}}}}'


def lines(form):
    return "".join(form.format(step, value) + "\n" for _, step, value in POINTS)


def points(frame):
    return list(zip(frame["metric"], frame["step"], frame["value"], strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "history").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_history(tmp_path / "history", **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "step,loss\n" + lines("{},{}"),
        "loss\tStep\n" + lines("{1}\t{0}"),
        "step  loss\n" + lines("  {}   {}"),
        "# step loss\n" + lines("{} {}"),
        "| step | loss |\n|---|---|\n" + lines("| {} | {} |"),
        ",step,loss\n0,1,0.5\n1,2,0.25\n2,1000,1234.5\n",
        'Nightly run, 2 GPUs\n\n"step", "loss"\n1, 5e-1\n\n2, 25%\n,\n"1,000","1,234.5"',
        "sep=;\rstep;loss;\r1;0,5;\r2;0,25;\r1.000;1.234,5;\r",
        "step;loss\n1;0,5\n2;0,25\n1\u202f000;1\u202f234,5\n",
        "step,loss\n1000,1234.5\n2,0.25\n1,0.5\n",
        "step,loss\n1,0.5\nstep,loss\n2,0.25\n3,NA\n4,\n1000,1234.5\n",
        "step,loss,note\n1,tensor(0.5),a\n2,\"tensor(0.25, device='cuda:0')\",b\n1000,1234.5,c\n",
        "step,loss,acc\n" + lines("{},{},") + "1001,12",
        "metric,step,value\n" + lines("loss,{},{}"),
        '"Step","a - b - loss","a - b - loss__MIN","a - b - _step"\n' + lines('"{0}","{1}","0","{0}"'),
        "_step,_runtime,_timestamp,loss\n" + lines("{},3,1.7e9,{}"),
        lines('{{"step": {}, "loss": {}, "phase": "train"}}'),
        lines('{{"step": {}, "metrics": {{"loss": "{}"}}}}') + '{"step": 1001, "lo',
        lines('{{"name": "loss", "step": {}, "value": {}}}'),
        json.dumps({"step": [1, 2, 1000], "loss": [0.5, 0.25, 1234.5]}),
        json.dumps([{"iteration": step, "loss": value} for _, step, value in POINTS], indent=1),
        json.dumps({"log_history": [{"step": step, "loss": value} for _, step, value in POINTS]}),
        json.dumps({"loss": {"step_interval": 1, "values": {"1000": 1234.5, "0": "nan", "1": 0.5, "2": 0.25}}}),
        "starting\n" + lines("0: " + MLLOG),
        lines(DLLL),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_spelling_gives_the_same_frame(read, content, encoding):
    text = content if encoding == "utf-8" else content.replace("\n", "\r\n")
    frame = read(text.encode(encoding))
    assert points(frame) == POINTS
    assert list(frame.columns) == ["metric", "step", "value", "epoch", "run"]
    assert frame["run"].nunique() == 1


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("", "it is empty"),
        ("{}", "holds no values"),
        ("epoch,loss\n", "a header and no values"),
        ("step,loss\n1,0.5\n\n2,#DIV/0!\n", "line 4 has '#DIV/0!' for loss"),
        ("step,loss\n1,0.5\nmean,0.5\n", "line 3 has 'mean' for step"),
        ("step,loss\n1,0.5\n,0.4\n", "line 3 has a value for loss, but no step"),
        ("step;loss\n1;1,234\n2;1,100\n", "may mark decimals or thousands"),
        ("step,loss\n1,0,5\n", "line 2 has 3 cells"),
        ("step,loss,loss\n1,2,3\n", "both named loss"),
        ("1,2,3,4\n", "no header"),
        ('{"step": 1, "loss": 1}\n{"step": 2,\n{"step": 3}\n', "line 2 is not valid JSON"),
        ('{"log_history": [{"step": 1, "loss": 0.', "not valid JSON"),
        ('{"metric_keys": [], "metrics": {"1": {"x": 3}}}', "not laid out as its format should be"),
        ("[" * 100_000, "nested deeper"),
        ("Epoch 1: the loss is 0.5\n", "give a pattern"),
        (b"PK\x03\x04", "Excel workbook"),
        (b"step,loss\n1,0.5\n\0\0\0", "zero bytes"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ('{"instep": "baseline", "format": 2}', "Upgrade instep"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_give_the_reason(read, content, reason):
    with pytest.raises(InputError, match=reason):
        read(content)


@pytest.mark.parametrize("content", ["step,loss\n1,\n2,nan\n", '{"step": 1, "loss": null}\n{"step": 2, "loss": NaN}\n'])
def test_nan_is_a_value_and_a_blank_is_none(read, content):
    ((_, step, value),) = points(read(content))
    assert step == 2
    assert math.isnan(value)


@pytest.mark.parametrize(
    ("axis", "steps", "sizes"),
    [
        ("epoch", [0, 1, 2, 0, 1], [3, 2]),
        ("epoch", [0, 0, 1, 2], [1, 3]),
        ("epoch", [0, 0, 1, 1], [4]),
        ("step", [1, 2, 3, 4, 3, 4, 5], [7]),  # resumed from a checkpoint
        ("step", [3, 1, 2], [3]),
    ],
)
def test_a_run_begins_where_the_steps_start_again(read, axis, steps, sizes):
    frame = read(f"{axis},loss\n" + "".join(f"{step},1.5\n" for step in steps))
    assert frame.groupby("run").size().tolist() == sizes
    assert len(one_run(frame, str(len(sizes) - 1))) == sizes[-1]


def test_three_thousand_columns(read):
    names = [f"gradients/encoder.layers.{number}.self_attention.weight_norm" for number in range(3000)]
    frame = read(f"step,{','.join(names)}\n" + "".join(f"{step}{f',{step}.5' * 3000}\n" for step in (1, 2)))
    assert points(frame) == [(name, step, step + 0.5) for name in sorted(names) for step in (1, 2)]
    assert len(read(f"{','.join(names)}\n" + ",".join(["0." + "1" * 50] * 3000) + "\n")) == 3000


@pytest.mark.parametrize("block", [20, 45, 1000])
def test_blocks_leave_no_seams(read, monkeypatch, block):
    monkeypatch.setattr(tables, "BLOCK", block)
    text = 'step;loss;note\n1;1.000;\n2;;"two\nlines"\n\n3;2.000;a\nstep;loss;note\n4;3;b\n5;0,5;c\n'
    assert points(read(text)) == [("loss", 1, 1000), ("loss", 3, 2000), ("loss", 4, 3), ("loss", 5, 0.5)]
    with pytest.raises(InputError, match="line 10 has 'oops'"):
        read(text + "6;oops;d\n")


def test_steps_that_count_within_an_epoch_are_counted_on(read):
    frame = read("epoch,batch,loss\n0,0,4.\n0,1,3.\n1,0,2.\n1,1,1.\n")
    assert (frame["step"].tolist(), frame["epoch"].tolist()) == ([0, 1, 2, 3], [0, 0, 1, 1])


def test_dllogger_epochs_and_summaries(read):
    steps = ['"PARAMETER"', "[1, 1]", "[1, 2]", "[1]", "[2, 1]", "[2, 2]", "[2]", "[]"]
    frame = read("\n".join(DLLL.format(step, value) for value, step in enumerate(steps)))
    iterations = [("loss", 1, 1), ("loss", 2, 2), ("loss", 3, 4), ("loss", 4, 5)]
    assert points(frame) == [*iterations, ("loss/epoch", 2, 3), ("loss/epoch", 4, 6), ("loss/final", 4, 7)]


def test_a_pattern_with_alternatives_and_colours(read):
    output = "step 10 \x1b[32mloss 0.5\x1b[0m,\nval 0.9\rstep 20 loss 0.25\n"
    frame = read(output, pattern=r"step (?P<step>\d+) loss (?P<loss>\S+)|val (?P<val>\S+)")
    assert points(frame) == [("loss", 10, 0.5), ("loss", 20, 0.25), ("val", 10, 0.9)]
    with pytest.raises(InputError, match="no line matches"):
        read(output, pattern=r"acc (?P<acc>\S+)")


def test_an_export_of_several_runs_needs_a_choice(read):
    frame = read("Step,a - loss,b - loss\n1,0.5,0.7\n")
    with pytest.raises(InputError, match="Choose with --run: a, b"):
        one_run(frame)
    assert points(one_run(frame, "b")) == [("loss", 1, 0.7)]


def write_events(folder, values, *, tensors=False):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.scalar.summary_v2 import scalar_pb
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(folder))
    for step, value in enumerate(values):
        classic = Summary(value=[Summary.Value(tag="loss", simple_value=value)])
        writer.add_event(Event(step=step, summary=scalar_pb("loss", value) if tensors else classic))
    writer.close()


def test_tensorboards_train_and_validation_folders(tmp_path):
    write_events(tmp_path / "train", [0.5, 0.0], tensors=True)
    write_events(tmp_path / "validation", [0.75])
    assert points(read_history(tmp_path)) == [
        ("train/loss", 0, 0.5),
        ("train/loss", 1, 0),
        ("validation/loss", 0, 0.75),
    ]


def test_a_cut_event_file_is_read_and_a_damaged_one_refused(tmp_path, read):
    write_events(tmp_path / "log", [0.5, 0.25])
    content = next((tmp_path / "log").iterdir()).read_bytes()
    assert points(read(content[:-3])) == [("loss", 0, 0.5)]
    with pytest.raises(InputError, match="damaged"):
        read(content.replace(struct.pack("<f", 0.25), struct.pack("<f", 0.75)))


def test_the_newest_version_and_checkpoint_count(tmp_path):
    for number in (9, 10):
        write_events(tmp_path / "events" / f"version_{number}", [number])
        for name, text in {
            f"csv/name/version_{number}/metrics.csv": f"step,loss\n0,{number}\n",
            f"hf/checkpoint-{number}/trainer_state.json": json.dumps({"log_history": [{"step": 0, "loss": number}]}),
        }.items():
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(text)
    for name in ("events", "csv", "csv/name", "hf"):
        assert points(one_run(read_history(tmp_path / name))) == [("loss", 0, 10)]


MLFLOW = """
import mlflow, sys
for uri in sys.argv[1:]:
    client = mlflow.MlflowClient(uri)
    experiment = client.create_experiment("nightly")
    for start, name in enumerate(["old", "new", "deleted"], 1):
        run = client.create_run(experiment, start_time=start, run_name=name).info.run_id
        for step, value in enumerate([start / 3, float("inf"), float("nan")]):
            client.log_metric(run, "val/my loss", value, step=step)
    client.delete_run(run)
"""


@pytest.mark.slow
def test_stores_written_by_mlflow(tmp_path, monkeypatch):
    for name in ("MLFLOW_ALLOW_FILE_STORE", "MLFLOW_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "true")
    stores = [str(tmp_path / "files" / "mlruns"), f"sqlite:///{tmp_path}/mlflow.db"]
    subprocess.run([sys.executable, "-c", MLFLOW, *stores], cwd=tmp_path, check=True)
    for name in ("files/mlruns", "mlflow.db"):
        frame = read_history(tmp_path / name)
        assert list(frame["run"].unique()) == ["old", "new"]
        assert str(one_run(frame)[["metric", "step", "value"]].values.tolist()) == str(
            [["val/my loss", 0, 2 / 3], ["val/my loss", 1, math.inf], ["val/my loss", 2, math.nan]]
        )


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.dictionaries(
        st.text('ab ,;"=/é', min_size=1, max_size=6).filter(lambda name: name == name.strip()),
        st.lists(st.floats(), min_size=1, max_size=4),
        min_size=1,
        max_size=3,
    )
)
def test_shown_csv_reads_back_exactly(tmp_path_factory, history):
    path = tmp_path_factory.mktemp("round") / "history"
    path.write_text(json.dumps(history))
    frame = read_history(path)
    path.write_bytes(as_csv(frame))
    pd.testing.assert_frame_equal(read_history(path), frame, check_exact=True)


def test_show_keeps_names_as_text(tmp_path, capsys):
    (tmp_path / "h").write_text(json.dumps({"=SUM(A1)": [1.5], "\x1b]0;x\x07": [2.5]}))
    assert main(["show", str(tmp_path / "h"), "--csv"]) == main(["show", str(tmp_path / "h")]) == 0
    shown = capsys.readouterr().out
    assert "\n'=SUM(A1),0,1.5," in shown
    assert "\x1b" not in shown
