"""A `torch.nn.Module` as a loss function and a tree of parameters.

A step is what PyTorch's own loop runs: the loss and `loss.backward()`, on the module itself.
"""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from agnostic import random
from agnostic.backend import convert
from agnostic.backend._internal import describe_array
from agnostic.errors import DataError
from agnostic.train import Context, Trainable
from agnostic.train._internal import (
    Forward,
    ModelLoss,
    check_arguments,
    current_effects,
    is_probing,
    make_trainable,
)
from agnostic.tree import flatten, format_path
from agnostic.tree import map as tree_map
from agnostic.tree._internal import describe_all
from agnostic_torch._autograd import attach
from agnostic_torch._fsdp import fsdp_modules
from agnostic_torch._host import is_dtensor
from agnostic_torch._internals import in_forward_ad, in_func_transform, memory_of
from agnostic_torch._keyed_draws import KeyedDraws
from agnostic_torch._lending import Loan, sharing_memory, slot_of, views_of
from agnostic_torch._modes import Attributes, Modes, swap
from agnostic_torch._precision import forward_pass, unscaling
from agnostic_torch._recording import current_recording, tensors_in
from agnostic_torch._watcher import PythonState, Tensors, Watcher, has_hooks, named_tensors

_LOCK = threading.RLock()
"""A step borrows the module, and the label of the process's generator."""
_INSIDE = "module."
_ONLY_FIRST = "This module's loss has only plain first derivatives, and none under torch.func"


def trainable(model: torch.nn.Module, loss: ModelLoss) -> Trainable:
    """`model` and `loss(model, batch, ctx)`, as the arguments of an `ag.train.Learner`.

    Parameters and buffers are keyed by their names; frozen parameters count as buffers. Dropout
    draws from `ctx.key`. A submodule that is in evaluation mode while `model` is not stays so.
    """
    check_arguments(model, torch.nn.Module, "a torch.nn.Module", loss)
    if any(map(torch.nn.parameter.is_lazy, named_tensors(model).values())):
        raise DataError("The module has lazy parameters. Call it on one batch first.")
    kind = ModuleRunner
    if _is_distributed(model):
        from agnostic_torch._sharded_model import ShardedRunner as kind
    runner = kind(model, loss)
    return make_trainable(unscaling(runner.run), *runner.start(), runner.write, skips_unused=True)


def _is_distributed(model: torch.nn.Module) -> bool:
    """Whether `model` has shards. Those of FSDP1, which cannot be seen, are refused."""
    first = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    if any(isinstance(part, first) for part in model.modules()):
        raise DataError(
            "The learner cannot see the shards of FullyShardedDataParallel. Shard the module with "
            "torch.distributed.fsdp.fully_shard."
        )
    return bool(fsdp_modules(model)) or any(map(is_dtensor, named_tensors(model).values()))


