"""Complex numbers inside a model, as rotary embeddings use them: each is a pair of real arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agnostic.port._internal import Node, noted
from agnostic_jax._export._arrays import NoPortableForm, Rule, Target, broadcast
from agnostic_jax._export._elementwise import UNCHANGED, apply, cast, compare, where

_LINEAR = (
    "add add_any broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather neg pad "
    "reduce_sum reshape rev scatter scatter-add select_n slice squeeze stack stop_gradient sub "
    "tile transpose"
)
_add, _sub, _mul = (partial(apply, f"xp.{name}") for name in ("add", "subtract", "multiply"))
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "complex": lambda a, b: (a, b),
    "real": lambda a, b: (a,),
    "imag": lambda a, b: (b,),
    "abs": lambda a, b: (_modulus(_add(_mul(a, a), _mul(b, b))),),
    "div": lambda a, b, c, d: [
        apply("xp.divide", x, _add(_mul(c, c), _mul(d, d)))
        for x in (_add(_mul(a, c), _mul(b, d)), _sub(_mul(b, c), _mul(a, d)))
    ],
    "conj": lambda a, b: (a, apply("xp.negative", b)),
    "exp": lambda a, b: [_mul(apply("xp.exp", a), apply(f"xp.{f}", b)) for f in ("cos", "sin")],
    "mul": lambda a, b, c, d: (_sub(_mul(a, c), _mul(b, d)), _add(_mul(a, d), _mul(b, c))),
}
"""From the parts of all operands to those of the result."""


def is_complex(dtype: str) -> bool:
    return dtype.startswith("complex")


def _modulus(square: Node) -> Node:
    """Its slope at 0 is 0."""
    zero = compare("equal", square, 0.0)
    return where(zero, 0.0, apply("xp.sqrt", where(zero, 1.0, square)))


def fft(x: Any, *, fft_type: Any, fft_lengths: tuple[Any, ...]) -> Any:
    """The primitive in JAX, as products with the matrix of each axis."""
    inverse, half = fft_type.name.startswith("I"), "R" in fft_type.name
    for axis, n in enumerate(fft_lengths, -len(fft_lengths)):
        x = jnp.moveaxis(x, axis, -1)
        count = n // 2 + 1 if half and axis == -1 else n
        rows, columns = jnp.arange(x.shape[-1])[:, None], jnp.arange(n if inverse else count)
        turns = (rows * columns % n).astype(x.real.dtype) / n
        matrix = jnp.exp((2j if inverse else -2j) * np.pi * turns)
        if inverse:  # an entry of half a spectrum also stands for its mirror image
            matrix *= jnp.where((half and axis == -1) & (2 * rows % n != 0), 2.0, 1.0) / n
        x = jnp.moveaxis(jax.lax.complex(x.real, x.imag) @ matrix, -1, axis)
    return x.real if inverse and half else x


def paired(real: Node, imaginary: Node) -> Node:
    """A node that stands for the two, and is not in the graph."""
    dtype = np.result_type(real.dtype, np.complex64).name
    return Node("complex", (real, imaginary), {}, (), real.builder, real.shape, dtype)


def on_complex(name: str, rule: Rule | None, out: Target, *operands: Node, **params: Any) -> Node:
    """The primitive `name`, whose `rule` is for real numbers."""
    out = out._replace(dtype=np.finfo(out.dtype).dtype.name if is_complex(out.dtype) else out.dtype)
    parts = [x.args if x.op == "complex" else (x,) for x in operands]
    if name in UNCHANGED and len(operands) == 1:
        return operands[0]
    if name == "convert_element_type" and is_complex(str(params["new_dtype"])):
        results = [cast(x, out.dtype) for x in (*parts[0], out.g.full((), 0.0, out.dtype))[:2]]
    elif name in _FUNCTIONS:
        results = _FUNCTIONS[name](*[x for pair in parts for x in pair])
    elif name == "dot_general" and rule is not None and list(map(len, parts)) == [2, 2]:
        products = (rule(out, x, y, **params) for x in parts[0] for y in parts[1])
        ac, ad, bc, bd = (noted(x, out.shape, out.dtype) for x in products)
        results = [_sub(ac, bd), _add(ad, bc)]
    elif name in _LINEAR.split() and rule is not None:
        found = (rule(out, *[pair[at] for pair in parts], **params) for at in (0, -1))
        results = [noted(x, out.shape, out.dtype) for x in found]
    else:
        raise NoPortableForm("of complex numbers")
    results = [broadcast(x, out.shape) for x in results]
    return paired(*results) if len(results) == 2 else results[0]
