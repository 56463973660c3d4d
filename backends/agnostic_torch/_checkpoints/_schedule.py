"""The scheduler of a Trainer's checkpoint, which records some of its rates but not its formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from agnostic.errors import PortError
from agnostic_torch._checkpoints._models import library

_DEFAULTS = {"lr_scheduler_type": "linear", "warmup_steps": 0, "lr_scheduler_kwargs": None}
# How far through its decay each schedule is when it has fallen to this share of its peak.
_PROGRESS: dict[str, Callable[[float], float]] = {
    "linear": lambda share: 1 - share,
    "cosine": lambda share: math.acos(2 * share - 1) / math.pi,
}
_STATE_IT = (
    "Pass the TrainingArguments as args=, or some of them, as in "
    "args={'lr_scheduler_type': 'cosine', 'warmup_steps': 100}."
)


def scheduler_of(
    optimizer: Any, saved: dict[str, Any], state: dict[str, Any], stated: dict[str, Any]
) -> LRScheduler:
    """The scheduler of `optimizer` whose state is `saved`, given the Trainer's own `state`."""
    scheduler: LRScheduler
    rates = [group["lr"] for group in optimizer.param_groups]
    if saved.keys() == ReduceLROnPlateau(optimizer).state_dict().keys():
        scheduler = ReduceLROnPlateau(optimizer)
    elif "lr_lambdas" in saved:
        history = _RateHistory(saved, state)
        args = {name: stated[name] for name in _DEFAULTS if name in stated}
        args = args if "lr_scheduler_type" in args else history.only_fit() | args
        if fault := history.fault(args):
            raise PortError(f"The schedule is not that of args=: {fault}. {_STATE_IT}")
        scheduler = history.build(args, optimizer)
    else:
        raise PortError(
            "The scheduler is not one that a Trainer makes from its arguments. Load it and the "
            "optimizer yourself and call export_run, or pass optimizer=False."
        )
    scheduler.load_state_dict(saved)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate  # a new scheduler has set it back to its first
    return scheduler


class _RateHistory:
    """The rates of the first parameter group: the next one, and those that were logged."""

    def __init__(self, saved: dict[str, Any], state: dict[str, Any]) -> None:
        self._peak, self._position = saved["base_lrs"][0], saved["last_epoch"]
        self._steps, self._next = state["max_steps"], saved["_last_lr"][0]
        # The scheduler does not count a step that overflowed in float16.
        self._skipped = min(max(state["global_step"] - self._position, 0), 1000)
        logs = [x for x in state["log_history"] if "learning_rate" in x]
        self._logged = [(x["step"], x["learning_rate"]) for x in logs]

    def build(self, args: dict[str, Any], optimizer: Any = None) -> Any:
        """The scheduler that a Trainer makes from `args`."""
        kind, warmup, kwargs = (args.get(name, x) for name, x in _DEFAULTS.items())
        warmup = int(warmup) if warmup >= 1 else math.ceil(self._steps * warmup)
        optimizer = optimizer or torch.optim.SGD([torch.zeros(())], self._peak)
        optimizer.defaults["lr"] = self._peak  # some schedules take their floor as a share of it
        try:
            return library().get_scheduler(kind, optimizer, warmup, self._steps, kwargs)
        except (TypeError, ValueError) as error:
            raise PortError(f"args= describes no schedule: {error}") from error

    def fault(self, args: dict[str, Any]) -> str | None:
        """A recorded rate that the schedule of `args` does not give."""
        shares = getattr(self.build(args), "lr_lambdas", None)
        if shares is None:
            return "the checkpoint's does not follow a metric"
        # A log has the rate of its own step, or in transformers 4 that of the next.
        checks = [([self._position], self._next)] + [
            ([step - 1, *range(max(step - 1 - self._skipped, 0), step + 1)], rate)
            for step, rate in self._logged
        ]
        for positions, rate in checks:
            given = [self._peak * shares[0](x) for x in positions]
            if not any(math.isclose(x, rate, rel_tol=1e-9) for x in given):
                return f"the rate of step {positions[0] + 1} was {rate:.6g}, and not {given[0]:.6g}"
        return None

    def only_fit(self) -> dict[str, Any]:
        """The one schedule that gives every recorded rate, with a rate to spare as a check.

        Only a decay that has begun can show its shape: a warm-up or a plateau could lead anywhere.
        """
        points = [(step - 1, rate) for step, rate in self._logged] + [(self._position, self._next)]
        inner = [(at, rate / self._peak) for at, rate in points if 0 < rate < self._peak]
        fits = []
        for kind, progress in _PROGRESS.items() if inner else ():
            at, done = inner[-1][0], progress(inner[-1][1])
            warmup = round((at - done * self._steps) / (1 - done))
            seen = {share for position, share in inner if position > warmup}
            args = {"lr_scheduler_type": kind, "warmup_steps": warmup}
            if warmup >= 0 and len(seen) > (warmup > 0) and not self.fault(args):
                fits.append(args)
        if len(fits) != 1:
            raise PortError(
                "The checkpoint does not name its schedule, and the rates that it records do not "
                f"settle it. {_STATE_IT} Or pass optimizer=False for the weights alone."
            )
        return fits[0]
