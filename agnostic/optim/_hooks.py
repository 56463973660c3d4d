"""`Hooks`: what the author of a rule or a wrapper declares and overrides, and its checks."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, Self

from agnostic.backend._internal import Array, Leaf, Namespace, Slots, describe_array, is_array
from agnostic.errors import OptimError
from agnostic.optim._parameters import RESIDUAL
from agnostic.optim._rates import settings_at
from agnostic.optim._rule import Rule
from agnostic.optim._scheduled import scheduled_settings
from agnostic.optim._step import Outcome, StepContext, on_whole, scalar_beside, with_state
from agnostic.tree._internal import describe


class Hooks(Rule):
    """The base of `TensorRule` and `Wrapper`. Each declaration may also be a property."""

    slots: Any = ()
    """The names of the state of each tensor."""
    shared_slots: ClassVar[Any] = {}
    """The scalars that all tensors share, by name, with their first values. An `int` is int32."""
    step_inputs: ClassVar[Any] = {}
    """The keyword arguments that a step takes, with their defaults."""

    def __init_subclass__(cls) -> None:
        def is_users(method: Any) -> bool:
            return not (method.__module__ or "").startswith("agnostic.")  # None under `exec`

        cls._any_shape, cls._across_leaves = is_users(cls.init_leaf), is_users(cls.update_leaves)
        per_tensor = getattr(cls, "update_leaf", cls.update_leaves)
        cls._users_update = cls._across_leaves or is_users(per_tensor)

    def init_leaf(self, xp: Namespace, p: Array) -> Slots:
        """First values, of any shape, for the slots that do not start as zeros like `p`."""
        return {}

    def update_leaves(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        """One step of all tensors: the new `leaves`, and the shared slots that change."""
        raise NotImplementedError

    def eval_leaf(self, xp: Namespace, leaf: Leaf) -> Array:
        """What `eval_params` gives for one parameter."""
        return leaf.p

    def _inputs(self) -> dict[str, Any]:
        return dict(self.step_inputs)

    def _kind(self, path: str) -> Hashable:
        # A recording has one leaf of each kind, and a user's code may count leaves or read paths.
        return path if self._across_leaves else super()._kind(path)

    def _check_paths(self, paths: list[str]) -> None:
        own, slots = type(self).__name__, self.slots
        if isinstance(slots, str) or {"step", RESIDUAL} & set(slots):
            raise OptimError(
                f"{own}.slots must be a tuple of names other than 'step' and {RESIDUAL!r}, "
                f"but it is {slots!r}."
            )
        for name, given, taken, kinds in (
            ("shared_slots", self.shared_slots, ("count",), (int, float)),
            ("step_inputs", self.step_inputs, ("fn", "parameters"), (int, float, bool)),
        ):
            if not isinstance(given, Mapping) or True in [
                key in taken or type(x) not in kinds for key, x in given.items()
            ]:
                raise OptimError(
                    f"{own}.{name} must be a dict of Python numbers, by names other than "
                    f"{' and '.join(map(repr, taken))}, but it is {given!r}."
                )
        super()._check_paths(paths)

    def _first_slots(self, xp: Namespace, p: Array) -> Slots:
        slots, rule = self.slots, self
        if scheduled_settings(self):
            rule = settings_at(self, xp, scalar_beside(xp, p, 0, xp.int32), p.dtype)
        given = (
            rule.init_leaf(xp, p) if self._elementwise else on_whole(xp, p, rule.init_leaf, xp, p)
        )
        if not set(given) <= set(slots):
            raise OptimError(
                f"{type(self).__name__}.init_leaf gave {sorted(given)}, but its slots are {slots}."
            )
        # A slot may start as `p` itself, and a step in place needs memory of its own for each.
        return {
            name: xp.astype(given[name], given[name].dtype, copy=True)
            if name in given
            else xp.zeros_like(p)
            for name in slots
        }

    def _as_last_used(self, xp: Namespace, leaf: Leaf) -> Self:
        """This rule between steps, with its schedules read at the leaf's own last update."""
        if not scheduled_settings(self):
            return self
        step = leaf.state["step"]
        return settings_at(self, xp, xp.where(step > 0, step - 1, step), leaf.p.dtype)

    def _updated(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        """`update_leaves`, with all the shared slots. A user's results are checked."""
        result = self.update_leaves(ctx, list(leaves), dict(shared))
        if not self._across_leaves:
            return result[0], {**shared, **result[1]}
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self._misbehaved("(leaves, shared)", describe_array(result))
        stepped = list(result[0])
        paths = [x.path if isinstance(x, Leaf) else describe_array(x) for x in stepped]
        if paths != [leaf.path for leaf in leaves]:
            raise self._misbehaved("a Leaf for each that it is given, in their order", str(paths))
        self._check_slots(None, result[1], shared)

        def rounded(x: Any, old: Array) -> Any:
            """Shared scalars have the widest dtype, and pass it on to a narrower parameter."""
            widened = old.dtype == ctx.xp.float32 != ctx.dtype and hasattr(x, "dtype")
            return ctx.xp.astype(x, old.dtype) if widened and x.dtype == ctx.dtype else x

        def checked(old: Leaf, new: Leaf) -> Leaf:
            slots = {k: rounded(x, old.state.get(k, old.p)) for k, x in new.state.items()}
            return self._checked(ctx.xp, old, rounded(new.p, old.p), slots)

        stepped = [checked(*pair) for pair in zip(leaves, stepped, strict=True)]
        return stepped, {**shared, **result[1]}

    def _checked(self, xp: Namespace, leaf: Leaf, p: Array, changes: Slots) -> Leaf:
        """`leaf` with a new parameter and slots, if they have the old shapes and dtypes."""
        self._check_layout(leaf, "the parameter", p, leaf.p)
        self._check_slots(leaf, changes, leaf.state)
        # The caller may reuse the gradient's memory, and a drop-in writes to the parameter's.
        shares = [name for name, x in changes.items() if x is leaf.g or x is leaf.p]
        copies = {name: xp.astype(changes[name], p.dtype, copy=True) for name in shares}
        return with_state(leaf, {**changes, **copies}, p)

    def _check_slots(self, leaf: Leaf | None, changes: Slots, old: Slots) -> None:
        for name, x in changes.items():
            if name not in old:
                known = tuple(self.shared_slots if leaf is None else self.slots)
                raise self._misbehaved(f"slots among {known}", repr(name), leaf)
            self._check_layout(leaf, f"slot {name!r}", x, old[name])

    def _check_layout(self, leaf: Leaf | None, what: str, new: Any, old: Array) -> None:
        # Recorded stand-ins are compared by their values, which leaves their shapes unread.
        x, like = [getattr(array, "agnostic_value", array) for array in (new, old)]
        known = is_array(x) and None not in tuple(x.shape)
        if not is_array(x) or x.dtype != like.dtype or (known and x.shape != like.shape):
            raise self._misbehaved(f"{what} as {describe_array(old)}", describe_array(new), leaf)

    def _misbehaved(self, wanted: str, got: str, leaf: Leaf | None = None) -> OptimError:
        method = "update_leaves" if self._across_leaves else "update_leaf"
        where = "" if leaf is None else f"for {describe(leaf.path)} "
        return OptimError(
            f"{type(self).__name__}.{method} must return {wanted}, but {where}it gave {got}."
        )


def joined(rule: Rule, inner: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The slots of `rule` beside those of the rule or schedule inside it."""
    if taken := [name for name in own if name in inner]:
        raise OptimError(
            f"{type(rule).__name__} keeps a slot named {taken[0]!r}, and so does the rule or "
            "schedule inside it. Rename one of the two."
        )
    return {**inner, **own}
