"""`LevelData`, and the checked form that the trainers work on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from agnostic.backend import get_backend
from agnostic.backend._internal import describe_array, is_array
from agnostic.data._internal import admitted, as_counts, blocks
from agnostic.errors import DataError
from agnostic.vae._batch import BatchNull
from agnostic.vae._checks import check_size
from agnostic.vae._decoders import CountDecoder
from agnostic.vae._encoder import TopicEncoder
from agnostic.vae._protocols import Decoder, Encoder
from agnostic.vae._rows import DenseRows, NullRows, Rows, SparseNullRows, SparseRows

LEAST_DENSITY = 0.25
"""A dense matrix with a smaller share of non-zeros trains faster as a sparse one."""


@dataclass(frozen=True, eq=False)
class LevelData:
    """One view of the data. Matrices are rows by features, dense or sparse, and are never changed.

    Attributes:
        input: What the encoder reads: a matrix, or a tuple of them.
        null: Factors near 1 for the input's entries: a matrix, in which entries that a sparse one
            does not store are 1, or a `BatchNull`; a tuple of them for a tuple of inputs.
        target: What the decoders explain: a matrix that they share, or a tuple with one for each.
            The default is the input.
        target_null: The same for the target. By default a target gets the null of the input that
            it is, or of the only input if it is as wide. Pass `None` for a corrected target.
        fractions: Whether the built-in encoder and decoders may be given fractional counts.
    """

    input: Any
    null: Any = None
    target: Any = None
    _: KW_ONLY
    target_null: Any = "input"
    fractions: bool = False


class View(NamedTuple):
    """A matrix and its null, as positions in `Level.matrices`."""

    data: int
    null: int | None


class Level(NamedTuple):
    """A level's distinct matrices, and which of them the encoder and each decoder get."""

    matrices: list[Rows]
    inputs: list[View]
    targets: list[View]
    several_inputs: bool

    @property
    def rows(self) -> int:
        return self.matrices[0].shape[0]


def checked_levels(
    level_data: Any, encoder: Encoder, decoders: Sequence[Sequence[Decoder]]
) -> list[Level]:
    """The levels, if they fit the encoder and the decoders. Each matrix is held once."""
    sequence = isinstance(level_data, Sequence) and len(level_data) > 0
    if not sequence or not all(isinstance(level, LevelData) for level in level_data):
        raise DataError(
            "level_data must be a list with one ag.vae.LevelData for each level, but got "
            f"{describe_array(level_data)}."
        )
    if len(decoders) != len(level_data):
        raise DataError(
            f"There are {len(level_data)} levels, but decoders for {len(decoders)}. Give each "
            "level its own."
        )
    matrices = _Matrices()
    return [
        _checked(level, f"level {number}", encoder, own, matrices)
        for number, (level, own) in enumerate(zip(level_data, decoders, strict=True))
    ]


def _checked(
    level: LevelData, where: str, encoder: Encoder, decoders: Sequence[Decoder], known: _Matrices
) -> Level:
    inputs = _each(level.input, None, f"inputs of {where}")
    nulls = _each(level.null, len(inputs), f"nulls of {where}, one for each input,")
    target = level.input if level.target is None else level.target
    targets = _each(target, len(decoders), f"targets of {where}, one for each decoder,")
    matrices: list[Rows] = []

    def position(rows: Rows) -> int:
        if rows not in matrices:
            matrices.append(rows)
        return matrices.index(rows)

    def view(name: str, data: Rows, null: Any, width: int | None) -> View:
        factors = None if null is None else known.null(null, f"the null for {name}")
        expected = (matrices or [data])[0].shape[0], data.shape[1] if width is None else width
        for what, rows in ((name, data), (f"the null for {name}", factors)):
            if rows is not None and rows.shape != expected:
                raise DataError(
                    f"Expected {expected[0]:,} rows by {expected[1]:,} features, but {what} has "
                    f"{rows.shape[0]:,} by {rows.shape[1]:,}."
                )
        return View(position(data), None if factors is None else position(factors))

    widths: list[Any] = [None] * len(inputs)
    real = [True] * len(inputs)
    if isinstance(encoder, TopicEncoder):
        widths, real = encoder.widths, encoder.continuous
        _each(inputs, len(widths), f"inputs of {where}, as the encoder was built for,")
    read, explained = [], []
    for x, null, width, continuous in zip(inputs, nulls, widths, real, strict=True):
        name = f"the input of {where}"
        read.append(view(name, known.data(x, name, level.fractions, continuous), null, width))
    own = _each(level.target_null, len(targets), f"target nulls of {where}")
    for y, null, decoder in zip(targets, own, decoders, strict=True):
        name = f"the target of decoder {decoder.name!r} in {where}"
        data = known.data(y, name, level.fractions, not isinstance(decoder, CountDecoder))
        if isinstance(null, str) and null == "input":
            alone = len(inputs) == 1 and matrices[0].shape == data.shape
            null = next((n for x, n in zip(inputs, nulls, strict=True) if alone or x is y), None)
        explained.append(view(name, data, null, decoder.dim_obs))
    return Level(matrices, read, explained, _is_several(level.input))


