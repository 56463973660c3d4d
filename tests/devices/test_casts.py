"""A cast to half precision rounds, although XLA on a GPU drops one that is cast straight back."""

import numpy as np
import pytest

import agnostic as ag
from gpu_check.half import ULP, casts
from support import BACKENDS


def test_a_compiled_cast_gives_numpys_values(be):
    casts(be.name, "cpu")


@pytest.mark.parametrize("half", ULP)
def test_its_slope_is_one_even_at_nan(be, half):
    def total(x):
        return be.xp.sum(be.xp.astype(be.xp.astype(x, be.native_dtype(half)), x.dtype))

    _, slopes = be.compile(be.value_and_grad(total))(be.asarray(np.float32([0.3, np.nan])))
    assert be.to_host(slopes).tolist() == [1, 1]


def casts_of_casts(be, function, x):
    """How many casts in the program read the result of another."""
    if be.name == "jax":
        import jax

        steps = jax.make_jaxpr(function)(x).eqns
        found = [op for op in steps if op.primitive.name == "convert_element_type"]
        return sum(a.outvars[0] is b.invars[0] for a in found for b in found)
    import tensorflow as tf

    graph = tf.function(lambda x: be.unwrap(function(be.wrap(x)))).get_concrete_function(x).graph
    return sum(op.inputs[0].op.type == "Cast" for op in graph.get_operations() if op.type == "Cast")


@pytest.mark.parametrize("be", [x for x in ("jax", "tensorflow") if x in BACKENDS], indirect=True)
@pytest.mark.parametrize("half", ULP)
def test_xla_is_given_no_pair_of_casts_to_drop(be, half):
    def through(dtype):
        return lambda x: be.xp.astype(be.xp.astype(x, be.native_dtype(dtype)), x.dtype)

    x = be.unwrap(be.asarray(np.ones(3, "float32")))
    assert casts_of_casts(be, through("int32"), x) == 1
    assert casts_of_casts(be, through(half), x) == 0


if "jax" in BACKENDS:

    def test_the_cast_is_exported_and_a_coarser_rounding_is_refused():
        import jax

        from agnostic_jax import export_model

        xp, x = ag.get_backend("jax").xp, np.float32([[np.pi, 1e-5]] * 2)
        model = export_model(lambda p, x: xp.astype(x * p, xp.float16), (x,), params=np.float32(1))
        np.testing.assert_array_equal(model.to("numpy")(x), x.astype("float16"), strict=True)
        with pytest.raises(ag.errors.AgnosticError, match="to fewer bits than its dtype has"):
            export_model(lambda p, x: jax.lax.reduce_precision(x * p, 5, 2), (x,), params=x[0])
