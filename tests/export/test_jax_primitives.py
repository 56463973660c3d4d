"""Each primitive of JAX on NumPy, in value and gradient, at other sizes than the example's.

A case takes `x`, floats of the shape [batch, length, 4], and `i`, integers [batch, length] from -9
to 9. So most indices are out of range, and `x` has zeros and ties, where the kinks are.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import agnostic as ag
from agnostic_jax import export_model
from agnostic_jax._export._lowering import RULES
from export import kit
from export.jax_models import quick_compiler  # noqa: F401

W = np.random.default_rng(0).standard_normal((6, 4, 4), np.float32)
TABLE = jnp.asarray(W.reshape(24, 4)[:6])


def inputs(batch, length):
    rng = np.random.default_rng(batch)
    x = rng.standard_normal((batch, length, 4), np.float32)
    x[0, 0], x[-1, -1, 1:3], x[0, 1] = 0.0, 1.0, (0.5, -1.5, 2.5, 6.0)
    return x, rng.integers(-9, 10, (batch, length), np.int32)


def each(module, names, arguments):
    """A case for each of these functions, on what `arguments` makes of `x`."""

    def case(name, x, i):
        return getattr(module, name)(*arguments(x))

    return {name: functools.partial(case, name) for name in names.split()}


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvps(lambda t, y, x: t * jnp.cos(x))


@jax.custom_vjp
def reversed_product(x, y):
    return x * y


reversed_product.defvjp(lambda x, y: (x * y, (x, y)), lambda r, g: (-2 * g * r[1], g * r[0]))


def conv(x, kernel, strides, padding, **options):
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=("NWC", "WIO", "NWC"), **options
    )


def window(x, init, function, size, strides, padding, **options):
    return lax.reduce_window(x, init, function, size, strides, padding, **options)


def rotated(x, i):
    angles = jnp.arange(x.shape[1])[:, None] * jnp.array([1.0, 0.1])
    z = lax.complex(x[..., :2], x[..., 2:]) * jnp.exp(1j * angles)[None]
    z = (z * np.array([1 + 2j, -1j], np.complex64)).reshape(x.shape[0], -1)
    return jnp.stack([z.real, jnp.conj(z + 1).imag, jnp.abs(z - 3)])


def transformed(x, i):
    z = jnp.fft.rfft(x) @ (W[0, :3] + 1j * W[1, :3]) / (2 + 1j)
    z = jnp.fft.ifft2(z.at[..., 1].set(0))
    return z.imag, jnp.abs(z * 0), jnp.fft.irfft(z[..., :3]), jnp.fft.irfft(z[..., :3], 5)


GROUPS = {
    "elementwise": {
        **each(lax, "sin cos tanh atan sinh cosh asinh exp expm1 exp2 erf erfc", lambda x: [x]),
        **each(lax, "neg abs sign floor ceil square logistic is_finite round", lambda x: [x]),
        **each(lax, "asin acos atanh tan erf_inv", lambda x: [jnp.clip(x / 2, -0.999, 0.999)]),
        **each(lax, "log log1p sqrt rsqrt acosh lgamma digamma", lambda x: [x * x + 1.5]),
        **each(lax, "add sub mul max min eq ne lt le gt ge", lambda x: (x, x[..., ::-1])),
        **each(lax, "div rem atan2", lambda x: (x, x[..., ::-1] * 0.1 - 0.73)),
        "cbrt": lambda x, i: lax.cbrt(x + 0.1),
        "pow": lambda x, i: (jnp.abs(x) + 0.5) ** x + 2.0**x + (x * x + 1) ** 0.3,
        "integer_pow": lambda x, i: (x**3 + (x + 9) ** -2 + x**0, i**3),
        "round to even": lambda x, i: jnp.round(x),
        "clamp": lambda x, i: (lax.clamp(0.0, x, 1.0), jnp.clip(x, 0, 1)),
        "select_n": lambda x, i: lax.select_n(i % 3, x[..., 0], x[..., 1], x[..., 2]),
        "stop_gradient": lambda x, i: x * lax.stop_gradient(x),
        "to integers": lambda x, i: (
            (x * 90).astype(jnp.int8),
            (x * 1e9).astype(int),
            x.astype(bool),
        ),
        "integer division": lambda x, i: (lax.div(i, 4), lax.rem(i, -4), i // -4, i % 4, abs(i)),
        "bits": lambda x, i: (i & 5, i | 5, i ^ 5, ~i, i << (i * 5), i >> (i * 5)),
        "logical shift": lambda x, i: lax.shift_right_logical(i, (i + 1) * 4),
        "bools": lambda x, i: ((i > 0) & (i < 5) | ~(i > -3) ^ (i == 1), (i > 0) < (i > -4)),
        "sizes": lambda x, i: x / jnp.sqrt(x.shape[1]) + x.shape[0] * x.shape[1] // 2,
        "unchanged": lambda x, i: lax.optimization_barrier(jax.device_put(jnp.copy(lax.stage(x)))),
        "all_bits": lambda x, i: lax.reduce_precision(x, 8, 23),
        "complex": rotated,
        "fft": transformed,
    },
    "functions": {
        **each(jax.nn, "relu relu6 gelu silu elu selu celu leaky_relu softplus", lambda x: [x]),
        **each(jax.nn, "log_sigmoid mish hard_tanh hard_swish glu standardize", lambda x: [x]),
        **each(jax.nn, "softmax log_softmax", lambda x: [x]),
        "exact gelu": lambda x, i: jax.nn.gelu(x, approximate=False),
        "softmax on other axes": lambda x, i: jax.nn.softmax(x, 0) + jax.nn.softmax(x, (1, 2)),
        "masked softmax": lambda x, i: jax.nn.softmax(x, where=jnp.arange(4) > 0),
        "logsumexp": lambda x, i: special.logsumexp(x, 1),
        "xlogy": lambda x, i: special.xlogy(x, x * x + 1),
        "one_hot": lambda x, i: jax.nn.one_hot(i, 5),
        "attention": lambda x, i: jax.nn.dot_product_attention(
            x.reshape(*i.shape, 2, 2), x[..., None, :2], x[..., None, 2:], is_causal=True
        ),
        "custom_jvp": lambda x, i: rounded(x * 3),
        "custom_vjp": lambda x, i: reversed_product(x, jnp.sin(x)),
        "remat": lambda x, i: jax.checkpoint(jnp.sin)(x),
        "grad": lambda x, i: jax.grad(lambda x: (jnp.tanh(x @ W[0]) * x[:, :1]).sum())(x),
        "scan": lambda x, i: lax.scan(
            lambda c, row: (jnp.tanh(c @ W[0] + row), (c, row)),
            x[:, 0],
            x.swapaxes(0, 1),
            reverse=True,
        ),
        "fori_loop": lambda x, i: lax.fori_loop(
            0, 3, lambda at, y: jnp.sin(y) @ jnp.asarray(W)[at], x
        ),
        "constant cond": lambda x, i: lax.cond(jnp.ones(2).sum() > 1, jnp.sin, jnp.cos, x),
        "switch": lambda x, i: [
            lax.switch(at, [jnp.sin, jnp.log, jnp.square], x) for at in (i.min(), i.max())
        ],
        "fori_loop over a size": lambda x, i: lax.fori_loop(
            1, x.shape[1], lambda at, y: jnp.tanh(y + x[:, at]), x[:, 0]
        ),
        "assertion": lambda x, i: eqx.error_if((x, -x), i > 9, "too large"),
        "copysign": lambda x, i: jnp.copysign(x + 9, -x),
        "constant without a rule": lambda x, i: x @ jnp.linalg.inv(W[0] + 4 * jnp.eye(4)),
        "fixed seed": lambda x, i: x * jax.random.normal(jax.random.key(3), (4,)),
    },
    "axes": {
        "reshape": lambda x, i: (x.reshape(-1, 2), lax.reshape(x, (x.size,), (2, 0, 1))),
        "transpose": lambda x, i: x.transpose(2, 0, 1)[:, None].squeeze(1).T,
        "broadcast": lambda x, i: jnp.broadcast_to(
            x[:, None, :, :1], (2, x.shape[0], 3, *x.shape[1:])
        ),
        "slices": lambda x, i: (x[:, 1:], x[:, -1], x[:, ::2], x[::-1, :-1, 1::2], x[:, -2:]),
        "slice": lambda x, i: lax.slice_in_dim(x, 1, 4, 2, axis=2),
        "concatenate": lambda x, i: jnp.concatenate([x, x[:, :1] * 2], 1),
        "split": lambda x, i: (
            jnp.split(x, [1], -1),
            jnp.unstack(x, axis=2),
            jnp.stack([x, -x], 1),
        ),
        "tile": lambda x, i: (jnp.tile(x, (1, 2, 2)), jnp.repeat(x, 2, axis=2), jnp.roll(x, 1, 2)),
        "pad": lambda x, i: lax.pad(x, x.mean(), ((1, 0, 0), (-1, 2, 1), (2, -3, 2))),
        "pad by a number": lambda x, i: (
            lax.pad(x, 2.0, ((1, 0, 0), (-1, 2, 1), (2, -3, 0))),
            jnp.pad(i, 1),
        ),
        "pad by reflection": lambda x, i: jnp.pad(x, ((0, 0), (0, 0), (2, 1)), "reflect"),
        "iota": lambda x, i: jnp.tril(x @ x.swapaxes(1, 2)) + jnp.eye(x.shape[1]),
        "reductions": lambda x, i: (
            x.sum((0, 2)),
            x.max(2),
            x.min(),
            x.prod(2),
            x.var(1),
            x.mean(),
        ),
        "of integers": lambda x, i: (
            i.sum(0),
            i.max(1),
            (i > 0).all(0),
            (i > 0).any(),
            (i > 0).max(1),
        ),
        "over a named axis": lambda x, i: jax.vmap(
            lambda row: (
                lax.pmean(row, "b"),
                lax.pmax(lax.stop_gradient(row), "b"),
                lax.pmin(lax.stop_gradient(row), "b"),
            ),
            axis_name="b",
        )(x),
        "argmax": lambda x, i: (x.argmax(2), x.argmin(1), (i > 0).argmax(1)),
        "cumsum": lambda x, i: (lax.cumsum(x, 1, reverse=True), x.cumprod(2), i.cumsum(1)),
        "cummax": lambda x, i: (lax.cummax(x + W[0, 0], 2), lax.cummin(i, 1, reverse=True)),
        "cumlogsumexp": lambda x, i: lax.cumlogsumexp(x, 2),
        "sort": lambda x, i: (jnp.sort(x), jnp.argsort(i, descending=True)),
        "sort by two keys": lambda x, i: lax.sort((i // 4, i % 2, x[..., 0]), num_keys=2),
        "top_k": lambda x, i: lax.top_k(x, 2),
    },
    "products": {
        "matmul": lambda x, i: (x @ W[0], x @ W[0, 0], x @ x.swapaxes(1, 2)),
        "einsum": lambda x, i: (
            jnp.einsum("bnd,hde->ebnh", x, W),
            jnp.einsum("bnd,bne->de", x, x),
            jnp.einsum("bnd,bmd->dnbm", x, x),
            jnp.einsum("bn,d->bdn", x[..., 0], x[0, 1]),
        ),
        "integer product": lambda x, i: (i @ i.T, (i > 0) @ (i > 5).T),
        "conv": lambda x, i: conv(x, W[:3], (1,), "SAME"),
        "strided conv": lambda x, i: conv(x, W[:3], (2,), "SAME"),
        "mapped conv": lambda x, i: jax.vmap(
            lambda row: conv(row[None], W[:2], (3,), "SAME", rhs_dilation=(3,))
        )(x),
        "grouped conv": lambda x, i: conv(
            x, W[:2, :2], (1,), [(3, -1)], rhs_dilation=(2,), feature_group_count=2
        ),
        "transposed conv": lambda x, i: lax.conv_transpose(x, W[:3], (2,), "SAME"),
        "dilated input": lambda x, i: (
            conv(x, W[:3], (2,), [(4, 0)], lhs_dilation=(3,), rhs_dilation=(2,)),
            conv(x, W[:3, :1], (1,), [(1, 2)], lhs_dilation=(2,), feature_group_count=4),
        ),
        "conv2d": lambda x, i: lax.conv(x[:, None], W[:, None, :2, :3], (1, 2), "SAME"),
        "max pool": lambda x, i: window(x, -np.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME"),
        "min pool": lambda x, i: window(x, np.inf, lax.min, (1, 2, 2), (1, 1, 2), "VALID"),
        "sum pool": lambda x, i: window(x, 0.0, lax.add, (2, 2, 3), (1, 2, 1), "SAME"),
        "dilated pool": lambda x, i: window(
            x,
            0.0,
            lax.add,
            (1, 2, 1),
            (1, 1, 1),
            [(0, 0), (1, 2), (0, 0)],
            base_dilation=(1, 2, 1),
            window_dilation=(1, 3, 1),
        ),
        "integer pool": lambda x, i: window(i, np.int32(-(2**31)), lax.max, (1, 3), (1, 2), "SAME"),
    },
    "indexing": {
        "index": lambda x, i: ((TABLE * x[0, 1])[i], x[:, :, i[0]], x[i % 3, i, 1:3], i[i[:, 0]]),
        "take": lambda x, i: [jnp.take(x, i[0], 2, mode=m) for m in ("clip", "wrap", "fill")],
        "fill": lambda x, i: (x.at[:, i[0]].get(mode="fill", fill_value=7), jnp.take(i, i)),
        "take_along_axis": lambda x, i: jnp.take_along_axis(x, i[..., None], 2, fill_value=0),
        "fixed index out of range": lambda x, i: (x[:, 40], x[:, 6], x[:, i[0, 0] + 20]),
        "dynamic_slice": lambda x, i: (
            lax.dynamic_slice(x, (i[0, 0], 1, i[0, 1]), (1, 2, 3)),
            jax.vmap(lambda row, at: lax.dynamic_slice(row, (at[0], at[1]), (2, 2)))(x, i),
        ),
        "dynamic_update_slice": lambda x, i: (
            lax.dynamic_update_slice(x, x[:1, :2, :3] * 2, (i[0, 0], i[0, 1], i[0, 2])),
            lax.dynamic_update_slice(x, x[:1, :2] * 2, (0, 50, 0)),
            jax.vmap(lambda y, at: lax.dynamic_update_slice(y, y[:2, :1] * 2, (at[0], at[1])))(
                x, i
            ),
        ),
        "set a slice": lambda x, i: (
            x.at[:, -1].set(x[:, 0] * 2),
            x.at[:, 1:, :2].add(x[:, :-1, 2:]),
            x.at[..., ::2].multiply(x[..., 1::2]),
            x.at[:, 6].set(1.0),
        ),
        "set": lambda x, i: [
            x.at[:, jnp.arange(3) * 4 + i[0, 0] % 3].set(x[:, :3] * 2, mode=m)
            for m in ("drop", None)
        ],
        "set in each row": lambda x, i: jax.vmap(
            lambda y, at: y.at[at, 1].set(y[0, 0], mode="clip")
        )(x, i[:, 0]),
        "add": lambda x, i: (TABLE.at[i].add(x), TABLE.at[i].subtract(x, mode="clip")),
        "bincount": lambda x, i: jnp.bincount(i.ravel(), length=5),
        "segment_max": lambda x, i: jax.ops.segment_max(x.reshape(-1, 4), i.ravel() // 2, 6),
        "min": lambda x, i: (jnp.zeros((6, 4)).at[i].min(x), jnp.zeros(4, int).at[i].max(i)),
        "searchsorted": lambda x, i: [
            jnp.searchsorted(np.arange(-2.0, 3), x, side) for side in ("left", "right")
        ],
        "searchsorted in each row": lambda x, i: jax.vmap(jnp.searchsorted)(
            jnp.sort(x[:, 0]), x[:, 1]
        ),
        "resize": lambda x, i: [
            jax.image.resize(x, (*i.shape, 7), method) for method in ("nearest", "linear")
        ],
    },
}


def loss(case, x, i):
    outputs = case(x, i)
    return kit.weighed(outputs) + x[0, 0, 0], outputs


@functools.cache
def compared(group):
    """The group as one ported model, with JAX's gradient and outputs for each case."""
    cases = GROUPS[group]

    def model(x, i):
        return {name: case(x, i) for name, case in cases.items()}

    def gradients(x, i):
        return {name: jax.grad(loss, 1, has_aux=True)(case, x, i) for name, case in cases.items()}

    ported = export_model(model, inputs(2, 5), free={"x": (0, 1), "i": (0, 1)})
    return kit.reloaded(ported), jax.jit(gradients)(*inputs(3, 8))


