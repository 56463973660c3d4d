"""The manual's four models in `torch.nn`. Each is sized by our parameters, and returns its loss."""

import re

import torch
import torch.nn.functional as F
from torch import nn

import agnostic as ag


def linear(p):
    return nn.Linear(*p["weight"].shape[::-1])


def embedding(p):
    return nn.Embedding(*p["weight"].shape)


class ConvNet(nn.Module):
    def __init__(self, p):
        super().__init__()
        channels = len(p["conv1"]["bias"])
        self.conv1 = nn.Conv2d(1, channels, 3, padding=1)
        self.conv2 = nn.Conv2d(channels, 2 * channels, 3, padding=1)
        self.hidden, self.head = linear(p["hidden"]), linear(p["head"])

    def forward(self, batch):
        x, labels = batch
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return F.cross_entropy(self.head(F.relu(self.hidden(x.flatten(1)))), labels)


class Block(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.qkv, self.out, self.up, self.down = (
            linear(p[x]) for x in ("qkv", "out", "up", "down")
        )
        self.norm1, self.norm2 = (nn.LayerNorm(self.out.out_features) for _ in range(2))

    def forward(self, x):
        qkv = self.qkv(self.norm1(x)).split(x.shape[2], dim=2)
        q, k, v = (a.view(*x.shape[:2], 4, -1).transpose(1, 2) for a in qkv)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.tokens, self.positions = embedding(p["tokens"]), embedding(p["positions"])
        self.blocks = nn.Sequential(*map(Block, p["blocks"]))
        self.norm, self.head = nn.LayerNorm(self.tokens.embedding_dim), linear(p["head"])

    def forward(self, batch):
        tokens, targets = batch
        x = self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


class LSTM(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.tokens, self.head = embedding(p["tokens"]), linear(p["head"])
        self.lstm = nn.LSTM(self.tokens.embedding_dim, self.head.in_features, batch_first=True)

    def forward(self, batch):
        tokens, targets = batch
        x, _ = self.lstm(self.tokens(tokens))
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


class VAE(nn.Module):
    def __init__(self, p):
        super().__init__()
        for name, layer in p.items():
            self.add_module(name, linear(layer))

    def forward(self, x, noise=None):
        h = F.relu(self.encoder(x))
        mean, log_var = self.mean(h), self.log_var(h)
        z = mean + torch.exp(0.5 * log_var) * (torch.randn_like(mean) if noise is None else noise)
        logits = self.head(F.relu(self.decoder(z)))
        error = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
        return (error + 0.5 * torch.sum(mean**2 + log_var.exp() - 1 - log_var)) / len(x)


MODELS = {"convnet": ConvNet, "gpt": GPT, "lstm": LSTM, "vae": VAE}


def converted(batch):
    """NumPy's arrays as the models take them."""
    return ag.tree.map(
        lambda x: torch.tensor(x if x.dtype.kind == "f" else x.astype("int64")), batch
    )


def steps(name, params, lr):
    """Training steps by title. Each is `step(batch, *noise)`, and gives the loss before it."""
    model, weights = MODELS[name](params), ag.tree.to_paths(converted(params))
    model.load_state_dict({re.sub(r"\[(\d+)\]", r".\1", path): x for path, x in weights.items()})
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)

    def step(*inputs):
        optimizer.zero_grad()
        loss = model(*inputs)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return {"torch.nn": step}
