import hashlib
import itertools
import math

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import agnostic as ag
from agnostic.random import bits, fold, key, normal, permutation, uniform
from agnostic.random._draws import _order


def block(words, counter):
    """The documented stream, from JAX's Threefry and plain NumPy."""
    from jax.extend.random import threefry_2x32

    return np.asarray(threefry_2x32(np.uint32(words), np.array(counter).astype("uint32")))


def digest(data, person):
    words = np.frombuffer(hashlib.blake2b(data, digest_size=8, person=person).digest(), "<u4")
    return words | np.array([0, 2**31], "uint32")


@pytest.mark.parametrize("seed", [0, 2**31, 2**64 - 1])
def test_the_stream_is_the_documented_one(be_or_strict, seed):
    be, words = be_or_strict, np.array(divmod(seed, 2**32), "uint32")
    for counter in (digest("né".encode(), b"name"), (-5, 1), digest(b"80000000", b"integer")):
        words = block(words, counter)
    first, second = block(words, [range(60), [0] * 60])
    k = fold(key(seed, be), "né", -5, 2**31)

    assert_array_equal(be.to_numpy(k), words.view("int32"), strict=True)
    assert_array_equal(
        be.to_numpy(bits(k, (3, 20))), first.view("int32").reshape(3, 20), strict=True
    )
    assert_array_equal(be.to_numpy(uniform(k, 60)), np.float32((first >> 8) / 2**24), strict=True)
    order = np.lexsort((second.view("int32"), first.view("int32"))).astype("int32")
    assert_array_equal(be.to_numpy(permutation(k, 60)), order, strict=True)


def test_float64_draws_are_the_documented_ones(be_or_strict, float64):
    be = be_or_strict
    first, second = block((0, 7), [range(60), [0] * 60])
    whole = (first >> 8).astype("int64") << 29 | second >> 3
    assert_array_equal(be.to_numpy(uniform(key(7, be), 60, "float64")), whole / 2**53)
    radius = np.sqrt(-2 * np.log(((first >> 1) + 0.5) / 2**31))
    expected = radius * np.cos(np.pi * second.view("int32") / 2**31)
    assert_allclose(be.to_numpy(normal(key(7, be), 60, be.xp.float64)), expected, rtol=1e-14)


def draws(k, index):
    k = fold(k, "noise", index)
    return k, bits(k, 999), uniform(k, (9, 111)), permutation(k, 999), normal(k, 9999)


def test_compiled_draws_with_a_traced_index_match_eager_numpy(be):
    compiled = be.compile(draws)
    for index in (0, -(2**31), 2**31 - 1):
        *exact, noise = ag.convert(compiled(key(1, be), be.asarray(index)), "numpy")
        *expected, expected_noise = draws(key(1), index)
        for got, want in zip(exact, expected, strict=True):
            assert_array_equal(got, want, strict=True)
        np.testing.assert_array_max_ulp(noise, expected_noise, 4)


def test_an_index_folds_alike_in_every_form(be_or_strict):
    be = be_or_strict
    keys = [fold(key(1, be), index) for index in (3, np.int64(3), be.asarray(3))]
    assert len({be.to_numpy(k).tobytes() for k in keys}) == 1
    assert not any(map(be.is_wrapped, keys))


def test_folds_collide_neither_with_each_other_nor_with_draws():
    parts = [
        0,
        1,
        -1,
        2**32,
        2**32 + 1,
        -(2**32),
        2**64,
        "",
        "0",
        "1",
        "100000000",
        "\ud800",
        "a",
        "aa",
    ]
    paths = [path for length in range(3) for path in itertools.product(parts, repeat=length)]
    first_words = [int(fold(key(5), *path)[0]) for path in paths] + bits(key(5), 10).tolist()
    assert len(set(first_words)) == len(first_words)


@pytest.mark.parametrize("draw", [bits, uniform, normal])
def test_a_longer_draw_starts_with_the_shorter_one(be_or_strict, draw):
    be, k = be_or_strict, key(2, be_or_strict)
    long = be.to_numpy(draw(k, 60))
    for shape in ((), (0, 3), [3, 20], (np.int64(5),)):
        expected = long[: math.prod(shape)].reshape(shape)
        if draw is normal:  # a library's vector and scalar cosines may round differently
            np.testing.assert_array_max_ulp(be.to_numpy(draw(k, shape)), expected, 4)
        else:
            assert_array_equal(be.to_numpy(draw(k, shape)), expected, strict=True)


def test_permutations_of_nothing_and_of_one(be_or_strict):
    be = be_or_strict
    assert [be.to_numpy(permutation(key(0, be), n)).tolist() for n in (0, 1)] == [[], [0]]


def test_ties_in_the_first_word_go_by_the_second(be_or_strict):
    be = be_or_strict
    words = np.random.default_rng(0).integers(-2, 2, (2, 200), "int32")
    order = _order(be.xp, *(be.wrap(be.asarray(x)) for x in words))
    assert_array_equal(be.to_numpy(order), np.lexsort(words[::-1]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_draws_have_their_distributions(dtype):
    for draw, name in ((uniform, "uniform"), (normal, "norm")):
        x, y = (draw(fold(key(0), index), 100_000, dtype) for index in (0, 1))
        assert scipy.stats.kstest(x, name).pvalue > 0.001
        assert scipy.stats.pearsonr(x, y).pvalue > 0.001
        assert scipy.stats.pearsonr(x[1:], x[:-1]).pvalue > 0.001


def test_all_orders_are_equally_likely():
    orders = [permutation(fold(key(0), index), 4) for index in range(1200)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert scipy.stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_most_extreme_blocks_stay_in_range(monkeypatch, dtype):
    extremes = np.array([[0, -1], [0, -1]], "int32")
    monkeypatch.setattr("agnostic.random._draws.blocks", lambda *_: extremes)
    monkeypatch.setattr(ag.get_backend("numpy"), "primitives", {})
    assert uniform(key(0), 2, dtype).tolist() == [0, 1 - np.finfo(dtype).epsneg]
    assert normal(key(0), 2, dtype) == pytest.approx([6.6604, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *[(lambda k, s=s: key(s), "as the seed") for s in (-1, 2**64, 1.0, True, None, "0")],
        *[
            (lambda k, p=p: fold(k, p), "to fold")
            for p in (1.0, True, None, b"a", np.array([1], "int32"), np.array(1))
        ],
        *[(lambda k, s=s: bits(k, s), "a shape of whole") for s in (-1, 2.0, (2, None), "2")],
        (lambda k: normal(0, 3), "an array for 'key'"),
        (lambda k: normal(k[:1], 3), r"Expected a key.* int32\[1\]"),
        (lambda k: fold(k.astype("int64")), r"Expected a key.* int64\[2\]"),
        (lambda k: bits(k, (2**16, 2**15)), "at most 2,147,483,647 elements"),
        (lambda k: uniform(k, 3, "float16"), "float32 or float64"),
        (lambda k: permutation(k, [3, 1]), "a length to permute"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ag.DataError, match=message):
        call(key(0))
