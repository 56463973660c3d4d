"""`PortedModel`: graphs with their weights, on one backend."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnostic import snapshot
from agnostic._internal import printable
from agnostic.backend import Backend, convert, get_backend
from agnostic.backend._internal import (
    Array,
    common_backend,
    describe_array,
    device_near,
    dtype_name,
    is_array,
)
from agnostic.errors import PortError
from agnostic.port._checkpoints._pretrained import matched_weights, save_pretrained
from agnostic.port._findings import refusal
from agnostic.port._graph import _file
from agnostic.port._graph._inputs import arrays_of, by_name, placed, sizes_of
from agnostic.port._graph._interpreter import FUNCTIONS, Functions, Interpreter
from agnostic.port._graph._nodes import DType, Graph, Node, mapped, parts
from agnostic.port._graph._source._module import source
from agnostic.port._model import host
from agnostic.tree import flatten
from agnostic.tree._internal import Tree, describe_all

Weights = dict[str, Array]


@dataclass(frozen=True)
class ExportReport:
    """What an export found. Printing it gives a summary."""

    shapes: dict[str, list[int | str]]
    """For each input, the length of each fixed axis and the name of each free one."""
    conditions: list[str]
    """What the free axes must satisfy."""
    gap: float
    """The largest difference from the source's outputs and buffers, over their largest entry."""
    gradient_gap: float | None
    """The same for gradients, or None if nothing is trained."""
    checked: list[dict[str, list[int]]]
    """The shapes at which the two were compared."""
    notes: list[str]
    """What was left out, or had to be fixed."""

    def __str__(self) -> str:
        lines = []
        for path, shape in self.shapes.items():
            fixed = [f"axis {axis} at {n}" for axis, n in enumerate(shape) if isinstance(n, int)]
            lines.append(f"{path}[{', '.join(map(str, shape))}]")
            lines[-1] += f": fixed {', '.join(fixed)}" if fixed else ""
        if self.conditions:
            shown = legible(self.conditions)
            if len(shown) < len(self.conditions):
                shown.append("and all else in report.conditions" if shown else "report.conditions")
            lines.append(f"It needs {', '.join(shown)}.")
        slopes = "" if self.gradient_gap is None else f" and {self.gradient_gap:.0e} in gradients"
        shapes = f"{len(self.checked)} shape{'s' * (len(self.checked) != 1)}"
        lines.append(
            f"Largest gap from the source, at {shapes}: {self.gap:.0e} in outputs{slopes}."
        )
        return "\n".join(map(printable, [*lines, *self.notes]))


def legible(conditions: list[str]) -> list[str]:
    """The few that a report prints."""
    return [x for x in conditions if len(x) <= 50][:4]


