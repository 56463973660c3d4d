"""PyTorch's schedulers: their formulas where we have them, and their rates in any case."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import types
import warnings
from typing import Any

import numpy as np
from torch.optim import lr_scheduler as native

from agnostic.backend._internal import describe_array
from agnostic.errors import OptimError, PortError
from agnostic.optim import schedules
from agnostic.port._internal import Group, number
from agnostic_torch._port._transformers import schedule_of

MOST_REPLAYED = 5_000_000

_PLATEAU = {
    "plateau_best": "best",
    "plateau_wait": "num_bad_epochs",
    "plateau_cooldown": "cooldown_counter",
}


class Scheduler:
    """A scheduler that is stepped once in `interval` steps of its optimizer."""

    def __init__(self, scheduler: Any, optimizer: Any, interval: int | None) -> None:
        if (
            not isinstance(scheduler, native.LRScheduler)
            or bare(scheduler.optimizer) is not optimizer
        ):
            raise PortError(
                "scheduler must be one of torch.optim.lr_scheduler, made for the given optimizer, "
                f"but got {describe_array(scheduler)}."
            )
        if interval is not None and (type(interval) is not int or interval < 1):
            raise PortError(f"scheduler_interval must be an integer from 1, but got {interval!r}.")
        self._scheduler, self._interval, self._stated = scheduler, interval or 1, bool(interval)
        self._follows_metric = isinstance(scheduler, native.ReduceLROnPlateau)
        self._tables: dict[tuple[int, int], np.ndarray] = {}

    @property
    def position(self) -> int:
        """How often it has been stepped."""
        return _position(self._scheduler)

    def doubt(self, steps: int | None) -> str | None:
        """Why its position cannot be told in steps of the optimizer, which has taken `steps`."""
        if self._stated or self._follows_metric or steps in (None, self.position):
            return None
        return (
            f"The optimizer has taken {steps} steps and the scheduler {self.position}. Pass "
            "scheduler_interval=, the optimizer's steps for each of the scheduler's: the steps of "
            "an epoch, or 1 if the scheduler was started late."
        )

    def caveats(self) -> list[str]:
        cycled = any(getattr(x, "cycle_momentum", False) for x in _all(self._scheduler))
        return ["has its momentum cycled by the scheduler"] if cycled else []

    def applied(self, group: Group, index: int, steps: int | None) -> Group:
        """`group`, the parameter group at `index`, under this scheduler."""
        scheduler = self._scheduler
        if self._follows_metric:
            shared = {name: np.asarray(getattr(scheduler, x)) for name, x in _PLATEAU.items()}
            rule = group.rule.replace(lr=_plateau(scheduler, index))
            return dataclasses.replace(group, rule=rule, shared=shared)
        rule, first = group.rule, scheduler.optimizer.param_groups[index].get("initial_lr")
        with contextlib.suppress(OptimError):  # settings that our schedules do not take
            if self._interval == 1 and first and (lr := _formula(scheduler, number(first), index)):
                rule = rule.replace(lr=lr)
        count = self.position * self._interval + (steps or 0) % self._interval
        return dataclasses.replace(
            group, rule=rule, count=count, sample=lambda *span: self._rates(*span)[:, index]
        )

    def _rates(self, start: int, length: int) -> np.ndarray:
        """The rates of all groups, found by stepping a copy."""
        if (start, length) not in self._tables:
            first, skipped = divmod(start, self._interval)
            if first < self.position:
                raise PortError(
                    f"The target's scheduler has taken {self.position} steps, and the run's only "
                    f"{first}. It cannot go back: make a new optimizer and scheduler."
                )
            if first - self.position > MOST_REPLAYED:
                raise PortError(
                    f"A scheduler is stepped to its position, at most {MOST_REPLAYED:,} steps, but "
                    f"the run is at {first:,}. Use agnostic_torch.Optimizer with a schedule."
                )
            twin, rows = _twin(self._scheduler, _stand_in(self._scheduler.optimizer)), []
            groups = twin.optimizer.param_groups
            with contextlib.suppress(ValueError):  # OneCycleLR refuses to pass its end
                for position in range(self.position, (start + length - 1) // self._interval + 1):
                    if position >= first:
                        rows.append([number(group["lr"]) for group in groups])
                    twin.step()
            if not rows:
                raise PortError(f"The target's scheduler ends before the run's step {start}.")
            table = np.array(rows)
            self._tables[start, length] = table[
                np.arange(skipped, min(skipped + length, len(rows) * self._interval))
                // self._interval
            ]
        return self._tables[start, length]

    def move_to(self, shared: dict[int, dict[str, np.ndarray]]) -> None:
        """Take the position that the run has for each parameter group."""
        scheduler = self._scheduler
        for index, slots in shared.items():
            if "plateau_scale" in slots:
                group = scheduler.optimizer.param_groups[index]
                group["lr"] *= slots["plateau_scale"].item()
                for name in _PLATEAU.keys() & slots.keys():
                    setattr(scheduler, _PLATEAU[name], slots[name].item())
        if not self._follows_metric:
            count = max((int(slots["count"]) for slots in shared.values()), default=0)
            # Most schedulers work from the rate before, so only stepping gives the same bits.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*lr_scheduler.step")
                for _ in range(self.position, count // self._interval):
                    scheduler.step()


def bare(given: Any) -> Any:
    """An optimizer or scheduler without the wrappers of `accelerate`, which a `Trainer` has."""
    inner = {"AcceleratedOptimizer": "optimizer", "AcceleratedScheduler": "scheduler"}
    name = inner.get(type(given).__name__)
    return given if name is None else bare(getattr(given, name))


def _all(scheduler: Any) -> list[Any]:
    return [scheduler, *[x for part in getattr(scheduler, "_schedulers", ()) for x in _all(part)]]


def _position(scheduler: Any) -> int:
    chained = isinstance(scheduler, native.ChainedScheduler)
    return _position(scheduler._schedulers[0]) if chained else int(scheduler.last_epoch)


def _stand_in(optimizer: Any) -> Any:
    """An optimizer with the same settings and no parameters, which has already stepped."""
    groups = [{**x, "params": [], "lr": number(x["lr"])} for x in optimizer.param_groups]
    step = types.SimpleNamespace(_wrapped_by_lr_sched=True)
    return types.SimpleNamespace(
        param_groups=groups, defaults=optimizer.defaults, step=step, _opt_called=True
    )


def _twin(scheduler: Any, optimizer: Any) -> Any:
    """A shallow copy: a deep one would copy whatever a `LambdaLR`'s function refers to."""
    twin = copy.copy(scheduler)
    twin.optimizer = optimizer
    if hasattr(scheduler, "_schedulers"):
        twin._schedulers = [_twin(part, optimizer) for part in scheduler._schedulers]
    return twin


