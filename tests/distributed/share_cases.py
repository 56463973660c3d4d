"""Runs that must not depend on how their batches are shared. As a program, it checks them on ranks.

python share_cases.py BACKEND
"""

import sys
from functools import partial

import numpy as np
import pytest

import agnostic as ag
from agnostic.random import fold, normal, uniform
from agnostic.train import Aux, Batches, Learner, TrainOutput, TrainStep
from distributed.problem import assert_close
from support import fail_on_warnings

ALONE = {"communicator": ag.distributed.connect("single")}
# Halves of a batch have 4 rows, as many as a row has tokens and a token has features.
X = np.random.default_rng(0).normal(size=(19, 4, 4)).astype("f4")
W = np.random.default_rng(1).normal(size=(4, 4)).astype("f4") / 2


def trained(step, params, data, buffers=None, rule=None, **options):
    learner = Learner(step, params, rule or ag.optim.SGD(0.1), buffers, **options)
    result = learner.fit(data, 2, renderer="silent")
    history = [{name: np.float32(x) for name, x in record.items()} for record in result.history]
    return [result.model, {} if buffers is None else result.buffers, history]


def assert_shared_alike(run, sharing):
    assert_close(run(**sharing), run(**ALONE), 2e-5)


# Noise


def every_kind_of_noise(w, x, ctx):
    xp, keys, rows = ag.array_namespace(w), [fold(ctx.key, at) for at in range(6)], x.shape[0]
    w = w + 0.3 * normal(keys[0], w.shape)
    x = x * uniform(keys[1], x.shape) + normal(keys[2], (4,))
    time_major = xp.permute_dims(x, (1, 0, 2)) + normal(keys[3], (4, rows, 4))
    return xp.mean(xp.tanh(time_major @ w) ** 2 * uniform(keys[4], rows)[:, None])


def folded_noise(w, x, ctx):
    xp, rows = ag.array_namespace(w), x.shape[0]
    x = xp.reshape(xp.reshape(x, (-1, 4)) + normal(ctx.key, (rows * 4, 4)), x.shape)
    time_major = xp.reshape(xp.permute_dims(x, (1, 0, 2)), (-1, 4))
    time_major = time_major * uniform(fold(ctx.key, 1), (4 * rows, 1))
    return xp.mean(xp.tanh(time_major @ w) ** 2)


def noise_that_starts_late(w, x, ctx):
    """At first it has no effect by which to tell that it is time-major."""
    xp = ag.array_namespace(w)
    noise = xp.reshape(normal(ctx.key, 4 * x.shape[0]), (4, -1)) * xp.astype(ctx.step, w.dtype)
    return xp.mean(xp.tanh((x + noise.T[:, :, None]) @ w) ** 2)


def noise(be, loss=every_kind_of_noise, rows=19, **options):
    """Its last batch has 3 rows, and so a share of one."""
    return trained(loss, be.asarray(W), Batches(X[:rows], 8), **options)


def dropped_layers(be, **options):
    def loss(w, x, ctx):
        for layer in range(3):
            if bool(uniform(fold(ctx.key, "skip", layer)) < 0.6):
                x = x @ (w + normal(fold(ctx.key, layer), w.shape) / 9) * uniform(ctx.key, x.shape)
        return be.xp.mean((x @ w) ** 2)

    return noise(be, loss, compile=False, **options)


def torch_counter(be, **options):
    """Observing its dropout must not move its counter. Devices would count once for each share."""
    import torch

    import agnostic_torch

    torch.manual_seed(0)
    layer = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.3))
    layer.calls = 0

    def loss(model, x, ctx):
        model.calls += 1
        return model(x).square().mean() / model.calls

    model = agnostic_torch.trainable(layer, loss)
    return trained(
        model.loss_fn, model.params, Batches(X, 8), model.buffers, **options
    ), layer.calls


def noise_of_a_loader(be, **options):
    """Batches of two widths, which the step writes to before it draws."""

    def loss(w, x, ctx):
        x *= 0.5
        return be.xp.mean((x @ (w + normal(ctx.key, w.shape)) * uniform(ctx.key, x.shape)) ** 2)

    def batches(epoch):
        return (x.copy() for x in (X[:8], X[8:16, :3], X[16:17], X[17:]))

    return trained(loss, be.asarray(W), batches, **options)


def torch_dropout(be, **options):
    """Time-major, folded with the heads, on a weight, and drawn again in the backward pass."""
    import torch
    from torch.utils.checkpoint import checkpoint

    import agnostic_torch

    torch.manual_seed(0)
    layer = torch.nn.ModuleList([torch.nn.MultiheadAttention(4, 2, 0.3), torch.nn.Dropout(0.3)])

    def loss(model, x, ctx):
        x = x.transpose(0, 1)
        x = checkpoint(lambda x: model[1](model[0](x, x, x)[0]), x, use_reentrant=False)
        return (x @ model[1](model[0].out_proj.weight)).square().mean()

    model = agnostic_torch.trainable(layer, loss)
    return trained(model.loss_fn, model.params, Batches(X, 8), model.buffers, **options)


# Weights

MASK = np.float32(np.arange(4) < np.array([0, 0, 1, 4, 3, 1, 0, 2, 0, 0, 0, 0, 2])[:, None])


