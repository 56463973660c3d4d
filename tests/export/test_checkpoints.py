"""Checkpoints that the real Trainer, Orbax and Keras wrote, as runs."""

import copy
import json
import os
import shutil
import zipfile

import jax
import keras
import numpy as np
import optax
import orbax.checkpoint as ocp
import peft
import pytest
import torch
import transformers
from flax import linen, nnx
from flax.training import train_state

import agnostic as ag
import agnostic_jax
import agnostic_tensorflow
import agnostic_torch
from port.kit import assert_same_bits

STEPS, SAVED = 12, 6
TOKENS = np.random.default_rng(0).integers(0, 16, (2, 5))
X, Y = np.random.default_rng(1).normal(size=(2, 8, 3)).astype("float32")


def assert_same_run(loaded, exported):
    assert_same_bits(loaded, exported)
    np.testing.assert_equal(loaded["optimizer"], exported["optimizer"])
    assert loaded["step"] == exported["step"]


def llama():
    """Most of its tensors have one shape, so that a mix-up would not show in the shapes."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


class Trained(transformers.TrainerCallback):
    """Trains on one batch, and notes the live run at the checkpoint."""

    def __init__(self, folder, model, optimizers=(None, None), **settings):
        usual = {"max_steps": STEPS, "save_steps": SAVED, "logging_steps": 2, "weight_decay": 0.1}
        quiet = {"use_cpu": True, "disable_tqdm": True, "dataloader_pin_memory": False}
        self.args = transformers.TrainingArguments(
            folder, learning_rate=0.01, **quiet, **usual | settings
        )
        self.model, self.folder = model, folder / f"checkpoint-{SAVED}"
        data = [{"input_ids": x, "labels": x} for x in TOKENS]
        transformers.Trainer(
            model,
            self.args,
            train_dataset=data,
            eval_dataset=data,
            callbacks=[self],
            optimizers=optimizers,
        ).train()

    def on_save(self, args, state, control, optimizer, lr_scheduler, **kwargs):
        if state.global_step == SAVED:
            self.run = agnostic_torch.export_run(self.model, optimizer, lr_scheduler)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    settings = {"lr_scheduler_type": "cosine", "warmup_steps": 2, "max_grad_norm": 0.5}
    return Trained(tmp_path_factory.mktemp("trainer"), llama(), **settings)


@pytest.fixture
def folder(trained, tmp_path):
    """A copy of the checkpoint, to spoil."""
    return shutil.copytree(trained.folder, tmp_path / "checkpoint")


def unclipped(*args, **kwargs):
    with pytest.warns(UserWarning, match="The run does not clip"):
        return agnostic_torch.load_run(*args, **kwargs)


def test_a_trainers_checkpoint_is_its_live_run(trained, folder):
    (folder / "training_args.bin").unlink()
    assert_same_run(unclipped(folder), trained.run)


def test_a_trainers_run_goes_on_with_its_clipping(trained):
    run, model = agnostic_torch.load_run(trained.folder, args=trained.args), llama()
    with pytest.raises(ag.PortError, match=r"ag\.optim\.Clip\(") as refused:
        rule = ag.optim.AdamW(lr=0.01)
        agnostic_torch.import_run(
            run, model, agnostic_torch.Optimizer(model.named_parameters(), rule)
        )
    optimizer = agnostic_torch.Optimizer(model.named_parameters(), refused.value.rule)
    agnostic_torch.import_run(run, model, optimizer)
    for _ in range(SAVED, STEPS):
        optimizer.zero_grad()
        model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
        assert torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]) > 0.5
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), trained.model.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({"logging_steps": 500, "max_steps": 13, "optim": "adamw_torch"}, True),
        ({"warmup_steps": 0.25, "optim": "sgd", "optim_args": "momentum=0.9"}, True),
        ({"warmup_steps": 2, "logging_steps": 500, "optim": "adagrad"}, False),  # one rate
        ({"logging_steps": 500, "optim": "rmsprop"}, False),  # a cosine is also half-way down
        ({"warmup_steps": 8, "lr_scheduler_type": "cosine", "optim": "adafactor"}, False),
        ({"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"lr_end": 1e-3}}, False),
        (
            {
                "lr_scheduler_type": "warmup_stable_decay",
                "lr_scheduler_kwargs": {"num_decay_steps": 3},
            },
            False,
        ),
    ],
)
def test_a_schedule_is_shown_by_its_rates_or_must_be_stated(settings, shown, tmp_path):
    trained = Trained(tmp_path, llama(), **settings)
    args = None if shown else {"lr_scheduler_type": "linear", **settings}
    assert_same_run(unclipped(trained.folder, args=args), trained.run)
    if not shown:
        with pytest.raises(ag.PortError, match="do not settle it"):
            agnostic_torch.load_run(trained.folder)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"lr_scheduler_type": "linear", "warmup_steps": 2}, "the rate of step 7 was 0.00654508,"),
        ({"lr_scheduler_type": "cosine"}, "not that of args="),
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, "does not follow a metric"),
        ({"lr_scheduler_type": "cosin"}, "describes no schedule"),
        ({"warmup_step": 2}, "no 'warmup_step'.*warmup_steps"),
        ({"max_grad_norm": "1"}, "max_grad_norm"),
        ("cosine", "Expected TrainingArguments or a dict"),
    ],
)
def test_wrong_arguments_are_refused(args, message, trained):
    with pytest.raises(ag.PortError, match=message):
        agnostic_torch.load_run(trained.folder, args=args)


def test_a_schedule_that_follows_a_metric(tmp_path):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"}
    settings = {"mode": "max", "patience": 0, "factor": 0.5}
    trained = Trained(tmp_path, llama(), lr_scheduler_kwargs=settings, **plateau)
    assert torch.load(trained.folder / "scheduler.pt")["_last_lr"][0] < 0.01
    assert_same_run(unclipped(trained.folder), trained.run)


def frozen():
    model = llama()
    model.model.layers[0].requires_grad_(False)
    return model


def lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


class Bigram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = torch.nn.Embedding(16, 4), torch.nn.Linear(4, 16)

    def forward(self, input_ids, labels):
        logits = self.head(self.words(input_ids)).mT
        return {"loss": torch.nn.functional.cross_entropy(logits, labels)}


@pytest.mark.parametrize(
    ("make", "message"), [(frozen, "were frozen"), (lora, "PEFT"), (Bigram, "no config.json")]
)
def test_what_a_config_does_not_describe_needs_the_model(make, message, tmp_path):
    trained, model = Trained(tmp_path, make()), make()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ag.PortError, match=message):
        agnostic_torch.load_run(trained.folder)
    assert_same_run(unclipped(trained.folder, model), trained.run)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_an_optimizer_of_the_users_is_read_if_its_order_is_known(tmp_path):
    def train(name, groups, cls=torch.optim.Adam):
        model = llama()
        optimizer = cls(groups(list(model.named_parameters())), 0.01, weight_decay=0.1)
        return Trained(tmp_path / name, model, (optimizer, None))

    named = train("named", lambda pairs: [{"params": pairs[:7:-1]}, {"params": pairs[:8]}])
    plain = train("plain", lambda pairs: [p for _, p in pairs])
    for trained in (named, plain):
        assert_same_run(unclipped(trained.folder), trained.run)
    turned = train("turned", lambda pairs: [p for _, p in pairs[::-1]])
    with pytest.raises(ag.PortError, match=r"should be that of 'model\.embed_tokens\.weight'"):
        agnostic_torch.load_run(turned.folder)
    other = train("other", lambda pairs: pairs, torch.optim.NAdam)
    with pytest.raises(ag.PortError, match="this optimizer has the settings"):
        agnostic_torch.load_run(other.folder)


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "pytorch_model.bin"])
def test_no_pickle_runs(name, folder):
    if name == "pytorch_model.bin":
        (folder / "model.safetensors").unlink()
    torch.save({"state": Payload(folder / "ran")}, folder / name)
    with pytest.raises(ag.PortError, match="would have to run code"):
        agnostic_torch.load_run(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "trainer_state.json"])
def test_a_missing_or_damaged_file_leaves_the_weights(name, trained, folder):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(ag.PortError, match=f"Cannot read .*{name}"):
        agnostic_torch.load_run(folder)
    (folder / name).unlink()
    with pytest.raises(ag.PortError, match=f"has no {name}.*optimizer=False"):
        agnostic_torch.load_run(folder)
    model = llama()
    agnostic_torch.import_run(agnostic_torch.load_run(folder, optimizer=False), model)
    saved = ag.port.load_weights(folder, "torch")
    torch.testing.assert_close(dict(model.named_parameters()), saved, atol=0, rtol=0)


def test_what_is_unknown_is_said(trained, folder):
    config = json.loads((folder / "config.json").read_text()) | {"transformers_version": "5.0.0"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "scaler.pt").touch()
    with pytest.warns(UserWarning, match=r"(?s)5\.0\.0 wrote it.*loss scale"):
        agnostic_torch.load_run(folder, args=trained.args)
    with pytest.raises(ag.PortError, match="Name one of its checkpoints: 'checkpoint-12', "):
        agnostic_torch.load_run(trained.folder.parent)


TX = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 9)))


class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(3)(linen.BatchNorm(use_running_average=False)(linen.Dense(3)(x)))


class State(train_state.TrainState):
    batch_stats: dict


def scrambled(tree, count=4):
    """`tree` with other values in every array, as training would leave it."""
    rng = np.random.default_rng(count)

    def new(x):
        return (rng.random(x.shape) if x.dtype.kind == "f" else np.full(x.shape, count)).astype(
            x.dtype
        )

    return jax.tree.map(new, tree)


def linen_state(count, tx=TX):
    variables = jax.eval_shape(Net().init, jax.random.key(0), X)
    state = jax.eval_shape(lambda x: State.create(apply_fn=None, tx=tx, **x), variables)
    return jax.device_put(scrambled(state, count))


def linen_run(state):
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    return agnostic_jax.export_run(variables, state.opt_state, tx=state.tx, module=Net(), example=X)


def save(path, tree):
    with ocp.StandardCheckpointer() as writer:
        writer.save(path, tree)
    return path


@pytest.mark.parametrize("tx", [TX, agnostic_jax.as_optax(ag.optim.Adam())], ids=["optax", "ours"])
def test_orbax_gives_the_latest_step_or_the_one_named(tx, tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave(linen_state(step, tx)))
    for path, step in ((tmp_path, 10), (tmp_path / "9", 9)):
        run = agnostic_jax.load_run(path, tx=tx, module=Net(), example=X)
        assert_same_run(run, linen_run(linen_state(step, tx)))
        assert run["step"] == step


def test_orbax_items_are_found_by_name_and_the_rest_is_reported(tmp_path):
    state = linen_state(4)
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    items = {"weights": variables, "ema": state.params, "adam": {"state": state.opt_state}}
    items = {name: ocp.args.StandardSave(x) for name, x in items.items()}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(4, args=ocp.args.Composite(**items, notes=ocp.args.JsonSave({"seed": 0})))
    with pytest.raises(ag.PortError, match=r"no 'opt_state' among .*'adam\.state'"):
        agnostic_jax.load_run(tmp_path, tx=TX)
    with pytest.warns(UserWarning, match=r"leaves out the checkpoint's 'ema'\.$"):
        run = agnostic_jax.load_run(
            tmp_path, tx=TX, opt_state="adam.state", module=Net(), example=X
        )
    assert_same_run(run, linen_run(state))
    with pytest.raises(ag.PortError, match="Pass one of the checkpoint's paths as params="):
        agnostic_jax.load_run(tmp_path, params="wieghts")


def test_orbax_with_a_bare_tree_of_sharded_weights(tmp_path):
    params = {"model": [{"kernel": X}], "head": {"kernel": Y}}
    mesh = jax.sharding.Mesh(jax.devices()[:1], "rows")
    placed = jax.device_put(params, jax.NamedSharding(mesh, jax.P("rows")))
    run = agnostic_jax.load_run(save(tmp_path / "saved", placed))
    assert_same_run(run, agnostic_jax.export_run(params))


def test_orbax_with_an_nnx_model(tmp_path):
    def make():
        rngs = nnx.Rngs(0)
        layers = (
            nnx.Linear(3, 3, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
            nnx.BatchNorm(3, rngs=rngs),
        )
        return nnx.Sequential(*layers)

    model = make()
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    for node in (model, optimizer):
        nnx.update(node, jax.device_put(scrambled(nnx.state(node, nnx.Not(nnx.RngState)))))
    path = save(tmp_path / "c", {"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    with pytest.raises(ag.PortError, match="as module="):
        agnostic_jax.load_run(path, tx=TX)
    run = agnostic_jax.load_run(path, tx=TX, module=nnx.eval_shape(make))
    assert_same_run(run, agnostic_jax.export_run(model, optimizer))


def test_orbax_refuses_what_does_not_fit(tmp_path):
    path = save(tmp_path / "saved", linen_state(4))
    assert agnostic_jax.load_run(path)["optimizer"] is None
    with pytest.raises(ag.PortError, match=r"opt_state does not fit: missing .*trace"):
        agnostic_jax.load_run(path, tx=optax.sgd(0.1, momentum=0.9))
    with pytest.raises(ag.PortError, match=r"is neither\. Name one of its folders: 'saved'"):
        agnostic_jax.load_run(tmp_path)
    os.truncate(path / "_METADATA", 20)
    with pytest.raises(ag.PortError, match="Orbax cannot read"):
        agnostic_jax.load_run(path)


@pytest.fixture
def fitted():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(3), keras.layers.BatchNormalization(), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    rate = keras.optimizers.schedules.CosineDecay(0.1, 9)
    model.compile(keras.optimizers.AdamW(rate, global_clipnorm=1.0), "mse", run_eagerly=True)
    for _ in range(2):
        model.train_on_batch(X, Y)
    return model


def test_a_keras_file_is_its_live_run(fitted, tmp_path):
    fitted.save(tmp_path / "model.keras")
    run = agnostic_tensorflow.load_run(tmp_path / "model.keras")
    assert_same_run(run, agnostic_tensorflow.export_run(fitted, fitted.optimizer))
    assert run["step"] == 2


@pytest.mark.filterwarnings("default")
def test_an_optimizer_that_keras_would_reset_is_refused(fitted, tmp_path):
    fitted.layers[0].trainable = False
    fitted.save(path := tmp_path / "model.keras")
    with pytest.raises(ag.PortError, match=r"Skipping variable loading.*optimizer=False"):
        agnostic_tensorflow.load_run(path)
    run = agnostic_tensorflow.load_run(path, optimizer=False)
    assert_same_run(run, agnostic_tensorflow.export_run(fitted))


def test_a_keras_file_runs_no_code(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Lambda(lambda x: x)])
    model.save(path := tmp_path / "model.keras")
    with pytest.raises(ag.PortError, match="Lambda"):
        agnostic_tensorflow.load_run(path)
    zipfile.ZipFile(path, "w").close()
    with pytest.raises(ag.PortError, match="Keras cannot load"):
        agnostic_tensorflow.load_run(path)
    with pytest.raises(ag.PortError, match=r"Expected a \.keras file"):
        agnostic_tensorflow.load_run(path.rename(tmp_path / "model.h5"))


@pytest.mark.parametrize("adapter", [agnostic_torch, agnostic_jax, agnostic_tensorflow])
def test_only_a_path_on_this_machine_is_read(adapter):
    with pytest.raises(ag.PortError, match="nothing is there"):
        adapter.load_run("someone/model.keras")
    with pytest.raises(ag.PortError, match="Expected the path of a checkpoint"):
        adapter.load_run({})
