"""`export_run` and `import_run` for PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from agnostic.errors import PortError
from agnostic.port._findings import Findings
from agnostic.port._learner import Trainer, is_learner
from agnostic.port._optimizer import Optimizer
from agnostic.port._plan import Plan
from agnostic.port._run import write_run
from agnostic.tree._structure import Tree
from agnostic_torch._host import from_numpy
from agnostic_torch._port._layers import describe_model
from agnostic_torch._port._optimizers import Training


def export_run(
    model: torch.nn.Module,
    optimizer: Any = None,
    scheduler: Any = None,
    roles: dict[str, str] | None = None,
    *,
    scheduler_interval: int | None = None,
) -> Tree:
    """A copy of all that training has learned, as a snapshot tree that any adapter imports.

    Call it between steps, after the scheduler's. `roles` says what custom layers are.
    `scheduler_interval` is the number of the optimizer's steps for each of the scheduler's.

    >>> model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    >>> run = export_run(model, torch.optim.AdamW(model.parameters()))
    >>> run["layers"]["0"]["tensors"]["kernel"]["value"].shape
    (3, 2)
    """
    findings = Findings()
    described, tensors = describe_model(model, roles, findings.problems)
    training = _training(optimizer, scheduler, scheduler_interval, tensors, findings)
    if training and (doubt := training.doubt()):
        findings.problems.add(doubt)
    found = training.described if training else None
    return write_run(described, tensors.__getitem__, found, findings)


def import_run(
    run: Any,
    model: torch.nn.Module,
    optimizer: Any = None,
    scheduler: Any = None,
    *,
    names: dict[str, str] | None = None,
    roles: dict[str, str] | None = None,
    approximate: bool = False,
    scheduler_interval: int | None = None,
) -> None:
    """Continue `run`, or the snapshot at that path, in `model`, `optimizer` and `scheduler`.

    `names` maps the run's layers to the model's, by prefix or pattern. The optimizer, which may
    be a `Learner` made from `trainable(model)`, keeps its settings. If they would not take the
    run's steps, that is a `PortError`, unless `approximate`. An error changes nothing.
    """
    findings = Findings()
    described, tensors = describe_model(model, roles, findings.problems)
    target: Trainer | Training | None
    found: Optimizer | None
    if is_learner(optimizer) and scheduler is None:
        target = Trainer(optimizer, lambda keys, trained: str(keys[-1]))
        found = target.optimizer(described, findings.problems)
    else:
        target = _training(optimizer, scheduler, scheduler_interval, tensors, findings)
        found = target.described if target else None
    plan = Plan(run, described, found, findings, names=names, approximate=approximate)
    with torch.no_grad():
        for name in plan.tensors:
            tensors[name].copy_(from_numpy(plan.value(name), copy=False))
    if target is not None:
        target.load(plan)


def _training(
    optimizer: Any, scheduler: Any, interval: Any, tensors: dict[str, Any], findings: Findings
) -> Training | None:
    if optimizer is None and scheduler is not None:
        raise PortError("A scheduler needs its optimizer. Pass both, or neither.")
    if optimizer is None:
        return None
    return Training(optimizer, scheduler, interval, tensors, findings.problems)
