"""Frozen weights are stored once for a run, and never come back stale."""

import os
import shutil
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
from learner_run import At, assert_same_bits
from support import BACKENDS, LONG

FIXTURES = Path(__file__).parents[1] / "fixtures"
WIDTH, NUMPY = 128, ag.get_backend("numpy")
BASE_BYTES = 4 * WIDTH**2
KINDS = pytest.mark.parametrize("kind", ["params", "buffers"])


def draw(name, *shape):
    return ag.random.uniform(ag.random.fold(ag.random.key(0), name), shape) - np.float32(0.5)


def loss_fn(params, batch, ctx):
    """Beside the base there is a running mean, and a table that changes once, in step 7."""
    xp, held = ag.array_namespace(ctx.key), {**params, **ctx.buffers}
    hidden = xp.tanh(batch[0] @ held["base"]) - held["mean"][0, :] + held["late"][0, :]
    seen = held["seen"] + 1
    buffers = {
        **ctx.buffers,
        "seen": seen,
        "mean": 0.9 * held["mean"] + 0.1 * xp.mean(hidden, axis=0),
        "late": xp.where(seen == 7, held["late"] + 1, held["late"]),
    }
    return xp.mean((hidden @ held["head"] - batch[1]) ** 2), ag.train.Aux(buffers)


def make_learner(folder=None, kind="buffers", be=NUMPY, base=None, **options):
    width = WIDTH if base is None else len(base)
    trees = {
        "params": {"head": draw("head", width)},
        "buffers": {name: np.zeros((2, width), np.float32) for name in ("mean", "late")},
    }
    trees["buffers"]["seen"] = np.zeros((), np.int32)
    trees[kind]["base"] = draw("base", width, width) if base is None else base
    rule = ag.optim.AdamW(0.05)
    if kind == "params":
        rule = ag.optim.Groups(rule, {"base": "frozen"})
    params, buffers = trees.values() if be is NUMPY else ag.convert([*trees.values()], be)
    return ag.train.Learner(loss_fn, params, rule, buffers, directory=folder, **options)


def fit(learner, epochs=4, *callbacks, width=WIDTH, stop_at=None, **options):
    """Epochs of three steps."""
    stop, batches = threading.Event(), ag.train.Batches((draw("x", 12, width), draw("y", 12)), 4)
    callbacks = [ag.train.EarlyStopping(patience=9), At(stop_at, lambda _: stop.set()), *callbacks]
    return learner.fit(
        batches, epochs, callbacks=callbacks, stop=stop, renderer="silent", **options
    )


def large_files(folder):
    """Those that could hold the base, each with what changes if it is written again."""
    found = {path: path.stat() for path in folder.rglob("*") if path.is_file()}
    return {k: (x.st_ino, x.st_mtime_ns) for k, x in found.items() if x.st_size >= BASE_BYTES}


def the_base_file(folder):
    (path,) = large_files(folder)
    assert path.stat().st_size < 1.2 * BASE_BYTES
    return path


@KINDS
@pytest.mark.parametrize("be", [x for x in BACKENDS if LONG or x != "tensorflow"], indirect=True)
def test_the_base_is_written_once_also_across_a_resume(be, kind, tmp_path):
    repository = ag.snapshot.Repository(tmp_path)
    fit(make_learner(repository, kind, be, save_every_steps=1), stop_at=4)
    first = large_files(tmp_path)
    result = fit(make_learner(repository, kind, be, save_every_steps=1), resume=True)
    assert_same_bits(result, fit(make_learner(None, kind, be)))
    assert repository.steps() == list(range(1, 13))
    assert large_files(tmp_path) == first
    the_base_file(tmp_path)
    saved = ag.snapshot.load(repository.path(12))
    for model in (saved, saved["extras"]["EarlyStopping"]["model"]):
        np.testing.assert_array_equal(model[kind]["base"], draw("base", WIDTH, WIDTH))


