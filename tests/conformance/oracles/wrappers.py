"""Each wrapper done by hand, around PyTorch's optimizers and with its clipping functions."""

from functools import partial

import ml_dtypes
import numpy as np
import torch
from torch.nn.utils import clip_grad_norm_

from conformance.oracles import Oracle, autograd

ADAMW = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0.1)
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.5)


def given(params, grads):
    for name, p in params.items():
        p.grad = None if grads[name] is None else torch.tensor(grads[name])


def clip_global(params, grads):
    optimizer, shared = ADAMW(params.values()), {"count": 0, "skipped": 0, "skipped_in_a_row": 0}
    for each in grads:
        given(params, each)
        if clip_grad_norm_(params.values(), 1.0).isfinite():
            optimizer.step()
            shared |= {"count": shared["count"] + 1, "skipped_in_a_row": 0}
        else:
            shared |= {name: shared[name] + 1 for name in ("skipped", "skipped_in_a_row")}
        yield {"shared": dict(shared)}


def missing_gradient(params, grads, make=ADAMW):
    optimizer = make(params.values())
    for each in grads:
        given(params, each)
        optimizer.step()
        yield {}


plain_sgd = partial(missing_gradient, make=SGD)


def clip_each(params, grads):
    def clipped(g):
        g = g.clip(-0.5, 0.5)
        return g * min(1, 0.55 / np.linalg.norm(g))

    return plain_sgd(params, [{name: clipped(g) for name, g in each.items()} for each in grads])


def accumulate(params, grads, inputs):
    optimizer, group, weights = SGD(params.values()), [], []
    for each, options in zip(grads, inputs, strict=True):
        group, weights = [*group, each], [*weights, options["weight"]]
        if len(group) == 4 or options["last"]:
            given(params, {x: np.average([g[x] for g in group], 0, weights) for x in params})
            optimizer.step()
            group, weights = [], []
        yield {}


def lookahead(params, grads):
    slow = {name: p.clone() for name, p in params.items()}
    for t, _ in enumerate(plain_sgd(params, grads), 1):
        for name, p in params.items() if t % 3 == 0 else ():
            p.copy_(slow[name].lerp_(p, 0.4))
        yield {}


def average(params, grads):
    mean = {}
    for t, _ in enumerate(plain_sgd(params, grads), 1):
        mean = {x: p.clone() if t <= 3 else 0.75 * mean[x] + 0.25 * p for x, p in params.items()}
        yield {"evaluated": mean}


def groups(params, grads):
    makers = {"w": SGD, "b": partial(SGD, lr=0.2), "own": ADAMW}
    runs = [missing_gradient({name: params[name]}, grads, make) for name, make in makers.items()]
    return ({} for _ in zip(*runs, strict=True))


def composite(params, grads):
    copies = [{name: p.clone() for name, p in params.items()} for _ in range(2)]
    for _ in zip(plain_sgd(copies[0], grads), missing_gradient(copies[1], grads), strict=True):
        for name, p in params.items():
            p += 0.25 * (copies[0][name] - p) + 1.5 * (copies[1][name] - p)
            for each in copies:
                each[name].copy_(p)
        yield {}


def half_precision(lr, steps):
    """The exact point, rounded once."""
    dtypes = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
    return [
        {name: {"dtype": name, "value": float(cast(1 - t * lr))} for name, cast in dtypes.items()}
        for t in range(1, steps + 1)
    ]


def traced(steps, params, **given):
    params = {name: torch.tensor(x) for name, x in params.items()}
    return [
        {"params": {name: p.clone() for name, p in params.items()}, **more}
        for more in steps(params, **given)
    ]


def oracle(name):
    if name == "half-precision":
        return Oracle("exact arithmetic, rounded once", half_precision)
    runs = (
        clip_global,
        clip_each,
        accumulate,
        lookahead,
        average,
        groups,
        composite,
        missing_gradient,
    )
    (steps,) = [run for run in runs if run.__name__ == name.replace("-", "_")]
    return Oracle(f"a direct loop around {autograd.SOURCE}'s optimizers", partial(traced, steps))
