"""Compiling a loop, and sharing its work among threads."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import xxhash
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model

from agnostic_numpy._nn._simd import TILE_COLUMNS
from agnostic_trace.fusion import HostEngine

In = np.ndarray
Out = np.ndarray
"""The arrays that a loop reads, and those that it also writes. Their last axes are contiguous."""

GRAIN = 1 << 14
"""About how many elements a thread takes at a time."""

inline = register_jitable(forceinline=True, error_model="numpy")

_INT64 = ir.IntType(64)


class TaskIterator(types.SimpleIteratorType):
    """A pointer to a thread's next task, the end of its range, and the address of all tasks."""


register_model(TaskIterator)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _INT64.as_pointer())
)


def _fields(builder: Any, pointer: Any) -> list[Any]:
    return [builder.gep(pointer, [_INT64(at)]) for at in range(3)]


@intrinsic
def share(typing: Any, tasks: Any) -> Any:
    """The tasks that this thread gets to first. `tasks` holds a cursor, an end and a step."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        state = cgutils.alloca_once(builder, _INT64, size=3)
        address = builder.ptrtoint(context.make_array(tasks)(context, builder, *args).data, _INT64)
        for field, x in zip(_fields(builder, state), (_INT64(0), _INT64(0), address), strict=True):
            builder.store(x, field)
        return state

    return TaskIterator("TaskIterator", types.int64)(tasks), emit


@lower_builtin("iternext", TaskIterator)
@iternext_impl(RefType.UNTRACKED)
def _next(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    at, stop, address = _fields(builder, *args)
    cursor, end, step = _fields(builder, builder.inttoptr(builder.load(address), at.type))
    with builder.if_then(builder.icmp_signed("==", builder.load(at), builder.load(stop))):
        builder.store(builder.atomic_rmw("add", cursor, builder.load(step), "monotonic"), at)
        builder.store(builder.add(builder.load(at), builder.load(step)), stop)
    task = builder.load(at)
    builder.store(builder.add(task, _INT64(1)), at)
    result.set_valid(builder.icmp_signed("<", task, builder.load(end)))
    result.yield_(task)


class Kernel:
    """A loop `for task in share(tasks)`, compiled at its first call.

    What a task computes must not depend on the thread that runs it, so neither does the result.
    """

    def __init__(self, loop: Any) -> None:
        self._loop, self._compiled = loop, None

    def __call__(self, count: int, cost: int, *args: Any, keep: Any = None) -> None:
        """Run `count` tasks, each as much work as an elementwise pass over `cost` elements.

        `keep` holds arrays given by address, on which threads may still work after an interrupt.
        """
        tasks = np.array([0, count, max(1, GRAIN // cost)], np.int64)
        loop = self._compiled = self._compiled or self._compile(tasks, *args)
        engine = HostEngine()
        engine.threads = min(engine.threads, count)
        launch: Any = SimpleNamespace(job=tasks, elements=count * cost, keep=keep)
        launch.kernel = lambda tasks: loop(tasks, *args)
        engine.job([launch])()
        del launch.kernel, launch.keep  # an idle thread would keep the arrays

    def _compile(self, *args: Any) -> Any:
        loop = self._loop
        signature = tuple(
            numba.typeof(x).copy(layout="A", readonly=kind == "In")
            if isinstance(x, np.ndarray)
            else numba.typeof(x)
            for x, kind in zip(args, loop.__annotations__.values(), strict=False)
        )
        # Numba names cache files after the function, and watches only the file that holds it.
        loop.__qualname__ = f"{loop.__name__}_{_sources()}"
        options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        try:
            return numba.njit(signature, cache=True, **options)(loop)
        except Exception:  # the cache is read-only, full or damaged; any other fault comes again
            return numba.njit(signature, **options)(loop)


@cache
def _sources() -> str:
    texts = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return xxhash.xxh32_hexdigest(b"".join(texts), seed=TILE_COLUMNS)