def _plateau(s: Any, index: int) -> schedules.ReduceOnPlateau:
    names = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")
    lr, settings = number(s.optimizer.param_groups[index]["lr"]), {x: getattr(s, x) for x in names}
    return schedules.ReduceOnPlateau(lr, min_lr=s.min_lrs[index], like="torch", **settings)


def _formula(s: Any, lr: float, index: int) -> Any:
    """The schedule that `s` stands for, or None. The caller checks it against the real rates."""
    match type(s):
        case native.StepLR:
            return schedules.Step(lr, s.step_size, s.gamma, like="torch")
        case native.MultiStepLR:
            steps = tuple(sorted(s.milestones.elements()))
            return schedules.Step(lr, gamma=s.gamma, milestones=steps, like="torch")
        case native.ExponentialLR:
            return schedules.Exponential(lr, s.gamma, like="torch")
        case native.ConstantLR:
            return schedules.Joined((lr * s.factor, lr), (s.total_iters,), like="torch")
        case native.LinearLR:
            ends = lr * s.start_factor, lr * s.end_factor
            return schedules.Linear(ends[0], s.total_iters, ends[1], like="torch")
        case native.PolynomialLR:
            return schedules.Polynomial(lr, s.total_iters, power=s.power, like="torch")
        case native.CosineAnnealingLR:
            return schedules.Cosine(lr, s.T_max, s.eta_min, like="torch")
        case native.CosineAnnealingWarmRestarts:
            return schedules.Restarts(lr, s.T_0, s.T_mult, s.eta_min, like="torch")
        case native.OneCycleLR:
            return _one_cycle(s, s.optimizer.param_groups[index])
        case native.LambdaLR:
            return schedule_of(s.lr_lambdas[index], lr)
        case native.SequentialLR:
            parts = tuple(_formula(part, lr, index) for part in s._schedulers)
            return schedules.Joined(parts, tuple(s._milestones), like="torch")
    return None


def _one_cycle(s: Any, group: dict[str, Any]) -> schedules.OneCycle:
    first, peak, last = (number(group[name]) for name in ("initial_lr", "max_lr", "min_lr"))
    return schedules.OneCycle(
        peak,
        s.total_steps,
        pct_start=(s._schedule_phases[0]["end_step"] + 1) / s.total_steps,
        anneal_strategy=s._anneal_func_type,
        div_factor=peak / first,
        final_div_factor=first / last if last else 1e300,
        three_phase=len(s._schedule_phases) == 3,
        like="torch",
    )
