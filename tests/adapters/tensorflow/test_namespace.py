"""Every function of the namespace against array-api-strict: eagerly, in a graph and under XLA."""

import inspect
import zlib
from dataclasses import dataclass
from operator import attrgetter

import array_api_strict as strict
import numpy as np
import pytest
import tensorflow as tf

import agnostic as ag

be = ag.get_backend("tensorflow")
xp = be.xp

BOOL = ["bool"]
SIGNED = ["int32", "int8", "int16", "int64"]
INTEGER = [*SIGNED, "uint8", "uint16", "uint32", "uint64"]
FLOAT = ["float32", "float64"]
COMPLEX = ["complex64", "complex128"]
REAL, INEXACT = FLOAT + INTEGER, FLOAT + COMPLEX
NUMERIC = REAL + COMPLEX
ANY = NUMERIC + BOOL
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-30, 1e30, np.inf, -np.inf, np.nan]


@dataclass
class Case:
    """`call(function, namespace, *arrays)` on random arrays of these shapes, in each dtype."""

    dtypes: list
    shapes: list
    call: object = lambda f, xp, *arrays: f(*arrays)
    xla: bool = True
    traced: bool = True


def given(dtypes, shapes, *args, **kwargs):
    return Case(dtypes, shapes, lambda f, xp, *arrays: f(*arrays, *args, **kwargs))


def made(*args, dtypes=ANY, **kwargs):
    return Case(dtypes, [()], lambda f, xp, x: f(*args, dtype=x.dtype, **kwargs))


def indices(xp, values):
    return xp.asarray(values, dtype=xp.int32)


def small(xp, x, below):
    return x % xp.asarray(below, dtype=x.dtype)


def nonzero(xp, x):
    return xp.where(x == 0, xp.ones_like(x), x)


def definite(xp, x):
    return x @ xp.conj(x.mT) + xp.eye(3, dtype=x.dtype)


def reductions(dtypes, **kwargs):
    options = [{}, {"axis": -1, "keepdims": True}, {"axis": (0, 2)}, {"keepdims": True}]
    return [given(dtypes, [(3, 4, 2)], **option, **kwargs) for option in options]


def qr_product(f, xp, x, **kwargs):
    result = f(x, **kwargs)
    return result.Q @ result.R, xp.abs(result.R)


def svd_product(f, xp, x, **kwargs):
    u, s, vh = result = f(x, **kwargs)
    return (u[..., :3] * s[..., None, :]) @ vh, result.S, xp.conj(u.mT) @ u


def eigh_product(f, xp, x):
    values, vectors = result = f(definite(xp, x))
    return result.eigenvalues, (vectors * values[..., None, :]) @ xp.conj(vectors.mT)


def eig_sums(f, xp, x):
    """The order of eigenvalues and the phase of vectors are open, and these depend on neither."""
    result = f(x)
    values, vectors = result if isinstance(result, tuple) else (result, None)
    restored = (
        [] if vectors is None else [(vectors * values[..., None, :]) @ xp.linalg.inv(vectors)]
    )
    return [xp.sum((values / 4) ** n, axis=-1) for n in (1, 2, 3)] + restored


def of_rank_two(xp, x):
    return xp.concat([x[..., :2], xp.zeros_like(x[..., :1])], axis=-1)


def sorted_unique(f, xp, x):
    """The standard leaves the order open, so compare what does not depend on it."""
    result = f(x)
    parts = result._asdict() if isinstance(result, tuple) else {"values": result}
    values, inverse = parts["values"], parts.pop("inverse_indices", None)
    order = xp.argsort(values)
    restored = [] if inverse is None else [values[inverse]]
    return [xp.take(part, order) for part in parts.values()] + restored


