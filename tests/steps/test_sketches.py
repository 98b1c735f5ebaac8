import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from instep.probe.torch.adapter.weights import Trained
from instep.probe.torch.controls.pins import Pin
from instep.probe.torch.sketches import WIDTH, Shard, Sketcher, rms, sketch_all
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
    sketcher = Sketcher()
    sketcher.open("w", whole.device)
    for shard in (Shard(whole[:at]), Shard(whole[at:], offset=at)):
        for start, end in shard.spans():
            sketcher.add_span("w", shard.local[start:end], shard.offset + start, 1.0)
    assert np.allclose(sketcher.values()["w"], sketch(whole), atol=1e-5 * size**0.5 + 1e-6)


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
        pin = Pin(Trained("w", weights, rms(weights)), Controls())
        weights += update
        pin.advance(step)
        return weights

    assert torch.equal(pinned(0.5, step=3), pinned(-2.0, step=3))
    assert not torch.equal(pinned(0.5, step=3), pinned(0.5, step=4))
    assert float((pinned(0.5, step=3) - noise(200_000)).std()) == pytest.approx(0.01, rel=0.02)
