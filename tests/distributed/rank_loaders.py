"""Ranks with data of their own, against one process that is given their batches joined.

python rank_loaders.py FOLDER BACKEND CHECK...
"""

import copy
import os
import signal
import sys
import warnings
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import agnostic as ag
from agnostic.train import Aux, Batches, Learner
from agnostic.train._division import Division
from agnostic.train._trainable import Forward, make_trainable
from distributed.jobs import start_jax
from distributed.problem import assert_close, assert_equal
from learner_run import At
from support import fail_on_warnings

ALONE = {"communicator": ag.distributed.connect("single")}
W = np.random.default_rng(0).normal(size=(4, 4)).astype("f4")


class Tokens(NamedTuple):
    x: np.ndarray
    mask: np.ndarray


def drawn(seed, rows, length=3):
    rng = np.random.default_rng(seed)
    mask = np.arange(length) < rng.integers(1, length + 1, (rows, 1))
    return Tokens(rng.normal(size=(rows, length, 4)).astype("f4"), mask.astype("f4"))


def uneven(rank, epoch=0):
    """Rank 0 has the fewest batches. Their rows and lengths differ from rank to rank."""
    count = [2, 5, 4][rank]
    return [drawn([rank, epoch, n], 1 + (rank + n) % 2, 2 + rank) for n in range(count)]


def joined(loaders):
    def padded(x, length):
        return np.pad(x, [(0, 0), (0, length - x.shape[1]), *[(0, 0)] * (x.ndim - 2)])

    steps = [[x for x in step if x is not None] for step in zip_longest(*loaders)]
    return [
        Tokens(*[np.concatenate([padded(x, 4) for x in part]) for part in zip(*step, strict=True)])
        for step in steps
    ]


def by_tokens(w, batch, ctx):
    xp = ag.array_namespace(w)
    errors, tokens = xp.sum((batch.x @ w - 1) ** 2, axis=2) * batch.mask, xp.sum(batch.mask)
    metrics = {"length": xp.sum(batch.mask, axis=1), "size": xp.sum(batch.x**2) / tokens}
    return xp.sum(errors) / tokens, Aux(metrics=metrics, weight=tokens)


def by_rows(w, batch, ctx):
    return ag.array_namespace(w).mean((batch.x[:, 0, :] @ w - 1) ** 2)


def learner_of(be, loss=by_tokens, folder=None, rule=None, **options):
    rule = rule or ag.optim.SGD(0.05, momentum=0.9)
    return Learner(loss, be.asarray(W), rule, directory=folder, **options)


def fitted(learner, data, epochs=2, **options):
    result = learner.fit(data, epochs, renderer="silent", **options)
    history = [{name: np.array(x, float) for name, x in own.items()} for own in result.history]
    return result.model, result.buffers, history


def assert_as_joined(be, world, make, own=None, loss=by_tokens, **options):
    """`make(rank)` gives a rank's batches, and `own` stands for this rank's."""
    whole = joined([make(rank) for rank in range(world.world_size)])
    expected = fitted(learner_of(be, loss, **options, **ALONE), whole, valid=whole)
    own = make(world.rank) if own is None else own
    got = fitted(learner_of(be, loss, **options), own, valid=own)
    assert_close(got, expected)
    assert_equal(got, world.broadcast(got))


def shapes_and_counts(be, world, folder):
    assert_as_joined(be, world, uneven, accumulate=2)


def kinds_of_loader(be, world, folder):
    assert_as_joined(be, world, uneven, lambda epoch: iter(uneven(world.rank)), by_rows)
    assert_as_joined(be, world, uneven, loss=by_rows, accumulate=3, compile=False)
    assert_as_joined(be, world, lambda rank: uneven(rank) if rank else [])
    assert_as_joined(be, world, lambda rank: [] if rank else uneven(rank))

    def cut(rank):
        x, mask = drawn(rank, 3 + 2 * rank)
        return [Tokens(x[at : at + 2], mask[at : at + 2]) for at in range(0, len(x), 2)]

    own = Batches(drawn(world.rank, 3 + 2 * world.rank), 2, shuffle=False)
    assert_as_joined(be, world, cut, own)


