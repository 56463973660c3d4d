"""The two models of `bench_export.py`, as `transformers` has them, and their eager step."""

import numpy as np
import torch
import transformers
from export_sizes import CLASSES, HEADS, HIDDEN, KV_HEADS, LAYERS, WIDTH, WIDTHS, WORDS


def model(name):
    torch.manual_seed(0)
    if name == "llama":
        config = transformers.LlamaConfig(
            vocab_size=WORDS,
            hidden_size=WIDTH,
            intermediate_size=HIDDEN,
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            use_cache=False,
        )
        return transformers.LlamaForCausalLM(config).train()
    config = transformers.ResNetConfig(
        embedding_size=WIDTHS[0],
        hidden_sizes=list(WIDTHS),
        depths=[2] * len(WIDTHS),
        layer_type="basic",
        num_labels=CLASSES,
    )
    return transformers.ResNetForImageClassification(config).train()


def converted(batch):
    return [torch.tensor(x if x.dtype.kind == "f" else x.astype(np.int64)) for x in batch]


def steps(name, weights, lr):
    """Training steps by title. Each is `step(inputs, labels)`, and gives the loss before it."""
    module = model(name)
    module.load_state_dict({k: torch.tensor(x) for k, x in weights.items()}, strict=False)
    optimizer = torch.optim.AdamW(module.parameters(), lr, fused=True)

    def step(x, labels):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(x).logits.flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return {"PyTorch": step}
