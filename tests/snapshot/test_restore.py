"""The options of `load`: a subtree, a template, a device and a cast."""

import io
from collections import namedtuple
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import agnostic as ag
from agnostic.snapshot._io import dumps, loads
from agnostic.snapshot._read import Reader
from agnostic.snapshot._restore import Restorer
from snapshot.kit import assert_same

Moments = namedtuple("Moments", "m v")
W = np.arange(6, dtype="float32").reshape(2, 3)


@dataclass(frozen=True)
class State:
    step: int
    moments: Moments


def test_a_subtree_is_read_without_the_rest():
    class Counting(io.BytesIO):
        count = 0

        def readinto(self, buffer):
            self.count += len(buffer)
            return super().readinto(buffer)

    file = Counting(dumps({"big": np.zeros(100_000), "a.b": [{"w": W, "n": 1}]}))
    assert_same(Restorer(subtree='["a.b"][0]').restore(Reader(file)), {"w": W, "n": 1})
    assert file.count == W.nbytes


def test_a_subtree_reaches_a_tie_that_is_stored_elsewhere():
    assert_same(loads(dumps({"a": W, "b": {"w": W}}), subtree="b"), {"w": W})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subtree": "layers[1]"}, r"no 'layers\[1\]': 'layers' has 'layers\[0\]'"),
        ({"subtree": "layers[0].w"}, "nothing below it"),
        ({"subtree": "layers["}, "not a path"),
        ({"subtree": 0}, "must be a path"),
        ({"dtype": "int8"}, "dtype must be one of"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ag.SnapshotError, match=message):
        loads(dumps({"layers": [W]}), **options)


def test_classes_come_back_only_with_a_template():
    data = dumps(State(3, Moments(W, W + 1)))
    assert b"State" not in data
    assert_same(loads(data), {"step": 3, "moments": {"m": W, "v": W + 1}})
    loaded = loads(data, like=State(0, Moments(W * 0, W * 0)))
    assert (type(loaded), loaded.step) == (State, 3)
    assert_same(loaded.moments, Moments(W, W + 1))


def test_a_template_gives_order_and_backend_and_is_not_changed(be):
    like = {"b": be.asarray(W * 0), "a": (be.asarray(W * 0),), "host": W * 0}
    loaded = loads(dumps({"a": [W], "host": W + 1, "b": W}), like=like)
    assert_same(loaded, {"b": be.asarray(W), "a": (be.asarray(W),), "host": W + 1})
    assert loaded["b"] is loaded["a"][0]
    assert not be.to_numpy(like["b"]).any()
    assert_same(loads(dumps(W), "numpy", like=like["b"]), W)


def test_placeholders_in_a_template():
    tree = {"best": {"w": W}, "step": np.array(3), "genes": np.array(["MS4A1", "CD4"])}
    assert_same(loads(dumps(tree), like={"best": None, "step": 0, "genes": np.array([""])}), tree)


def test_a_numpy_scalar_follows_its_template(be):
    assert_same(loads(dumps(np.float32(2)), like=be.asarray(0.0)) + 0, be.asarray(2.0) + 0)


def test_what_a_backend_cannot_hold_is_named():
    with pytest.raises(ag.SnapshotError, match=r"'q'.*int4"):
        loads(dumps({"q": np.ones(1, ml_dtypes.int4)}), "torch")
    with pytest.raises(ag.SnapshotError, match=r"'w'.*no device 'gpu'"):
        loads(dumps({"w": W}), like={"w": W}, device="gpu")


def test_optax_state_and_a_typed_key_fit_their_templates():
    import jax
    import optax

    state, key = optax.adamw(0.1).init({"w": jax.numpy.ones(2)}), jax.random.key(3)
    loaded = loads(dumps([state, key]), like=[state, jax.random.key(0)])
    assert_same(loaded, [state, jax.random.key_data(key)])


def test_a_template_of_shapes_alone():
    import jax

    like = {"w": jax.ShapeDtypeStruct((2, 3), "float32")}
    assert_same(loads(dumps({"w": W}), "jax", like=like), {"w": jax.numpy.asarray(W)})


def test_every_mismatch_is_listed():
    stored = {"extra": 1, "shape": W, "dtype": W, "kind": [1], "scalar": 1.0}
    like = {"new": W, "shape": W.T, "dtype": W.astype("float16"), "kind": 0, "scalar": W}
    with pytest.raises(ag.SnapshotError) as caught:
        loads(dumps(stored), like=like)
    for part in (
        "missing 'new'",
        "unexpected 'extra'",
        "'shape' is float32[2, 3], not float32[3, 2]",
        "'dtype' is float32[2, 3], not float16[2, 3]",
        "'kind' is a list, not a int",
        "'scalar' is a float, not float32[2, 3]",
    ):
        assert part in str(caught.value)


def test_a_cast_touches_only_floating_tensors():
    tree = {"w": W, "count": np.array(1, "int32"), "lr": np.float32(1)}
    expected = tree | {"w": W.astype("float16")}
    assert_same(loads(dumps(tree), dtype="float16"), expected)
    assert_same(loads(dumps(tree), dtype="float16", like=expected), expected)


def test_a_cast_that_overflows_is_an_error():
    with pytest.raises(ag.SnapshotError, match=r"'w'.*too large for float16"):
        loads(dumps({"w": np.array([1e6])}), dtype="float16")
    assert loads(dumps(np.array([-np.inf])), dtype="float16") == [-np.inf]


def test_devices(be):
    for device in be.devices():
        assert be.device_of(loads(dumps(W), be.name, device=device)) == device
    with pytest.raises(ag.BackendError, match="no device 'gpu:99'"):
        loads(dumps(W), be.name, device="gpu:99")


def test_ordinary_files_load_by_name_by_prefix_and_into_templates(be):
    flat = {"layers.0.w": W, "layers.1.w": W + 1}
    data = safetensors.numpy.save(flat, {"format": "np"})
    assert_same(loads(data, be.name), ag.convert(flat, be.name))
    assert_same(loads(data, subtree="layers.1"), {"w": W + 1})
    assert_same(loads(data, subtree="layers.1.w"), W + 1)
    assert_same(loads(data, like=flat), flat)
    nested = {"layers": [{"w": W}, {"w": W + 1}]}
    assert_same(loads(data, like=nested), nested)
    with pytest.raises(ag.SnapshotError, match=r"missing 'layers\[0\].b'; unexpected .*layers.1.w"):
        loads(data, like={"layers": [{"w": W, "b": W}]})
    with pytest.raises(ag.SnapshotError, match="no 'layer', but"):
        loads(data, subtree="layer")
