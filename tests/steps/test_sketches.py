import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from instep.probe.sketches import WIDTH
from instep.probe.torch.adapter.holdings import Weight
from instep.probe.torch.adapter.weights import Trained
from instep.probe.torch.controls.pins import Pin
from instep.probe.torch.placements import Placement, Shard
from instep.probe.torch.sketches import sketch_all
from instep.records.plan import Controls
from instep.stepcheck.sides import unpack

seeded = settings(derandomize=True, deadline=None, max_examples=40)


def sketch(tensor):
    return unpack(sketch_all({"w": tensor})["w"])


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@seeded
@given(size=st.integers(1, 300_000), cut=st.floats(0, 1))
def test_the_sketches_of_shards_add_up_to_the_whole(size, cut):
    whole, at = noise(size), int(size * cut)
    shards = Shard(whole[:at], Placement.flat([size])), Shard(whole[at:], Placement.flat([size], at))
    assert np.allclose(sum(map(sketch, shards)), sketch(whole), atol=1e-5 * size**0.5 + 1e-6)


@st.composite
def cut_in_strips(draw):
    """A tensor, and its two ranks' shards."""
    shape, strips = draw(st.lists(st.integers(1, 60), min_size=1, max_size=3)), draw(st.integers(1, 3))
    axis = draw(st.integers(0, len(shape) - 1))
    length, shape[axis] = shape[axis], shape[axis] * strips * 2
    whole, shards = noise(*shape), []
    for rank in range(2):
        own = tuple(((2 * strip + rank) * length, (2 * strip + rank + 1) * length) for strip in range(strips))
        local = torch.cat([whole.narrow(axis, start, length) for start, _ in own], axis)
        shards.append(Shard(local, Placement.flat(local.shape).within(shape, axis, own)))
    return whole, shards


@seeded
@given(cut_in_strips())
def test_shards_along_any_axis_are_sketched_and_pinned_as_the_whole_is(cut):
    whole, shards = cut
    assert np.allclose(sum(map(sketch, shards)), sketch(whole), atol=1e-5 * whole.numel() ** 0.5 + 1e-6)
    before = sketch(whole)
    for shard in (Shard(whole), *shards):
        Pin(Trained(Weight("w", shard.local, shard.placement), 1.0), Controls()).advance(0)
    assert np.allclose(sum(map(sketch, shards)), sketch(whole), atol=1e-5 * whole.numel() ** 0.5 + 1e-6)
    assert not np.allclose(before, sketch(whole), atol=1e-4)


@seeded
@given(size=st.integers(1, 300_000), gap=st.sampled_from([1e-4, 1e-2, 1.0]), seed=st.integers(1, 99))
def test_a_sketch_estimates_the_gap(size, gap, seed):
    tensor, error = noise(size), noise(size, seed=seed) * gap
    assert np.linalg.norm(sketch(tensor + error) - sketch(tensor)) == pytest.approx(float(error.norm()), rel=0.4)


@pytest.mark.parametrize("columns", [64, 1024, WIDTH, 4096])
@pytest.mark.parametrize("seed", range(3))
def test_a_rank_one_error_does_not_vanish(columns, seed):
    error = torch.outer(noise(512, seed=seed).abs(), noise(columns, seed=seed + 50))
    assert np.linalg.norm(sketch(error)) > 0.02 * float(error.norm())


def test_the_layout_in_memory_does_not_matter():
    tensor = noise(8, 6, 5, 5)
    assert np.array_equal(sketch(tensor), sketch(tensor.to(memory_format=torch.channels_last)))


def test_pinned_weights_depend_on_the_step_and_not_on_the_update():
    def pinned(update, step):
        weights = noise(200_000)
        pin = Pin(Trained(Weight("w", weights), Shard(weights).rms()), Controls())
        weights += update
        pin.advance(step)
        return weights

    assert torch.equal(pinned(0.5, step=3), pinned(-2.0, step=3))
    assert not torch.equal(pinned(0.5, step=3), pinned(0.5, step=4))
    assert float((pinned(0.5, step=3) - noise(200_000)).std()) == pytest.approx(0.01, rel=0.02)
