"""Two published models, each written in the framework that it comes from and the one it goes to.

The weights are `timm/resnet18.a1_in1k` (Wightman et al., 2021) and `distilbert/distilgpt2`
(Hugging Face), both under the Apache 2.0 licence.
"""

import flax.linen as linen
import huggingface_hub
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import safetensors.torch
import torch
from keras import layers
from torch import nn

RESNET, GPT2 = "timm/resnet18.a1_in1k", "distilbert/distilgpt2"
GPT2_NAMES = {
    "transformer": "",
    "transformer.h.*": "block_*",
    "transformer.h.*.attn.c_attn": "block_*.attention",
    "transformer.h.*.attn.c_proj": "block_*.attention.out",
}
GPT2_ROLES = {"*.c_attn": "qkv"}
_WIDTHS = (64, 128, 256, 512)


def download(name):
    return huggingface_hub.hf_hub_download(name, "model.safetensors")


class TorchBlock(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = (
            nn.Conv2d(inputs, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        shortcut = [nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride > 1)])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class TorchResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for number, width in enumerate(_WIDTHS):
            blocks = TorchBlock(max(width // 2, 64), width), TorchBlock(width, width)
            self.add_module(f"layer{number + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x.permute(0, 3, 1, 2))).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def torch_resnet():
    model = TorchResNet()
    model.load_state_dict(safetensors.torch.load_file(download(RESNET)))
    return model


def keras_resnet(size):
    """The model, and the `names` for it."""

    def conv_norm(x, conv, norm, width, window, stride):
        x = layers.ZeroPadding2D(window // 2)(x)
        x = layers.Conv2D(width, window, stride, use_bias=False, name=conv)(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=norm)(x)

    inputs = keras.Input((size, size, 3))
    x = layers.ReLU()(conv_norm(inputs, "conv1", "bn1", 64, 7, 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for number, width in enumerate(_WIDTHS):
        for block in (0, 1):
            at, stride = f"stage{number + 1}_{block}_", width // x.shape[-1]
            y = layers.ReLU()(conv_norm(x, at + "conv1", at + "bn1", width, 3, stride))
            y = conv_norm(y, at + "conv2", at + "bn2", width, 3, 1)
            x = conv_norm(x, at + "skip0", at + "skip1", width, 1, stride) if stride > 1 else x
            x = layers.ReLU()(x + y)
    outputs = layers.Dense(1000, name="fc")(layers.GlobalAveragePooling2D()(x))
    names = {"layer*.*.*": "stage*_*_*", "layer*.*.downsample.*": "stage*_*_skip*"}
    return keras.Model(inputs, outputs), names


def torch_gpt2():
    """Without dropout, whose draws differ between frameworks, and with its optimizer."""
    import transformers

    model = transformers.GPT2LMHeadModel.from_pretrained(GPT2, dtype=torch.float32).eval()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, 1e-4, weight_decay=0.1, fused=True)
    return model, optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 2, 30)


def gpt2_optimizer():
    """The same optimizer in optax. An attention layer's biases have two axes there."""
    parts = [optax.linear_schedule(0, 1e-4, 2), optax.linear_schedule(1e-4, 0, 28)]

    def decayed(params):
        return jax.tree.map_with_path(lambda path, x: path[-1].key not in ("bias", "scale"), params)

    return optax.adamw(optax.join_schedules(parts, [2]), weight_decay=0.1, mask=decayed)


class FlaxBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        mask = linen.make_causal_mask(x[..., 0])
        attention = linen.MultiHeadDotProductAttention(12, name="attention")
        x = x + attention(linen.LayerNorm(1e-5, name="ln_1")(x), mask=mask)
        hidden = linen.Dense(3072, name="up")(linen.LayerNorm(1e-5, name="ln_2")(x))
        return x + linen.Dense(768, name="down")(linen.gelu(hidden))


class FlaxGPT2(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        words = linen.Embed(50257, 768, name="wte")
        x = words(tokens) + linen.Embed(1024, 768, name="wpe")(jnp.arange(tokens.shape[1]))
        for number in range(6):
            x = FlaxBlock(name=f"block_{number}")(x)
        return words.attend(linen.LayerNorm(1e-5, name="ln_f")(x))


def tokens(step):
    return np.random.default_rng(step).integers(250, 2000, (1, 16))
