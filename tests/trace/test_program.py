"""Emitted programs and reverse mode: what they compute, keep and share."""

import gc
import itertools
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic as ag
from agnostic_trace._array import Tracer
from agnostic_trace._program import Program
from agnostic_trace._tape import Tape

be = ag.get_backend("numpy")
xp = be.xp


def operations(fn, *arrays):
    """The names of the calls in the emitted source of `fn`."""
    with Tape(be, Tracer, readable=False) as tape:
        inputs = [tape.input(x) for x in arrays]
        source = Program(tape, inputs, ag.tree.leaves(fn(*inputs))).source
    return [line.split()[2].rpartition("_v")[0] for line in source.splitlines() if " = " in line]


def peak_bytes(fn):
    tracemalloc.start()
    try:
        fn()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_separate(results, others):
    for x in results:
        assert isinstance(x, np.ndarray) and x.flags.writeable and x.flags.c_contiguous
    for a, b in [*itertools.combinations(results, 2), *itertools.product(results, others)]:
        assert not np.shares_memory(a, b)


def test_dead_code_is_dropped():
    assert operations(lambda x: (xp.exp(x), xp.sin(x) + 1)[1], np.ones(2)) == ["sin", "add"]


def test_only_wanted_gradients_are_computed():
    def gradient(w, x):
        return be.value_and_grad(lambda w: xp.sum(xp.tanh(x @ w)))(w)[1]

    assert operations(gradient, np.ones((2, 2)), np.ones((3, 2))).count("matmul") == 2


def test_slices_of_one_array_share_one_buffer():
    gradient = be.value_and_grad(lambda x: xp.sum(xp.stack([row * row for row in x])))
    assert operations(gradient, np.ones((5, 2))).count("assemble") == 1


def test_temporaries_are_reused_or_freed():
    def chain(x):
        for _ in range(20):
            x = xp.sin(x) * 2
        return x

    x = np.ones(100_000)
    for fn, arrays in ((chain, 1), (lambda x: xp.roll(chain(xp.roll(chain(x), 1)), 1), 2)):
        fast = be.compile(fn)
        np.testing.assert_array_equal(fast(x), fn(x))
        assert peak_bytes(lambda fast=fast: fast(x)) < (arrays + 0.5) * x.nbytes


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * 0.5 - b,
    lambda a, b: xp.tanh(a),
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: xp.real(a),
    lambda a, b: xp.reshape(a, (2, 2)),
    lambda a, b: xp.astype(a, xp.float64, copy=False),
    lambda a, b: xp.broadcast_to(xp.mean(a, axis=0), (2, 2)),
    lambda a, b: xp.where(a > b, a, -b),
    lambda a, b: be.stop_gradient(a),
]


@given(st.lists(st.tuples(*[st.integers(0, 99)] * 3), min_size=12, max_size=30))
def test_reusing_memory_never_changes_a_result(recipe):
    def fn(x):
        values = [x, x + 1]
        for step, a, b in recipe:
            recent = values[-4:]
            values.append(STEPS[step % len(STEPS)](*(recent[i % len(recent)] for i in (a, b))))
        return values[-3:]

    x = np.array([[0.5, -1.0], [2.0, 0.25]])
    expected, results = fn(x.copy()), be.compile(fn)(x)
    np.testing.assert_array_equal(results, expected)
    np.testing.assert_array_equal(x, [[0.5, -1.0], [2.0, 0.25]])
    assert_separate(results, [x])


def test_changing_a_result_or_a_captured_array_does_not_reach_later_calls():
    captured, x = np.arange(3.0), np.ones(3)

    def fn(x):
        y = x + captured
        return captured, captured[1:], xp.zeros(3), xp.broadcast_to(captured, (2, 3)), x, y, y

    fast = be.compile(fn)
    expected, first = [a.copy() for a in fn(x)], fast(x)
    assert_separate(first, [x, captured])
    for a in (*first, captured):
        a += 100
    for got, wanted in zip(fast(x), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("prepare", [lambda fn: fn, be.compile])
def test_a_constant_that_is_updated_in_place_counts_as_it_was_at_each_use(prepare):
    def loss(x):
        weight, total = xp.ones(2), 0
        for _ in range(3):
            total += xp.sum(x * weight) + xp.sum(x * xp.broadcast_to(weight, (10, 2)))
            weight += 1
        return total

    for fn in (prepare(be.value_and_grad(loss)), be.value_and_grad(prepare(loss))):
        value, grad = fn(np.ones(2))
        assert (value, *grad) == (132, 66, 66)


def test_a_captured_array_is_copied_once():
    table = np.ones(3)
    with Tape(be, Tracer, readable=False) as tape:
        x = tape.input(np.ones(3))
        assert len(Program(tape, [x], [x * table + table]).constants) == 1


@pytest.mark.parametrize("prepare", [lambda fn: fn, be.compile])
def test_gradients_are_arrays_of_their_own(prepare):
    def loss(p):
        return xp.sum((p[0] + p[1]) ** 2) + xp.sum(p[2].T * np.ones((3, 2))) + xp.sum(p[3]) + p[4]

    params = [np.ones(2), np.ones(2), np.ones((2, 3)), np.ones(1), np.ones(()), np.ones((2, 3)).T]
    assert_separate(prepare(be.value_and_grad(loss))(params)[1], params)


@pytest.mark.parametrize("transform", [be.compile, be.value_and_grad])
def test_a_call_keeps_no_argument_alive_even_without_the_garbage_collector(transform):
    fn, x = transform(lambda x: xp.sum(xp.exp(x))), np.ones(3)
    alive = weakref.ref(x)
    gc.disable()
    try:
        fn(x)
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_a_compiled_function_may_close_over_a_differentiated_array():
    def loss(w):
        return xp.sum(be.compile(lambda x: x * w * w)(np.array([1.0, 2.0])))

    np.testing.assert_array_equal(be.value_and_grad(loss)(np.array([3.0, 4.0]))[1], [6, 16])


def test_a_long_chain_needs_no_recursion():
    def loss(x):
        for _ in range(5000):
            x = x + 1
        return x

    assert be.compile(be.value_and_grad(loss))(np.zeros(())) == (5000, 1)


def test_threads_record_side_by_side():
    gradient = be.value_and_grad(lambda x: sum(xp.sum(x * x) for _ in range(200)))
    with ThreadPoolExecutor(4) as pool:
        for fn in (gradient, be.compile(gradient)):
            results = pool.map(fn, [np.full(2, float(n)) for n in range(8)])
            assert [g[0] for _, g in results] == [400 * n for n in range(8)]
