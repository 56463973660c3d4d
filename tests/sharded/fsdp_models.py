"""Small modules, and ways to put them under `fully_shard`, for tests and benchmarks."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

VOCABULARY, IGNORED = 11, -100


class Layer(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(width, 7), nn.Linear(7, width)
        self.drop = nn.Dropout(dropout)
        self.gain = nn.Parameter(torch.ones(1))  # of which the second rank has nothing

    def forward(self, x):
        return x + self.gain * self.down(self.drop(self.up(x).tanh()))


class Net(nn.Module):
    """A language model with tied embeddings and an unused layer. Most shards are uneven."""

    def __init__(self, dropout=0.0, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(VOCABULARY, 6), nn.Linear(6, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList(Layer(6, dropout) for _ in range(2))
        self.unused, self.reentrant = nn.Linear(3, 3), reentrant
        self.register_buffer("shift", torch.linspace(0, 1, 6))

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.shift.to(x.dtype)
        for layer in self.layers:
            recomputed = self.reentrant is not None and self.training
            x = checkpoint(layer, x, use_reentrant=self.reentrant) if recomputed else layer(x)
        return self.head(x) / 4


def llama(width=32, layers=2, vocabulary=67):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return LlamaForCausalLM(config).train()


def sharded(module, **options):
    """`module`, with each of its layers and then itself under `fully_shard`."""
    for part in list(module.modules()):
        if type(part).__name__.endswith("Layer"):
            fully_shard(part, **options)
    return fully_shard(module, **options)


def token_batches(sizes, vocabulary=VOCABULARY, length=5, seed=1):
    """Tokens and labels with these numbers of rows. Each row has its own number of labels."""
    generator, batches = torch.Generator().manual_seed(seed), []
    for rows in sizes:
        tokens, labels = torch.randint(vocabulary, (2, rows, length), generator=generator)
        ends = torch.randint(2, length + 1, (rows, 1), generator=generator)
        batches.append((tokens, labels.masked_fill(torch.arange(length) >= ends, IGNORED)))
    return batches
