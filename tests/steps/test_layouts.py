"""Where the parts of a split model belong, from made-up traces."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from steps.made_up import vector

from instep.launch import teams
from instep.records.facts import Facts
from instep.records.plan import Placed
from instep.records.trace import Header, RankTrace, Step, pack
from instep.stepcheck.layouts.assembly import assembled_pair
from instep.stepcheck.layouts.cuts import place
from instep.stepcheck.sides import Side

seeded = settings(derandomize=True, deadline=None, max_examples=50)
SUMS, EXCHANGES, FEEDS = ("sums", 0, 1), ("exchanges", 0, 1), ("feeds", 0, 1)


def trace(rank, shapes, *links, batch=1, sizes=None, gradient=vector, **facts):
    step = Step(0, 0.0, samples=1, backwards=1, fetched=[batch], inputs=[[batch]], shapes=shapes, size=sizes or {})
    step.gradient = {name: pack(gradient(name)) for name in shapes}
    return RankTrace(Header(rank, 1, "torch", "cpu", "gloo", {}), [step], facts=Facts(links=links, **facts))


def placed(ranks, whole, strips=None):
    found = place(*assembled_pair(Side(ranks), Side([whole])), strips or {})
    return getattr(found, "placements", found)


def names(placements):
    return [{own: one.name for own, one in rank.items()} for rank in placements]


@seeded
@given(st.integers(2, 4), st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 1))
def test_the_ranks_strips_tile_a_fused_weight(world, lengths, axis):
    def shape(length):
        return [7, length][:: 1 if axis else -1]

    ranks = [trace(rank, {"w": shape(sum(lengths))}, ("sums", *range(world))) for rank in range(world)]
    strips = {"w": [length * world for length in lengths]}
    found = [rank["w"] for rank in placed(ranks, trace(0, {"w": shape(sum(lengths) * world)}), strips)]
    assert {one.axis for one in found} == {axis}
    assert all([end - start for start, end in one.strips] == lengths for one in found)
    in_order = [
        index for strip in zip(*(one.strips for one in found), strict=True) for r in strip for index in range(*r)
    ]
    assert in_order == list(range(sum(lengths) * world))


def test_unequal_parts_follow_each_other():
    ranks = [trace(rank, {"w": [rows, 2]}, SUMS) for rank, rows in enumerate([3, 2])]
    assert placed(ranks, trace(0, {"w": [5, 2]})) == [{"w": Placed("w", [5, 2], 0, [cut])} for cut in ([0, 3], [3, 5])]


def test_heads_that_are_fewer_than_the_ranks_have_copies():
    ranks = [trace(rank, {"k": [2]}, ("sums", 0, 1, 2, 3)) for rank in range(4)]
    assert [rank["k"].strips for rank in placed(ranks, trace(0, {"k": [4]}))] == [[[0, 2]]] * 2 + [[[2, 4]]] * 2


@seeded
@given(st.lists(st.integers(1, 3), min_size=2, max_size=4))
def test_stages_that_number_their_layers_anew_follow_each_other(layers):
    feeds = [[("feeds", rank, rank + 1)] * (rank + 1 < len(layers)) for rank in range(len(layers))]
    ranks = [trace(rank, {f"h.{n}.w": [2] for n in range(count)}, *feeds[rank]) for rank, count in enumerate(layers)]
    found = names(placed(ranks, trace(0, {f"h.{n}.w": [2] for n in range(sum(layers))})))
    own = [(rank, f"h.{n}.w") for rank, count in enumerate(layers) for n in range(count)]
    assert [found[rank].get(name, name) for rank, name in own] == [f"h.{n}.w" for n in range(sum(layers))]


@pytest.mark.parametrize(("sizes", "second"), [([[1, 2], [3, 4]], [2, 3]), ([[1, 3], [2, 4]], [1, 3])])
def test_initial_values_tell_experts_in_blocks_from_experts_in_turn(sizes, second):
    own = ["e.0", "e.1"]
    ranks = [
        trace(rank, {name: [2] for name in own}, EXCHANGES, batch=rank, sizes=dict(zip(own, sizes[rank], strict=True)))
        for rank in range(2)
    ]
    whole = trace(0, {f"e.{n}": [2] for n in range(4)}, sizes={f"e.{n}": n + 1 for n in range(4)})
    assert list(names(placed(ranks, whole))[1].values()) == [f"e.{n}" for n in second]


def test_names_count_where_only_some_initial_values_point_elsewhere():
    """Interleaved stages, each rank's initialised from the seed that one process begins with."""
    owned = [{"h.0": 1, "h.2": 2}, {"h.1": 1, "h.3": 2}]
    ranks = [
        trace(r, {name: [2] for name in own}, ("pipeline", 0, 1), sizes=own, stages=(r,)) for r, own in enumerate(owned)
    ]
    whole = trace(0, {f"h.{n}": [2] for n in range(4)}, sizes={f"h.{n}": n + 1 for n in range(4)})
    assert placed(ranks, whole) is None


