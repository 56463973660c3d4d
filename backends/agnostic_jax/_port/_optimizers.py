"""Reading and writing the state of an optax transformation, `as_optax` included."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from agnostic import optim
from agnostic.errors import OptimError, PortError
from agnostic.port._internal import (
    SEPARATE_CLIPPING,
    ImportPlan,
    OptimizerInfo,
    Remarks,
    number,
    rule_groups,
    slot_shapes,
)
from agnostic.tree import format_path, parse_path
from agnostic_jax._optax import _keyed
from agnostic_jax._port._layers import Weights, is_nnx
from agnostic_jax._port._rules import CLIPS, OptaxGroup, recipe_of
from agnostic_jax._port._stages import Stages, Transformation
from agnostic_jax._shards import sharding


class Training:
    """A transformation and its state, or an `nnx.Optimizer`, for a model with these `weights`."""

    def __init__(self, state: Any, tx: Any, weights: Weights, problems: Remarks) -> None:
        self._given, self._weights, self._in_place = state, weights, is_nnx(state, "Optimizer")
        inner, tx = (state.opt_state, state.tx) if self._in_place else (state, tx)
        if not callable(getattr(tx, "update", None)):
            raise PortError(
                "An optax state does not hold its settings. Pass the transformation too, as tx=."
            )
        leaves, self._structure = jax.tree.flatten(inner)
        self._leaves = [_with_value(x) for x in leaves]
        self.described = OptimizerInfo("optax", {}, self._slots, self._counter)
        self._homes: dict[str, dict[str, int]] = {}
        self._shared: dict[str, int] = {}
        self._negated: set[str] = set()
        try:
            self._read(tx, self._structure.unflatten(range(len(self._leaves))), problems)
        except OptimError as error:
            problems.add(
                f"The optimizer is not supported: {error} Use agnostic_jax.as_optax, or leave the "
                "optimizer out to move the weights."
            )
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            problems.add(f"opt_state is not what tx.init gives for these parameters ({error!r}).")
        else:
            return
        self.described.groups = {}

    def _read(self, tx: Any, positions: Any, problems: Remarks) -> None:
        if self._in_place:
            positions = _bare(positions)
        outer = {keys for keys, _ in _keyed(positions)}
        whole = any("params" in keys or "params." in str(keys[-2:-1]) for keys in outer)
        params = self._weights.trained(getattr(self._given, "wrt", None), whole)
        paths = {self._weights.name_of(keys): keys for keys, x in _keyed(params) if x is not None}
        self.described.pattern = lambda name: format_path(paths.get(name, parse_path(name)))
        walk = Stages(params, self._weights.name_of, self._leaves)
        stages = list(walk.of(tx.update, positions, set(paths)))
        routes: dict[tuple[Transformation, ...], list[str]] = {}
        for name in paths:
            route = tuple(stage for stage in stages if name in stage.tensors)
            if all(stage.maker != "set_to_zero" for stage in route):
                routes.setdefault(route, []).append(name)
        for route, names in routes.items():
            self._add(list(route), {name: format_path(paths[name]) for name in names}, problems)
        spans = [x.tensors for x in stages if x.maker == "clip_by_global_norm"]
        if any(set(self.described.groups) - span for span in spans):
            self.described.caveats.append(SEPARATE_CLIPPING)

    def _add(self, route: list[Transformation], paths: dict[str, str], problems: Remarks) -> None:
        """Enter the tensors that pass through the stages of `route`."""
        clips = []
        while route and route[0].maker in CLIPS:
            clips.append(route.pop(0))
        if [stage.maker for stage in route] == ["as_optax"]:
            state, rule = route[0].state, route[0].settings["rule"]
            if self._shared and self._shared != state["shared"]:
                raise OptimError("it holds several rules. Join them with ag.optim.Groups.")
            self._shared = state["shared"]
            shared = {name: self._leaves[at] for name, at in self._shared.items()}
            shapes = {path: self._weights.specs[name].shape for name, path in paths.items()}
            groups, caveats = rule_groups(rule._for_shapes(shapes), paths, shared, problems)
            self.described.caveats += caveats
            self._homes.update({name: state["leaves"][paths[name]] for name in groups})
        else:
            recipe = recipe_of(route)
            groups = dict.fromkeys(paths, recipe.group)
            self._locate(recipe, list(paths))
        for group in set(groups.values()):
            for stage in reversed(clips):
                ours, theirs = CLIPS[stage.maker]
                limit = {ours: number(stage.settings[theirs])}
                group.rule = optim.Clip(group.rule, **limit, like="optax")
        for name in groups:
            shape = self._weights.specs[name].shape
            special = slot_shapes(groups[name].rule, shape)
            for slot, at in self._homes[name].items():
                x = self._leaves[at]
                size = math.prod(special.get(slot) or ())
                if x.size != size if slot in special else x.shape not in ((), shape):
                    raise ValueError(f"the state of {name} has another shape")
        self.described.groups.update(groups)

    def _locate(self, recipe: OptaxGroup, names: list[str]) -> None:
        for name in names:
            self._homes[name] = {}
        for slot, home in recipe.homes.items():
            found = {self._weights.name_of(keys): at for keys, at in _keyed(home)}
            for name in names:
                self._homes[name][slot] = home if slot == "step" else found[name]
        self._negated.update(names if recipe.negated else ())
        clock: Any = recipe.group.clock
        counter = clock[0] if clock else recipe.homes.get("step")
        recipe.group.count = None if counter is None else int(self._leaves[counter])
        if counter is None and self._in_place:
            recipe.group.count = int(self._given.step.get_value())

    def _counter(self, name: str) -> Any:
        return self._homes[name].get("step", name)

    def _slots(self, name: str) -> dict[str, Any]:
        slots = {slot: self._leaves[at] for slot, at in self._homes[name].items()}
        return self._signed(name, slots)

    def _signed(self, name: str, slots: dict[str, Any]) -> dict[str, Any]:
        return {**slots, "m": -slots["m"]} if name in self._negated and "m" in slots else slots

    def _updates(self, plan: ImportPlan) -> Iterator[tuple[int, np.ndarray]]:
        for name in self.described.groups:
            slots = self._signed(name, plan.slots(name, residual=True))
            yield from ((at, slots[slot]) for slot, at in self._homes[name].items())
        current = {name: self._leaves[at] for name, at in self._shared.items()}
        yield from ((self._shared[name], x) for name, x in plan.rule_shared(current).items())
        for group in set(self.described.groups.values()):
            clock: Any = group.clock
            if group.sample is not None:
                yield from ((at, np.asarray(plan.counter(clock))) for at in clock)

    def loaded(self, plan: ImportPlan, place: Callable[[np.ndarray, Any], Any]) -> Any:
        """The state that `plan` has. `place(new, old)` makes each of its arrays."""
        leaves, boxes = self._leaves, []
        if self._in_place:
            boxes = jax.tree.leaves(self._given.opt_state, is_leaf=lambda x: is_nnx(x, "Variable"))
            boxes = [x for x in boxes if jax.tree.leaves(x)]  # a masked variable holds no array
            step = self._given.step
            step.set_value(place(np.asarray(plan.run.step or 0), step.get_value()))
        for at, x in self._updates(plan):
            leaves[at] = place(x.reshape(leaves[at].shape), leaves[at])
            if boxes:
                boxes[at].set_value(leaves[at])
        return self._given if self._in_place else self._structure.unflatten(leaves)


def _with_value(leaf: Any) -> Any:
    """A counter that `jax.eval_shape` made stands at zero."""
    if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.shape == () and leaf.dtype.kind in "iu":
        return jax.device_put(np.zeros((), leaf.dtype), sharding(leaf))
    return leaf


def _bare(tree: Any) -> Any:
    """`tree` without the variables in which NNX boxes each leaf."""

    def boxed(x: Any) -> bool:
        return is_nnx(x, "Variable")

    return jax.tree.map(lambda x: x.get_raw_value() if boxed(x) else x, tree, is_leaf=boxed)
