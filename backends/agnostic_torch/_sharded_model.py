"""A module under `fully_shard` as a loss function. FSDP gathers it and reduces its gradients.

Reduced gradients cannot be weighted afterwards. So unlike an ordinary module's, the backward pass
waits until the caller's reaches it, and the module stays on loan until then.
"""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agnostic._internal import digest
from agnostic.backend._internal import placed_like
from agnostic.errors import DataError
from agnostic.train import Context
from agnostic.train._internal import Forward, ModelLoss, Portion, current_effects
from agnostic.tree import flatten, format_path
from agnostic_torch._autograd import Gradients, defer, is_deferred
from agnostic_torch._fsdp import local_part
from agnostic_torch._host import is_dtensor, to_numpy
from agnostic_torch._internals import in_forward_ad, in_func_transform
from agnostic_torch._model import ModuleRunner, alias, flag_edits, is_watched
from agnostic_torch._precision import forward_pass
from agnostic_torch._recording import current_recording
from agnostic_torch._shard_loan import ShardedModule, ShardLoan
from agnostic_torch._watcher import Tensors

_ONLY_FIRST = "A module under fully_shard has only plain first derivatives, and none by torch.func."
_DIRECT = (
    "The loss computes with a sharded parameter outside the call of its module, as a penalty on "
    "the weights does, and the ranks cannot weigh such a gradient. Use the rule's weight_decay, or "
    "move the term into forward, and pass the parameters on to model.loss_fn unchanged."
)
_OTHER_ORDER = (
    "The ranks called different fully_shard modules, or in another order, so FSDP has joined the "
    "shards of different layers. Turn off LayerDrop, and any branch that skips a sharded module."
)


