"""The fused step for JAX: one `jax.jit` program that is donated the parameters and the state."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from agnostic.backend import Backend
from agnostic.backend._arrays import Array
from agnostic.backend._stepper import Stepper, StepSpec
from agnostic.errors import BackendError
from agnostic_trace.fusion._replay import Program, ReplayStepper, Run


class _WrongShape(Exception):
    """Raised while tracing, which is before anything is donated."""


class _JitStepper(ReplayStepper):
    engine = "jax.jit"
    _buffers: list[Array]

    def hold(self, params: list[Array], buffers: list[Array]) -> None:
        self._jax_device, self._kinds = params[0].device, {type(params[0])}
        self.overwrite(params, buffers)

    def overwrite(self, params: list[Array], buffers: list[Array] | None) -> None:
        arrays, seen = [*params, *(self._buffers if buffers is None else buffers)], set()
        for position, x in enumerate(arrays):
            if id(x) in seen:  # one array cannot be donated twice
                arrays[position] = jnp.copy(x)
            seen.add(id(x))
        # A result is always committed to its device, and an uncommitted input would compile twice.
        arrays = jax.device_put(arrays, self._jax_device)
        self._params, self._buffers = arrays[: len(params)], arrays[len(params) :]

    def params(self) -> list[Array]:
        return self._params

    def buffers(self, positions: Sequence[int]) -> list[Array]:
        return [self._buffers[position] for position in positions]

    def build(self, program: Program, grads: list[tuple[tuple[int, ...], str]]) -> Run:
        def step(
            params: list[Array], buffers: list[Array], given: list[Array], numbers: Array
        ) -> Array:
            if [g.shape for g in given] != [shape for shape, _ in grads]:
                raise _WrongShape
            return program(params, buffers, given, numbers)

        jitted = jax.jit(step, donate_argnums=(0, 1))

        def run(given: Sequence[Array], numbers: Array) -> bool:
            if not self._kinds.issuperset(map(type, given)):
                return False
            ours = {*map(id, self._params), *map(id, self._buffers)}
            if not ours.isdisjoint(map(id, given)):  # one array cannot be donated and read too
                given = [jnp.copy(g) if id(g) in ours else g for g in given]
            try:
                self._params, self._buffers = jitted(self._params, self._buffers, given, numbers)
            except _WrongShape:
                return False
            except (RuntimeError, ValueError):
                self.backend._refuse_deleted(given)
                if all(g.device == self._jax_device for g in given):
                    raise
                return False
            return True

        return run


def make_stepper(backend: Backend, spec: StepSpec) -> Stepper:
    if any(isinstance(leaf.p, jax.core.Tracer) for leaf in spec.leaves):
        raise BackendError("the parameters are being traced")
    if any(len(leaf.p.devices()) > 1 for leaf in spec.leaves):
        raise BackendError("the parameters are sharded")
    return _JitStepper(backend, spec)
