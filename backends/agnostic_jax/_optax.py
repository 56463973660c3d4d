"""`as_optax`: any rule as an optax gradient transformation."""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp

from agnostic.backend._stepper import Slots
from agnostic.errors import BackendError, OptimError
from agnostic.optim import Rule
from agnostic.optim._parameters import RESIDUAL
from agnostic.optim._pure import rule_compiles, step_inputs
from agnostic.tree import to_paths
from agnostic.tree._path import Key, format_path
from agnostic.tree._structure import nest


def as_optax(rule: Rule) -> Any:
    """An `optax.GradientTransformationExtraArgs` that steps by `rule`.

    Its `update` needs `params`, and gives the whole step, learning rate and sign included, so it
    stands where `optax.adamw` would. Its state is that of `rule.init`. Each update has the dtype of
    its gradient, and what half precision rounds away is kept for the next step.

    >>> import agnostic as ag, optax
    >>> tx = optax.chain(optax.clip(1.0), as_optax(ag.optim.SGD(lr=0.5)))
    >>> params = {"w": jnp.zeros(2)}
    >>> updates, state = tx.update({"w": jnp.array([3.0, -1.0])}, tx.init(params), params)
    >>> updates["w"].tolist()
    [-0.5, 0.5]
    """
    try:
        import optax
    except ModuleNotFoundError:
        raise BackendError("as_optax needs optax. Install it with: pip install optax") from None
    if not isinstance(rule, Rule):
        raise OptimError(f"as_optax needs a rule, such as ag.optim.AdamW(), but got {rule!r}.")
    if not rule_compiles(rule):
        raise OptimError(
            f"{type(rule).__name__} searches along a line between steps, which optax's traced "
            "update cannot do. Use rule.bind(params) or rule.update."
        )
    known = set(step_inputs(rule, {}))

    def init(params: Any) -> Any:
        # A mask, or a label of `multi_transform` that no parameter has, can leave nothing.
        return rule.init(_nested(params)) if jax.tree.leaves(params) else optax.EmptyState()

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise OptimError("This rule needs the parameters: call update(grads, state, params).")
        if not jax.tree.leaves(params):
            return grads, state
        # A chain gives every transformation the extra arguments of all.
        inputs = {name: x for name, x in extra.items() if name in known}
        old, given = _nested(params), _nested(grads, params)
        stepped, state = rule.update(old, given, state, **inputs)
        before, after, by_path = to_paths(old), to_paths(stepped), to_paths(given)
        updates = [
            _update(before[path], after[path], by_path[path], state["leaves"].get(path, {}))
            for path in [format_path(keys) for keys, p in _keyed(params) if p is not None]
        ]
        return jax.tree.structure(params).unflatten(updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def _update(old: jax.Array, new: jax.Array, grad: Any, slots: Slots) -> jax.Array:
    """What takes `old` to `new`. Where half precision cannot, `slots` takes up what is missing.

    Wrappers such as `optax.apply_if_finite` need the update to have the gradient's dtype.
    """
    wide = jnp.promote_types(old.dtype, jnp.float32)
    dtype = getattr(grad, "dtype", old.dtype)
    exact = new.astype(wide) - old.astype(wide)
    update = exact.astype(dtype if jnp.issubdtype(dtype, jnp.floating) else wide)
    if RESIDUAL in slots and update.dtype != wide:
        # Without the barriers, XLA may skip the very roundings that are being measured.
        update = jax.lax.optimization_barrier(update)
        landed = jax.lax.optimization_barrier((old + update).astype(old.dtype))
        slots[RESIDUAL] += new.astype(wide) - landed.astype(wide)
    return update


def _nested(tree: Any, params: Any = None) -> Any:
    """Any pytree as nested dicts with the same paths. `None` stays where `params` has an array."""
    wanted = {keys for keys, p in _keyed(params) if p is not None}
    return nest([(keys, x) for keys, x in _keyed(tree) if x is not None or keys in wanted])


def _keyed(tree: Any) -> list[tuple[tuple[Key, ...], Any]]:
    """The leaves of a pytree, `None` included, each with its keys."""
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is None)
    siblings = Counter(path[:end] for path, _ in pairs for end in range(len(path)))
    # Flax NNX gives `init` each array in a box whose one attribute is `value`, and `update` bare.
    box = (jax.tree_util.GetAttrKey("value"),)
    bare = [x[:-1] if x[-1:] == box and siblings[x[:-1]] == 1 else x for x, _ in pairs]
    return [(tuple(map(_key, path)), x) for path, (_, x) in zip(bare, pairs, strict=True)]


def _key(entry: Any) -> Key:
    key = next(getattr(entry, name) for name in ("key", "idx", "name") if hasattr(entry, name))
    return key if type(key) in (str, int) else str(key)
