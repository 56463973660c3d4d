"""Callbacks, what they see of a run, and early stopping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from agnostic.errors import DataError
from agnostic.optim._internal import flag, whole_number
from agnostic.train._loop import TrainLoop
from agnostic.train._metrics import VALID, Record
from agnostic.tree._internal import Tree, describe_all


class Run:
    """A run in progress, as a callback sees it."""

    def __init__(self, loop: TrainLoop) -> None:
        self._loop = loop
        self._chosen: tuple[Tree, Tree] | None = None

    @property
    def step(self) -> int:
        """How many batches have been trained on."""
        return self._loop.position.step

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self._loop.position.epoch

    @property
    def history(self) -> list[Record]:
        """A dict of metrics for each epoch, or each `valid_every` steps. It is a copy."""
        return [dict(record) for record in self._loop.position.history]

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the latest step. Like `lr` and `grad_norm`, it waits for the device."""
        return self._loop.latest().metrics

    @property
    def lr(self) -> float | dict[str, float] | None:
        """The latest step's learning rate, or with `Groups` a dict of them. `None` before one."""
        rates = self._loop.latest().rates
        return rates if len(rates) > 1 else next(iter(rates.values()), None)

    @property
    def grad_norm(self) -> float | None:
        """The L2 norm of the latest step's gradient, before clipping. `None` before a step.

        With gradient accumulation it is that of the mean over the group so far.
        """
        return self._loop.latest().grad_norm

    @property
    def params(self) -> Tree:
        """A copy of the parameters to evaluate, which are averaged if the rule averages."""
        model = self._loop.model
        return model.exported(model.evaluated()[0], None)[0]

    @property
    def buffers(self) -> Tree:
        """A copy of the buffers."""
        model = self._loop.model
        return model.exported(None, model.state().buffers)[1]

    def stop(self) -> None:
        """End training after this step."""
        self._loop.stop()


class Callback:
    """Code that runs between steps. Override what you need."""

    def on_start(self, run: Run) -> None:
        """Training starts, or goes on from a checkpoint, whose state has been loaded."""

    def on_step(self, run: Run) -> None:
        """A step has been sent to the device."""

    def on_epoch(self, run: Run) -> None:
        """An epoch, or `valid_every` steps, have been validated. See `run.history[-1]`."""

    def on_end(self, run: Run) -> None:
        """Training has finished or been stopped by a callback, and was not interrupted."""

    def state_dict(self) -> Tree:
        """What checkpoints must hold for this callback to resume, or `None`."""

    def load_state_dict(self, state: Tree) -> None:
        """Load what `state_dict` gave. Its arrays come back as NumPy's."""


def _default_metric(record: Record) -> str:
    return VALID + "loss" if VALID + "loss" in record else "loss"


def monitored(record: Record, name: str | None) -> float:
    """The metric `name`, by default the validation loss if there is one, else the training loss."""
    name = name or _default_metric(record)
    if name not in record:
        hint = " Give fit validation data as valid=." if name.startswith(VALID) else ""
        raise DataError(
            f"There is no metric {name!r} to follow, only {describe_all(record)}.{hint}"
        )
    return record[name]


class EarlyStopping(Callback):
    """Stop after `patience` records in a row without an improvement of more than `min_delta`.

    The history gets a record after each epoch, or each `valid_every` steps. `metric` is by default
    the validation loss, or without validation the training loss. With `restore_best`, the result
    holds the parameters and buffers of `best_step`.
    """

    best: float | None
    """The metric's best value so far, or None before there is one."""
    best_epoch: int | None
    """The epoch that reached it, counted as in the history."""
    best_step: int | None

    def __init__(
        self,
        metric: str | None = None,
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str = "min",
        restore_best: bool = True,
    ) -> None:
        if not isinstance(metric, str | None):
            raise DataError(f"metric must be a name, such as 'valid_loss', but got {metric!r}.")
        if mode not in ("min", "max"):
            raise DataError(f"mode must be 'min' or 'max', but got {mode!r}.")
        if not isinstance(min_delta, (int, float)) or not 0 <= min_delta < math.inf:
            raise DataError(f"min_delta must be a finite number from 0 up, but got {min_delta!r}.")
        self.metric, self.min_delta, self.mode = metric, min_delta, mode
        self.patience = whole_number("patience", patience, least=1)
        self.restore_best = flag("restore_best", restore_best)
        self._forget()

    def _forget(self) -> None:
        self.best = self.best_epoch = self.best_step = None
        self._waited = 0
        self._model: Any = None
        self._default: str | None = None

    def on_start(self, run: Run) -> None:
        if not run._loop.position.history:  # this object may have watched another run
            self._forget()
        if self._waited >= self.patience:
            run.stop()

    def on_epoch(self, run: Run) -> None:
        record = run._loop.position.history[-1]
        # A later fit may add or drop validation, and `best` compares only with its own metric.
        self._default = self._default or _default_metric(record)
        value = monitored(record, self.metric or self._default)
        sign = 1 if self.mode == "min" else -1
        bar = math.inf if self.best is None else sign * self.best - self.min_delta
        if math.isfinite(value) and sign * value < bar:
            self.best, self.best_epoch, self._waited = value, run.epoch, 0
            self.best_step = run.step
            self._model = (
                {"params": run.params, "buffers": run.buffers} if self.restore_best else None
            )
        else:
            self._waited += 1
        if self._waited >= self.patience:
            run.stop()

    def on_end(self, run: Run) -> None:
        if self.restore_best and self._model is not None:
            run._chosen = self._model["params"], self._model["buffers"]

    def state_dict(self) -> Tree:
        return {
            "follows": [self.metric, self.mode],
            "default": self._default,
            "best": self.best,
            "best_epoch": self.best_epoch,
            "best_step": self.best_step,
            "waited": self._waited,
            "model": self._model,
        }

    def load_state_dict(self, state: Tree) -> None:
        if state["follows"] != [self.metric, self.mode]:
            metric, mode = state["follows"]
            raise DataError(
                f"The run's early stopping had metric={metric!r} and mode={mode!r}, but this one "
                f"has {self.metric!r} and {self.mode!r}. Resume with those it had."
            )
        self.best, self.best_epoch = state["best"], state["best_epoch"]
        self._waited, self._model = state["waited"], state["model"]
        self._default, self.best_step = state.get("default"), state.get("best_step")


def checked_callbacks(callbacks: Any) -> list[Callback]:
    """`callbacks` as a list, if they are that."""
    given = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
    for callback in given:
        if not isinstance(callback, Callback):
            raise DataError(
                f"Each callback must be an instance of ag.train.Callback, but got {callback!r}."
            )
    return given


def stateful(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """The callbacks that have state, by the names that checkpoints know them by."""
    found: dict[str, Callback] = {}
    for callback in callbacks:
        if type(callback).state_dict is not Callback.state_dict:
            name = type(callback).__name__
            twins = sum(type(other).__name__ == name for other in found.values())
            found[f"{name}_{twins + 1}" if twins else name] = callback
    return found
