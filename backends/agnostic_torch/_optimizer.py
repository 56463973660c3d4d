"""`Optimizer`: any rule as a `torch.optim.Optimizer`, with a state dict in PyTorch's layout."""

from __future__ import annotations

import contextlib
import copy
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from agnostic.errors import OptimError
from agnostic.optim import Execution, LossScale, Rule
from agnostic.optim._internal import innermost, keeps_average, warn_of_plateau
from agnostic_torch._averages import Averages
from agnostic_torch._internals import optimizer_step
from agnostic_torch._param_groups import (
    check_options,
    group_defaults,
    listed,
    rule_of,
    shown_rate,
    warn_of_muons_decay,
)
from agnostic_torch._running import Running, State
from agnostic_torch._state_dicts import (
    IN_STATE_DICT,
    copied,
    from_native,
    is_native,
    loaded_state,
    saved_state,
)

_INSTEAD = "torch.optim.lr_scheduler.ReduceLROnPlateau"


class Optimizer(torch.optim.Optimizer):
    """A drop-in for PyTorch's optimizers that steps `params` in place by `rule`.

    `params` is what PyTorch's own take: tensors, (name, tensor) pairs, or dicts for groups. Each
    group holds the settings of the innermost rule, which PyTorch's schedulers may change, or names
    a ``"rule"`` to take that one's place. Wrappers span all groups, so `Clip` measures one norm.

    >>> import agnostic as ag
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = Optimizer(model.named_parameters(), ag.optim.AdamW(lr=0.01))
    >>> model(torch.ones(4)).sum().backward()
    >>> optimizer.step()
    >>> optimizer.execution
    'fused'
    """

    defaults: dict[str, Any]
    _running: Running | None = None
    _prompted = False
    """Whether `train` is being called before every step, as the Hugging Face `Trainer` does."""
    _warned = False
    _unscaled = False
    """Whether the rule has a `LossScale`, and `scale_loss` has never been called."""

    def __init__(self, params: Iterable[Any], rule: Rule, *, compile: bool = True) -> None:
        if not isinstance(rule, Rule):
            raise OptimError(
                f"Optimizer needs a rule, such as ag.optim.AdamW(lr=1e-3), but got {rule!r}."
            )
        warn_of_plateau(rule, _INSTEAD)
        self.rule, self._compile = rule, compile
        self._shared: dict[str, torch.Tensor] | None = None
        self._averages, self._lock = Averages(), threading.RLock()
        super().__init__(params, group_defaults(rule))
        self._rate = self.defaults.get("lr")
        self._unscaled = any(isinstance(x, LossScale) for x in rule._walk())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. If the rule has a schedule, the group joins it where it stands."""
        if not isinstance(param_group, dict):
            return super().add_param_group(param_group)  # which refuses it
        rule, own = rule_of(param_group, self.rule), param_group.get("rule") is not None
        core, defaults = innermost(rule), group_defaults(rule) if own else self.defaults
        lr = getattr(core, "lr", None)
        if lr is None or callable(lr):
            shown = shown_rate([] if own else self.param_groups, defaults.get("lr"))
            if param_group.get("lr", shown) != shown:
                raise OptimError(
                    f"{type(core).__name__} has {'no single rate' if lr is None else 'a schedule'}"
                    f", so a group cannot have lr={param_group['lr']!r}. Use a rule with a number "
                    "as lr, or ag.optim.Groups."
                )
            if shown is not None:
                param_group["lr"] = shown
        check_options(rule, param_group)
        if own:
            warn_of_plateau(rule, _INSTEAD)
        usual, self.defaults = self.defaults, defaults
        try:
            super().add_param_group(param_group)
        finally:
            self.defaults = usual
        self.param_groups[0].setdefault("shared", IN_STATE_DICT)
        warn_of_muons_decay(core, param_group)

    def _keeps_average(self) -> bool:
        rules = [rule_of(group, self.rule) for group in self.param_groups]
        return any(map(keeps_average, [self.rule, *rules]))

    @optimizer_step
    def step(self, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """Take one step, and return the loss that `closure` gives. `inputs` go to the rule."""
        if self._averages.aside is not None:
            raise OptimError(
                "The optimizer is in eval mode, so the model holds averaged weights and its "
                "gradients are not those of training. Call optimizer.train() before the forward "
                "pass, and step outside `with optimizer.evaluating()`."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._unscaled:
            self._unscaled = False
            warnings.warn(
                "LossScale divides the gradients by its scale, but optimizer.scale_loss has not "
                "been called. Under Trainer or Lightning, which scale by themselves, leave it out.",
                RuntimeWarning,
                stacklevel=2,
            )
        params = listed(self.param_groups)
        grads = [p.grad for p in params]
        with self._lock:
            running = self._ready(params, grads)
            if running is not None:
                self._rate = running.step(grads, closure, inputs, self._rate)
        return loss

    @property
    def execution(self) -> Execution:
        """``"fused"`` or ``"plain"``, with the attributes `engine` and `reason`."""
        params = listed(self.param_groups)
        running = self._ready(params, [p.grad for p in params])
        if running is None:
            raise OptimError("No parameter requires a gradient, so there is no step to run.")
        return running.binding.execution

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """`loss` times the present scale of the rule's `LossScale`. Call `backward` on that."""
        scalers = [x for x in self.rule._walk() if isinstance(x, LossScale)]
        if not scalers:
            raise OptimError("scale_loss needs a rule that is wrapped in ag.optim.LossScale.")
        shared, self._unscaled = self._current_shared(), False
        return loss * (shared["loss_scale"].clone() if shared else scalers[0].init_scale)

    # Averaged weights

    def eval(self) -> None:
        """Give the model `Rule.eval_params`, such as the averaged weights, until `train`.

        With a rule that keeps no average, neither method does anything.
        """
        self._show_averages(remember=True)

    def train(self) -> None:
        """Give the model its training weights back. The optimizer starts in this mode."""
        if self._averages.aside is None:
            self._prompted = self._running is not None
        else:
            self._hide_averages(keep_loaded=True)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within the block the model holds `Rule.eval_params`, such as the averaged weights."""
        entered = self._show_averages(remember=False)
        try:
            yield
        finally:
            if entered:
                self._hide_averages(keep_loaded=False)

    def _show_averages(self, remember: bool) -> bool:
        """Enter eval mode. False if there was nothing to do."""
        with self._lock, torch.inference_mode(False):
            if self._averages.aside is not None or not self._keeps_average():
                return False
            params = listed(self.param_groups)
            running = self._ready(params, [None] * len(params))
            if running is not None:
                self._averages.enter(running._bound, running.averages, remember)
            return running is not None

    def _hide_averages(self, keep_loaded: bool) -> None:
        with self._lock:
            fresh = self._running is not None and self._running.fresh
            self._averages.leave(keep_loaded=keep_loaded, warn=not fresh)
            if fresh:  # an average should start from the weights that the first step finds
                self.state, self._shared = {}, None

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
        with self._lock:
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
        if self._prompted and not self._warned and self._averages.aside is None:
            self._warned = True
            if self._keeps_average():
                warnings.warn(
                    "This checkpoint is being saved in train mode. It resumes the run, but its "
                    "model holds the training weights and not their average. Call optimizer.eval() "
                    "before saving, or with the Hugging Face Trainer, evaluate at each save.",
                    RuntimeWarning,
                    stacklevel=2,
                )

        def complete(_: Any, native: dict[str, Any]) -> dict[str, Any]:
            params = listed(self.param_groups)
            return saved_state(native, self.rule, params, self._current_shared(), self._averages)

        # As the first hook, so that the user's hooks see all of the state, and a copy of it.
        with self._lock, self.register_state_dict_post_hook(complete, prepend=True):
            self._settle()
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state dict, or that of PyTorch's own optimizer if the rule is the same.

        Parameters are matched by name where both sides have names.
        """
        state_dict = copy.copy(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        groups, state, shared, averages = loaded_state(state_dict, self.param_groups, self.rule)
        if averages.aside is not None and not self._keeps_average():
            raise OptimError(
                f"The state dict was saved in eval mode, but {type(self.rule).__name__} keeps no "
                "average. Make the optimizer with the same rule."
            )
        convert = from_native if is_native(state_dict) else None
        running = Running.start(self.rule, groups, state, shared, self._compile, convert)
        if convert is not None and running is not None:
            state = {}  # as `running` holds it all, by our names
            running.show_rates()
        with self._lock:
            if averages.aside is None:
                self._averages.leave(warn=False)
            for group, loaded in zip(self.param_groups, groups, strict=True):
                group.clear()
                group.update(loaded)
            self.state, self._averages, self._rate = state, averages, shown_rate(groups)
            self._shared, self._running = shared, None if running and running.fresh else running
            if self._running is not None:  # what was given may be whole, where ours is sharded
                self._running.show(self._state)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            self._settle()
            own = {"rule": self.rule, "_compile": self._compile, "_averages": self._averages}
            # Copies, as another thread may step before these are written.
            own["state"] = {p: copied(slots) for p, slots in self.state.items()}
            own["_shared"] = copied(self._current_shared())
            return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._averages, self._lock = Averages(), threading.RLock()
        self.state = state["state"]
        super().__setstate__({name: x for name, x in state.items() if name != "state"})
        self.param_groups[0].setdefault("shared", IN_STATE_DICT)
        self._rate = shown_rate(self.param_groups)
