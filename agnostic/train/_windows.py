"""Giving a share of a batch its part of the whole batch's random draws.

Which axis of a draw follows the batch is observed, by running the step on two small batches of
different sizes. Where an axis holds several entries for each row, their order is the one in which
two rows can change places, with their noise, and leave the gradient as it was.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, product
from typing import Any

import numpy as np

from agnostic import random
from agnostic.backend._internal import HALF, Array, dtype_name
from agnostic.random._internal import Draw, Lengths, UnforeseenDraw, Window
from agnostic.train._source import Batch, Share
from agnostic.train._steps import Context, TrainStep
from agnostic.train._train_step import Gradients, Setup, gradients
from agnostic.train._trainable import probing
from agnostic.tree._internal import Tree

Draws = tuple[Draw | None, ...]
Inputs = Callable[[Sequence[int]], tuple[Tree, Tree, Context]]
"""The arguments of a step on the rows at some positions of the batch."""

_SIZES = (2, 3, 4, 8, 16)
"""The first two of these that a step can run on are observed. One row is often a special case."""
_MAX_ORDERS = 32
_WATCHED = 32
"""Noise without effect is looked at in each of this many first runs, and then ever less often."""
_SAMPLED = 1024
"""About how many entries of each gradient are compared."""


class ShareView:
    """A share's rows and its step's draws, which are fixed into a compiled step.

    With `draws=None` they are unknown, and the share gets a key of its own. `drawn` is told of a
    run that has drawn, in place of any warning.
    """

    def __init__(
        self,
        share: Share,
        draws: Draws | None,
        *,
        reused: bool = False,
        drawn: Callable[[], Any] | None = None,
    ) -> None:
        self.share, self._draws, self._reused, self._drawn = share, draws, reused, drawn

    def gradients(
        self, setup: Setup, step: TrainStep, params: Tree, batch: Tree, ctx: Context
    ) -> Gradients:
        start, length, rows, total, _ = self.share
        if not rows or length == total:  # nothing counts, or nothing is shared
            return gradients(setup, step, params, batch, ctx)
        if self._draws is None:
            ctx = ctx._replace(key=random.fold(ctx.key, "share", start))
        window = Window(range(start, start + length), total, self._draws)
        window.quiet = self._drawn is not None
        with window.opened():
            found = gradients(setup, step, params, batch, ctx)
        if self._drawn is not None and (window.seen or window.foreign):
            self._drawn()
        # A function that the step compiles by itself keeps the rows of the share that it first saw.
        if self._reused and len(window.seen) < len(draws := self._draws or ()):
            by_rows = any(x is None or x.axis is not None for x in draws)
            if by_rows and (_traces(setup) or not window.seen):
                raise _StaleDraws
        return found


class _StaleDraws(UnforeseenDraw):
    """Some draws were not made anew for this share."""


@dataclass
class _Known:
    """What has been observed of one step."""

    draws: dict[Any, Draws | None] = field(default_factory=dict)
    """By the shapes of a row."""
    expiry: dict[Any, float] = field(default_factory=dict)
    """The run at which to look again, where the noise had no effect yet to tell its order by."""
    runs: int = 0
    irregular: bool = False
    """Whether its draws change from batch to batch, as in an eager model that drops layers."""
    rows_checked: bool = False
    views: dict[Any, ShareView] = field(default_factory=dict)
    places: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For each length of a share, the start and the total that it first came with."""


class Windows:
    """Runs steps on shares. A step that draws nothing is not observed for that.

    Unless it `observes`, it runs a step exactly once, and each share draws independently.
    """

    def __init__(self, setup: Setup, *, observes: bool = True) -> None:
        self._setup, self._observes = setup, observes
        self._known: dict[int, _Known] = {}
        self._warned: set[str] = set()

    def gradients(
        self,
        step: TrainStep,
        batch: Batch,
        share: Share,
        inputs: Inputs,
        run: Callable[[list[Array], ShareView], Gradients],
    ) -> Gradients:
        """`run(batch.arrays, view)`, with the view that fits `step` on this share of `batch`."""
        known = self._known.get(id(step)) or self._known.setdefault(id(step), _Known())
        if not share.rows or share.length == share.total or not self._observes:
            return run(batch.arrays, self._view(known, share, None))
        form = tuple([tuple(x.shape[1:]) for x in batch.arrays])
        probe = _Probe(self._setup, step, inputs, self._warn)
        known.runs += 1
        fresh = known.irregular or known.runs >= known.expiry.get(form, math.inf)
        if fresh or (known.draws and form not in known.draws):
            fresh = True
            self._observe(known, form, probe, share)
        while True:
            draws, arrays = known.draws.get(form, ()), batch.arrays
            if known.runs == 1 and not batch.layout.repeats:
                # The first run may write to its batch, and then have to start again.
                arrays = self._setup.place.put(arrays, "a batch", copy=True)
            try:
                found = run(arrays, self._view(known, share, draws))
                break
            except UnforeseenDraw as error:
                stale = isinstance(error, _StaleDraws)
            if fresh or stale:
                known.draws[form] = None
                self._warn(_UNOBSERVED.format(_COMPILED if stale else _IRREGULAR))
            else:
                known.irregular = form in known.draws and not _traces(self._setup)
                fresh = True
                self._observe(known, form, probe, share)
        if not known.rows_checked and not batch.stated and draws is not None:
            known.rows_checked = True
            if all(form) and len({shape[0] for shape in form}) == 1:  # the second axis could be it
                probe.check_rows(draws)
        return found

    def _observe(self, known: _Known, form: Any, probe: _Probe, share: Share) -> None:
        draws, certain = probe.draws([x for x in _SIZES if x != share.length])
        if _WATCHED < known.expiry.get(form, 0) <= known.runs and draws != known.draws[form]:
            self._warn(_LATE)
        later = known.runs + 1 if known.runs < _WATCHED else 2 * known.runs
        known.draws[form], known.expiry[form] = draws, math.inf if certain else later

    def _view(self, known: _Known, share: Share, draws: Draws | None) -> ShareView:
        """Equal views are one object, by which a compiled step knows them."""
        key = (*share[:4], draws)
        if (view := known.views.get(key)) is None:
            place = share.start, share.total
            reused = known.places.setdefault(share.length, place) != place
            drawn = None if self._observes else partial(self._warn, _UNOBSERVED.format(_COLLECTIVE))
            view = ShareView(Share(*share[:4]), draws, reused=reused, drawn=drawn)
            known.views[key] = view
        return view

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)


