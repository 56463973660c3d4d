from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic as ag
from agnostic.tree._structure import MAX_DEPTH
from agnostic.tree._unrolled import filler, flattener

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Box:
    content: object


def containers(children):
    mappings = st.dictionaries(
        st.text("a.'\"\n", max_size=2) | st.integers(0, 2), children, max_size=3
    )
    sequences = st.lists(children, max_size=3)
    return st.one_of(
        mappings,
        mappings.map(OrderedDict),
        mappings.map(MappingProxyType),
        sequences,
        sequences.map(tuple),
        st.builds(Pair, children, children),
        st.builds(Box, children),
    )


TREES = st.recursive(st.none() | st.integers() | st.text(max_size=2), containers, max_leaves=12)


@given(TREES)
def test_a_tree_is_rebuilt_with_its_classes_and_order(tree):
    leaves, structure = ag.tree.flatten(tree)
    assert repr(structure.unflatten(leaves)) == repr(tree)
    assert hash(structure) == hash(ag.tree.flatten(ag.tree.map(str, tree))[1])


@given(TREES)
def test_each_path_leads_to_its_own_leaf(tree):
    by_path = ag.tree.to_paths(tree)
    assert list(by_path.values()) == ag.tree.leaves(tree)
    for path, leaf in by_path.items():
        node = tree
        for key in ag.tree.parse_path(path):
            node = getattr(node, key) if isinstance(node, (Pair, Box)) else node[key]
        assert node is leaf


@given(TREES, TREES)
def test_unrolled_code_agrees_with_the_walk(tree, other):
    leaves, structure = ag.tree.flatten(tree)
    assert flattener(structure)(tree) == leaves
    gap = object()
    frame = [gap if at % 2 else leaf for at, leaf in enumerate(leaves)]
    assert repr(filler(structure, frame, gap)(leaves[1::2])) == repr(tree)
    if (found := flattener(structure)(other)) is not None:
        assert repr(structure.unflatten(found)) == repr(other)


@pytest.mark.parametrize(
    ("tree", "other"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ([1], (1,)),
        ([1], [1, 2]),
        (OrderedDict(a=1), OrderedDict(b=1)),
    ],
)
def test_unrolled_code_notices_another_layout(tree, other):
    assert flattener(ag.tree.flatten(tree)[1])(other) is None


def test_map_matches_leaves_by_path():
    assert ag.tree.map(pow, {"a": 2, "b": 3}, {"b": 2, "a": 5}) == {"a": 32, "b": 9}
    with pytest.raises(ag.DataError, match="missing 'b'; unexpected 'c'"):
        ag.tree.map(pow, {"a": 2, "b": 3}, {"a": 2, "c": 3})


def test_none_text_and_classes_are_leaves():
    assert ag.tree.leaves([None, "ab", Box, dict]) == [None, "ab", Box, dict]


@pytest.mark.parametrize("key", [1.5, True, (1, 2), None])
def test_a_key_without_a_path_is_named(key):
    with pytest.raises(ag.DataError, match=f"'outer' has the {type(key).__name__} key"):
        ag.tree.to_paths({"outer": {key: 0}})


def test_depth_is_limited_and_a_cycle_is_refused():
    tree = 0
    for _ in range(MAX_DEPTH):
        tree = Box(tree)
    leaves, structure = ag.tree.flatten(tree)
    assert filler(structure, leaves, None)([]) == tree
    cycle = []
    cycle.append(cycle)
    for bad in ([tree], cycle):
        with pytest.raises(ag.DataError, match=f"at most {MAX_DEPTH} deep"):
            ag.tree.flatten(bad)
