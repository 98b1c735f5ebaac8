"""Healthy trainings that leave their checkpoints to a library: with_libraries.py LIBRARY FOLDER."""

import glob
import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

library, folder = sys.argv[1:]
torch.manual_seed(0)
data = TensorDataset(torch.randn(32, 6), torch.randint(3, (32,)))
net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(), nn.Linear(16, 3))

if library == "lightning":
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]

    latest = max(glob.glob(f"{folder}/**/*.ckpt", recursive=True), key=os.path.getctime, default=None)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=3, default_root_dir=folder, logger=False)
    trainer.fit(Task(), DataLoader(data, 4, shuffle=True), ckpt_path=latest)

elif library == "trainer":
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2))
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(20, (32, 8))]
    options = {"per_device_train_batch_size": 4, "save_steps": 3, "save_total_limit": 2, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **options)
    resume = bool(glob.glob(f"{folder}/checkpoint-*"))
    transformers.Trainer(model, arguments, train_dataset=texts).train(resume_from_checkpoint=resume)

else:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    fully_shard(net)
    optimizer, sampler = torch.optim.Adam(net.parameters(), 0.01), DistributedSampler(data)

    def state(epoch):
        return dict(zip(["model", "optimizer", "epoch"], [*get_state_dict(net, optimizer), epoch], strict=True))

    saved = {"epoch": 0}
    if os.path.exists(f"{folder}/last"):
        dcp.load(saved := state(0), checkpoint_id=f"{folder}/last")
        set_state_dict(net, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    for epoch in range(saved["epoch"], 3):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(data, 4, sampler=sampler):
            nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        dcp.save(state(epoch + 1), checkpoint_id=f"{folder}/last")
    torch.distributed.destroy_process_group()
