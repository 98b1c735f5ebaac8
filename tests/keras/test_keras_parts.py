"""The parts of the Keras probe that need no TensorFlow."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instep.launch.training import broken
from instep.probe.keras import tensors
from instep.probe.keras.samples import Batch
from instep.records.plan import Plan
from instep.records.setups import Devices, Setup, Training
from instep.records.trace import Header, RankTrace, Step
from instep.stepcheck.sides import unpack


def sketch(array):
    return unpack(tensors.sketches({"kernel": array})["kernel"])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.sampled_from([(), (0,), (7,), (1021,), (64, 64), (3, 1021), (1024, 1024)]), st.integers(0, 99))
def test_sketches_add_and_keep_the_norm(shape, seed):
    first, second = np.random.default_rng(seed).standard_normal((2, *shape)).astype("float32")
    size = np.linalg.norm(first + second)
    assert np.linalg.norm(sketch(first) + sketch(second) - sketch(first + second)) <= 1e-5 * size
    assert np.linalg.norm(sketch(first + second)) == pytest.approx(size, rel=0.4)


def test_both_sides_pin_alike_and_notice_a_weight_that_moved():
    start = {"kernel": np.full((50, 50), 2, "float32"), "bias": np.zeros(50, "float32")}
    ours, theirs = tensors.Pins(Plan()), tensors.Pins(Plan())
    for side in (ours, theirs):
        side.before_update(Step(0, 0.0), start)
    assert not np.array_equal(theirs.advance("kernel", 0), theirs.advance("kernel", 1))
    pinned = {name: ours.advance(name, 1) for name in start}
    assert np.array_equal(pinned["kernel"], theirs.advance("kernel", 1))
    assert np.std(pinned["kernel"]) == pytest.approx(0.02, rel=0.1)
    assert pinned["bias"].any()
    ours.before_update(step := Step(2, 0.0), {**pinned, "bias": start["bias"]})
    assert list(step.moved) == ["bias"]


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
