"""`as_optax` beside optax's own optimizers, in chains, under `scan` and with Flax."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import agnostic as ag
from agnostic_jax import as_optax
from optim_support import assert_close

X = jnp.asarray(np.random.default_rng(0).normal(size=(16, 4)), "float32")
Y = jnp.arange(16) % 3
OURS, THEIRS = as_optax(ag.optim.AdamW(lr=0.01, like="optax")), optax.adamw(0.01)


def loss(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean()


def train_linen(tx):
    model = flax.linen.Sequential([flax.linen.Dense(8), jnp.tanh, flax.linen.Dense(3)])
    params = flax.core.freeze(model.init(jax.random.key(0), X))

    def step(state, _):
        value, grads = jax.value_and_grad(lambda p: loss(model.apply(p, X)))(state.params)
        return state.apply_gradients(grads=grads), value

    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    state, losses = jax.jit(lambda state: jax.lax.scan(step, state, length=20))(state)
    assert losses[-1] < losses[0]
    return state.params.unfreeze(), losses


def test_it_trains_a_linen_model_in_a_chain_under_scan():
    chains = [optax.chain(optax.clip(0.05), tx, optax.scale(0.5)) for tx in (OURS, THEIRS)]
    assert_close(*map(train_linen, chains), rtol=1e-4)


def test_it_works_under_a_mask_and_with_injected_rates():
    def masked(tx):
        parts = {"matrix": tx, "vector": optax.set_to_zero()}
        label = {1: "vector", 2: "matrix"}
        return optax.partition(parts, lambda tree: jax.tree.map(lambda p: label[p.ndim], tree))

    def ours(learning_rate):
        return masked(as_optax(ag.optim.SGD(lr=learning_rate, momentum=0.9)))

    rate = optax.linear_schedule(0.1, 0.01, 10)
    injected = optax.inject_hyperparams(ours)(rate)
    assert_close(train_linen(injected), train_linen(masked(optax.sgd(rate, 0.9))))


def test_it_trains_an_nnx_model():
    def train(tx):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), jnp.tanh, nnx.Linear(8, 3, rngs=rngs))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda model: loss(model(X)))(model))

        for _ in range(10):
            step(model, optimizer)
        return jax.tree.leaves(nnx.state(model))

    assert_close(train(OURS), train(THEIRS), rtol=1e-4)


def test_its_state_is_the_rules_own():
    params = {"layers": [{"w": jnp.ones(2)}], "skipped": None, "b": jnp.ones(())}
    assert_close(OURS.init(params), ag.optim.AdamW().init(params), rtol=0)
    assert_close(OURS.init(jnp.ones(2)), ag.optim.AdamW().init(jnp.ones(2)), rtol=0)


def test_small_steps_add_up_in_bfloat16():
    tx, params = as_optax(ag.optim.SGD(lr=1e-3)), jnp.ones(1, "bfloat16")
    state, update = tx.init(params), jax.jit(tx.update)
    for _ in range(100):
        updates, state = update(jnp.ones(1, "bfloat16"), state, params)
        params = optax.apply_updates(params, updates)
    assert params.dtype == "bfloat16"
    assert params[0] == jnp.asarray(0.9, "bfloat16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_bfloat16_inside_apply_if_finite_loses_nothing_to_rounding(dtype):
    tx = optax.apply_if_finite(as_optax(ag.optim.SGD(lr=0.3)), 3)
    params, grads = X.astype("bfloat16"), X[::-1].astype(dtype)
    state, expected = tx.init(params), params.astype("float32") - 0.9 * grads.astype("float32")

    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for factor in (1, jnp.nan, 1, 1):
        params, state = step(params, state, grads * factor)
    assert params.dtype == "bfloat16"
    residual = state.inner_state["leaves"][""]["residual"]
    np.testing.assert_allclose(params.astype("float32") + residual, expected, atol=1e-6)


def test_extra_arguments_reach_the_rule_and_none_is_no_gradient():
    tx = optax.chain(as_optax(ag.optim.Accumulate(ag.optim.SGD(lr=1.0, weight_decay=1.0), 2)))
    params = {"a": jnp.zeros(()), "b": jnp.ones(())}
    state = tx.init(params)
    for g, rows in [(1.0, 3), (5.0, 1)]:
        grads = {"a": jnp.asarray(g), "b": None}
        updates, state = tx.update(grads, state, params, weight=rows, value=0.0)
    assert updates == {"a": -2, "b": 0}


def test_what_cannot_work_is_refused():
    with pytest.raises(ag.OptimError, match="needs the parameters"):
        OURS.update(X, OURS.init(X))
    with pytest.raises(ag.OptimError, match="searches along a line"):
        as_optax(ag.optim.LBFGS())
    with pytest.raises(ag.OptimError, match="needs a rule"):
        as_optax(THEIRS)


def test_a_label_that_no_parameter_has_is_idle():
    tx = optax.multi_transform({"used": as_optax(ag.optim.SGD(lr=0.5)), "idle": OURS}, ["used"])
    params = [jnp.ones(())]
    assert tx.update(params, tx.init(params), params)[0] == [-0.5]
