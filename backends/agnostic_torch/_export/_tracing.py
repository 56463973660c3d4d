"""Tracing a module with `torch.export`, and reading the sizes that the trace holds for."""

from __future__ import annotations

import contextlib
import io
import logging
import random
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from operator import eq
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.distributions import Distribution
from torch.export import Dim
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true
from torch.overrides import TorchFunctionMode

from agnostic.extend import Tree, dtype_name
from agnostic.port._internal import (
    Builder,
    Free,
    Inputs,
    Node,
    mapped,
    patched,
    plain,
    refusal,
)
from agnostic.tree import flatten
from agnostic_torch._export._layers import RECURRENT, recurrent
from agnostic_torch._export._lowering import BY_VALUES, Alias, AtenLowering
from agnostic_torch._export._sizes import SymbolTable
from agnostic_torch._export._state import preserved

Call = Callable[[Inputs], tuple[tuple[Any, ...], dict[str, Any]]]


def results_of(outputs: Any, left_out: list[str]) -> Tree:
    """`outputs` in plain containers, with None for an object that is no array, number or text."""

    def kept(x: Any) -> Any:
        if isinstance(x, Tensor | torch.SymInt | str | int | float | None):
            return x
        left_out.append(type(x).__name__)
        return None

    return mapped(kept, plain(outputs))


class _Flat(nn.Module):
    """The module as a function from tensors to tensors, which notes how they were arranged."""

    def __init__(self, module: nn.Module, call: Call, inputs: Inputs) -> None:
        super().__init__()
        self.module = module

        def run(tensors: Iterator[Tensor]) -> Any:
            leaves, structure = flatten(inputs)
            given = [next(tensors) if isinstance(x, Tensor) else x for x in leaves]
            args, kwargs = call(structure.unflatten(given))
            buffers = dict(module.named_buffers())
            with preserved(module):
                with _Intercepted():
                    outputs = module(*args, **kwargs)
                now = dict(module.named_buffers())
            # A buffer that was assigned to is as good as written to. Its old value may live on.
            new = {k: x for k, x in now.items() if x is not buffers.get(k, x)}
            new = {k: x.detach().clone() for k, x in new.items() if _alike(x, buffers[k])}
            if new:
                outputs = results_of(outputs, self.noted.left_out)
                outputs = mapped(lambda x: x.clone() if isinstance(x, Tensor) else x, outputs)
            for name, x in new.items():
                buffers[name].copy_(x)
            return outputs

        self._run, self.noted = run, _Noted()

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        found: list[Any] = []

        def place(x: Any) -> Any:
            if isinstance(x, Tensor | torch.SymInt):
                found.append(x)
                return _Place(len(found) - 1)
            return x

        self.noted.outputs = mapped(
            place, results_of(self._run(iter(tensors)), self.noted.left_out)
        )
        return tuple(found)


def _alike(x: Tensor, y: Tensor) -> bool:
    return x.ndim == y.ndim and all(map(statically_known_true, map(eq, x.shape, y.shape)))


class _Place(int):
    """Where an output is among the flat ones."""


class _Noted:
    """What tracing finds out. The module's own attributes are reset after it."""

    def __init__(self) -> None:
        self.outputs: Tree = None
        self.left_out: list[str] = []


class _Intercepted(TorchFunctionMode):
    """Keeps some common things from costing a free length, the training mode or the export."""

    def __init__(self) -> None:
        super().__init__()
        self._coin: Tensor | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in RECURRENT and len(args) == 9 and isinstance(args[3], bool):
            # PyTorch would unroll it to find the shape of its result.
            x, hx, *rest = args
            return tuple(recurrent(name, x, list(hx) if name == "lstm" else [hx], *rest))
        flips = name in ("lt", "__lt__") and args[0] is self._coin
        if flips and isinstance(args[1], int | float) and args[1] <= 0:
            return False  # LayerDrop at a rate of zero
        if function == Tensor.data.__get__:
            return args[0].detach()  # which, unlike `.data`, is traced
        if function == Tensor.data.__set__:
            args[0].detach().copy_(args[1].detach())
            return None
        result = function(*args, **(kwargs or {}))
        if function is torch.rand and result.ndim == 0:
            self._coin = result
        return result


