"""Lowering PyTorch's graph, operation by operation.

That graph has views and writes in place, and ours has neither. So a view is computed again once its
base has changed, and a write to a view makes a new base. An operation without an entry in the table
is run on fake tensors, as PyTorch's or the user's decomposition, and its parts are lowered.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from agnostic.backend import get_backend
from agnostic.extend import dtype_name
from agnostic.port._internal import DTYPES, Builder, DType, Frame, Node, mapped, nodes_in, noted
from agnostic_torch._export import _arithmetic, _layers, _shapes  # noqa: F401 (they fill the table)
from agnostic_torch._export._complex import REAL, lower_complex, pair
from agnostic_torch._export._composites import COMPOSITES
from agnostic_torch._export._internals import decompositions, python_dispatcher, real_tensors
from agnostic_torch._export._table import LOWERINGS, AtenCall, lacking
from agnostic_torch._internals import TorchDispatchMode, memory_of

BY_VALUES = "control flow or a size depends on an array's values."
_RESHAPING = ("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_SAME = ("alias", "contiguous", "to", "dropout", "lift_fresh")
_IGNORED = ("_assert", "sym_constrain", "_record_function", "_vmap_", "lazy_load")


@dataclass(eq=False)
class Alias:
    """A tensor of the source, as it stands."""

    node: Node
    fake: Tensor
    base: Alias | None = None
    """For a view: what it is a view of, and that one's node when `node` was computed."""
    seen: Node | None = None
    view: Any = None
    """The view as a function of its base's node."""
    call: tuple[str, Any] = ("", ())
    """The name and further arguments of the operation that made the view."""


