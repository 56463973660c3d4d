"""`Running`: the binding behind a drop-in optimizer, kept in step with its groups and state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from agnostic.backend._internal import finish
from agnostic.errors import OptimError
from agnostic.optim import Adam, AdamW, Rule
from agnostic.optim._internal import Binding, Subrule, innermost, own_settings, warn_of_own_settings
from agnostic.tree import format_path
from agnostic.tree._internal import describe_all
from agnostic_torch._param_groups import (
    Group,
    check_options,
    group_defaults,
    grouped,
    option_names,
    setting_names,
)

State = dict[torch.Tensor, dict[str, Any]]


def listed(groups: list[Group]) -> list[torch.Tensor]:
    """The parameters of all groups."""
    return [p for group in groups for p in group["params"]]


class Running:
    """A binding to the parameters that can have a gradient. Frozen ones get no state."""

    @classmethod
    def start(
        cls, rule: Rule, groups: list[Group], state: State, shared: Any, compile: bool
    ) -> Running | None:
        """Bind, going on from what `state` and `shared` hold. `None` if nothing can be trained."""
        taken = {p for p in listed(groups) if p.requires_grad or p.grad is not None or state.get(p)}
        if not taken:
            return None
        running = cls(rule, groups, taken, compile)
        if shared is not None or any(state.values()):
            running._restore(state, shared or {})
        return running

    def __init__(
        self, rule: Rule, groups: list[Group], taken: set[torch.Tensor], compile: bool
    ) -> None:
        self._rule, self._params = rule, listed(groups)
        self._ids, self._sizes = list(map(id, self._params)), [len(g["params"]) for g in groups]
        self._idle = [i for i, p in enumerate(self._params) if p not in taken]
        names = [name for group in groups for name in group.get("param_names", ())]
        keys = names if len(set(names)) == len(self._params) else range(len(self._params))
        tree: dict[Any, torch.Tensor | None] = {keys[index]: None for index in self._idle}
        position = {}
        for index, (key, p) in enumerate(zip(keys, self._params, strict=True)):
            if p in taken:
                taken.remove(p)  # a tied weight that is listed twice is stepped once
                tree[key], position[format_path([key])] = p, index
        owner = [number for number, size in enumerate(self._sizes) for _ in range(size)]
        self._paths = [[x for x in position if owner[position[x]] == n] for n in range(len(groups))]

        self._scheduled = callable(getattr(innermost(rule), "lr", None))
        self._names = [name for name in setting_names(rule) if name != "lr"]
        self._has_rate = "lr" in setting_names(rule) and not self._scheduled
        self._options, self._defaults = option_names(rule), group_defaults(rule)
        self._own = {
            name: own
            for name in [*self._defaults, *self._options]
            if any(own := [own_settings(rule, name, paths) for paths in self._paths])
        }
        """For each setting and group: the paths that have a value of their own, and that value."""
        self._settings, self._rates = self._read(groups)
        self.binding = Binding(self._grouped(groups), tree, compile=compile, assign=_assign)
        self._order = [position[path] for path in self.binding.tree.paths]
        self._bound = [self._params[index] for index in self._order]
        self._shown: tuple[State, Any] | None = None
        self._groups = groups
        self._signs = self._maximized(groups)
        self._unchecked = list(self._own)
        self.fresh = True
        """Whether the state is still the first one, which may as well be made later."""

    def fits(self, groups: list[Group], params: list[torch.Tensor], grads: list[Any]) -> bool:
        """False if the parameters have changed, or the state has been edited."""
        return (
            not self._edited()
            and self._ids == list(map(id, params))
            and self._sizes == [len(group["params"]) for group in groups]
            and all(grads[index] is None for index in self._idle)
        )

    def _edited(self) -> bool:
        return self._shown is not None and _marks(self._shown[0]) != self._shown[1][0]

    def settle(self, groups: list[Group]) -> None:
        """`follow` the groups that are bound, unless that would lose an edit of the state."""
        if len(groups) >= len(self._sizes) and not self._edited():
            self.follow(groups[: len(self._sizes)])

    def follow(self, groups: list[Group]) -> None:
        """Take on the settings that the groups hold now."""
        settings, rates = self._read(groups)
        self._groups = groups
        if settings == self._settings and rates == self._rates:
            return
        plain = all(type(rate) is float and 0 <= rate < torch.inf for rate in rates)
        if settings == self._settings and plain and len(rates) == len(self.binding.rates):
            self.binding.rates = rates
            if "lr" in self._own:
                self._unchecked.append("lr")
        else:
            self.binding.set_rule(self._grouped(groups))
            self._shown, self._signs = None, self._maximized(groups)
            self._unchecked = list(self._own)
        self._settings, self._rates = settings, rates

    def step(
        self, grads: list[Any], closure: Callable[[], Any] | None, inputs: Any, rate: Any
    ) -> Any:
        """Take a step. With a schedule, `rate` is what the groups were last made to show, and the
        result is what they show now."""
        self._shown = None
        if self.fresh and (self._scheduled or "lr" in self._own) and self._is_priming(grads):
            return rate
        if self._scheduled and any(
            g["lr"] != rate and g["lr"] != self._rate() for g in self._groups
        ):
            raise OptimError(
                "The rule has a schedule, so a group's lr only shows the rate and cannot be set. "
                "Give the rule a number as lr, or leave out PyTorch's scheduler."
            )
        while self._unchecked:
            self._warn_if_missed(self._unchecked.pop())
        if self._signs:
            grads = [
                -g if up and g is not None else g for g, up in zip(grads, self._signs, strict=True)
            ]
        if closure is not None and "value_and_grad" in self.binding.input_names:
            inputs = {"value_and_grad": lambda trial: self._evaluate(closure, trial), **inputs}
        self.fresh = False
        self.binding.step_leaves([grads[index] for index in self._order], inputs)
        if self._scheduled:
            rate = self._rate()
            for group in self._groups:
                group["lr"] = rate
        return rate

    def _rate(self) -> float | None:
        return Subrule(self.binding).cores()[0].current_rate()

    def _maximized(self, groups: list[Group]) -> list[bool]:
        """Whether each parameter's gradient is negated. Empty if none is."""
        signs = [bool(group.get("maximize")) for group in groups for _ in group["params"]]
        return signs if any(signs) else []

    def _missed(self, name: str, groups: list[Group]) -> list[str]:
        """The paths whose group asks for a value of `name` that does not reach them."""
        usual = self._defaults.get(name)
        asked = [_number(group.get(name, usual)) for group in groups]
        return [
            path
            for wanted, own in zip(asked, self._own[name], strict=True)
            if wanted != usual
            for path, value in own
            if wanted != value
        ]

    def _warn_if_missed(self, name: str) -> None:
        progress = name == "lr" and self._scheduled  # which shows there, and is no request
        if name in self._own and not progress and (paths := self._missed(name, self._groups)):
            warn_of_own_settings(name, paths)
            del self._own[name]

    def _is_priming(self, grads: list[Any]) -> bool:
        """`torch.distributed.checkpoint` has the state made by a step with no rate or gradient.

        A schedule or a part's own rate would override that, and so decay the weights and move on.
        """
        rateless = all(group.get("lr") == 0 for group in self._groups)
        return rateless and not any(g is not None and g.any() for g in grads)

    def _evaluate(self, closure: Callable[[], Any], trial: dict[Any, torch.Tensor]) -> Any:
        """The loss and gradients at other values of the parameters, for a line search."""
        with self._holding(trial), torch.enable_grad():
            loss = torch.as_tensor(closure()).detach()
        grads: dict[Any, Any] = dict.fromkeys(trial)
        for key, p in self._trained().items():
            grads[key] = torch.zeros_like(p) if p.grad is None else p.grad.clone()
        return loss, grads

    def _trained(self) -> dict[Any, torch.Tensor]:
        """The binding's tree has `None` for frozen weights, so that patterns may name them."""
        return {key: p for key, p in self.binding.params().items() if p is not None}

    @torch.no_grad()
    def averages(self) -> dict[torch.Tensor, torch.Tensor]:
        """`Rule.eval_params` for the parameters that have been stepped."""
        binding, state = self.binding, self.binding.state()
        values = binding.rule.eval_params(binding.params(), state)
        # The state of any other is a copy of weights that may have been replaced since.
        return {
            p: values[key]
            for key, p in self._trained().items()
            if (slots := state["leaves"].get(format_path([key]))) and slots["step"] > 0
        }

    @contextlib.contextmanager
    def _holding(self, values: dict[Any, torch.Tensor]) -> Iterator[None]:
        params = self._trained()
        kept = [p.detach().clone() for p in params.values()]
        try:
            _overwrite(list(params.values()), [values[key] for key in params])
            yield
        finally:
            finish(lambda: _overwrite(list(params.values()), kept))

    def show(self, state: State) -> None:
        """Fill `state` with the slots, unless it already shows them."""
        if self._shown is None:
            leaves = self.binding.state()["leaves"].values()
            for p, slots in zip(self._bound, leaves, strict=True):
                state[p].clear()
                state[p].update(slots)
            # The tensors are kept so that no new one can take the id of one that was replaced.
            self._shown = state, (_marks(state), [list(slots.values()) for slots in leaves])

    def _restore(self, state: State, shared: dict[str, torch.Tensor]) -> None:
        fresh = self.binding.state()
        for path, p in zip(self.binding.tree.paths, self._bound, strict=True):
            fresh["leaves"][path] = state.get(p) or fresh["leaves"][path]
        for name in fresh["shared"]:
            # A group that was added later joins the first group's schedule where that stands.
            later = name.startswith("param_group_") and name not in shared
            source = name.partition("/")[2] if later else name
            fresh["shared"][name] = shared.get(source, fresh["shared"][name])
        fresh["shared"].update(
            {k: x for k, x in shared.items() if not k.startswith("param_group_")}
        )
        self.binding.load_state(fresh)
        self.fresh = False

    def _read(self, groups: list[Group]) -> tuple[list[list[Any]], list[Any]]:
        names, options = self._names, self._options
        settings = [
            [_number(group[name]) for name in names]
            + [_number(group[x]) if x in group else None for x in options]
            for group in groups
        ]
        return settings, [_number(group["lr"]) for group in groups if self._has_rate]

    def _grouped(self, groups: list[Group]) -> Rule:
        names = [*self._names, "lr"] if self._has_rate else self._names
        settings = [{name: _number(group[name]) for name in names} for group in groups]
        for group, values in zip(groups, settings, strict=True):
            check_options(self._rule, group)
            decoupled = group.get("decoupled_weight_decay")
            if decoupled is not None and type(innermost(self._rule)) in (Adam, AdamW):
                values["decoupled_weight_decay"] = decoupled
        for name in self._options:
            if name in self._own and name != "lr" and (paths := self._missed(name, groups)):
                raise OptimError(
                    f"A group holds the settings of {type(innermost(self._rule)).__name__}, so its "
                    f"{name} would not reach {describe_all(paths)}. Set it on their rule."
                )
        if self._scheduled and len({_number(group["lr"]) for group in groups}) > 1:
            raise OptimError(
                "The rule has one schedule, so its groups cannot have different rates. Give it a "
                "number as lr and use one of PyTorch's schedulers, or use ag.optim.Groups."
            )
        return grouped(self._rule, settings, self._paths)