def token_weights(be, **options):
    """In turn: a share without tokens, uneven shares, a batch without tokens, and a single row."""

    def loss(w, batch, ctx):
        xp, (x, mask) = be.xp, batch
        errors, tokens = xp.sum((x @ w - 1) ** 2, axis=2) * mask, xp.sum(mask)
        metrics = {"size": xp.sum(x[..., 0] * mask) / tokens, "each": xp.sum(errors, axis=1)}
        buffers = {
            "mean": 0.5 * ctx.buffers["mean"] + xp.mean(x),
            "steps": ctx.buffers["steps"] + 1,
        }
        return xp.sum(errors) / tokens, Aux(buffers, metrics, weight=tokens)

    buffers = {"mean": np.zeros((), "f4"), "steps": np.zeros((), "i4")}
    batches = Batches((X[:13], MASK), 4, shuffle=False)
    return trained(loss, be.asarray(W), batches, ag.convert(buffers, be), **options)


class Branching(TrainStep):
    """Each row trains, counts and reports on its own branch. Nothing reaches the third."""

    def step(self, params, batch, ctx):
        xp, grads, buffers, item = ag.array_namespace(batch), dict.fromkeys(params), {}, {}
        for name, chosen in {"low": batch < 0, "high": batch > 0}.items():
            if bool(xp.any(chosen)):
                total = xp.sum(xp.where(chosen, batch, 0.0))
                grads[name] = (params[name] * 0 + total) / batch.shape[0]
                buffers |= {x: ctx.buffers[x] + 1 for x in (name, f"{name}_count")}
                item[name] = xp.max(xp.abs(xp.where(chosen, batch, 0.0)))
        return TrainOutput(grads, item, {**ctx.buffers, **buffers})


def branches(be, **options):
    params = {"low": W[0], "high": W[1], "unused": W[2]}
    buffers = {x: np.zeros((), "f4") for x in ("low", "high")}
    buffers |= {f"{x}_count": np.zeros((), "i4") for x in ("low", "high")}
    batches = Batches(np.float32([-1, -1, -2, 3, 4, -5, 6, 6]), 2, shuffle=False)
    params, buffers = ag.convert((params, buffers), be)
    rule = ag.optim.AdamW(0.1, weight_decay=0.1)
    return trained(Branching(), params, batches, buffers, rule, compile=False, **options)


def written_parameters(be, **options):
    """A model that halves the rows of its table that it looks up, and keeps the table bounded."""
    from agnostic.train._trainable import Forward, make_trainable

    def run(params, ids, ctx):
        xp, table = be.xp, params["table"]
        used = xp.any(ids[:, None] == xp.arange(4, dtype=xp.int32), axis=0)[:, None]
        loss = xp.mean(xp.take(table, ids, axis=0) ** 2)
        return Forward(loss, {}, {"table": xp.where(used, table / 2, table)})

    def constrain(params):
        return {"table": be.xp.clip(params["table"], -0.2, None)}

    model = make_trainable(run, {"table": be.asarray(W)}, {}, None, constrain=constrain)
    batches = Batches(np.int32([0, 1, 2, 2, 0, 3]), 3, shuffle=False)
    return trained(model.loss_fn, model.params, batches, **options)


CASES = {
    "noise": noise,
    "folded noise": partial(noise, loss=folded_noise, rows=8),
    "accumulated tokens": partial(token_weights, accumulate=2),
    "written parameters": written_parameters,
    "eager noise": partial(noise, compile=False),
    "late noise": partial(noise, loss=noise_that_starts_late),
    "dropped layers": dropped_layers,
    "loader": noise_of_a_loader,
    "tokens": token_weights,
    "branches": branches,
}


class NoisyEncoder:
    dim_latent = 4

    def init(self, key):
        return {"w": W}

    def apply(self, params, x, null, key, train):
        z = x @ (params["w"] + normal(fold(key, "weights"), (4, 4)))
        z = z + normal(key, (4, x.shape[0])).T
        return ag.special.log_softmax(z), ag.array_namespace(z).sum(z**2, axis=1) / 100


def topics(be, communicator):
    """Its source cuts the batches itself, and pads them."""
    levels, decoders = [ag.vae.LevelData(np.ceil(abs(X[:, 0])))], [ag.vae.MultinomialDecoder(4, 4)]
    config = ag.vae.TrainConfig(epochs=2, minibatch_size=7, backend=be.name, renderer="silent")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGNOSTIC_DISTRIBUTED", communicator.engine)
        return ag.vae.train_mixed(levels, NoisyEncoder(), decoders, config).params


def main(backend):
    fail_on_warnings()
    be, world = ag.get_backend(backend), ag.distributed.connect()
    assert world.world_size > 1
    cases = {**CASES, "topics": topics}
    if backend == "torch":
        cases = {"dropout": torch_dropout, "counter": torch_counter, "tokens": token_weights}
    for name, case in cases.items():
        print(name, flush=True)
        assert_shared_alike(partial(case, be), {"communicator": world})
    negative = Learner(lambda w, x, ctx: (w[0], Aux(weight=x[0])), be.asarray(W[0]), ag.optim.SGD())
    with pytest.raises(ag.DataError, match="must not be negative"):
        negative.fit([np.float32([5, -1])], renderer="silent")


if __name__ == "__main__":
    main(*sys.argv[1:])
