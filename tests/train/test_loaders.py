"""What the learner tells a loader, and what it takes for a batch's rows."""

import multiprocessing
import warnings
from collections import Counter, deque
from collections.abc import Mapping
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import data as loading

import agnostic as ag
from agnostic.train import Aux, Learner
from support import BACKENDS


def seen_in(data, epochs=1, **options):
    """The batches that training was given."""
    seen = []

    def loss(w, batch, ctx):
        seen.extend([np.array(batch).tolist()] if ctx.train else [])
        return w[0]

    learner = Learner(loss, np.zeros(1), ag.optim.SGD(), compile=False)
    learner.fit(data, epochs, renderer="silent", **options)
    return seen


class Told:
    """A data set, a sampler, a transform or a collate function, as needed."""

    def __init__(self):
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __len__(self):
        return 2

    def __iter__(self):
        return iter(range(2))

    def __getitem__(self, at):
        return self.epochs[-1]

    def __call__(self, rows):
        return np.array(rows)

    def collate(self, rows):
        return np.array(rows)


class Wrapper:
    __slots__ = ("_inner", "transforms")

    def __init__(self, inner, *transforms):
        self._inner, self.transforms = inner, {"all": list(transforms)}

    def __len__(self):
        return len(self._inner)

    def __getitem__(self, at):
        return self._inner[at]


class Delegate:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize("collate", [lambda x: x, lambda x: x.collate, partial])
def test_every_part_of_a_loader_is_told_each_epoch_once(collate):
    first, second, transform, sampler, collator = parts = [Told() for _ in range(5)]
    rows = loading.ConcatDataset([loading.Subset(first, [0]), Wrapper(second, transform), first])
    batches = loading.BatchSampler(Delegate(sampler), 2, False)
    loader = loading.DataLoader(rows, batch_sampler=batches, collate_fn=collate(collator))
    assert seen_in(Delegate(loader), 3) == [[0, 0], [1, 1], [2, 2]]
    assert [part.epochs for part in parts] == [[0, 1, 2]] * 5


def test_a_wrapper_has_the_last_word_and_validation_is_told_too():
    class Later(Wrapper):
        def set_epoch(self, epoch):
            self._inner.set_epoch(epoch + 10)

    valid = loading.DataLoader(loading.Subset(held_out := Told(), [0]))
    assert seen_in(loading.DataLoader(Later(Told()), 2), 2, valid=valid) == [[10, 10], [11, 11]]
    assert held_out.epochs == [0, 1]


class Shared(Told):
    def __init__(self, epoch):
        self.epoch = epoch

    def set_epoch(self, epoch):
        self.epoch[0] = epoch

    def __getitem__(self, at):
        return int(self.epoch[0])


@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
def test_persistent_workers_get_the_epoch_or_a_warning():
    def loader(rows):
        return loading.DataLoader(rows, 2, num_workers=1, persistent_workers=True)

    assert seen_in(loader(Told())) == [[0, 0]]
    with pytest.warns(UserWarning, match="persistent workers keep their own Told") as caught:
        seen_in(loader(loading.Subset(Told(), [0])), 3)
    assert sum("persistent" in str(x.message) for x in caught) == 1
    for epoch in (torch.zeros(1).share_memory_(), multiprocessing.RawArray("i", 1)):
        assert seen_in(loader(Shared(epoch)), 2) == [[0, 0], [1, 1]]


if "tensorflow" in BACKENDS:

    def test_a_py_dataset_is_called_as_keras_calls_it():
        import keras

        class Rolling(keras.utils.PyDataset):
            def __init__(self):
                super().__init__()
                self.x, self.calls = np.arange(4, dtype="f4")[:, None], []

            def __len__(self):
                return 2

            def __getitem__(self, at):
                return self.x[2 * at :][:2], self.x[2 * at :][:2]

            def on_epoch_begin(self):
                self.calls.append("begin")

            def on_epoch_end(self):
                self.calls.append("end")
                self.x[:] = np.roll(self.x, 1)

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        theirs, ours = [Rolling(), Rolling()], [Rolling(), Rolling()]
        model.fit(theirs[0], epochs=2, validation_data=theirs[1], shuffle=False, verbose=0)
        seen = seen_in(ours[0], 2, valid=ours[1])
        assert np.array(seen)[:, 0].ravel().tolist() == [3, 0, 1, 2, 2, 3, 0, 1]
        assert [x.calls for x in ours] == [x.calls for x in theirs]


