import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import agnostic as ag
from agnostic.special import _twins, sampled_matmul, scatter_add, sparse_matmul

N, D, K = 6, 9, 3


@pytest.fixture(params=["primitive", "twin"])
def form(request, be, monkeypatch):
    if request.param == "twin":
        monkeypatch.setattr(be, "primitives", {})


def problem(entries):
    rng = np.random.default_rng(0)
    rows, cols = (rng.integers(0, limit - 1, entries) for limit in (N, D))
    return [rng.normal(size=shape) for shape in (entries, (N, K), (D, K))], rows, cols


def products(params, rows, cols):
    values, a, b = params
    product = sparse_matmul(rows, cols, values, b, N)
    return product, sampled_matmul(rows, cols, a, b), scatter_add(values, cols, D)


@pytest.mark.parametrize("entries", [0, 1, 37])
def test_products_match_scipy(be_or_strict, entries, float64):
    (values, a, b), rows, cols = arguments = problem(entries)
    matrix = scipy.sparse.coo_array((values, (rows, cols)), (N, D))
    found = ag.convert(products(*ag.convert(arguments, be_or_strict)), "numpy")
    expected = matrix @ b, (a @ b.T)[rows, cols], matrix.sum(axis=0)
    for got, want in zip(found, expected, strict=True):
        assert_allclose(got, want, atol=1e-13, strict=True)


def check_derivatives(be, entries, transform):
    def loss(params, rows, cols):
        return sum(be.xp.sum(be.xp.sin(x)) for x in products(params, rows, cols))

    def derivatives(params, *indices):
        return be.value_and_grad(loss)(params, *indices), be.hvp(loss, params, params, *indices)

    found = ag.convert(transform(derivatives)(*ag.convert(problem(entries), be)), "numpy")
    for got, want in zip(*map(ag.tree.leaves, (found, dense_derivatives(entries))), strict=True):
        assert_allclose(got, want, rtol=1e-9, atol=1e-9)


def dense_derivatives(entries):
    import torch

    params, rows, cols = ag.convert(problem(entries), "torch")

    def loss(values, a, b):
        matrix = values.new_zeros(N, D).index_put((rows, cols), values, accumulate=True)
        return sum(x.sin().sum() for x in (matrix @ b, (a @ b.T)[rows, cols], matrix.sum(0)))

    value, grads = torch.autograd.functional.vjp(loss, tuple(params))
    return value, grads, torch.autograd.functional.vhp(loss, tuple(params), tuple(params))[1]


def test_compiled_derivatives_match_dense_autograd(be, form, float64):
    check_derivatives(be, 7, be.compile)


def test_eager_derivatives_match_dense_autograd(be, float64):
    check_derivatives(be, 37, lambda fn: fn)


def test_derivatives_of_many_entries_match_dense_autograd(be, float64):
    """Compiled code may hand products of this size to other kernels."""
    check_derivatives(be, 40_000, be.compile)


@pytest.mark.parametrize(
    ("given", "returned"), [("float32",) * 2, ("int32",) * 2, ("bool", "int32")]
)
def test_repeated_indices_add_up(be_or_strict, given, returned):
    be = be_or_strict
    total = scatter_add(be.asarray([1, 1, 1], given), be.asarray([0, 0, 1], "uint8"), 2)
    assert_array_equal(be.to_numpy(total), np.array([2, 1], returned), strict=True)


def test_half_precision_is_summed_in_float32(be):
    total = scatter_add(be.asarray(np.ones((1024, 1, 2)), "bfloat16"), be.asarray([0] * 1024), 1)
    assert be.to_numpy(total).dtype.name == "bfloat16"
    assert be.to_numpy(total).tolist() == [[[1024, 1024]]]


def test_a_huge_or_infinite_value_stays_in_its_row(be_or_strict):
    be = be_or_strict
    total = scatter_add(be.asarray([1e30, np.inf, np.nan, 1, 2]), be.asarray([0, 1, 2, 4, 4]), 5)
    assert_array_equal(be.to_numpy(total), np.float32([1e30, np.inf, np.nan, 0, 3]))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-99, 99)), max_size=70))
def test_the_twin_matches_bincount(entries):
    indices, values = np.array(entries, "int64").reshape(-1, 2).T
    assert_array_equal(_twins.scatter_add(np, values, indices, 5), np.bincount(indices, values, 5))


@pytest.mark.parametrize("bad", [-1, 3])
@pytest.mark.parametrize("entries", [4, 40_000])
def test_an_index_out_of_range_never_passes_unseen(be, form, bad, entries):
    good, x = be.asarray(np.zeros(entries, "int32")), be.asarray(np.ones((3, 3), "float32"))
    values, wrong = be.asarray(good, "float32"), be.asarray([0] * (entries - 1) + [bad])
    for call in (
        lambda i: scatter_add(values, i, 3),
        lambda i: sparse_matmul(good, i, values, x, 3),
        lambda i: sampled_matmul(i, good, x, x),
    ):
        with pytest.raises(ag.DataError, match=rf"below 3, but \w+\[{entries - 1}\] is {bad}"):
            call(wrong)
        if entries > 4 and not be.primitives:
            continue
        compiled = be.compile(call)
        compiled(good)
        try:
            assert np.isnan(be.to_numpy(compiled(wrong))).all()
        except ag.DataError as error:
            assert f"is {bad}" in str(error)


def test_bad_arguments_are_named(be):
    i, v, x = be.asarray([0, 1]), be.asarray([1.0, 2.0]), be.asarray([[1.0], [2.0]])
    for fn, arguments, message in [
        (scatter_add, (v, i[:1], 2), r"values is float32\[2\], indices is int32\[1\]"),
        (scatter_add, (v, v, 2), "integers for 'indices'"),
        (scatter_add, (v, [0, 1], 2), "an array for 'indices'"),
        (scatter_add, (v, i, -1), "as size, but got -1"),
        (sparse_matmul, (i, i, v, v, 2), r"dense is float32\[2\]"),
        (sparse_matmul, (i, i, v, x, 2.0), "as size, but got 2.0"),
        (sampled_matmul, (i, i, x, v[None]), r"b is float32\[1, 2\]"),
    ]:
        with pytest.raises(ag.DataError, match=message):
            fn(*arguments)
    if be.name != "numpy":
        with pytest.raises(
            ag.BackendError, match=f"'values' is a {be.name} .* 'indices' is a numpy"
        ):
            scatter_add(v, np.array([0, 1]), 2)