def buffers_of_idle_ranks(be, world, folder):
    def loss(w, batch, ctx):
        mean = ctx.buffers["mean"] / 2 + be.xp.mean(batch.x[:, 0, :])
        return by_rows(w, batch, ctx), Aux({"mean": mean, "count": ctx.buffers["count"] + 1})

    buffers = {"mean": np.zeros((), "f4"), "count": np.zeros((), "i4")}
    assert_as_joined(be, world, uneven, loss=loss, buffers=ag.convert(buffers, be))


def starting_alike(be, world, folder):
    def make(rank):
        return [drawn(7, 4), drawn(8, 2), drawn([9, rank], 3), drawn(7, 4)]

    assert_as_joined(be, world, make, lambda epoch: iter(make(world.rank)))
    for every in 2, 3, 4:  # the first batch that differs opens a group, ends one, and is within one
        assert_as_joined(be, world, make, accumulate=every)

    # One rule has a `weight_sum` of its own, and the other's slots have a prefix.
    grouped = ag.optim.Groups(ag.optim.SGD(), {"*": ag.optim.Accumulate(ag.optim.SGD(0.05), 3)})
    assert_as_joined(be, world, make, rule=ag.optim.ScheduleFreeAdamW(0.05), accumulate=3)
    assert_as_joined(be, world, make, rule=grouped)

    def run(data, every, stop=None, **options):
        callbacks = [At(stop, lambda run: run.stop())]
        steps = {"steps": 9, "valid_every": every, "resume": "folder" in options}
        return fitted(
            learner_of(be, accumulate=3, **options), data, None, callbacks=callbacks, **steps
        )

    whole, own = joined([make(rank) for rank in range(world.world_size)]), make(world.rank)
    assert_close(unbroken := run(own, 3), run(whole, 3, **ALONE))  # with records of two epochs
    for stop in 4, 5:  # at the end of an epoch, and among the equal batches of the next
        run(own, 3, stop, folder=folder / f"alike {stop}")
        assert_equal(run(own, 3, folder=folder / f"alike {stop}"), unbroken)
    with pytest.warns(UserWarning, match="began epoch 2 with equal batches") as caught:
        run(lambda epoch: iter(own if epoch else own[:2]), 9)
    assert caught[0].filename == __file__
    # The same rows in another order are not the same batch.
    assert_as_joined(be, world, lambda rank: [Tokens(*[np.roll(x, rank, 0) for x in drawn(1, 3)])])


def other_dtypes_are_the_same_batch(be, world, folder):
    rows = []

    def loss(w, batch, ctx):
        rows.append(batch["ids"].shape[0])
        return be.xp.sum(w)

    ids, x = np.arange(2 * world.world_size), np.ones(2 * world.world_size, "f4")
    batch = {"x": x, "ids": ids.astype("i2")} if world.rank else {"ids": ids.astype("i4"), "x": x}
    fitted(learner_of(be, loss, compile=False), [batch], 1)
    assert rows == [2]


def own_noise(be, world, folder):
    seen = []

    def loss(w, batch, ctx):
        seen.append(float(ag.random.uniform(ctx.key, (batch.x.shape[0],))[0]))
        return by_rows(w, batch, ctx)

    fitted(learner_of(be, loss, compile=False), [drawn([world.rank, n], 2) for n in range(2)])
    everyone = [x for own in world.all_gather(seen) for x in own]
    assert len(set(everyone)) == len(everyone) == 4 * world.world_size