def _number(value: Any) -> Any:
    """A setting as it is now, where its tensor or list could later be changed in place."""
    if isinstance(value, (list, tuple)):
        return tuple([_number(x) for x in value])
    return value.item() if isinstance(value, torch.Tensor) else value


def _marks(state: State) -> list[Any]:
    """Something that changes when an entry of `state` is replaced or written to."""
    return [
        (id(p), name, id(x), _version(x)) for p, slots in state.items() for name, x in slots.items()
    ]


def _version(x: Any) -> int | None:
    """How often `x` has been written to. A tensor made in inference mode does not count."""
    return x._version if isinstance(x, torch.Tensor) and not x.is_inference() else None


def _overwrite(params: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    for p, value in zip(params, values, strict=True):
        p.detach().copy_(value.detach())


def _assign(params: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    """Write a step's results. Parameters that are the same memory get the sum of their steps.

    After an interrupt it is called again, so the sums replace the items of the list `values`.
    """
    views = [(p.data_ptr(), p.shape, p.stride()) for p in params]
    if len(set(views)) < len(views):
        sums: dict[Any, torch.Tensor] = {}
        for view, p, x in zip(views, params, values, strict=True):
            total = sums.setdefault(view, x)
            if total is not x:
                sums[view] = total + (x - p.detach())
        values[:] = [sums[view] for view in views]
    _overwrite(params, values)
