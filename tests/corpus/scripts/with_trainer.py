import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, attention_dropout=0.1, **sizes))
if "lora" in sys.argv:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]))


def example():
    tokens = torch.randint(64, (12,))
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(12) > torch.randint(2, 12, ()), -100)}


settings = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    gradient_accumulation_steps=2,
    num_train_epochs=3,
    eval_strategy="epoch",
    save_strategy="epoch",
    logging_steps=5,
    use_cpu=True,
    average_tokens_across_devices="mean-per-rank" not in sys.argv,
)
examples = [example() for _ in range(432)]
Trainer(model, settings, train_dataset=examples[:400], eval_dataset=examples[400:]).train()
