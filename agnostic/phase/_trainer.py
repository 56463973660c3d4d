"""`DeterministicPhaseTrainer`: which steps take a true gradient, and what the others take."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from agnostic._internal import check_version
from agnostic.backend import get_backend
from agnostic.backend._internal import describe_array
from agnostic.errors import OptimError
from agnostic.optim._internal import FLAG, require
from agnostic.phase._config import DeterministicPhaseConfig
from agnostic.phase._cycle import (
    Cycle,
    DeterministicStepInfo,
    DeterministicTrainerStats,
    Losses,
    checked_loss,
)
from agnostic.phase._cycle import DeterministicPhase as Phase
from agnostic.phase._history import History
from agnostic.phase._predictor import REFUSED, LinearPredictor, MeanPredictor
from agnostic.phase._shapes import (
    Gradients,
    check_same,
    checked_gradients,
    checked_shapes,
    fields,
    unfit,
)
from agnostic.tree._internal import Tree

_PREDICTORS = {"mean": MeanPredictor, "linear": LinearPredictor}
_VERSION = 1
_PARTS = ("version", "config", "shapes", "cycle", "open", "recorded", "losses", "history")


class DeterministicPhaseTrainer:
    """Decides which steps need a backward pass, and predicts the gradients of the others.

    `param_shapes` is a list of `(name, shape)`. The trainer draws no random numbers and never sees
    the parameters or the optimizer. A call that raises an error has changed nothing.

    >>> import numpy as np
    >>> trainer, w = DeterministicPhaseTrainer([("w", (2,))]), np.array([1.0, -2.0])
    >>> for _ in range(40):
    ...     if trainer.begin_step().needs_backward:
    ...         grads, loss = {"w": 2 * w}, np.sum(w**2)
    ...         trainer.record_full_gradients(grads)
    ...     else:
    ...         grads, loss = trainer.get_predicted_gradients(), None
    ...     w = w - 0.01 * grads["w"]
    ...     trainer.end_step(loss)
    >>> trainer.get_stats().backward_passes_saved
    16
    """

    def __init__(
        self,
        param_shapes: Any,
        config: DeterministicPhaseConfig | None = None,
        backend: Any = "numpy",
        *,
        device: str | None = None,
        compile: bool = True,
    ) -> None:
        if not isinstance(config, DeterministicPhaseConfig | None):
            raise OptimError(
                "Phase training is set up by an ag.phase.DeterministicPhaseConfig(...), but got "
                f"{describe_array(config)}."
            )
        require(type(self).__name__, "compile", compile, FLAG)
        self._config = config = config or DeterministicPhaseConfig()
        self._shapes, self._backend = checked_shapes(param_shapes), get_backend(backend)
        self._device = self._backend.resolve_device(device)
        predictor = _PREDICTORS[config.predictor](config)
        self._history = History(self._backend, self._device, self._shapes, predictor, compile)
        self.reset()

    @property
    def config(self) -> DeterministicPhaseConfig:
        """The settings that the trainer was made with."""
        return self._config

    def reset(self) -> None:
        """Go back to before the first step."""
        self._history.clear()
        self._cycle = Cycle(self._config.full_steps, self._config.predict_steps)
        self._losses = Losses()
        self._open: Phase | None = None
        self._recorded = False

    # A step

    def begin_step(self) -> DeterministicStepInfo:
        """Begin a step, which `end_step` must end."""
        cycle = self._cycle
        if self._open is not None:
            raise OptimError(
                f"begin_step() was called, but step {cycle.step} has not ended. Call end_step()."
            )
        phase, restarts = self._decide()
        if restarts:
            cycle.restart(self._config, self._losses)
        self._open = phase
        cycle.since_gradient += 1
        return DeterministicStepInfo(phase, cycle.step, phase is not Phase.PREDICT)

    def record_full_gradients(self, grads: Tree) -> None:
        """Hand over this step's true gradients: a dict by name, or a tree with those paths.

        They are not kept or changed. `None` leaves a parameter out, and it gets no prediction until
        it has a gradient again. If any value is not finite, none of them enters the history.
        """
        if self._phase_for("record_full_gradients()") is Phase.PREDICT:
            raise OptimError(
                f"Step {self._cycle.step} is predicted, so it takes no true gradients. Call "
                "get_predicted_gradients() when needs_backward() is false."
            )
        if self._recorded:
            raise OptimError(
                f"Step {self._cycle.step} has its gradients already. Record them once, averaged "
                "if there are several batches, then call end_step(loss)."
            )
        self._record(grads)

    def get_predicted_gradients(self) -> Gradients:
        """This step's gradients by name. Do not write to them: the next step may get them too."""
        phase = self._phase_for("get_predicted_gradients()")
        if phase is not Phase.PREDICT:
            raise OptimError(
                f"Step {self._cycle.step} is a {phase.name} step, so it has no prediction. Call "
                "record_full_gradients(grads) when needs_backward() is true."
            )
        return self._history.predict(self._cycle.since_gradient)

    def end_step(self, loss: Any = None) -> None:
        """End the step. `loss` is a number or a scalar array; leave it out if none was computed."""
        phase = self._phase_for("end_step()")
        if phase is not Phase.PREDICT and not self._recorded:
            raise OptimError(
                f"Step {self._cycle.step} is a {phase.name} step, and cannot end without its true "
                "gradients. Call record_full_gradients(grads) first."
            )
        self._add_loss(loss)
        self._cycle.advance(phase, self._config, self._losses)
        self._open, self._recorded = None, False

    def _phase_for(self, call: str) -> Phase:
        if self._open is None:
            raise OptimError(f"{call} was called outside a step. Call begin_step() first.")
        return self._open

    def _record(self, grads: Tree, *, finite: Any = True) -> None:
        checked = checked_gradients(self._backend, self._device, self._shapes, grads)
        correcting = self._open is Phase.CORRECT
        elapsed = self._cycle.since_gradient
        self._history.record(checked, elapsed=elapsed, correcting=correcting, finite=finite)
        self._cycle.since_gradient, self._recorded = 0, True

    def _add_loss(self, loss: Any) -> None:
        if loss is not None:
            self._losses.add(checked_loss(loss))

    def _decide(self) -> tuple[Phase, bool]:
        """The next step's phase, and whether it cuts the cycle short."""
        config, read = self._config, self._history.read
        phase = self._cycle.planned(config)
        if phase is not Phase.PREDICT:
            return phase, False
        standing = read("standing")
        trusted = standing > 0 and standing >= config.min_trust
        doubted = config.guarded and (not trusted or self._losses.rising())
        if doubted or standing == REFUSED:
            return Phase.FULL, True
        limit = config.residual_threshold if config.predictor == "linear" else None
        if limit is not None and read("watched_norm") > limit * read("gradient_norm"):
            return Phase.CORRECT, False
        return phase, False

    # Looking

    def current_phase(self) -> Phase:
        """The phase of the step that has begun, or between steps that of the next one."""
        return self._open or self._decide()[0]

    def needs_backward(self) -> bool:
        """Whether the step of `current_phase` takes true gradients."""
        return self.current_phase() is not Phase.PREDICT

    def warmup_complete(self) -> bool:
        """Whether every warm-up step has ended."""
        return self._cycle.warmup >= self._config.warmup_steps

    def get_stats(self) -> DeterministicTrainerStats:
        """Counts and measures of the run so far."""
        cycle, history = self._cycle, self._history
        return DeterministicTrainerStats(
            total_steps=cycle.step,
            warmup_steps=cycle.warmup,
            full_steps=cycle.full,
            predict_steps=cycle.predict,
            correct_steps=cycle.correct,
            backward_passes_saved=cycle.predict,
            rejected_gradients=int(history.read("rejected")),
            trust=max(0.0, history.read("trust")),
            prediction_error=history.error(),
            recent_loss=self._losses.recent(),
        )

    # Saving

    def state_dict(self) -> Tree:
        """A copy of everything, which `ag.snapshot` can save. It may be taken within a step."""
        return {
            "version": _VERSION,
            "config": asdict(self._config),
            "shapes": self._listed_shapes(),
            "cycle": asdict(self._cycle),
            "open": self._open and self._open.value,
            "recorded": self._recorded,
            "losses": self._losses.values(),
            "history": self._history.state(),
        }

    def load_state_dict(self, state: Tree) -> None:
        """Load a copy of `state`, whose arrays may be of any backend."""
        if isinstance(state, Mapping) and "version" in state:
            check_version("The phase trainer's state", state["version"], _VERSION, OptimError)
        _, config, shapes, counts, phase, recorded, losses, history = fields(
            "the state", state, _PARTS
        )
        check_same("the settings", config, asdict(self._config))
        check_same("the parameters' shapes", shapes, self._listed_shapes())
        cycle = Cycle(*fields("the counters", counts, vars(self._cycle)))
        if not all(type(x) is int and x >= 0 for x in counts.values()) or not cycle.full_steps:
            raise unfit(f"the counters are not those of a run: {counts!r}")
        if not (isinstance(phase, str | None) and phase in (None, *Phase) and FLAG.holds(recorded)):
            raise unfit(f"the open step is {phase!r}, with recorded={recorded!r}")
        if not isinstance(losses, list) or not all(map(_is_saved_loss, losses)):
            raise unfit("the losses must be a list of finite numbers or None")
        if history is None and (cycle.step or phase == Phase.PREDICT):
            raise unfit("steps have been taken, but the history is missing")
        self._history.load(history)
        self._cycle, self._losses = cycle, Losses(losses)
        self._open, self._recorded = None if phase is None else Phase(phase), recorded

    def _listed_shapes(self) -> dict[str, list[int]]:
        return {name: list(shape) for name, shape in self._shapes.items()}


def _is_saved_loss(x: Any) -> bool:
    return x is None or (isinstance(x, float) and math.isfinite(x))
