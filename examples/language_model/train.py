"""Fine-tune distilgpt2 under FSDP2, with the loss weighted by tokens. It needs `transformers`.

paceline run examples/language_model/train.py --nproc 2 --name lm    # Ctrl-C saves
paceline resume lm --nproc 3

The default text is that of Python's own `help()`. The result is registered as `distilgpt2-tuned`.
"""

import argparse
import os
import pydoc_data.topics
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import paceline
from paceline.pytorch import Loop

BASE = "distilbert/distilgpt2"
IGNORED = -100


def paragraphs(tokenizer, text: str, most_tokens: int) -> list[torch.Tensor]:
    texts = [" ".join(each.split()) for each in text.split("\n\n") if len(each.split()) > 3]
    rows = tokenizer(texts, truncation=True, max_length=most_tokens)["input_ids"]
    return [torch.tensor(row) for row in rows]


def padded(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--text", type=Path, help="a file with blank lines between paragraphs")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rows", type=int, default=6, help="in a step, over all ranks")
    parser.add_argument("--tokens", type=int, default=64, help="the most in a row")
    parser.add_argument("--ddp", action="store_true", help="in place of FSDP2")
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()

    loop = Loop(metric="loss")
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    model = loop.wrap_model(
        AutoModelForCausalLM.from_pretrained(BASE),
        shard=not options.ddp,
        precision="bfloat16" if options.bfloat16 else None,
        compile=options.compile,
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=5)

    topics = "\n\n".join(pydoc_data.topics.topics.values())
    rows = paragraphs(
        tokenizer, options.text.read_text() if options.text else topics, options.tokens
    )
    held_out = DataLoader(rows[:7], options.rows, collate_fn=padded)
    training = DataLoader(rows[7:], options.rows, shuffle=True, collate_fn=padded)

    def mean_loss(tokens: torch.Tensor) -> torch.Tensor:
        loop.set_batch_weight((tokens[:, 1:] != IGNORED).sum())
        return model(tokens.clamp(min=0), labels=tokens, use_cache=False).loss

    for _ in loop.epochs(steps=options.steps, keep=[optimizer, warm_up]):
        for tokens in loop.batches(training):
            (loss := mean_loss(tokens)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            warm_up.step()
            loop.log(loss=loss)
        loop.validate(held_out, lambda tokens: {"loss": mean_loss(tokens)})

    if (output := os.environ.get("PACELINE_OUTPUT")) and loop.distributed.rank == 0:
        model.config.save_pretrained(output)
        tokenizer.save_pretrained(output)
        print("registered", paceline.models.register("distilgpt2-tuned", files=[output]))


if __name__ == "__main__":
    main()
