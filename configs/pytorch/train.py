"""Trains on handwritten digits with DDP or FSDP2, evaluates exactly, and resumes from its checkpoint.

On its own: torchrun --nproc-per-node 2 train.py --checkpoint last.pt
"""

import argparse
import os

import torch
import torch.distributed as dist
from digits import load_data, make_network
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from instep import Evaluator, report

OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.02, momentum=0.9, nesterov=True),
    "adamw": lambda weights: torch.optim.AdamW(weights, lr=0.005),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, lr=0.001),
}


class UnpaddedSampler(DistributedSampler):
    """Repeats no sample, so in an epoch's last step some ranks have one sample more than others."""

    def __len__(self):
        return len(range(self.rank, len(self.dataset), self.num_replicas))

    def __iter__(self):
        return iter(list(super().__iter__())[: len(self)])


def parallelize(network, how, device):
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(network)
    try:
        from torch.distributed.fsdp import fully_shard
    except ImportError:  # before torch 2.6
        from torch.distributed._composable.fsdp import fully_shard

    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    fully_shard(network[3], mesh=mesh)
    return fully_shard(network, mesh=mesh)


def accuracy(model, loader, device):
    def score(images, labels):
        report({"accuracy": model(images).argmax(dim=1) == labels})

    return Evaluator(loader, score, device=device).evaluate()["accuracy"]


def train_epoch(model, loader, optimizer, device):
    for images, labels in loader:
        # Ranks average their gradients, so each divides its summed loss by the ranks' average count.
        count = torch.tensor(len(labels), device=device)
        dist.all_reduce(count)
        summed = nn.functional.cross_entropy(model(images.to(device)), labels.to(device), reduction="sum")
        optimizer.zero_grad()
        (summed * dist.get_world_size() / count).backward()
        optimizer.step()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--parallel", choices=["ddp", "fsdp2"], default="ddp")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32, help="per rank")
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--checkpoint", help="saved after each epoch, and resumed from if it exists (DDP only)")
    args = parser.parse_args()
    if args.checkpoint and args.parallel != "ddp":
        parser.error("--checkpoint needs --parallel ddp")

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)

    training, validation = load_data()
    sampler = UnpaddedSampler(training)
    loader = DataLoader(training, args.batch_size, sampler=sampler)
    val_loader = DataLoader(validation, 128, sampler=DistributedSampler(validation, shuffle=False))
    network = make_network(args.width, dropout=0.1).to(device)
    model = parallelize(network, args.parallel, device)
    optimizer = OPTIMIZERS[args.optimizer](model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    parts = {"model": network, "optimizer": optimizer, "scheduler": scheduler}

    done = 0
    if args.checkpoint and os.path.exists(args.checkpoint):
        saved = torch.load(args.checkpoint, map_location="cpu")
        done = saved["epochs"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(done, args.epochs):
        sampler.set_epoch(epoch)
        torch.manual_seed(epoch * dist.get_world_size() + dist.get_rank())  # for dropout; a restart needs no more
        train_epoch(model, loader, optimizer, device)
        scheduler.step()
        report({"val_accuracy": (score := accuracy(model, val_loader, device))})
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: validation accuracy {score:.3f}")
            if args.checkpoint:
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**state, "epochs": epoch + 1}, f"{args.checkpoint}.part")
                os.replace(f"{args.checkpoint}.part", args.checkpoint)

    if args.checkpoint:
        dist.barrier()
        reloaded = make_network(args.width).to(device)
        reloaded.load_state_dict(torch.load(args.checkpoint, map_location="cpu")["model"])
        report({"reloaded_accuracy": accuracy(reloaded, val_loader, device)})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
