import math
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.distributed as dist

from instep import assert_on_all_ranks
from instep.metrics import convert_to_numpy, convert_to_tensor, gather, numpy_metric, sync, tensor_metric

Pair = namedtuple("Pair", "left right")


def test_without_a_process_group_nothing_changes():
    value = {"a": [torch.ones(2, requires_grad=True), 3]}
    assert sync(value, "mean") is value
    assert gather(value)[0] is value and len(gather(value)) == 1
    with pytest.raises(ValueError, match="'median'"):
        sync(1, "median")


def test_conversion_keeps_collections_and_leaves_text_alone():
    data = {"pair": Pair(1, np.arange(3.0)[::-1]), "rest": ["text", None, np.array(["a"]), np.float32(2)]}
    tensors = convert_to_tensor(data)
    assert tensors["pair"].left.dtype == torch.int64
    assert torch.equal(tensors["pair"].right, torch.tensor([2.0, 1.0, 0.0], dtype=torch.float64))
    assert tensors["rest"][:2] == ["text", None] and tensors["rest"][2] is data["rest"][2]
    arrays = convert_to_numpy((torch.ones(2, requires_grad=True), torch.ones(1, dtype=torch.bfloat16), 2.5))
    assert [(array.tolist(), array.dtype) for array in arrays] == [([1, 1], "f4"), ([1], "f4"), (2.5, "f8")]


def test_a_metric_converts_its_inputs_and_its_output():
    @tensor_metric
    def of_tensors(x, *, y):
        return x.sum().item() + y.item()

    @numpy_metric()
    def of_arrays(x):
        return {"rows": len(x["a"].astype(int))}

    assert torch.equal(of_tensors(np.ones(2), y=1), torch.tensor(3.0))
    assert torch.equal(of_arrays({"a": torch.ones(4)})["rows"], torch.tensor(4))
    assert of_arrays.__name__ == "of_arrays"


@pytest.mark.ranks(2, 3, cpu=True)
def test_sync_and_gather_across_ranks(ranks):
    rank = dist.get_rank()
    own = {"int": rank + 1, "nested": [torch.tensor([rank + 1.0]), Pair(np.array([rank + 1]), "text")]}
    own = dict(reversed(own.items())) if rank else own
    total = ranks * (ranks + 1) / 2
    for op, expected in {"sum": total, "mean": total / ranks, "avg": total / ranks, "min": 1, "max": ranks}.items():
        assert sync(own, op) == {"int": expected, "nested": [expected, (expected, "text")]}
    assert own["nested"][0] == rank + 1
    assert sync(torch.tensor(rank), "mean") == (ranks - 1) / 2
    assert sync(torch.tensor(True)) == ranks
    assert sync(2**60 + 1) == ranks * (2**60 + 1)
    assert sync(torch.tensor(60000.0, dtype=torch.float16), "mean") == 60000
    assert sync(torch.ones(2) if rank else 0).tolist() == [ranks - 1] * 2
    assert math.isnan(sync(math.nan if rank else 0.0, "max"))

    everyone = gather({"rows": torch.full((rank, 2), rank), "name": "r" * rank})
    assert [(each["rows"].tolist(), each["name"]) for each in everyone] == [
        ([[r, r]] * r, "r" * r) for r in range(ranks)
    ]

    with pytest.raises(ValueError, match="same keys"):
        sync({f"key{rank}": 1})
    with pytest.raises(ValueError, match="Use gather"):
        sync(torch.ones(rank + 1))

    samples = torch.arange(21.0)
    assert tensor_metric(torch.sum)(samples[rank::ranks].numpy()) == samples.sum()
    assert numpy_metric(op="max")(np.max)(samples[rank::ranks]) == 20

    assert_on_all_ranks(rank < ranks)
    with pytest.raises(AssertionError, match=f"Failed on 1 of {ranks} ranks:\n  rank 1: odd one"):
        assert_on_all_ranks(rank != 1, "odd one")
    with pytest.raises(AssertionError, match="rank 0: ZeroDivisionError"):
        assert_on_all_ranks(lambda: 1 / rank)


@pytest.mark.slow
def test_sync_needs_no_numpy(tmp_path):
    (tmp_path / "both.py").write_text(
        """import sys
sys.modules["numpy"] = None
import torch, torch.distributed as dist
from instep.metrics import sync
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
print(sync([torch.tensor(2), 3]))
dist.barrier()"""
    )
    command = [sys.executable, tmp_path / "both.py"]
    both = [subprocess.Popen([*command, rank, tmp_path / "store"], stdout=subprocess.PIPE, text=True) for rank in "01"]
    assert [process.communicate(timeout=300)[0] for process in both] == ["[tensor(4), 6]\n"] * 2