def resuming(be, world, folder):
    def loader(epoch):
        return iter(uneven(world.rank, epoch))

    def alike(epoch):
        return [drawn([world.rank, n], 2) for n in range(3)]

    def arrays():
        return Batches(drawn(world.rank, 3 + 2 * world.rank), 2)

    for name, data, stops in [("loader", loader, (1, 3, 5, 8)), ("arrays", arrays(), (2, 4))]:
        options = {"folder": folder / name, "accumulate": 2}
        for step in stops:  # among them one at which rank 0 has run out
            stop = [At(step, lambda run: run.stop())]
            fitted(learner_of(be, **options), data, resume=True, callbacks=stop)
        got = fitted(learner_of(be, **options), data, resume=True, callbacks=stop)
        assert_equal(got, fitted(learner_of(be, accumulate=2), data))
    other = Batches(drawn(5, 5), 2) if world.rank == 1 else arrays()
    with pytest.raises(ag.DataError, match="other data"):
        fitted(learner_of(be, **options), other, 3, resume=True, callbacks=stop)

    stop = [At(1, lambda run: run.stop())]
    fitted(learner_of(be, folder=folder / "fewer"), loader, callbacks=stop)
    if world.rank == 0:
        with pytest.warns(UserWarning, match="another number of ranks"):
            alone = learner_of(be, folder=folder / "fewer", **ALONE)
            history = fitted(alone, loader, resume=True, callbacks=stop)[2]
        assert [(x["epoch"], x["step"]) for x in history] == [(1, 1), (2, 3)]
        fitted(learner_of(be, folder=folder / "more", **ALONE), alike, callbacks=stop)
    with pytest.raises(ag.DataError, match="now each rank has its own"):
        fitted(learner_of(be, folder=folder / "more"), alike, resume=True, callbacks=stop)


def by_steps(be, world, folder):
    whole, own = joined([uneven(rank) for rank in range(world.world_size)]), uneven(world.rank)
    options = {"steps": 8, "valid_every": 3}
    expected = fitted(learner_of(be, **ALONE), whole, None, valid=whole, **options)
    assert_close(fitted(learner_of(be), own, None, valid=own, **options), expected)


def signalled_in_validation(be, world, folder):
    def signalling(epoch):
        for number, batch in enumerate(valid):
            if (world.rank, number) == (1, 3):
                os.kill(os.getpid(), signal.SIGTERM)
            yield batch

    for name, valid in {"same": uneven(1), "own": uneven(world.rank)}.items():
        learner, own = learner_of(be, folder=folder / name), uneven(world.rank)
        result = learner.fit(own, 2, valid=signalling, renderer="silent")
        assert (result.status, result.history) == ("interrupted", [])
        got = fitted(learner_of(be, folder=folder / name), own, valid=valid, resume=True)
        assert_equal(got, fitted(learner_of(be), own, valid=valid))


def failing(be, world, folder):
    def broken(epoch):
        yield from uneven(1)[:3] if world.rank == 1 else uneven(2)
        if world.rank == 1:
            raise OSError("no such shard")

    def raises(kind=OSError, match="no such shard"):
        return pytest.raises(kind if world.rank == 1 else ag.BackendError, match=match)

    with raises():
        fitted(learner_of(be, folder=folder / "failed"), broken)
    assert ag.snapshot.Repository(folder / "failed").steps() == [2]
    with raises():
        fitted(learner_of(be), uneven(0), valid=broken)
    with raises():
        learner_of(be).evaluate(broken, across_ranks=True)

    def picky(w, batch, ctx):
        assert batch.x.shape[1] != 3, "too long"
        return by_rows(w, batch, ctx)

    with raises(AssertionError, "too long"):
        fitted(learner_of(be, picky), uneven(world.rank))
    with raises(AssertionError, "too long"):
        fitted(learner_of(be, picky), uneven(0), valid=uneven(world.rank))
    with pytest.raises(ag.DataError, match="no batches"):
        fitted(learner_of(be), [])
    with pytest.raises(ag.DataError, match="no batches"):
        fitted(learner_of(be), uneven(0), valid=[])


