"""What is saved comes back, on every backend and from each to each."""

import enum
import itertools
import math
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agnostic as ag
from agnostic import snapshot as sn
from agnostic.backend._arrays import numpy_dtype
from agnostic.snapshot._io import dumps, loads
from snapshot.kit import assert_same, on_host, run_python, version_1_tree
from support import BACKENDS

COMMON = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES = [*COMMON.split(), "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"]


def random_bits(dtype, shape, seed):
    dtype, generator = numpy_dtype(dtype), np.random.default_rng(seed)
    size = math.prod(shape) * dtype.itemsize
    data = generator.integers(0, 2 if dtype == "bool" else 256, size, dtype="uint8")
    return data.view(dtype).reshape(shape)


shapes = st.lists(st.integers(0, 3), max_size=3).map(tuple)
tensors = st.builds(random_bits, st.sampled_from(DTYPES), shapes, st.integers(0, 999))
keys = st.text('a0.[]"\\ é\n', max_size=3) | st.integers(-2, 2) | st.just("__metadata__")
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
trees = st.recursive(
    st.booleans().flatmap(lambda is_tensor: tensors if is_tensor else scalars),
    lambda below: (
        st.lists(below, max_size=4)
        | st.lists(below, max_size=4).map(tuple)
        | st.dictionaries(keys, below, max_size=4)
    ),
    max_leaves=15,
)


@pytest.fixture
def through(tmp_path):
    """Saves a tree and loads it."""

    def save_and_load(tree, *args, **options):
        sn.save(tmp_path / "tree.safetensors", tree)
        return sn.load(tmp_path / "tree.safetensors", *args, **options)

    return save_and_load


@settings(max_examples=100)
@given(trees)
def test_random_trees_pass_between_all_pairs_of_backends(float64, tree):
    native = {name: ag.convert(tree, name) for name in BACKENDS}
    files = {name: dumps(native[name]) for name in BACKENDS}
    for writer, reader in itertools.product(BACKENDS, repeat=2):
        assert files[writer] == files[reader]
        assert_same(loads(files[writer], reader), native[reader])
    assert_same(loads(files[BACKENDS[0]]), tree)


def test_every_common_dtype_keeps_its_bits(be, float64, through):
    tree = {name: random_bits(name, (3, 50), 0) for name in DTYPES}
    loaded = through(ag.convert(tree, be.name), be.name)
    assert all(be.owns(x) for x in loaded.values())
    assert_same({name: on_host(x) for name, x in loaded.items()}, tree)


def test_views_have_equal_values(be, through):
    xp, values = be.xp, np.arange(6, dtype="float32").reshape(2, 3)
    x = xp.asarray(be.asarray(values))
    views = [xp.permute_dims(x, (1, 0)), x[:, ::2], xp.broadcast_to(x[0, :], (4, 3))]
    expected = [values.T, values[:, ::2], np.broadcast_to(values[0], (4, 3))]
    assert_same(through(views), expected)


def test_large_views_and_foreign_byte_order(through):
    big = np.arange(2 * 3 * 200_000, dtype="int32").reshape(2, 3, -1)
    views = [big, big.T, big[::-1, :, ::-1], big[:1, :1]]
    assert_same(through(views), views)
    assert_same(through([big.astype(">i4"), np.array(["é"], ">U1")]), [big, np.array(["é"])])


def test_a_tie_comes_back_and_is_stored_once(be, through):
    w = be.asarray(np.ones(1000, "float32"))
    loaded = through({"a": w, "b": w, "equal": be.asarray(w)}, be.name)
    assert loaded["a"] is loaded["b"]
    assert loaded["a"] is not loaded["equal"]
    assert len(dumps({"a": w, "b": w})) < 2 * 4000


def test_slices_of_one_buffer_are_not_ties(be, through):
    x = be.xp.asarray(be.asarray(np.arange(4, dtype="int32").reshape(2, 2)))
    loaded = through([x[0, :], x[1, :], x[:, 0], x[:1, :], x, be.xp.permute_dims(x, (1, 0))])
    expected = [[0, 1], [2, 3], [0, 2], [[0, 1]], [[0, 1], [2, 3]], [[0, 2], [1, 3]]]
    assert [x.tolist() for x in loaded] == expected
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(loaded, 2))


@pytest.mark.parametrize(
    "tree",
    [
        {"step": 3, "betas": (0.9, 0.999), "x": None, "best": math.inf, "state": {}},
        {"a": {"b": 2}, "a.b": 3, "a[0]": 4},
        {"a": {"b": np.ones(1)}, "a.b": np.ones(2), "a[0]": np.ones(3)},
        {0: np.ones(1), "0": np.ones(2), "t": (np.ones(3),)},
        {"p": np.ones(2, "float16"), "moment": np.full(2, 1e-10, "float32")},
        [np.float32(1.5), np.float64(2), np.True_, np.str_("a"), np.datetime64("2020-01-01")],
        [np.array(["CD4", "MS4A1"]), np.array([], "U3"), np.array("a"), np.array([], object)],
        [np.array(["\ud800", "a\0"], object), np.array("x", object), np.array([3], "m8[15s]")],
        {"\ud800": "\udc00", "\x00": np.ones(1), -(2**63): 7, "😀": "😀"},
        [10**5000, 1, 1.0, True, "1"],
        np.arange(3),
        None,
        version_1_tree(),
    ],
    ids=lambda tree: type(tree).__name__,
)
def test_values_and_types_are_kept(tree, through):
    assert_same(through(tree), tree)


