"""A user's tree of parameters, checked and put in order, and gradients matched to it."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from agnostic.backend._internal import (
    FLOATING,
    HALF,
    Array,
    adopted,
    backend_of,
    common_backend,
    describe_array,
    device_near,
    dtype_name,
    is_array,
    is_sharded,
    non_parameters,
    placed_like,
)
from agnostic.errors import BackendError, OptimError
from agnostic.optim._base import BaseRule
from agnostic.tree import Structure, flatten
from agnostic.tree._internal import Tree, describe, describe_mismatch, static_paths

RESIDUAL = "residual"
"""The slot for what is lost when a float32 result is rounded into a half-precision parameter."""


class Parameters:
    """The trained leaves of a tree, sorted by path, so that no result depends on a dict's order."""

    def __init__(self, rule: BaseRule, params: Tree) -> None:
        self.frame, self.structure = flatten(params)
        self.all_paths = self.structure.paths()
        position = {path: i for i, path in enumerate(self.all_paths) if self.frame[i] is not None}
        for index in non_parameters(self.frame, self.structure):
            del position[self.all_paths[index]]
        self.shapes = {k: tuple(getattr(self.frame[i], "shape", ())) for k, i in position.items()}
        self.rule = rule = rule._for_shapes(self.shapes)
        """The rule to go on with: it knows which of these parameters each of its groups takes."""
        self.paths = sorted([path for path in position if rule._trains(path)])
        if not self.paths:
            raise OptimError("There are no parameters to train: the tree is empty, or all frozen.")
        self.positions = [position[path] for path in self.paths]
        given = [self.frame[i] for i in self.positions]
        for path, p in zip(self.paths, given, strict=True):
            if not is_array(p) or dtype_name(p.dtype) not in FLOATING:
                raise OptimError(
                    f"Parameters must be real floating-point arrays, but {describe(path)} is "
                    f"{describe_array(p)}. {_remedy(p)}"
                )
        self.backend = common_backend(self.frame, self.structure)
        self.wrapped = self.backend.is_wrapped(given[0])
        # A NumPy scalar goes with any backend.
        given = given if all(map(self.backend.owns, given)) else adopted(self.backend, given)
        self.arrays = [self.backend.wrap(p) for p in given]
        for index, p in zip(self.positions, given, strict=True):
            self.frame[index] = p
        self.expected = [(tuple(p.shape), dtype_name(p.dtype)) for p in self.arrays]

    def introduce(self, rule: BaseRule) -> None:
        """Let `rule` refuse these parameters, or warn about them, before it makes their state."""
        rule._check_paths(self.all_paths + static_paths(self.structure))
        rule._check_shapes({path: x[0] for path, x in zip(self.paths, self.expected, strict=True)})

    def take(self, *, donate: bool) -> list[Array]:
        """Replace the arrays by ones that are ours to write. Returns the trained ones."""
        backend, seen = self.backend, set()
        for position, x in enumerate(self.frame):
            if backend.owns(x):
                # Two paths are two parameters, even if they were given one array.
                anew = not donate or id(x) in seen
                seen.add(id(x))
                backend._refuse_deleted(x)
                value = backend.stop_gradient(backend.wrap(x))
                self.frame[position] = backend.unwrap(backend.asarray(value, copy=anew))
        return [backend.wrap(self.frame[position]) for position in self.positions]

    def joined(self, arrays: list[Array]) -> list[Array]:
        """`arrays`, of which those that are tied to no device are replicated on the others' mesh.

        The framework would put them there in the first step that they share.
        """
        meshed = next(filter(is_sharded, arrays), None)
        if meshed is None:
            return arrays
        pinned = [is_sharded(x) or device_near(x) is not None for x in arrays]
        whole = placed_like(np.zeros((), "float32"), meshed)
        return [
            x if tied else placed_like(x, whole) for x, tied in zip(arrays, pinned, strict=True)
        ]

    def check(self, params: Sequence[Array]) -> None:
        """Refuse values for `paths` that are not of the kind that this tree was made with."""
        for path, p, (shape, dtype) in zip(self.paths, params, self.expected, strict=True):
            if not self.backend.owns(p) or (tuple(p.shape), dtype_name(p.dtype)) != (shape, dtype):
                raise OptimError(
                    f"The optimizer was made for {dtype}{list(shape)} {self.backend.name} values "
                    f"at {describe(path)}, but that parameter is now {describe_array(p)}. "
                    "Make a new optimizer for it."
                )

    def only(self, index: int) -> Parameters:
        """A view that checks one of `paths`, and its gradient."""
        view = copy.copy(self)
        view.paths, view.expected = [self.paths[index]], [self.expected[index]]
        return view

    def release(self) -> list[Any]:
        """Let go of the trained arrays, which a stepper now holds. Returns the other leaves."""
        self.arrays = []
        for position in self.positions:
            self.frame[position] = None
        return self.frame

    def returned(self, x: Array) -> Array:
        """A result for the user: wrapped only if the parameters were."""
        return x if self.wrapped else self.backend.unwrap(x)

    def rebuild(self, arrays: Sequence[Array]) -> Tree:
        """The user's tree with `arrays` for its trained leaves."""
        leaves = list(self.frame)
        for position, array in zip(self.positions, arrays, strict=True):
            leaves[position] = array
        return self.structure.unflatten(leaves)

    def gradients(self, grads: Tree) -> list[Array | None]:
        """The wrapped gradient of each trained leaf. `grads` may also be a dict by path."""
        leaves, _, positions = self.locate(grads)
        return self.checked([leaves[position] for position in positions])

    def locate(self, grads: Tree) -> tuple[list[Any], Structure, list[int]]:
        """The leaves and structure of `grads`, and the position of each of `paths` among them."""
        found, structure = flatten(grads)
        paths = structure.paths()
        if paths == self.all_paths:
            return found, structure, self.positions
        flat = isinstance(grads, dict) and all(child.kind is None for child in structure.children)
        if flat and set(grads) == set(self.all_paths):
            paths = list(grads)
        elif mismatch := describe_mismatch(self.all_paths, paths):
            raise OptimError(
                f"The gradients must have the paths of the parameters: {mismatch}. "
                "Give None for a parameter that has no gradient."
            )
        position = {path: index for index, path in enumerate(paths)}
        return found, structure, [position[path] for path in self.paths]

    def checked(self, grads: Sequence[Any]) -> list[Array | None]:
        """One gradient for each of `paths`, checked against its parameter and wrapped."""
        return [
            None if g is None else self._checked(path, g, *expected)
            for path, g, expected in zip(self.paths, grads, self.expected, strict=True)
        ]

    def validate(self, params: Sequence[Array], grads: Sequence[Any]) -> list[Array | None]:
        """`checked` gradients, unwrapped, if each is on the device of its parameter."""
        backend = self.backend
        self.check(params)
        ready: list[Array | None] = []
        for path, p, g in zip(self.paths, params, self.checked(grads), strict=True):
            if g is not None and backend._sharding(p) is not None:
                g = backend._resharded(g, p)
            elif g is not None and backend._sharding(g) is not None and device_near(p) is not None:
                raise OptimError(
                    f"The gradient at {describe(path)} is on a mesh, but its parameter is not. "
                    "Put the parameters on that mesh before you bind them, sharded or replicated."
                )
            elif g is not None and backend.device_of(g) != backend.device_of(p):
                raise OptimError(
                    f"The parameter at {describe(path)} is on {backend.device_of(p)}, but its "
                    f"gradient is on {backend.device_of(g)}. Move one with be.asarray(x, device=)."
                )
            ready.append(None if g is None else backend.unwrap(g))
        return ready

    def _checked(self, path: str, g: Any, shape: tuple[int, ...], dtype: str) -> Array:
        if hasattr(type(g), "todense"):  # a sparse array of SciPy, CuPy or JAX
            g = g.toarray() if hasattr(g, "toarray") else g.todense()
        if self.backend.owns(g):
            g = self.backend.wrap(g)
            allowed = (dtype, "float32") if dtype in HALF else (dtype,)
            if _fits(tuple(g.shape), shape) and dtype_name(g.dtype) in allowed:
                return g
        elif is_array(g):
            raise BackendError(
                f"The parameter at {describe(path)} is a {self.backend.name} array, but its "
                f"gradient is a {backend_of(g).name} array. "
                f"Use ag.convert(grads, {self.backend.name!r})."
            )
        raise OptimError(
            f"The gradient at {describe(path)} must be {dtype}{list(shape)}, like its parameter, "
            f"but it is {describe_array(g)}. Pass the gradient of these parameters, or None."
        )


def _fits(shape: tuple[int | None, ...], expected: tuple[int, ...]) -> bool:
    """Whether the shapes agree. A size that is unknown while tracing agrees with any."""
    if None not in shape or len(shape) != len(expected):
        return shape == expected
    return all(size in (None, wanted) for size, wanted in zip(shape, expected, strict=True))


def _remedy(p: Any) -> str:
    if is_array(p) and dtype_name(p.dtype).startswith("complex"):
        return "Complex values are not supported: train the real and imaginary parts as two arrays."
    if callable(p) or isinstance(p, Iterator):
        return (
            "For a framework's model, use its adapter's drop-in optimizer, or its "
            "trainable(model, loss) with the learner."
        )
    return (
        "Convert it with be.asarray(value, dtype='float32'), or freeze it with Groups. Of a "
        "TrainState, pass only its params."
    )


def kept_sharding(new: Any, old: Any) -> Any:
    """`new`, which takes the place of the leaf `old`, placed like that if either is sharded."""
    alike = is_array(new) and is_array(old) and tuple(new.shape) == tuple(old.shape)
    moves = alike and (is_sharded(old) or is_sharded(new))
    return backend_of(old).wrap(placed_like(new, old, copy=False)) if moves else new
