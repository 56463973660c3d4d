"""`compile` for PyTorch: a recording, written out as one straight Python function.

The replay runs the same kernels, so it gives the bits of the eager call. It saves the Python
between them: the namespace, trees, autograd, and whatever is constant or never used.
"""

from collections.abc import Callable
from typing import Any

import torch

from agnostic.backend._protocol import FlatFunction
from agnostic_torch._bindings import quickest
from agnostic_torch._recording import Call, ReadGuard, Recording, memory_of, tensors_in

Tensors = list[torch.Tensor]


class Traced:
    """`fn`, recorded at its first call and replayed from then on."""

    def __init__(self, fn: FlatFunction) -> None:
        self._fn = fn
        self._program: _Program | None = None

    def __call__(self, arrays: Tensors) -> Tensors:
        if torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active():
            return self._fn(arrays)  # both rewrite calls above the level that is recorded
        if self._program is None:
            return self._record(arrays)
        if torch.is_grad_enabled():
            for x in (*arrays, *self._program.captured):
                if x.requires_grad:  # a recording does not say where gradients must stop
                    return self._fn(arrays)
        return self._program.run(*arrays)

    def _record(self, arrays: Tensors) -> Tensors:
        # Views, so that one tensor passed twice, or also closed over, is still a separate input.
        recording = Recording([x.view_as(x) if x.requires_grad else x.detach() for x in arrays])
        with recording, ReadGuard(recording):
            outputs = self._fn(list(recording.inputs))
        self._program = _Program(recording, outputs)
        return outputs


class _Program:
    def __init__(self, recording: Recording, outputs: Tensors) -> None:
        self._scope: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        calls = _without_constants(_needed(recording.calls, outputs), outputs)
        last_use = {id(x): at for at, call in enumerate(calls) for x in tensors_in(call[1:])}
        returned = {id(x) for x in outputs}
        lines = [f"def run({', '.join(map(self._target, recording.inputs))}):"]
        for at, call in enumerate(calls):
            lines.append(self._line(call))
            done = {id(x) for x in tensors_in(call[1:]) if last_use[id(x)] == at} - returned
            lines += [f"del {self._names[x]}" for x in done if x in self._names]
        lines.append(f"return {self._source(outputs)}")
        self.captured = _captured(recording)
        exec(compile("\n    ".join(lines), "<compiled>", "exec"), self._scope)
        self.run: Callable[..., Tensors] = self._scope.pop("run")

    def _line(self, call: Call) -> str:
        fn, args, kwargs = quickest(call)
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


def _captured(recording: Recording) -> Tensors:
    """The tensors that the function closes over."""
    own = {id(x) for x in recording.inputs}
    captured: dict[int, torch.Tensor] = {}
    for call in recording.calls:
        if not call.literal:
            captured |= {id(x): x for x in tensors_in((call.args, call.kwargs)) if id(x) not in own}
        own.update(map(id, tensors_in(call.result)))
    return list(captured.values())


def _written(call: Call) -> Tensors:
    schema = call.op._schema
    if not schema.is_mutable:
        return []
    given = dict(zip((a.name for a in schema.arguments), call.args, strict=False)) | call.kwargs
    return list(tensors_in([given.get(a.name) for a in schema.arguments if a.is_write]))


def _has_effect(call: Call) -> bool:
    # Batch normalization writes its running statistics without declaring it.
    hidden = "batch_norm" in call.op._schema.name
    return hidden or call.op._schema.is_mutable or torch.Tag.nondeterministic_seeded in call.op.tags


def _needed(calls: list[Call], outputs: Tensors) -> list[Call]:
    wanted, kept = {id(x) for x in outputs}, []
    for call in reversed(calls):
        if _has_effect(call) or any(id(x) in wanted for x in tensors_in(call.result)):
            wanted.update(id(x) for x in tensors_in((call.args, call.kwargs)))
            kept.append(call)
    return kept[::-1]


def _without_constants(calls: list[Call], outputs: Tensors) -> list[Call]:
    """Drops calls whose recorded result can stand in for them."""
    exposed = {memory_of(x) for x in (*outputs, *(x for call in calls for x in _written(call)))}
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
