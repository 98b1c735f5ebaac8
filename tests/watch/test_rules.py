"""The watch's rules, on made-up looks."""

import math
import os
import time

import pytest

from instep.records.looks import Look, Orders, Seen, Shuffle
from instep.render.watch import as_result
from instep.watching import watcher as watching
from instep.watching.watcher import Watcher

LATE = 4


def look(step, rank, *, value=0.0, gradient=1.0, copies=1, world=3, **fields):
    seen = Seen((1.0 + step, value, 0.0), None if gradient is None else (abs(gradient), gradient, 0.0), copies)
    usual = {"rates": [0.1], "tensors": {"w": seen}, "replicas": copies, "batch": rank, "loss": 1.0, "series": "a"}
    return Look(step=step, rank=rank, world=world, time=time.time(), **usual | fields)


@pytest.fixture
def watcher(tmp_path):
    orders = Orders(str(tmp_path), str(tmp_path / "looks"))
    orders.announce("job", 0)
    return Watcher(orders)


def judged(watcher, change, allowed=()):
    for step in range(6):
        for rank in range(3):
            look(step, rank, **change(step, rank)).write(watcher.orders.looks_of("job"))
    watcher.poll(finally_=True)
    result = as_result(watcher, "train.py", allowed)
    return result.verdict, [(each.cause, each.step, each.ranks) for each in result.findings if each.step is not None]


def late(on_rank_2, always=None):
    return lambda step, rank: (always or {}) | (on_rank_2 if step >= LATE and rank == 2 else {})


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (late({"value": 1e-3}), ("update-differs", LATE, [2])),
        (late({"value": 1e-3, "gradient": 2.0}), ("gradients-not-synced", LATE, [2])),
        (late({"value": 1e-3, "gradient": 2.0}, {"copies": 0}), ("gradients-not-synced", LATE, [2])),
        (late({"value": 1e-3, "rates": [0.2]}), ("schedule-differs", LATE, [2])),
        (late({"tensors": {"w": Seen((math.nan,) * 3, None, 1)}}), ("not-finite", LATE, [2])),
        (lambda *_: {"tensors": {"w": Seen((math.nan,) * 3, None, 1)}, "loss": math.nan}, ("not-finite", 0, [0, 1, 2])),
        (late({"batch": 0}), ("not-sharded", LATE + 1, [0, 2])),
        (lambda step, rank: {"value": rank}, ("ranks-start-apart", 0, [0, 1, 2])),
        (lambda step, rank: {"shuffles": [Shuffle(9, 0, rank, int(rank == 1))]}, ("shards-overlap", 0, [1])),
        (lambda step, rank: {"shuffles": [Shuffle(9, 0, rank % 2, 0)]}, ("not-sharded", 0, [0, 2])),
    ],
)
def test_a_fault_is_named_once_at_its_first_look(watcher, change, found):
    assert judged(watcher, change) == ("fail", [found])
    assert as_result(watcher, "train.py", [found[0]]).verdict == "pass"


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        pytest.param(lambda _, rank: {"shuffles": [Shuffle(9, rank, rank, rank)]}, "pass", id="passes begin apart"),
        pytest.param(late({"value": 1e-7}), "pass", id="rounding"),
        pytest.param(lambda step, rank: {"gradient": 1.0 + rank}, "pass", id="the optimizer reduces"),
        pytest.param(lambda step, rank: {"batch": 0, "loss": rank}, "pass", id="one prompt, other completions"),
        pytest.param(lambda step, rank: {"batch": 0, "replicas": 0}, "pass", id="one model, one batch"),
        pytest.param(lambda *_: {"tensors": {"w": Seen((math.inf,) * 3, None, 1)}}, "pass", id="a mask"),
        pytest.param(late({"value": 1.0}, {"copies": 0, "gradient": 0.0}), "inconclusive", id="shards that wake late"),
        pytest.param(late({"value": 1.0}, {"parts_by_design": "Join"}), "inconclusive", id="by design"),
        pytest.param(lambda _, rank: {"copies": 0, "value": rank, "rates": [rank]}, "inconclusive", id="a sweep"),
    ],
)
def test_healthy_jobs_are_not_blamed(watcher, change, verdict):
    assert judged(watcher, change) == (verdict, [])


def test_a_step_waits_for_its_ranks_but_not_for_ever(watcher, monkeypatch):
    folder = watcher.orders.looks_of("job")
    for rank in range(2):
        look(0, rank, value=rank).write(folder)
    assert not watcher.poll() and watcher.awaits_other_nodes
    monkeypatch.setattr(watching, "PATIENCE_SECONDS", -1)
    assert [fault.kind for fault in watcher.poll()] == ["start-apart"]
    assert watcher.unseen_ranks == [2] and not list(folder.iterdir())


def test_another_node_that_falls_silent_is_no_pass(watcher):
    for step, rank in [(0, 0), (0, 1), (1, 0), (2, 0)]:
        look(step, rank, world=2).write(watcher.orders.looks_of("job"))
    watcher.poll(finally_=True)
    assert (watcher.unseen_ranks, as_result(watcher, "train.py").verdict) == ([1], "inconclusive")


def test_a_restarted_job_is_not_held_against_its_first_start(watcher):
    for value, ranks in [(0.0, [0]), (1.0, [1, 0])]:  # rank 1 has died before its second look
        for step, rank in [(0, 0), (0, 1), *((1, rank) for rank in ranks)]:
            look(step, rank, value=value, world=2).write(watcher.orders.looks_of("job"))
            assert not watcher.poll()
    assert as_result(watcher, "train.py").verdict == "pass"


def test_an_earlier_jobs_looks_are_not_held_against_this_ones(watcher):
    folder = watcher.orders.looks_of("job")
    look(0, 1, value=1.0, world=2).write(folder)
    os.utime(next(folder.iterdir()), (1, 1))
    for rank in range(2):
        look(0, rank, world=2).write(folder)
    later = Watcher(watcher.orders, began=2)
    assert not later.poll() and as_result(later, "train.py").verdict == "pass"
