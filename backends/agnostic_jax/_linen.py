"""A Linen module as a function of its parameters and its other collections."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import jax
from flax import linen
from flax.core import Scope, meta
from flax.errors import ModifyScopeVariableError
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from agnostic.extend import Tree
from agnostic.random._internal import note_own_draws
from agnostic.train import Context
from agnostic.train._internal import Forward, ModelLoss, split_loss
from agnostic_jax._flax import placed, restored, step_key, stored


class LinenModel:
    """The learner holds plain arrays, and the module is given them in their boxes."""

    def __init__(self, module: Any, loss: ModelLoss, variables: Any) -> None:
        self._module, self._loss, self._variables = module, loss, variables
        self._boxed = dict(variables)
        self._first = _unboxed(self._boxed)
        self.buffers = {name: stored(self._first[name]) for name in variables}
        self.params = self.buffers.pop("params")
        self._writes_in_evaluation = False
        """If not, collections are immutable there, by which a module may tell that it is."""
        self._streams: list[str] = []
        """The names of the random streams that the module has asked for in training."""

    def run(self, params: Tree, batch: Tree, ctx: Context) -> Forward:
        try:
            result, buffers = self._pass(params, batch, ctx, ctx.buffers)
        except ModifyScopeVariableError:
            if ctx.train or self._writes_in_evaluation:
                raise
            self._writes_in_evaluation = True
            return self.run(params, batch, ctx)
        if not ctx.train:  # an evaluation step returns no collections
            return Forward(result, ctx.buffers)
        if OVERWRITE_WITH_GRADIENT in buffers:
            # As `TrainState.apply_gradients` does. Compiling merges the two passes.
            def loss_of(values: Tree) -> jax.Array:
                given = {**ctx.buffers, OVERWRITE_WITH_GRADIENT: values}
                return split_loss(self._pass(constants, batch, ctx, given)[0])[0]

            constants = jax.lax.stop_gradient(params)
            gradient = jax.grad(loss_of)(ctx.buffers[OVERWRITE_WITH_GRADIENT])
            buffers[OVERWRITE_WITH_GRADIENT] = gradient
        return Forward(result, buffers)

    def write(self, params: Tree, buffers: Tree) -> None:
        trained = placed({"params": params, **buffers}, {"params": self.params, **self.buffers})
        self._variables.update(self._in_boxes(trained))

    def _in_boxes(self, values: Tree) -> Tree:
        return meta.replace_boxed(self._boxed, restored(values, self._first))

    def _pass(self, params: Tree, batch: Tree, ctx: Context, buffers: Tree) -> tuple[Any, Tree]:
        buffers, calls = dict(buffers), itertools.count()

        def model(*args: Any, rngs: Any = None, **kwargs: Any) -> Any:
            key = jax.random.fold_in(step_key(ctx), next(calls))
            own = {} if rngs is None else rngs if isinstance(rngs, Mapping) else {"params": rngs}
            asked = kwargs.get("mutable", False)
            usual = list(buffers) if ctx.train or self._writes_in_evaluation else []
            mutable = kwargs.pop("mutable", usual) or []
            given = self._in_boxes({"params": params, **buffers})
            deals = ctx.train and not (isinstance(rngs, Mapping) and not rngs)
            while True:
                streams = list(self._streams) if deals else []
                keys = {**dict.fromkeys(["params", *streams], own.get("params", key)), **own}
                with linen.intercept_methods(self._watch) if ctx.train else nullcontext():
                    result, changed = self._module.apply(
                        given, *args, rngs=keys, mutable=mutable, **kwargs
                    )
                if not deals or streams == self._streams:
                    break
            for name in buffers.keys() & changed.keys():
                buffers[name] = stored(_lasting(_unboxed(given[name]), _unboxed(changed[name])))
            if asked is False and not kwargs.get("capture_intermediates"):
                return result
            return result, {name: _newly_sown(given.get(name), x) for name, x in changed.items()}

        return self._loss(model, batch, ctx), buffers

    def _watch(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        """Learns the names of the streams.

        Linen would draw a missing one from "params", but then `has_rng` denies it, and `nn.scan`
        and `nn.vmap` split it as they do "params". All streams have one key, and share a count.
        """
        here = context.module.scope

        def has_rng(name: str) -> bool:
            if name != "params" and name not in self._streams:
                self._streams.append(name)
            return name in here.rngs

        def make_rng(name: str = "params") -> Any:
            if name in here.rngs or "params" in here.rngs:
                counts = here.rng_counters
                counts[name if name in here.rngs else "params"] = max(counts[x] for x in here.rngs)
            note_own_draws("Flax")
            return Scope.make_rng(here, name)

        if here is not None:
            here.has_rng, here.make_rng = has_rng, make_rng
        return method(*args, **kwargs)


def _unboxed(values: Tree) -> Tree:
    """Without boxes such as `Partitioned`, whose `unbox` would need their mesh."""

    def content(x: Any) -> Any:
        return jax.tree.leaves(x)[0] if meta.is_axis_metadata(x) else x

    return jax.tree.map(content, values, is_leaf=meta.is_axis_metadata)


def _grew(old: Any, new: Any) -> bool:
    return type(old) is type(new) is tuple and len(new) > len(old)


def _lasting(old: Any, new: Any) -> Any:
    """A collection after a call, less what `sow` appended to it."""
    if isinstance(old, Mapping):
        made = {name: x for name, x in new.items() if name not in old and jax.tree.leaves(x)}
        kind: Any = type(old)
        return kind({name: _lasting(x, new[name]) for name, x in old.items()} | made)
    return old if _grew(old, new) else new


def _newly_sown(old: Any, new: Any) -> Any:
    """A collection after a call, less what `init` had sown in it."""
    if isinstance(old, Mapping):
        return {name: _newly_sown(old.get(name), x) for name, x in new.items()}
    return new[len(old) :] if _grew(old, new) else new