def test_a_tied_weight_on_two_stages_is_one():
    ranks = [trace(0, {"embed": [4], "a": [2], "b": [2]}, FEEDS), trace(1, {"c": [2], "d": [2], "head": [4]})]
    whole = trace(0, {"embed": [4], **{name: [2] for name in "abcd"}}, aliases=(("head", "embed"),))
    assert names(placed(ranks, whole)) == [{}, {"head": "embed"}]


@pytest.mark.parametrize(
    ("ranks", "whole", "reason"),
    [
        ([trace(rank, {"w": [3]}, SUMS) for rank in range(2)], {"w": [5]}, "no-match"),  # padded
        ([trace(rank, {"w": [2, 2]}, SUMS) for rank in range(2)], {"w": [4, 4]}, "no-match"),
        ([trace(0, {"h.0": [2]}, FEEDS), trace(1, {"h.0": [2]})], {"h.0": [2]}, "same-size"),
        ([trace(r, {"w": [2]}, SUMS, gradient=lambda _, r=r: vector(r)) for r in range(2)], {"w": [2]}, "same-size"),
        ([trace(rank, {"w": [2]}, SUMS) for rank in range(2)], {"w": [2]}, None),  # sequences that are cut
    ],
)
def test_a_layout_is_not_guessed(ranks, whole, reason):
    assert placed(ranks, trace(0, whole)) == reason


def test_a_team_is_linked_and_reads_one_batch():
    def on_a_grid(*batches):
        links = [("sums", rank // 2 * 2, rank // 2 * 2 + 1) for rank in range(4)]
        return teams.teams([trace(rank, {}, links[rank], batch=batch) for rank, batch in enumerate(batches)])

    assert on_a_grid(1, 1, 2, 2) == on_a_grid(1, 1, 1, 1) == [(0, 1), (2, 3)]
    assert on_a_grid(1, 2, 1, 2) == [(0,), (1,), (2,), (3,)]


def test_a_pipelines_first_stage_reads_for_it_whatever_its_rank():
    assert teams.teams([trace(0, {}, batch=5), trace(1, {}, ("feeds", 1, 0))]) == [(1, 0)]


def test_replicas_that_pass_their_negatives_round_are_no_pipeline():
    ranks = [trace(rank, {"w": [2]}, ("feeds", rank, 1 - rank), batch=rank) for rank in range(2)]
    ranks[1].steps[0].loss = 1.0
    assert teams.teams(ranks) == [(0, 1)]
    ranks[0].steps[0].loss = 2.0
    assert teams.teams(ranks) == [(0,), (1,)]


def test_each_rank_sees_its_own_copy_within_the_whole():
    """Ranks 0 and 2 hold one piece, and ranks 1 and 3 the other. Rank 3's copy is wrong."""
    ranks = [trace(rank, {"w": [4]}, gradient=lambda _, r=rank: vector(r % 2) + (r == 3)) for rank in range(4)]
    for rank, one in enumerate(ranks):
        one.steps[0].pieces = {"w": rank % 2}
    wholes = Side(ranks).sketches(0, "gradient", ["w"])[:, 0]
    assert [np.allclose(whole, vector(0) + vector(1), atol=1e-5) for whole in wholes] == [True, True, False, False]


def test_a_stage_gets_the_other_stages_tensors_and_the_last_ones_loss():
    ranks = [trace(0, {"a": [2]}, FEEDS), trace(1, {"b": [2]})]
    ranks[1].steps[0].loss = 3.0
    side, _ = assembled_pair(Side(ranks), Side([trace(0, {"a": [2], "b": [2]})]))
    assert [list(step.gradient) for step in side.records[0]] == [["a", "b"]] * 2
    assert (side.loss(0), side.samples(0)) == (3.0, 1)
    assert list(ranks[0].steps[0].gradient) == ["a"]
