"""The parts of the Keras probe that need no TensorFlow."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instep.launch.training import broken
from instep.probe.keras.adapter.replicas import Replica, Replicas
from instep.probe.keras.adapter.workers import Workers
from instep.probe.keras.controls.pins import Pins
from instep.probe.keras.observers.tensors import TensorObserver
from instep.probe.keras.samples import Batch
from instep.probe.keras.sketches import sketches
from instep.probe.recorder import Recorder
from instep.probe.session import Session
from instep.records.plan import Plan
from instep.records.setups import Devices, Setup, Training
from instep.records.trace import Header, RankTrace
from instep.stepcheck.sides import unpack


def sketch(array):
    return unpack(sketches({"kernel": array})["kernel"])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.sampled_from([(), (0,), (7,), (1021,), (64, 64), (3, 1021), (1024, 1024)]), st.integers(0, 99))
def test_sketches_add_and_keep_the_norm(shape, seed):
    first, second = np.random.default_rng(seed).standard_normal((2, *shape)).astype("float32")
    size = np.linalg.norm(first + second)
    assert np.linalg.norm(sketch(first) + sketch(second) - sketch(first + second)) <= 1e-5 * size
    assert np.linalg.norm(sketch(first + second)) == pytest.approx(size, rel=0.4)


def test_replicas_pin_alike_and_notice_a_weight_that_moved(tmp_path):
    session = Session(Plan(folder=str(tmp_path)))
    Pins(session)
    TensorObserver(session)
    replicas = Replicas(session, Workers(session))
    ours, theirs = (Replica(session, replicas, Recorder(session.files)) for _ in range(2))

    def step(replica, weights, update):
        replica.before_update(weights, weights)
        record = replica.recorder.step
        return replica.after_update(0, 0.1, {name: values + update for name, values in weights.items()}, {}), record

    start = {"kernel": np.full((50, 50), 2, "float32"), "bias": np.zeros(50, "float32")}
    pinned, _ = step(ours, start, 0.5)
    assert np.array_equal(pinned["kernel"], step(theirs, start, -3.0)[0]["kernel"])
    assert np.std(pinned["kernel"]) == pytest.approx(0.02, rel=0.1)
    assert pinned["bias"].any()
    again, record = step(ours, {**pinned, "bias": start["bias"]}, 0.5)
    assert not np.array_equal(again["kernel"], pinned["kernel"])
    assert list(record.moved) == ["bias"]


def test_a_samples_fingerprint_depends_on_it_alone():
    images, labels = np.arange(12.0).reshape(4, 3), np.array([b"a", b"b", b"c", b"d"], dtype=object)
    whole = Batch.of([images, labels]).marks
    assert Batch.of([images[2:], labels[2:]]).marks == whole[2:]
    assert not set(whole) & set(Batch.of([images, labels[::-1]]).marks)


@pytest.mark.parametrize(("package", "verdict"), [("keras", "fail"), ("tf_keras", "error"), ("mine", "error")])
def test_only_keras_3_is_blamed_for_its_known_crash(package, verdict, tmp_path):
    training = Training(
        setup=Setup(script=tmp_path / "train.py", cwd=tmp_path, ranks=2),
        files=Plan(folder=str(tmp_path)).files,
        devices=Devices("cpu", "gloo", ("test",)),
        status="crashed",
        seconds=1.0,
        log=f'File "/lib/{package}/src/trainer.py"\nValueError: Attempt to convert a value (PerReplica:{{',
    )
    training.traces = [RankTrace(Header(0, 2, "keras", "cpu", "MultiWorkerMirroredStrategy", {}))]
    assert broken("parity", "candidate", training).verdict == verdict
