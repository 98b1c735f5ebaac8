import copy
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from instep import Evaluator, Reporter, report
from instep.metrics import sync


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)).double()

    def forward(self, x, y):
        loss = (self.layers(x)[:, 0] - y).square().mean()
        report({"loss": loss}, self)
        return loss


def samples(count):
    generator = torch.Generator().manual_seed(count)
    return TensorDataset(*(torch.randn(count, *shape, generator=generator).double() for shape in [(3,), ()]))


def on_one_process(model, data):
    return {"main/loss": pytest.approx(copy.deepcopy(model).eval()(*data.tensors).item(), rel=1e-12)}


@pytest.mark.parametrize(
    ("shape", "converter"),
    [
        (lambda x, y: (x, y), None),
        (lambda x, y: {"y": y, "x": x}, None),
        (lambda x, y: (y, x), lambda batch: batch[::-1]),
        (lambda x, y: (y, x), lambda batch, device: [part.to(device) for part in batch[::-1]]),
    ],
)
def test_batches_are_weighted_by_their_samples(shape, converter):
    model, data = Model(), samples(21)
    batches = [shape(*data[rows]) for rows in (slice(0, 20), slice(20, 20), slice(20, 21))]
    assert Evaluator(batches, model, converter, "cpu").evaluate() == on_one_process(model, data)


def test_a_function_evaluates_its_models_without_gradients_and_each_mode_comes_back():
    model = Model()
    model.layers[1].eval()

    def target(x):
        assert not torch.is_grad_enabled() and not model.layers[2].training
        report({"rows": torch.arange(len(x)), "device": x.is_meta}, model.layers[0])

    means = Evaluator([torch.ones(3), torch.ones(1)], target, device="meta").evaluate()
    assert means == {"main/layers.0/rows": 0.75, "main/layers.0/device": 1}
    assert [layer.training for layer in model.layers] == [True, False, True, True]


def test_only_calling_it_reports_to_the_caller():
    model, data = Model(), samples(5)
    expected = on_one_process(model, data)["main/loss"]
    evaluator = Evaluator(DataLoader(data, 2, drop_last=True), model, name="val")
    with Reporter() as reporter:
        evaluator.evaluate()
        assert reporter.observation == {}
        assert evaluator() == reporter.observation == {"val/main/loss": expected}


def test_iterators_are_closed_and_the_mode_restored_after_an_error():
    model, wrong = Model(), TensorDataset(torch.ones(8, 5), torch.ones(8))
    stream = (batch for batch in DataLoader(wrong, 2))
    for batches in (stream, DataLoader(wrong, 2, num_workers=1, persistent_workers=True)):
        with pytest.raises(RuntimeError):
            Evaluator(batches, model).evaluate()
    assert model.training and stream.gi_frame is None and not multiprocessing.active_children()
    with pytest.warns(UserWarning, match="no result"):
        assert Evaluator(stream, model).evaluate() == {}


class Contiguous(DistributedSampler):
    def __iter__(self):
        padded = [index % len(self.dataset) for index in range(self.total_size)]
        return iter(padded[self.rank * self.num_samples :][: self.num_samples])


def shards_of(data):
    own = Subset(data, range(dist.get_rank(), len(data), dist.get_world_size()))
    yield DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))
    yield DataLoader(data, 5, sampler=DistributedSampler(data, shuffle=True))
    yield DataLoader(data, 4, sampler=DistributedSampler(data, drop_last=True), drop_last=True)
    yield DataLoader(data, 2, sampler=Contiguous(data))
    yield DataLoader(data, 4)
    yield DataLoader(own, 5)
    yield list(DataLoader(own, 5))
    yield [data[:]] if dist.get_rank() == 1 else []


@pytest.mark.ranks(2, 3, cpu=True)
def test_any_sharding_gives_the_single_process_result(ranks):
    model = Model()
    wrapped = nn.parallel.DistributedDataParallel(model)
    for count in (21, 2):
        data = samples(count)
        for batches in shards_of(data):
            wrapped(*samples(4 + dist.get_rank()).tensors).backward()  # leaves each rank its own statistics
            result = Evaluator(batches, wrapped).evaluate()
            assert result == on_one_process(model, data)

    data = samples(21)
    padded = next(shards_of(data))
    assert Evaluator(padded, lambda x, y: wrapped(x, y)).evaluate() == on_one_process(model, data)
    synced = Evaluator(padded, lambda x, y: report({"y": sync(y.mean(), "mean")})).evaluate()
    assert synced == {"y": pytest.approx(data.tensors[1].mean().item())}
    with pytest.raises(TypeError, match="not iter"):
        Evaluator(iter(padded), model).evaluate()
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        Evaluator(padded, lambda x, y: 1 / dist.get_rank()).evaluate()


@pytest.mark.slow
@pytest.mark.ranks(3, cpu=True)
def test_a_sharded_model_and_accelerates_loader():
    from accelerate.data_loader import prepare_data_loader
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = Model(), init_device_mesh("cpu", (3,))
    sharded = copy.deepcopy(model)
    fully_shard(sharded.layers[0], mesh=mesh)
    fully_shard(sharded, mesh=mesh)
    for data in (samples(22), samples(2)):
        prepared = prepare_data_loader(DataLoader(data, 4), num_processes=3, process_index=dist.get_rank())
        for batches in (*shards_of(data), prepared):
            assert Evaluator(batches, sharded).evaluate() == on_one_process(model, data)