class AtenLowering:
    """Emits the operations of one exported program."""

    def __init__(self, g: Builder, sizes: Callable[[Any], Any], own: Mapping[Any, Any]) -> None:
        self._g, self._sizes, self._no_grad = g, sizes, False
        self._own = {_name(op).removeprefix("aten::"): function for op, function in own.items()}
        self._decomposing: list[Any] = []
        self._varying: set[Node] = set()
        """The nodes that a gradient can flow through."""
        self._marked = 0

    def leaf(self, node: Node, fake: Tensor) -> Alias:
        """An input or a weight."""
        self._varying.update([node] * fake.is_floating_point())
        return Alias(self._noted(node, fake), fake)

    def constant(self, real: Tensor, fake: Tensor) -> Alias:
        """A tensor that the source holds or makes, which is neither."""
        with real_tensors():
            g, table = self._g, get_backend("torch").to_host(real)
        if real.is_complex():
            node = pair(g, g.constant(table.real), g.constant(table.imag))
        else:
            node = g.constant(table)
        return Alias(self._noted(node, fake), fake)

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """Lower a graph, and return its outputs."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                if stack := node.meta.get("nn_module_stack"):
                    self._g.scope = tuple([
                        Frame(path.partition(".")[2], kind.rpartition(".")[2])
                        for path, kind in stack.values()
                        if path
                    ])  # fmt: skip
                values[node] = self._step(node.target, args, dict(kwargs), node.meta.get("val"))
        raise AssertionError("A graph ends in its output.")

    def read(self, x: Any) -> Any:
        """The node for a tensor as it is now, and the plain form of any other argument."""
        if isinstance(x, Alias):
            if x.base is not None and (base := self.read(x.base)) is not x.seen:
                x.node, x.seen = self._noted(x.view(base), x.fake), base
            return x.node
        if isinstance(x, torch.dtype):
            return dtype_name(x)
        try:
            return self._sizes(x)
        except LookupError:
            return self._missing(BY_VALUES, ())

    def report(self, results: Any) -> None:
        """Note each unsupported operation that `results` depend on."""
        for node in self._g.graph({}, results, {}).nodes:
            if node.op == "unsupported" and node.args[0]:
                self._g.scope = node.scope
                self._g.unsupported(node.args[0])

    def _step(self, op: Any, args: Any, kwargs: dict[str, Any], fake: Any) -> Any:
        name = getattr(op, "__name__", "")
        if op is operator.getitem:
            return args[0][args[1]]
        if name in (
            "wrap_with_set_grad_enabled",
            "wrap_with_autocast",
            "tag_activation_checkpoint",
        ):
            at = next(at for at, x in enumerate(args) if isinstance(x, fx.GraphModule))
            before = self._no_grad
            self._no_grad = not args[0] if name == "wrap_with_set_grad_enabled" else before
            results = self.run(args[at], args[at + 1 :])
            self._no_grad = before
            return results
        if name == "_set_grad_enabled":
            self._no_grad = not args[0]
        if not _leaves(fake, Tensor) or any(word in name for word in _IGNORED):
            return fake  # sizes are read from their symbols, and checks of values are left out
        if name in ("_add_batch_dim", "_remove_batch_dim") or not hasattr(op, "overloadpacket"):
            branches = name in ("cond", "while_loop")
            return self._stand_in(BY_VALUES if branches else f"{name} is unsupported.", args, fake)
        return self.apply(op, args, kwargs, fake)

    def apply(self, op: Any, args: Any, kwargs: dict[str, Any], fake: Any) -> Any:
        """Lower one operation on values, whose result is like `fake`."""
        if isinstance(out := kwargs.pop("out", None), Alias):
            result = self.apply(op, args, kwargs, out.fake.new_empty(out.fake.shape))
            self._write(out, result.node, tracked=not self._no_grad)
            return out
        name = _name(op).removeprefix("aten::")
        first = args[0] if args and isinstance(args[0], Alias) else None
        writes = first is not None and name.endswith("_") and op._schema.is_mutable
        if writes and name not in LOWERINGS:
            name = name.replace("__i", "__") if name.startswith("__i") else name[:-1]
            writes = torch.Tag.inplace_view not in op.tags or name == "detach"
        shaped = self._shaped(fake)
        if odd := {x.dtype for x in shaped}.difference(DTYPES, REAL):
            return self._stand_in(f"{_name(op)} in {min(odd)} is unsupported.", args, fake)
        if any(nodes_in(x.shape) for x in shaped):
            already = any(nodes_in(self.read(x).shape) for x in _leaves(args, Alias))
            return self._stand_in("" if already else f"{_name(op)}: {BY_VALUES}", args, fake)
        lowered = functools.partial(self._lowered, name, args, kwargs, shaped)
        try:
            result = lowered()
        except NotImplementedError:
            return self._decomposed(op, name, args, kwargs, fake, first if writes else None)
        if first is not None and writes:
            self._write(first, result, tracked=not self._no_grad or name == "detach")
            return first
        several = not isinstance(fake, Tensor)
        nodes, values = list(result) if several else [result], []
        for at, like in enumerate(fake if several else [fake]):
            if at == len(nodes):
                nodes.append(self._missing(f"result {at} of {_name(op)} is unsupported.", ()))
            values.append(x := Alias(self._noted(self._cut(nodes[at]), like), like))
            if first is not None and memory_of(like) == memory_of(first.fake):
                x.base, x.seen, x.call = first, first.node, (name, args[1:])
                x.view = (lambda base, at=at: lowered(base)[at]) if several else lowered
        return values if several else values[0]

    def _lowered(
        self, name: str, args: Any, kwargs: Any, results: list[Node], first: Node | None = None
    ) -> Any:
        """What the table makes of an operation, with `first` in place of its first argument."""
        given, options = mapped(self.read, (args, kwargs))
        given = given if first is None else (first, *given[1:])
        targets = dict(zip(map(id, given), args, strict=True))
        context = AtenCall(self._g, results, lambda x, new: self._write(targets[id(x)], new))
        dtypes = {x.dtype for x in nodes_in((given, options, results))}
        # A number that was read from an array has no dtype.
        if None in dtypes or (name in self._own and name not in self._decomposing):
            raise NotImplementedError
        if not dtypes.isdisjoint(REAL):
            return lower_complex(name, context, *given, **options)
        try:
            inspect.signature(LOWERINGS[name]).bind(context, *given, **options)
        except (KeyError, TypeError):
            raise NotImplementedError from None
        return LOWERINGS[name](context, *given, **options)

    def _decomposed(
        self, op: Any, name: str, args: Any, kwargs: Any, fake: Any, target: Alias | None
    ) -> Any:
        if target is not None and hasattr(torch.ops.aten, name):
            op = getattr(getattr(torch.ops.aten, name), op._overloadname, op)
        function = decompositions.get(op)
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            function = op.decompose
        function = COMPOSITES.get(name, function)
        function = function if name in self._decomposing else self._own.get(name, function)
        if any(isinstance(self.read(x), Node) for x in _leaves((args, kwargs), _SYMBOLIC)):
            return self._stand_in(f"{_name(op)}: {BY_VALUES}", args, fake)
        unsupported = f"{_name(op)} is unsupported."
        if function is None or op in self._decomposing or op.namespace == "prims":
            if self._decomposing and self._decomposing[0] not in self._own:
                raise NotImplementedError
            return self._stand_in(unsupported, (args, kwargs), fake)
        recorder, depth = _Recorder(self), len(self._decomposing)
        self._decomposing += [name, op]
        try:
            given, options = mapped(recorder.lent, (args, kwargs))
            with _leaves(fake, Tensor)[0].fake_mode, python_dispatcher(), torch.no_grad(), recorder:
                result = mapped(recorder.value, function(*given, **options))
        except Exception as error:
            if depth and self._decomposing[0] not in self._own:
                raise
            why = f" The function for it failed: {error}" if name in self._own else ""
            return self._stand_in(unsupported + why, (args, kwargs), fake)
        finally:
            del self._decomposing[depth:]
        if target is not None and result is not target:
            self._write(target, self.read(result), tracked=not self._no_grad)
        return result if target is None else target

    def _write(self, x: Alias, new: Node, *, tracked: bool = True) -> None:
        g, old = self._g, self.read(x)
        if not tracked:
            # Autograd does not see this write, so the gradient flows as if it had not happened.
            new = self._stopped(new)
            if old.op != "weight" and self._varies(old):
                new = new + (old - self._stopped(old))
        new = self._noted(new, x.fake)
        if x.base is None:
            x.node = new
            return
        (name, rest), base = x.call, self.read(x.base)
        if name in _SAME or name == "detach":
            whole = new
        elif name in _RESHAPING:
            whole = g.xp.reshape(new, base.shape)
        elif name in ("slice", "select"):
            context = AtenCall(g, [base], self._write)
            whole = LOWERINGS[f"{name}_scatter"](context, base, new, *mapped(self.read, rest))
        else:
            count = math.prod(base.shape)
            places = g.xp.reshape(g.xp.arange(count, dtype=DType("int32")), base.shape)
            flat, where = g.xp.reshape(base, (count,)), x.view(noted(places, base.shape, "int32"))
            whole = g.xp.reshape(g.call("index_put", flat, (where,), new), base.shape)
        self._write(x.base, whole, tracked=name != "detach")
        x.node, x.seen = new, x.base.node

    def _varies(self, node: Node) -> bool:
        for x in self._g.nodes[self._marked :]:
            if x.op != "stop_gradient" and not self._varying.isdisjoint(x.operands()):
                self._varying.add(x)
        self._marked = len(self._g.nodes)
        return node in self._varying and (node.dtype is None or "float" in node.dtype)

    def _stopped(self, node: Node) -> Node:
        if node.op == "unsupported" or not self._varies(node):
            return node
        return noted(self._g.call("stop_gradient", node), node.shape, node.dtype)

    def _cut(self, node: Node) -> Node:
        if self._no_grad and node.op == "unsupported":  # the parts of a complex number
            node.args = node.args[0], [self._stopped(x) for x in node.args[1]]
        return self._stopped(node) if self._no_grad else node

    def _noted(self, node: Node, fake: Tensor) -> Node:
        return noted(node, [self.read(n) for n in fake.shape], dtype_name(fake.dtype))

    def _shaped(self, fake: Any) -> list[Node]:
        return [self._noted(Node("", (), {}, ()), x) for x in _leaves(fake, Tensor)]

    def _missing(self, what: str, operands: Any) -> Node:
        return lacking(self._g, what, mapped(self.read, operands))

    def _stand_in(self, what: str, operands: Any, fake: Any) -> Any:
        def value(like: Any) -> Any:
            if not isinstance(like, Tensor):
                return like
            for x in _leaves(operands, Alias):
                if memory_of(x.fake) == memory_of(like):  # it may be written to
                    self._write(x, self._missing(what, operands))
            return Alias(self._noted(self._missing(what, operands), like), like)

        return mapped(value, fake)


_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


class _Recorder(TorchDispatchMode):
    """Lowers each operation that a decomposition runs."""

    def __init__(self, lowering: AtenLowering) -> None:
        super().__init__()
        self._lowering, self._values = lowering, dict[int, tuple[Tensor, Alias]]()

    def lent(self, x: Any) -> Any:
        """The fake tensor for a value."""
        if isinstance(x, Alias):
            self._values[id(x.fake)] = x.fake, x
        return x.fake if isinstance(x, Alias) else x

    def value(self, x: Any) -> Any:
        """The value for a fake tensor, or for a real one that the decomposition made or holds."""
        if not isinstance(x, Tensor):
            return x
        if id(x) not in self._values:
            self._values[id(x)] = x, self._lowering.constant(x, x)
        return self._values[id(x)][1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if tensors := _leaves(result, Tensor):
            given, options = mapped(self.value, (args, kwargs or {}))
            values = _leaves(self._lowering.apply(op, given, options, result), Alias)
            self._values.update({id(x): (x, y) for x, y in zip(tensors, values, strict=True)})
        return result


def _leaves(tree: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    mapped(lambda x: found.append(x) if isinstance(x, kind) else None, tree)
    return found


def _name(op: Any) -> str:
    """Such as ``aten::add``, for an operation with or without its overload, or a name."""
    return "::".join(str(op).replace("::", ".").split(".")[:2])
