"""Finding the settings of an attention layer from its recorded queries, keys, values and result.

The search looks at a sample of rows, heads and positions, and may miss. What it finds is then
checked on all of them, and so is never a guess.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from agnostic.port._diff._numbers import least_squares, wide

_USUAL_BASES = (1e4, 1e5, 5e5, 1e6, 1e3, 1e2, 5e4, 1e7)
_LAYOUTS = ("halves", "interleaved")
_SHARES = (1.0, 0.5, 0.25)
_LARGEST_HEAD = 512
_STARTS = 4
_QUERIES = 12


class Padding(NamedTuple):
    """A mask of keys. Where `blind`, the padded positions' own results are not looked at."""

    where: str
    blind: bool


class Frequencies(NamedTuple):
    """Those of rotary embeddings: the powers of a base, each times its entry of `stretch`."""

    base: float = _USUAL_BASES[0]
    stretch: tuple[float, ...] = (1.0,)

    def of(self, pairs: int) -> np.ndarray:
        return self.base ** -(np.arange(pairs) / pairs) * np.resize(self.stretch, pairs)


class Attention(NamedTuple):
    """All that lies between the projections."""

    sources: tuple[int, ...]
    """Which of the three arrays are the queries, the keys and the values."""
    head_size: int
    tiled: bool
    """Whether head `h` uses key head `h % n`, where `repeat` would give it `h // group`."""
    causal: bool
    padding: Padding | None
    layout: str | None
    frequencies: Frequencies = Frequencies()
    share: float = 1.0
    """The part of each head that is rotated."""
    scale: float | None = None
    """None for one over the root of `head_size`."""

    @property
    def pairs(self) -> int:
        return int(self.head_size * self.share) // 2 if self.layout else 0


