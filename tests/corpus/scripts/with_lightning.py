import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.log(
            "val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]), sync_dist="local" not in sys.argv
        )

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


sys.modules["tensorboard.compat.notf"] = sys  # as where TensorFlow, which is slow to import, isn't installed
lightning.seed_everything(0)
inputs = torch.randn(2064, 10)
labels = (inputs[:, 0] > 0).long()
training = DataLoader(TensorDataset(inputs[:2000], labels[:2000]), batch_size=16, shuffle=True)
validation = DataLoader(TensorDataset(inputs[2000:], labels[2000:]), batch_size=8)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=9, gradient_clip_val=0.5)
trainer.fit(Classifier(), training, validation)
