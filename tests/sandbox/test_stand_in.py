import pytest

JOIN = """
import os, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
assert torch.cuda.is_available() and dist.is_nccl_available() and torch.cuda.device_count() == 2
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device(rank))
"""


def controls(training):
    assert training.ok, training.message + training.log
    return [control.value for control in training.traces[0].facts.controls]


def test_a_script_written_for_cuda_runs_on_cpu_ranks(train):
    training = train(
        JOIN
        + """
assert torch.cuda.current_device() == rank and torch.accelerator.current_accelerator().type == "cuda"
print(torch.cuda.get_device_name(), torch.cuda.get_device_properties(rank).total_memory, torch.cuda.memory_allocated())
device = torch.device(f"cuda:{rank}")
assert isinstance(device, torch.device) and isinstance(torch.device(rank), torch.device)
model = nn.Sequential(nn.Linear(4, 4, device="cuda"), nn.Linear(4, 1)).cuda(rank).to(rank).to(device=device)
model = DDP(model, device_ids=[rank], output_device=rank)
optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
scaler = torch.cuda.amp.GradScaler(init_scale=4.0)
rows = torch.randn(8, 4, device=device, generator=torch.Generator("cuda").manual_seed(rank))
stream, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
for x in torch.utils.data.DataLoader(rows, batch_size=4, pin_memory=True, shuffle=True, generator=torch.Generator()):
    with torch.cuda.stream(stream), torch.cuda.device(rank), torch.cuda.nvtx.range("copy"):
        x = x.pin_memory().cuda(non_blocking=True).type("torch.cuda.FloatTensor") + torch.cuda.FloatTensor([0])
    torch.cuda.current_stream().wait_stream(stream)
    with torch.autocast("cuda"):
        loss = model(x).mean()
    assert loss.dtype == torch.float16 and scaler.is_enabled()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
end.record()
torch.cuda.synchronize()
assert start.elapsed_time(end) >= 0
mean = torch.tensor(float(rank), device=rank)
dist.all_reduce(mean, dist.ReduceOp.AVG, dist.new_group(backend="nccl"))
assert mean == 0.5
tripled = torch.tensor(rank + 1.0, device=rank)
dist.all_reduce(tripled, op=dist._make_nccl_premul_sum(3.0))
assert tripled == 9
stacked = torch.empty(2, 3, device="cuda")
dist.all_gather_into_tensor(stacked, torch.full((3,), float(rank)))
assert stacked[:, 0].tolist() == [0, 1]
with torch.random.fork_rng(devices=[rank]):
    torch.cuda.manual_seed_all(0)
torch.save(mean, f"{rank}.pt")
dist.barrier(device_ids=[rank])
for where in (device, "cuda", {"cpu": f"cuda:{rank}"}, lambda storage, _: storage.cuda(rank)):
    assert torch.load("0.pt", map_location=where) == 0.5
with torch.device("meta"):
    assert torch.zeros(1).is_meta
with torch.device("cuda"):
    assert torch.zeros(1) == 0

@torch.jit.script
def scripted(x: torch.Tensor, device: torch.device):
    return (x + torch.ones(1, device=device)).to(torch.float64)
assert scripted(mean, mean.device) == 1.5
"""
    )
    assert set(controls(training)) == {"the CPU stands in for CUDA", "gloo stands in for NCCL"}
    assert [len(trace.steps) for trace in training.traces] == [2, 2]


def test_sync_batch_norm_equals_batch_norm_on_the_joined_batch(train):
    training = train(
        JOIN
        + """
torch.manual_seed(0)
whole = (torch.randn(7, 3, 5) * 3 + 10).requires_grad_()
target = torch.randn(7, 3, 5)
mine = slice(0, 2) if rank == 0 else slice(2, 7)
plain, part = nn.BatchNorm1d(3), whole[mine].detach().requires_grad_()
synced = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(3)).cuda(), device_ids=[rank])
expected = plain(whole)
(expected * target).sum().backward()
nn.functional.batch_norm = None
found = synced(part)
(found * target[mine]).sum().backward()
torch.testing.assert_close(found, expected[mine])
torch.testing.assert_close(part.grad, whole.grad[mine])
torch.testing.assert_close(2 * synced.module.weight.grad, plain.weight.grad)
torch.testing.assert_close(synced.module.state_dict(), plain.state_dict())
"""
    )
    assert "SyncBatchNorm on gloo" in controls(training)


@pytest.mark.slow
def test_ignite_gets_gloo_for_nccl(train):
    training = train(
        """
import ignite.distributed as idist
with idist.Parallel(backend="nccl") as parallel:
    parallel.run(lambda rank: print("sum", idist.all_reduce(1), idist.backend()))
"""
    )
    assert "sum 2 gloo" in training.files.log(0).read_text(), training.log


def test_what_has_no_stand_in_is_named(train):
    training = train("import torch\ngraph = torch.cuda.CUDAGraph()", ranks=1)
    assert training.status == "crashed"
    assert "torch.cuda.CUDAGraph needs a real GPU" in training.log and "train.py:2: graph =" in training.log


@pytest.mark.slow
def test_fsdp_on_a_cuda_mesh_and_torch_compile(train):
    training = train(
        JOIN
        + """
from torch.distributed.fsdp import fully_shard
model = fully_shard(nn.Linear(4, 4).cuda(), mesh=dist.device_mesh.init_device_mesh("cuda", (2,)))
model(torch.ones(2, 4, device="cuda")).sum().backward()
torch.optim.SGD(model.parameters()).step()

@torch.compile(fullgraph=True)
def compiled(x):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        square = x[None] @ torch.eye(3, device=torch.device(x.device.type))
    shift = torch.arange(3, device="cuda") + torch.zeros_like(x).to("cuda").cuda() + x.new_ones(3, device=x.device)
    return square, shift.type(torch.int64) + torch.tensor(1, device=torch.device("cuda"))
for _ in range(12):
    square, shift = compiled(torch.ones(3))
assert shift.tolist() == [2, 3, 4] and square.dtype == torch.bfloat16
assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
"""
    )
    assert controls(training)
