"""Keys and draws: identical bits on every backend, and normal draws to a few last places."""

from typing import Any

import numpy as np

import agnostic as ag
from agnostic.extend import Array
from agnostic.random._internal import blocks, threefry
from agnostic_conformance._case import DTYPES, Case, CaseContext, generator, rounded

_ONLY_INTEGERS = DTYPES[:1]
_SEEDS = (0, 2**31, 2**64 - 1)

# The inputs of Random123's known answers for Threefry-2x32 with 20 rounds.
_KEYS = np.array([[0, 0], [0xFFFFFFFF, 0xFFFFFFFF], [0x13198A2E, 0x03707344]], np.uint32)
_COUNTERS = np.array([[0, 0], [0xFFFFFFFF, 0xFFFFFFFF], [0x243F6A88, 0x85A308D3]], np.uint32)


def _blocks(context: CaseContext, keys: np.ndarray, counters: np.ndarray) -> list[Any]:
    backend = context.backend
    run = context.function(
        lambda key, x: {"primitive": blocks(backend, key, x), "twin": threefry(backend.xp, key, x)}
    )
    return [run(*context.place(pair)) for pair in zip(keys, counters, strict=True)]


def _keys(context: CaseContext, seeds: tuple[int, ...]) -> list[Array]:
    return [ag.random.key(seed, context.backend, device=context.device) for seed in seeds]


def _folds(
    context: CaseContext, seeds: tuple[int, ...], parts: dict[str, Any], index: int
) -> list[Any]:
    def fold(key: Array, array: Array) -> dict[str, Array]:
        folded = {name: ag.random.fold(key, *each) for name, each in parts.items()}
        return {"key": key, "array": ag.random.fold(key, array), **folded}

    run, array = context.function(fold), context.place(np.array(index, np.int32))
    return [run(key, array) for key in _keys(context, seeds)]


def _draws(context: CaseContext, seeds: tuple[int, ...], kind: str, shape: Any) -> list[Any]:
    dtype = [context.dtype] if kind in ("uniform", "normal") else []
    run = context.function(lambda key: {kind: getattr(ag.random, kind)(key, shape, *dtype)})
    return [run(key) for key in _keys(context, seeds)]


def _draw_case(name: str, shape: Any, tolerance: float = 0, **options: Any) -> Case:
    given = {"seeds": _SEEDS, "kind": name.partition("-")[0], "shape": shape}
    return Case(f"random/{name}", _draws, given, tolerance, **options)


def _integers(context: CaseContext, seed: int, **arrays: np.ndarray) -> list[Any]:
    def draw(key: Array, arrays: dict[str, Array]) -> dict[str, Array]:
        return {
            "randint": ag.random.randint(key, 21, -(10**9), 2 * 10**9),
            "randint-array": ag.random.randint(key, 21, 0, arrays["high"]),
            "bernoulli": ag.random.bernoulli(key, 0.3, 21),
            "bernoulli-array": ag.random.bernoulli(key, arrays["p"]),
            "categorical": ag.random.categorical(key, arrays["logits"], shape=7),
        }

    return [context.function(draw)(*_keys(context, (seed,)), context.place(arrays))]


def _truncated(context: CaseContext, seed: int, lower: np.ndarray, upper: np.ndarray) -> list[Any]:
    def draw(key: Array, lower: Array, upper: Array) -> dict[str, Array]:
        shape = 3, lower.shape[0]
        drawn = ag.random.truncated_normal(key, lower, upper, shape, context.dtype)
        return {"truncated_normal": drawn}

    return [context.function(draw)(*_keys(context, (seed,)), *context.place([lower, upper]))]


_PARAMETERS = {
    "high": 7 ** (np.arange(21, dtype=np.int32) % 12),
    "p": rounded(np.linspace(0, 1, 21)),
    "logits": rounded([0.5, -0.25, 0]),
}
_BOUNDS = {
    "lower": rounded([-2, -np.inf, 0, -0.125, 0.5, 12, -np.inf]),
    "upper": rounded([2, np.inf, np.inf, 0.25, 1, 13, -6]),
}
_PARTS = {"name": ("noise",), "path": ("rows", 3, -1), "wide": (2**40,), "text": ("é",)}
_WORDS = generator(0).randint(-(2**31), 2**31, (3, 2, 19), np.int64).astype(np.int32)

CASES = [
    Case(
        "random/known-answers",
        _blocks,
        {"keys": _KEYS.view(np.int32), "counters": _COUNTERS.view(np.int32)[:, :, None]},
        0,
        _ONLY_INTEGERS,
    ),
    Case("random/blocks", _blocks, {"keys": _WORDS[..., 0], "counters": _WORDS}, 0, _ONLY_INTEGERS),
    Case("random/fold", _folds, {"seeds": _SEEDS, "parts": _PARTS, "index": 7}, 0, _ONLY_INTEGERS),
    _draw_case("bits", (3, 7), dtypes=_ONLY_INTEGERS, quick=True),
    _draw_case("permutation", 21, dtypes=_ONLY_INTEGERS),
    *[_draw_case(f"uniform-{dtype}", (3, 7), dtypes=(dtype,)) for dtype in DTYPES],
    _draw_case("normal", (3, 7), 2e-6, quick=True),
    Case("random/integers", _integers, {"seed": 5, **_PARAMETERS}, 0, _ONLY_INTEGERS),
    Case("random/truncated-normal", _truncated, {"seed": 5, **_BOUNDS}, 2e-6, modes=("compiled",)),
]
