"""`einsum`, as a sequence of products of two operands, each one batched `matmul`."""

import math
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

from agnostic.backend import Backend
from agnostic.backend._internal import (
    FLOATING,
    Array,
    Namespace,
    describe_array,
    dtype_name,
    portable,
)
from agnostic.errors import DataError
from agnostic.special._elementwise import cast, on_reals, widened_integers

_FIRST_UNNAMED = 0x100
"""The axes under an ellipsis get the characters from this one on, counting from the last axis."""


class _Term(NamedTuple):
    """An array, and one character for each of its axes."""

    labels: str
    x: Array


def einsum(subscripts: str, /, *operands: Array) -> Array:
    """Sums of products in Einstein's notation, as NumPy writes them.

    >>> import numpy as np
    >>> einsum("ij,j->i", np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([1.0, 10.0])).tolist()
    [21.0, 43.0]
    """

    def compute(backend: Backend, *arrays: Array) -> Array:
        inputs, output = _parse(subscripts, arrays)
        sizes = _sizes(subscripts, inputs, arrays)

        def contract(*arrays: Array) -> Array:
            terms = [_Term(*pair) for pair in zip(inputs, arrays, strict=True)]
            return _contract(backend, [_simple(backend.xp, x, sizes) for x in terms], output, sizes)

        dtypes = {dtype_name(x.dtype) for x in arrays}
        if all(name.startswith(("int", "uint", "bool")) for name in dtypes):
            whole = [widened_integers(backend, x) for x in arrays]
            widest = max(dtype_name(x.dtype) for x in whole)
            return contract(*[cast(backend, x, widest) for x in whole])
        # Half precision stays as it is for `matmul`, which accumulates in float32.
        as_given = len(dtypes) == 1 and dtypes <= set(FLOATING)
        return contract(*arrays) if as_given else on_reals(backend, contract, *arrays)

    if not isinstance(subscripts, str) or not operands:
        raise DataError(
            "Expected subscripts such as 'ij,jk->ik' and then the operands, but got "
            f"{describe_array(subscripts)} and {len(operands)} more arguments."
        )
    return portable(compute, **{f"operand {at}": x for at, x in enumerate(operands)})


