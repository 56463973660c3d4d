"""`Running`: the binding behind a drop-in optimizer, kept in step with its groups and state."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from agnostic.backend._internal import finish
from agnostic.errors import OptimError
from agnostic.optim import SAM, Rule
from agnostic.optim._internal import Binding, Subrule, innermost, warn_of_own_settings
from agnostic.tree import format_path
from agnostic.tree._internal import describe_all
from agnostic_torch._native import plain
from agnostic_torch._param_groups import Group, GroupRule, grouped, listed, same_members
from agnostic_torch._shards import gathered, local

State = dict[torch.Tensor, dict[str, Any]]


class Running:
    """A binding to the parameters that can have a gradient. Frozen ones get no state."""

    @classmethod
    def start(
        cls,
        rule: Rule,
        groups: list[Group],
        state: State,
        shared: Any,
        compile: bool,
        convert: Callable[[Running, State], tuple[State, Any]] | None = None,
    ) -> Running | None:
        """Bind, going on from what `state` and `shared` hold. `None` if nothing can be trained.

        `convert` makes both from a state in another form.
        """
        taken = {p for p in listed(groups) if p.requires_grad or p.grad is not None or state.get(p)}
        if not taken:
            return None
        running = cls(rule, groups, taken, compile)
        if shared is not None or any(state.values()):
            state, shared = (state, shared) if convert is None else convert(running, state)
            running._restore(state, shared or {})
        return running

    def __init__(
        self, rule: Rule, groups: list[Group], taken: set[torch.Tensor], compile: bool
    ) -> None:
        self._rule, self._params = rule, listed(groups)
        self._members = [list(group["params"]) for group in groups]
        self._sizes = list(map(len, self._members))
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

        shapes = [{x: tuple(self._params[position[x]].shape) for x in own} for own in self._paths]
        self._rules = [GroupRule(rule, *x) for x in zip(groups, shapes, strict=True)]
        self._scheduled = any(x.scheduled for x in self._rules)
        self._shown_rates = [x.defaults.get("lr") for x in self._rules]
        self._warned: set[str] = set()
        self._settings, self._rates = self._read(groups)
        self.binding = Binding(self._grouped(groups), tree, compile=compile, assign=_assign)
        self._order = [position[path] for path in self.binding.tree.paths]
        self._bound = [self._params[index] for index in self._order]
        self._shown: tuple[State, Any] | None = None
        self._groups = groups
        self._signs = self._maximized(groups)
        self._unchecked = self._may_miss()
        self.fresh = True
        """Whether the state is still the first one, which may as well be made later."""

    def fits(self, groups: list[Group], params: list[torch.Tensor], grads: list[Any]) -> bool:
        """False if the parameters have changed, or the state has been edited."""
        if self._edited() or not same_members(groups, self._members):
            return False
        for group, bound in zip(groups, self._rules, strict=True):
            if group.get("rule") is not bound.given:
                return False
        return not self._idle or all(grads[index] is None for index in self._idle)

    def _edited(self) -> bool:
        return self._shown is not None and _marks(self._shown[0]) != self._shown[1][0]

    def settle(self, groups: list[Group]) -> None:
        """`follow` the groups that are bound, unless that would lose an edit of the state."""
        if len(groups) >= len(self._sizes) and not self._edited():
            self.follow(groups[: len(self._sizes)])

    def follow(self, groups: list[Group]) -> None:
        """Take on the settings that the groups hold now."""
        self._groups = groups
        settings, rates = self._read(groups, self._settings)
        if settings == self._settings and rates == self._rates:
            return
        scaled = [x.rates(lr) for x, lr in zip(self._rules, rates, strict=True)]
        numbers = [lr for own in scaled for lr in own or ()]
        simple = None not in scaled and len(numbers) == len(self.binding.rates)
        if settings == self._settings and simple:
            self.binding.rates = numbers
            if any("lr" in x.own for x in self._rules):
                self._unchecked.append("lr")
        else:
            self.binding.set_rule(self._grouped(groups))
            self._shown, self._signs = None, self._maximized(groups)
            self._unchecked = self._may_miss()
        self._settings, self._rates = settings, rates

    def step(
        self, grads: list[Any], closure: Callable[[], Any] | None, inputs: Any, rate: Any
    ) -> Any:
        """Take a step. With a schedule, `rate` is what the groups were last made to show, and the
        result is what they show now."""
        self._shown = None
        if self.fresh and self._is_priming(grads):
            return rate
        if self._scheduled:
            self._check_rates(rate)
        while self._unchecked:
            self._warn_if_missed(self._unchecked.pop())
        if self._signs:
            grads = self._signed(grads)
        if closure is not None and "value_and_grad" in self.binding.input_names:
            grads = [None if g is None else g.clone() for g in grads]  # the closure may reuse them
            inputs = {"value_and_grad": lambda trial: self._evaluate(closure, trial), **inputs}
        inputs = self.binding.agreed(inputs)
        self.fresh = False
        self.binding.step_leaves([grads[index] for index in self._order], inputs)
        return self.show_rates() if self._scheduled else rate

    def _signed(self, grads: list[Any]) -> list[Any]:
        return [-g if up and g is not None else g for g, up in zip(grads, self._signs, strict=True)]

    def _check_rates(self, rate: Any) -> None:
        for number, (group, bound) in enumerate(zip(self._groups, self._rules, strict=True)):
            shown = rate if bound.given is None else self._shown_rates[number]
            if bound.scheduled and group["lr"] != shown and group["lr"] != self._rate(number):
                raise OptimError(
                    "The rule has a schedule, so a group's lr only shows the rate and cannot be "
                    "set. Give the rule a number as lr, or leave out PyTorch's scheduler."
                )

    def show_rates(self) -> float | None:
        """Make each group that has a schedule show its rate. Returns that of the optimizer's."""
        rate = None
        for number, (group, bound) in enumerate(zip(self._groups, self._rules, strict=True)):
            if bound.scheduled and bound.given is not None:
                group["lr"] = self._shown_rates[number] = self._rate(number)
            elif bound.scheduled:
                group["lr"] = rate = self._rate(number) if rate is None else rate
        return rate

    def _rate(self, number: int = 0) -> float | None:
        """The next rate of the main rule of a group."""
        before = [x for bound in self._rules[:number] for x in bound.rule._walk() if not x._parts()]
        return Subrule(self.binding).cores()[len(before)].current_rate()

    def _maximized(self, groups: list[Group]) -> list[bool]:
        """Whether each parameter's gradient is negated. Empty if none is."""
        signs = [bool(group.get("maximize")) for group in groups for _ in group["params"]]
        return signs if any(signs) else []

    def _may_miss(self) -> list[str]:
        """The settings that some parameters would not follow."""
        return list(dict.fromkeys(name for x in self._rules for name in [*x.own, *x.foreign]))

    def _warn_if_missed(self, name: str) -> None:
        if name in self._warned:
            return
        pairs = list(zip(self._rules, self._groups, strict=True))
        if paths := [path for bound, group in pairs for path in bound.missed(name, group)]:
            warn_of_own_settings(name, paths)
        elif lacking := [x.rule for x, group in pairs if name in x.foreign and name in group]:
            warnings.warn(
                f"A scheduler or an edit has set {name} in a group whose own rule, "
                f"{type(innermost(lacking[0])).__name__}, has no such setting and goes on as it "
                "was. With OneCycleLR or CyclicLR, pass cycle_momentum=False.",
                RuntimeWarning,
                stacklevel=2,
            )
        else:
            return
        self._warned.add(name)

    def _is_priming(self, grads: list[Any]) -> bool:
        """`torch.distributed.checkpoint` has the state made by a step with no rate or gradient.

        A schedule or a part's own rate would override that, and so decay the weights and move on.
        """
        if not any(x.scheduled or x.overrides or "lr" in x.own for x in self._rules):
            return False
        rateless = all(group.get("lr", 0) == 0 for group in self._groups)
        rateless = rateless and any("lr" in group for group in self._groups)
        return rateless and not any(g is not None and gathered(g.any()) for g in grads)

    def _evaluate(self, closure: Callable[[], Any], trial: dict[Any, torch.Tensor]) -> Any:
        """The loss and gradients at other values of the parameters, as for a line search."""
        sam = any(isinstance(x, SAM) for x in self._rule._walk())
        marked = next((p for p in self._bound if sam and p.grad is not None and p.numel()), None)
        if marked is not None:
            first, mark = marked.grad, torch.full_like(marked.grad, torch.nan)
            marked.grad = mark
        with self._holding(trial), torch.enable_grad():
            loss = torch.as_tensor(closure()).detach()
        unzeroed = marked is not None and marked.grad is mark and gathered(mark.isnan().all())
        if marked is not None and unzeroed and loss.isfinite():
            marked.grad = first
            raise OptimError(
                "SAM calls the closure twice, but the closure did not zero the gradients, as "
                "Lightning's does not with accumulate_grad_batches. Make it zero them and take "
                "the whole batch."
            )
        grads: dict[Any, Any] = dict.fromkeys(trial)
        for key, p in self._trained().items():
            grads[key] = torch.zeros_like(p) if p.grad is None else p.grad.clone()
        if self._signs:
            up = {p for p, sign in zip(self._params, self._signs, strict=True) if sign}
            grads.update({key: -grads[key] for key, p in self._trained().items() if p in up})
        return -loss if self._signs and all(self._signs) else loss, grads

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
            prefix, _, source = name.partition("/") if later else ("", "", name)
            if later and source != "count":
                number = int(prefix.removeprefix("param_group_"))
                source = source if self._rules[number].rule is self._rules[0].rule else name
            fresh["shared"][name] = shared.get(source, fresh["shared"][name])
        fresh["shared"].update(
            {k: x for k, x in shared.items() if not k.startswith("param_group_")}
        )
        self.binding.load_state(fresh)
        self.fresh = False

    def _read(self, groups: list[Group], known: Any = None) -> tuple[list[Any], list[Any]]:
        """Each group's other settings, and its rate. The first is quick if they are as `known`."""
        pairs = list(zip(self._rules, groups, strict=True))
        settings = [bound.read(group) for bound, group in pairs]
        rates = [plain(group["lr"]) if bound.has_rate else None for bound, group in pairs]
        return known if settings == known else [list(plain(x)) for x in settings], rates

    def _grouped(self, groups: list[Group]) -> Rule:
        pairs = list(zip(self._rules, groups, strict=True))
        settings = [bound.settings(group) for bound, group in pairs]
        for bound, group in pairs:
            for name in bound.options:
                if name != "lr" and (paths := bound.missed(name, group)):
                    raise OptimError(
                        f"A group holds the settings of {type(innermost(bound.rule)).__name__}, so "
                        f"its {name} would not reach {describe_all(paths)}. Set it on their rule."
                    )
        if len({plain(group["lr"]) for x, group in pairs if x.scheduled and x.given is None}) > 1:
            raise OptimError(
                "The rule has one schedule, so its groups cannot have different rates. Give it a "
                "number as lr and use one of PyTorch's schedulers, or use ag.optim.Groups."
            )
        return grouped(self._rule, settings, self._paths)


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
    views = [(local(p).data_ptr() or id(p), p.shape, p.stride()) for p in params]
    if len(set(views)) < len(views):
        sums: dict[Any, torch.Tensor] = {}
        for view, p, x in zip(views, params, values, strict=True):
            total = sums.setdefault(view, x)
            if total is not x:
                sums[view] = total + (x - p.detach())
        values[:] = [sums[view] for view in views]
    _overwrite(params, values)
