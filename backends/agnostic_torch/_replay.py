"""`compile` for PyTorch: a recording, written out as one straight Python function.

The replay runs the same kernels, so it gives the bits of the eager call. It saves the Python
between them: the namespace, trees, autograd, and whatever is constant or never used. A function
that a replay would get wrong runs eagerly.
"""

import pickle
import random
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from agnostic.extend import FlatFunction
from agnostic_torch._internals import (
    BINDINGS,
    count_dispatch_modes,
    in_autocast,
    in_func_transform,
    memory_of,
)
from agnostic_torch._recording import (
    Call,
    DispatchMode,
    ReadGuard,
    Recording,
    is_subclass,
    tensors_in,
    written_by,
)

Tensors = list[torch.Tensor]
_aten = torch.ops.aten
_DETACH = _aten.detach.default
_TRIES = 2
"""Recordings in a row that may be of no use. A first call often fills caches."""
_ARITHMETIC = {_aten.add, _aten.sub, _aten.mul, _aten.div, _aten.lt, _aten.le, _aten.gt, _aten.ge}
_FLOATS, _INTEGERS = (torch.float32, torch.float64), (torch.int32, torch.int64)


class Traced:
    """`fn`, recorded at its first call and replayed for as long as the recording holds."""

    def __init__(self, fn: FlatFunction) -> None:
        self._fn = fn
        self._program: _Program | None = None
        self._tries = _TRIES
        self._report: Callable[[str], None] | None = None

    def __call__(self, arrays: Tensors) -> Tensors:
        # The first two rewrite calls above the level that is recorded. A mode wants to see them.
        program = self._program
        if in_autocast() or in_func_transform() or count_dispatch_modes():
            return self._fn(arrays)
        if program is None:
            return self._record(arrays) if self._tries else self._fn(arrays)
        if (captured := program.captured()) is None:
            self._discard("what it reads besides its arguments keeps changing")
            return self(arrays)
        if torch.is_grad_enabled():
            for x in (*arrays, *captured):
                if x.requires_grad:  # a recording does not say where gradients must stop
                    return self._fn(arrays)
        if not program.trusted:
            return self._check(program, arrays, captured)
        self._tries = _TRIES
        return program.run(*arrays, *captured)

    def _record(self, arrays: Tensors) -> Tensors:
        recording, before = Recording(arrays), _random_state()
        with recording, ReadGuard(recording):
            outputs = self._fn(list(recording.inputs))
        if _random_state() != before:
            recording.flaw = "it uses the random state of PyTorch, NumPy or Python"
        self._report, self._tries = recording.report, self._tries - 1
        if recording.obstacle is None and recording.flaw is None:
            self._program = _Program(recording, outputs)
        if recording.obstacle is not None:  # the program may have found one
            self._tries = 0
        if reason := recording.obstacle or recording.flaw:
            self._discard(reason)
        return outputs

    def _check(self, program: "_Program", arrays: Tensors, captured: Tensors) -> Tensors:
        """Try a model's replay on new values, in case that it reads some where none can see."""
        copies = [x.clone() if at in program.written else x for at, x in enumerate(arrays)]
        replayed, outputs = program.run(*copies, *captured), self._fn(arrays)
        program.trusted = len(replayed) == len(outputs) and all(map(_equal, replayed, outputs))
        if not program.trusted:
            self._tries = 0
            self._discard("a replay differs from the step itself")
        return outputs

    def _discard(self, reason: str) -> None:
        self._program = None
        if not self._tries and self._report is not None:
            self._report(reason)


