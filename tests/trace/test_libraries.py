"""Other people's Array API code on the recorder: PyTorch's gradients, or an error."""

import re
import subprocess
import sys

import array_api_compat
import array_api_extra
import numpy as np
import pytest

import agnostic as ag
import array_api_libraries as libraries

# These branch on values, or make shapes that depend on them.
EAGER_ONLY = re.compile(
    r"subtract|nanmax|nanmin|setdiff1d|union1d|[hp]mean|quantile|iqr|median_abs"
)
# These hand their arguments to compiled code, or give complex numbers.
REFUSED = re.compile(
    r"erf|expit|gammaln|ndtr|entropy\(x\)|ttest|pearsonr|\.simpson|^fft|^signal|^ndimage"
)


def expected(call):
    if REFUSED.search(call):
        return ["refused"] * 2
    return ["right", "refused" if EAGER_ONLY.search(call) else "right"]


@pytest.mark.filterwarnings("ignore:`xpx.expand_dims` is deprecated", "ignore:torch.asarray")
@pytest.mark.parametrize("call", libraries.calls(libraries.EXTRA))
def test_array_api_extra(call):
    assert [libraries.outcome(call, compiled) for compiled in (False, True)] == expected(call)


def test_every_function_of_array_api_extra_has_a_call():
    called = set(re.findall(r"(\w+)\(", libraries.EXTRA))
    no_arrays = {"__version__", "broadcast_shapes", "default_dtype", "testing"}
    assert set(array_api_extra.__all__) - called <= no_arrays


def test_scipy():
    done = subprocess.run([sys.executable, libraries.__file__], capture_output=True, text=True)
    rows = [line.split("\t") for line in done.stdout.splitlines()]
    assert rows == [[x, *expected(x)] for x in libraries.calls(libraries.SCIPY)], done.stderr


@pytest.mark.parametrize("order", [1, -1])
def test_a_tracer_and_a_plain_array_have_one_namespace(order):
    be, c = ag.get_backend("numpy"), np.array([2.0, 3.0])

    def loss(x):
        xp = array_api_compat.array_namespace(*[x, c][::order])
        return be.xp.sum(xp.concat([xp.multiply(c, x), xp.where(c > 2, x, c)]))

    assert be.value_and_grad(loss)(c)[1].tolist() == [2, 4]


def test_a_library_may_be_given_the_namespace():
    be = ag.get_backend("numpy")

    def loss(x):
        squares = array_api_extra.apply_where(x > 1, x, be.xp.square, fill_value=0.0, xp=be.xp)
        return be.xp.sum(array_api_extra.pad(squares, 1, xp=be.xp))

    assert be.value_and_grad(loss)(np.array([1.0, 3.0]))[1].tolist() == [0, 6]