@pytest.mark.parametrize("step", [2, 6, 7, 10])
def test_buffers_that_change_are_saved_as_they_are(step, tmp_path):
    fit(make_learner(tmp_path, save_every_steps=1), stop_at=step)
    late = ag.snapshot.Repository(tmp_path).load(step, subtree="buffers.late")
    assert set(late.flat) == {step >= 7}
    assert_same_bits(fit(make_learner(tmp_path), resume=True), fit(make_learner()))


@KINDS
def test_one_value_that_is_written_behind_the_learners_back_is_saved(kind, tmp_path):
    base, repository = draw("base", WIDTH, WIDTH), ag.snapshot.Repository(tmp_path)
    write = At(5, lambda _: base.__setitem__((77, 77), 3.0))
    fit(make_learner(repository, kind, base=base, donate=True), 2, write)
    held = [repository.load(step, subtree=f"{kind}.base")[77, 77] for step in (3, 6)]
    assert held == [draw("base", WIDTH, WIDTH)[77, 77], 3.0]


@KINDS
def test_the_saved_base_takes_the_place_of_another(kind, tmp_path):
    fit(make_learner(tmp_path, kind), stop_at=4)
    other = make_learner(tmp_path, kind, base=draw("other", WIDTH, WIDTH))
    assert_same_bits(fit(other, resume=True), fit(make_learner(None, kind)))


@KINDS
def test_a_resumed_run_holds_no_second_copy_and_a_save_makes_none(kind, tmp_path):
    width, peaks = 1024, []
    batches = ag.train.Batches((draw("x", 4, width), draw("y", 4)), 4)
    base, options = draw("base", width, width), {"renderer": "silent", "resume": True}

    def learner():
        return make_learner(tmp_path, kind, base=base, donate=True, compile=False)

    class Measure(ag.train.Callback):
        def on_step(self, run):
            """Until here the file was checked, which takes the room of one tensor."""
            if run.step == 3:
                tracemalloc.reset_peak()

        def on_end(self, run):
            peaks.append(tracemalloc.get_traced_memory()[1])

    learner().fit(batches, 1, **options)
    resumed = learner()
    tracemalloc.start()
    try:
        resumed.fit(batches, 3, callbacks=[Measure()], **options)
    finally:
        tracemalloc.stop()
    assert peaks[0] < base.nbytes / 2


def test_files_go_with_the_last_step_that_needs_them(tmp_path):
    base, counts = draw("base", WIDTH, WIDTH), []
    arguments = np.ones(1), ag.optim.SGD(), base, 0, ag.snapshot.Repository(tmp_path, 2)
    learner = ag.train.Learner(lambda w, *_: w[0], *arguments, donate=True)
    for epochs in range(1, 5):
        learner.fit([np.ones(1)], epochs, renderer="silent")
        counts.append(len(large_files(tmp_path)))
        base += epochs == 1
    assert counts == [1, 2, 1, 1]


def test_a_rewind_keeps_the_base(tmp_path):
    fit(make_learner(tmp_path), 3)
    ag.snapshot.Repository(tmp_path).path(9).write_bytes(b"damaged")
    with pytest.warns(RuntimeWarning, match="tep 6"):
        fit(make_learner(tmp_path, save_every_steps=1), resume=True, stop_at=8)
    the_base_file(tmp_path)
    with pytest.warns(RuntimeWarning, match="tep 8"):
        assert_same_bits(fit(make_learner(tmp_path), resume=True), fit(make_learner()))


def test_a_folder_whose_steps_were_deleted_takes_another_base(tmp_path):
    fit(make_learner(tmp_path), 2)
    for path in tmp_path.glob("step-*.safetensors"):
        path.unlink()
    other = draw("other", WIDTH, WIDTH)
    batches = ag.train.Batches((draw("x", 12, WIDTH), draw("y", 12)), 4)
    make_learner(tmp_path, base=other).fit(batches, 6, renderer="silent")
    the_base_file(tmp_path)
    saved = ag.snapshot.Repository(tmp_path).load(18, subtree="buffers.base")
    np.testing.assert_array_equal(saved, other)


