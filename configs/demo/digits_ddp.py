"""Trains a small classifier on scikit-learn's handwritten digits with DistributedDataParallel.

Nothing here knows of instep. On its own: torchrun --nproc-per-node 2 digits_ddp.py
"""

import argparse
import csv
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

TRAINING_SAMPLES = 1536


def load_data():
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
    training = TensorDataset(images[:TRAINING_SAMPLES], labels[:TRAINING_SAMPLES])
    return training, images[TRAINING_SAMPLES:], labels[TRAINING_SAMPLES:]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=128, help="per rank")
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--log", default="digits.csv")
    args = parser.parse_args()

    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # full precision, as on a CPU
    else:
        device = torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)

    training, val_images, val_labels = load_data()
    sampler = DistributedSampler(training)
    loader = DataLoader(training, batch_size=args.batch_size, sampler=sampler)
    model = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 32, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.GELU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.LayerNorm(64 * 4 * 4),
        nn.Linear(64 * 4 * 4, 10),
    )
    model = DistributedDataParallel(model.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)

    history = []
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        model.eval()
        with torch.no_grad():
            predictions = model(val_images.to(device)).argmax(dim=1).cpu()
        accuracy = (predictions == val_labels).float().mean().item()
        history.append({"epoch": epoch, "val_accuracy": accuracy})
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: validation accuracy {accuracy:.3f}")

    if dist.get_rank() == 0:
        with open(args.log, "w", newline="") as file:
            writer = csv.DictWriter(file, ["epoch", "val_accuracy"])
            writer.writeheader()
            writer.writerows(history)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
