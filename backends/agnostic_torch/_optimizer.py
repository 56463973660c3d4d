"""`Optimizer`: any rule as a `torch.optim.Optimizer`."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from agnostic.errors import OptimError
from agnostic.optim import Rule
from agnostic.optim._execution import Execution
from agnostic.optim._wrappers._wrapper import innermost
from agnostic_torch import _state_dict
from agnostic_torch._param_groups import group_defaults
from agnostic_torch._running import Running, State, listed


class Optimizer(torch.optim.Optimizer):
    """A drop-in for PyTorch's optimizers that steps `params` in place by `rule`.

    `params` is what PyTorch's own take: tensors, (name, tensor) pairs, or dicts for groups. Each
    group holds the settings of the innermost rule, which PyTorch's schedulers may change. Wrappers
    span all groups, so `Clip` measures one norm.

    >>> import agnostic as ag
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = Optimizer(model.named_parameters(), ag.optim.AdamW(lr=0.01))
    >>> model(torch.ones(4)).sum().backward()
    >>> optimizer.step()
    >>> optimizer.execution
    'fused'
    """

    _running: Running | None = None

    def __init__(self, params: Iterable[Any], rule: Rule, *, compile: bool = True) -> None:
        if not isinstance(rule, Rule):
            raise OptimError(
                f"Optimizer needs a rule, such as ag.optim.AdamW(lr=1e-3), but got {rule!r}."
            )
        self.rule, self._compile = rule, compile
        self._shared: dict[str, torch.Tensor] | None = None
        super().__init__(params, group_defaults(rule))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. If the rule has a schedule, the group joins it where it stands."""
        core = innermost(self.rule)
        lr = getattr(core, "lr", None)
        if isinstance(param_group, dict) and (lr is None or callable(lr)):
            shown = (self.param_groups or [self.defaults])[0].get("lr")
            if param_group.get("lr", shown) != shown:
                raise OptimError(
                    f"{type(core).__name__} has {'no single rate' if lr is None else 'a schedule'}"
                    f", so a group cannot have lr={param_group['lr']!r}. Use a rule with a number "
                    "as lr, or ag.optim.Groups."
                )
            if shown is not None:
                param_group["lr"] = shown
        super().add_param_group(param_group)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """Take one step, and return the loss that `closure` gives. `inputs` go to the rule."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        params = listed(self.param_groups)
        grads = [p.grad for p in params]
        running = self._ready(params, grads)
        if running is not None:
            running.step(grads, closure, inputs)
        return loss

    @property
    def execution(self) -> Execution:
        """``"fused"`` or ``"plain"``, with the attributes `engine` and `reason`."""
        params = listed(self.param_groups)
        running = self._ready(params, [p.grad for p in params])
        if running is None:
            raise OptimError("No parameter requires a gradient, so there is no step to run.")
        return running.binding.execution

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within the block the model holds `Rule.eval_params`, such as the averaged weights."""
        params = listed(self.param_groups)
        running = self._ready(params, [None] * len(params))
        with contextlib.nullcontext() if running is None else running.evaluating():
            yield

    def _ready(self, params: list[torch.Tensor], grads: list[Any]) -> Running | None:
        """The binding for the groups as they are now. Like PyTorch's state, it is made late."""
        running = self._running
        if running is None or not running.fits(self.param_groups, params, grads):
            self._settle()
            state, shared = self.state, self._current_shared()
            running = Running.start(self.rule, self.param_groups, state, shared, self._compile)
            self._shared, self._running = shared, running
        if running is not None:
            running.follow(self.param_groups)
        return running

    def _settle(self) -> None:
        """Give the state the slots that the groups' settings call for, before it is handed on."""
        if self._running is not None:
            self._running.settle(self.param_groups)

    # The state

    @property
    def state(self) -> State:
        """The slots of each parameter. What is changed here takes effect at the next step."""
        if self._running is not None:
            self._running.show(self._state)
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        if self._running is not None:
            self._shared = self._current_shared()
        self._state: State = defaultdict(dict, state)
        self._running = None

    def _current_shared(self) -> dict[str, torch.Tensor] | None:
        return self._shared if self._running is None else self._running.binding.shared()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state in PyTorch's layout, with the rule's counters in the first group."""
        self._settle()
        return _state_dict.written(super().state_dict(), self._current_shared())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from `state_dict`, matching parameters by name where both sides have names."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        groups, state, shared = _state_dict.read(state_dict, self.param_groups)
        running = Running.start(self.rule, groups, state, shared, self._compile)
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        self.state = state
        self._shared, self._running = shared, running
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        own = {"rule": self.rule, "_compile": self._compile, "_shared": self._current_shared()}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.state = state["state"]
        super().__setstate__({name: x for name, x in state.items() if name != "state"})