UNARY = {
    "abs negative positive square sign round conj real isfinite isinf isnan": NUMERIC,
    "acos acosh asin asinh atan atanh cos cosh exp expm1 log log10 log1p log2": INEXACT,
    "sin sinh sqrt tan tanh": INEXACT,
    "reciprocal": FLOAT,
    "ceil floor trunc": REAL,
    "signbit": FLOAT,
    "imag": COMPLEX,
    "bitwise_invert": INTEGER + BOOL,
    "logical_not": BOOL,
}
BINARY = {
    "add subtract multiply": NUMERIC,
    "equal not_equal": ANY,
    "divide pow": INEXACT,
    "greater greater_equal less less_equal maximum minimum": REAL,
    "atan2 copysign hypot logaddexp nextafter": FLOAT,
    "bitwise_and bitwise_or bitwise_xor": INTEGER + BOOL,
    "logical_and logical_or logical_xor": BOOL,
}
M, CUBE, SQUARES, PAIR = [(4, 3)], [(3, 4, 2)], [(2, 3, 3)], [(4, 3), (3,)]
GROUPS = {
    **{names: [Case(dtypes, M)] for names, dtypes in UNARY.items()},
    **{names: [Case(dtypes, PAIR)] for names, dtypes in BINARY.items()},
    "reciprocal": [Case(COMPLEX, M, lambda f, xp, x: f(nonzero(xp, x)))],
    "floor_divide remainder": [Case(REAL, PAIR, lambda f, xp, x, y: f(x, nonzero(xp, y)))],
    "pow": [
        Case(INTEGER, PAIR, lambda f, xp, x, y: f(x, small(xp, y, 5))),
        *[given(NUMERIC, M, n) for n in (0, 1, 2, 3)],
    ],
    "bitwise_left_shift bitwise_right_shift": [
        Case(INTEGER, [(40,), (40,)], lambda f, xp, x, y: f(x, small(xp, y, 70))),
        *[given(INTEGER, M, n) for n in (0, 7, 31, 64)],
    ],
    "clip": [
        given(REAL, M, 1, 3),
        given(REAL, M, max=2),
        given(REAL, M),
        Case(REAL, PAIR, lambda f, xp, x, y: f(x, min=y)),
    ],
    "where": [Case(ANY, PAIR, lambda f, xp, x, y: f(x == x[:1, :], x, y))],
    "sum": [*reductions(NUMERIC), given(FLOAT, [(0, 2)], axis=0), given(FLOAT, M, axis=())],
    "prod": [
        *reductions(INEXACT),
        Case(INTEGER, M, lambda f, xp, x: f(x, axis=0, dtype=x.dtype)),
    ],
    "mean": reductions(INEXACT),
    "max min": reductions(REAL),
    "all any count_nonzero": reductions(ANY),
    "std var": reductions(FLOAT) + reductions(FLOAT, correction=1),
    "cumulative_sum cumulative_prod": [
        given(INEXACT, [(5,)]),
        given(INEXACT, M, axis=0, include_initial=True),
        Case(INTEGER, M, lambda f, xp, x: f(x, axis=-1, dtype=x.dtype)),
    ],
    "diff": [
        given(NUMERIC, M, axis=0, n=2),
        Case(FLOAT, M * 3, lambda f, xp, x, y, z: f(x, prepend=y, append=z)),
    ],
    "argmax argmin": [
        given(REAL, M),
        given(REAL, M, keepdims=True),
        given(REAL, CUBE, axis=1),
        given(FLOAT, CUBE, axis=-3, keepdims=True),
    ],
    "argsort sort": [
        given(REAL, [(2, 40)]),
        given(REAL, [(40, 2)], axis=0, descending=True),
        given(FLOAT, [(0,)]),
    ],
    "searchsorted": [
        Case(REAL, [(9,), (4, 3)], lambda f, xp, x, y: f(xp.sort(x), y)),
        Case(REAL, [(9,)], lambda f, xp, x: f(x, x, side="right", sorter=xp.argsort(x))),
    ],
    "isin": [
        Case(INTEGER, M, lambda f, xp, x: f(x, x[1:3, :])),
        given(INTEGER, [(4, 3), (0,)]),
    ],
    "nonzero": [Case(ANY, CUBE, xla=False)],
    "unique_all unique_counts unique_inverse unique_values": [
        Case(REAL, [(6, 5)], sorted_unique, xla=False),
        Case(FLOAT, [(0,)], xla=False),
    ],
    "broadcast_arrays": [Case(ANY, [(4, 1), (3,), ()])],
    "broadcast_to": [given(ANY, [(1, 3)], (2, 4, 3)), given(FLOAT, [()], ())],
    "concat": [
        Case(ANY, M * 2, lambda f, xp, x, y: f([x, y], axis=-1)),
        Case(FLOAT, PAIR, lambda f, xp, x, y: f((x, y), axis=None)),
    ],
    "stack": [Case(ANY, M * 2, lambda f, xp, x, y: f([x, y], axis=-1))],
    "unstack": [given(ANY, M, axis=1)],
    "expand_dims": [given(ANY, M, axis=-1), given(FLOAT, M, axis=(3, 0))],
    "squeeze": [given(ANY, [(1, 3, 1)], axis=(0, -1)), given(FLOAT, [(1, 1)], axis=())],
    "flip": [given(ANY, M), given(FLOAT, CUBE, axis=(0, -1))],
    "moveaxis": [given(ANY, CUBE, 0, -1), given(FLOAT, CUBE, (0, 1), (2, 0))],
    "permute_dims": [given(ANY, CUBE, (2, 0, 1))],
    "reshape": [given(ANY, M, (2, -1)), given(FLOAT, [(1,)], ())],
    "repeat": [
        given(ANY, M, 2),
        given(FLOAT, M, 3, axis=-2),
        Case(FLOAT, M, lambda f, xp, x: f(x, indices(xp, [2, 0, 1]), axis=1), xla=False),
    ],
    "roll": [
        given(ANY, M, 5),
        given(FLOAT, M, (1, -1), axis=(0, 1)),
        given(FLOAT, M, 2, axis=(0, 1)),
    ],
    "tile": [given(ANY, M, (2,)), given(FLOAT, M, (2, 1, 2))],
    "take": [
        Case(ANY, M, lambda f, xp, x: f(x, indices(xp, [2, -1, 0, 2]), axis=0)),
        Case(FLOAT, [(5,)], lambda f, xp, x: f(x, indices(xp, [-5, 4]))),
    ],
    "take_along_axis": [
        Case(ANY, M, lambda f, xp, x: f(x, indices(xp, [[2, -1, 0], [1, 1, 3]]), axis=0)),
        Case(FLOAT, M, lambda f, xp, x: f(x, indices(xp, [[2, -1]]))),
    ],
    "tril triu": [given(ANY, M), given(FLOAT, CUBE, k=-1), given(FLOAT, M, k=7)],
    "meshgrid": [given(NUMERIC, [(2,), (3,), (4,)]), given(FLOAT, [(2,), (3,)], indexing="ij")],
    "zeros ones": [made((2, 3)), made(()), made(4)],
    "full": [
        made((2, 3), True, dtypes=BOOL),
        made(2, 7, dtypes=NUMERIC),
        made((), 0.1, dtypes=FLOAT),
    ],
    "empty": [Case(ANY, [()], lambda f, xp, x: xp.ones_like(f((2, 3), dtype=x.dtype)))],
    "empty_like": [Case(ANY, M, lambda f, xp, x: xp.ones_like(f(x)))],
    "zeros_like ones_like": [Case(ANY, M), Case(FLOAT, M, lambda f, xp, x: f(x, dtype=xp.int8))],
    "full_like": [given(NUMERIC, M, 3), given(FLOAT, M, -np.inf)],
    "arange": [
        made(5, dtypes=REAL),
        made(9, 2, -3, dtypes=REAL),
        made(3, 1, dtypes=REAL),
        made(0.1, 2, 0.3, dtypes=FLOAT),
    ],
    "linspace": [made(0, 1, 7, dtypes=INEXACT), made(2, -1, 3, endpoint=False, dtypes=FLOAT)],
    "eye": [made(3), made(2, 4, k=1), made(3, k=-5)],
    "asarray": [Case(ANY, M), made([[1, 0], [0, 1]]), made(0.1, dtypes=FLOAT)],
    "from_dlpack": [Case(ANY, M, traced=False)],
    "astype": [
        Case(ANY, M, lambda f, xp, x: f(x, xp.complex128)),
        Case(REAL + BOOL, M, lambda f, xp, x: [f(x, xp.float32), f(x, xp.int16), f(x, xp.bool)]),
    ],
    "matmul linalg.matmul": [
        Case(NUMERIC, [(4, 3), (3, 2)]),
        Case(NUMERIC, [(2, 1, 4, 3), (5, 3, 2)]),
        *[Case(FLOAT, shapes) for shapes in ([(3,), (3,)], [(3,), (2, 3, 4)], PAIR)],
    ],
    "matrix_transpose linalg.matrix_transpose": [Case(ANY, CUBE)],
    "tensordot linalg.tensordot": [
        Case(NUMERIC, [(3, 4, 2), (4, 2, 5)]),
        given(FLOAT, PAIR, axes=0),
        given(FLOAT, [(3, 4, 2), (2, 3)], axes=([0, -1], [1, 0])),
    ],
    "vecdot linalg.vecdot": [Case(NUMERIC, PAIR), given(FLOAT, [(2, 4, 3), (4, 1)], axis=-2)],
    "linalg.outer": [Case(NUMERIC, [(3,), (4,)])],
    "linalg.diagonal linalg.trace": [given(INEXACT, CUBE, offset=k) for k in (0, 1, -1, 5)],
    "linalg.cholesky": [
        Case(
            INEXACT, SQUARES, lambda f, xp, x: [f(definite(xp, x), upper=u) for u in (False, True)]
        )
    ],
    "linalg.inv": [Case(INEXACT, SQUARES, lambda f, xp, x: f(definite(xp, x)))],
    "linalg.det linalg.slogdet": [Case(INEXACT, SQUARES, lambda f, xp, x: f(-definite(xp, x)))],
    "linalg.solve": [
        Case(INEXACT, [(2, 3, 3), right], lambda f, xp, x, y: f(definite(xp, x), y))
        for right in ((3,), (3, 2), (4, 1, 3, 2))
    ],
    "linalg.eigh": [Case(INEXACT, SQUARES, eigh_product)],
    "linalg.eigvalsh": [Case(INEXACT, SQUARES, lambda f, xp, x: f(definite(xp, x)))],
    "linalg.eig linalg.eigvals": [Case(INEXACT, SQUARES, eig_sums, xla=False)],
    "linalg.cross": [Case(NUMERIC, PAIR), given(FLOAT, [(2, 3, 4), (3, 1)], axis=-2)],
    "linalg.matrix_power": [
        Case(INEXACT, SQUARES, lambda f, xp, x: [f(definite(xp, x) / 8, n) for n in (0, 1, 3, -2)])
    ],
    "linalg.matrix_rank linalg.pinv": [
        Case(INEXACT, CUBE),
        Case(INEXACT, M, lambda f, xp, x: [f(of_rank_two(xp, x)), f(x.mT, rtol=0.6), f(0 * x)]),
        Case(FLOAT, CUBE, lambda f, xp, x: f(x, rtol=xp.asarray([0.1, 0.9, 0.5]))),
    ],
    "linalg.qr": [
        Case(INEXACT, M, qr_product),
        Case(FLOAT, M, lambda *args: qr_product(*args, mode="complete")),
    ],
    "linalg.svd": [
        Case(INEXACT, M, svd_product),
        Case(FLOAT, M, lambda *args: svd_product(*args, full_matrices=False)),
    ],
    "linalg.svdvals": [Case(INEXACT, CUBE)],
    "linalg.vector_norm": [
        *reductions(INEXACT),
        *[given(INEXACT, M, axis=0, ord=p) for p in (0, 1, 3, 0.5, -1, np.inf, -np.inf)],
    ],
    "linalg.matrix_norm": [
        given(INEXACT, CUBE, keepdims=True),
        *[given(INEXACT, M, ord=p) for p in ("nuc", 1, -1, 2, -2, np.inf, -np.inf)],
    ],
}
CASES = {}
for names, cases in GROUPS.items():
    for name in names.split():
        CASES.setdefault(name, []).extend(cases)

