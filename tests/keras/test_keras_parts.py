"""The parts of the Keras probe that need no TensorFlow."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instep.launch.training import broken
from instep.probe.keras.adapter.replicas import Replica, Replicas
from instep.probe.keras.adapter.workers import Workers
from instep.probe.keras.controls.batch_size import GlobalBatches
from instep.probe.keras.controls.matched_samples import CopiedSamples
from instep.probe.keras.controls.pins import Pins
from instep.probe.keras.controls.replay import Replay
from instep.probe.keras.events import BatchRead, BatchSizeNamed, InputGiven
from instep.probe.keras.observers.tensors import TensorObserver
from instep.probe.keras.samples import Batch, copy_of
from instep.probe.keras.sketches import sketches
from instep.probe.recorder import Recorder
from instep.probe.session import Session
from instep.records.plan import Plan
from instep.records.reference import ReferencePlan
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


def reference_of(candidate, tmp_path, **plan):
    """A session that follows a candidate whose two replicas have kept these batches, and one of its replicas."""
    theirs = Plan(folder=str(tmp_path / "candidate")).files
    for (kind, number, rank), rows in candidate.items():
        path = copy_of(kind, ("step", number), theirs, rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps([np.array(rows)]))
    session = Session(Plan(folder=str(tmp_path), is_reference=True))
    session.reference = ReferencePlan(str(theirs.root), readers=[0, 1], **plan)
    replicas = Replicas(session, Workers(session))
    return session, replicas, Replica(session, replicas, Recorder(session.files))


def serve(session, replica, rows, call=1):
    own = Batch.of([np.array(rows)])
    own.call = "step", call
    served = session.events.send(BatchRead(replica, own, lambda _: True, own)).served
    replica.receives(own, served)
    return served.arrays[0].tolist()


@pytest.mark.parametrize(("rank", "rows"), [(0, [1, 3, 5]), (1, [2, 4])])
def test_a_redeal_mixes_the_replicas_samples_and_keeps_their_counts(rank, rows, tmp_path):
    kept = {("trained", 1, 0): [1, 2, 3], ("trained", 1, 1): [4, 5]}
    session, _, replica = reference_of(kept, tmp_path, deal="redealt")
    CopiedSamples(session)
    replica.recorder.rank = rank
    assert serve(session, replica, [0] * len(rows)) == rows


@pytest.mark.parametrize(
    ("own", "served", "likeness"),
    [([0, 0], [3, 4], "exact"), ([0] * 4, [3, 4, 3, 4], "repeated"), ([0] * 3, [0] * 3, "unlike")],
)
def test_a_replay_fills_the_scripts_batch_and_tries_again_after_an_overflow(own, served, likeness, tmp_path):
    session, replicas, replica = reference_of({("replayed", 0, 1): [3, 4]}, tmp_path, tapes=[(1, 0), (0, 1)])
    Replay(session, replicas)
    for call in (1, 2):
        assert serve(session, replica, own, call) == served
        replica.backward(1.0)
        assert replica.recorder.step.likeness == likeness
        replica.forget_skipped_update()


@pytest.mark.parametrize(("size", "steps", "wanted"), [(12, 21, (24, 10)), (12, 10, (24, 10)), (24, 20, (24, 20))])
def test_only_a_replicas_share_is_enlarged_and_only_steps_that_count_it_follow(size, steps, wanted, tmp_path):
    session, _, _ = reference_of({}, tmp_path, batch_sizes=[24], lengths=[(10, 0)])
    GlobalBatches(session)
    named = session.events.send(BatchSizeNamed(0, 1, size))
    given = session.events.send(InputGiven(0, True, None, None, [], steps))
    assert (named.size, given.steps) == wanted
    assert session.facts.enlarged == (2 if size == 12 else 0)


@pytest.mark.parametrize(("package", "verdict"), [("keras", "fail"), ("tf_keras", "error"), ("mine", "error")])
def test_only_keras_3_is_blamed_for_its_known_crash(package, verdict, tmp_path):
    training = Training(
        setup=Setup(script=tmp_path / "train.py", cwd=tmp_path, ranks=2),
        files=Plan(folder=str(tmp_path)).files,
        given=Devices("cpu", "gloo", ("test",)),
        status="crashed",
        seconds=1.0,
        log=f'File "/lib/{package}/src/trainer.py"\nValueError: Attempt to convert a value (PerReplica:{{',
    )
    training.traces = [RankTrace(Header(0, 2, "keras", "cpu", "MultiWorkerMirroredStrategy", {}))]
    assert broken("parity", "candidate", training).verdict == verdict
