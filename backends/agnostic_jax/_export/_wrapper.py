"""A ported model as an NNX module."""

from __future__ import annotations

import copy
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from agnostic.extend import Tree
from agnostic.port import PortedModel


class _Graphs:
    """A model with no weights to keep alive. It is static to NNX, which compares it by identity."""

    def __init__(self, model: PortedModel) -> None:
        self.model = copy.copy(model)
        self.model._params, self.model._buffers = (
            {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in weights.items()}
            for weights in (model.params, model.buffers)
        )

    def __deepcopy__(self, memo: Any) -> _Graphs:
        return self


class PortedNnxModule(nnx.Module):
    """Its `params` and `buffers` hold a variable for each of the ported model's, by its name."""

    def __init__(self, model: PortedModel, rngs: nnx.Rngs | None) -> None:
        model = model.to("jax")
        self.params = nnx.data({name: nnx.Param(x) for name, x in model.params.items()})
        self.buffers = nnx.data({name: nnx.BatchStat(x) for name, x in model.buffers.items()})
        self.rngs = (nnx.Rngs(0) if rngs is None else rngs)["dropout"].fork()
        self.deterministic = False
        self._graphs = _Graphs(model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tree:
        """The outputs in the mode that `train` or `eval` has set. Buffers are updated in place."""
        model, train = self._graphs.model, not self.deterministic
        graph, key = model._graph(train), None
        if any(node.op == "key" for node in graph.nodes):
            key = jax.random.bits(self.rngs(), (2,), jnp.uint32).view(jnp.int32)
        outputs, buffers = model.apply(*self._arrays(), args, kwargs, train=train, key=key)
        for name in graph.updates:
            self.buffers[name].set_value(buffers[name])
        return outputs

    def set_view(self, deterministic: bool | None = None) -> None:
        """What `nnx.view` calls."""
        if deterministic is not None:
            self.deterministic = deterministic

    def ported(self) -> PortedModel:
        """The ported model, with a copy of the current weights."""
        model = copy.copy(self._graphs.model)
        model._params, model._buffers = self._arrays()
        return model.to("jax")

    def _ported_variables(self) -> dict[str, Any]:
        return {**self.params, **self.buffers}

    def _arrays(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """In the model's order, which NNX does not keep."""
        model = self._graphs.model
        params = {name: self.params[name].get_value() for name in model.params}
        return params, {name: self.buffers[name].get_value() for name in model.buffers}
