"""The functions of the Array API standard, and the array's operators and indexing."""

from typing import Any

from agnostic_conformance._areas._calls import (
    DIFFERENTIABLE,
    DISCRETE,
    INTEGRAL,
    SHAPED_BY_VALUES,
    Calls,
    arguments,
)
from agnostic_conformance._areas._derivatives import Inputs
from agnostic_conformance._case import DTYPES, Case, CaseContext, Skip


def _values(context: CaseContext, calls: Calls, inputs: Inputs) -> list[Any]:
    def compute(inputs: Inputs) -> dict[str, Any]:
        return {name: calls[name](context.backend.xp, *inputs[name]) for name in inputs}

    try:
        return [context.function(compute)(context.place(inputs))]
    except (IndexError, TypeError, ValueError):
        info = getattr(context.backend.xp, "__array_namespace_info__", None)
        if "mask" in calls and info and not info().capabilities()["boolean indexing"]:
            raise Skip("the framework has no results whose shapes depend on values") from None
        raise


def _case(name: str, calls: Calls, tolerance: float = 2e-6, **options: Any) -> Case:
    given = {"calls": calls, "inputs": arguments(calls)}
    return Case(f"namespace/{name}", _values, given, tolerance, **options)


CASES = [
    *[_case(name, x, quick=name == "binary") for name, x in (DIFFERENTIABLE | DISCRETE).items()],
    _case("integers", INTEGRAL, 0, dtypes=DTYPES[:1]),
    _case("shaped-by-values", SHAPED_BY_VALUES, 0, dtypes=DTYPES[:1], modes=("eager",)),
]
