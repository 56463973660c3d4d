"""`OptimizerInBackward`: each parameter is stepped when its gradient is ready, which frees that."""

from __future__ import annotations

import ctypes
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NoReturn

import torch

from agnostic.errors import OptimError
from agnostic.optim import Rule
from agnostic.optim._internal import PiecewiseStepper, coupling
from agnostic_torch._host import is_dtensor
from agnostic_torch._optimizer import Optimizer
from agnostic_torch._param_groups import listed
from agnostic_torch._running import Running

_ORDINARY = "Use agnostic_torch.Optimizer, which steps after the backward pass."
_UNFINISHED = "Call step() to end the step that the last backward pass began, or load a checkpoint."


class OptimizerInBackward(Optimizer):
    """An `Optimizer` that steps each parameter during `loss.backward()`, and frees its gradient.

    The loop, the results and the state dict are those of `Optimizer`, but the gradients never exist
    all at once. Each backward pass must be followed by `step()`, which ends it. A rule that needs
    all gradients together, such as `Clip`, is refused, and so is any use of a freed gradient.

    >>> import agnostic as ag
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = OptimizerInBackward(model.named_parameters(), ag.optim.AdamW(lr=0.01))
    >>> model(torch.ones(4)).sum().backward()
    >>> model.weight.grad
    <a gradient that OptimizerInBackward has used and freed>
    >>> optimizer.step()
    """

    _hooked = False
    _freed = _most_freed = 0
    """Bytes of gradients since the heap was last trimmed, and at how many it is trimmed again."""
    _began: Running | None = None
    """What is in the middle of a step. Loading a state replaces it, and so ends that step."""

    def __init__(self, params: Iterable[Any], rule: Rule, *, compile: bool = True) -> None:
        super().__init__(params, rule, compile=compile)
        self._prepare()
        self._bind(listed(self.param_groups))
        self.state, self._shared = {}, None  # the model may yet be moved, cast or loaded
        self._add_hooks()

    def _prepare(self) -> None:
        self._handles: dict[torch.Tensor, Any] = {}
        self._stepped: set[torch.Tensor] = set()
        self._tried: Any = None
        weakref.finalize(self, _remove, self._handles)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, as to an `Optimizer`."""
        self._refuse_midway("A group cannot be added")
        super().add_param_group(param_group)
        if self._hooked:
            self._add_hooks()

    def _add_hooks(self) -> None:
        self._hooked = True
        for p in listed(self.param_groups):
            if p not in self._handles and p.is_floating_point():
                wanted = p.requires_grad  # a frozen one takes no hook, but may be thawed later
                hook = partial(_on_gradient, weakref.ref(self))
                self._handles[p] = p.requires_grad_().register_post_accumulate_grad_hook(hook)
                p.requires_grad_(wanted)

    def remove_hooks(self) -> None:
        """Leave the backward pass alone from now on, and step in `step()` as `Optimizer` does."""
        self._refuse_midway("The hooks cannot be removed")
        self._hooked = False
        _remove(self._handles)

    # One step

    def _use(self, p: torch.Tensor) -> None:
        """Step `p`, whose gradient is complete."""
        if torch.is_grad_enabled():
            raise OptimError(f"OptimizerInBackward cannot serve create_graph=True. {_ORDINARY}")
        if isinstance(p.grad, _Freed):
            raise OptimError(
                "Another OptimizerInBackward has already stepped this parameter. Call "
                "remove_hooks() on the one that is no longer wanted."
            )
        with self._lock:
            if not self._midway:
                self._begin()
            self._began, again = self._running, p in self._stepped
            if not again:
                self._take([p.grad if x is p else None for x in self._params], early=True)
            p.grad = p.new_zeros(()).expand(p.shape).as_subclass(_Freed)
            self._stepped.add(p)
            if again:
                _refuse_freed("A second backward pass")
            self._freed += p.nbytes if p.is_cpu else 0
            if self._freed >= self._most_freed and (trim := _malloc_trim()):
                self._freed = 0
                trim(ctypes.c_size_t(0))

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """End the step that the backward pass began, which `closure` may run. Returns its loss."""
        if inputs:
            raise OptimError(
                f"OptimizerInBackward has stepped before step() is called, so it cannot take "
                f"{', '.join(inputs)}. {_ORDINARY}"
            )
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with self._lock:
            if self._midway:
                self._ready(listed(self.param_groups), [None] * len(self._params))
            else:
                self._begin()
            for p in self._params:
                if isinstance(p.grad, _Freed):
                    p.grad = None
                elif p.grad is not None and p in self._stepped:
                    _refuse_freed("Replacing p.grad")
            self._take([p.grad for p in self._params], early=False)
            self._began = None
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop any gradient that is left. Those of the backward pass are gone already."""
        self._refuse_midway("The gradients have been used, so zero_grad() cannot come")
        if self._hooked and not set_to_none:
            raise OptimError("OptimizerInBackward keeps no gradient to zero. Use set_to_none=True.")
        super().zero_grad(set_to_none)

    def _begin(self) -> None:
        if self._averages.aside is not None:
            raise OptimError(
                "The optimizer is in eval mode, so the model holds averaged weights. Call "
                "optimizer.train() before a forward pass that is followed by a backward pass."
            )
        self._params, self._stepped, self._began = listed(self.param_groups), set(), None
        self._freed, self._most_freed = 0, max(sum(p.nbytes for p in self._params) // 16, 1 << 23)
        self._bind(self._params)
        self._settings = self._running and self._running._read(self.param_groups)

    def _bind(self, params: list[torch.Tensor]) -> None:
        """Bind all that may get a gradient, if the rule and the parameters can be taken apart."""
        if any(map(is_dtensor, params)):
            raise OptimError(
                "OptimizerInBackward cannot step DTensors, whose gradients FSDP reduces and keeps "
                f"by itself. {_ORDINARY}"
            )
        running = self._ready(params, [p if p.requires_grad else p.grad for p in params])
        if running is None:
            return
        if self._tried is None or self._tried() is not running.binding.tree:
            if reason := coupling(running.binding):
                names = " around ".join(dict.fromkeys(type(x).__name__ for x in self.rule._walk()))
                raise OptimError(
                    f"{names} cannot step inside the backward pass, where the gradients come one "
                    f"at a time: {reason}. {_ORDINARY}"
                )
            _refuse_overlap(running._bound)
            self._tried = weakref.ref(running.binding.tree)

    def _take(self, grads: list[Any], early: bool) -> None:
        if self._running is not None:
            PiecewiseStepper.of(self._running.binding).early = early
            self._running.fresh &= not early  # one gradient of zeros is no step that only primes
            self._rate = self._running.step(grads, None, {}, self._rate)

    # Between the backward pass and `step`

    @property
    def _midway(self) -> bool:
        return self._began is not None and self._began is self._running

    def _refuse_midway(self, what: str) -> None:
        if self._midway:
            raise OptimError(f"{what} between backward() and step(). {_UNFINISHED}")

    def _ready(self, params: list[torch.Tensor], grads: list[Any]) -> Running | None:
        running, groups = self._running, self.param_groups
        if running is None or not self._midway:
            return super()._ready(params, grads)
        if not running.fits(groups, params, grads) or running._read(groups) != self._settings:
            raise OptimError(
                "A setting, a group or the state has changed between backward() and step(), but "
                "OptimizerInBackward has stepped by then. Make the change before backward()."
            )
        return running

    def _settle(self) -> None:
        self._refuse_midway("The state cannot be saved or copied")
        super()._settle()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_hooked": self._hooked}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_handles" not in vars(self):
            self._prepare()
        super().__setstate__(state)
        if self._hooked:
            self._add_hooks()


class _Freed(torch.Tensor):
    """Stands in `p.grad` until `step`. With `None` there, clipping would silently do nothing."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _refuse_freed(f"The operation {func}")

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return "<a gradient that OptimizerInBackward has used and freed>"


def _refuse_freed(who: str) -> NoReturn:
    raise OptimError(
        f"{who} needs a gradient that OptimizerInBackward has already stepped with and freed. That "
        "rules out gradient accumulation, clip_grad_norm_, GradScaler, DistributedDataParallel, "
        f"and a weight that reentrant checkpointing meets twice. {_ORDINARY} If the last backward "
        "pass failed, call step() to end it, or load a checkpoint."
    )


def _refuse_overlap(params: list[torch.Tensor]) -> None:
    """A step of one would change the other, which the backward pass may still need."""
    spans = sorted(
        (str(p.device), p.data_ptr(), p.data_ptr() + p.nbytes)
        for p in params
        if type(p) in (torch.Tensor, torch.nn.Parameter) and p.numel() and p.data_ptr()
    )
    if any(a[0] == b[0] and b[1] < a[2] for a, b in itertools.pairwise(spans)):
        raise OptimError(
            "Two parameters share memory, so OptimizerInBackward would change one while its "
            "gradient is still being made. Tie weights by using one Parameter in both places."
        )


@cache
def _malloc_trim() -> Any:
    """glibc's call that gives free pages back, if there is one.

    An aligned block does not fit the hole that one of its size has left. So without this, the heap
    grows by most gradients, although they are freed.
    """
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def _on_gradient(owner: weakref.ref[OptimizerInBackward], p: torch.Tensor) -> None:
    if (optimizer := owner()) is not None and p.grad is not None:
        optimizer._use(p)


def _remove(handles: dict[torch.Tensor, Any]) -> None:
    while handles:
        handles.popitem()[1].remove()
