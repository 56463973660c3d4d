"""Constructors, kinds and walks."""

import json
import math
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import agnostic as ag
from agnostic import snapshot as sn
from snapshot.kit import assert_same

Pair = namedtuple("Pair", "m v")
W = np.ones(2, "float32")


@dataclass
class Spec:
    shape: tuple
    dtype: str


@pytest.mark.parametrize(
    ("make", "value", "expected"),
    [
        (sn.boolean, np.True_, True),
        (sn.integer, np.int8(3), 3),
        (sn.integer, 2**80, 2**80),
        (sn.floating, 3, 3.0),
        (sn.floating, np.float32(0.5), 0.5),
        (sn.floating, math.inf, math.inf),
        (sn.string, np.str_("a"), "a"),
        (sn.scalar, np.float64(2), 2.0),
        (sn.scalar, None, None),
        (sn.scalar, {"a": [1]}, sn.json({"a": [1]})),
        (sn.sequence, (1, W), [1, W]),
        (sn.record, [("b", 1), (0, W)], {"b": 1, 0: W}),
        (sn.record, {"a": 1}, {"a": 1}),
        (sn.ptree, {"w": [W]}, {"w": [W]}),
    ],
)
def test_constructors_give_plain_values(make, value, expected):
    assert_same(make(value), expected)


@pytest.mark.parametrize(
    ("make", "value", "message"),
    [
        (sn.tensor, [1.0], "an array, but got a list"),
        (sn.tensor, np.array([{}]), "Python objects"),
        (sn.boolean, 1, "True or False"),
        (sn.integer, True, "an integer"),
        (sn.integer, 1.0, "an integer"),
        (sn.floating, "1", "a str"),
        (sn.floating, 2**53 + 1, "exactly"),
        (sn.floating, 10**400, "exactly"),
        (sn.string, b"a", "a string"),
        (sn.json, {1: 2}, "must be strings"),
        (sn.json, [math.nan], "cannot hold this number"),
        (sn.json, {"w": W}, r"float32\[2\]"),
        (sn.scalar, W, r"float32\[2\]"),
        (sn.sequence, "abc", "nodes in order"),
        (sn.sequence, {1, 2}, "nodes in order"),
        (sn.sequence, [1, object()], "item 1"),
        (sn.record, [("a", 1), ("a", 2)], "'a' occurs twice"),
        (sn.record, ["ab"], "pair"),
        (sn.record, 3, "pairs"),
        (sn.record, [(1.5, 1)], "a key"),
        (sn.rng, np.zeros(2, "int64"), r"int32\[2\], but got int64\[2\]"),
        (sn.ptree, {"w": W, "lr": 0.1}, "'lr' is a float"),
        (sn.to_ptree, {"layers": [{"w": W, "n": None}]}, r"'layers\[0\].n' is None"),
        (sn.to_ptree, {"genes": np.array(["a"])}, "'genes'"),
        (sn.flatten_tensors, {"a": [print]}, r"'a\[0\]'"),
        (sn.flatten_scalars, {None: 1}, "Keys"),
        (sn.scalar_from_json, {"a": 1}, "scalar_to_json"),
        (sn.scalar_from_json, {"float": "1e3"}, "scalar_to_json"),
        (sn.scalar_from_json, {"bytes": "!"}, "scalar_to_json"),
    ],
)
def test_bad_values_are_refused(make, value, message):
    with pytest.raises(ag.SnapshotError, match=message):
        make(value)


def test_tensors_and_keys_of_every_backend(be):
    key = ag.random.key(0, backend=be.name)
    assert sn.tensor(key) is sn.rng(key) is sn.get_tensor(key) is key


@pytest.mark.parametrize(
    ("node", "kind"),
    [
        *[(x, "tensor") for x in (W, np.float64(1), np.array(["a"]))],
        *[(x, "scalar") for x in (0, False, 0.0, "", b"", 1j, sn.json([1]))],
        *[(x, "list") for x in ([], (1,))],
        *[(x, "record") for x in ({}, Pair(1, 2), Spec((2,), "float32"))],
        (object(), None),
    ],
)
def test_a_node_is_of_one_kind(node, kind):
    for name in ("tensor", "scalar", "list", "record"):
        assert getattr(sn, f"is_{name}")(node) == (name == kind)
        assert (getattr(sn, f"get_{name}")(node) is not None) == (name == kind)


def test_getters_give_the_contents():
    assert sn.get_record(Pair(1, 2)) == {"m": 1, "v": 2}
    assert sn.get_list((1, 2)) == [1, 2]
    assert sn.get_scalar("a") == "a"
    assert sn.is_scalar(None)


def test_a_json_payload_is_one_leaf_and_a_copy():
    config = {"sizes": [1, 2]}
    tree = {"config": sn.json(config)}
    config["sizes"].append(3)
    assert sn.flatten_scalars(tree) == {"config": sn.json({"sizes": [1, 2]})}
    assert tree["config"].value == {"sizes": [1, 2]}
    assert len({sn.json({"a": 1, "b": 2}), sn.json({"b": 2, "a": 1}), sn.json({"a": 1})}) == 2


def test_all_walks_share_one_order():
    tree = {"z": [1, W * 2], "a": Pair(W * 3, 4), "m": 5}
    seen = []
    sn.walk(tree, on_tensor=lambda p, x: seen.append(p), on_scalar=lambda p, x: seen.append(p))
    assert seen == ["z[0]", "z[1]", "a.m", "a.v", "m"]
    assert list(sn.flatten_tensors(tree, prefix="run")) == ["run.z[1]", "run.a.m"]
    assert sn.fold_tensors(lambda done, x: [*done, x[0]], tree, []) == [2, 3]
    assert sn.fold_scalars(lambda done, x: [*done, x], tree, []) == [1, 4, 5]
    assert_same(sn.map_tensors(np.sum, tree)["a"], Pair(np.float32(6), 4))
    assert_same(sn.map_scalars(str, tree), {"z": ["1", W * 2], "a": Pair(W * 3, "4"), "m": "5"})


def test_odd_keys_have_their_own_paths_which_parse_back():
    paths = sn.flatten_scalars({"a": {"b": 2}, "a.b": 3, "a[0]": 4})
    assert {ag.tree.parse_path(path): x for path, x in paths.items()} == {
        ("a", "b"): 2,
        ("a.b",): 3,
        ("a[0]",): 4,
    }


SCALARS = [None, True, 1, 1.0, -0.0, 5e-324, -(2**53) - 1, math.inf, math.nan, -math.nan, "inf"]


@pytest.mark.parametrize(
    "value", [*SCALARS, b"\xff", complex(math.inf, -0.0), sn.json(1), sn.json({"float": "inf"})]
)
def test_scalars_pass_through_strict_json(value):
    text = json.dumps(sn.scalar_to_json(value), allow_nan=False)
    assert_same(sn.scalar_from_json(json.loads(text)), value)