def test_a_kill_before_any_rename_or_removal_leaves_a_run_that_resumes(tmp_path, monkeypatch):
    folder, left, lock = tmp_path / "run", [], threading.Lock()

    def copying_first(call):
        def wrapper(*arguments, **options):
            with lock:
                left.append(shutil.copytree(folder, tmp_path / str(len(left))))
                return call(*arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        expected = fit(make_learner(ag.snapshot.Repository(folder, 1), compile=False), 3)
    latest = [max(ag.snapshot.Repository(x).steps(), default=0) for x in left]
    assert latest == sorted(latest) and set(latest) == {0, 3, 6, 9}
    for copy in left:
        assert_same_bits(fit(make_learner(copy, compile=False), 3, resume=True), expected)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [Path.unlink, flip_a_bit])
def test_a_missing_or_damaged_base_is_named(harm, tmp_path):
    fit(make_learner(tmp_path), 2)
    harm(path := the_base_file(tmp_path))
    with pytest.raises(ag.SnapshotError, match=path.name):
        fit(make_learner(tmp_path), resume=True)


@pytest.mark.parametrize("harm", [Path.unlink, flip_a_bit])
def test_a_base_that_is_harmed_during_the_run_is_written_again(harm, tmp_path):
    repository = ag.snapshot.Repository(tmp_path)
    strike = At(5, lambda _: (repository.wait(), harm(the_base_file(tmp_path))))
    fit(make_learner(repository), 2, strike)
    assert_same_bits(fit(make_learner(tmp_path), resume=True), fit(make_learner()))


def test_a_buffer_that_turns_non_finite_is_noticed_among_frozen_ones(tmp_path):
    base = draw("base", WIDTH, WIDTH)
    spoil = At(6, lambda _: base.__setitem__((0, 0), np.nan))
    fit(make_learner(tmp_path, base=base, donate=True), 3, spoil)
    with pytest.warns(RuntimeWarning, match="Resuming from step 3"):
        assert_same_bits(fit(make_learner(tmp_path), resume=True), fit(make_learner()))


def test_a_small_model_keeps_checkpoints_of_one_file(tmp_path):
    fit(make_learner(tmp_path / "run", base=draw("base", 120, 120)), 1, width=120)
    names = sorted(path.name for path in (tmp_path / "run").iterdir())
    assert names == ["history.jsonl", "step-00000003.safetensors"]
    alone = shutil.copy(tmp_path / "run" / names[1], tmp_path)
    assert ag.snapshot.load(alone)["version"] == 1


def test_the_first_checkpoint_with_frozen_weights_still_resumes(tmp_path):
    """The fixture was written once. Never make it anew."""
    shutil.copytree(FIXTURES / "learner-frozen-v1", tmp_path, dirs_exist_ok=True)
    path, steps = the_base_file(tmp_path), []
    watch = [At(step, lambda run: steps.append(run.step)) for step in (8, 9)]
    result, expected = fit(make_learner(tmp_path), 4, *watch, resume=True), fit(make_learner())
    assert (steps, the_base_file(tmp_path)) == ([9], path)
    np.testing.assert_allclose(result.model["head"], expected.model["head"], atol=1e-5)
    assert result.history == [pytest.approx(x, rel=1e-4) for x in expected.history]


@pytest.mark.parametrize("be", [x for x in BACKENDS if x == "torch"], indirect=True)
def test_the_checkpoints_of_a_lora_model_are_small(be, tmp_path):
    import peft
    import torch
    import transformers

    import agnostic_torch

    def train(folder, epochs):
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 1024}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
        module = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter).train()
        model = agnostic_torch.trainable(module, lambda m, x, ctx: m(x, labels=x).loss)
        arguments = model.loss_fn, model.params, ag.optim.AdamW(0.01), model.buffers, 0, folder
        options = {"callbacks": [ag.train.EarlyStopping()], "resume": bool(folder)}
        learner = ag.train.Learner(*arguments, compile=False)
        return learner.fit([torch.arange(16).reshape(2, 8)], epochs, renderer="silent", **options)

    def size():
        return sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())

    base = sum(x.nbytes for x in train(tmp_path, 1).buffers.values())
    first = size()
    assert_same_bits(train(tmp_path, 3), train(None, 3))
    assert base < first < 1.05 * base
    assert size() - first < 0.05 * base
