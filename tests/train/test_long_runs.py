"""Training by steps, on streams, and resuming loaders from their own state."""

import io
import json
import signal
import subprocess
import sys
import threading
from itertools import islice

import numpy as np
import pytest

import agnostic as ag
from agnostic.train import Batches, Callback, EarlyStopping, LiveRenderer, PlainRenderer
from support import LONG
from train import streams
from train.streams import VALID, Counted, batch_at, endless, learner

QUIET = {"renderer": "silent"}
SGD = ag.optim.SGD(0.05)
# torchdata calls a function that PyTorch has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def same(a, b):
    np.testing.assert_array_equal(*[np.asarray(x.model["w"]) for x in (a, b)])
    assert a.history == b.history


class Stopper(Callback):
    """Interrupts as a signal would."""

    def __init__(self, step):
        self.step, self.event = step, threading.Event()

    def on_step(self, run):
        if run.step == self.step:
            self.event.set()


def interrupted(trainer, data, step, **options):
    stopper = Stopper(step)
    trainer.fit(data, callbacks=[stopper], stop=stopper.event, resume=True, **options, **QUIET)


def plain_loss(params, batch, ctx):
    return ag.array_namespace(ctx.key).mean((batch[0] @ params["w"] - batch[1]) ** 2)


def test_records_by_steps_are_those_of_a_plain_loop(be):
    w, losses, wanted = np.zeros((3, 2)), [], []
    for step, (x, y) in enumerate(islice(endless(), 25), 1):
        losses.append(np.mean((x @ w - y) ** 2))
        w = w - 0.05 * 2 * x.T @ (x @ w - y) / y.size
        if step in (10, 20, 25):
            valid = np.mean([np.mean((x @ w - y) ** 2) for x, y in VALID])
            scores = {"loss": np.mean(losses), "valid_loss": valid}
            wanted.append(pytest.approx({"epoch": 0, "step": step, **scores, "skipped": 0}, 1e-5))
            losses = []
    trainer = ag.train.Learner(plain_loss, {"w": be.asarray(np.zeros((3, 2), "f4"))}, SGD)
    result = trainer.fit(endless(), steps=25, valid=VALID, valid_every=10, **QUIET)
    assert (result.status, result.history) == ("finished", wanted)


def test_steps_run_through_epochs(be):
    data = Batches(batch_at(0, 20), 4)
    by_epochs = learner(None, be, SGD).fit(data, 3, **QUIET)
    same(learner(None, be, SGD).fit(data, steps=15, **QUIET), by_epochs)
    result = learner(None, be, SGD).fit(data, 3, valid_every=4, **QUIET)
    assert [(x["epoch"], x["step"]) for x in result.history] == [(0, 4), (1, 8), (2, 12), (3, 15)]
    np.testing.assert_array_equal(result.model["w"], by_epochs.model["w"])
    total = np.dot([x["loss"] for x in result.history], [4, 4, 4, 3])
    assert total == pytest.approx(5 * sum(x["loss"] for x in by_epochs.history))


@pytest.mark.parametrize(
    ("options", "records"),
    [
        ({"steps": 12}, [(1, 5), (2, 10), (2, 12)]),
        ({"steps": 12, "epochs": 2}, [(1, 5), (2, 10)]),
        ({"steps": 10, "valid_every": 5}, [(1, 5), (2, 10)]),
        ({"steps": 11, "valid_every": 100}, [(2, 11)]),
        ({"valid_every": 2}, [(0, 2), (0, 4), (1, 5)]),
        ({"steps": 0}, []),
    ],
)
@pytest.mark.parametrize("listed", [False, True])
def test_where_records_fall(options, records, listed):
    data = [*map(batch_at, range(5))] if listed else Batches(batch_at(0, 20), 4)
    history = learner().fit(data, **options, **QUIET).history
    assert [(x["epoch"], x["step"]) for x in history] == records


def test_early_stopping_and_plateaus_go_by_records():
    rates = []

    class Rates(Callback):
        def on_epoch(self, run):
            rates.append(run.lr)

    opposed = [(x, -y) for x, y in VALID]  # on which each record is worse than the one before
    stopping, options = EarlyStopping(patience=2), {"valid": opposed, "valid_every": 3, **QUIET}
    result = learner().fit(endless(), steps=100, callbacks=[stopping, Rates()], **options)
    assert (result.status, [x["step"] for x in result.history]) == ("stopped", [3, 6, 9])
    assert (stopping.best_step, rates) == (3, pytest.approx([0.5, 0.5, 0.05]))
    best = learner().fit(endless(), steps=3, **options)
    np.testing.assert_array_equal(result.model["w"], best.model["w"])


def test_checkpoints_follow_records_and_are_written_once(tmp_path):
    saved = []

    class Noting(ag.snapshot.Repository):
        def save(self, step, *others, **options):
            saved.append(step)
            return super().save(step, *others, **options)

    trainer = learner(Noting(tmp_path), save_every_steps=6, save_every_epochs=2)
    trainer.fit(endless(), steps=21, valid_every=4, **QUIET)
    assert saved == [6, 8, 12, 16, 18, 21]
    lines = (tmp_path / "history.jsonl").read_text().splitlines()
    assert [json.loads(x)["step"] for x in lines] == [4, 8, 12, 16, 20, 21]


