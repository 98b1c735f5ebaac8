"""The data and the model that this suite's scripts share."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

# 1,439 and 358 samples: the first divides by no rank count or batch size, so the last batches are uneven.
TRAINING_SAMPLES = 1439


def load_data():
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    whole = TensorDataset(torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order])
    return TensorDataset(*whole[:TRAINING_SAMPLES]), TensorDataset(*whole[TRAINING_SAMPLES:])


def make_network(width, dropout=0.0):
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, width, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(width, 2 * width, 3, padding=1),
        nn.GELU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.LayerNorm(32 * width),
        nn.Dropout(dropout),
        nn.Linear(32 * width, 10),
    )