class PortedModel:
    """A model as data, which runs and trains on any backend.

    An adapter's `export_model` makes one, and `load_model` reads one. Call it as the source was
    called, for evaluation; `apply` is the pure form, with both modes.
    """

    framework: str
    """The backend of the framework that it came from."""
    frozen: tuple[str, ...]
    """The entries of `buffers` that are parameters in the source, which it does not train."""
    ties: dict[str, str]
    """For each further name of a tied weight, the name that it has here."""
    report: ExportReport

    def __init__(self, contents: _file.Contents, backend: Backend) -> None:
        self._backend, self._params, self._buffers = backend, contents.params, contents.buffers
        self._graphs, self._constants = contents.graphs, contents.constants
        self._arguments, self._extras = contents.arguments, contents.extras
        self.framework, self.frozen, self.ties = contents.framework, contents.frozen, contents.ties
        self.report = ExportReport(**contents.report)
        self._unchanged: Callable[[Weights], None] | None = None
        """Raises if weights that are shared with the source have been written to since."""

    def __repr__(self) -> str:
        count = sum(int(np.prod(x.shape)) for x in self._params.values())
        size = f"{count:,} parameter{'s' * (count != 1)}"
        return f"<model from {self.framework}, with {size} on {self._backend.name}>"

    @property
    def params(self) -> Weights:
        """What is trained, by the source's names. Assign trained ones, of any backend."""
        return self._current(self._params)

    @params.setter
    def params(self, params: Weights) -> None:
        self._params = self._taken("params", self._params, params)

    @property
    def buffers(self) -> Weights:
        """What no optimizer moves: running statistics, tables and frozen parameters."""
        return self._current(self._buffers)

    @buffers.setter
    def buffers(self, buffers: Weights) -> None:
        self._buffers = self._taken("buffers", self._buffers, buffers)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tree:
        """The outputs in evaluation mode."""
        return self.apply(self.params, self.buffers, args, kwargs)[0]

    def apply(
        self,
        params: Weights,
        buffers: Weights | None,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        train: bool = False,
        key: Array = None,
    ) -> tuple[Tree, Weights]:
        """The outputs and the new buffers, on the backend of `params`.

        With `train`, batch statistics update, and dropout draws from `key`: use a new one for each
        step. Inputs of another backend are converted.
        """
        buffers = {} if buffers is None else buffers
        check_weights("params", self._params, params)
        check_weights("buffers", self._buffers, buffers)
        inputs = by_name(self._arguments, args, kwargs)
        return run_graph(self._graph(train), self._constants, params, buffers, inputs, key)

    def to(self, backend: Any, *, device: str | None = None) -> PortedModel:
        """A copy whose weights belong to `backend`."""
        moved = copy.copy(self)
        moved._params, moved._buffers = convert((self.params, self.buffers), backend, device=device)
        moved._backend, moved._unchanged = get_backend(backend), None
        moved._warn_of_narrowing()
        return moved

    def save(self, path: Any) -> None:
        """Write the graphs and the current weights as one snapshot, for `load_model`."""
        fields = self.framework, self._arguments, self._graphs, self.params, self.buffers
        rest = self._constants, self.frozen, self.ties, vars(self.report), self._extras
        snapshot.save(path, _file.to_tree(_file.Contents(*fields, *rest)))

    def save_pretrained(self, folder: Any) -> None:
        """Write a model from `transformers` as a folder that its `from_pretrained` opens.

        It holds the current weights, the configs, and the tokenizer if the export found one. The
        folder must be new or empty, and appears only when it is complete. PyTorch is not needed.
        """
        save_pretrained(folder, {**self.params, **self.buffers}, self.ties, self._extras)

    def load_weights(self, checkpoint: Any) -> None:
        """Take the weights of a checkpoint of the source model. An error changes nothing.

        `checkpoint` is a path as for `ag.port.load_weights`, or arrays by name. The names are this
        model's own, or the keys that the source's `save_pretrained` writes.
        """
        new = matched_weights(checkpoint, {**self.params, **self.buffers}, self.ties, self._extras)
        self._params, self._buffers = [
            self._taken(what, old, {name: new.get(name, x) for name, x in old.items()})
            for what, old in (("params", self._params), ("buffers", self._buffers))
        ]

    def source(self) -> str:
        """This model as a Python module on `ag.nn`, with an `apply` like `PortedModel.apply`.

        It has a function for each kind of layer, and a loop for repeated blocks. It needs only the
        weights, and gives the same numbers in both modes.
        """
        weights = {**self._params, **self._buffers}
        return source(self._graphs, self._arguments, weights, self._constants)

    def _graph(self, train: bool) -> Graph:
        if train and "train" not in self._graphs:
            raise PortError(printable(" ".join(["It has no training mode.", *self.report.notes])))
        return self._graphs["train" if train else "eval"]

    def _weights(self) -> Weights:
        """Every weight under each of its names."""
        own = {**self.params, **self.buffers}
        return {**own, **{name: own[owner] for name, owner in self.ties.items()}}

    def _current(self, weights: Weights) -> Weights:
        if self._unchanged is not None:
            self._unchanged(self._params | self._buffers)
        return weights

    def _taken(self, what: str, old: Weights, new: Weights | None) -> Weights:
        new = {} if new is None else new
        check_weights(what, old, new, self._backend.stored_dtype)
        backend, devices = self._backend, {k: self._backend.device_of(x) for k, x in old.items()}
        return {k: backend.unwrap(backend.asarray(new[k], None, devices[k])) for k in old}

    def _warn_of_narrowing(self) -> None:
        def nodes() -> Iterator[Node]:
            return (node for graph in self._graphs.values() for node in graph.walk())

        if self._backend.stored_dtype("float64") != "float64" and (
            any(x.dtype == np.float64 for x in self._constants.values())
            or any(DType("float64") in parts((x.args, x.kwargs)) for x in nodes())
        ):
            warnings.warn(
                f"The source computes in float64 in places, where {self._backend.name} will use "
                "float32 unless its 64-bit types are switched on.",
                stacklevel=3,
            )
        if self._backend.stored_dtype("int64") != "int64" and self.framework != self._backend.name:
            tables = {k: x for k, x in self._constants.items() if x.dtype == np.int64}
            tables |= {k: host(x) for k, x in self._buffers.items() if "int" in dtype_name(x.dtype)}
            if any(_may_overflow(node, tables) for node in nodes()):
                warnings.warn(
                    f"The source multiplies large integers, as a hash does. {self._backend.name} "
                    "will wrap them at 32 bits unless its 64-bit types are switched on.",
                    stacklevel=3,
                )


