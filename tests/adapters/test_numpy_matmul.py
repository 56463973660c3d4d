import numpy as np
import pytest

import agnostic as ag


@pytest.mark.parametrize("rows", [0, 102, 103, 255, 816, 817])
def test_a_product_in_pieces_is_the_whole_product(rows):
    rng, xp = np.random.default_rng(0), ag.get_backend("numpy").xp
    a, b = rng.integers(-9, 9, (64, rows)).astype("f").T, rng.integers(-9, 9, (64, 40)).astype("f")
    np.testing.assert_array_equal(xp.matmul(a, b), a @ b, strict=True)