# These give no arrays. test_dtypes.py compares them.
ELSEWHERE = "__array_namespace_info__ broadcast_shapes can_cast finfo iinfo isdtype result_type"
ELSEWHERE = set(ELSEWHERE.split())
# Results in the default integer dtype, which has 64 bits in the reference.
DEFAULT_INTEGER = ("arg", "count", "linalg.matrix_rank", "nonzero", "searchsorted", "sum", "unique")


def sample(rng, shape, dtype):
    """Random values with zeros and ties among them."""
    if dtype in INTEGER:
        values = rng.integers(0 if dtype.startswith("u") else -100, 100, shape)
    else:
        values = 2 * rng.normal(size=shape) + (1j * rng.normal(size=shape) if "x" in dtype else 0)
    tied = np.where(rng.random(shape) < 0.3, rng.choice([0, 2, 3], shape), values)
    return np.asarray(values > 0 if dtype == "bool" else tied).astype(dtype)


def inputs(name, case, dtype):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return [sample(rng, shape, dtype) for shape in case.shapes]


def run(namespace, name, case, arrays):
    with np.errstate(all="ignore"):
        return case.call(attrgetter(name)(namespace), namespace, *map(namespace.asarray, arrays))


def check(name, case, arrays, got, where):
    expected = run(strict, name, case, arrays)
    if not isinstance(expected, (tuple, list)):
        got, expected = [got], [expected]
    for ours, theirs in zip(got, expected, strict=True):
        assert be.is_wrapped(ours), where
        ours, theirs = be.to_numpy(ours), np.from_dlpack(theirs)
        if name.startswith(DEFAULT_INTEGER) and ours.dtype in ("int32", "uint32"):
            theirs = theirs.astype(ours.dtype.name)
            assert theirs.dtype.kind == ours.dtype.kind
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        if theirs.dtype.kind in "fc" and name != "nextafter":
            tolerance = (100 if "linalg" in name else 16) * np.finfo(theirs.dtype).eps
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=where)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=where)