@pytest.mark.parametrize("kind", ["generator", "stateful"])
def test_a_killed_run_ends_as_the_unbroken_one(tmp_path, kind):
    def run(step):
        command = [sys.executable, streams.__file__, tmp_path / "killed", kind, str(step)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    for step in (9, 20, 33, 51, 65) if LONG else (33,):
        assert run(step).returncode == -signal.SIGKILL
    assert ag.snapshot.Repository(tmp_path / "killed").steps()
    assert json.loads(run(-1).stdout) == streams.outcome(tmp_path / "whole", kind)


def test_a_stateful_loader_is_not_replayed(tmp_path):
    learner(tmp_path).fit(Counted(), steps=200, valid_every=100, **QUIET)
    data = Counted()
    resumed = learner(tmp_path).fit(data, steps=210, valid_every=100, resume=True, **QUIET)
    assert data.made == 11  # with the one that is read ahead
    same(resumed, learner().fit(endless(), steps=210, valid_every=100, **QUIET))


def nodes_loader(seed=0):
    """It starts the next epoch by itself when it is given the state at the end of one."""
    import torch
    from torchdata import nodes

    sampler = torch.utils.data.DistributedSampler(range(5), 1, 0)
    return nodes.Loader(nodes.Mapper(nodes.SamplerWrapper(sampler), batch_at))


LOADERS = {
    "torchdata": streams.torchdata_loader,
    "torchdata nodes": nodes_loader,
    "grain": lambda seed=0: streams.grain_dataset(),
    "grain iterator": lambda seed=0: iter(streams.grain_dataset()),
}


@pytest.mark.parametrize("every", [4, None])
@pytest.mark.parametrize("name", LOADERS)
def test_real_loaders_resume_at_every_step(tmp_path, name, every):
    """The second loader has another seed, so its batches are right only through the state."""
    make, options = LOADERS[name], {"steps": 15, "valid": VALID, "valid_every": every}
    whole = learner().fit(make(), **options, **QUIET)
    for step in range(1, 15) if LONG else (3, 4, 5, 6, 12):
        interrupted(learner(tmp_path / str(step)), make(), step, **options)
        assert ag.snapshot.Repository(tmp_path / str(step)).load(step)["loaders"][0]["state"]
        same(learner(tmp_path / str(step)).fit(make(1), resume=True, **options, **QUIET), whole)


@pytest.mark.parametrize("name", LOADERS)
def test_real_loaders_resume_again_and_again(tmp_path, name):
    """Among the steps are the ends of epochs, after which a loader's state must still move."""
    make = LOADERS[name]
    for step in 5, 6, 13, 18:
        interrupted(learner(tmp_path), make(), step, steps=22)
    resumed = learner(tmp_path).fit(make(), steps=22, resume=True, **QUIET)
    same(resumed, learner().fit(make(), steps=22, **QUIET))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_with_workers_resumes(tmp_path):
    whole = learner().fit(streams.torchdata_loader(num_workers=1), steps=9, **QUIET)
    interrupted(learner(tmp_path), streams.torchdata_loader(num_workers=1), 4, steps=9)
    data = streams.torchdata_loader(num_workers=1)
    same(learner(tmp_path).fit(data, steps=9, resume=True, **QUIET), whole)


@pytest.mark.parametrize("make", [endless, Counted, streams.torchdata_loader, LOADERS["grain"]])
@pytest.mark.parametrize("saves", [False, True])
def test_later_calls_go_on_with_the_same_stream(tmp_path, make, saves):
    data, trainer = make(), learner(tmp_path if saves else None)
    for steps in (3, 6, 12):
        result = trainer.fit(data, steps=steps, valid_every=3, resume=saves, **QUIET)
    same(result, learner().fit(make(), steps=12, valid_every=3, **QUIET))


def test_other_data_start_a_new_epoch():
    trainer = learner()
    trainer.fit(endless(), steps=3, **QUIET)
    history = trainer.fit([batch_at(7), batch_at(8)], steps=5, **QUIET).history
    assert [(x["epoch"], x["step"]) for x in history] == [(0, 3), (2, 5)]


def test_another_stream_starts_from_its_first_batch():
    trainer, data = learner(), Counted()
    trainer.fit(Counted(), steps=3, **QUIET)
    trainer.fit(data, steps=5, **QUIET)
    assert data.made == data.state["at"] == 3
    assert trainer.fit(endless(), steps=7, **QUIET).history[-1]["step"] == 7


def test_later_calls_do_not_reopen_a_loader_without_state():
    class Reshuffled:
        drawn, closed = 0, False

        def __iter__(self):
            try:
                while True:
                    self.drawn += 1
                    yield batch_at(self.drawn - 1)
            finally:
                self.closed = True

    data, trainer = Reshuffled(), learner()
    for steps in (3, 6, 9):
        result = trainer.fit(data, steps=steps, **QUIET)
    same(result, learner().fit(endless(), steps=9, valid_every=3, **QUIET))
    assert (data.drawn, data.closed) == (10, False)
    stopper = Stopper(11)
    trainer.fit(data, steps=20, callbacks=[stopper], stop=stopper.event, **QUIET)
    assert data.closed


def test_a_stream_that_runs_out_is_recorded_and_says_so():
    with pytest.warns(UserWarning, match="ran out after step 7 of 20"):
        result = learner().fit(islice(endless(), 7), steps=20, valid_every=5, **QUIET)
    assert [x["step"] for x in result.history] == [5, 7]


def test_a_state_that_no_file_can_hold_is_replayed(tmp_path):
    class Odd(Counted):
        def state_dict(self):
            return {"generator": np.random.default_rng()}

    for steps in (4, 8):
        with pytest.warns(UserWarning, match="state cannot be saved.*generator"):
            result = learner(tmp_path).fit(Odd(), steps=steps, resume=True, **QUIET)
    same(result, learner().fit(endless(), steps=8, valid_every=4, **QUIET))


class Buffered(Counted):
    """Has read four batches more than its state shows, as with a shuffle buffer."""

    def __iter__(self):
        stream = super().__iter__()
        while True:
            yield from [*islice(stream, 5)]


def test_a_state_that_lacks_a_buffer_is_not_needed_in_one_process_and_warns_in_another(tmp_path):
    data, trainer = Buffered(), learner(tmp_path)
    for steps in (3, 6):
        result = trainer.fit(data, steps=steps, **QUIET)
    same(result, learner().fit(endless(), steps=6, valid_every=3, **QUIET))
    with pytest.warns(UserWarning, match="other batches than it was about to"):
        learner(tmp_path).fit(Buffered(), steps=8, resume=True, **QUIET)


def test_a_loader_that_was_used_between_two_calls_is_restored():
    data, trainer = Counted(), learner()
    trainer.fit(data, steps=3, **QUIET)
    next(iter(data))
    result = trainer.fit(data, steps=6, **QUIET)
    same(result, learner().fit(endless(), steps=6, valid_every=3, **QUIET))


def test_a_run_resumes_on_its_second_stream(tmp_path):
    def run(folder, last):
        trainer = learner(folder)
        trainer.fit(Counted(), steps=3, **QUIET)
        return trainer.fit(endless(), steps=last, valid_every=6, **QUIET)

    run(tmp_path, 6)
    same(learner(tmp_path).fit(endless(), steps=9, resume=True, **QUIET), run(None, 9))


def test_a_second_stream_that_was_not_begun_resumes_and_one_that_ran_out_does_not(tmp_path):
    trainer, stop = learner(tmp_path), threading.Event()
    trainer.fit(endless(), steps=3, **QUIET)
    stop.set()
    trainer.fit(endless(), steps=9, stop=stop, **QUIET)
    for _ in range(2):
        with pytest.warns(UserWarning, match="ran out after step 5 of 9"):
            learner(tmp_path).fit(islice(endless(), 2), steps=9, resume=True, **QUIET)


def test_a_saved_state_needs_a_loader_that_takes_it(tmp_path):
    learner(tmp_path).fit(Counted(), steps=4, **QUIET)
    with pytest.raises(ag.DataError, match="has no load_state_dict"):
        learner(tmp_path).fit(endless(), steps=8, resume=True, **QUIET)


def test_a_saved_state_needs_the_same_pipeline(tmp_path):
    learner(tmp_path).fit(Counted(), steps=4, **QUIET)
    with pytest.raises(ag.DataError, match="cannot take the state"):
        learner(tmp_path).fit(streams.grain_dataset(), steps=8, resume=True, **QUIET)


def test_bad_arguments():
    data = Counted()
    for options, message in [
        ({"steps": -1}, "steps must be"),
        ({"steps": 1e4}, "steps must be"),
        ({"steps": 4, "valid_every": 0}, "valid_every must be"),
        ({"steps": 4, "valid_every": 2, "valid": iter(VALID)}, "several validations"),
        ({"steps": 4, "valid_every": 2, "valid": data}, "second loader"),
    ]:
        with pytest.raises(ag.AgnosticError, match=message):
            learner().fit(data, **options)
    trainer = learner()
    trainer.fit(data, steps=2, **QUIET)
    with pytest.warns(UserWarning, match="steps=2 is the total"):
        trainer.fit(data, steps=2, **QUIET)


def test_displays_count_steps():
    plain, live = io.StringIO(), io.StringIO()
    shown = [PlainRenderer(plain), LiveRenderer(live)]
    learner().fit(endless(), steps=5, valid_every=3, renderer=shown)
    assert [x.split("  ")[0] for x in plain.getvalue().splitlines()] == ["step 3/5", "step 5/5"]
    assert "step 5/5" in live.getvalue() and "100%" in live.getvalue()