def divided_validation(be, world, folder):
    scored = []

    def loss(w, batch, ctx):
        scored.extend([] if ctx.train else [batch])
        noise = ag.random.uniform(ctx.key, ())
        return by_rows(w, batch, ctx) + noise * be.xp.max(batch.x)  # which is no mean over rows

    for valid in ([drawn(n, 1 + n % 3) for n in range(7)], Batches(drawn(1, 13), 2)):
        alone = learner_of(be, loss, compile=False, **ALONE)
        learner, expected = learner_of(be, loss, compile=False), alone.evaluate(valid)
        scored.clear()
        assert learner.evaluate(valid, across_ranks=True) == pytest.approx(expected, 1e-12)
        assert len(scored) == -(-7 // world.world_size)
        if world.rank == 0:
            assert learner.evaluate(valid) == expected
        scored.clear()
        got = fitted(learner, [drawn(0, 1)], 1, valid=valid)
        assert len(scored) == -(-7 // world.world_size)
        assert_close(got, fitted(alone, [drawn(0, 1)], 1, valid=valid))

    learner, own = learner_of(be), uneven(world.rank)
    history = fitted(learner, own, valid=own)[2]
    assert learner.evaluate(own, across_ranks=True)["loss"] == history[-1]["valid_loss"]
    with pytest.warns(UserWarning, match="only the data that this rank gives it"):
        assert learner.evaluate(own) == learner.evaluate(own, across_ranks=False)


def written_in_validation(be, world, folder):
    """Validation halves the rows of a table that it looks up."""

    def run(params, ids, ctx):
        xp, table = be.xp, params["table"]
        used = xp.any(ids[:, None] == xp.arange(4, dtype=xp.int32), axis=0)[:, None]
        loss = xp.mean(xp.take(table, ids, axis=0) ** 2)
        return Forward(loss, {}, {} if ctx.train else {"table": xp.where(used, table / 2, table)})

    def trained(valid, **options):
        model = make_trainable(run, {"table": be.asarray(W)}, {}, None)
        learner = Learner(model.loss_fn, model.params, ag.optim.SGD(0.1), **options)
        return fitted(learner, [np.int32([0, 1, 2])], valid=[np.int32(x) for x in valid])

    same = [[0], [0, 1], [1], [0], [3]]
    assert_close(trained(same), trained(same, **ALONE))
    everyone = [[rank] for rank in range(world.world_size)]
    assert_close(trained([[world.rank]]), trained(everyone, **ALONE))


def collective_model(be, world, folder):
    """As under FSDP, every rank has to run the model equally often."""

    def loss(w, batch, ctx):
        assert world.all_gather([ctx.train, type(batch).__name__]) == [[ctx.train, "Tokens"]] * size
        return by_tokens(w, batch, ctx)

    def collective(**options):
        learner = learner_of(be, loss, compile=False, **options)
        learner._model.divided = lambda source: Division(source, world, collective=True)
        return learner

    size, stop = world.world_size, [At(3, lambda run: run.stop())]
    for number, make in enumerate([uneven, lambda rank: uneven(rank) if rank else []]):
        whole, own = joined([make(rank) for rank in range(size)]), make(world.rank)
        options = {"valid": own, "callbacks": stop, "resume": True}
        fitted(collective(folder=folder / f"collective-{number}"), own, **options)
        learner = collective(folder=folder / f"collective-{number}")
        got = fitted(learner, own, **options)
        assert_close(got, fitted(learner_of(be, **ALONE), whole, valid=whole))
        assert learner.evaluate(whole)["loss"] == pytest.approx(got[2][-1]["valid_loss"], 1e-5)
    with pytest.raises(ag.DataError, match="by itself"):
        learner.evaluate(own, across_ranks=False)


def as_ddp(be, world, folder):
    """11 rows, so the sampler pads. DDP trains on the repeated row, and so do we."""
    import torch
    from accelerate.data_loader import prepare_data_loader
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
    from torchdata.stateful_dataloader import StatefulDataLoader

    import agnostic_torch

    torch.manual_seed(0)
    rows, mse = TensorDataset(torch.randn(11, 4), torch.randn(11, 2)), torch.nn.MSELoss()
    module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    loader = DataLoader(rows, 4, sampler=DistributedSampler(rows))
    ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(module))
    optimizer, losses = torch.optim.AdamW(ddp.parameters(), 0.05, weight_decay=0.1), []
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            mse(ddp(x), y).backward()
            optimizer.step()
        losses.append(mse(ddp.module(rows.tensors[0]), rows.tensors[1]).item())

    def learner(module=module, **options):
        model = agnostic_torch.trainable(module, lambda m, batch, ctx: mse(m(batch[0]), batch[1]))
        rule = ag.optim.AdamW(0.05, weight_decay=0.1)
        return Learner(model.loss_fn, model.params, rule, model.buffers, **options)

    expected = {name: x.detach() for name, x in ddp.module.named_parameters()}
    params, _, history = fitted(ours := learner(), loader, 3, valid=loader)
    assert_close(params, expected)
    np.testing.assert_allclose([x["valid_loss"] for x in history], losses, 1e-5)
    assert ours.evaluate(loader)["loss"] == pytest.approx(losses[-1], 1e-5)
    assert len(loader.sampler) == 6

    if world.rank == 0:  # a run of one process goes on with a sampler, and back
        fitted(learner(directory=folder / "regrouped", **ALONE), DataLoader(rows, 8), 1)
    assert (
        fitted(learner(directory=folder / "regrouped"), loader, 2, resume=True)[2][1]["step"] == 4
    )
    if world.rank == 0:
        alone = learner(directory=folder / "regrouped", **ALONE)
        assert fitted(alone, DataLoader(rows, 8), 3, resume=True)[2][2]["step"] == 6

    prepared = prepare_data_loader(DataLoader(rows, 4), None, world.world_size, world.rank)
    history = fitted(learner(), loader, 3, valid=prepared)[2]
    np.testing.assert_allclose([x["valid_loss"] for x in history], losses, 1e-5)

    uneven = [rows[:5], rows[5:6], rows[6:]]  # whose shares DDP itself would weigh alike
    wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(module))
    got = {k.removeprefix("module."): x for k, x in fitted(learner(wrapped), uneven, 3)[0].items()}
    assert_close(got, fitted(learner(), uneven, 3)[0])

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'set_vital' is deprecated")
        for step in (3, 99):
            stateful = StatefulDataLoader(rows, 4, sampler=DistributedSampler(rows))
            options = {"resume": True, "callbacks": [At(step, lambda run: run.stop())]}
            resumed = fitted(learner(directory=folder / "ddp"), stateful, 3, **options)[0]
    assert_equal(resumed, params)

    masks, dropout = [], torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout(), module)
    dropout[2] = torch.nn.Linear(64, 2)
    dropout[1].register_forward_hook(lambda m, x, y: masks.append((y[0] == 0).numpy().tobytes()))
    fitted(learner(dropout), loader, 1)
    everyone = [x for own in world.all_gather(masks) for x in own]
    assert len(set(everyone)) == len(everyone) == 4