def functions(namespace, prefix=""):
    return {
        prefix + name: value
        for name, value in vars(namespace).items()
        if callable(value) and (name[0].islower() or name == "__array_namespace_info__")
    }


def test_no_function_is_missing_or_untested():
    standard = {name for name in functions(strict) if "array_api_strict" not in name}
    linalg = functions(strict.linalg, "linalg.")
    standard |= {name for name, f in linalg.items() if f.__module__ == strict.linalg.__name__}
    assert len(standard) > 160
    assert {*functions(xp), *functions(xp.linalg, "linalg.")} == standard
    assert set(CASES) | ELSEWHERE == standard


def test_no_constant_dtype_or_array_attribute_is_missing():
    absent = {name for name in strict.__all__ if not hasattr(xp, name)}
    assert {name for name in absent if "flags" not in name.lower()} == {"fft", "__version__"}
    members = vars(type(strict.ones(1))).items()
    names = {name for name, x in members if inspect.isfunction(x) or isinstance(x, property)}
    names = {name for name in names if name[0] != "_" or name[-1] == "_"}
    # Python derives `+=` from `+`, and the buffer protocol is not the standard's.
    in_place = {f"__i{name[2:]}" for name in names}
    assert names - in_place - {"__buffer__", "__release_buffer__"} <= set(dir(xp.ones(1)))