def test_numpy_scalars_and_text_stay_numpy_on_every_backend(be, through):
    tree = {"lr": np.float64(0.1), "genes": np.array(["CD4", "MS4A1"])}
    assert_same(through(tree, be.name), tree)


def test_subclasses_are_saved_as_their_base(through, tmp_path):
    class Mode(str, enum.Enum):  # noqa: UP042 (its str() is not its value)
        FAST = "fast"

    mapped = np.memmap(tmp_path / "mapped", "int8", "w+", shape=2)
    tree = {Mode.FAST: Mode.FAST, np.str_("n"): enum.IntEnum("Level", "LOW").LOW, "m": mapped}
    assert_same(through(tree), {"fast": "fast", "n": 1, "m": np.zeros(2, "int8")})


def test_loaded_arrays_are_the_callers_own(tmp_path):
    path = tmp_path / "tree.safetensors"
    sn.save(path, version_1_tree())
    loaded = sn.load(path)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same(loaded, version_1_tree())
    for x in sn.flatten_tensors(loaded).values():
        assert isinstance(x, np.generic) or (x.flags.writeable and x.flags.owndata)


def test_bfloat16_loads_with_only_numpy(be, tmp_path):
    bits = np.array([0x3F80, 0x0001, 0xFF80, 0x7FC1], "uint16")
    sn.save(tmp_path / "w", be.asarray(bits.view(numpy_dtype("bfloat16"))))
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "tensorflow", "cupy", "safetensors"]))
import agnostic as ag
w = ag.snapshot.load(sys.argv[1], backend="numpy")
print(w.dtype, w.view("uint16").tolist())
"""
    assert run_python(code, tmp_path / "w").strip() == f"bfloat16 {bits.tolist()}"


def test_a_tree_may_mix_frameworks(through):
    tree = {name: ag.get_backend(name).asarray([1.0]) for name in BACKENDS}
    assert_same(through(tree), {name: np.ones(1, "float32") for name in BACKENDS})


def test_torch_state_keeps_its_ties_and_odd_views(through):
    import torch

    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    state = through(model.state_dict(), "torch")
    assert type(state) is OrderedDict
    assert state["0.weight"] is state["1.weight"]
    model.load_state_dict(state)

    z = torch.tensor([1 + 2j])
    loaded = through([z, z.conj(), torch.eye(2).to_sparse(), model[0].weight])
    assert [x.tolist() for x in loaded[:3]] == [[1 + 2j], [1 - 2j], [[1, 0], [0, 1]]]
    assert loaded[3].tolist() == model[0].weight.tolist()


def test_tensorflow_variables_slices_and_strings(through):
    import tensorflow as tf

    slices = tf.IndexedSlices(tf.ones((2, 1)), tf.constant([0, 0]), tf.constant([2, 1]))
    loaded = through([tf.Variable([1.0, 2.0]), slices, tf.constant([b"a", b"bc"])])
    assert [x.tolist() for x in loaded] == [[1, 2], [[2], [0]], [b"a", b"bc"]]


def test_jax_keys_tracers_and_float64(through):
    import jax

    key = jax.random.key(7)
    assert jax.random.normal(through(key, "jax")) == jax.random.normal(key)
    with pytest.raises(ag.SnapshotError, match=r"'w'.*outside compiled code"):
        jax.jit(lambda x: dumps({"w": x}))(1.0)
    with pytest.raises(ag.SnapshotError, match=r"'w'.*dtype='float32'"):
        through({"w": np.array([0.1])}, "jax")
    assert through({"w": np.array([0.1])}, "jax", dtype="float32")["w"] == np.float32(0.1)


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (Path("a"), "Path"),
        ({1, 2}, "a set"),
        (len, "Nothing is pickled"),
        (np.array(["a", None]), "not all strings"),
        (np.zeros(1, "i4,f4"), "each field"),
        (np.ndarray(3, "U0"), "no portable form"),
        (np.ma.array([1], mask=[True]), "masked"),
        ({(1, 2): 0}, "a key"),
        ({True: 0}, "a key"),
        ({10**5000: 0}, "64-bit"),
        ("\ud83d" + "\ude00", "UTF-16"),
    ],
    ids=lambda x: x if isinstance(x, str) and x.isascii() else "",
)
def test_what_cannot_be_stored_is_named_and_nothing_is_lost(leaf, message, tmp_path):
    path = tmp_path / "tree.safetensors"
    sn.save(path, 1)
    with pytest.raises(ag.SnapshotError, match=rf"'a\[1\]'.*{message}"):
        sn.save(path, {"a": [np.ones(2), leaf]})
    assert sn.load(path) == 1
    assert list(tmp_path.iterdir()) == [path]