@pytest.mark.parametrize(("group", "name"), [(x, name) for x in GROUPS for name in GROUPS[x]])
def test_a_primitive_gives_jax_s_values_and_gradients(group, name):
    ported, expected = compared(group)
    x, i = inputs(3, 8)
    gradient = ag.get_backend("numpy").value_and_grad(
        lambda x: loss(lambda x, i: ported(x, i)[name], x, i), has_aux=True
    )
    (_, outputs), slopes = gradient(x)
    assert kit.gap(outputs, expected[name][1]) < 1e-5
    assert kit.gap(slopes, expected[name][0]) < 1e-4
    dtypes = ([x.dtype for x in kit.arrays(y).values()] for y in (outputs, expected[name][1]))
    assert next(dtypes) == next(dtypes)


def test_the_table_covers_every_rule():
    def primitives(jaxpr):
        yield from (eqn.primitive.name for eqn in jaxpr.eqns)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from primitives(inner)

    def traced(case):
        return jax.make_jaxpr(case)(*inputs(3, 8)).jaxpr

    cases = [case for group in GROUPS.values() for case in group.values()]
    used = {name for case in cases for name in primitives(traced(case))}
    identities = {"name", "reshard", "sharding_constraint", "stage"}
    newer = set() if hasattr(lax, "one_minus_square") else {"one_minus_square"}
    assert set(RULES) - used == {"dim_as_value", *identities, *newer}