_DIFFERS = "the numbers differ from those of one process, and depend on how many share a batch."
_UNOBSERVED = (
    "It could not be observed which of the step's random draws follow the rows of the batch, "
    "because {}. Each rank or device draws independently, so " + _DIFFERS
)
_COMPILED = "they are made in a function that the step compiles by itself"
_COLLECTIVE = "the ranks can run a sharded model only together"
_IRREGULAR = "their number or shapes are not in proportion to the rows"
_WHOLE = (
    "The step draws {}, which cannot be divided by rows. Each rank or device draws its own, so "
    + _DIFFERS
)
_UNORDERED = (
    "The step draws noise with several entries for each row along one axis, and it could not be "
    "observed which are whose. They are taken to be batch-major. If they are not, " + _DIFFERS
    + " Give the rows an axis of their own in the draw."
)  # fmt: skip
_LATE = (
    "Some of the step's noise had no effect at first, and its order among the rows has only now "
    "been observed. For the steps in between, " + _DIFFERS
)
_COUPLED = (
    "The step draws noise whose shape does not follow the batch, and a row's result depends on its "
    "position or on the other rows, so " + _DIFFERS + " Draw noise for rows in the batch's shape."
)
_NOT_ROWS = (
    "The batch is divided along its first axis, but the step's result depends on the order along "
    "that axis, so " + _DIFFERS + " If the batch is time-major, put the examples first, and "
    "transpose it in the step."
)


class _Observed(BaseException):
    """Ends a trace that was made only to be looked at, before it is compiled."""


