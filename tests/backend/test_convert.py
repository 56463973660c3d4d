import itertools
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import agnostic as ag
from agnostic.backend._arrays import FLOATING, dtype_name
from support import BACKENDS

DTYPES = [*FLOATING, "int8", "uint8", "int16", "int32", "int64", "complex64"]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(BACKENDS, repeat=2)))
def test_every_pair_keeps_dtypes_shapes_and_bits(source, target, float64):
    noise = np.random.default_rng(0).integers(0, 256, 48, np.uint8)
    tree = {name: noise.view(getattr(ml_dtypes, name, name)).reshape(2, -1) for name in DTYPES}
    tree |= {"bool": noise > 99, "empty": np.zeros((0, 3), "float32"), "scalar": np.array(-0.0)}
    moved = ag.convert(ag.convert(tree, source), target)
    be = ag.get_backend(moved)
    assert be.name == target
    for name, expected in tree.items():
        got = be.to_numpy(moved[name])
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tobytes() == expected.tobytes()


def test_views_of_any_layout_keep_their_values(be):
    base = np.arange(6, dtype="float32").reshape(2, 3)
    views = [
        base.T,
        base[::-1, ::2],
        base[:1][::-1],
        np.broadcast_to(base, (2, 2, 3)),
        base.astype(">f4"),
    ]
    for view, donate in itertools.product(views, (False, True)):
        np.testing.assert_array_equal(be.to_numpy(ag.convert(view, be, donate=donate)), view)


def test_conversion_copies_in_both_directions(be):
    # Aligned, so that a framework could adopt the memory.
    memory = np.zeros(1040, "float32")
    host = memory[-memory.ctypes.data % 64 // 4 :][:1024]
    x = ag.convert(host, be)
    host += 1
    be.to_numpy(x)[:] = 2
    ag.convert(x, "numpy")[:] = 3
    assert not be.to_numpy(x).any()


def test_a_copy_within_a_backend_outlasts_a_change_to_the_original(be):
    x = be.asarray([1.0, 2.0])
    copied = ag.convert(x, be)
    x += 1
    assert be.to_numpy(copied).tolist() == [1, 2]


def test_other_leaves_stay_and_only_floats_are_cast(be):
    names = np.array(["a", "b"])
    tree = {"w": np.ones(2), "count": np.array(3, "int32"), "rest": (1, 0.5, None, names)}
    moved = ag.convert(tree, be, dtype="bfloat16")
    assert [dtype_name(moved[name].dtype) for name in ("w", "count")] == ["bfloat16", "int32"]
    assert moved["rest"][:3] == (1, 0.5, None)
    assert moved["rest"][3] is names


@pytest.mark.parametrize(
    ("data", "dtype"),
    [(1.5, "float32"), ([[1], [2]], "int32"), (True, "bool"), (1j, "complex64"), ([], "float32")],
)
def test_python_values_get_the_same_dtype_everywhere(be, data, dtype):
    assert dtype_name(be.asarray(data).dtype) == dtype


def test_a_python_float_is_not_rounded_on_its_way_to_float64(be, float64):
    assert be.to_numpy(be.asarray(0.1, "float64")) == 0.1
    assert be.to_numpy(be.asarray(2**40)) == 2**40


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("text",), "Expected numbers"),
        (([1, None],), "Expected numbers"),
        (([[1], [2, 3]],), "Cannot make an array of this list"),
        ((1.0, "float33"), "Unknown dtype 'float33'"),
        ((1.0, None, "gpu:99"), "no device 'gpu:99' here. Choose one of: .*cpu"),
    ],
)
def test_bad_data_dtypes_and_devices_are_named(be, arguments, message):
    with pytest.raises(ag.BackendError, match=message):
        be.asarray(*arguments)


def test_arrays_go_to_each_listed_device(be):
    assert "cpu" in be.devices()
    assert be.device_of(be.asarray(1.0)) == be.devices()[0]
    for device in be.devices():
        assert be.device_of(ag.convert(be.asarray(1.0), be, device=device)) == device
    assert be.resolve_device("CPU:0") == "cpu"


def test_a_new_process_does_not_report_its_parent_s_peak():
    ballast = np.ones(2**28, np.uint8)
    code = "import agnostic; print(agnostic.get_backend('numpy').memory_info().peak)"
    assert 2**20 < int(subprocess.check_output([sys.executable, "-c", code])) < ballast.nbytes


def test_host_memory_follows_an_allocation(be):
    before = be.memory_info("cpu")
    block = np.ones(2**26, np.uint8)
    after = be.memory_info("cpu")
    assert after.used - before.used > block.nbytes / 2
    assert after.used <= after.peak <= after.total
    assert 0 < after.free < after.total
