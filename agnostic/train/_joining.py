"""The batches of a mesh that spans several processes, each of which has them whole or in part."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, zip_longest
from typing import Any

import numpy as np

from agnostic.backend._internal import Array, is_array, is_sharded, numpy_dtype
from agnostic.distributed import Communicator
from agnostic.distributed._internal import together
from agnostic.errors import DataError
from agnostic.train._compiling import TreeLayout
from agnostic.train._division import Division
from agnostic.train._mesh import MeshPlace
from agnostic.train._source import Batch, Source
from agnostic.train._steps import TrainStep
from agnostic.train._train_step import Setup, gradients, unpacked
from agnostic.train._trainable import probing
from agnostic.tree import flatten
from agnostic.tree import map as tree_map
from agnostic.tree._internal import Tree, describe

_HOW = "The processes have different batches, which are joined along the first axis, but "
_ROUNDING = 3e-2
"""The relative error that half precision may give a gradient."""


class JoinedBatches(Division):
    """Puts each batch on the mesh. The ranks' own batches become one, in the order of the ranks."""

    joint = True

    def __init__(self, source: Source, world: Communicator, place: MeshPlace) -> None:
        super().__init__(source, world, collective=True)
        self._on_mesh = place
        self._data: tuple[list[Array], list[Array]] = [], []

    def _tree(self, batch: Batch, index: int) -> Tree:
        with self._on_mesh.mesh.outside():
            return super()._tree(batch, index)

    def placed(self, batch: Batch) -> Batch:
        if batch.share is not None:
            return self._joined(batch)
        if batch.layout.repeats:  # the arrays are the whole data, and stay the same for a pass
            if self._data[0] is not batch.arrays:
                self._data = batch.arrays, self._on_mesh.put(batch.arrays, "the data")
            return batch._replace(arrays=self._data[1])
        made = self._on_mesh.batch(batch.layout.fill(batch.arrays), batch.rows)
        return batch._replace(arrays=made.arrays, layout=made.layout)

    def _joined(self, batch: Batch) -> Batch:
        place, rows = self._on_mesh, self.counts[self.world.rank]
        with together(self.world):
            leaves, structure = flatten(self._tree(batch, self._mark.batches - 1))
            paths, ours = structure.paths(), [is_array(x) and not is_sharded(x) for x in leaves]
            own = {
                k: place.backend.to_host(x)
                for k, x in compress(zip(paths, leaves, strict=True), ours)
            }
            whole = any(map(is_sharded, leaves))
            if whole and (any(x.ndim for x in own.values()) or len(set(self.counts)) > 1):
                raise DataError(
                    f"{_HOW}some arrays are global already. Make all of them global, and give "
                    "every process equally many batches, or make none global."
                )
            forms = [[path, *_form(path, x, rows)] for path, x in own.items()] if rows else None
        joined = {
            path: self._leaf(own[path], shape, dtype, value)
            for path, shape, dtype, value in _common(self.world.all_gather(forms))
        }
        tree = structure.unflatten([*map(joined.get, paths, leaves)])
        made = place.placed_batch(tree, ours, rows if whole else batch.rows, batch.last)
        if not whole and not batch.stated:
            made.layout.guessed_rows = True
        doubt = batch.doubt and partial(_regardless, batch.doubt)
        return made._replace(doubt=doubt, bookmark=batch.bookmark)

    def _leaf(self, own: np.ndarray, shape: list[int], dtype: str, value: Any) -> Array:
        mesh = self._on_mesh.mesh
        if value is not None:
            return self._on_mesh.put(np.asarray(value, numpy_dtype(dtype)), "a batch")
        if not self.counts[self.world.rank]:
            own = np.empty((0, *shape), numpy_dtype(dtype))
        if (whole := mesh.joined(own, self.counts)) is not None:
            return whole
        return mesh.by_rows(np.concatenate(self.world.all_gather(own)))


def _regardless(doubt: Callable[[Sequence[str]], None], names: Sequence[str]) -> None:
    """Batches are joined by rows, whatever the step weighs them by."""
    doubt(())


def _form(path: str, x: np.ndarray, rows: int) -> tuple[list[int], str, Any]:
    """What all processes must share: the shape of a row, the dtype and a scalar's value."""
    if x.ndim and len(x) != rows:
        raise DataError(
            f"{_HOW}{describe(path)} has {len(x)} rows in a batch of {rows}. Put the examples on "
            "the first axis of each array, and keep what all of them share in the buffers."
        )
    return list(x.shape[1:]), x.dtype.name, None if x.ndim else x.item()


def _common(forms: list[Any]) -> list[Any]:
    (first, wanted), *others = [(rank, x) for rank, x in enumerate(forms) if x is not None]
    for rank, found in others:
        for a, b in zip_longest(wanted, found):
            if repr(a) != repr(b):
                raise DataError(
                    f"{_HOW}rank {first} has {_described(a)} and rank {rank} has {_described(b)}. "
                    "Pad all batches to one shape, and give each example its own copy of a number."
                )
    return wanted


def _described(form: Any) -> str:
    if form is None:
        return "no more arrays"
    path, shape, dtype, value = form
    return f"{f'rows of {dtype}{shape}' if value is None else value} at {describe(path)}"


def check_rows(
    setup: Setup, step: TrainStep, arrays: list[Array], model: TreeLayout, batch: Batch
) -> None:
    """Warn if the axis that `batch` was joined along does not hold independent examples."""
    seconds = {tuple(x.shape[1:2]) for x in batch.arrays if x.shape}
    if len(seconds) > 1 or () in seconds:  # no other axis could be the rows
        return
    run, put, static = setup.compiled(_some_gradients), setup.place.put, (model, batch.layout)
    try:
        found = [run(step, [put(np.array(x), "a step"), *arrays], static) for x in (False, True)]
    except Exception:  # a step that cannot run like this tells us nothing
        return
    given, reverse = map(setup.backend.to_host, found)
    if np.linalg.norm(given - reverse) > _ROUNDING * np.linalg.norm(given):
        warnings.warn(
            f"{_HOW}the loss depends on the order along that axis. If the batches are time-major, "
            "put the examples first, and transpose them in the step.",
            stacklevel=2,
        )


def _some_gradients(setup: Setup, step: TrainStep, arrays: list[Array], *layouts: Any) -> Array:
    """The first entries of each gradient. The first array says whether to reverse the batch."""
    xp, (params, batch, ctx) = setup.backend.xp, unpacked(setup, arrays[1:], *layouts, train=False)

    def turned(x: Any) -> Any:
        return xp.where(arrays[0], xp.flip(x, axis=0), x) if is_array(x) and x.shape else x

    with probing():
        grads = gradients(setup, step, params, tree_map(turned, batch), ctx).grads
    rows = [g[:1, ...] if g.shape else g for g in grads if g is not None]
    return xp.concat([xp.astype(xp.reshape(x, (-1,))[:1024], xp.float32) for x in rows])