def _parse(subscripts: str, arrays: Sequence[Array]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with every ellipsis written out."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    given = left.split(",")
    for term in (*given, right):
        if not set(term.replace("...", "", 1)) <= set(string.ascii_letters):
            raise _refused(subscripts, "letters and at most one '...' in a term", f"got {term!r}")
    if len(given) != len(arrays):
        raise _refused(subscripts, f"{len(given)} operands", f"got {len(arrays)}")
    inputs, most = [], 0
    for at, (term, x) in enumerate(zip(given, arrays, strict=True)):
        spare = x.ndim - len(term.replace("...", ""))
        if spare < 0 or (spare and "..." not in term):
            raise _refused(subscripts, f"the axes {term!r}", f"operand {at} is {describe_array(x)}")
        inputs.append(term.replace("...", _unnamed(spare)))
        most = max(most, spare)
    counts = Counter(left)
    if not arrow:
        right = "..." + "".join(sorted(c for c in counts if c.isalpha() and counts[c] == 1))
    named = right.replace("...", "")
    if len(set(named)) < len(named) or not set(named) <= set(counts):
        raise _refused(subscripts, "distinct letters of the operands after '->'", f"got {right!r}")
    return inputs, right.replace("...", _unnamed(most))


def _unnamed(count: int) -> str:
    return "".join([chr(_FIRST_UNNAMED + at) for at in reversed(range(count))])


def _sizes(subscripts: str, inputs: Sequence[str], arrays: Sequence[Array]) -> dict[str, int]:
    """The length of each label. An axis of length 1 broadcasts against those of other operands."""
    sizes: dict[str, int] = {}
    sources: dict[str, int] = {}
    for at, (labels, x) in enumerate(zip(inputs, arrays, strict=True)):
        for label, size in zip(labels, x.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label], sources[label] = size, at
            diagonal = size == x.shape[labels.index(label)]
            if not diagonal or size not in (1, sizes[label]):
                culprits = sorted({sources[label], at}) if diagonal else [at]
                found = [f"operand {n} is {describe_array(arrays[n])}" for n in culprits]
                name = label if label.isascii() else "..."
                raise _refused(subscripts, f"equal lengths for {name!r}", " and ".join(found))
    return sizes


def _refused(subscripts: str, expected: str, found: str) -> DataError:
    return DataError(f"Expected {expected} for the subscripts {subscripts!r}, but {found}.")


def _simple(xp: Namespace, term: _Term, sizes: dict[str, int]) -> _Term:
    """`term` with the diagonal of each repeated label, and without the axes that broadcast."""
    labels, x = term
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = labels.index(label), labels.rindex(label)
            rest, n = [at for at in range(x.ndim) if at not in pair], x.shape[pair[0]]
            shape = (*[x.shape[at] for at in rest], n * n)
            x = xp.reshape(xp.permute_dims(x, (*rest, *pair)), shape)
            labels, x = "".join([labels[at] for at in rest]) + label, x[..., :: n + 1] if n else x
    kept = "".join([c for c, n in zip(labels, x.shape, strict=True) if n == sizes[c]])
    return _Term(kept, x if kept == labels else xp.reshape(x, tuple([sizes[c] for c in kept])))


def _contract(backend: Backend, terms: list[_Term], output: str, sizes: dict[str, int]) -> Array:
    """Greedily: each time, the pair whose product frees the most memory, or else costs least."""

    def needed(*but: int) -> str:
        return output + "".join([x.labels for at, x in enumerate(terms) if at not in but])

    def volume(labels: Iterable[str]) -> int:
        return math.prod([sizes[c] for c in labels])

    def cost(pair: tuple[int, ...]) -> tuple[bool, int, int]:
        a, b = (set(terms[at].labels) for at in pair)
        growth = volume((a | b) & set(needed(*pair))) - volume(a) - volume(b)
        return a.isdisjoint(b), growth, volume(a | b)

    terms = [_summed(backend, x, needed(at)) for at, x in enumerate(terms)]
    while len(terms) > 1:
        pair = min(combinations(range(len(terms)), 2), key=cost) if terms[2:] else (0, 1)
        (left, a), (right, b) = terms[pair[0]], terms[pair[1]]
        labels = "".join([c for c in dict.fromkeys(needed(*pair)) if c in left + right])
        product = _Term(labels, _product(backend, a, b, left, right, labels))
        terms = [*[x for at, x in enumerate(terms) if at not in pair], product]
    return _arranged(backend.xp, terms[0], output)


def _summed(backend: Backend, term: _Term, needed: str) -> _Term:
    """`term`, summed over the labels that nothing else has."""
    xp, (labels, x) = backend.xp, term
    axes = tuple([at for at, c in enumerate(labels) if c not in needed])
    if axes and dtype_name(x.dtype) in FLOATING:
        x = on_reals(backend, partial(xp.sum, axis=axes), x)
    elif axes:
        x = xp.sum(x, axis=axes, dtype=x.dtype)
    return _Term("".join([c for c in labels if c in needed]), x)


def _product(backend: Backend, a: Array, b: Array, left: str, right: str, output: str) -> Array:
    native, labels = backend.primitives.get("einsum"), dict.fromkeys(left + right)
    floating, empty = dtype_name(a.dtype) in FLOATING, 0 in (*a.shape, *b.shape)
    if native is None or empty or not floating or len(labels) > len(string.ascii_letters):
        return portable_einsum(backend.xp, f"{left},{right}->{output}", a, b)
    letters = dict(zip(labels, string.ascii_letters, strict=False))
    return native("".join([letters.get(c, c) for c in f"{left},{right}->{output}"]), a, b)


def portable_einsum(xp: Namespace, subscripts: str, a: Array, b: Array) -> Array:
    """The twin of the primitive, for two operands of one dtype.

    Each label is in two or three of the terms, once in each, and has one length.
    """
    left, right, output = subscripts.replace("->", ",").split(",")
    sizes = dict(zip(left + right, (*a.shape, *b.shape), strict=True))
    batch = "".join([c for c in output if c in left and c in right])
    rows = "".join([c for c in left if c not in right])
    columns = "".join([c for c in right if c not in left])
    inner = "".join([c for c in left if c not in output])

    def matrices(term: _Term, *groups: str) -> Array:
        lengths = [math.prod([sizes[c] for c in group]) for group in groups]
        stack = [sizes[c] for c in batch]
        return xp.reshape(_arranged(xp, term, batch + "".join(groups)), (*stack, *lengths))

    a, b = matrices(_Term(left, a), rows, inner), matrices(_Term(right, b), inner, columns)
    if not inner:
        product = a * b
    elif dtype_name(a.dtype) in FLOATING:
        product = xp.matmul(a, b)
    else:  # few libraries multiply matrices of integers on every device
        product = xp.sum(a[..., None] * b[..., None, :, :], axis=-2, dtype=a.dtype)
    labels = batch + rows + columns
    product = xp.reshape(product, tuple([sizes[c] for c in labels]))
    return _arranged(xp, _Term(labels, product), output)


def _arranged(xp: Namespace, term: _Term, labels: str) -> Array:
    if term.labels == labels:
        return term.x
    return xp.permute_dims(term.x, tuple([term.labels.index(c) for c in labels]))