def test_keywords_and_defaults_are_the_standards():
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    for name in {*CASES, *ELSEWHERE}:
        ours, theirs = (described(attrgetter(name)(space)) for space in (xp, strict))
        if name in ("astype", "expand_dims", "from_dlpack"):  # the reference has its own defaults
            ours, theirs = ([parameter[:2] for parameter in each] for each in (ours, theirs))
        assert ours == theirs, name


@pytest.mark.parametrize("name", CASES)
def test_eager_results_in_every_dtype(name):
    for number, case in enumerate(CASES[name]):
        for dtype in case.dtypes:
            arrays = inputs(name, case, dtype)
            check(name, case, arrays, run(xp, name, case, arrays), f"case {number}, {dtype}")


def traced_together(names, *, xla):
    """Run the cases of these functions in one graph, since building one takes long."""
    jobs = [
        (name, case, inputs(name, case, case.dtypes[0]))
        for name in names
        for case in CASES[name]
        if case.traced and (case.xla or not xla)
    ]

    def all_cases(groups):
        return [run(xp, *job[:2], group) for job, group in zip(jobs, groups, strict=True)]

    def spec(x):
        return tf.TensorSpec([None, *x.shape[1:]] if x.ndim else [], x.dtype)

    groups = [[tf.constant(x) for x in arrays] for _, _, arrays in jobs]
    specs = [[spec(x) for x in arrays] for _, _, arrays in jobs]
    function = be.compile(all_cases) if xla else tf.function(all_cases, [specs], autograph=False)
    results = function(tf.nest.map_structure(be.wrap, groups) if xla else groups)
    for job, got in zip(jobs, results, strict=True):
        check(*job, got, job[0])


