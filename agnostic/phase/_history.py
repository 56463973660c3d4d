"""`History`: a predictor's state on its device, and the few numbers that are read from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from agnostic.backend import Backend
from agnostic.backend._internal import (
    FLOATING,
    Array,
    Leaf,
    Slots,
    describe_array,
    dtype_name,
    is_array,
)
from agnostic.optim._internal import Binding
from agnostic.phase._predictor import Predictor
from agnostic.phase._shapes import Gradients, Shapes, fields, unfit
from agnostic.tree import map as tree_map
from agnostic.tree._internal import Tree, describe, extend


class History:
    """Nothing is allocated until the first gradient, which decides between float32 and float64."""

    def __init__(
        self, backend: Backend, device: str, shapes: Shapes, predictor: Predictor, compile: bool
    ) -> None:
        self._backend, self._device, self._shapes = backend, device, shapes
        self._predictor, self._compile = predictor, compile
        self._paths = {name: extend("", name) for name in shapes}
        self._predict: Callable[..., Iterator[Array]] = self._predicted
        if compile and backend.compiles_to_kernels:
            compiled = backend.compile(lambda *inputs: list(self._predicted(*inputs)))
            self._predict = lambda *inputs: iter(compiled(*inputs))
        self.clear()

    def clear(self) -> None:
        """Forget every gradient."""
        self._prediction: Gradients = {}
        self._hold(None, "float32", {})

    def _hold(self, binding: Binding | None, dtype: str, latest: dict[str, str]) -> None:
        self._binding, self._dtype = binding, dtype
        self._latest = latest
        """The dtype of each of the latest gradients that was not `None`."""
        self._stale = True
        self._read: dict[str, float] = {}

    # Gradients

    def record(self, grads: Gradients, **inputs: Any) -> None:
        """Take in checked gradients with the predictor's `inputs`, reading nothing back."""
        backend, binding, dtype = self._backend, self._binding, self._dtype
        latest = {name: dtype_name(g.dtype) for name, g in grads.items() if g is not None}
        # NumPy would warn of the very values that the predictor is about to refuse.
        with np.errstate(all="ignore"):
            if binding is None:
                dtype = "float64" if "float64" in latest.values() else "float32"
                binding = self._bound(dtype)
            given = dict.fromkeys(binding.tree.paths)
            for name, own in latest.items():
                g = grads[name] if own == dtype else backend.asarray(grads[name], dtype)
                given[self._paths[name]] = backend.unwrap(g)
            binding.step_leaves(list(given.values()), inputs)
        self._hold(binding, dtype, latest)

    def predict(self, elapsed: int) -> Gradients:
        """The gradients `elapsed` steps after the latest, as the framework's own arrays."""
        if self._stale or self._predictor.reads:
            found = self._predict(*self._inputs(elapsed), tuple(self._latest.values()))
            # Each array takes the old one's place as it is made, so the next can have that memory.
            # Fresh pages would cost several times as much as the arithmetic.
            for name in self._shapes:
                given = name in self._latest
                self._prediction[name] = self._handed_out(next(found)) if given else None
            self._stale = False
        return dict(self._prediction)

    def _inputs(self, elapsed: int) -> tuple[list[list[Array]], Slots, Array]:
        binding, reads = self._binding, self._predictor.reads
        assert binding is not None
        estimates, leaves = binding.params(), binding.state()["leaves"] if reads else {}
        tensors = [
            [estimates[name], *[leaves[self._paths[name]][slot] for slot in reads]]
            for name in self._latest
        ]
        shared = {name: binding.shared_slot(name) for name in self._predictor.reads_shared}
        steps = self._backend.asarray(elapsed, self._dtype, self._device) if reads else None
        return tensors, shared, steps

    def _predicted(
        self, tensors: list[list[Array]], shared: Slots, elapsed: Array, dtypes: tuple[str, ...]
    ) -> Iterator[Array]:
        backend, wrap, reads = self._backend, self._backend.wrap, self._predictor.reads
        leaves = [
            Leaf("", wrap(p), None, dict(zip(reads, map(wrap, slots), strict=True)))
            for p, *slots in tensors
        ]
        shared = {name: wrap(x) for name, x in shared.items()}
        steps = None if elapsed is None else wrap(elapsed)
        found = self._predictor.predict(backend.xp, leaves, shared, steps)
        for x, dtype in zip(found, dtypes, strict=True):
            yield x if dtype == self._dtype else backend.xp.astype(x, backend.native_dtype(dtype))

    def _handed_out(self, x: Array) -> Array:
        if isinstance(x, (np.ndarray, np.generic)):
            x = np.asarray(x)
            x.flags.writeable = False  # the next predicted step may be given the same array
        return self._backend.unwrap(x)

    def _bound(self, dtype: str) -> Binding:
        zeros = {
            name: self._backend.asarray(np.zeros(shape, dtype), device=self._device)
            for name, shape in self._shapes.items()
        }
        return Binding(self._predictor, zeros, donate=True, compile=self._compile)

    # Measures

    def read(self, name: str) -> float:
        """A shared slot, read from the device at most once for each gradient."""
        if name not in self._read:
            binding, to_host = self._binding, self._backend.to_host
            self._read[name] = 0 if binding is None else to_host(binding.shared_slot(name)).item()
        return self._read[name]

    def error(self) -> float | None:
        """The relative error of recent predictions, once there is one to tell."""
        size = self.read("squared_size")
        return math.sqrt(self.read("squared_error") / size) if size > 0 else None

    # Saving

    def state(self) -> Tree:
        """A copy of everything, keyed by the parameters' names."""
        return tree_map(self._copied, self._binding and self._view(self._binding, self._latest))

    def _copied(self, x: Any) -> Any:
        if not is_array(x):
            return x
        return self._backend.unwrap(self._backend.asarray(x, device=self._device))

    def _view(self, binding: Binding, latest: dict[str, str]) -> Tree:
        estimates, state = binding.params(), binding.state()
        tensors = {
            name: {"estimate": estimates[name], **state["leaves"][path]}
            for name, path in self._paths.items()
        }
        return {"tensors": tensors, "shared": state["shared"], "dtypes": dict(latest)}

    def load(self, saved: Tree) -> None:
        """Load a copy of what `state` gave, on any backend. An error changes nothing."""
        if saved is None:
            return self.clear()
        tensors, shared, dtypes = fields("the history", saved, ("tensors", "shared", "dtypes"))
        (trust, *_) = fields("the measures", shared, self._predictor._shared_slots())
        dtype = "float64" if describe_array(trust) == "float64[]" else "float32"
        binding = self._bound(dtype)
        fresh = self._view(binding, {})
        self._check("the measures", shared, fresh["shared"])
        found = fields("the parameters", tensors, self._shapes)
        for name, slots in zip(self._shapes, found, strict=True):
            self._check(f"the history of {describe(name)}", slots, fresh["tensors"][name])
        known = isinstance(dtypes, Mapping) and dtypes and dtypes.keys() <= self._shapes.keys()
        if not known or not all(isinstance(x, str) and x in FLOATING for x in dtypes.values()):
            raise unfit(f"the dtypes must be floating-point ones by name, not {dtypes!r}")

        leaves = {path: dict(tensors[name]) for name, path in self._paths.items()}
        estimates = {name: leaves[path].pop("estimate") for name, path in self._paths.items()}
        binding.set_params(tree_map(self._copied, estimates))
        binding.load_state({"shared": shared, "leaves": leaves})
        self._hold(binding, dtype, {name: dtypes[name] for name in self._shapes if name in dtypes})

    def _check(self, what: str, saved: Any, fresh: Slots) -> None:
        for name, x in zip(fresh, fields(what, saved, fresh), strict=True):
            wanted = describe_array(fresh[name])
            if describe_array(x) != wanted:
                raise unfit(f"{name!r} in {what} must be {wanted}, not {describe_array(x)}")
            if not np.isfinite(self._backend.to_numpy(x)).all():
                raise unfit(f"{name!r} in {what} is not finite")
