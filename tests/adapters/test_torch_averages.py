"""`train()` and `eval()` of the PyTorch drop-in, by hand and in the Hugging Face `Trainer`."""

import copy
import io
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.optim import swa_utils

import agnostic as ag
from agnostic.optim import ASGD, SGD, AdamW, Average, Clip, Groups, ScheduleFreeAdamW
from agnostic_torch import Optimizer

X = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
Y = X.sum(1) + X[:, 0].roll(1)
FREE, EMA = ScheduleFreeAdamW(lr=0.3), Average(AdamW(lr=0.3), decay=0.8)
RULES = [FREE, EMA, Clip(Groups(SGD(lr=0.1), {"*.weight": ASGD(lr=0.1, t0=0)}), value=1.0)]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc = torch.nn.Linear(8, 1)

    def forward(self, x, labels):
        return {"loss": ((self.fc(x)[:, 0] - labels) ** 2).mean()}


def start(rule, dtype=torch.float32):
    model = Net().to(dtype)
    return model, Optimizer(model.named_parameters(), rule)


def train(model, optimizer, steps, after=lambda: None):
    for _ in range(steps):
        optimizer.zero_grad()
        model(X.to(model.fc.weight.dtype), Y)["loss"].backward()
        optimizer.step()
        after()


def values(model):
    return copy.deepcopy(model.state_dict())


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_eval_gives_the_ema_of_pytorchs_averaged_model():
    (model, optimizer), theirs = start(EMA), Net()
    averaged = swa_utils.AveragedModel(theirs, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    native = torch.optim.AdamW(theirs.parameters(), lr=0.3)
    for _ in range(5):
        optimizer.train()
        train(model, optimizer, 6)
        train(theirs, native, 6, lambda: averaged.update_parameters(theirs))
        optimizer.eval(), optimizer.eval()
        with optimizer.evaluating():
            torch.testing.assert_close(values(model), values(averaged.module))
        torch.testing.assert_close(values(model), values(averaged.module))


@pytest.mark.parametrize(
    ("rule", "dtype"), [*[(x, torch.float32) for x in RULES], (FREE, torch.bfloat16)]
)
@pytest.mark.parametrize("way", ["model first", "optimizer first", "copy"])
def test_a_run_saved_at_its_average_resumes_to_the_bit(rule, dtype, way):
    unbroken, (model, optimizer) = start(rule, dtype), start(rule, dtype)
    train(*unbroken, 8), train(model, optimizer, 4)
    at_training_weights = values(model)
    with torch.inference_mode():
        optimizer.eval()
    assert not torch.equal(model.fc.weight, at_training_weights["fc.weight"])
    if way == "copy":
        model, optimizer = copy.deepcopy((model, optimizer))
    else:
        saved = through_a_file([model.state_dict(), optimizer.state_dict()])
        model, optimizer = start(rule, dtype)
        for index in (0, 1) if way == "model first" else (1, 0):
            (model, optimizer)[index].load_state_dict(saved[index])
    with pytest.raises(ag.OptimError, match=r"eval mode.*optimizer\.train\(\)"):
        train(model, optimizer, 1)
    optimizer.train()
    train(model, optimizer, 4)
    assert_equal(values(model), values(unbroken[0]))


def test_a_state_dict_of_eval_mode_as_it_was_first_written():
    """Two steps of ``Average(SGD(lr=1), decay=None)`` from zero, with the gradient ``[1, 2]``."""
    w = torch.nn.Parameter(torch.tensor([-1.5, -3.0]))
    optimizer = Optimizer([("w", w)], Average(SGD(), decay=None), compile=False)
    file = Path(__file__).parents[1] / "fixtures" / "torch-optimizer-eval-v1.pt"
    optimizer.load_state_dict(torch.load(file, weights_only=True))
    optimizer.train()
    assert w.tolist() == [-2, -4]
    with pytest.raises(ag.OptimError, match="keeps no average"):
        Optimizer([("w", w)], SGD()).load_state_dict(torch.load(file, weights_only=True))


def test_without_an_average_the_modes_are_the_same():
    ours, plain = start(AdamW()), start(AdamW())
    train(*ours, 3, ours[1].eval), train(*plain, 3)
    assert_equal(values(ours[0]), values(plain[0]))


def test_weights_loaded_in_eval_mode_are_kept_with_a_warning():
    model, optimizer = start(FREE)
    train(model, optimizer, 3)
    optimizer.eval()
    model.load_state_dict(values(Net()))
    with pytest.warns(RuntimeWarning, match="2 of the model's weights were overwritten"):
        optimizer.train()
    assert_equal(values(model), values(Net()))


def test_an_average_starts_from_the_weights_that_the_first_step_finds():
    early, late = start(FREE), start(FREE)
    early[1].load_state_dict(early[1].state_dict())  # as Accelerate does
    early[1].eval()
    for model, optimizer in (early, late):
        torch.nn.init.ones_(model.fc.weight)
        optimizer.train()
        train(model, optimizer, 3)
    assert_equal(values(early[0]), values(late[0]))


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage is deprecated")
def test_a_distributed_checkpoint_of_eval_mode_loads_in_eval_mode_alone(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict

    def load():
        state = state_dict.get_optimizer_state_dict(*resumed)
        checkpoint.load(state, checkpoint_id=tmp_path)
        state_dict.set_optimizer_state_dict(*resumed, state)
        resumed[0].load_state_dict(ours[0].state_dict())

    ours, resumed = start(FREE), start(FREE)
    train(*ours, 3, lambda: (ours[1].eval(), ours[1].train()))
    ours[1].eval()
    checkpoint.save(state_dict.get_optimizer_state_dict(*ours), checkpoint_id=tmp_path)
    with pytest.raises(checkpoint.CheckpointException, match="Missing key"):
        load()
    resumed[1].eval()
    load()
    for model, optimizer in (ours, resumed):
        optimizer.train()
        train(model, optimizer, 2)
    assert_equal(values(resumed[0]), values(ours[0]))


def trainer(rule, folder, callbacks=None, **options):
    import transformers

    model, optimizer = start(rule)
    rows = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
    usual = {"max_steps": 14, "per_device_train_batch_size": 4, "save_steps": 4, "eval_steps": 4}
    quiet = {"disable_tqdm": True, "report_to": [], "use_cpu": True, "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments(folder, **quiet, **usual | options)
    given = {"train_dataset": rows, "eval_dataset": rows, "callbacks": callbacks}
    return transformers.Trainer(model, arguments, optimizers=(optimizer, None), **given)


@pytest.mark.parametrize("rule", [FREE, EMA])
def test_the_trainer_evaluates_saves_and_resumes_at_the_average(rule, tmp_path):
    import transformers

    averages = {}

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            with optimizer.optimizer.evaluating():
                averages[state.global_step] = values(model), model(X, Y)["loss"].item()

    unevaluated = trainer(rule, tmp_path, [Watch], save_strategy="no")
    unevaluated.train()
    assert unevaluated.evaluate()["eval_loss"] == pytest.approx(averages[14][1], rel=1e-5)

    evaluated = trainer(rule, tmp_path, eval_strategy="steps")
    evaluated.train()
    losses = {x["step"]: x["eval_loss"] for x in evaluated.state.log_history if "eval_loss" in x}
    for step in (4, 8, 12):
        assert losses[step] == pytest.approx(averages[step][1], rel=1e-5)
        assert_equal(
            load_file(tmp_path / f"checkpoint-{step}/model.safetensors"), averages[step][0]
        )

    for resumed in (trainer(rule, tmp_path, eval_strategy="steps"), evaluated):
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-8"))
        resumed.evaluate()
        assert_equal(values(resumed.model), averages[14][0])


@pytest.mark.parametrize("rule", [FREE, EMA])
@pytest.mark.parametrize("ends_in_eval_mode", [False, True])
def test_the_best_model_stays_loaded(rule, ends_in_eval_mode, tmp_path):
    import transformers

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == (12 if ends_in_eval_mode else 11)

    # The highest loss counts as the best, so that the best checkpoint is an early one.
    best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps"}
    for checkpoint in (None, str(tmp_path / "checkpoint-8")):
        run = trainer(rule, tmp_path, [Stop], **best)
        run.train(checkpoint)
        assert run.state.best_global_step == 4
        assert run.evaluate()["eval_loss"] == run.state.best_metric


def test_a_checkpoint_without_an_evaluation_warns_and_resumes(tmp_path):
    whole, resumed = trainer(FREE, tmp_path), trainer(FREE, tmp_path, save_strategy="no")
    with pytest.warns(RuntimeWarning, match="saved in train mode") as said:
        whole.train()
    assert len(said) == 1
    resumed.train(str(tmp_path / "checkpoint-8"))
    assert_equal(values(resumed.model), values(whole.model))


@pytest.mark.parametrize("method", ["step", "eval", "train"])
@pytest.mark.parametrize("write", [0, 1, 2])
def test_ctrl_c_between_two_writes_leaves_the_call_whole(method, write, monkeypatch):
    def outcome(interrupted):
        params = [torch.nn.Parameter(torch.ones(2)) for _ in range(3)]
        params[2].data = params[1].data
        optimizer = Optimizer(params, Average(SGD(lr=1.0), decay=None), compile=False)
        for p in params:
            p.grad = torch.ones(2)
        optimizer.step(), optimizer.step()
        if method == "train":
            optimizer.eval()
        calls, copy_ = iter(range(99)), torch.Tensor.copy_

        def interrupting(x, value):
            copy_(x, value)
            if next(calls) == write:
                raise KeyboardInterrupt

        if interrupted:
            with monkeypatch.context() as patch:
                patch.setattr(torch.Tensor, "copy_", interrupting)
                with pytest.raises(KeyboardInterrupt):
                    getattr(optimizer, method)()
        else:
            getattr(optimizer, method)()
        return params, optimizer.state_dict()["state"]

    assert_equal(outcome(True), outcome(False))


@pytest.mark.parametrize("strategy", ["no", "steps", "epoch"])
def test_the_manuals_callback_saves_the_average(strategy, tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "drop-ins.md").read_text(encoding="utf-8")
    exec(
        next(x for x in manual.split("```") if "SaveAverage" in x).removeprefix("python"),
        names := {},
    )
    run = trainer(FREE, tmp_path, [names["SaveAverage"]], save_strategy=strategy)
    run.train()  # which would warn of a checkpoint in train mode
    run.save_model()
    plain = trainer(FREE, tmp_path, save_strategy="no")
    plain.train(), plain.evaluate()
    assert_equal(load_file(tmp_path / "model.safetensors"), values(plain.model))
