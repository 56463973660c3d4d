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

from agnostic import tree
from agnostic.backend._internal import describe_array
from agnostic.errors import OptimError
from agnostic.optim import Execution, Rule
from agnostic.optim._internal import innermost, keeps_average, warn_of_plateau
from agnostic.tree._internal import describe_mismatch
from agnostic_torch._averages import Averages
from agnostic_torch._param_groups import (
    OPTIONS,
    Group,
    check_options,
    group_defaults,
    warn_of_muons_decay,
)
from agnostic_torch._running import Running, State, listed

_OURS = ("shared", "shared_in_eval", "averages_shown")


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
    _prompted = False
    """Whether `train` is being called before every step, as the Hugging Face `Trainer` does."""
    _warned = False

    def __init__(self, params: Iterable[Any], rule: Rule, *, compile: bool = True) -> None:
        if not isinstance(rule, Rule):
            raise OptimError(
                f"Optimizer needs a rule, such as ag.optim.AdamW(lr=1e-3), but got {rule!r}."
            )
        warn_of_plateau(rule, "torch.optim.lr_scheduler.ReduceLROnPlateau")
        self.rule, self._compile = rule, compile
        self._shared: dict[str, torch.Tensor] | None = None
        self._averages, self._lock = Averages(), threading.RLock()
        super().__init__(params, group_defaults(rule))
        self._rate = self.defaults.get("lr")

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
        if isinstance(param_group, dict):
            check_options(self.rule, param_group)
        super().add_param_group(param_group)
        warn_of_muons_decay(core, param_group)

    @torch.compiler.disable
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
            if self._averages.aside is not None or not keeps_average(self.rule):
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
            if keeps_average(self.rule):
                warnings.warn(
                    "This checkpoint is being saved in train mode. It resumes the run, but its "
                    "model holds the training weights and not their average. Call optimizer.eval() "
                    "before saving, or with the Hugging Face Trainer, evaluate at each save.",
                    RuntimeWarning,
                    stacklevel=2,
                )

        def complete(_: Any, native: dict[str, Any]) -> dict[str, Any]:
            params = listed(self.param_groups)
            return _saved_state(native, params, self._current_shared(), self._averages)

        # As the first hook, so that the user's hooks see all of the state, and a copy of it.
        with self._lock, self.register_state_dict_post_hook(complete, prepend=True):
            self._settle()
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load `state_dict`, matching parameters by name where both sides have names."""
        state_dict = copy.copy(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        groups, state, shared, averages = _loaded_state(state_dict, self.param_groups)
        if averages.aside is not None and not keeps_average(self.rule):
            raise OptimError(
                f"The state dict was saved in eval mode, but {type(self.rule).__name__} keeps no "
                "average. Make the optimizer with the same rule."
            )
        running = Running.start(self.rule, groups, state, shared, self._compile)
        with self._lock:
            if averages.aside is None:
                self._averages.leave(warn=False)
            for group, loaded in zip(self.param_groups, groups, strict=True):
                group.clear()
                group.update(loaded)
            self.state, self._averages, self._rate = state, averages, groups[0].get("lr")
            self._shared, self._running = shared, None if running and running.fresh else running
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            self._settle()
            own = {"rule": self.rule, "_compile": self._compile, "_averages": self._averages}
            # Copies, as another thread may step before these are written.
            own["state"] = {p: _copied(slots) for p, slots in self.state.items()}
            own["_shared"] = _copied(self._current_shared())
            return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._averages, self._lock = Averages(), threading.RLock()
        self.state = state["state"]
        super().__setstate__({name: x for name, x in state.items() if name != "state"})
        self._rate = self.param_groups[0].get("lr")


def _saved_state(
    native: dict[str, Any], params: list[torch.Tensor], shared: Any, averages: Averages
) -> dict[str, Any]:
    """A copy of PyTorch's state dict with the shared state in its first group.

    `torch.distributed.checkpoint` would drop a key beside ``"state"`` and ``"param_groups"``. It
    also skips saved slots that the loading optimizer lacks, as it would the training weights of
    eval mode. The shared state then has another key, so that such a load fails.
    """
    state, (first, *others) = dict(native["state"]), native["param_groups"]
    own = {"shared" if averages.aside is None else "shared_in_eval": shared}
    if averages.shown:
        own["averages_shown"] = averages.shown
    for index, p in zip(listed(native["param_groups"]), params, strict=True):
        if averages.aside and p in averages.aside:
            weights, checksum = averages.aside[p]
            aside = {"training_weights": weights, "average_checksum": torch.tensor(checksum)}
            state[index] = {**state.get(index, {}), **aside}
    return _copied({**native, "state": state, "param_groups": [{**first, **own}, *others]})


def _copied(state_dict: Any) -> Any:
    """`state_dict` with tensors of its own."""
    return tree.map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, state_dict)


def _loaded_state(saved: Any, groups: list[Group]) -> tuple[list[Group], State, Any, Averages]:
    """The groups, each parameter's state, the shared state and the mode that `saved` describes."""
    match saved:
        case {"state": _, "param_groups": [{"shared": shared} as first, *_]}:
            averages = Averages()
        case {"state": _, "param_groups": [{"shared_in_eval": shared} as first, *_]}:
            averages = Averages({})
        case _:
            raise OptimError(
                "Expected the state dict of an agnostic_torch.Optimizer, with 'state' and "
                "'param_groups', the first of which has 'shared', but got "
                f"{list(saved) if isinstance(saved, dict) else type(saved)} without it. "
                "The state of PyTorch's own optimizers has other slots."
            )
    if len(saved["param_groups"]) != len(groups):
        raise OptimError(
            f"The state dict has {len(saved['param_groups'])} parameter groups, but the optimizer "
            f"has {len(groups)}. Make the optimizer with the same groups."
        )
    averages.shown = list(first.get("averages_shown", ()))
    loaded, state = [], {}
    for number, (theirs, ours) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        for p, index in zip(ours["params"], _indices(number, theirs, ours), strict=True):
            if index in saved["state"]:
                slots = state[p] = dict(saved["state"][index])
                if averages.aside is not None and "training_weights" in slots:
                    weights = _like(p, slots.pop("training_weights"))
                    averages.aside[p] = weights, int(slots.pop("average_checksum"))
        settings = {k: x for k, x in theirs.items() if k not in ("params", "param_names", *_OURS)}
        # As in PyTorch, an option that the saved group lacks is off.
        stays = {k: x for k, x in ours.items() if k not in OPTIONS}
        loaded.append({**stays, **_copied(settings)})
    return loaded, state, shared, averages


def _like(p: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if (weights.shape, weights.dtype) != (p.shape, p.dtype):
        raise OptimError(
            f"The state dict has training weights of {describe_array(weights)} for a parameter of "
            f"{describe_array(p)}. Use the state that was made for these parameters."
        )
    return weights.to(p.device, copy=True)


def _indices(number: int, theirs: Group, ours: Group) -> list[int]:
    """Where the saved state has each parameter of one of our groups."""
    names, saved_names = ours.get("param_names", ()), theirs.get("param_names", ())
    if names and saved_names and len(set(names)) == len(names):
        if mismatch := describe_mismatch(names, saved_names):
            raise OptimError(f"Group {number} of the state dict has other parameters: {mismatch}.")
        by_name = dict(zip(saved_names, theirs["params"], strict=True))
        return [by_name[name] for name in names]
    if len(theirs["params"]) != len(ours["params"]):
        raise OptimError(
            f"Group {number} of the state dict has {len(theirs['params'])} parameters, but the "
            f"optimizer's has {len(ours['params'])}. Make the optimizer with the same parameters."
        )
    return list(theirs["params"])
