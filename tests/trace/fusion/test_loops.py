"""Generated loops against NumPy: Numba's, and the CUDA source compiled for a CPU and a GPU."""

import dataclasses

import ml_dtypes
import numba
import numpy as np
import pytest

import agnostic as ag
from agnostic_trace._names import ELEMENTWISE
from agnostic_trace.fusion import _cupy, _intrinsics
from cuda_shim import compile_for_gpu, use_cuda_on_cpu
from optim_support import assert_close, draw


@pytest.fixture
def cuda_on_cpu(monkeypatch):
    return use_cuda_on_cpu(monkeypatch)


INTEGER_ONLY = {name for name in ELEMENTWISE if "shift" in name}
ON_BOOLEANS = {
    name for name in ELEMENTWISE - INTEGER_ONLY if name.startswith(("bitwise", "logical"))
}
REAL = ELEMENTWISE - INTEGER_ONLY - {"conj", "floor_divide", "imag", "real"}
NOT_IN_CUDA = {"logaddexp", "remainder", "signbit"}


@dataclasses.dataclass(frozen=True)
class Functions(ag.optim.ElementwiseRule):
    """Stores each of some functions of the parameter and the gradient in a slot."""

    slots: tuple = ()

    def update_leaf(self, xp, p, g, state, step):
        def call(name):
            args = (p > 0, g > 0) if name in ON_BOOLEANS else (p, g)
            count = getattr(getattr(np, name), "nin", 1)
            return xp.astype(getattr(xp, name)(*args[:count]), p.dtype)

        return p, {name: call(name) for name in self.slots}


def check_functions(names, dtype):
    values = np.array([-np.inf, -2.5, -1, -0.3, -0.0, 0, 0.5, 1, 1.5, 7, np.inf, np.nan], dtype)
    p, g = (x.ravel() for x in np.meshgrid(values, values))
    rule = Functions(tuple(sorted(names)))
    opt = rule.bind(p)
    opt.step(g)
    assert opt.execution == "fused", opt.execution.reason
    with np.errstate(all="ignore"):
        expected = rule.update(p, g, rule.init(p))[1]["leaves"][""]
    for name, x in opt.state_dict()["leaves"][""].items():
        np.testing.assert_allclose(x, expected[name], rtol=4 * np.finfo(dtype).eps, err_msg=name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_elementwise_function_in_a_numba_loop(dtype):
    check_functions(REAL, dtype)


@pytest.mark.compiler
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_elementwise_function_in_a_cuda_loop(dtype, cuda_on_cpu):
    check_functions(REAL - NOT_IN_CUDA, dtype)
    compile_for_gpu(cuda_on_cpu[0])


@pytest.mark.compiler
@pytest.mark.usefixtures("cuda_on_cpu")
@pytest.mark.parametrize("name", sorted(NOT_IN_CUDA))
def test_a_function_without_a_cuda_form_takes_the_plain_path(name):
    execution = Functions((name,)).bind(np.ones(2)).execution
    assert execution == "plain"
    assert name in execution.reason


@pytest.mark.compiler
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_clipped_step_through_the_cuda_source(dtype, cuda_on_cpu):
    shapes = {"large": (3, _cupy.CHUNK), "empty": (0,), **dict.fromkeys("abcde", (5,))}
    params, grads = (ag.convert(draw(shapes, seed), "numpy", dtype=dtype) for seed in (0, 1))
    rule = ag.optim.Clip(ag.optim.AdamW(lr=0.1), global_norm=1.0)
    opt = rule.bind(params)
    opt.step(grads)
    assert opt.execution.engine == "cuda"
    expected, state = rule.update(params, grads, rule.init(params))
    assert_close(opt.params, expected, rtol=1e-6 if dtype == "float32" else 2**-8)
    assert_close(opt.state["leaves"]["large"]["m"], state["leaves"]["large"]["m"])
    assert len(cuda_on_cpu) == 2
    for source in cuda_on_cpu:
        compile_for_gpu(source)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_read_and_rounded_exactly(dtype):
    name = np.dtype(dtype).name
    read, write = getattr(_intrinsics, f"from_{name}"), getattr(_intrinsics, f"to_{name}")
    bits = np.arange(2**16, dtype="uint16")
    with np.errstate(all="ignore"):
        values = bits.view(dtype).astype("float32")
        np.testing.assert_array_equal(numba.vectorize(lambda x: read(x))(bits), values)
        # Each value, each tie between neighbours, and the floats on either side of those.
        ties = (values[:-1].astype("float64") + values[1:]) / 2
        cases = np.concatenate([values, ties, [65520, -65520, 1e38, 3.4e38, 1e-45]]).astype(
            "float32"
        )
        cases = np.concatenate([cases, np.nextafter(cases, np.inf), np.nextafter(cases, -np.inf)])
        rounded = numba.vectorize(lambda x: write(x))(cases).view(dtype)
        np.testing.assert_array_equal(
            rounded.astype("float32"), cases.astype(dtype).astype("float32")
        )