class Observed:
    """Three `arrays` and what attention made of them. Each has the axes batch, time and features.

    `masks` holds the positions that each possible padding keeps. Settings fit if they reproduce
    the result with a relative error of at most `limit`.
    """

    def __init__(
        self,
        arrays: Sequence[np.ndarray],
        result: np.ndarray,
        masks: dict[str, np.ndarray],
        limit: float,
    ) -> None:
        self._arrays, self._result, self._masks, self._limit = arrays, result, masks, limit
        self._paddings = [None, *[Padding(x, blind) for blind in (False, True) for x in masks]]
        lengths = [kept.sum(1) for kept in masks.values()]
        self._rows = np.unique([0, *[f(x) for x in lengths for f in (np.argmin, np.argmax)]])
        self._queries = np.unique(
            np.geomspace(1, result.shape[1], _QUERIES).round().astype(int) - 1
        )

    def settings(self, hint: Attention | None = None) -> Attention | None:
        """Settings that fit, if the search finds any. It tries those near `hint` first."""
        tried = []
        for start in self._starts(hint):
            tried.append(self._with_best_base(self._descended(start)))
            if self.fits(tried[-1]):
                return self._with_plainest_padding(tried[-1])
        if not tried:
            return None
        nearest = min(tried, key=self._error)
        # Frequencies that were scaled down can look like a part that is not rotated.
        whole = self._descended(nearest._replace(share=1.0), shares=(1.0,))
        found = next(filter(self.fits, map(self._stretched, dict.fromkeys([whole, nearest]))), None)
        return found and self._with_plainest_padding(found)

    def fits(self, settings: Attention) -> bool:
        """Whether `settings` reproduce the result, at each position that has a key to attend to."""
        batch, time, width = self._result.shape
        squares = np.zeros(2)
        for row, head in itertools.product(range(batch), range(width // settings.head_size)):
            made, seen = self._attend(settings, np.array([row]), np.array([head]), np.arange(time))
            squares += np.sum((made - seen) ** 2), np.sum(seen**2)
        return bool(squares[0] / squares[1] <= self._limit**2)

    def _attend(
        self, settings: Attention, rows: np.ndarray, heads: np.ndarray, queries: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What `settings` give there, and what was recorded. Both are 0 where it is undefined."""
        size, keys = settings.head_size, np.arange(self._result.shape[1])

        def taken(x: np.ndarray, times: np.ndarray, own: np.ndarray) -> np.ndarray:
            split = x.reshape(*x.shape[:2], -1, size)
            return wide(split[rows[:, None, None], times, own[:, None]])

        q, k, v = (self._arrays[i] for i in settings.sources)
        count = k.shape[-1] // size
        shared = heads % count if settings.tiled else heads // (q.shape[-1] // k.shape[-1])
        q = _rotated(taken(q, queries, heads), queries, settings)
        k = _rotated(taken(k, keys, shared), keys, settings)
        allowed = (keys <= queries[:, None]) | (not settings.causal)
        if settings.padding:
            kept = self._masks[settings.padding.where][rows, None]
            allowed = allowed & kept[..., None, :]
            allowed = allowed & (kept[..., queries, None] | (not settings.padding.blind))
        scores = np.where(allowed, q @ k.mT * (settings.scale or size**-0.5), -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        made = weights @ taken(v, keys, shared) / weights.sum(-1, keepdims=True)
        defined = allowed.any(-1, keepdims=True)
        return np.where(defined, made, 0), np.where(defined, taken(self._result, queries, heads), 0)

    def _residual(self, settings: Attention) -> np.ndarray:
        """On the sample, whose two heads both tell `repeat` from `tile`."""
        count = self._result.shape[-1] // settings.head_size
        made, seen = self._attend(settings, self._rows, np.array([1, -2]) % count, self._queries)
        return (made - seen).ravel() / np.linalg.norm(seen)

    def _error(self, settings: Attention) -> float:
        error = float(np.linalg.norm(self._residual(settings)))
        return error if math.isfinite(error) else math.inf

    def _starts(self, hint: Attention | None) -> Iterator[Attention]:
        """The hint, and then the best settings of each of the likeliest ways to form heads."""
        if hint:
            yield hint
        width, best = self._result.shape[-1], []
        for sources in itertools.permutations(range(3)):
            q, k, v = (self._arrays[i].shape[-1] for i in sources)
            if q != width or k != v or q % k:
                continue
            for size in [n for n in range(2, min(k, _LARGEST_HEAD) + 1) if k % n == 0]:
                orders = (False, True) if size < k < q else (False,)
                rough = itertools.product(orders, (True, False), self._paddings[:2], [None])
                masked = min((Attention(sources, size, *x) for x in rough), key=self._error)
                best.append(
                    min((masked._replace(layout=x) for x in (None, *_LAYOUTS)), key=self._error)
                )
        yield from sorted(best, key=self._error)[:_STARTS]

    def _descended(self, settings: Attention, shares: Sequence[float] = _SHARES) -> Attention:
        """Coordinate descent, over groups of settings that only help together."""
        size, width = settings.head_size, self._result.shape[-1]
        rotary = itertools.product(_LAYOUTS, _USUAL_BASES, shares)
        groups: list[list[dict]] = [
            [{"layout": x} for x in (None, *_LAYOUTS)],
            [{"causal": x, "padding": y} for x in (True, False) for y in self._paddings],
            [{"tiled": x} for x in (False, True)],
            [{"scale": x} for x in (None, 1.0, 1 / size, width**-0.5)],
            [{"layout": x, "frequencies": Frequencies(y), "share": z} for x, y, z in rotary],
        ]
        before = None
        while settings != before:
            before = settings
            for group in groups:
                options = [settings, *[settings._replace(**x) for x in group]]
                settings = min(options, key=self._error)
        return settings

    def _with_best_base(self, settings: Attention) -> Attention:
        """With the roundest base that does about as well as the best."""
        if not settings.pairs or self._error(settings) < self._limit / 10:
            return settings

        def at(base: float) -> Attention:
            return settings._replace(frequencies=Frequencies(base))

        start = np.log([settings.frequencies.base])
        best = float(np.exp(least_squares(lambda x: self._residual(at(np.exp(x[0]))), start)[0]))
        options = [settings, *[at(float(f"{best:.{digits}g}")) for digits in range(1, 7)]]
        return _first_near_best(options, self._error)

    def _stretched(self, settings: Attention) -> Attention:
        """With each frequency free, as `rope_scaling` makes them."""
        if (pairs := settings.pairs) < 2:
            return settings

        def at(each: np.ndarray, base: float = 1.0) -> Attention:
            stretch = each / Frequencies(base).of(pairs)
            return settings._replace(frequencies=Frequencies(base, tuple(stretch.tolist())))

        each = least_squares(lambda x: self._residual(at(x)), settings.frequencies.of(pairs))
        return at(each, float(f"{abs(each[0] / each[1]) ** pairs:.2g}"))

    def _with_plainest_padding(self, settings: Attention) -> Attention:
        return next(filter(self.fits, (settings._replace(padding=x) for x in self._paddings)))


def _first_near_best(options: list[Attention], error: Callable[[Attention], float]) -> Attention:
    errors = np.array([error(x) for x in options])
    return options[int(np.argmax(errors <= 1.5 * errors.min()))]


def _rotated(x: np.ndarray, positions: np.ndarray, settings: Attention) -> np.ndarray:
    """`x` with rotary embeddings (Su et al., 2021), and its features in an order of their own."""
    if not (n := settings.pairs):
        return x
    halves = settings.layout == "halves"
    a, b = (
        (x[..., :n], x[..., n : 2 * n]) if halves else (x[..., : 2 * n : 2], x[..., 1 : 2 * n : 2])
    )
    angles = positions[:, None] * settings.frequencies.of(n)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, x[..., 2 * n :]], -1)
