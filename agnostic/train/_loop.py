"""The one training loop, behind `Learner` and the topic trainers."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import islice
from time import monotonic
from typing import Any

import numpy as np

from agnostic import random
from agnostic.distributed._internal import together
from agnostic.errors import DataError, OptimError
from agnostic.optim._internal import whole_number
from agnostic.train._bookmarks import Bookmarks
from agnostic.train._checkpoints import Checkpoint, Checkpoints, check_settings
from agnostic.train._divergence import StateWatch
from agnostic.train._job import Job, Stateful, Task, nothing
from agnostic.train._metrics import Names, Position, Totals, Unread
from agnostic.train._model import ModelState
from agnostic.train._renderers import Reporter
from agnostic.train._signals import Interruptions
from agnostic.train._source import Batch, DataPass, Source, check_same_data
from agnostic.train._statistics import StepReport, report_of
from agnostic.train._steps import TrainStep
from agnostic.tree import Structure, flatten
from agnostic.tree._internal import describe_mismatch

MAX_SKIPPED = 50
_CALL_SECONDS = 0.02
"""The most work that is sent to the device in one call, unless one step takes longer."""


def _pass_keys(key: np.ndarray, level: int, epoch: int) -> list[np.ndarray]:
    """The keys for the rows and for the noise of one pass."""
    return [random.fold(key, use, level, epoch) for use in ("rows", "noise")]


class TrainLoop:
    """Trains `model`, and can be stopped and resumed between any two steps."""

    def __init__(
        self, model: ModelState, seed: int, checkpoints: Checkpoints | None, max_skipped: int
    ) -> None:
        self.model, self.position, self.checkpoints = model, Position(), checkpoints
        self.key, self._seed = random.key(seed), int(seed)
        self._max_skipped = whole_number("max_skipped", max_skipped, least=1)
        self._unread, self._bookmarks = Unread(), Bookmarks(model.communicator)
        self._latest: tuple[Names, list[float]] = (), []
        """The last row of the log that was read."""
        self._settings: dict[str, Any] = {}
        self._running = threading.Lock()
        self._status: str | None = None
        self._batches: Iterator[Batch] = iter(())
        self._state_watch = StateWatch(model.place.backend)
        if checkpoints is not None:
            checkpoints.follow(model)

    def run(self, job: Job) -> str:
        """Train, and return ``"finished"``, ``"stopped"`` (by `stop`) or ``"interrupted"``."""
        if job.steps is None:
            whole_number("epochs", job.epochs, least=0)
        if not self._running.acquire(blocking=False):
            raise DataError("This run is training already. Wait for it, or stop it, first.")
        with ExitStack() as cleanup:
            cleanup.callback(self._running.release)
            cleanup.callback(self._forget)
            self._prepare(job, cleanup)
            self._interruptions = cleanup.enter_context(Interruptions(self.stop))
            status, progress = "failed", self._reporter.progress
            for at, renderer in enumerate(job.renderers):
                renderer.start(progress(at))
                cleanup.callback(lambda r, at: r.finish(progress(at), status), renderer, at)
            if self.checkpoints is not None:
                cleanup.callback(self.checkpoints.repository.wait)
            # NumPy alone would warn of the overflows that the guard is there to catch.
            cleanup.enter_context(np.errstate(over="ignore", invalid="ignore", divide="ignore"))
            status = self._train()
        return status

    def _forget(self) -> None:
        """Let go of all that belongs to one call. Much of it refers to this loop, or to data."""
        for name in ("_job", "_reporter", "_interruptions"):
            vars(self).pop(name, None)
        self._batches = iter(())

    def stop(self, status: str = "stopped") -> None:
        """End the run after the current step."""
        self._status = self._status or status

    def stopping(self) -> bool:
        """Whether the run has been asked to end."""
        if self._job.stop is not None and self._job.stop.is_set():
            self.stop("interrupted")
        return self._status is not None

    def latest(self) -> StepReport:
        """The latest step that this process took. It waits for the device."""
        self._read()
        return report_of(*self._latest)

    # Starting

    def _prepare(self, job: Job, cleanup: ExitStack) -> None:
        data = [level.source.settings() for level in job.levels]
        settings = {"seed": self._seed, **self.model.settings, **job.settings, "data": data}
        if job.resume and self.checkpoints is None:
            raise DataError("resume=True needs the folder of the run. Pass it as directory=.")
        saved = None
        if self.checkpoints is not None:
            self.checkpoints.lock(cleanup)
            if not job.resume or (saved := self.checkpoints.latest()) is None:
                self.checkpoints.check_free()
            self._fingerprints = [level.source.fingerprint() for level in job.levels]
        if saved is not None and self.checkpoints is not None:
            split = saved.position.step > 0 and job.levels[0].source.is_split()
            if regrouped := self._bookmarks.regroups(saved.loaders, split=split):
                other = {**saved.settings, "data": data}
                saved = saved._replace(settings=other, fingerprints=[], loaders=None)
            # A checkpoint need not name its rule.
            check_settings({"rule": settings["rule"], **saved.settings}, settings)
            with together(self.model.communicator):
                check_same_data(saved.fingerprints, self._fingerprints)
                bookmark = self._bookmarks.chosen(saved.loaders)
            arrays = flatten(saved.state)  # the only hold on them, so that each can be let go
            saved = saved.without_arrays()
            self._restore(saved, arrays, job.extras)
            self._bookmarks.restore(bookmark, saved.loaders)
            self.checkpoints.ours = True
            ran_out = self.position.ended_epoch
            cut = regrouped and self._cut_epoch()
            if job.one_pass:
                job.epochs = self.position.epoch + (not ran_out) + cut
        elif self.position.within_epoch:
            check_settings(self._settings, settings)
        else:  # the loader is the same and has its state, or is another
            self._bookmarks.note(None, self.position)
        if settings != self._settings:
            self._at_once = 1
        self._keys = lru_cache(len(job.levels))(partial(_pass_keys, self.key))
        self._job, self._settings, self._status = job, settings, None
        self._resumed_at = self.position.step if saved else None
        self._saved_at = self._place() if saved or not self.position.step else None
        lengths = [level.source.length for level in job.levels]
        self._reporter = Reporter(
            job.renderers, self.position, job.epochs, lengths, job.summarize, job.steps
        )
        self._due = self._reporter.next_due()

    def _cut_epoch(self) -> bool:
        """End the pass that other ranks have begun with their own loaders, if there is one."""
        position = self.position
        if position.batch:
            warnings.warn(
                f"The run's data was divided among another number of ranks, so what is left of "
                f"epoch {position.epoch + 1} after batch {position.batch} is not known. Training "
                "goes on with the next epoch, from the loaders' first batches.",
                stacklevel=5,
            )
            position.next_level()
            return True
        return False

    def _restore(
        self, saved: Checkpoint, arrays: tuple[list[Any], Structure], extras: Mapping[str, Stateful]
    ) -> None:
        if mismatch := describe_mismatch(extras, saved.extras):
            raise DataError(
                f"The checkpoint does not match what takes part in this run: {mismatch}. "
                "Resume with the callbacks and options that the run started with."
            )
        with ExitStack() as undo:
            for name, extra in extras.items():
                undo.callback(extra.load_state_dict, extra.state_dict())
                extra.load_state_dict(saved.extras[name])
            self.model.adopt(*arrays)
            undo.pop_all()
        self.position, self._unread = saved.position, Unread()
        self._latest = (), []

    # Training

    def _train(self) -> str:
        job, position = self._job, self.position
        job.on_start()
        while not job.is_over(position) and not self.stopping():
            if job.needs_record(position):
                self._record()
            elif job.epoch_has_ended(position):
                position.next_epoch()
            else:
                self._visit(job.levels[position.level])
        self._finish()
        if job.is_over(position) or self._status is None:
            return "finished"
        return "interrupted" if self._status == "failed" else self._status

    def _validated(self) -> dict[str, float] | None:
        found = self._interruptions.attempt(self._job.validate)
        self._interruptions.hold_worker_errors()
        return found

    def _finish(self) -> None:
        """Save, and then raise the data's error, unless a signal explains it."""
        self._save()
        # Only now, since a loader whose workers were killed may hang as it closes.
        interruptions = self._interruptions
        interruptions.attempt(getattr(self._batches, "close", nothing))
        if self._status is not None:
            for level in self._job.levels:
                interruptions.attempt(level.source.close)
        if interruptions.signals:
            interruptions.attempt(interruptions.faults.clear)
        elif interruptions.faults:
            raise interruptions.faults[0]
        self._state_watch.look(self.model.state().opt_state, self.position.step)

    def _visit(self, level: Task) -> None:
        """Go through what is left of one level's pass, or stop on the way."""
        job, position, model = self._job, self.position, self.model
        rows_key, noise_key = self._keys(position.level, position.epoch)
        used = position.batch, position.rows, self._bookmarks.own
        visit = DataPass(model.place, rows_key, position.epoch, *used)
        if len(position.totals) == position.level:
            position.totals.append(Totals())
        model.engine.begin(position.step, position.batch, noise_key)
        self._read_at = monotonic()
        self._batches, last = self._batches_of(level.source, visit), False
        while (batch := self._next_batch()) is not None:
            end, last = position.batch + batch.times, batch.last
            while position.batch < end:
                if self.stopping():
                    return self._read()
                self._steps(level.step, batch, end - position.batch)
                # After the last batch, the record waits for the end of the epoch.
                if job.records_at(position.step) and not (last and position.batch == end):
                    if not self.stopping():
                        self._record()
                    if position.step == job.steps:
                        return self._read()
        if not last and self.stopping():
            return self._read()
        if position.batch == 0:
            raise DataError(
                f"The data has no batches in epoch {position.epoch + 1}. Check its source, and "
                "that it can be gone through more than once."
            )
        if job.has_epoch(position.epoch + 1):
            rows_key, noise_key = self._keys(position.level, position.epoch + 1)
            level.source.prepare(rows_key)
            model.engine.prepare(position.step, noise_key)
        self._read()
        self._reporter.lengths[position.level] = position.batch
        position.next_level()

    def _batches_of(self, source: Source, visit: DataPass) -> Iterator[Batch]:
        batches = source.batches(visit)
        first = list(islice(batches, 1))
        self._interruptions.hold_worker_errors()
        while first:  # and keep no hold on it
            yield first.pop()
        yield from batches

    def _next_batch(self) -> Batch | None:
        """`None` at the end of the pass, if the data fails, or if the run is ending anyway."""
        if TrainLoop.stopping(self):  # this process alone, without asking other ranks
            return None
        return self._interruptions.attempt(next, self._batches, None)

    def _steps(self, step: TrainStep, batch: Batch, most: int) -> None:
        """Take one step, or several quick ones if nothing has to happen between them."""
        position, job = self.position, self._job
        every = self.checkpoints.every_steps if self.checkpoints else None
        most = min(most, self._at_once) if job.on_step is None and job.stop is None else 1
        if every:
            most = min(most, every - position.step % every)
        if most > 1:
            most = int(min(most, job.steps_to_record(position.step)))
        names, times = self.model.engine.steps(step, batch, most, self._unread.room)
        position.step += times
        position.batch += times
        position.rows += times * batch.rows
        self._bookmarks.note(batch.bookmark, position)
        if self._unread.add(names, batch.rows, times):
            self._read()
        if job.on_step is not None:
            self._interruptions.call_back(job.on_step)
        if every and position.step % every == 0 and not job.records_at(position.step):
            self._save()
        if monotonic() >= self._due:
            self._read()
            self._due = self._reporter.update()

    def _record(self) -> None:
        """Validate, enter the steps since the last record in the history, and act on that."""
        job, position = self._job, self.position
        self._read()
        if (validated := self._validated()) is None:
            return
        if job.epoch_has_ended(position):
            position.next_epoch()
        record = position.record({**job.summarize(position.totals), **validated})
        self._due = self._reporter.record()
        self.model.observe(partial(job.monitor, record))
        self._interruptions.call_back(job.on_epoch)
        if (saves := self.checkpoints) is not None:
            count = position.step // job.valid_every if job.valid_every else position.epoch
            by_records = saves.every_epochs and count % saves.every_epochs == 0
            by_steps = saves.every_steps and position.step % saves.every_steps == 0
            if by_records or (by_steps and job.records_at(position.step)):
                self._save()

    def _read(self) -> None:
        """Bring the sums up to date with the device."""
        if not self._unread:
            return
        log, before, self._read_at = self.model.engine.log(), self._read_at, monotonic()
        seconds = max(self._read_at - before, 1e-6) / len(self._unread)
        self._at_once = max(int(_CALL_SECONDS / seconds), 1)
        steps, losses = list(self._unread.read(log)), list[float]()
        rescaling = not all(x[0] for x in steps) and self.model.lowers_scale()
        in_a_row = self.position.count(steps, losses, rescaling=rescaling)
        self._latest = steps[-1][1:3]
        self._reporter.add(losses, (report_of(*x[1:3]).flat() for x in steps), len(steps))
        if in_a_row >= self._max_skipped:
            raise OptimError(
                f"The loss or its gradient was not finite in {in_a_row} steps in a row, up to step "
                f"{self.position.step}. Those steps changed nothing. Check the data for NaN, "
                "lower the learning rate, or clip the gradients."
            )
        if self._read_at >= self._state_watch.due and self._status is None:
            self._state_watch.look(self.model.state().opt_state, self.position.step)

    def _place(self) -> tuple[int, ...]:
        return self.position.step, self.position.epoch, len(self.position.history)

    def _save(self) -> None:
        if self.checkpoints is not None and self._saved_at != self._place():
            self._read()
            job, state = self._job, self.model.state()
            extras = {name: extra.state_dict() for name, extra in job.extras.items()}
            about = job.metadata, self._fingerprints, self._bookmarks.saved()
            self._reporter.saving()
            self.checkpoints.save(Checkpoint(state, self.position, self._settings, extras, *about))
            self._saved_at = self._place()
