"""Python's own loops and branches, under PyTorch's autograd."""

from functools import partial

import torch

from conformance.oracles import Oracle, autograd


def scan(w, x):
    h, ys = w, []
    for count, row in enumerate(x.flip(0), 1):
        h = torch.tanh(h * w + row)
        ys.insert(0, h * count)
    return torch.stack(ys) + h


def cond(w, x):
    return x * (x.sum() * w * w).sqrt() if x.sum() > 0 else x + (-x.sum() * w * w).log()


def vmap(w, x):
    return torch.stack([torch.cos(w @ row) * row for row in x])


def checkpoint(w, x):
    return torch.sin(2 * torch.sin(0.5 * x * w) * w)


def custom_vjp(w, x):
    product, scale = x * w, w.detach()
    product.register_hook(lambda g: g.clamp(-0.5, 0.5))
    return (product + (product.round() - product).detach()) * scale + w


def derivatives(fn, w, x):
    steps = []
    for sign in (1, -1):
        point = {"w": torch.tensor(w, requires_grad=True), "x": torch.tensor(sign * x)}
        y = fn(point["w"], point["x"].requires_grad_())
        (y * y).sum().backward()
        steps.append({"value": y.detach(), "grads": {name: p.grad for name, p in point.items()}})
    return steps


def oracle(name):
    source = f"plain Python under the autograd of {autograd.SOURCE}"
    return Oracle(source, partial(derivatives, globals()[name]))
