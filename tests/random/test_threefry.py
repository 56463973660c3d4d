import numpy as np
import pytest
from numpy.testing import assert_array_equal

from agnostic.random._keys import blocks, threefry

# Key, counter and block: the known answers of Random123 (D. E. Shaw Research).
PUBLISHED = [
    ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
    ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
]


def both_forms(be, key, counters):
    key, counters = (be.wrap(be.asarray(x.view("int32"))) for x in (key, counters))
    found = blocks(be, key, counters), threefry(be.xp, key, counters)
    return [be.to_numpy(x).view("uint32") for x in found]


@pytest.mark.parametrize("case", PUBLISHED)
def test_the_published_vectors(be_or_strict, case):
    key, counter, block = np.array(case, "uint32")
    for found in both_forms(be_or_strict, key, counter[:, None]):
        assert_array_equal(found[:, 0], block)


def test_random_blocks_match_jax(be_or_strict):
    from jax.extend.random import threefry_2x32

    rng = np.random.default_rng(0)
    key, counters = (rng.integers(0, 2**32, shape, "uint32") for shape in (2, (2, 1001)))
    for found in both_forms(be_or_strict, key, counters):
        assert_array_equal(found, threefry_2x32(key, counters))
