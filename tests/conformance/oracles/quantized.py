"""PyTorch's AdamW, with its moments rounded after each step by a search in a table of levels."""

import numpy as np
import torch

from conformance.oracles import Oracle, autograd


def mixed(x):
    for factor in (19541, 28111):
        x = (x * factor + 12347) % 32768
        x ^= x // 128
    return x


def rounded(values, top, power, step, slot):
    """A second moment, whose power is 4, is at least the first level unless it is zero."""
    result = []
    for start in range(0, len(values), 128):
        block = values[start : start + 128]
        levels = np.abs(block).max() * (np.arange(top + 1) / top) ** power
        for j, x in enumerate(block):
            k = min(np.searchsorted(levels, abs(x), side="right") - 1, top - 1)
            draw = (mixed(step) * (j + 128 * slot) + mixed(mixed(step))) % 32768 / 32768
            rises = (abs(x) - levels[k]) / (levels[k + 1] - levels[k]) > draw
            result.append(np.sign(x) * levels[max(k + rises, int(power == 4))])
    return result


def adamw(bits, params, grads):
    p = torch.tensor(params["w"])
    optimizer, steps = torch.optim.AdamW([p], lr=0.01, betas=(0.75, 0.9375)), []
    codes = {"exp_avg": (2 ** (bits - 1) - 1, 2), "exp_avg_sq": (min(2**bits - 1, 32767), 4)}
    for step, each in enumerate(grads, 1):
        p.grad = torch.tensor(each["w"])
        optimizer.step()
        for slot, (name, code) in enumerate(codes.items()):
            moment = optimizer.state[p][name].numpy().reshape(-1)
            moment[:] = rounded(moment, *code, step, slot)
        steps.append({"params": {"w": p.clone()}})
    return steps


def oracle(name):
    return Oracle(f"{autograd.SOURCE}'s AdamW, rounded by a table of levels", adamw)
