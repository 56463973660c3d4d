"""Fine-tune a Hugging Face language model with LoRA, on a text file with one example a line.

    python lora.py examples.txt run
    torchrun --nproc-per-node 2 lora.py examples.txt run
    tensorboard --logdir run/logs

Stop it in any way and start it again: it goes on from its last checkpoint.
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import agnostic as ag
import agnostic_torch

BATCH_SIZE = 8  # of all ranks together


def loss(module, batch, ctx):
    tokens = (batch["labels"][:, 1:] != -100).sum()
    return module(**batch, use_cache=False).loss, ag.train.Aux(weight=tokens)


def loader(lines, tokenizer, world, shuffle):
    def collate(texts):
        texts = [text + tokenizer.eos_token for text in texts]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
        ids, mask = batch["input_ids"], batch["attention_mask"]
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}

    sampler = DistributedSampler(lines, world.world_size, world.rank, shuffle=shuffle)
    rows = max(BATCH_SIZE // world.world_size, 1)
    return StatefulDataLoader(lines, rows, sampler=sampler, collate_fn=collate)


def main(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--valid-every", type=int, default=50)
    args = parser.parse_args(arguments)

    world = ag.distributed.connect()  # the ranks of torchrun, or this process alone
    lines = [x for x in args.text.read_text(encoding="utf-8").splitlines() if x.strip()]
    held_out = min(len(lines) // 10, 200)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    module = peft.get_peft_model(base, config).train()
    model = agnostic_torch.trainable(module, loss)

    rate = ag.optim.schedules.Warmup(1e-3, 10)
    learner = ag.train.Learner(
        model.loss_fn,
        model.params,
        ag.optim.Clip(ag.optim.AdamW(rate), global_norm=1.0),
        model.buffers,  # with the frozen base model, which checkpoints store once
        directory=args.folder / "checkpoints",
        precision="bfloat16",
        devices=["gpu"] if torch.cuda.is_available() else None,
    )
    result = learner.fit(
        loader(lines[held_out:], tokenizer, world, shuffle=True),
        steps=args.steps,
        valid=loader(lines[:held_out], tokenizer, world, shuffle=False),
        valid_every=args.valid_every,
        resume=True,
        renderer=["auto", ag.train.TensorBoardRenderer(args.folder / "logs")],
    )

    model.assign(result.model, result.buffers)
    if world.rank == 0:
        module.save_pretrained(args.folder / "adapter")


if __name__ == "__main__":
    main()
