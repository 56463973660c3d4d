"""A Flax module, of NNX or of Linen, as a loss function and a tree of parameters."""

from __future__ import annotations

import itertools
from collections.abc import MutableMapping
from typing import Any

import jax
import jax.numpy as jnp

from agnostic.backend import convert
from agnostic.errors import BackendError, DataError
from agnostic.random._window import apart
from agnostic.train._steps import Context
from agnostic.train._trainable import ModelLoss, Trainable, check_arguments, make_trainable


def trainable(module: Any, loss: ModelLoss, variables: Any = None) -> Trainable:
    """`module` and `loss(model, batch, ctx)`, as the arguments of an `ag.train.Learner`.

    An NNX `model` comes in training or evaluation mode. A Linen module needs the `variables` that
    its `init` gave; its `model(...)` is `module.apply` without the variables and keys, and is told
    of `ctx.train` by the caller. Random streams are derived from `ctx.key`.
    """
    try:
        from flax import linen, nnx
    except ModuleNotFoundError:
        raise BackendError(
            "trainable takes a Flax module, and Flax is missing. Install it with: pip install flax"
        ) from None
    check_arguments(module, (nnx.Module, linen.Module), "a Flax module", loss)
    if isinstance(module, nnx.Module):
        if variables is not None:
            raise DataError("An NNX module holds its own variables. Leave variables out.")
        return make_trainable(*_from_nnx(nnx, module, loss))
    if not isinstance(variables, MutableMapping) or "params" not in variables:
        raise DataError(
            "A Linen module needs variables=module.init(key, example), a dict with 'params'."
        )
    return make_trainable(*_from_linen(module, loss, variables))


def _jax_key(ctx: Context) -> jax.Array:
    return jax.random.wrap_key_data(apart(ctx.key).view(jnp.uint32), impl="threefry2x32")


def _from_nnx(nnx: Any, module: Any, loss: ModelLoss) -> tuple[Any, ...]:
    def split(model: Any) -> Any:
        return nnx.split(model, nnx.Param, nnx.RngState, ...)

    graph, params, streams, buffers = split(module)

    def filled(state: Any, values: Any) -> Any:
        state = jax.tree.map(lambda x: x, state)  # new variables, which this trace may change
        nnx.replace_by_pure_dict(state, values)
        return state

    def run(values: Any, batch: Any, ctx: Context) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(streams)
        fresh = [
            jax.random.split(jax.random.fold_in(_jax_key(ctx), number), x.shape)
            if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
            else jnp.zeros_like(x)
            for number, x in enumerate(leaves)
        ]
        states = filled(params, values), structure.unflatten(fresh), filled(buffers, ctx.buffers)
        model = nnx.merge(graph, *states)
        model.train() if ctx.train else model.eval()
        return loss(model, batch, ctx), nnx.to_pure_dict(split(model)[3])

    def write(*trained: Any) -> None:
        nnx.update(module, *map(filled, (params, buffers), convert(trained, "jax")))

    return run, nnx.to_pure_dict(params), nnx.to_pure_dict(buffers), write


def _from_linen(module: Any, loss: ModelLoss, variables: Any) -> tuple[Any, ...]:
    collections = [name for name in variables if name != "params"]

    def run(params: Any, batch: Any, ctx: Context) -> tuple[Any, Any]:
        buffers, calls = dict(ctx.buffers), itertools.count()

        def model(*args: Any, **kwargs: Any) -> Any:
            # Linen takes every stream that it is not given from "params".
            rngs = {"params": jax.random.fold_in(_jax_key(ctx), next(calls))}
            given = {"params": params, **buffers}
            result, changed = module.apply(given, *args, rngs=rngs, mutable=collections, **kwargs)
            buffers.update(changed)
            return result

        return loss(model, batch, ctx), buffers

    def write(params: Any, buffers: Any) -> None:
        variables.update(convert({"params": params, **buffers}, "jax"))

    return run, variables["params"], {name: variables[name] for name in collections}, write
