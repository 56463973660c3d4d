"""`export_run` and `import_run` for Flax and optax."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from agnostic.errors import PortError
from agnostic.extend import Tree
from agnostic.port._internal import (
    Findings,
    ImportPlan,
    OptimizerInfo,
    Trainer,
    is_learner,
    write_run,
)
from agnostic_jax import _shards
from agnostic_jax._port._layers import Weights, describe_model
from agnostic_jax._port._optimizers import Training


def export_run(
    params: Any,
    opt_state: Any = None,
    *,
    tx: Any = None,
    roles: dict[str, str] | None = None,
    module: Any = None,
    example: Any = None,
) -> Tree:
    """A copy of all that training has learned, as a snapshot tree that any adapter imports.

    `params` is an NNX module, Linen's variables or any tree, and `opt_state` an `nnx.Optimizer` or
    the state of `tx`. `roles` says what custom layers are. A Linen `module`, traced on the
    `example` that its `init` takes, shows the classes and settings that its variables do not.

    >>> params = {"Dense_0": {"kernel": jax.numpy.ones((3, 2))}}
    >>> export_run(params)["layers"]["Dense_0"]["kind"]
    'dense'
    """
    findings = Findings()
    described, weights = describe_model(params, roles, findings, module, example, lenient=True)
    training = _training(opt_state, tx, weights, findings)
    found = training.described if training else None
    return write_run(described, weights.read, found, findings)


def import_run(
    run: Any,
    params: Any,
    opt_state: Any = None,
    *,
    tx: Any = None,
    names: dict[str, str] | None = None,
    roles: dict[str, str] | None = None,
    approximate: bool = False,
    module: Any = None,
    example: Any = None,
    donate: bool = False,
) -> tuple[Any, Any]:
    """The `params` and `opt_state` that continue `run`, or the snapshot at that path.

    Trees are returned anew, and may be given as `jax.eval_shape` makes them; with `donate` their
    old arrays are deleted one by one, to save memory. An NNX module, an `nnx.Optimizer`, and a
    `Learner` given as `opt_state` change in place. `names` maps the run's layers to these, by
    prefix or pattern. If `tx` would not take the run's steps, that is a `PortError`, unless
    `approximate`. An error changes nothing.
    """
    findings = Findings()
    described, weights = describe_model(params, roles, findings, module, example, lenient=True)
    target: Trainer | Training | None
    found: OptimizerInfo | None
    if is_learner(opt_state):
        outer = int(weights.has_collections)
        target = Trainer(opt_state, lambda keys, own: weights.name_of(keys[0 if own else outer :]))
        found = target.optimizer(described, findings.problems)
    else:
        target = _training(opt_state, tx, weights, findings)
        found = target.described if target else None
    plan = ImportPlan(run, described, found, findings, names=names, approximate=approximate)
    place, planned = functools.partial(_placed, donate=donate), set(plan.tensors)
    params = weights.replaced(lambda name, x: place(plan.value(name), x) if name in planned else x)
    if isinstance(target, Trainer):
        target.load(plan)
    elif target is not None:
        opt_state = target.loaded(plan, place)
    return params, opt_state


def _training(state: Any, tx: Any, weights: Weights, findings: Findings) -> Training | None:
    if state is None and tx is not None:
        raise PortError("tx needs its state. Pass opt_state=tx.init(params) too, or neither.")
    return None if state is None else Training(state, tx, weights, findings.problems)


def _placed(new: np.ndarray, old: Any, *, donate: bool) -> jax.Array:
    """`new` with the dtype of `old`, on its devices if it was committed to any."""
    bound = getattr(old, "committed", True)
    sharding = (_shards.sharding(old) or getattr(old, "sharding", None)) if bound else None
    if donate and isinstance(old, jax.Array) and not old.is_deleted():
        old.delete()
    new = new.astype(old.dtype, copy=False)
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(new, sharding)
    # `device_put` would gather each process's whole array, to compare them.
    return jax.make_array_from_callback(new.shape, sharding, new.__getitem__)
