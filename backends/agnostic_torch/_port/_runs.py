"""Exporting, importing and recording a PyTorch run."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

import torch

from agnostic.errors import PortError
from agnostic.extend import Tree
from agnostic.port._internal import (
    BaseRecorder,
    Calls,
    Findings,
    ImportPlan,
    OptimizerInfo,
    Remarks,
    Trainer,
    is_learner,
    write_run,
)
from agnostic_torch._host import from_numpy
from agnostic_torch._internals import ConvNd, backward_pass_id, pytree
from agnostic_torch._port._layers import describe_model, unwrapped
from agnostic_torch._port._optimizers import TorchOptimizers, TorchOptimizerState
from agnostic_torch._shards import overwrite


def export_run(
    model: torch.nn.Module,
    optimizer: Any = None,
    scheduler: Any = None,
    roles: dict[str, str] | None = None,
    *,
    scheduler_interval: int | None = None,
) -> Tree:
    """A copy of all that training has learned, as a snapshot tree that any adapter imports.

    Call it between steps, after the scheduler's. `optimizer` and `scheduler` may be lists. `roles`
    says what custom layers are, which only a target that is written by hand needs to know.
    `scheduler_interval` is the number of the optimizer's steps for each of the scheduler's.
    Of a sharded model, every rank must make this call, and each gets the whole run on the host.

    >>> model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    >>> run = export_run(model, torch.optim.AdamW(model.parameters()))
    >>> run["layers"]["0"]["tensors"]["kernel"]["value"].shape
    (3, 2)
    """
    findings = Findings()
    described, tensors = describe_model(model, roles, findings.problems, lenient=True)
    training = _training(optimizer, scheduler, scheduler_interval, tensors, findings)
    for doubt in training.doubts() if training else ():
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
    described, tensors = describe_model(model, roles, findings.problems, lenient=True)
    target: Trainer | TorchOptimizers | None
    found: OptimizerInfo | None
    if is_learner(optimizer) and scheduler is None:
        target = Trainer(optimizer, lambda keys, trained: str(keys[-1]))
        found = target.optimizer(described, findings.problems)
    else:
        target = _training(optimizer, scheduler, scheduler_interval, tensors, findings)
        found = target.described if target else None
    plan = ImportPlan(run, described, found, findings, names=names, approximate=approximate)
    with torch.no_grad():
        for name in plan.tensors:
            overwrite(tensors[name], from_numpy(plan.value(name), copy=False))
    if target is not None:
        target.load(plan)


def _training(
    optimizer: Any, scheduler: Any, interval: Any, tensors: dict[str, Any], findings: Findings
) -> TorchOptimizers | None:
    if optimizer is None and scheduler is not None:
        raise PortError("A scheduler needs its optimizer. Pass both, or neither.")
    if optimizer is None:
        return None
    return TorchOptimizers(optimizer, scheduler, interval, tensors, findings.problems)


class Recorder(BaseRecorder):
    """Saves the first `steps` steps of a loop to `path`, for ``agnostic port diff``.

    Call `begin(x, y)` before the forward pass, and `end(loss)` after the optimizer's step. The run
    goes on as it would without. `roles` says what custom layers are, as in `export_run`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: torch.nn.Module,
        optimizer: Any = None,
        *,
        steps: int = 3,
        roles: dict[str, str] | None = None,
    ) -> None:
        super().__init__(path, steps)
        problems = Remarks()
        self._model, self._tensors = describe_model(model, roles, problems)
        self._module, self._native = unwrapped(model), optimizer
        by_cudnn = ConvNd, torch.nn.RNNBase
        self._matmul_only = not any(isinstance(x, by_cudnn) for x in self._module.modules())
        self._optimizer(problems)

    def begin(self, *batch: Any) -> None:
        """Start a step on `batch`: tensors, or lists and dicts of them."""
        if not self._may_begin():
            return
        # A tokenizer's result is a mapping, but no dict.
        leaves = pytree.tree_leaves([dict(x) if isinstance(x, Mapping) else x for x in batch])
        self._open(_kept(x) if torch.is_tensor(x) else x for x in leaves)
        self._calls, self._gradients, watched = Calls(), dict[str, torch.Tensor](), self._watched()
        self._hooks = [
            module.register_forward_hook(functools.partial(self._called, path), with_kwargs=True)
            for path, module in self._module.named_modules()
            if path in watched
        ]
        self._hooks += [
            p.register_post_accumulate_grad_hook(functools.partial(self._accumulated, name))
            for name, p in self._tensors.items()
            if p.requires_grad and p.is_leaf
        ]
        if self._native is not None:
            self._hooks.append(self._native.register_step_pre_hook(self._stepping))

    def end(self, loss: Any) -> None:
        """Finish the step, whose `loss` is a tensor or a number, and write the file."""
        if not self._may_end():
            return
        for hook in self._hooks:
            hook.remove()
        self._note_forward(self._calls, _kept(loss) if torch.is_tensor(loss) else loss)
        self._note_gradients(self._gradients)
        self._calls, self._gradients = Calls(), {}
        self._close()

    def _called(self, path: str, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if backward_pass_id() < 0:  # or else a checkpoint is being recomputed
            self._calls.add(path, (*args, *kwargs.values()), output, _kept)

    def _accumulated(self, name: str, p: Any) -> None:
        self._gradients[name] = _kept(p.grad)

    def _stepping(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._note_rates()
        now = {name: _kept(p.grad) for name, p in self._tensors.items() if p.grad is not None}
        was = self._gradients
        changed = {k: x for k, x in now.items() if k not in was or not torch.equal(x, was[k])}
        self._note_gradients(changed, "received")

    def _read(self, name: str) -> Any:
        return self._tensors[name]

    def _describe_optimizer(self, problems: Remarks) -> OptimizerInfo | None:
        if self._native is None:
            return None
        return TorchOptimizerState(self._native, None, None, self._tensors, problems).described


def _kept(x: torch.Tensor) -> torch.Tensor:
    return x.detach().to_dense().to("cpu", copy=True)
