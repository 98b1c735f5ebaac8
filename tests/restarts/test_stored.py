from types import SimpleNamespace

import pytest
import torch

from instep.probe.torch.placements import Placement, Shard
from instep.probe.torch.restarts.rank_files import joined
from instep.probe.torch.restarts.stored import Incomplete, Stored, Unknown, cut

WHOLE = torch.arange(48.0).view(8, 6)


@pytest.mark.parametrize(
    ("placement", "expected", "elements_read"),
    [
        (Placement((8, 6), (((2, 4),), ((0, 6),))), WHOLE[2:4], 12),
        (Placement((8, 6), (((0, 8),), ((3, 6),))), WHOLE[:, 3:], 24),
        (Placement((8, 6), (((0, 1), (4, 5)), ((0, 2),))), WHOLE[[0, 4], :2], 10),
        (Placement.flat((8, 6), first=10), WHOLE.flatten()[10:19], 18),
        (Placement.flat((8, 6)), WHOLE.flatten()[:0], 0),
    ],
)
def test_only_the_box_around_a_shard_is_read(placement, expected, elements_read):
    sizes = []

    def read(box):
        sizes.append(WHOLE[box].numel())
        return WHOLE[box]

    own = Shard(torch.zeros_like(expected), placement)
    assert torch.equal(cut(Stored(WHOLE.shape, 4, read), own), expected)
    assert torch.equal(cut(WHOLE, own), expected)
    assert sum(sizes) == elements_read


def file_of(rank, step):
    """As one with a ShardedTensor is unpickled."""
    shard = SimpleNamespace(tensor=WHOLE.chunk(2)[rank] * step, metadata=SimpleNamespace(shard_offsets=[4 * rank, 0]))
    tensor = torch.empty(0)
    tensor._local_shards, tensor._metadata = [shard], SimpleNamespace(size=WHOLE.shape)
    return {"weight": tensor}


def test_the_ranks_files_are_joined_step_by_step():
    files = {f"/run7/{step}/rank{rank}.pt": file_of(rank, step) for step in (1, 2) for rank in range(2)}
    found = {file: content["weight"].whole().tolist() for file, content in joined(files, are_all=True).items()}
    assert found == {f"/run7/{step}/rank0.pt": (WHOLE * step).tolist() for step in (1, 2)}


@pytest.mark.parametrize(
    ("names", "are_all", "error"), [(["0.pt"], True, Incomplete), (["0.pt"], False, Unknown), ("ab", True, Unknown)]
)
def test_a_shard_is_missing_only_if_no_file_can_hold_it(names, are_all, error):
    files = joined({name: file_of(rank, 1) for rank, name in enumerate(names)}, are_all=are_all)
    with pytest.raises(error):
        files[names[0]]["weight"].whole()
