"""A Flax module, of NNX or of Linen, as a loss function and a tree of parameters."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from agnostic.errors import BackendError, DataError
from agnostic.train import Context, Trainable
from agnostic.train._internal import Forward, ModelLoss, check_arguments, make_trainable
from agnostic_jax._namespace import operators


def trainable(module: Any, loss: ModelLoss, variables: Any = None) -> Trainable:
    """`module` and `loss(model, batch, ctx)`, as the arguments of an `ag.train.Learner`.

    An NNX `model` comes in training or evaluation mode; a layer that is in evaluation mode now
    stays so. A Linen module needs the `variables` that its `init` gave; its `model(...)` is
    `module.apply` without the variables, and is told of `ctx.train` by the caller. Random streams
    are derived from `ctx.key`.
    """
    try:
        from flax import linen, nnx
    except ModuleNotFoundError:
        raise BackendError(
            "trainable takes a Flax module, and Flax is missing. Install it with: pip install flax"
        ) from None
    from agnostic_jax._linen import LinenModel
    from agnostic_jax._nnx import NnxModel

    check_arguments(module, (nnx.Module, linen.Module), "a Flax module", loss)
    adapter: NnxModel | LinenModel
    if isinstance(module, nnx.Module):
        if variables is not None:
            raise DataError("An NNX module holds its own variables. Leave variables out.")
        adapter = NnxModel(module, loss)
    elif isinstance(variables, MutableMapping) and "params" in variables:
        adapter = LinenModel(module, loss, variables)
    else:
        raise DataError(
            "A Linen module needs variables=module.init(key, example), a dict with 'params'."
        )

    def run(params: Any, batch: Any, ctx: Context) -> Forward:
        with operators(portable=False):  # the model keeps JAX's own derivatives at kinks
            return adapter.run(params, batch, ctx)

    return make_trainable(run, adapter.params, adapter.buffers, adapter.write)
