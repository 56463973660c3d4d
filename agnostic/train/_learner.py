"""`Learner`: training, validation, checkpoints and display, for any step on any backend."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agnostic import random
from agnostic.backend._internal import describe_array
from agnostic.distributed import Communicator
from agnostic.distributed._internal import communicator_of, on_every_rank
from agnostic.errors import DataError
from agnostic.optim import Execution, Rule
from agnostic.optim._internal import flag, keeps_average, whole_number
from agnostic.phase import DeterministicPhaseConfig, DeterministicTrainerStats
from agnostic.train._callbacks import (
    Callback,
    EarlyStopping,
    Run,
    checked_callbacks,
    monitored,
    stateful,
)
from agnostic.train._evaluation import Evaluator
from agnostic.train._iterables import is_reentrant, source_of
from agnostic.train._job import Job, Task
from agnostic.train._last_fit import LastFit
from agnostic.train._live import renderers_of
from agnostic.train._loop import MAX_SKIPPED
from agnostic.train._metrics import VALID, MetricFunctions, Record, means
from agnostic.train._precision import in_precision, scales_loss
from agnostic.train._rank_checkpoints import checkpoints_for
from agnostic.train._ranks import for_evaluation, for_validation, loop_for
from agnostic.train._renderers import Renderer, logs_steps
from agnostic.train._source import DataPass, Source
from agnostic.train._steps import (
    InferenceStep,
    LossFunction,
    LossStep,
    TrainStep,
    customizes_update,
    inference_of,
)
from agnostic.train._train_step import TrainState, Writes, with_writes
from agnostic.tree._internal import Tree


@dataclass(frozen=True, eq=False)
class LearningResult:
    """What `Learner.fit` returns. Its arrays are copies, which further training leaves alone."""

    model: Tree = field(repr=False)
    """The parameters: the best ones after early stopping, and averaged if the rule averages."""
    buffers: Tree = field(repr=False)
    history: list[Record] = field(repr=False)
    """Records of ``epoch``, ``step``, the metrics, the ``valid_`` ones, and ``skipped``."""
    renderer: Renderer
    """The renderer, or the first of several."""
    status: str
    """``"finished"``, ``"stopped"`` by a callback, or ``"interrupted"`` by a signal or `stop`."""


class Learner:
    """Trains a copy of `params` with `rule`, on the backend and device that they are on.

    `step` is a `TrainStep`, or a function `loss_fn(params, batch, ctx)` that returns the mean loss
    of the batch, or that and an `Aux`. ``docs/learner.md`` describes the other arguments. In a
    distributed job, parameters left on a backend's default GPU are trained on the rank's own GPU.

    >>> import numpy as np
    >>> import agnostic as ag
    >>> def loss_fn(w, batch, ctx):
    ...     return ag.array_namespace(w).mean((batch[0] * w - batch[1]) ** 2)
    >>> x = np.linspace(-1, 1, 20)
    >>> learner = Learner(loss_fn, np.zeros(1), ag.optim.SGD(lr=0.5))
    >>> result = learner.fit(ag.train.Batches((x, 3 * x), 4), epochs=10, renderer="silent")
    >>> result.model.round(3)
    array([3.])
    """

    def __init__(
        self,
        step: TrainStep | LossFunction,
        params: Tree,
        rule: Rule,
        buffers: Tree = None,
        seed: int = 0,
        directory: Any = None,
        *,
        inference: InferenceStep | None = None,
        metrics: MetricFunctions | None = None,
        hessian_loss: LossFunction | None = None,
        accumulate: int = 1,
        precision: str | None = None,
        phases: DeterministicPhaseConfig | None = None,
        monitor: str | None = None,
        save_every_steps: int | None = None,
        save_every_epochs: int | None = 1,
        max_skipped: int = MAX_SKIPPED,
        devices: Sequence[str] | None = None,
        communicator: Communicator | None = None,
        compile: bool = True,
        donate: bool = False,
    ) -> None:
        _check_code(step, inference, metrics, hessian_loss)
        rule, step, inference, hessian_loss = in_precision(
            precision, rule, step, inference, hessian_loss
        )
        if isinstance(step, TrainStep) and isinstance(rule, Rule) and scales_loss(rule):
            raise DataError(
                "LossScale needs the learner to scale the loss, but a TrainStep takes its own "
                "gradients. Give the learner a loss function."
            )
        if not isinstance(monitor, str | None):
            raise DataError(f"monitor must be the name of a metric, but got {monitor!r}.")
        checkpoints, world = None, communicator_of(communicator)
        if directory is not None:
            checkpoints = checkpoints_for(world, directory, save_every_steps, save_every_epochs)
        elif save_every_steps is not None:
            raise DataError("save_every_steps needs a folder to save in. Pass it as directory=.")
        self._loop = loop_for(
            params,
            rule,
            seed=seed,
            checkpoints=checkpoints,
            max_skipped=max_skipped,
            buffers=buffers,
            metrics=metrics,
            accumulate=accumulate,
            devices=devices,
            phases=phases,
            custom=isinstance(step, TrainStep) and customizes_update(step),
            hessian_step=hessian_loss and LossStep(hessian_loss),
            compile=compile,
            donate=donate,
            communicator=world,
        )
        self._model = self._loop.model
        trains = self._model.setup.rule._trains
        self._step = step if isinstance(step, TrainStep) else LossStep(step, trains)
        self._inference = inference or inference_of(step)
        self._evaluator, self._monitor = Evaluator(self._model), monitor
        self._chosen: tuple[Tree, Tree] | None = None
        self._last = LastFit()

    @property
    def execution(self) -> Execution:
        """How the optimizer runs: ``"fused"`` in place, ``"compiled"`` or ``"plain"``.

        It is ``"eager"`` once a `Trainable` has proved impossible to compile; `reason` says why.
        """
        return self._model.execution

    @property
    def phase_stats(self) -> DeterministicTrainerStats | None:
        """The counts and measures of phase training so far, or `None` without `phases`."""
        phases = self._model.phases
        return None if phases is None else phases.trainer.get_stats()

    def fit(
        self,
        data: Any,
        epochs: int | None = None,
        *,
        steps: int | None = None,
        valid: Any = None,
        valid_every: int | None = None,
        resume: bool = False,
        callbacks: Sequence[Callback] = (),
        renderer: Renderer | str | Sequence[Renderer | str] = "auto",
        stop: threading.Event | None = None,
    ) -> LearningResult:
        """Train until `epochs` epochs or `steps` batches are done, counting earlier calls and runs.

        Without either, that is one epoch. `data` and `valid` are `Batches`, any iterable of
        batches, or a function from the epoch's number to one. Validation and a record of the
        history come after each epoch, or after each `valid_every` steps, and at the end. With
        `resume=True`, continue from the folder's latest checkpoint, if any.
        """
        loop, run, resume = self._loop, Run(self._loop), flag("resume", resume)
        callbacks, shown = checked_callbacks(callbacks), renderers_of(renderer)
        if stop is not None and not hasattr(stop, "is_set"):
            raise DataError(f"stop must be a threading.Event, but got {describe_array(stop)}.")
        done = loop.position.epoch + (
            switches := not resume and self._last.leaves_pass(data, loop.position)
        )
        runs_out = epochs is None and steps is not None and isinstance(data, Iterator)
        epochs, steps = self._totals(done + 1 if runs_out else epochs, steps, resume)
        passes = checks = math.inf if epochs is None else epochs - done
        if valid_every is not None:
            valid_every = whole_number("valid_every", valid_every, least=1)
            checks = math.inf if steps is None else (steps - loop.position.step) / valid_every
            if valid is data and not is_reentrant(data):
                raise DataError(
                    f"Validating on this {type(data).__name__} would restart it in the middle of "
                    "the epoch that it serves. Make a second loader for valid=."
                )
        given = self._last.then(data, self._source(data, passes, training=True), steps)
        validation = None
        if valid is not None:
            validation = for_validation(loop, self._source(valid, checks, training=False))

        def validate() -> dict[str, float] | None:
            if validation is None:
                return {}
            found = self._scores(self._model.evaluated(), validation, loop.stopping)
            if found is None:
                return None
            self._keep(*found[1])
            return {VALID + name: x for name, x in found[0].items()}

        self._review()
        theirs = any(type(x) is not EarlyStopping for x in callbacks)
        meddles, watched = theirs or callable(data), theirs or any(map(logs_steps, shown))
        # A norm over shards needs all ranks, though only one may have a logger.
        self._model.engine.watched = not on_every_rank(self._model.communicator, not watched)

        def on_epoch() -> None:
            self._warn_of_unsaved()
            _call(callbacks, "on_epoch", run)
            if meddles:
                self._review()

        stepwise = [x for x in callbacks if type(x).on_step is not Callback.on_step]
        files = [loop.checkpoints.history_file] if loop.checkpoints else []
        phases = self._model.phases
        job = Job(
            [Task(self._step, given.source)],
            epochs,
            resume,
            [*files, *shown],
            stop,
            steps=steps,
            one_pass=runs_out,
            valid_every=valid_every,
            validate=validate,
            monitor=lambda record: monitored(record, self._monitor),
            extras={**stateful(callbacks), **({"phases": phases} if phases else {})},
            on_start=lambda: _call(callbacks, "on_start", run),
            on_step=(lambda: _call(stepwise, "on_step", run)) if stepwise else None,
            on_epoch=on_epoch,
        )
        if switches:
            loop.position.next_epoch()
        self._last = given if steps or isinstance(data, Iterator) else LastFit()
        status = loop.run(job)
        self._warn_of_unsaved()
        if runs_out and steps and status == "finished" and loop.position.step < steps:
            message = f"The data ran out after step {loop.position.step} of {steps}."
            warnings.warn(message, stacklevel=2)
        if status != "interrupted":
            _call(callbacks, "on_end", run)
        self._chosen = run._chosen and self._model.fitted(*run._chosen)
        params, buffers = self._model.exported(*(self._chosen or self._model.evaluated()))
        history = [dict(record) for record in loop.position.history]
        return LearningResult(params, buffers, history, [*shown, Renderer()][0], status)

    def evaluate(
        self,
        data: Any,
        *,
        renderer: Renderer | str | Sequence[Renderer | str] = "silent",
        across_ranks: bool | None = None,
    ) -> dict[str, float]:
        """The metrics on `data` of the model that `fit` last returned, as weighted means.

        With `across_ranks=True` all ranks make this call, divide the work, and get the scores of
        all their data. That is the default only for a sharded model or a `DistributedSampler`.
        """
        across_ranks = None if across_ranks is None else flag("across_ranks", across_ranks)
        shown, source = renderers_of(renderer), self._source(data, 1, training=False)
        self._review()
        with for_evaluation(self._loop, source, data, across_ranks) as source:
            scores = self._scores(self._chosen or self._model.evaluated(), source, lambda: False)
        found = scores[0] if scores else {}
        for each in shown:
            each.evaluated(found)
        return found

    # The protocol `Continuing`, through which `ag.port` imports a run

    def _standing(self) -> tuple[Rule, Tree, Tree, Tree]:
        return self._model.setup.rule, *self._model.state()

    def _continue_from(self, params: Tree, buffers: Tree, state: Tree, updates: int) -> None:
        self._model.load(TrainState(params, buffers, state))
        self._loop.position.step = updates * self._model.settings["accumulate"]
        self._chosen = None

    # Data and scores

    def _totals(self, epochs: Any, steps: Any, resume: bool) -> tuple[int | None, int | None]:
        """The checked `epochs` and `steps` of a call of `fit`."""
        totals = {"epochs": 1 if epochs is None and steps is None else epochs, "steps": steps}
        position = self._loop.position
        for name, done in (("epochs", position.epoch), ("steps", position.step)):
            if totals[name] is not None:
                totals[name] = total = whole_number(name, totals[name], least=0)
                if total <= done and done and not resume:
                    message = f"{name}={total} is the total, and {done} are finished already."
                    warnings.warn(message, stacklevel=3)
        return totals["epochs"], totals["steps"]

    def _source(self, data: Any, passes: float, *, training: bool) -> Source:
        place, compile = self._model.place, self._model.setup.compile
        source = source_of(data, place, training=training, passes=passes, compile=compile)
        if source.length == 0 and self._model.communicator.world_size == 1:
            raise DataError("The data has no batches. Check its source, and any filter on it.")
        return source

    def _scores(
        self, model: tuple[Tree, Tree], source: Source, stopping: Callable[[], bool]
    ) -> tuple[dict[str, float], list[Writes]] | None:
        # Every evaluation has the same keys, so that scores differ only through the model.
        loop = self._loop
        visit = DataPass(
            self._model.place, random.fold(loop.key, "evaluation"), loop.position.epoch
        )
        found = self._evaluator.totals(
            self._inference, model, source, visit, trained=loop.position.step, stopping=stopping
        )
        return None if found is None else (means([found[0]]), found[1])

    def _keep(self, params: Writes, buffers: Writes) -> None:
        """What a framework's model writes to itself in validation stays, as in its own loop."""
        if keeps_average(self._model.setup.rule):  # it was given other parameters to write to
            params = {}
        if params or buffers:
            old = self._model.state()
            new = with_writes(old.params, params), with_writes(old.buffers, buffers)
            self._model.load(self._model.copied(TrainState(*new, old.opt_state)))

    def _review(self) -> None:
        for review in self._model.setup.reviews:
            review()

    def _warn_of_unsaved(self) -> None:
        unsaved = self._model.setup.unsaved
        if unsaved and self._loop.checkpoints is not None:
            names = ", ".join(x if " " in x else repr(x) for x in sorted(unsaved)[:8])
            unsaved.clear()
            warnings.warn(
                f"The model changes {names} as it trains, and checkpoints hold only parameters "
                "and buffers. If training depends on that, a resumed run will differ. Keep state "
                "in buffers, and draw from ctx.key.",
                stacklevel=2,
            )


def _call(callbacks: Sequence[Callback], event: str, run: Run) -> None:
    for callback in callbacks:
        getattr(callback, event)(run)


def _check_code(step: Any, inference: Any, metrics: Any, hessian_loss: Any) -> None:
    if hessian_loss is not None and not callable(hessian_loss):
        raise DataError(
            "hessian_loss must be a function loss_fn(params, batch, ctx), but got "
            f"{describe_array(hessian_loss)}."
        )
    if isinstance(step, type) or not (isinstance(step, TrainStep) or callable(step)):
        raise DataError(
            "The learner needs a function loss_fn(params, batch, ctx) or an instance of "
            f"ag.train.TrainStep, but got {describe_array(step)}."
        )
    if not isinstance(inference, InferenceStep | None):
        raise DataError(
            "inference must be an instance of ag.train.InferenceStep, but got "
            f"{describe_array(inference)}."
        )
    named = isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)
    if metrics is not None and not (named and all(map(callable, metrics.values()))):
        raise DataError(
            f"metrics must be a dict from names to functions of a step's item, but got {metrics!r}."
        )
