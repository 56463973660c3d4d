"""What one rank holds of an optimizer: all of it, or as a `ZeroReplica` part of the state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from agnostic.backend import convert
from agnostic.backend._internal import (
    Array,
    StepFunction,
    backend_of,
    describe_array,
    is_array,
    numpy_dtype,
)
from agnostic.distributed._communicator import Communicator
from agnostic.errors import OptimError
from agnostic.optim import (
    LAMB,
    LARS,
    MARS,
    Accumulate,
    Average,
    Clip,
    Composite,
    ElementwiseRule,
    Groups,
    Lookahead,
    NovoGrad,
    Prodigy,
    Rule,
)
from agnostic.optim._internal import (
    BaseRule,
    Binding,
    Parameters,
    WholeShapes,
    slot_error,
    split_state,
    view,
)
from agnostic.tree import flatten, to_paths
from agnostic.tree._internal import Tree, describe, describe_mismatch


class Replica:
    """All parameters and all state, stepped alike on every rank."""

    def __init__(self, rule: Rule, params: Tree, *, compile: bool) -> None:
        self._binding = Binding(rule, params, compile=compile)
        self.optimizer, self.tree = view(self._binding), self._binding.tree

    def params(self) -> Tree:
        return self._binding.params()

    def set_params(self, params: Tree) -> None:
        self._binding.set_params(params)

    def eval_params(self) -> Tree:
        return self.optimizer.eval_params

    def step(self, grads: Sequence[Array | None], inputs: dict[str, Any]) -> None:
        self._binding.step_leaves(grads, inputs)

    def state(self) -> Tree:
        """A copy of the whole state, laid out as `Rule.init` makes it."""
        return convert(self._binding.state(), self.tree.backend)

    def load_state(self, state: Tree) -> None:
        self._binding.load_state(state)


def first_ranks(communicator: Communicator, tree: Tree) -> Tree:
    """`tree` with the values that its arrays have on rank 0, each on its own device."""
    if communicator.world_size == 1:
        return tree
    arrays = {path: x for path, x in to_paths(tree).items() if is_array(x)}
    first, (leaves, structure) = communicator.broadcast(arrays), flatten(tree)
    for position, path in enumerate(structure.paths()):
        if path in arrays:
            backend = backend_of(x := leaves[position])
            leaves[position] = backend.asarray(first[path], device=backend.device_of(x))
    return structure.unflatten(leaves)


class _SummingBinding(Binding):
    """Takes its sums over leaves across the ranks too, so that `Clip` sees the whole gradient."""

    def __init__(self, rule: Rule, params: Tree, communicator: Communicator) -> None:
        self._communicator = communicator
        super().__init__(rule, params, donate=True, compile=False)

    def _function(self, skeleton: BaseRule) -> StepFunction:
        function, backend = super()._function(skeleton), self.backend

        def summing(xp: Any, total: Any, *rest: Any) -> Any:
            def everywhere(values: list[Array]) -> Array:
                return backend.wrap(self._communicator.all_reduce(total(values)))

            return function(xp, everywhere, *rest)

        return summing


class ZeroReplica(Replica):
    """Steps a piece of each tensor, or some whole tensors, and then gathers the parameters.

    Where a rank has no part of a tensor it steps a single zero in its place. So every rank has
    every path, and groups, counters and sums over leaves behave as they do in one process.
    """

    def __init__(
        self, rule: Rule, params: Tree, communicator: Communicator, *, compile: bool
    ) -> None:
        parts = [x for x in rule._walk() if type(x) is not Prodigy]  # which needs only sums
        if whole := [x for x in parts if x._across_leaves or None in x._inputs().values()]:
            raise OptimError(
                f"{type(whole[0]).__name__} works on all parameters at once, so its state cannot "
                "be sharded. Use shard_state=False."
            )
        self._communicator, self.tree = communicator, Parameters(rule, params)
        self.tree.introduce(self.tree.rule)  # on every rank, and with whole shapes
        backend = self._backend = self.tree.backend
        self._devices = [backend.device_of(p) for p in self.tree.arrays]
        self._cuts = _treats_entries_alike(rule)
        sizes = [math.prod(shape) for shape, _ in self.tree.expected]
        self._spans = (_cut if self._cuts else _dealt)(sizes, communicator.world_size)
        self._own = self._spans[communicator.rank]
        pieces = self._take(params)
        cut = {path: tuple(getattr(x, "shape", ())) for path, x in to_paths(pieces).items()}
        shapes = WholeShapes(self.tree.shapes, {path: cut[path] for path in self.tree.shapes})
        rule = rule._for_shapes(shapes)
        if any(isinstance(part, (Clip, Prodigy)) for part in rule._walk()):
            self._binding = _SummingBinding(rule, pieces, communicator)
        else:
            self._binding = Binding(rule, pieces, donate=True, compile=compile)
        self.optimizer, self._binding.tree.shapes = view(self._binding), shapes

    def params(self) -> Tree:
        return self.tree.rebuild(self._whole)

    def set_params(self, params: Tree) -> None:
        given = Parameters(self.optimizer.rule, params)
        if mismatch := describe_mismatch(self.tree.all_paths, given.all_paths):
            raise OptimError(f"The new parameters must have the old ones' paths: {mismatch}.")
        for path, p, old in zip(given.paths, given.arrays, self._whole, strict=True):
            if not self._backend.owns(p) or describe_array(p) != describe_array(old):
                raise OptimError(
                    f"The parameter at {describe(path)} must stay a {self._backend.name} array of "
                    f"{describe_array(old)}, but it is {describe_array(p)}. Make a new optimizer."
                )
        self._binding.set_params(self._take(params))

    def eval_params(self) -> Tree:
        return self.tree.rebuild(self._gathered(self.optimizer.eval_params))

    def step(self, grads: Sequence[Array | None], inputs: dict[str, Any]) -> None:
        pieces = [None if g is None else self._piece(at, g) for at, g in enumerate(grads)]
        self._binding.step_leaves(pieces, inputs)
        self._whole = self._gathered(self._binding.params())

    def state(self) -> Tree:
        parts, leaves = self._communicator.all_gather(self._binding.state()), {}
        for at, (path, (shape, _)) in enumerate(
            zip(self.tree.paths, self.tree.expected, strict=True)
        ):
            holders = [
                part["leaves"][path]
                for part, spans in zip(parts, self._spans, strict=True)
                if spans[at] is not None
            ]
            leaves[path] = {
                name: np.concatenate([slots[name] for slots in holders]).reshape(shape)
                if self._cuts and x.ndim
                else x
                for name, x in holders[0].items()
            }
        state = {"shared": parts[0]["shared"], "leaves": leaves}
        return convert(state, self._backend, device=self._devices[0])

    def load_state(self, state: Tree) -> None:
        states, shared = split_state(self.optimizer.rule, self.tree, state)
        leaves = self._binding.state()["leaves"]
        for at, (path, slots) in enumerate(zip(self.tree.paths, states, strict=True)):
            if self._own[at] is not None:
                leaves[path] = {
                    name: self._slot(at, name, x, leaves[path].get(name))
                    for name, x in slots.items()
                }
        self._binding.load_state({"shared": shared, "leaves": leaves})

    def _slot(self, at: int, name: str, x: Array, current: Array | None) -> Array:
        """This rank's part of a saved slot."""
        if not self._cuts or current is None or not len(current.shape):
            return x
        shape = self.tree.expected[at][0]
        if not is_array(x) or tuple(x.shape) != shape:
            raise slot_error(describe(self.tree.paths[at]), name, f"of shape {list(shape)}", x)
        return backend_of(x).to_host(x).reshape(-1)[self._own[at]]

    def _take(self, params: Tree) -> Tree:
        """Keep a copy of `params`, and return the tree of this rank's pieces of it."""
        backend, tree = self._backend, self.tree

        def copied(x: Any) -> Any:
            if not backend.owns(x):
                return x
            return backend.unwrap(backend.asarray(backend.stop_gradient(backend.wrap(x))))

        by_path = to_paths(params)
        tree.frame = [copied(by_path[path]) for path in tree.all_paths]
        self._whole = [tree.frame[position] for position in tree.positions]
        tree.release()
        return tree.rebuild([copied(self._piece(*pair)) for pair in enumerate(self._whole)])

    def _piece(self, at: int, x: Array) -> Array:
        backend, span = self._backend, self._own[at]
        if span is None:
            shape = (1,) * (1 if self._cuts else len(x.shape))
            return backend.asarray(np.zeros(shape), x.dtype, self._devices[at])
        if not self._cuts:
            return x
        return backend.unwrap(backend.xp.reshape(backend.wrap(x), (-1,))[span])

    def _gathered(self, pieces: Tree) -> list[Array]:
        """Whole tensors from the pieces of all ranks."""
        backend, by_path = self._backend, to_paths(pieces)
        whole = [np.empty(shape, numpy_dtype(dtype)) for shape, dtype in self.tree.expected]
        places = [
            [(at, whole[at].reshape(-1)[x].view(np.uint8)) for at, x in enumerate(spans) if x]
            for spans in self._spans
        ]
        ends = [np.cumsum([0, *[place.size for _, place in own]]) for own in places]
        mine, rank = np.empty(max(x[-1] for x in ends), np.uint8), self._communicator.rank
        for (at, place), start in zip(places[rank], ends[rank], strict=False):
            piece = np.ascontiguousarray(backend.to_host(by_path[self.tree.paths[at]]))
            mine[start : start + place.size] = piece.reshape(-1).view(np.uint8)
        mine[ends[rank][-1] :] = 0
        for row, own, starts in zip(self._communicator._gather(mine), places, ends, strict=True):
            for (_, place), start in zip(own, starts, strict=False):
                place[:] = row[start : start + place.size]
        return [
            backend.from_host(x, device, copy=False)
            for x, device in zip(whole, self._devices, strict=True)
        ]