class _Probe:
    """Runs a step on a few rows of a batch, and keeps nothing of the result."""

    def __init__(
        self, setup: Setup, step: TrainStep, inputs: Inputs, warn: Callable[[str], None]
    ) -> None:
        self._setup, self._step, self._inputs, self._warn = setup, step, inputs, warn
        self._foreign = False

    def draws(self, sizes: Sequence[int]) -> tuple[Draws | None, bool]:
        """The step's draws, if they can be observed, and whether their order is certain."""
        seen, failure = {}, None
        for size in sizes:
            try:
                seen[size] = self._shapes(size)
            except Exception as error:  # the step is the user's, and may need more rows
                failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            if len(seen) == 2:
                break
        else:
            self._warn(_UNOBSERVED.format(f"it fails on other numbers of rows ({failure})"))
            return None, True
        (few, small), (more, large) = seen.items()
        if len(small) > len(large):  # a function that the step compiles draws in its first call
            small = self._shapes(few)
        if len(small) != len(large):
            self._warn(_UNOBSERVED.format(_IRREGULAR))
            return None, True
        draws = []
        for (a, independent), (b, _) in zip(small, large, strict=True):
            draws.append(draw := _compared(a, few, b, more) if independent or a == b else None)
            if draw is None:
                kind = "an array" if independent else "a permutation"
                self._warn(_WHOLE.format(f"{kind} of shape {a} for {few} rows and {b} for {more}"))
        ordered, certain = self._ordered(tuple(draws), few)
        if None not in ordered and any(x and x.axis is None for x in ordered):
            self._check_halves(ordered, few)
        return ordered, certain

    def _check_halves(self, draws: Draws, size: int) -> None:
        """A draw of a fixed shape may still be dealt out to the rows, as by slicing it."""
        try:
            whole, tolerance = self._result(range(2 * size), draws, train=True)
            halves = [
                self._result(range(at, at + size), draws, train=True, total=2 * size)[0]
                for at in (0, size)
            ]
        except (Exception, UnforeseenDraw):  # the step is the user's, and may need other sizes
            return
        if np.isfinite([whole, *halves]).all():
            # Whatever their weights, the whole is some sum of the two.
            mix = np.stack(halves, axis=1)
            gap = np.linalg.norm(mix @ np.linalg.lstsq(mix, whole)[0] - whole)
            if gap > tolerance * np.linalg.norm(whole):
                self._warn(_COUPLED)

    def check_rows(self, draws: Draws) -> None:
        """Warn if what the batch is divided into are not independent examples."""
        try:
            train, fits = True, None in draws or self._symmetric(draws, 2)
            if fits is False and self._foreign:  # its draws stay in place when the rows do not
                train, draws = False, ()
                fits = self._symmetric(draws, 2, train=train)
            if fits is not False:
                return
            first, again = (self._result((0, 1), draws, train=train)[0] for _ in range(2))
        except Exception:  # a step that cannot run on two rows tells us nothing
            return
        if np.allclose(first, again):
            self._warn(_NOT_ROWS)

    def _shapes(self, size: int) -> list[tuple[Lengths, bool]]:
        window, given = _quiet(range(size), None), self._inputs(range(size))

        def run(params: Tree, batch: Tree, ctx: Context) -> None:
            window.seen.clear()
            with probing(), window.opened():
                gradients(self._setup, self._step, params, batch, ctx)
            raise _Observed

        backend = self._setup.backend
        with suppress(_Observed):
            if _traces(self._setup) and (backend.compiles_to_kernels or backend._traces_branches):
                with suppress(Exception):  # the model may be one that has to run eagerly
                    backend.compile(run)(*given)
            run(*given)
        return window.seen

    def _ordered(self, draws: Draws, size: int) -> tuple[Draws, bool]:
        """`draws` with their `repeats`. Those of one shape are taken together."""
        folded = [
            x for x in dict.fromkeys(draws) if x and x.axis is not None and x.unit[x.axis] > 1
        ]
        if not folded:
            return draws, True

        def fitting(repeats: Sequence[int]) -> tuple[Draws, bool | None]:
            chosen = {x: x._replace(repeats=n) for x, n in zip(folded, repeats, strict=True)}
            tried = tuple([chosen.get(x, x) for x in draws])  # type: ignore[arg-type]
            return tried, self._symmetric(tried, size)

        counts = [x.unit[x.axis] for x in folded]  # type: ignore[index]
        for repeats in islice(_orders(counts), _MAX_ORDERS):
            tried, fits = fitting(repeats)
            if fits is None:
                return draws, False
            if fits:
                others = [
                    [*repeats[:at], count if repeats[at] == 1 else 1, *repeats[at + 1 :]]
                    for at, count in enumerate(counts)
                ]
                return tried, not any(fitting(other)[1] for other in others)
        self._warn(_UNORDERED)
        return draws, True

    def _symmetric(self, draws: Draws, size: int, *, train: bool = True) -> bool | None:
        """Whether the rows may come in reverse, with their noise. `None` if there is no telling."""
        try:
            a, tolerance = self._result(range(size), draws, train=train)
            b, _ = self._result(range(size)[::-1], draws, train=train)
        except UnforeseenDraw:
            return None
        gap, scale = np.linalg.norm(a - b), np.linalg.norm(a)
        return bool(gap <= tolerance * scale) if np.isfinite(gap) else None

    def _result(
        self, rows: Sequence[int], draws: Draws, *, train: bool, total: int | None = None
    ) -> tuple[np.ndarray, float]:
        """Some entries of each gradient, and the relative error that rounding may give them."""
        params, batch, ctx = self._inputs(rows)
        window = _quiet(rows, draws, total)
        with probing(), window.opened():
            found = gradients(self._setup, self._step, params, batch, ctx._replace(train=train))
        self._foreign |= window.foreign
        grads = [g for g in found.grads if g is not None]
        coarse = any(dtype_name(g.dtype) in HALF for g in grads)
        return np.concatenate([[], *map(self._sampled, grads)]), 3e-2 if coarse else 2e-4

    def _sampled(self, x: Array) -> np.ndarray:
        values = self._setup.backend.to_host(x).reshape(-1)
        return values[:: values.size // _SAMPLED | 1].real.astype(np.float64)


def _traces(setup: Setup) -> bool:
    return setup.compile and setup.fallback.reason is None


def _quiet(rows: Sequence[int], draws: Draws | None, total: int | None = None) -> Window:
    window = Window(rows, total or len(rows), draws)
    window.quiet = True
    return window


def _compared(a: Lengths, few: int, b: Lengths, more: int) -> Draw | None:
    """The draw that has the shape `a` for `few` rows and `b` for `more`, if one axis does that."""
    if a == b:
        return Draw(a)
    axis = next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
    draw = Draw(tuple([x // few if at == axis else x for at, x in enumerate(a)]), axis)
    return draw if (draw.shape(few), draw.shape(more)) == (a, b) else None


def _orders(counts: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The `repeats` that axes with these counts for each row may have, the usual ones first."""
    yield (1,) * len(counts)
    yield tuple(counts)
    divisors = [[1, n, *[x for x in range(2, n // 2 + 1) if n % x == 0]] for n in counts]
    yield from product(*[x[:2] for x in divisors])
    yield from product(*divisors)