def _may_overflow(node: Node, tables: Mapping[str, np.ndarray]) -> bool:
    """Whether this multiplies by an integer of over 16 bits."""

    def largest(x: Any) -> int:
        while isinstance(x, Node) and x.op in ("getitem", "xp.expand_dims", "xp.reshape"):
            x = x.args[0]
        if isinstance(x, Node) and x.op in ("constant", "weight") and x.args[0] in tables:
            return int(np.abs(tables[x.args[0]]).max(initial=0))
        return abs(x) if type(x) is int else 0

    if node.op == "xp.bitwise_left_shift":
        return largest(node.args[1]) > 16
    return node.op == "xp.multiply" and max(map(largest, node.args)) > 2**16


def load_model(path: Any, backend: Any = "numpy", *, device: str | None = None) -> PortedModel:
    """The model that `PortedModel.save` wrote, on `backend`. The file runs no code of its own."""
    target = get_backend(backend)
    contents = _file.read(path)
    for weights in (contents.params, contents.buffers):
        for name in weights:  # one at a time, so that each is freed as it is converted
            weights.update(convert({name: weights[name]}, target, device=device, donate=True))
    model = PortedModel(contents, target)
    model._warn_of_narrowing()
    return model


def check_weights(
    what: str, ours: Weights, given: Any, stored: Callable[[str], str] | None = None
) -> None:
    """Refuse other names or shapes than those of `ours`, and other dtypes if `stored` is given."""
    if not isinstance(given, Mapping):
        raise PortError(f"Expected a dict like model.{what}, but got {describe_array(given)}.")
    problems = []
    if missing := [name for name in ours if name not in given]:
        problems.append(f"missing: {describe_all(missing)}")
    if unknown := [str(name) for name in given if name not in ours]:
        problems.append(f"not in the model: {describe_all(unknown)}")
    for name, old in ours.items():
        x = given.get(name, old)
        if (
            not is_array(x)
            or tuple(x.shape) != tuple(old.shape)
            or (stored and stored(dtype_name(x.dtype)) != stored(dtype_name(old.dtype)))
        ):
            problems.append(f"{name!r} is {describe_array(x)}, and not {describe_array(old)}")
    if problems:
        raise refusal(f"Expected the names, shapes and dtypes of the model's {what}:", problems)


def run_graph(
    graph: Graph,
    constants: Mapping[str, np.ndarray],
    params: Weights,
    buffers: Weights,
    inputs: Mapping[str, Tree],
    key: Array,
    functions: Functions = FUNCTIONS,
) -> tuple[Tree, Weights]:
    """The outputs of `graph`, and all buffers after it."""
    weights, given = {**params, **buffers}, arrays_of(graph, inputs)
    deciding = weights or {node.args[0]: x for node, x in given.items() if is_array(x)}
    backend = common_backend(*flatten(deciding)) if deciding else get_backend("numpy")
    first = next(iter(deciding.values()), None)
    wrapped = any(is_array(x) and backend.is_wrapped(x) for x in (first, *given.values()))

    def device() -> str | None:
        return None if first is None or len(backend.devices()) == 1 else backend.device_of(first)

    arrays = {
        node: placed(backend, None if backend.owns(x) else device(), node, x)
        for node, x in given.items()
    }
    sizes = sizes_of(graph, {node: tuple(x.shape) for node, x in arrays.items()})

    def leaf(node: Node) -> Array:
        if node.op == "input":
            return arrays[node]
        if node.op == "weight":
            return backend.wrap(weights[node.args[0]])
        if node.op == "constant":
            x = constants[node.args[0]]
            dtype = backend.stored_dtype("float64") if x.dtype == np.float64 else None
            return backend.wrap(backend.asarray(x, dtype, device()))
        if key is None:
            raise PortError(
                "The model draws random numbers in this mode. Call model.apply(..., key=key), with "
                "a new key for each step: ctx.key in a Learner, or ag.random.fold(key, step)."
            )
        return backend.wrap(key if backend.owns(key) else backend.asarray(key, None, device()))

    near = None if first is None else device_near(backend.wrap(first))
    outputs, updates = Interpreter(backend, near, sizes, leaf, functions).run(graph)
    results = outputs, {**buffers, **{k: backend.stop_gradient(x) for k, x in updates.items()}}
    if wrapped:
        return results
    return mapped(lambda x: backend.unwrap(x) if is_array(x) else x, results)
