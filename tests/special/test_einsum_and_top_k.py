import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import agnostic as ag
from agnostic.extend import dtype_name
from agnostic.special import einsum, top_k

INF, NAN = np.inf, np.nan
EQUATIONS = [
    ("ij,jk", (2, 3), (3, 4)),
    ("iij->j", (3, 3, 2)),
    ("...qd, ...kd -> ...qk", (2, 1, 3, 4), (5, 2, 4)),
    ("bA,ij,b,->jAi", (2, 3), (1, 4), (1,), ()),
    ("ij,jk->ki", (2, 0), (0, 3)),
]


def operands(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.integers(-3, 4, shape), "float32") for shape in shapes]


def drawn_equation(rng):
    sizes = dict(zip("abcDE", rng.choice([0, 1, 2, 3], 5, p=[0.04, 0.16, 0.4, 0.4]), strict=True))
    terms, shapes, stack = [], [], rng.integers(1, 4, 2)
    for _ in range(rng.integers(1, 5)):
        own = {c: 1 if rng.random() < 0.15 else n for c, n in sizes.items()}
        parts = [(c, [own[c]]) for c in rng.choice(list(sizes), rng.integers(0, 4))]
        if rng.random() < 0.4:
            lengths = [1 if rng.random() < 0.3 else n for n in stack[rng.integers(3) :]]
            parts.insert(rng.integers(len(parts) + 1), ("...", lengths))
        terms.append("".join(label for label, _ in parts))
        shapes.append([n for _, lengths in parts for n in lengths])
    left = ",".join(terms)
    kept = rng.permutation([c for c in sizes if c in left and rng.random() < 0.5] + ["..."])
    return left + ("->" + "".join(kept)) * (rng.random() < 0.7), shapes


def test_drawn_equations_match_numpy():
    rng = np.random.default_rng(0)
    for seed in range(400):
        subscripts, shapes = drawn_equation(rng)
        arrays = [x.astype("int32" if seed % 4 == 0 else "float32") for x in operands(shapes, seed)]
        expected = np.asarray(np.einsum(subscripts, *arrays))
        assert_array_equal(einsum(subscripts, *arrays), expected, subscripts, strict=True)


def check_equations(be):
    for subscripts, *shapes in EQUATIONS:
        arrays = operands(shapes)
        got = be.to_numpy(einsum(subscripts, *map(be.asarray, arrays)))
        assert_array_equal(got, np.einsum(subscripts, *arrays), subscripts, strict=True)


def test_equations_on_each_backend(be_or_strict):
    check_equations(be_or_strict)


def test_equations_on_mlx(mlx):
    check_equations(mlx)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [("bfloat16",) * 3, ("int8", "bool", "int32"), ("int32", "float32", "float32")],
)
def test_dtypes_of_einsum(be_or_mlx, left, right, result):
    be = be_or_mlx
    got = einsum("i,i", be.asarray(np.full(512, 2), left), be.asarray(np.ones(512), right))
    assert (dtype_name(got.dtype), float(be.to_numpy(got))) == (result, 1024)


def test_a_chain_is_contracted_from_its_narrow_end(monkeypatch):
    be, seen = ag.get_backend("numpy"), []

    def spy(subscripts, a, b):
        seen.append(np.einsum(subscripts, a, b))
        return seen[-1]

    monkeypatch.setattr(be, "primitives", {"einsum": spy})
    einsum("ij,kl,jk,l->i", *operands([(9, 9)] * 3 + [(9,)]))
    assert [x.shape for x in seen] == [(9,)] * 3


@pytest.mark.parametrize(
    ("subscripts", "shapes", "message"),
    [
        ("ij,jk", [(2, 3), (4, 5)], "operand 0 is float32[2, 3] and operand 1 is float32[4, 5]"),
        ("...,...", [(2,), (3,)], "equal lengths for '...'"),
        ("ii", [(1, 3)], "equal lengths for 'i'"),
        ("ij", [(2,)], "the axes 'ij' for the subscripts 'ij', but operand 0 is float32[2]"),
        ("i", [(2, 2)], "the axes 'i'"),
        ("i,j", [(2,)], "2 operands"),
        ("i->ii", [(2,)], "distinct letters"),
        ("i->j", [(2,)], "distinct letters"),
        ("i.->", [(2,)], "letters and at most one '...'"),
        ("i->->i", [(2,)], "letters and at most one '...'"),
        ("i", [], "and then the operands"),
    ],
)
def test_bad_subscripts_are_named(be, subscripts, shapes, message):
    with pytest.raises(ag.DataError, match=re.escape(message)):
        einsum(subscripts, *map(be.asarray, operands(shapes)))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_top_k_puts_nan_first_and_ties_in_order(be_or_mlx, dtype, float64):
    be, row = be_or_mlx, [-0.0, INF, -NAN, 2, 0, -INF, NAN, 2, -1, -0.0]
    values, indices = top_k(be.asarray(np.array([row, row]).T, dtype), 9, axis=0)
    assert (dtype_name(values.dtype), dtype_name(indices.dtype)) == (dtype, "int32")
    assert be.to_numpy(indices).T.tolist() == [[2, 6, 1, 3, 7, 0, 4, 9, 8]] * 2
    assert_array_equal(be.to_numpy(values)[:, 0].astype("f"), [NAN, NAN, INF, 2, 2, 0, 0, 0, -1])


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "bool"])
def test_top_k_matches_a_stable_sort(be_or_strict, dtype):
    be, x = be_or_strict, np.random.default_rng(0).integers(-9, 9, (2, 300)).astype(dtype)
    if dtype == "int32":
        x[:, 5:7] = -(2**31), 2**31 - 1
    for k in (0, 40):
        values, indices = map(be.to_numpy, top_k(be.asarray(x), k))
        expected = np.argsort(-x.astype("float64"), stable=True)[:, :k]
        assert_array_equal(indices, expected.astype("int32"), strict=True)
        assert_array_equal(values, np.take_along_axis(x, expected, 1), strict=True)


def test_the_gradient_of_top_k_reaches_the_chosen_entries(be):
    run = be.compile(be.value_and_grad(lambda x: be.xp.sum(top_k(x, 2)[0] ** 2)))
    run(be.asarray([9.0, 8, 0, 0]))
    assert_allclose(be.to_numpy(run(be.asarray([1.0, 3, 5, 3]))[1]), [0, 6, 10, 0])


def test_bad_arguments_of_top_k_are_named(be):
    x = be.asarray([1.0, 2.0])
    for k in (3, -1, 1.0):
        with pytest.raises(ag.DataError, match=r"0 to 2 as k, for axis -1 of float32\[2\]"):
            top_k(x, k)
    with pytest.raises(ag.DataError, match=r"an axis of float32\[2\], but got axis=1"):
        top_k(x, 1, axis=1)