def trace(
    g: Builder,
    module: nn.Module,
    call: Call,
    inputs: Inputs,
    free: Free,
    ties: Mapping[str, str],
    operations: Mapping[Any, Callable[..., Any]],
) -> tuple[Tree, dict[str, Node]]:
    """Emit the module, in the mode that it is in. Returns its outputs and its new buffers."""
    leaves, structure = flatten(inputs)
    pairs = zip(structure.paths(), leaves, strict=True)
    tensors, flat = {k: x for k, x in pairs if isinstance(x, Tensor)}, _Flat(module, call, inputs)
    with _quiet(), _unchecked(g):
        program = _exported(flat, tensors, free)
        fakes = [x.meta["val"] for x in program.graph.find_nodes(op="placeholder")]
        sizes = SymbolTable(g, dict(zip(tensors, fakes[-len(tensors) :], strict=True)))
        lowering, weights, values = AtenLowering(g, sizes, operations), dict[str, Alias](), []
        paths, parameters = iter(tensors), dict(module.named_parameters())
        for spec, fake in zip(program.graph_signature.input_specs, fakes, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                shape = [sizes(n) for n in fake.shape]
                values.append(
                    lowering.leaf(g.input(next(paths), shape, dtype_name(fake.dtype)), fake)
                )
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                name = ties.get(name := spec.target.removeprefix("module."), name)
                values.append(weights.setdefault(name, lowering.leaf(g.weight(name), fake)))
            else:
                values.append(lowering.constant(program.constants[spec.target], fake))
                if "lifted_tensor" not in spec.target:
                    weights[f"{spec.target.removeprefix('module.')} "] = values[-1]
        before = {name: x.node for name, x in weights.items()}
        results = lowering.run(program.graph_module, values)
        sizes.require_guards()
    specs = program.graph_signature.output_specs
    assert all(spec.kind is OutputKind.USER_OUTPUT for spec in specs)
    updates = {name: x.node for name, x in weights.items() if x.node is not before[name]}
    for name in updates:
        if name in parameters or name.endswith(" "):
            g.problems.add("it is written to in the forward pass, and is no buffer.", name.strip())
    g.notes += [f"A {kind} in the outputs is left out, as None." for kind in flat.noted.left_out]
    outputs = mapped(
        lambda x: lowering.read(results[x]) if isinstance(x, _Place) else x, flat.noted.outputs
    )
    lowering.report((outputs, updates))
    return outputs, updates


@contextlib.contextmanager
def _unchecked(g: Builder) -> Iterator[None]:
    """PyTorch's own looks at values are left out, and gradients that no trace shows are noted."""
    apply = vars(Function)["apply"].__func__

    def noting(kind: type[Function], *args: Any, **kwargs: Any) -> Any:
        if not kind.__name__.startswith("GeneratedBackward"):  # of an operation in the table
            g.notes.append(f"{kind.__name__}.backward is left out. It agreed where compared.")
        return apply(kind, *args, **kwargs)

    def is_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
        return bool(is_causal)

    with (
        patched(Distribution, "_validate_args", False),
        patched(nn.modules.transformer, "_detect_is_causal_mask", is_causal),
        patched(Function, "apply", classmethod(noting)),
    ):
        yield


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch warns of its own internals, and prints a whole graph when tracing fails."""
    loggers = [
        logging.getLogger(f"torch.{name}")
        for name in (
            "_subclasses.fake_tensor",
            "fx.experimental.symbolic_shapes",
            "_export.non_strict_utils",
        )
    ]

    def drop(record: logging.LogRecord) -> bool:
        return False

    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        for logger in loggers:
            logger.addFilter(drop)
            stack.callback(logger.removeFilter, drop)
        yield


def _exported(flat: _Flat, tensors: Mapping[str, Tensor], free: Free) -> Any:
    def generators() -> Any:
        state: Any = np.random.get_state()
        return random.getstate(), state[1].tobytes(), state[2:]

    axes, before = [dict.fromkeys(free[path], Dim.AUTO) for path in tensors], generators()
    example = tuple([x.clone(memory_format=torch.contiguous_format) for x in tensors.values()])
    try:
        program = torch.export.export(flat, example, dynamic_shapes=(tuple(axes),), strict=False)
    except GuardOnDataDependentSymNode as error:
        raise refusal(
            "The model cannot be exported:",
            [f"{_culprit(flat.module, error)}: {BY_VALUES}"],
            "Write the branch with torch.where, and a selection as a mask.",
        ) from error
    if generators() != before:
        raise refusal(
            "The model cannot be exported:",
            ["It draws from Python's or NumPy's generator, and a trace would hold only one draw."],
            "Draw with torch.rand, or switch that part off.",
        )
    return program


def _culprit(module: nn.Module, error: Exception) -> str:
    """The innermost layer that was running when `error` was raised, with the line."""
    names, found = {id(x): name for name, x in module.named_modules()}, "the model"
    for frame, line in traceback.walk_tb(error.__traceback__):
        layer, code = frame.f_locals.get("self"), frame.f_code
        if id(layer) in names and not code.co_name.endswith("call_impl"):
            found = f"{names[id(layer)] or type(layer).__name__!r} ({code.co_filename}:{line})"
    return found