def split_streams(be, world, folder):
    """Grain, and an `IterableDataset`, each stopped where rank 1 has run out."""
    import grain
    from torch.utils.data import DataLoader, IterableDataset

    rows = [Tokens(*row) for row in zip(*drawn(0, 13), strict=True)]

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows[world.rank :: world.world_size])

    def make(rank):
        own = rows[rank :: world.world_size]
        parts = [own[at : at + 2] for at in range(0, len(own), 2)]
        return [Tokens(*map(np.stack, zip(*part, strict=True))) for part in parts]

    dataset = grain.MapDataset.source(rows)[world.rank :: world.world_size]
    loaders = [DataLoader(Stream(), 2), dataset.to_iter_dataset(grain.ReadOptions(0, 0)).batch(2)]
    whole = joined([make(rank) for rank in range(world.world_size)])
    expected = fitted(learner_of(be, **ALONE), whole, valid=whole)
    for number, loader in enumerate(loaders):
        options = {"valid": loader, "resume": True, "callbacks": [At(3, lambda run: run.stop())]}
        for _ in range(2):
            got = fitted(learner_of(be, folder=folder / f"split-{number}"), loader, **options)
        assert_close(got, expected)


def main(folder, backend, *checks):
    start_jax()
    be, world = ag.get_backend(backend), ag.distributed.connect()
    fail_on_warnings()
    for name in checks:
        print(name, flush=True)
        globals()[name](be, world, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
