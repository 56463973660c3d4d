"""The fused step for JAX: one `jax.jit` program that is donated the parameters and the state."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain, starmap
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import is_sharded, uninterrupted
from agnostic.errors import BackendError
from agnostic.extend import Array, Stepper, StepSpec
from agnostic_jax._jit import compiler_options
from agnostic_jax._mesh_steps import in_auto
from agnostic_jax._shards import assembled, moved, replicated, shards, slot_like
from agnostic_trace.fusion import Misfit, Program, ReplayStepper, Run


class _JitStepper(ReplayStepper):
    engine = "jax.jit"
    index_dtype = "uint32"
    _form: Any = attrgetter("__class__", "committed", "aval.weak_type")

    def hold(self, params: list[Array], buffers: list[Array]) -> None:
        self._homes = self._homes_of(params, buffers)
        self._held: list[tuple[list[Array], list[Array]]] = []
        """One pair, of the parameters and the buffers, which the programs replace."""
        self.overwrite(params, buffers)

    def _homes_of(self, params: list[Array], buffers: list[Array]) -> Any:
        """Where these arrays stay for good, as `jax.device_put` takes it."""
        return params[0].device

    def overwrite(self, params: list[Array], buffers: list[Array] | None) -> None:
        arrays, seen = [*params, *(self._held[0][1] if buffers is None else buffers)], set()
        for position, x in enumerate(arrays):
            if id(x) in seen:  # one array cannot be donated twice
                arrays[position] = jnp.copy(x)
            seen.add(id(x))
        # A result is always committed to its device, and an uncommitted input would compile twice.
        arrays = jax.device_put(arrays, self._homes)
        self._held[:] = [(arrays[: len(params)], arrays[len(params) :])]

    def _discard(self, params: list[Array]) -> None:
        for p in params:
            p.delete()

    def params(self) -> list[Array]:
        return self._held[0][0]

    def buffers(self, positions: Sequence[int]) -> list[Array]:
        return [self._held[0][1][position] for position in positions]

    @staticmethod
    def dynamic_slice(x: Array, start: Array, count: int) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, start, count, allow_negative_indices=False)

    def _jitted(self, step: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        # Not `jit`, whose Python frame would let an interrupt come between the call and the store.
        return jax.jit(step, donate_argnums=(0, 1), compiler_options=compiler_options(), **options)

    def _reaches(self) -> Callable[[Array], bool]:
        """Tells whether a program can take a gradient from where it is."""
        device = self._homes
        return lambda g: g.device == device

    def build(self, program: Program, grads: list[tuple[tuple[int, ...], str]]) -> Run:
        def step(params: list[Array], buffers: list[Array], given: Any, *others: Any) -> Array:
            if [g.shape for g in given] != [shape for shape, _ in grads]:
                raise Misfit  # while tracing, which is before anything is donated
            return program(params, buffers, given, *others)

        jitted, form_of, reaches = self._jitted(step), self._form, self._reaches()
        backend, held, offsets = self.backend, self._held, self.offsets
        kind = type(self.params()[0])
        seen: set[tuple[Any, ...]] = set()

        def call(given: Sequence[Array], numbers: Array) -> None:
            # After a plain call, an interrupt could come before its results are stored, and the
            # donated arrays are gone. Here the call and the store are one instruction.
            held[:] = starmap(jitted, [(*held[0], given, numbers, offsets)])

        def run(given: Sequence[Array], numbers: Array) -> None:
            # One array cannot be donated and read too.
            if ours := {*map(id, given)}.intersection(map(id, chain(*held[0]))):
                given = [jnp.copy(g) if id(g) in ours else g for g in given]
            try:
                forms = tuple(map(form_of, given))
            except AttributeError:
                raise Misfit from None
            try:
                if forms in seen:
                    call(given, numbers)
                elif all(form[0] is kind for form in forms):
                    # JAX makes the first call with each form of arguments in Python.
                    uninterrupted(lambda: call(given, numbers))
                    seen.add(forms)
                else:
                    raise Misfit
            except Misfit:
                raise
            except (RuntimeError, ValueError):
                backend._refuse_deleted(given)
                if all(map(reaches, given)):
                    raise
                raise Misfit from None

        return run


class _MeshStepper(_JitStepper):
    """Small tensors are stacked only with those of their sharding, and block by block."""

    _form = attrgetter("__class__", "committed", "aval.weak_type", "sharding")

    def __init__(self, backend: Backend, spec: StepSpec) -> None:
        self._whole = replicated(spec.leaves[0].p.sharding)
        super().__init__(backend, spec)

    def _homes_of(self, params: list[Array], buffers: list[Array]) -> Any:
        return [x.sharding for x in [*params, *buffers]]

    def local_size(self, p: Array) -> int:
        return math.prod(p.sharding.shard_shape(p.shape))

    def from_host(self, values: np.ndarray) -> Array:
        return jax.make_array_from_callback(values.shape, self._whole, values.__getitem__)

    def stacked(self, parts: list[Array]) -> Array:
        blocks = [{x.block: x.data for x in shards(part)} for part in parts]
        like = slot_like(parts[0], (len(parts), *parts[0].shape))
        return assembled(like, lambda at: np.stack([np.asarray(x[at[1:]]) for x in blocks]))

    def unstacked(self, x: Array, leaf: int | None) -> Sequence[Array]:
        return _unstacker(self._whole if leaf is None else self._homes[leaf])(x)

    def write(self, params: list[Array]) -> None:
        self.overwrite(params, None)

    def step(self, grads: Sequence[Any], hyperparams: Sequence[Any]) -> None:
        given = [moved(x, self._whole) if self.backend.owns(x) else x for x in hyperparams]
        super().step(grads, given)

    def _jitted(self, step: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        count = len(self.params())
        homes = self._homes[:count], self._homes[count:]
        return super()._jitted(in_auto(step, homes), out_shardings=homes, **options)

    def _reaches(self) -> Callable[[Array], bool]:
        mesh = self._whole.mesh
        return lambda g: getattr(g.sharding, "mesh", None) == mesh


@lru_cache(256)
def _unstacker(sharding: Any) -> Callable[[Array], Sequence[Array]]:
    return jax.jit(lambda x: jnp.unstack(x), out_shardings=sharding)


def make_stepper(backend: Backend, spec: StepSpec) -> Stepper:
    if any(isinstance(leaf.p, jax.core.Tracer) for leaf in spec.leaves):
        raise BackendError("the parameters are being traced")
    return (_MeshStepper if is_sharded(spec.leaves[0].p) else _JitStepper)(backend, spec)
