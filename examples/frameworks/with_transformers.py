"""A Hugging Face Trainer that imports nothing of ours: `paceline run with_transformers.py`."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

folder = f"{os.environ.get('PACELINE_OUTPUT', '.')}/checkpoints"
counting = [torch.arange(start, start + 8) % 32 for start in range(256)]
arguments = TrainingArguments(
    folder,
    max_steps=200,
    learning_rate=1e-2,
    save_steps=20,
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
    report_to=[],
)
config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
trainer = Trainer(
    GPT2LMHeadModel(config),
    arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row in counting],
)
os.makedirs(folder, exist_ok=True)  # noqa: PTH103
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
print(f"step {trainer.state.global_step} on {arguments.world_size} ranks")