class ShardedRunner(ModuleRunner):
    def __init__(self, model: torch.nn.Module, loss: ModelLoss) -> None:
        self._sharded = ShardedModule(model)
        super().__init__(model, loss)
        self._loan: ShardLoan | None = None
        self._held = ExitStack()

    def write(self, params: Tensors, buffers: Tensors) -> None:
        own = self._sharded.tensors()
        given = (params | buffers).items()
        super().write({name: placed_like(x, own[name], copy=False) for name, x in given}, {})

    def _learn_modes(self) -> Tensors:
        values = {name: x.detach() for name, x in self._sharded.tensors().items()}
        if self._model.training:
            self._modes.learn(nullcontext())
            return values
        copies = {name: x.clone() for name, x in values.items() if name not in self._caches}
        loan = ShardLoan(self._sharded, copies, self._caches)
        self._modes.learn(loan.lent())  # leaving evaluation mode may write to the weights
        copies |= loan.copies
        pairs = {k: (local_part(x), local_part(values[k])) for k, x in copies.items()}
        return values | {k: copies[k] for k, pair in pairs.items() if not torch.equal(*pair)}

    def run(self, params: Tensors, batch: Any, ctx: Context) -> Forward:
        if in_func_transform() or in_forward_ad():
            raise DataError(_ONLY_FIRST)
        if recording := current_recording():
            recording.abandon("it is sharded over ranks")
        self._release()
        if self._modes.stale():
            self._learn_modes()
        effects = current_effects()
        if portion := effects.portion if effects else None:
            self._sharded.check_ranks(portion.world.world_size)
            portion.checks.append(_check_reach)
            portion.until.callback(self._release)
        values = {k: x for k, x in {**params, **ctx.buffers}.items() if k not in self._caches}
        loan, (leaves, structure) = ShardLoan(self._sharded, values, self._caches), flatten(batch)
        aliases = list(map(alias, leaves))
        pairs = [(x, loan.tensors[name]) for name, x in values.items()]
        pairs = [x for x in (*pairs, *zip(leaves, aliases, strict=True)) if is_watched(x[0])]
        if pairs:
            loan.flags = flag_edits(params, values, loan.tensors, ctx.train)
        with ExitStack() as finally_:
            finally_.callback(self._release)
            self._hold(loan, ctx.train, self._watcher.step(None, values, ctx.train))
            device, called = self._sharded.device, list[int]()
            for at, part in enumerate(self._sharded.modules):
                hook = part.register_forward_pre_hook(lambda *_, at=at: called.append(at))
                self._held.callback(hook.remove)
            with torch.set_grad_enabled(bool(pairs)), _seeded(ctx.key, device):
                result = forward_pass(self._loss, self._model, structure.unflatten(aliases), ctx)
            self._release_caches(changed := loan.changed(), values)
            self._check_unshared([*changed, *params])
            outputs, form = flatten(result)
            live = {at: x for at, x in enumerate(outputs) if pairs and is_watched(x)}
            # Copied while on loan, since a metric may be a view of a gathered parameter.
            outputs = [x.detach().clone() if torch.is_tensor(x) else x for x in outputs]
            if live:
                own, ends = [x for _, x in pairs], list(live.values())
                pull = partial(self._pull, loan, ctx.train, portion, ends, own, tuple(called))
                nodes = defer([outputs[at] for at in live], [x for x, _ in pairs], pull)
                for at, x in zip(live, nodes, strict=True):
                    outputs[at] = x
                if portion is not None:
                    finally_.pop_all()
        buffers = {k: x if k in self._caches else changed.get(k, x) for k, x in ctx.buffers.items()}
        overwritten = {format_path([name]): x for name, x in changed.items() if name in params}
        return Forward(form.unflatten(outputs), buffers, overwritten)

    def _check_unshared(self, changing: list[str]) -> None:
        """A loan does not reach a second tensor on the memory of one of the module's."""
        shared = {view.name for view in self._views}.union(*self._shared)
        if names := sorted(shared.intersection(changing)):
            raise DataError(
                f"The module keeps another tensor on the memory of {names[0]!r}, which changes, "
                "and under fully_shard the other would not follow. Take the view in forward."
            )

    def _hold(self, loan: ShardLoan, train: bool, watched: Any = None) -> None:
        """Have `loan` in force, in the place of that of another call."""
        if self._loan is not loan:
            self._release()
            self._loan = loan
            for part in (self._training(restore=False), watched or nullcontext(), loan.lent()):
                self._held.enter_context(part)
            if not train:
                self._held.enter_context(self._modes.evaluating())

    def _release(self) -> None:
        self._loan = None
        self._held.close()

    def _pull(
        self,
        loan: ShardLoan,
        train: bool,
        portion: Portion | None,
        outputs: list[Tensor],
        own: list[Tensor],
        called: tuple[int, ...],
        cotangents: Gradients,
    ) -> list[Tensor | None]:
        """The gradients of `own`: the whole batch's for shards, and this rank's for the others."""
        if torch.is_grad_enabled():
            raise DataError(_ONLY_FIRST)
        factor = 1.0 if portion is None else portion.factor
        pairs = zip(outputs, cotangents, strict=True)
        ends, seeds = zip(*[(y, v * factor) for y, v in pairs if v is not None], strict=True)
        used = [0] * len(own)

        def arrived(at: int, grad: Tensor | None) -> Tensor | None:
            used[at] |= grad is not None and factor > 0
            # A mean over nothing is NaN, and would spoil the sum over the ranks.
            return None if factor or grad is None else torch.zeros_like(grad)

        try:
            self._hold(loan, train)
            if portion is not None:
                gathered = self._sharded.gathered()
                for at, x in enumerate(own):
                    if id(x) in gathered and x.requires_grad:
                        self._held.callback(x.register_hook(_refuse).remove)
                        if gathered[id(x)].requires_grad:
                            hook = gathered[id(x)].register_hook(partial(arrived, at))
                            self._held.callback(hook.remove)
            torch.autograd.backward(ends, seeds)
            grads = [x.grad for x in own]
        finally:
            self._release()
        if portion is None:
            return grads
        order = hash(called) % 2**24
        sums = np.array([*used, order, order**2], np.int64)
        portion.world._sum(sums)
        *used, first, second = sums.tolist()
        if portion.world.world_size * second != first**2:  # the orders have a variance
            raise DataError(_OTHER_ORDER)
        return [
            (g if count else None) if is_dtensor(g) else g if g is None else g / (factor or 1)
            for g, count in zip(grads, used, strict=True)
        ]


def _refuse(grad: Tensor) -> None:
    raise DataError(_DIRECT)


def _check_reach(loss: Tensor) -> None:
    """Refuse a loss that reaches a sharded parameter other than as the input of a module."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        for parent, _ in node.next_functions:
            if not is_dtensor(getattr(parent, "variable", None)):
                pending.append(parent)
            elif not is_deferred(node):
                raise DataError(_DIRECT)


def _seeded(key: Tensor, device: torch.device) -> ExitStack:
    """Inside it, the generators of the CPU and of `device` start from `key`.

    Drawing each number from the key, as for an ordinary module, would take every operation through
    Python, and could not give the ranks the draws of one process either.
    """
    seed, stack = int(digest(to_numpy(key))[-15:], 16), ExitStack()
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        kind = torch.get_device_module(device)
        stack.callback(kind.set_rng_state, kind.get_rng_state(device), device)
        kind.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
    return stack