@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("xla", [False, True], ids=["unknown batch size", "xla"])
def test_traced_results(xla, part):
    traced_together(list(CASES)[part::4], xla=xla)


@pytest.mark.parametrize("dtype", FLOAT)
@pytest.mark.parametrize("compiled", [False, True])
def test_zeros_infinities_and_nan(dtype, compiled):
    x = np.array(SPECIAL, dtype)
    one, two = Case(FLOAT, []), Case(FLOAT, [], lambda f, xp, x: f(x[:, None], x))
    jobs = [
        (name, case)
        for table, case in ((UNARY, one), (BINARY, two))
        for names, dtypes in table.items()
        for name in names.split()
        if dtype in dtypes
    ]
    jobs += [(name, one) for name in ("max", "min", "argmax", "argmin", "sort", "argsort")]
    jobs += [("remainder", two), ("clip", Case(FLOAT, [], lambda f, xp, x: f(x, -1, 1)))]

    def all_cases(x):
        return [run(xp, name, case, [x]) for name, case in jobs]

    results = (be.compile(all_cases) if compiled else all_cases)(xp.asarray(x))
    for (name, case), got in zip(jobs, results, strict=True):
        check(name, case, [x], got, name)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_keeps_its_dtype_and_follows_float32(half):
    for name, cases in CASES.items():
        case = cases[0]
        decomposes = name.startswith("linalg") and "norm" not in name
        if (
            "float32" not in case.dtypes
            or decomposes
            or name in ("nextafter", "astype", "from_dlpack")
        ):
            continue
        halves = [xp.asarray(x, dtype=half) for x in inputs(name, case, "float32")]
        got, wide = (
            tf.nest.flatten(run(xp, name, case, arrays))
            for arrays in (halves, [xp.astype(x, xp.float32) for x in halves])
        )
        for ours, theirs in zip(got, wide, strict=True):
            assert ours.dtype == (half if theirs.dtype == xp.float32 else theirs.dtype), name
            ours, theirs = (
                np.asarray(xp.astype(xp.astype(x, half), "float32")) for x in (ours, theirs)
            )
            tolerance = 4 * xp.finfo(half).eps
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=name)
