"""A language model under DeepSpeed: directly, through Accelerate, or through the Transformers Trainer."""

import tempfile

import deepspeed
import torch
from common import WIDTH, WORDS, Block, options, sentences
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

parser = options(
    features="accelerate trainer bfloat16 global-batch groups frozen zero-init",
    faults="divided-twice clipped-in-vain times-world",
)
parser.add_argument("--stage", type=int, default=2)
args = parser.parse_args()
features, fault = args.features, args.fault
ACCUMULATION, MAX_NORM = 2, 0.25


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(WORDS, WIDTH), nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, inputs, labels):
        logits = self.head(self.blocks(self.embedding(inputs)))
        return {"loss": F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())}


config = {
    "train_micro_batch_size_per_gpu": args.batch_size,
    "zero_optimization": {"stage": args.stage},
    "gradient_clipping": 0 if "clipped-in-vain" in fault else MAX_NORM,
    "bf16": {"enabled": "bfloat16" in features},
}
if "global-batch" in features:  # one process then accumulates more
    config["train_batch_size"] = 4 * args.batch_size
else:
    config["gradient_accumulation_steps"] = ACCUMULATION
if args.stage == 3:
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 100
dataset = sentences(args.seed, count=192)
torch.manual_seed(args.seed)


def directly():
    deepspeed.init_distributed("nccl")
    with deepspeed.zero.Init(config_dict_or_path=config, enabled="zero-init" in features):
        model = Model()
    model.embedding.requires_grad_("frozen" not in features)
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    if "groups" in features:
        trained = [{"params": trained[::2], "weight_decay": 0.1}, {"params": trained[1::2], "lr": 3e-3}]
    settings = config | {"optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}}
    engine, _, loader, _ = deepspeed.initialize(
        model=model, model_parameters=trained, training_data=dataset, config=settings
    )
    for inputs, targets in loader:
        loss = engine(inputs.to(engine.device), targets.to(engine.device))["loss"]
        if "divided-twice" in fault:
            loss = loss / engine.gradient_accumulation_steps()
        engine.backward(loss * engine.world_size if "times-world" in fault else loss)
        if "clipped-in-vain" in fault:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        engine.step()


def with_accelerate():
    from accelerate import Accelerator, DeepSpeedPlugin

    plugin = DeepSpeedPlugin(hf_ds_config=config)
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=ACCUMULATION)
    model = Model()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters(), 1e-3), DataLoader(dataset, args.batch_size, shuffle=True)
    )
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            loss = model(inputs, targets)["loss"]
            accelerator.backward(loss / ACCUMULATION if "divided-twice" in fault else loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()


def with_the_trainer():
    from transformers import Trainer, TrainingArguments

    settings = TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=ACCUMULATION,
        max_grad_norm=MAX_NORM,
        num_train_epochs=1,
        deepspeed=config | {"gradient_clipping": "auto"},
        save_strategy="no",
        report_to=[],
    )
    Trainer(Model(), settings, train_dataset=[{"inputs": x, "labels": y} for x, y in dataset]).train()


(with_accelerate if "accelerate" in features else with_the_trainer if "trainer" in features else directly)()
