"""One training, written twice: `one_device.py lightning` and `one_device.py loop`."""

import os
import sys

import torch
from digits import load_data, make_network
from torch import nn
from torch.utils.data import DataLoader

EPOCHS = 3
# Lightning adds about a millisecond to a step. That is fair only beside a step of tens of milliseconds.
# instep names a real GPU in this variable. Where the CPU stands in for one, torch.cuda says that it is available too.
WIDTH = 1024 if os.environ.get("CUDA_VISIBLE_DEVICES") else 128


def make_optimizer(network):
    return torch.optim.SGD(network.parameters(), lr=0.002, momentum=0.9)


def with_lightning(network, loader):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            images, labels = batch
            return nn.functional.cross_entropy(self.network(images), labels)

        def configure_optimizers(self):
            return make_optimizer(self.network)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(devices=1, max_epochs=EPOCHS, **quiet).fit(Classifier(), loader)


def by_hand(network, loader):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    optimizer = make_optimizer(network.to(device))
    for _ in range(EPOCHS):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(network(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True
    train = {"lightning": with_lightning, "loop": by_hand}[sys.argv[1]]
    train(make_network(WIDTH), DataLoader(load_data()[0], batch_size=128))
