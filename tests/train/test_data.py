"""`Batches`, and other iterables."""

import numpy as np
import pytest
import scipy.sparse

import agnostic as ag
from agnostic.train import Batches, Learner, _batches
from learner_run import At, assert_same_bits, data, make_learner
from support import BACKENDS

NUMPY = ag.get_backend("numpy")


def rows_seen(batches, epochs=1, seed=0):
    seen = []

    def loss(w, batch, ctx):
        seen.append(batch.tolist())
        return w[0]

    learner = Learner(loss, np.zeros(1), ag.optim.SGD(), seed=seed, compile=False)
    learner.fit(batches, epochs, renderer="silent")
    return seen


def test_each_epoch_takes_every_row_once_in_an_order_of_its_own():
    seen = rows_seen(Batches(np.arange(9), 4), 2)
    assert list(map(len, seen)) == [4, 4, 1] * 2
    first, second = np.concatenate(seen).reshape(2, 9).tolist()
    assert sorted(first) == sorted(second) == list(range(9)) and first != second
    assert (
        rows_seen(Batches(np.arange(9), 4), 2) == seen != rows_seen(Batches(np.arange(9), 4), 2, 1)
    )


@pytest.mark.parametrize(
    ("size", "drop_last", "expected"),
    [
        (2, False, [[0, 1], [2]]),
        (2, True, [[0, 1]]),
        (3, True, [[0, 1, 2]]),
        (2**31 - 1, False, [[0, 1, 2]]),
    ],
)
def test_the_last_batch(size, drop_last, expected):
    batches = Batches(np.arange(3), size, shuffle=False, drop_last=drop_last)
    assert rows_seen(batches) == expected and len(batches) == len(expected)


def test_large_data_of_any_framework_is_moved_batch_by_batch(be, monkeypatch, tmp_path):
    expected = rows_seen(Batches(np.arange(9), 4), 2)
    np.save(tmp_path / "rows.npy", np.arange(9))
    monkeypatch.setattr(_batches, "MAX_MOVED_BYTES", 0)
    for rows in (be.asarray(np.arange(9)), np.load(tmp_path / "rows.npy", mmap_mode="r")):
        assert rows_seen(Batches(rows, 4), 2) == expected


def plain_batches(epoch=0):
    x, y = data(seed=epoch)
    return [(x[at : at + 4], y[at : at + 4]) for at in range(0, len(x), 4)]


def data_loader():
    import torch

    rows = torch.utils.data.TensorDataset(*map(torch.from_numpy, data()))
    return torch.utils.data.DataLoader(
        rows, 4, sampler=torch.utils.data.DistributedSampler(rows, num_replicas=1, rank=0)
    )


def dataset():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(data()).filter(lambda x, y: True).batch(4)


ITERABLES = {"list": plain_batches, "function": lambda: lambda epoch: iter(plain_batches(epoch))}
ITERABLES |= {
    name: f for name, f in [("torch", data_loader), ("tensorflow", dataset)] if name in BACKENDS
}


@pytest.mark.parametrize("kind", ITERABLES)
def test_iterables_resume_exactly(kind, tmp_path):
    def train(folder, *callbacks):
        options = {"callbacks": callbacks, "renderer": "silent", "resume": bool(folder)}
        return make_learner(NUMPY, folder).fit(ITERABLES[kind](), 3, **options)

    assert len(train(tmp_path, At(9, lambda run: run.stop())).history) == 1
    assert_same_bits(train(tmp_path), train(None))


def test_a_sampler_is_told_the_epoch():
    loader = data_loader()
    make_learner(NUMPY).fit(loader, 3, renderer="silent")
    assert loader.sampler.epoch == 2


def test_batches_of_another_framework_with_numbers_in_them(be):
    import torch

    traces = []

    def loss(w, batch, ctx):
        traces.append(batch["nothing"])
        return be.xp.mean(batch["x"] * w) * batch["scale"]

    batches = [{"x": torch.ones(2), "scale": scale, "nothing": None} for scale in (1.0, 2.0, 4.0)]
    result = Learner(loss, be.asarray([0.0]), ag.optim.SGD(1.0)).fit(batches, renderer="silent")
    assert (be.to_numpy(result.model).tolist(), traces) == ([-7], [None])


def test_resuming_an_iterable_with_another_batch_size(tmp_path):
    stop = [At(2, lambda run: run.stop())]
    make_learner(NUMPY, tmp_path).fit(plain_batches, callbacks=stop, renderer="silent")
    halves = [(x[:2], y[:2]) for x, y in plain_batches()]
    with pytest.raises(ag.DataError, match=r"held 8 rows.*2 batches that hold 4"):
        make_learner(NUMPY, tmp_path).fit(lambda epoch: halves, resume=True, renderer="silent")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((0, 3)), 2), "has 0"),
        (((), 2), "has 0"),
        (({"x": np.zeros(3), "y": np.zeros(2)}, 2), "'x' has 3 and 'y' has 2"),
        (([1, 2, 3], 2), "dense numeric arrays"),
        ((np.array(["a"]), 2), "dense numeric arrays"),
        ((scipy.sparse.eye_array(2).tocsr(), 2), "is a csr_array"),
        ((np.zeros(3), 0), "batch_size must be an integer from 1"),
        ((np.zeros(3), 2.0), "batch_size"),
    ],
)
def test_bad_batches(arguments, message):
    with pytest.raises(ag.DataError, match=message):
        Batches(*arguments)


def test_dropping_the_only_batch():
    with pytest.raises(ag.DataError, match="give no batch"):
        Batches(np.zeros(3), 4, drop_last=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (data(), "Wrap arrays in ag.train.Batches"),
        (np.zeros(3), "Wrap arrays"),
        (None, "Expected batches"),
        ([], "no batches"),
        (lambda epoch: [], "no batches in epoch 1"),
        (lambda epoch: 3, "must return the batches"),
        (iter(plain_batches()), "only once"),
        ([np.zeros(0)], "no rows"),
        ([1.0], "one row for each example"),
        ([{"x": np.zeros(1), "name": "a"}], "'name' is a str"),
    ],
)
def test_bad_data(given, message):
    with pytest.raises(ag.DataError, match=message):
        make_learner(NUMPY).fit(given, 2, renderer="silent")