def _is_several(x: Any) -> bool:
    return isinstance(x, tuple) and not isinstance(x, BatchNull)


def _each(x: Any, count: int | None, what: str) -> tuple[Any, ...]:
    if not _is_several(x):
        return (x,) * (count or 1)
    if not x or count not in (None, len(x)):
        raise DataError(f"Expected {count or 'some'} {what} but got {len(x)}.")
    return x


class _Matrices:
    """Users' matrices as `Rows`, one for each object however often it is given."""

    def __init__(self) -> None:
        self._rows: dict[tuple[int, bool], Rows] = {}
        self._checked: set[tuple[int, bool, bool]] = set()

    def data(self, x: Any, name: str, fractions: bool, real: bool) -> Rows:
        if isinstance(x, Rows):
            return x
        if (id(x), fractions, real) not in self._checked:
            self._rows.setdefault((id(x), False), _rows_of(x, name, fractions, real))
            self._checked.add((id(x), fractions, real))
        return self._rows[id(x), False]

    def null(self, x: Any, name: str) -> Rows:
        if isinstance(x, Rows):
            return x
        if (id(x), True) not in self._rows:
            self._rows[id(x), True] = _null_of(x, name)
        return self._rows[id(x), True]


def _is_dense(x: Any) -> bool:
    return is_array(x) and not sparse.issparse(x) and "sparse" not in str(getattr(x, "layout", ""))


def _on_host(x: Any) -> Any:
    return get_backend(x).to_host(x) if _is_dense(x) and not isinstance(x, np.ndarray) else x


def _rows_of(x: Any, name: str, fractions: bool, real: bool) -> Rows:
    x = _on_host(x)
    plain = type(x) is np.ndarray and x.ndim == 2 and x.dtype.kind in "iuf"
    dense = plain and np.count_nonzero(x) > LEAST_DENSITY * x.size
    if dense and all(admitted(block, fractions, real).all() for block in blocks(x)):
        return DenseRows(x)
    return SparseRows(as_counts(x, fractions=fractions, real=real, name=name).matrix)


def _null_of(x: Any, name: str) -> Rows:
    if not isinstance(x, BatchNull):
        rows = _rows_of(x, name, True, False)
        if _is_dense(x):
            return DenseRows(np.asarray(_on_host(x)))
        return SparseNullRows(rows.matrix)  # type: ignore[attr-defined]
    table = as_counts(x.table, fractions=True, name=f"the table of {name}").matrix.toarray()
    index = np.asarray(_on_host(x.index))
    check_size(f"The table of {name}", *table.shape)
    if (
        index.ndim != 1
        or index.dtype.kind not in "iu"
        or ((index < 0) | (index >= len(table))).any()
    ):
        raise DataError(
            f"The index of {name} must hold one integer from 0 to {len(table) - 1} for each row, "
            f"but it is {describe_array(index)}: {np.array2string(index, threshold=6)}."
        )
    return NullRows(table, index)
