"""One unbroken loop around `torch.optim.AdamW`, with rows and noise from the written-out stream."""

import numpy as np
import torch

from conformance.oracles import Oracle, autograd
from conformance.oracles.random import draw, fold, seeded


def loop(params, data, lr, seed, batch_size, epochs, accumulate, validate):
    w, b = (torch.tensor(params[name], requires_grad=True) for name in "wb")
    x, y = torch.tensor(data["x"]), torch.tensor(data["y"])
    mask = torch.tensor(data["mask"]) if "mask" in data else torch.ones_like(y)
    optimizer = torch.optim.AdamW([w, b], lr, weight_decay=0.01)
    mean, history, step = torch.zeros_like(w), [], 0
    for epoch in range(epochs):
        order = draw(fold(seeded(seed), "rows", 0, epoch), "permutation", (len(x),))
        batches, squares = torch.tensor(order).split(batch_size), torch.zeros_like(y)
        for first in range(0, len(batches), accumulate):
            group = batches[first : first + accumulate]
            optimizer.zero_grad()
            for number, rows in enumerate(group, first):
                key = fold(seeded(seed), "noise", 0, epoch, number)
                noise = 0.5 + torch.tensor(draw(key, "uniform", (len(rows), 4), "float32"))
                hidden = torch.tanh(x[rows] * w + b)
                found = (hidden * noise - mean - y[rows]) ** 2
                ((found * mask[rows]).sum() / mask[torch.cat(group)].sum()).backward()
                mean = 0.75 * mean + 0.25 * hidden.detach().mean(0)
                squares[rows], step = found.detach(), step + 1
            optimizer.step()
        record = {"epoch": epoch + 1, "step": step, "skipped": 0, **scores("", squares, mask)}
        if validate:
            record |= scores("valid_", (torch.tanh(x * w + b).detach() - mean - y) ** 2, mask)
        history.append(record)
    return {"model": {"w": w, "b": b}, "buffers": {"mean": mean}, "history": history}


def scores(prefix, squares, mask):
    loss, worst = (squares * mask).sum() / mask.sum(), squares.amax(1).mean()
    return {f"{prefix}loss": loss.item(), f"{prefix}worst": worst.item()}


def runs(stops, elsewhere, **given):
    """However it is broken up, a run ends as the unbroken one, and takes no step twice."""
    run = loop(**given)
    steps = np.diff([0, *stops, run["history"][-1]["step"]]).tolist()
    parts = {"steps": steps, "status": ["interrupted"] * len(stops) + ["finished"]}
    return [run | parts if stops else run]


def oracle(name):
    # These traces are computed in float32.
    return Oracle(f"a direct loop in {autograd.SOURCE}", runs, 2e-6)
