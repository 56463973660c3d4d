"""The recording: a snapshot of a few steps of training. Its format is permanent."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnostic import snapshot
from agnostic._internal import check_version
from agnostic.backend._internal import describe_array
from agnostic.errors import PortError
from agnostic.port._model import host
from agnostic.port._run import DAMAGE, ExportedRun, read_run
from agnostic.tree._internal import Tree

FORMAT, VERSION = "agnostic.recording", 1

Key = tuple[str, str]
"""A layer and a role."""


@dataclass
class Activity:
    """What went into a layer and came out at its first call of a step, as far as it was seen."""

    input: np.ndarray | None
    output: np.ndarray | None
    calls: int


@dataclass
class RecordedStep:
    """One recorded step."""

    before: ExportedRun
    after: ExportedRun
    """Each of its rules has the rate that this step used."""
    batch: list[np.ndarray]
    layers: dict[str, Activity]
    """In the order of the calls."""
    output: np.ndarray | None
    loss: np.ndarray
    gradients: dict[Key, np.ndarray]
    received: dict[Key, np.ndarray]
    """The gradients that the loop changed before the optimizer got them."""


def read_recording(source: Any, label: str) -> list[RecordedStep]:
    """Check a recording, or the snapshot file of one. `label` names it in errors."""
    is_path = isinstance(source, str | os.PathLike)
    tree = snapshot.load(source) if is_path else source
    name = repr(os.fspath(source)) if is_path else label
    mark = str(tree.get("format")) if isinstance(tree, Mapping) else None
    if mark != FORMAT:
        got = "a run, as export_run gives it" if mark == "agnostic.run" else describe_array(tree)
        raise PortError(
            f"Expected a recording, but {name} holds {got}. Make one with the Recorder of "
            "agnostic_torch, agnostic_jax or agnostic_tensorflow."
        )
    check_version(f"The recording {name}", tree.get("version"), VERSION, PortError)
    try:
        runs = [read_run(dict(x)) for x in (tree["start"], *[x["run"] for x in tree["steps"]])]
        if len(runs) == 1:
            raise ValueError("it has no steps")
        return [_step(x, *runs[i : i + 2]) for i, x in enumerate(tree["steps"])]
    except DAMAGE as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split(". ")[0]
        raise PortError(
            f"The recording {name} cannot be read: {fault}. Record it again."
        ) from error


def _step(given: Tree, before: ExportedRun, after: ExportedRun) -> RecordedStep:
    if before.model.tensors != after.model.tensors:
        raise ValueError("its tensors change from one step to the next")
    layers = {
        before.model.layers[name].name: Activity(
            _optional(x["input"]), _optional(x["output"]), int(x["calls"])
        )
        for name, x in given["layers"].items()
    }
    batch, loss = [*map(_numbers, given["batch"])], _numbers(given["loss"]).reshape(())
    gradients = [_gradients(given[name], before) for name in ("gradients", "received")]
    return RecordedStep(before, after, batch, layers, _optional(given["output"]), loss, *gradients)


def _gradients(given: Tree, run: ExportedRun) -> dict[Key, np.ndarray]:
    found = {(name, role): _numbers(x) for name, own in given.items() for role, x in own.items()}
    for key, x in found.items():
        if x.shape != run.held[key].value.shape:
            raise ValueError(f"the gradient of {'.'.join(key)!r} has another shape than its value")
    return found


def _optional(x: Any) -> np.ndarray | None:
    return None if x is None else _numbers(x)


def _numbers(x: Any) -> np.ndarray:
    array = host(x)
    if not is_real(array):
        raise ValueError(f"it holds {describe_array(array)} in place of real numbers")
    return array


def is_real(x: np.ndarray) -> bool:
    """Whether `x` holds numbers that can be compared."""
    return bool(np.can_cast(x.dtype, np.float64))
