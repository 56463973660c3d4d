"""JAX's registered pytrees in rules, `bind`, the learner and snapshots, against optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, struct
from flax.training.train_state import TrainState

import agnostic as ag

X = jax.random.normal(jax.random.key(1), (16, 3))
Y = jnp.sin(X[:, :2])
RULE, PEER = (
    ag.optim.AdamW(lr=0.01, weight_decay=0.1, like="optax"),
    optax.adamw(0.01, weight_decay=0.1),
)


@struct.dataclass
class Power:
    w: jax.Array
    degree: int = struct.field(pytree_node=False, default=2)

    def __call__(self, x):
        return (x @ self.w) ** self.degree


@jax.tree_util.register_pytree_node_class
class Unnamed:
    def __init__(self, w, activation):
        self.w, self.activation = w, activation

    def __call__(self, x):
        return self.activation(x @ self.w)

    def tree_flatten(self):
        return (self.w,), self.activation

    @classmethod
    def tree_unflatten(cls, activation, children):
        return cls(*children, activation)


def loss(model, batch=(X, Y), ctx=None):
    return jnp.mean((jax.vmap(model)(batch[0]) - batch[1]) ** 2)


@pytest.fixture(params=["equinox", "struct", "class"])
def model(request):
    if request.param == "equinox":
        return eqx.nn.MLP(3, 2, 8, 1, activation=jnp.tanh, key=jax.random.key(0))
    return Power(X[:3, :2], 3) if request.param == "struct" else Unnamed(X[:3, :2], jnp.tanh)


def by_optax(model, steps):
    @eqx.filter_jit
    def step(model, state):
        params = eqx.filter(model, eqx.is_inexact_array)
        updates, state = PEER.update(eqx.filter_grad(loss)(model), state, params)
        return eqx.apply_updates(model, updates), state

    state = PEER.init(eqx.filter(model, eqx.is_inexact_array))
    for _ in range(steps):
        model, state = step(model, state)
    return model


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert eqx.tree_equal(found, expected, rtol=1e-4, atol=1e-5)


def test_pure_and_bound(model):
    pure, state, opt = model, RULE.init(model), RULE.bind(model)
    update, gradient = eqx.filter_jit(RULE.update), eqx.filter_jit(eqx.filter_grad(loss))
    for _ in range(20):
        pure, state = update(pure, gradient(pure), state)
        opt.step(gradient(opt.params))
    expected = by_optax(model, 20)
    assert opt.execution == "fused"
    assert_same(pure, expected)
    assert_same(opt.params, expected)


def test_the_learner_resumes(model, tmp_path):
    for epochs in (10, 20):
        learner = ag.train.Learner(loss, model, RULE, directory=tmp_path, save_every_epochs=10)
        data = ag.train.Batches((X, Y), 16)
        options = {"valid": data, "callbacks": [ag.train.EarlyStopping(patience=20)]}
        result = learner.fit(data, epochs, resume=True, renderer="silent", **options)
    best = min(result.history, key=lambda record: record["valid_loss"])["epoch"]
    assert best > 10
    assert_same(result.model, by_optax(model, best))


def test_a_snapshot_takes_the_static_parts_from_its_template(model, tmp_path):
    trained = by_optax(model, 1)
    ag.snapshot.save(tmp_path / "a", trained)
    assert eqx.tree_equal(ag.snapshot.load(tmp_path / "a", like=model), trained)


def test_a_train_state_goes_on_from_a_snapshot(tmp_path):
    dense = linen.Dense(2)
    first = TrainState.create(
        apply_fn=dense.apply, params=dense.init(jax.random.key(0), X), tx=PEER
    )

    def step(state):
        return state.apply_gradients(
            grads=jax.grad(lambda p: state.apply_fn(p, X).sum())(state.params)
        )

    ag.snapshot.save(tmp_path / "a", step(first))
    found, expected = step(ag.snapshot.load(tmp_path / "a", like=first)), step(step(first))
    assert found.step == 2
    jax.tree.map(np.testing.assert_array_equal, found, expected)