class ModuleRunner:
    def __init__(self, model: torch.nn.Module, loss: ModelLoss) -> None:
        self._model, self._loss, self._modes = model, loss, Modes(model)
        named = named_tensors(model)
        self._shared = sharing_memory(named, named)
        """The pairs of names that PyTorch's own loop would now have on the same memory."""
        for name, other in sorted(self._shared):
            if named[name].requires_grad or named[other].requires_grad:
                raise DataError(
                    f"{name!r} and {other!r} are two tensors on the same memory, and would be "
                    "trained apart. Tie weights by using one Parameter in both places, or clone "
                    "one of them."
                )
        self._views = views_of(named, PythonState(model, None).tensors)
        self._caches = {name for name, x in model.named_buffers() if x.layout is not torch.strided}
        """Buffers that stay the module's own: sparse ones, and those that have changed shape."""
        self._watcher = Watcher(model, loss, self._caches)
        self._validates_with_gradients = False
        self._unsynced = [
            (setattr, part, flag, False)
            for part in model.modules()
            if isinstance(part, torch.nn.parallel.DistributedDataParallel)
            for flag in ("require_backward_grad_sync", "require_forward_param_sync")
        ]
        """Edits that keep DDP quiet. The learner averages, and by each rank's share."""

    def start(self) -> tuple[Tensors, Tensors]:
        """The parameters and the buffers, as they are in training mode."""
        values, named = self._learn_modes(), dict(self._model.named_parameters())
        trained = {name for name, p in named.items() if p.requires_grad}
        with _LOCK, self._modes.training():
            trained |= {name for name, p in named.items() if p.requires_grad}
        if parts := self._modes.doubtful():
            warnings.warn(
                f"{describe_all(parts)} will be trained in evaluation mode, without dropout, "
                "batch statistics or gradient checkpointing, since it is in that mode and the "
                "module around it is not. That is how pretrained models are loaded: call "
                "module.train() first. If it is meant, say so by overriding train().",
                stacklevel=3,
            )
        order = [*[name for name in values if name not in named], *named]
        params = {name: values[name] for name in named if name in trained}
        return params, {name: values[name] for name in order if name not in trained}

    def write(self, params: Tensors, buffers: Tensors) -> None:
        values = convert({**params, **buffers}, "torch", donate=True)
        # Leaving evaluation mode may write to the model, which `values` may be views of.
        shared = set(map(memory_of, named_tensors(self._model).values()))
        values = {k: x.clone() if memory_of(x) in shared else x for k, x in values.items()}
        with _LOCK, self._modes.assigning(), torch.no_grad():
            targets = named_tensors(self._model, every_name=True)
            for name in values.keys() - self._caches:
                own, x = targets[name], values[name]
                if 0 in own.stride():  # an expanded tensor cannot be written to
                    own.data = x.to(own.device, copy=True)
                else:
                    own.copy_(x)
        self._watcher.own.accept()

    def _learn_modes(self) -> Tensors:
        with _LOCK:
            values = {name: x.detach() for name, x in named_tensors(self._model).items()}
            loan = Loan(self._model, values, self._views, random.key(0, "torch"))
            self._modes.learn(loan)
            return values | {name: x for name, x in loan.changed.items() if x is not None}

    def run(self, params: Tensors, batch: Any, ctx: Context) -> Forward:
        with _LOCK:
            if self._modes.stale():
                self._learn_modes()
            if in_func_transform() or in_forward_ad():
                return self._functional(params, batch, ctx, lambda result: result)
            if recording := current_recording():
                self._watcher.guard(recording)
            values = {k: x for k, x in {**params, **ctx.buffers}.items() if k not in self._caches}
            try:
                watched = self._watcher.step(recording, values, ctx.train)
                with self._training(restore=is_probing()), watched:
                    return self._step(params, values, batch, ctx)
            except RuntimeError as error:
                # Validation keeps no graph, unless the loss takes gradients itself, as MAML does.
                if ctx.train or self._validates_with_gradients or "require grad" not in str(error):
                    raise
            self._validates_with_gradients = True
            return self.run(params, batch, ctx)

    @contextmanager
    def _training(self, *, restore: bool) -> Iterator[None]:
        """Training mode. A step that fails may be run again, so it leaves no attribute changed."""
        with self._modes.training(), ExitStack() as stack:
            stack.callback(swap, swap(self._unsynced))
            before = Attributes(self._model)
            torch.clear_autocast_cache()  # which knows a weight by its object, and not by its data
            try:
                yield
            except BaseException:
                restore = True
                raise
            finally:
                torch.clear_autocast_cache()
                if restore:
                    before.restore()

    def _step(self, params: Tensors, values: Tensors, batch: Any, ctx: Context) -> Forward:
        leaves, structure = flatten(batch)
        aliases = list(map(alias, leaves))
        with ExitStack() as stack:
            loan = stack.enter_context(Loan(self._model, values, self._views, ctx.key))
            if not ctx.train:
                stack.enter_context(self._modes.evaluating())
                # Folding a weight and unfolding it again would round it anew for every batch.
                loan.ignore_changed_parameters()
            if ctx.train or not self._validates_with_gradients:
                stack.callback(swap, swap(flag_edits(params, values, loan.tensors, ctx.train)))
            pairs = [(x, loan.tensors[name]) for name, x in values.items()]
            pairs = [x for x in (*pairs, *zip(leaves, aliases, strict=True)) if is_watched(x[0])]

            result = forward_pass(self._loss, self._model, structure.unflatten(aliases), ctx)
            if pairs and result[0].requires_grad:
                with torch.autograd.set_multithreading_enabled(False):  # to keep our context
                    result[0].backward()
            grads = [own.grad for _, own in pairs]
            outputs = flatten(result)[0] if pairs else []
            live = [at for at, x in enumerate(outputs) if at == 0 or is_watched(x)]
            # Detached while on loan, since a metric may be a parameter itself.
            result = tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, result)

        if live:
            result = self._attached(result, live, [x for x, _ in pairs], grads, params, batch, ctx)
        self._follow_aliases(loan, params)
        self._release_caches(loan.changed, values)
        changed = (loan.copies if ctx.train else {}) | loan.changed
        buffers = {k: x if k in self._caches else changed.get(k, x) for k, x in ctx.buffers.items()}
        overwritten = {format_path([name]): x for name, x in changed.items() if name in params}
        return Forward(result, buffers, overwritten)

    def _attached(
        self, result: Any, live: list[int], inputs: list[Any], grads: list[Any], *arguments: Any
    ) -> Any:
        """`result`, with its leaves at `live` as functions of `inputs`, from among `arguments`."""

        def again(fresh: list[torch.Tensor], then: Callable[[list[Any]], Any]) -> Any:
            new = dict(zip(map(id, inputs), fresh, strict=True))
            params, batch, ctx = tree_map(lambda x: new.get(id(x), x), arguments)
            with _LOCK:
                return self._functional(
                    params, batch, ctx, lambda found: then([flatten(found)[0][at] for at in live])
                ).result

        leaves, structure = flatten(result)
        outputs = attach([leaves[at] for at in live], inputs, grads, again)
        for at, x in zip(live, outputs, strict=True):
            leaves[at] = x
        return structure.unflatten(leaves)

    def _follow_aliases(self, loan: Loan, params: Tensors) -> None:
        """The learner has one value for each name, so a write cannot show through a second."""
        for pair in sorted(self._shared | loan.shared):
            if any(name in params or loan.wrote_to(name) for name in pair):
                raise DataError(
                    f"The module has {pair[0]!r} and {pair[1]!r} on the same memory, and one of "
                    "them changes in place, which the learner would not pass on to the other. "
                    "Assign a clone() to keep a value."
                )
        if not is_probing():
            self._shared = {x for x in self._shared if loan.replaced.isdisjoint(x)} | loan.shared
            parted = loan.update_views(self._loss)
            if effects := current_effects():
                effects.unsaved += [f"a reference to {name}" for name in parted]

    def _release_caches(self, changed: Tensors, values: Tensors) -> None:
        """Leave to the module a buffer that it has resized, if that is no part of its state."""
        for name, x in changed.items():
            if x is None or (x.shape, x.dtype) != (values[name].shape, values[name].dtype):
                if name in self._model.state_dict():
                    raise DataError(
                        f"The module turned {name!r} from {describe_array(values[name])} into "
                        f"{describe_array(x)}, but the learner's state keeps its shapes. Call the "
                        "module on one batch first, or register a cache with persistent=False."
                    )
                table, key = slot_of(self._model, name)
                table[key] = x
                self._caches.add(name)

    def _functional(
        self, params: Tensors, batch: Any, ctx: Context, then: Callable[[Any], Any]
    ) -> Forward:
        """`then` of the loss, with other tensors in the place of the module's own.

        `torch.func` and second derivatives need this form, which has a graph back to `params`.
        """
        own = {id(p): name for name, p in self._model.named_parameters() if name in params}
        if hooked := [k for k, p in self._model.named_parameters() if has_hooks(p)]:
            raise DataError(f"{_ONLY_FIRST}, because {hooked[0]!r} has a gradient hook.")

        def run() -> Any:
            with _Replaced(ctx.key, own), nullcontext() if ctx.train else self._modes.evaluating():
                return then(forward_pass(self._loss, self._model, batch, ctx))

        given = {k: x for k, x in {**params, **ctx.buffers}.items() if k not in self._caches}
        values = {_INSIDE + name: x.clone() for name, x in given.items()}
        with self._training(restore=True):
            result = torch.func.functional_call(_Calling(self._model, run), values)
        return Forward(result, {k: values.get(_INSIDE + k, x) for k, x in ctx.buffers.items()})


