import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import agnostic as ag
from agnostic_jax import _sparse

be = ag.get_backend("jax")
ROWS, COLS = np.random.default_rng(0).integers(0, 4, (2, 20), "int32")


def products(values, a, b):
    rows, cols = jnp.asarray(ROWS), jnp.asarray(COLS)
    sampled = ag.special.sampled_matmul(rows, cols, a, b)
    return ag.special.sparse_matmul(rows, cols, values * sampled, b, 4)


def operands(*batch):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=(*batch, *shape))) for shape in ((20,), (4, 3), (4, 3))]


@pytest.fixture
def always_on_host(monkeypatch):
    monkeypatch.setattr(_sparse, "MIN_HOST_TERMS", 0)


def test_64_bits_are_never_dropped_silently():
    with pytest.raises(ag.BackendError, match=r"Cannot convert 'w'.* JAX_ENABLE_X64"):
        ag.convert({"w": np.ones(1)}, be)
    with pytest.raises(ag.BackendError, match="int64 values as int32"):
        be.asarray(np.array([2**31]))
    with pytest.raises(ag.BackendError, match="float64 switched off"):
        ag.random.uniform(ag.random.key(0, be), 2, "float64")
    assert be.asarray(np.array([2**31 - 1])).dtype == "int32"
    assert not jax.config.jax_enable_x64


def test_a_key_holds_the_words_of_jaxs_key():
    assert_array_equal(ag.random.key(7), be.to_numpy(jax.random.key(7)))


def test_a_copy_survives_donation_of_the_original():
    x = be.asarray([1.0, 2.0])
    kept = ag.convert(x, be)
    jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    assert x.is_deleted()
    assert kept.tolist() == [1, 2]


def test_only_large_products_call_back_into_the_host():
    def lowered(entries):
        indices, x = jnp.zeros(entries, "int32"), jnp.ones((4, 10))
        return jax.jit(ag.special.sampled_matmul).lower(indices, indices, x, x).as_text()

    assert "callback" in lowered(_sparse.MIN_HOST_TERMS)
    assert "callback" not in lowered(10)


def test_forward_and_reverse_derivatives_match_differences(always_on_host, float64):
    check_grads(jax.jit(lambda *args: products(*args)), operands(), order=2)


def test_products_work_under_vmap_and_scan(always_on_host, float64):
    batch = operands(3)
    expected = [products(*row) for row in zip(*batch, strict=True)]
    assert_allclose(jax.vmap(products)(*batch), expected, rtol=1e-12)
    assert_allclose(jax.lax.map(lambda row: products(*row), batch), expected, rtol=1e-12)


def test_many_calls_in_flight_keep_their_own_results(always_on_host):
    fn, (values, a, b) = jax.jit(lambda *args: products(*args)), operands()
    pending = [fn(values * 2.0**power, a, b) for power in range(50)]
    for power, result in enumerate(pending):
        assert_array_equal(result, np.asarray(pending[0]) * 2.0**power)


def test_keys_work_under_vmap():
    def draw(index):
        return ag.random.uniform(ag.random.fold(ag.random.key(0, be), index), 3)

    assert_array_equal(jax.vmap(draw)(jnp.arange(4)), [draw(index) for index in range(4)])


@pytest.mark.parametrize("compile", [True, False])
def test_a_donated_array_is_named_as_such(compile):
    rule, g = ag.optim.SGD(lr=0.25), {"w": jnp.ones(2)}
    opt, donor = rule.bind(g, compile=compile), rule.bind(g)
    gone = donor.params
    donor.step(g), opt.step(g)
    for use in (
        opt.step,
        rule.bind,
        lambda x: setattr(opt, "params", x),
        lambda x: rule.update(x, g, rule.init(g)),
        lambda x: ag.convert(x, "jax"),
        lambda x: ag.convert(x, "numpy"),
        ag.get_backend("jax").value_and_grad(lambda x: x["w"].sum()),
    ):
        with pytest.raises(ag.BackendError, match="has been donated"):
            use(gone)
    opt.step(g)
    assert opt.params["w"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("compile", [True, False])
def test_a_bound_step_inside_jit_is_refused_and_loses_nothing(compile):
    opt, g = ag.optim.SGD(lr=0.25).bind(jnp.ones(2), compile=compile), jnp.ones(2)
    for expected in (0.75, 0.5):
        with pytest.raises(ag.OptimError, match="cannot step inside"):
            jax.jit(lambda g: opt.step(g))(g)
        with pytest.raises(ag.OptimError, match="cannot step inside"):
            jax.jit(lambda: opt.step(g))()
        opt.step(g)
        assert opt.params.tolist() == [expected] * 2
