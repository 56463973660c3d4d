"""A run as event files, written by TensorBoard's own package."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agnostic.errors import BackendError
from agnostic.train._metrics import VALID
from agnostic.train._renderers import Progress, Renderer


class TensorBoardRenderer(Renderer):
    """Writes scalars to `folder`, for ``tensorboard --logdir``.

    Each step's metrics, ``lr`` and ``grad_norm`` go under ``train/``. Of the history's records,
    validation goes under ``valid/`` and the means of training under ``mean/``. A resumed run
    replaces the steps that came after its checkpoint.
    """

    interval = 10.0

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError as error:
            raise BackendError(
                f"TensorBoardRenderer needs tensorboard, which fails to load ({error}). Install it "
                'with pip install "agnostic-train[tensorboard]".'
            ) from error
        # Its EventFileWriter would import TensorFlow, where that is installed.
        self._event, self._records = Event, RecordWriter

    def start(self, progress: Progress) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        name = "events.out.tfevents.{}.{:09}".format(*divmod(time.time_ns(), 10**9))
        self._writer = self._records((self.folder / name).open("xb"))
        self._add(0, file_version="brain.Event:2")
        self._add(progress.step + 1, session_log={"status": "START"})

    def log_step(self, step: int, metrics: Mapping[str, float]) -> None:
        self._scalars(step, {f"train/{name}": x for name, x in metrics.items()})

    def update(self, progress: Progress) -> None:
        self._writer.flush()

    def epoch(self, progress: Progress) -> None:
        tagged = {
            f"valid/{name.removeprefix(VALID)}" if name.startswith(VALID) else f"mean/{name}": x
            for name, x in progress.history[-1].items()
            if name not in ("epoch", "step")
        }
        self._scalars(progress.step, tagged)
        self._writer.flush()

    def finish(self, progress: Progress, status: str) -> None:
        self._writer.close()

    def _saving(self) -> None:
        self._writer.flush()

    def _scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._add(
            step, summary={"value": [{"tag": k, "simple_value": x} for k, x in values.items()]}
        )

    def _add(self, step: int, **content: Any) -> None:
        event = self._event(wall_time=time.time(), step=step, **content)
        self._writer.write(event.SerializeToString())
