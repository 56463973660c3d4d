"""What the manual's examples take for granted.

A function here is named after a page, or after a page and a heading (`learner__steps`). It runs
before the first example there, in an empty folder, and returns the names that the examples lack.
"""

import gzip
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import scipy.io
import scipy.sparse

import agnostic as ag


def _regression():
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")

    def loss_fn(params, x, y):
        return ag.array_namespace(x).mean((x @ params["w"] - y) ** 2)

    return {
        "ag": ag,
        "x": x,
        "y": x[:, :2] * 3,
        "params": {"w": np.zeros((4, 2), "float32")},
        "grads": {"w": np.ones((4, 2), "float32")},
        "rule": ag.optim.SGD(lr=0.1),
        "loss_fn": loss_fn,
    }


def _batches():
    names = _regression()
    return [(names["x"], names["y"])] * 3


def _cells():
    import anndata

    counts = scipy.sparse.csr_matrix(np.random.default_rng(0).poisson(2, (60, 30)))
    anndata.AnnData(counts, layers={"counts": counts}).write_h5ad("pbmc.h5ad")
    return counts


def _torch_run():
    import torch

    import agnostic_torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return {
        "torch": torch,
        "agnostic_torch": agnostic_torch,
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20),
        "criterion": torch.nn.MSELoss(),
        "batches": [ag.convert(batch, "torch") for batch in _batches()],
    }


def _flax_model():
    import flax.linen as nn
    import jax

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            hidden = nn.tanh(nn.Dense(3)(x))
            return nn.Dense(2)(hidden)

    return Model(), Model().init(jax.random.key(0), np.zeros((1, 4), "float32"))


def data():
    counts = _cells()
    folder = Path("filtered_feature_bc_matrix")
    folder.mkdir()
    scipy.io.mmwrite(folder / "matrix.mtx", counts.T)
    (folder / "barcodes.tsv").write_text("".join(f"cell{i}\n" for i in range(60)))
    kinds = ["Gene Expression"] * 25 + ["Antibody Capture"] * 5
    (folder / "features.tsv").write_text("".join(f"i{i}\tf{i}\t{x}\n" for i, x in enumerate(kinds)))
    Path("genes_by_cells.tsv.gz").write_bytes(gzip.compress(b"\ta\tb\nCD3E\t1\t0\nCD19\t2\t5\n"))
    return {}


def distributed():
    """Without a launcher, the job is this one process."""
    return _regression() | {
        "be": ag.get_backend("numpy"),
        "this_ranks_batches": _batches(),
        "repository": ag.snapshot.Repository("checkpoints"),
        "step": 3,
    }


def divergence__pytorch():
    return _torch_run()


def divergence__flax_and_optax():
    import jax
    import optax

    import agnostic_jax

    (model, params), tx = _flax_model(), optax.adamw(0.01)

    def loss_fn(params, x, y):
        return ((model.apply(params, x) - y) ** 2).mean()

    @jax.jit
    def train_step(params, opt_state, x, y):
        updates, opt_state = tx.update(jax.grad(loss_fn)(params, x, y), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    return {
        "agnostic_jax": agnostic_jax,
        "params": params,
        "opt_state": tx.init(params),
        "tx": tx,
        "loss_fn": loss_fn,
        "train_step": train_step,
        "batches": _batches(),
    }


def divergence__keras():
    import keras

    import agnostic_tensorflow

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model.compile(keras.optimizers.SGD(), loss="mse")
    return {"agnostic_tensorflow": agnostic_tensorflow, "model": model}


def federated():
    def train_locally(client, params, buffers):
        return SimpleNamespace(params={"w": params["w"] + 0.1}, buffers=buffers)

    return _regression() | {
        "statistics": {"mean": np.zeros(4, "float32")},
        "sizes": {f"clinic-{i}": 100 + i for i in range(20)},
        "rounds": 2,
        "train_locally": train_locally,
    }


def learner__steps():
    def forward(params, batch):
        scores = batch[0] @ params["w"]
        return ag.array_namespace(scores).mean(scores), scores

    return {"forward": forward, "rule": ag.optim.SGD(lr=0.1)}


def models():
    names = _torch_run()
    loader = [(x, y.argmax(dim=1)) for x, y in names["batches"]]
    return {"module": names["model"], "loader": loader}


def phase():
    names = _regression()
    loss_fn = names["loss_fn"]
    return names | {"loss_fn": lambda p, batch, ctx: loss_fn(p, *batch), "batches": _batches()}


def porting():
    names = _torch_run()
    for x, y in names["batches"]:
        names["optimizer"].zero_grad()
        names["criterion"](names["model"](x), y).backward()
        names["optimizer"].step()
        names["scheduler"].step()
    return names | {"params": _flax_model()[1]}


def porting__into_a_learner():
    def loss_fn(params, batch, ctx):
        xp, first, last = ag.array_namespace(ctx.key), params["0"], params["2"]
        hidden = xp.tanh(batch[0] @ first["kernel"] + first["bias"])
        return xp.mean((hidden @ last["kernel"] + last["bias"] - batch[1]) ** 2)

    return {"loss_fn": loss_fn}


def topics():
    _cells()
    return {"ag": ag}