def test_a_loader_may_fill_one_array_again_and_again():
    def refilled(epoch):
        rows = np.zeros(1)
        for rows[0] in range(3):
            yield rows

    assert seen_in(refilled) == [[0], [1], [2]]


class Fields(Mapping):
    def __init__(self, **fields):
        self._fields = fields

    def __getitem__(self, name):
        return self._fields[name]

    def __iter__(self):
        return iter(self._fields)

    def __len__(self):
        return len(self._fields)


@pytest.mark.parametrize("kind", ["BatchEncoding", "Fields"])
def test_a_batch_may_be_any_mapping(kind):
    from transformers import BatchEncoding

    be = ag.get_backend("torch")

    def loss(w, batch, ctx):
        return be.xp.mean(w * (batch["x"] if kind == "Fields" else batch.x))

    batches = [{"x": torch.ones(2) * scale} for scale in (1, 2)]
    batches = [Fields(**x) if kind == "Fields" else BatchEncoding(x) for x in batches]
    result = Learner(loss, be.asarray([0.0]), ag.optim.SGD(1.0)).fit(batches, renderer="silent")
    assert be.to_numpy(result.model).tolist() == [-3]


GRAPHS = [{"nodes": np.ones((nodes, 2)), "labels": np.ones(2)} for nodes in (5, 3, 2)]
TIME_MAJOR = loading.DataLoader(np.ones((7, 5)), 3, collate_fn=lambda rows: np.stack(rows, 1))


def warnings_about(data, aux, *, training):
    learner = Learner(lambda w, batch, ctx: (w[0], aux), np.zeros(1), ag.optim.SGD())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learner.fit(data, 2, renderer="silent") if training else learner.evaluate(data)
    return Counter(str(x.message).partition(". ")[0] for x in caught)


@pytest.mark.parametrize("training", [True, False])
def test_rows_in_doubt_give_one_warning_if_they_are_used(training):
    found = partial(warnings_about, training=training)
    ragged = "The arrays of a batch disagree about its rows: 'nodes' has 5 and 'labels' has 2"
    assert found(GRAPHS, Aux()) == {ragged: 1}
    assert found(GRAPHS, Aux(weight=2, metrics={"each": np.ones(2)})) == {ragged: 1}
    (message,) = found(TIME_MAJOR, Aux()).elements()
    assert "batch_size is 3, which is the second axis" in message
    assert not found(GRAPHS, Aux(weight=2, metrics={"mean": 1.0}))
    assert not found(TIME_MAJOR, Aux(weight=3))
    assert not found(loading.DataLoader(np.ones((7, 3)), 3), Aux())


def test_a_function_that_sets_the_epoch_itself_has_its_way():
    loader = loading.DataLoader(rows := Told(), 2)
    assert seen_in(lambda epoch: rows.set_epoch(epoch + 100) or loader, 2) == [
        [100, 100],
        [101, 101],
    ]
    assert seen_in(lambda epoch: loader, 2) == [[0, 0], [1, 1]]


def test_the_search_for_parts_copes_with_whatever_a_data_set_holds():
    class Config(dict):
        __getattr__ = dict.__getitem__

    class Scheduled(Told):
        def set_epoch(self, epoch, total):
            raise AssertionError

    class Example:
        def __iter__(self):
            return iter(())

        @property
        def set_epoch(self):
            asked.append(self)
            raise AttributeError

    rows, chain, asked = Told(), None, []
    for _ in range(1500):
        chain = Delegate(chain)
    held = [Told() for _ in range(202)]
    rows.parts = Config(a=held[0]), deque(held[1:2]), held[2:], Scheduled(), Wrapper(chain)
    rows.examples = [Example() for _ in range(5000)]
    assert seen_in(loading.DataLoader(rows, 2), 2) == [[0, 0], [1, 1]]
    assert [part.epochs for part in held] == [[0, 1]] * 202
    assert len(set(asked)) == 100
