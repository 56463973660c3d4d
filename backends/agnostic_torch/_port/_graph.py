"""Reading from a module's code which layers take a flattened feature map."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from agnostic.port._flatten import Stage, follow
from agnostic.port._forms import Unit

_KEEPS_ORDER = re.compile(
    r"(.*(elu|silu|mish|swish|tanh|sigmoid|softplus|dropout|pool|norm|pad).*"
    r"|identity|i?add|i?mul|sub|truediv|contiguous|clone|float|double|to)_?"
)


def find_flattened(model: nn.Module, units: dict[str, Unit]) -> None:
    """Mark `units`, which are keyed by module, as far as `torch.fx` can follow `forward`."""
    if not any(str(unit.form).startswith("conv") for unit in units.values()):
        return
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True  # so that `forward` cannot write to a real buffer
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph = tracer.trace(copy.copy(model))
    except Exception:  # code that branches on values can fail in any way; the import then asks
        return
    for node in graph.nodes:
        if node.op == "call_module" and node.target in units:
            follow(units[node.target], _stages(model, node))


def _stages(model: nn.Module, node: Any) -> Iterator[Stage]:
    while node.args and isinstance(node := node.args[0], fx.Node):
        module = model.get_submodule(node.target) if node.op == "call_module" else None
        called = node.target if module is None else type(module)
        name = getattr(called, "__name__", str(called)).lower()
        if isinstance(module, nn.modules.conv._ConvNd):
            yield Stage("conv", module.out_channels, True)
        elif isinstance(module, nn.Linear):
            yield Stage("dense")
        elif name in ("flatten", "view", "reshape"):
            yield Stage("flatten" if _gives_rows(name, module, node) else "other")
        elif name in ("permute", "transpose", "movedim", "swapaxes"):
            axes = node.args[1] if len(node.args) == 2 else node.args[1:]
            known = name == "permute" and isinstance(axes, tuple | list)
            yield Stage("permute", axes=tuple(axes) if known else ())
        elif "adaptive" in name and _is_global(module, node):
            yield Stage("pool")
        elif node.op == "placeholder" or not _KEEPS_ORDER.fullmatch(name):
            yield Stage("other")


def _gives_rows(name: str, module: Any, node: fx.Node) -> bool:
    """Whether a change of shape leaves one row for each example."""
    given = node.args[1:]
    if name != "flatten":
        return len(given[0] if given and isinstance(given[0], tuple | list) else given) == 2
    axes = {
        "end_dim": -1,
        **dict(zip(("start_dim", "end_dim"), given, strict=False)),
        **node.kwargs,
    }
    ends = (
        (module.start_dim, module.end_dim) if module else (axes.get("start_dim"), axes["end_dim"])
    )
    return ends == (1, -1)


def _is_global(module: Any, node: fx.Node) -> bool:
    size = node.args[-1] if module is None else module.output_size
    return set(size if isinstance(size, tuple | list) else [size]) == {1}
