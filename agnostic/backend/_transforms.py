"""`value_and_grad` and `hvp` over trees, on top of an adapter's flat `differentiate`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from agnostic.backend._arrays import FLOATING, Array, describe_array, dtype_name, non_parameters
from agnostic.backend._split import GAP, Split
from agnostic.errors import BackendError
from agnostic.tree._path import describe
from agnostic.tree._structure import Tree, align, flatten

if TYPE_CHECKING:
    from agnostic.backend._protocol import Backend


def branch_error() -> BackendError:
    """The error for reading a traced value, worded the same on every backend."""
    return BackendError(
        "A compiled function cannot branch on an array's value or read it as a Python number, "
        "because the result would be frozen at the first call. Use xp.where, return the value, or "
        "run without compiling (compile=False)."
    )


def _parameters(backend: Backend, params: Tree) -> tuple[Split, dict[int, Any]]:
    """The parameters, with `None` for the leaves that get no gradient, and those by position."""
    split = Split(backend, params, "the parameters")
    for position, leaf in enumerate(split.leaves):
        floating = split.frame[position] is GAP and dtype_name(leaf.dtype) in FLOATING
        if not floating and leaf is not None:
            others = {at: split.leaves[at] for at in non_parameters(split.leaves, split.structure)}
            if position not in others:
                raise BackendError(
                    f"Gradients need real floating-point arrays, but {split.path(position)} is "
                    f"{describe_array(leaf)}. Make it one, or pass it as a later argument."
                )
            rest = [None if at in others else x for at, x in enumerate(split.leaves)]
            return _parameters(backend, split.structure.unflatten(rest))[0], others
    return split, {}


def _loss_and_aux(backend: Backend, result: Any, has_aux: bool) -> tuple[Array, Tree]:
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise BackendError(
            f"With has_aux=True the function must return (loss, aux), not {describe_array(result)}."
        )
    loss, aux = result if has_aux else (result, None)
    if not backend.owns(loss) or tuple(loss.shape) != () or dtype_name(loss.dtype) not in FLOATING:
        fix = "Pass has_aux=True" if isinstance(loss, tuple) else "Reduce it with xp.sum or xp.mean"
        raise BackendError(
            f"The loss must be a floating-point scalar array of {backend.name}, but it is "
            f"{describe_array(loss)}. {fix}."
        )
    return loss, aux


def value_and_grad(backend: Backend, fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def with_gradient(params: Tree, *args: Any, **kwargs: Any) -> Any:
        inputs, others = _parameters(backend, params)
        args, kwargs = _wrap_arguments(backend, args, kwargs)
        seen: list[Split] = []

        def flat(arrays: list[Array]) -> list[Array]:
            result = fn(_with_leaves(backend, inputs.fill(arrays), others), *args, **kwargs)
            seen.append(Split(backend, _loss_and_aux(backend, result, has_aux), "the result"))
            return seen[-1].arrays

        values, grads = backend.differentiate(flat, inputs.arrays)
        outputs = seen[-1]
        values, grads = inputs.returned(backend, values), inputs.returned(backend, grads)
        loss, aux = outputs.fill(values)
        return ((loss, aux) if has_aux else loss), inputs.fill(grads)

    return with_gradient


def _with_leaves(backend: Backend, tree: Tree, others: dict[int, Any]) -> Tree:
    if not others:
        return tree
    leaves, structure = flatten(tree)
    for position, x in others.items():
        leaves[position] = backend.wrap(x) if backend.owns(x) else x
    return structure.unflatten(leaves)


def _wrap_arguments(backend: Backend, args: Any, kwargs: Any) -> Any:
    """Arguments with their arrays wrapped. One that needs no change is passed on as it is."""

    def wrap(argument: Tree) -> Tree:
        leaves, structure = flatten(argument)
        wrapped = [backend.wrap(x) if backend.owns(x) else x for x in leaves]
        unchanged = all(new is old for new, old in zip(wrapped, leaves, strict=True))
        return argument if unchanged else structure.unflatten(wrapped)

    return [wrap(x) for x in args], {name: wrap(x) for name, x in kwargs.items()}


def hvp(backend: Backend, fn: Callable[..., Any], params: Tree, vector: Tree, args: Any) -> Tree:
    leaves, structure = flatten(params)
    aligned = align(structure, vector)
    for position in non_parameters(leaves, structure):
        leaves[position] = aligned[position] = None
    for path, p, v in zip(structure.paths(), leaves, aligned, strict=True):
        if describe_array(p) != describe_array(v):
            raise BackendError(
                f"The vector must match the parameters, but at {describe(path)} it is "
                f"{describe_array(v)} and the parameter is {describe_array(p)}."
            )
    directions = Split(backend, structure.unflatten(aligned), "the vector").arrays

    def slope(params: Tree) -> Array:
        grads = Split(backend, backend.value_and_grad(fn)(params, *args)[1], "the gradient").arrays
        return sum(backend.xp.sum(g * v) for g, v in zip(grads, directions, strict=True))

    return backend.value_and_grad(slope)(params)[1]
