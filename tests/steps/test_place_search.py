"""The search for a place, on made-up computations."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from instep.probe.torch.rows import sketch_rows
from instep.records.computation import Boundary, Computation, Line, Operation, Site, Value
from instep.stepcheck.places import likeness
from instep.stepcheck.places.search import for_storing, like_a_stored_one, search

LIMIT = 3e-5
BATCH = torch.tensor(np.random.default_rng(0).normal(size=(8, 5)), dtype=torch.float32)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(2, 6), min_size=1, max_size=4), st.integers(2, 4), st.data())
def test_rows_are_found_on_any_axis_and_a_small_error_shows(shape, ranks, data):
    axis, chance = data.draw(st.integers(0, len(shape) - 1)), torch.Generator().manual_seed(sum(shape))
    parts = [torch.randn(shape, generator=chance) for _ in range(ranks)]
    whole = [sketch_rows(torch.cat(parts, axis))]
    found = likeness.of_values(list(map(sketch_rows, parts)), whole, LIMIT)
    assert (found.kind, found.gap < LIMIT, 1 in found.turns) == ("rows", True, True)
    spoilt = [part + 0.01 * torch.randn(shape, generator=chance) for part in parts]
    assert likeness.of_values(list(map(sketch_rows, spoilt)), whole, LIMIT).gap > 10 * LIMIT


@pytest.mark.parametrize(("kind", "reduce"), [("mean", torch.mean), ("sum", torch.sum)])
def test_a_ranks_statistic_is_a_part_of_the_whole_batchs(kind, reduce):
    ours = [sketch_rows(reduce(part, 0)) for part in BATCH.chunk(2)]
    found = likeness.of_values(ours, [sketch_rows(reduce(BATCH, 0))], LIMIT)
    assert (found.kind, found.gap < LIMIT) == (kind, True)


def test_a_mask_does_not_drown_the_scores():
    masked = [sketch_rows(one.masked_fill(BATCH > 1, -1e9), may_be_masked=True) for one in (BATCH, BATCH * 1.01)]
    assert likeness.of_values(masked[:1], masked[1:], LIMIT).gap > LIMIT


def computed(x, *functions):
    """Each function takes the last result, in a module of its own name and at a line of its own."""
    run = Computation([Value(sketch_rows(x))])
    for number, function in enumerate([*functions, torch.mean]):
        site = Site(function.__name__, Line("model.py", number))
        run.operations.append(Operation(function.__name__, site, 0, [number], [], [number + 1]))
        run.values.append(Value(sketch_rows(x := function(x)), made_by=number))
    run.backward_passes = [len(run.operations)]
    run.operations.append(Operation("backward", Site(), 0, [len(run.operations)], []))
    return Computation.from_json(json.loads(json.dumps(run.to_json())))


def centre(x):
    return x - x.mean(0)


def split_and_joined(*functions, reference_batch=BATCH):
    ours = [computed(part, *functions) for part in BATCH.chunk(2)]
    return search(ours, [computed(reference_batch, *functions)], (), same_code=True)


def test_the_first_call_that_mixes_samples_is_named():
    place = split_and_joined(torch.tanh, centre, torch.exp, centre, torch.square)
    assert (place.module, place.lines, place.reason) == ("centre", (Line("model.py", 1),), "mixes-samples")


def test_a_healthy_step_has_no_place():
    assert split_and_joined(torch.tanh, torch.square) is None


def test_other_inputs_blame_no_line():
    assert split_and_joined(torch.tanh, torch.square, reference_batch=BATCH * 2) is None


def test_a_stored_step_holds_no_path_and_no_sample_and_still_names_a_change():
    stored = for_storing(computed(BATCH.flatten(), torch.tanh, torch.exp))
    assert "model.py" not in json.dumps(stored.to_json())
    assert all(len(value.rows.by_axis[0]) < 100 for value in stored.values)
    tonight = like_a_stored_one(computed(BATCH.flatten(), torch.sigmoid, torch.exp))
    place = search([tonight], [stored], (), same_code=False)
    assert (place.module, place.lines, place.reason) == ("sigmoid", (Line("model.py", 0),), "extra")


def crossings(x, inner, between):
    first, second = x.tanh(), between(x.tanh())
    crossed = [("model", None, False, x), ("a", "model", False, x), ("a", "model", True, first)]
    crossed += [("b", "model", False, second), ("b", "model", True, inner(second))]
    return Computation(boundaries=[Boundary(*one, 0, sketch_rows(values)) for *one, values in crossed])


@pytest.mark.parametrize(
    ("inner", "between", "layer"),
    [(centre, torch.exp, "b"), (torch.exp, centre, "model"), (torch.exp, torch.exp, None)],
)
def test_a_keras_layer_is_blamed_for_its_own_code_alone(inner, between, layer):
    ours = [crossings(part, inner, between) for part in BATCH.chunk(2)]
    place = search(ours, [crossings(BATCH, inner, between)], (), same_code=True)
    assert (place and place.module) == layer
