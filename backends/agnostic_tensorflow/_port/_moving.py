"""`export_run` and `import_run` for Keras."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from agnostic.port._findings import Findings
from agnostic.port._learner import Trainer, is_learner
from agnostic.port._plan import Plan
from agnostic.port._run import write_run
from agnostic.tree._structure import Tree
from agnostic_tensorflow._model import _named
from agnostic_tensorflow._port._layers import describe_model
from agnostic_tensorflow._port._optimizers import Training, assign


def export_run(model: Any, optimizer: Any = None, *, roles: dict[str, str] | None = None) -> Tree:
    """A copy of all that training has learned, as a snapshot tree that any adapter imports.

    `optimizer` is usually ``model.optimizer``. `roles` says what custom layers are.

    >>> import keras
    >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    >>> export_run(model)["layers"]["dense"]["tensors"]["kernel"]["value"].shape
    (3, 2)
    """
    findings = Findings()
    described, variables = describe_model(model, roles, findings.problems)
    found = None
    if optimizer is not None:
        found = Training(optimizer, model, variables, findings.problems).described
    return write_run(described, lambda x: tf.convert_to_tensor(variables[x].value), found, findings)


def import_run(
    run: Any,
    model: Any,
    optimizer: Any = None,
    *,
    names: dict[str, str] | None = None,
    roles: dict[str, str] | None = None,
    approximate: bool = False,
) -> None:
    """Continue `run`, or the snapshot at that path, in a Keras `model` and `optimizer`.

    `names` maps the run's layers to the model's, by prefix or pattern. The optimizer, which may
    be a `Learner` made from `trainable(model)`, keeps its settings. If they would not take the
    run's steps, that is a `PortError`, unless `approximate`. An error changes nothing.
    """
    findings = Findings()
    described, variables = describe_model(model, roles, findings.problems)
    target: Trainer | Training | None = None
    found = None
    if is_learner(optimizer):
        ours = {id(x): name for name, x in variables.items()}
        paths = {path: ours[id(x)] for path, x in _named(model).items()}
        target = Trainer(optimizer, lambda keys, trained: paths.get(str(keys[-1]), ""))
        found = target.optimizer(described, findings.problems)
    elif optimizer is not None:
        target = Training(optimizer, model, variables, findings.problems)
        found = target.described
    plan = Plan(run, described, found, findings, names=names, approximate=approximate)
    for name in plan.tensors:
        assign(variables[name], plan.value(name))
    if target is not None:
        target.load(plan)
