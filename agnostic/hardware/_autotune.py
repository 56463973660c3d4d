"""Copies of a bound optimizer, to move it or to time it without changing the run."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from agnostic.backend import Backend, convert, get_backend
from agnostic.backend._internal import Array, Namespace, Slots
from agnostic.errors import BackendError
from agnostic.hardware._meter import Meter, device_of, measured, wait
from agnostic.optim import SGD, ElementwiseRule, Rule
from agnostic.optim._internal import Binding, needs_no_gradients
from agnostic.tree import flatten


def find_device(backend: Backend, wanted: str) -> tuple[Backend, str]:
    """The backend and device that `wanted`, such as ``"gpu"``, means for arrays of `backend`."""
    kind = wanted.partition(":")[0]
    try:
        if backend.counterpart and not any(x.startswith(kind) for x in backend.devices()):
            backend = get_backend(backend.counterpart)
        return backend, backend.resolve_device(wanted)
    except BackendError as error:
        raise BackendError(f"The optimizer cannot move to {wanted!r}. {error}") from error


def copy_of(binding: Binding, backend: Backend, device: str, *, compile: bool) -> Binding:
    """An optimizer that would go on as `binding` does, and shares no memory with it."""
    with binding.lock:
        params = convert(binding.params(), backend, device=device)
        copy = Binding(binding.rule, params, donate=True, compile=compile)
        copy.load_state(binding.state())
    wait(copy)  # a device that works asynchronously reports a failure only now
    return copy


def move(binding: Binding, wanted: str) -> None:
    """Put `binding` on another device. The old arrays are let go only once the new are whole."""
    backend, device = find_device(binding.backend, wanted)
    with binding.lock:
        if (backend, device) == (binding.backend, origin := device_of(binding)):
            return
        try:
            copy = copy_of(binding, backend, device, compile=binding._compile)
        except Exception as error:  # each framework has its own error for running out of memory
            # Its traceback would keep the half-made copy alive on the device.
            reason = f"{type(error).__name__}: {error}"
        else:
            return binding.adopt(copy)
    raise BackendError(
        f"The optimizer could not be moved to {device}, and is still whole on {origin} ({reason}). "
        "If memory ran out, free some, or shrink the state with EdgeOptimizer.reduce_precision."
    )


SECONDS = 0.04
"""About how long each choice is timed for."""
LEAST_STEPS = 3
GAIN = 0.97
"""A choice must take at most this share of the time of an earlier one, or noise would decide."""


class Autotuner:
    """A copy of `binding`, with gradients to step it by."""

    def __init__(self, binding: Binding, *, compile: bool) -> None:
        self.binding = copy_of(binding, binding.backend, device_of(binding), compile=compile)
        self._grads = self._gradients(0.01)

    def _gradients(self, size: float) -> list[Array]:
        backend, xp = self.binding.backend, self.binding.backend.xp
        arrays = [backend.wrap(p) for p in self.binding._stepper.params()]
        waves = [xp.sin(1 + xp.astype(p, xp.float32)) for p in arrays]
        return [
            backend.unwrap(xp.astype(size * x, p.dtype)) for x, p in zip(waves, arrays, strict=True)
        ]

    def timed(self) -> Meter:
        """Samples of a few steps."""
        return timed(self.binding, self._grads)

    def outcome(self) -> list[bytes]:
        """The bits of everything, after steps with small and large gradients."""
        for size in (1e-3, 1.0, 100.0):
            self.binding.step_leaves(self._gradients(size), {})
        backend = self.binding.backend
        leaves, _ = flatten([self.binding.params(), self.binding.state()])
        return [backend.to_numpy(x).tobytes() for x in leaves if backend.owns(x)]


def timed(binding: Binding, grads: list[Array], seconds: float = SECONDS) -> Meter:
    """Samples of steps of `binding` with `grads`, after one that is not timed."""
    meter = Meter()
    binding.step_leaves(grads, {})
    end = time.perf_counter() + seconds
    while len(meter.samples) < LEAST_STEPS or time.perf_counter() < end:
        meter.samples.append(measured(binding, lambda: binding.step_leaves(grads, {})))
    meter.cost = binding._stepper._cost()
    return meter


def can_time(binding: Binding) -> bool:
    """A second-order rule cannot step without the loss function."""
    return not needs_no_gradients(binding.rule)


def optimize(binding: Binding, *, cpu_time: bool) -> None:
    """Give `binding` the path and the tuning with the least time, or CPU time, for a step."""

    def expense(trial: Autotuner) -> float:
        meter = trial.timed()
        return (meter.mean("cpu_seconds") if cpu_time else meter.seconds()) or 0.0

    if not can_time(binding):
        return
    with binding.lock:
        if not binding._compile:  # else it is fused already, or cannot be
            _fuse_if_better(binding, expense)
        if tunings := binding._stepper._tunings():
            trial, best, least = Autotuner(binding, compile=True), tunings[0], float("inf")
            # Idle threads spin for a while, which would be charged to a choice with fewer.
            for tuning in sorted(tunings, key=lambda x: x.threads) if cpu_time else tunings:
                trial.binding.tune(tuning)
                if (spent := expense(trial)) < GAIN * least:
                    best, least = tuning, spent
            binding.tune(best)


def _fuse_if_better(binding: Binding, expense: Callable[[Autotuner], float]) -> None:
    """Paths may round differently, so this happens only if a trial gives the same bits."""
    fused = Autotuner(binding, compile=True)
    cost = fused.binding._stepper._cost()
    # Each path sums in its own order, so sums that agree in a trial do so by chance.
    if cost is None or cost.passes > 1:
        return
    plain = Autotuner(binding, compile=False)
    if fused.outcome() == plain.outcome() and expense(fused) < GAIN * expense(plain):
        del fused, plain
        binding.adopt(copy_of(binding, binding.backend, device_of(binding), compile=True))


STREAMED = 1 << 25
"""Elements in each of the streaming loop's two arrays, which is more than caches hold."""
COMPUTED = 1 << 23
PEAK_SECONDS = 0.15


class Peaks(NamedTuple):
    """For each second, in float32. They are `None` where the backend fuses nothing."""

    bytes: float | None
    operations: float | None


@dataclass(frozen=True)
class _Arithmetic(ElementwiseRule):
    """Independent chains of products and sums, enough to keep every arithmetic unit busy."""

    def update_leaf(
        self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array
    ) -> tuple[Array, Slots]:
        chains = [p + offset for offset in range(1, 11)]
        for _ in range(8):
            chains = [x * g + g for x in chains]
        return sum(chains[1:], chains[0]), {}


@cache
def peaks(backend: Backend, device: str) -> Peaks:
    """The peaks of `device`. Measuring them takes about a second, once."""
    room = (backend.memory_info(device).free or 32 * STREAMED) // 32
    moved = _rates(SGD(), backend, device, min(STREAMED, room))
    computed = _rates(_Arithmetic(), backend, device, min(COMPUTED, room))
    return Peaks(moved.bytes, computed.operations)


def _rates(rule: Rule, backend: Backend, device: str, size: int) -> Peaks:
    p, g = (backend.asarray(np.full(size, 0.5, "float32"), device=device, copy=False) for _ in "pg")
    meter = timed(Binding(rule, p, donate=True), [g], PEAK_SECONDS)
    if meter.cost is None:
        return Peaks(None, None)
    seconds = min(sample.seconds for sample in meter.samples)
    return Peaks(meter.cost.bytes / seconds, meter.cost.operations / seconds)
