"""Made-up records of a model with the tensors a, b and c, of which each rank holds a piece."""

import math
from dataclasses import replace

import pytest

from instep.gates.reload_parts import judge_parts, judge_resized_parts
from instep.gates.resume.resized import judge_resized
from instep.probe.checkpoints import Part, Turn


def sketches(rank, world, step, names="abc"):
    """Each of four elements has a bucket of its own."""
    return {name: [(ord(name) + 40.0 * step) * (at * world // 4 == rank) for at in range(4)] for name in names}


def places(rank, world, names="abc"):
    return {name: [10 * world + rank, 4] for name in names}


def turn(rank, world, step):
    moments = [f"{name}:mean" for name in "abc"]
    return Turn(
        step=step,
        first=False,
        lr=[0.1 * 0.7 ** (step // 3)],
        schedulers=[step],
        generators=0,
        saved=["saved"] * (step == 4),
        weights=sketches(rank, world, step),
        optimizer=dict(zip(moments, sketches(rank, world, 2 * step).values(), strict=True)) if step else {},
        places=places(rank, world, [*"abc", *moments]),
    )


def resized(change=lambda rank, each: {}, start=4, before=lambda rank, each: {}):
    """From two ranks to four."""
    unbroken = [[turn(rank, 2, step) for step in range(9)] for rank in range(2)]
    restarted = [[turn(rank, 4, step) for step in range(start, 9)] for rank in range(4)]
    unbroken, restarted = (
        [[replace(each, **how(rank, each)) for each in turns] for rank, turns in enumerate(run)]
        for run, how in ((unbroken, before), (restarted, change))
    )
    restart = judge_resized(unbroken, restarted, 4, ratios=[2.0])
    return restart.step and [f"{each.severity} {each.cause}" for each in restart.findings]


def by_hand(rank, each):
    return {"places": dict.fromkeys(each.places, (0, 2))}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda rank, each: {}, []),
        (lambda rank, each: {"lr": [2 * each.lr[0]]}, []),
        (lambda rank, each: {"lr": [math.sqrt(2) * each.lr[0]]}, []),
        (lambda rank, each: {"schedulers": [each.step // 2]}, []),
        (lambda rank, each: {"weights": sketches(rank, 4, 0)} if rank == 3 else {}, ["fault weights-not-restored"]),
        (lambda rank, each: {"optimizer": {}} if rank == 3 else {}, ["fault optimizer-state"]),
        (lambda rank, each: {"lr": [0.1]}, ["fault scheduler-state"]),
        (lambda rank, each: {"schedulers": [each.step - 4], "lr": [0.1 * 0.7]}, ["fault scheduler-state"]),
        (lambda rank, each: {"lr": [0.033]}, ["note rate-unexplained"]),
        (lambda rank, each: {"weights": sketches(rank, 4, each.step, "ab")}, ["note parts-unplaced"]),
        (by_hand, ["note parts-unplaced"]),
    ],
)
def test_a_restart_on_another_rank_count(change, expected):
    assert resized(change) == expected


def test_parts_that_look_like_copies_are_not_blamed():
    assert resized(by_hand, before=by_hand) == ["note parts-unplaced"]


def test_every_replica_must_restore_the_optimizer():
    def replicas(rank, each):
        kept = turn(rank % 2, 2, each.step)
        return {"weights": kept.weights, "places": kept.places, "optimizer": kept.optimizer if rank < 3 else {}}

    assert resized(replicas) == ["fault optimizer-state"]


def test_beginning_anew_from_other_weights_is_no_resumption():
    assert resized(lambda rank, each: {"weights": sketches(rank, 4, -1)}, start=0) is None


def test_a_restart_without_a_step_shows_nothing():
    assert resized(start=9) == ["note no-step"]


def held(rank, step=4, world=2, **changes):
    part = Part(0, "Net", step, sketches(rank, world, step), places(rank, world), list("abc"), outputs=[float(step)])
    return replace(part, **changes)


def loaded(rank, step=4, file="saved", world=2, **changes):
    return replace(held(rank, step, world, **changes), step=0, file=file)


SAVED = [[held(rank, 2), held(rank, 4)] for rank in range(2)]


def verdict(result):
    return " ".join([result.verdict, *(finding.cause for finding in result.findings)])


def unreadable(cause):
    return Part(0, "Net", file="saved", error="it breaks", cause=cause)


def with_a(rank, step, **changes):
    """The tensor `a` is that of another step."""
    return loaded(rank, tensors=sketches(rank, 2, 4) | sketches(rank, 2, step, "a"), **changes)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([loaded(0)], [loaded(1)], "pass"),
        ([loaded(0, outputs=[])], [loaded(1, outputs=[])], "pass"),
        ([loaded(0, file="0"), loaded(1, file="1")], [loaded(0, file="0"), loaded(1, file="1")], "pass"),
        ([loaded(0), loaded(0, 3, "average")], [loaded(1), loaded(1, 3, "average")], "pass"),
        ([loaded(0)], [loaded(1, outputs=[5.0])], "fail predictions-differ"),
        ([loaded(0)], [], "fail checkpoint-incomplete"),
        ([loaded(0)], [loaded(0)], "fail checkpoint-incomplete"),
        ([loaded(0)], [with_a(1, 3)], "fail checkpoint-incomplete"),
        ([loaded(0, 2), loaded(0, file="new")], [loaded(1, 2)], "fail checkpoint-incomplete"),
        *(
            ([with_a(0, 0, missing=["a"], outputs=outputs)], [with_a(1, 0, missing=["a"], outputs=outputs)], expected)
            for outputs, expected in (([9.0], "fail checkpoint-incomplete"), ([4.0], "pass"))
        ),
        ([loaded(0)], [loaded(1, tensors=sketches(1, 2, math.nan))], "fail not-finite"),
        ([unreadable("checkpoint-unreadable")], [unreadable("checkpoint-unreadable")], "fail checkpoint-unreadable"),
        ([loaded(0)], [unreadable("checkpoint-unreadable"), loaded(1, file="own")], "pass"),
        ([unreadable("")], [unreadable("")], "inconclusive no-checkpoint"),
        ([with_a(0, 3)], [with_a(1, 3)], "inconclusive no-checkpoint"),  # converted as it was saved
        ([loaded(0)], [Part(0, "Net", unnamed=list(sketches(1, 2, 4).values()))], "inconclusive no-checkpoint"),
        ([], [], "inconclusive no-checkpoint"),
    ],
)
def test_each_rank_must_get_its_parts_back(first, second, expected):
    assert verdict(judge_parts(SAVED, [first, second])) == expected


def test_a_checkpoint_of_which_some_files_were_not_opened_is_left_out():
    assert verdict(judge_parts(SAVED, [[loaded(0), loaded(0, 2, "old")], [loaded(1)]], cut_off=True)) == "pass"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "pass"),
        ({"outputs": [5.0]}, "fail predictions-differ"),
        ({"places": dict.fromkeys("abc", (0, 1))}, "inconclusive parts-unplaced"),
        ({"tensors": sketches(0, 4, 4)}, "inconclusive parts-unplaced"),
        ({"tensors": {}}, "inconclusive parts-unplaced"),
    ],
)
def test_loading_on_another_rank_count(changes, expected):
    assert verdict(judge_resized_parts(SAVED, [[loaded(rank, world=4, **changes)] for rank in range(4)])) == expected