class _Calling(torch.nn.Module):
    """Lets any code, and not only `forward`, see the tensors that `functional_call` puts in."""

    def __init__(self, module: torch.nn.Module, run: Callable[[], Any]) -> None:
        super().__init__()
        self.module, self.forward = module, run


class _Replaced(KeyedDraws):
    """Refuses the parameters in `names`, by id, which a call should have been given others for."""

    def __init__(self, key: torch.Tensor, names: dict[int, str]) -> None:
        super().__init__(key)
        self._names = names

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tensors_in((args, kwargs)):
            if name := self._names.get(id(x)):
                raise DataError(f"{_ONLY_FIRST}, because it keeps {name!r} in a list or closure.")
        return super().__torch_dispatch__(op, types, args, kwargs)


def flag_edits(params: Tensors, values: Tensors, own: Tensors, train: bool) -> list[Any]:
    """The edits that make the module's tensors require gradients where `values` do."""
    edits = []
    for name, x in values.items():
        p = own[name]
        if train and name not in params and isinstance(p, torch.nn.Parameter) and p.requires_grad:
            raise DataError(
                f"{name!r} was frozen when trainable was called, so the learner does not train it. "
                "To unfreeze it, assign the result so far, and make a new trainable and learner."
            )
        wanted = is_watched(x) and (p.requires_grad or name not in params)
        if wanted != p.requires_grad and p.is_leaf:
            edits.append((setattr, p, "requires_grad", wanted))
    return edits


def is_watched(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled()


def alias(x: Any) -> Any:
    """A tensor of a batch as a leaf, whose flags and gradient are the step's own."""
    return x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x