def host_random_state() -> Any:
    """That of Python and of NumPy."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _random_state() -> Any:
    return torch.get_rng_state().numpy().tobytes(), host_random_state()


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return alike and bool(((a == b) | ((a != a) & (b != b))).all())


class _Program:
    def __init__(self, recording: Recording, outputs: Tensors) -> None:
        self._scope: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        needed = _needed(recording.calls, outputs)
        captured, calls = _captured(recording, needed, outputs), _without_constants(needed, outputs)
        reshapes = any(torch.Tag.inplace_view in call.op.tags for call in recording.calls)
        calls = calls if reshapes else _without_copies(calls, outputs)
        last_use = {id(x): at for at, call in enumerate(calls) for x in tensors_in(call[1:])}
        returned = {id(x) for x in outputs}
        lines = [f"def run({', '.join(map(self._target, [*recording.inputs, *captured]))}):"]
        for at, call in enumerate(calls):
            # Nothing requires gradients in a replay, so a tensor will do for its detached twin.
            if call.op is _DETACH and not reshapes and id(call.result) not in returned:
                lines.append(f"{self._target(call.result)} = {self._source(call.args[0])}")
            else:
                lines.append(self._line(call))
            done = {id(x) for x in tensors_in(call[1:]) if last_use[id(x)] == at} - returned
            lines += [f"del {self._names[x]}" for x in done if x in self._names]
        lines.append(f"return {self._source(outputs)}")
        exec(compile("\n    ".join(lines), "<compiled>", "exec"), self._scope)
        self.run: Callable[..., Tensors] = self._scope.pop("run")

        # Weakly: one that is gone was replaced, or was made during the call where none could see.
        self._captured = [(weakref.ref(x), x.shape, x.dtype) for x in captured]
        self._guards = recording.guards
        recording.replays.add(self)
        written = {memory_of(x) for call in calls for x in written_by(*call[:3])}
        self.written = {at for at, x in enumerate(recording.inputs) if memory_of(x) in written}
        self.trusted = recording.report is None
        if not self.trusted and not written.isdisjoint(map(memory_of, captured)):
            recording.give_up("it writes to a tensor that is no parameter or buffer")

    def captured(self) -> Tensors | None:
        """The tensors that the function closes over, or `None` if the recording is out of date."""
        for holds in self._guards:
            if not holds():
                return None
        found = [
            x
            for reference, shape, dtype in self._captured
            if (x := reference()) is not None and x.shape == shape and x.dtype is dtype
        ]
        return found if len(found) == len(self._captured) else None

    def _line(self, call: Call) -> str:
        fn, args, kwargs = _quickest(call)
        given = [*map(self._source, args), *(f"{k}={self._source(v)}" for k, v in kwargs.items())]
        return f"{self._target(call.result)} = {self._source(fn)}({', '.join(given)})"

    def _target(self, value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self._target, value))}]"
        if isinstance(value, torch.Tensor):
            return self._names.setdefault(id(value), f"v{len(self._names)}")
        return "_"

    def _source(self, value: Any) -> str:
        if isinstance(value, (list, tuple)) and any(True for _ in tensors_in(value)):
            return f"[{', '.join(map(self._source, value))}]"
        if id(value) in self._names:
            return self._names[id(value)]
        name = f"c{len(self._scope)}"
        self._scope[name] = value
        return name


def _captured(recording: Recording, calls: list[Call], outputs: Tensors) -> Tensors:
    """The tensors that the function closes over, and that `calls` or `outputs` need."""
    own = {id(x) for x in recording.inputs}
    captured: dict[int, torch.Tensor] = {}
    for call in calls:
        if not call.literal:
            captured |= {id(x): x for x in tensors_in((call.args, call.kwargs)) if id(x) not in own}
        own.update(map(id, tensors_in(call.result)))
    return list((captured | {id(x): x for x in outputs if id(x) not in own}).values())


def _has_effect(call: Call) -> bool:
    """Whether it writes, or returns nothing, as a check that may raise an error does."""
    return not call.op._schema.returns or bool(written_by(*call[:3]))


def _needed(calls: list[Call], outputs: Tensors) -> list[Call]:
    wanted, kept = {id(x) for x in outputs}, []
    for call in reversed(calls):
        if _has_effect(call) or any(id(x) in wanted for x in tensors_in(call.result)):
            wanted.update(id(x) for x in tensors_in((call.args, call.kwargs)))
            kept.append(call)
    return kept[::-1]


def _without_constants(calls: list[Call], outputs: Tensors) -> list[Call]:
    """Drops calls whose recorded result can stand in for them."""
    written = [x for call in calls for x in written_by(*call[:3])]
    exposed = set(map(memory_of, [*outputs, *written]))
    constants: set[int] = set()
    kept = []
    for call in calls:
        results = list(tensors_in(call.result))
        fixed = call.literal or all(
            id(x) in constants for x in tensors_in((call.args, call.kwargs))
        )
        if fixed and not _has_effect(call) and exposed.isdisjoint(map(memory_of, results)):
            constants.update(map(id, results))
        else:
            kept.append(call)
    return kept


def _without_copies(calls: list[Call], outputs: Tensors) -> list[Call]:
    """Lets a tensor that was made here, and is not needed again, stand in for an exact copy of it.

    `backward` copies every gradient while it is recorded, since the recording refers to it too.
    """
    last_use = {memory_of(x): at for at, call in enumerate(calls) for x in tensors_in(call[1:])}
    last_use |= dict.fromkeys(map(memory_of, outputs), len(calls))
    made: set[int] = set()
    kept: list[Call] = []
    for at, call in enumerate(calls):
        empty = at and kept[-1].op is _aten.new_empty_strided.default
        fills = call.op is _aten.copy_.default and empty and kept[-1].result is call.args[0]
        copies = call.op in (_aten.clone.default, _aten._to_copy.default)
        given = set(map(memory_of, tensors_in((call.args, call.kwargs))))
        made |= set(map(memory_of, tensors_in(call.result))) - given
        if (fills or copies) and not call.kwargs.get("pin_memory"):
            source = call.args[1 if fills else 0]
            spare = memory_of(source) in made and last_use[memory_of(source)] == at
            if spare and _laid_out_alike(source, call.result):
                if fills:
                    kept.pop()
                call = Call(_DETACH, (source,), {}, call.result)
        kept.append(call)
    return kept


def _laid_out_alike(*tensors: torch.Tensor) -> bool:
    if any(is_subclass(x) or x.layout is not torch.strided or x.is_nested for x in tensors):
        return False
    kinds = {(x.dtype, x.device, x.is_conj(), x.is_neg()) for x in tensors}
    places = {(x.shape, x.stride(), x.untyped_storage().nbytes()) for x in tensors}
    return len(kinds) == len(places) == 1


class _Reached(Exception):
    """Carries the first operation that a call dispatched."""


class _FirstOperation(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Reached(op, args, kwargs or {})


def _quickest(call: Call) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A function and its arguments that do what `call` did.

    `torch.add` parses its arguments several times faster than `torch.ops.aten.add.Tensor`. A
    function of the same name is used only if it is seen to dispatch the very same call.
    """
    op, args, kwargs = _with_tensor_operand(call)
    if op.namespace == "aten":
        for home in BINDINGS:
            name = op.overloadpacket.__name__
            binding = getattr(home, "to" if name == "_to_copy" else name, None)
            if callable(binding) and _same(_dispatched(binding, args, kwargs), (op, args, kwargs)):
                return binding, args, kwargs
    return op, args, kwargs


def _with_tensor_operand(call: Call) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """`x * 0.5` makes a float64 tensor and casts it at every call; here that is done once."""
    op, args, kwargs = call[:3]
    if op.overloadpacket in _ARITHMETIC and len(args) == 2 and not kwargs:
        x, number = args
        plain = isinstance(x, torch.Tensor) and x.is_cpu and type(number) in (int, float)
        small = type(number) is int and abs(number) < 2**24  # exact in a quotient's float32 too
        if plain and (x.dtype in _FLOATS or (small and x.dtype in _INTEGERS)):
            return op.overloadpacket.Tensor, (x, x.new_tensor(number)), kwargs
    return op, args, kwargs


def _dispatched(binding: Any, args: Any, kwargs: Any) -> Any:
    try:
        with torch.no_grad(), _FirstOperation():
            binding(*args, **kwargs)
    except _Reached as reached:
        return reached.args
    except (TypeError, RuntimeError):  # the function takes other arguments than the operation
        pass
    return None


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[name], b[name]) for name in a)
    return a is b or (type(a) is type(b) and not isinstance(a, torch.Tensor) and a == b)