def _treats_entries_alike(rule: Rule) -> bool:
    """Whether tensors may be cut anywhere. A user's rule might read a norm or a shape."""
    return all(
        isinstance(part, (ElementwiseRule, Accumulate, Average, Clip, Composite, Groups, Lookahead))
        and type(part).__module__.startswith("agnostic.")
        and not isinstance(part, (LAMB, LARS, MARS, NovoGrad, Prodigy))
        and getattr(part, "tensor_norm", None) is None
        for part in rule._walk()
    )


def _cut(sizes: list[int], ranks: int) -> list[list[slice | None]]:
    """For each rank, its even part of each tensor."""

    def span(size: int, rank: int) -> slice | None:
        start, stop = -(-size * rank // ranks), -(-size * (rank + 1) // ranks)
        return slice(start, stop) if stop > start or rank == 0 else None

    return [[span(size, rank) for size in sizes] for rank in range(ranks)]


def _dealt(sizes: list[int], ranks: int) -> list[list[slice | None]]:
    """For each rank, its whole tensors. The largest go first, each to the rank with the least."""
    spans: list[list[slice | None]] = [[None] * len(sizes) for _ in range(ranks)]
    loads = [0] * ranks
    for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        rank = loads.index(min(loads))
        spans[rank][at] = slice(0, sizes[at])
        loads[rank] += sizes[at]
    return spans
