"""The trainers as one dense PyTorch loop, with its own AdamW and clipping."""

import numpy as np
import scipy
import torch
from torch.utils._pytree import tree_leaves, tree_map

from conformance.oracles import Oracle, autograd, likelihoods, random


def forward(params, number, level, rows, weights, smoothing, key=None):
    """The log-likelihood and the KL divergence of each of `rows`."""
    encoder, null = params["encoder"], None
    x = torch.tensor(level["input"][rows])
    if level["null"]:
        null = torch.tensor(level["null"][0][level["null"][1][rows]])
        x = x / null.clamp(min=0.1)
    hidden = torch.nn.functional.normalize(x.log1p()) @ encoder["inputs"][0] + encoder["bias"]
    hidden = (hidden + hidden.hypot(hidden.new_tensor(0.1))) / 2
    output = hidden @ encoder["output"] + encoder["output_bias"]
    mean, log_variance = output.clamp(-8, 8).chunk(2, 1)
    kl = (log_variance.exp() - 1 + mean**2 - log_variance).sum(1) / 2
    if key is not None:
        noise = torch.tensor(random.draw(key, "normal", tuple(mean.shape)))
        mean = mean + (log_variance / 2).exp() * noise
    own, llik = params["decoders"][number], 0
    decoders = zip(level["targets"], own if weights else [own], weights or [1], strict=True)
    for (name, y), decoder, weight in decoders:
        y = torch.tensor(y[rows])
        entries = likelihoods.decoded(name, decoder, mean.log_softmax(1), y, null, smoothing)
        llik = llik + weight * entries.sum(1)
    return llik, kl


def batches(settings, number, epoch, n):
    """The rows of each batch, and the key of its noise."""
    seed, size = random.seeded(settings["seed"]), settings["minibatch_size"]
    key = random.fold(seed, "rows", number, epoch)
    if settings["bootstrap"]:
        order = (n * random.draw(key, "uniform", -(-n // size) * size)).astype(int)
    else:
        order = random.draw(key, "permutation", n)
    for at, start in enumerate(range(0, n, size)):
        yield order[start : start + size], random.fold(seed, "noise", number, epoch, at)


def trainer(levels, params, settings, weights=None, anchors=None):
    params = tree_map(lambda x: torch.tensor(x, requires_grad=True), params)
    leaves, smoothing = tree_leaves(params), settings["topic_smoothing"]
    optimizer = torch.optim.AdamW(
        leaves, settings["learning_rate"], weight_decay=settings["weight_decay"]
    )
    scores = {"llik": [], "kl": []}
    for epoch in range(settings["epochs"]):
        totals = np.zeros(4)
        for number, level in enumerate(levels):
            for rows, key in batches(settings, number, epoch, len(level["input"])):
                llik, kl = forward(params, number, level, rows, weights, smoothing, key)
                loss, last = (kl - llik).mean(), params["decoders"][-1]
                for topic, markers in anchors.items() if anchors and level is levels[-1] else ():
                    loss -= (
                        2 * (last["weight"] + last["bias"]).log_softmax(1)[topic, markers].mean()
                    )
                optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(leaves, settings["grad_clip"])
                optimizer.step()
                counts = sum(size(name, y[rows]) for name, y in level["targets"])
                totals += llik.sum().item(), counts, kl.sum().item(), len(rows)
        scores["llik"].append(totals[0] / totals[1])
        scores["kl"].append(totals[2] / totals[3])
    return [{**scores, "params": params}]


def size(likelihood, y):
    """What a target adds to the total count. Each entry of a continuous one counts once."""
    return y.size if likelihood == "gaussian" else y.sum()


def level_llik(levels, params):
    params = tree_map(torch.tensor, params)
    lliks = [forward(params, at, x, slice(None), None, 0.01)[0] for at, x in enumerate(levels)]
    return [{"llik": [x.mean().item() for x in lliks]}]


def planted(counts, n_topics, top):
    topics = sorted({" ".join(map(str, np.flatnonzero(x))) for x in counts if (x > 0).sum() == top})
    return [{"llik over NumPy's": [1.0] * 12, "score over NumPy's": 1.0, "topics": topics}]


def oracle(name):
    if name in likelihoods.SCIPY:
        # The library adds 1e-8 inside its logarithms, which the distributions do not.
        source = f"the distributions of SciPy {scipy.__version__} and {autograd.SOURCE}"
        return Oracle(source, likelihoods.likelihood_case, 1e-6)
    if name == "losses":
        return Oracle(f"the distributions of {autograd.SOURCE}", likelihoods.losses)
    if name == "TopicModel":
        return Oracle("the topics that were planted", planted)
    compute = level_llik if name == "level_llik" else trainer
    return Oracle(f"a dense model in {autograd.SOURCE}", compute)
