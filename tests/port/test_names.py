"""Which layer goes where."""

import pytest
from torch import nn

from agnostic.port._findings import Remarks
from agnostic.port._names import match_names
from agnostic_torch._port._layers import describe_model


def model(*names, width=2):
    """Dense layers of one size, under dotted names."""
    root = nn.Module()
    for name in names:
        *parents, last = name.split(".")
        node = root
        for part in parents:
            node = node._modules.setdefault(part, nn.Module())
        node.add_module(last, nn.Linear(width, width))
    return describe_model(root, None, Remarks())[0]


def matched(source, target, names=None):
    problems = Remarks()
    found = match_names(model(*source.split()), model(*target.split()), names, problems)
    return " ".join(found.pairs.values()), " ".join(found.proposed), "\n".join(problems.lines())


@pytest.mark.parametrize(
    ("source", "target", "names", "pairs", "proposed"),
    [
        ("a b", "b a", None, "a b", ""),
        ("0 2 4", "0 1 2", None, "0 1 2", "2 4"),
        ("fc2 fc10 fc1", "dense dense_1 dense_2", None, "dense_1 dense_2 dense", "fc2 fc10 fc1"),
        ("x.key x.query", "y.query y.key", None, "y.key y.query", "x.key x.query"),
        ("enc dec", "down up", {"enc": "down"}, "down up", "dec"),
        ("net.a net.b", "a b", {"net": ""}, "a b", ""),
        ("a b", "m.b m.a", {"": "m"}, "m.a m.b", ""),
        ("h.0.p h.1.p", "b_1.q b_0.q", {"h.*.p": "b_*/q"}, "b_0.q b_1.q", ""),
        ("h.1.p h.10.p", "x.p y.p", {"h.1": "y", "h.*": "x"}, "y.p x.p", ""),
        (
            "l.0 l.1 r.0 r.1",
            "u.d0 u.d1 v.d0 v.d1",
            {"l": "v", "r": "u"},
            "v.d0 v.d1 u.d0 u.d1",
            "l.0 l.1 r.0 r.1",
        ),
    ],
)
def test_mapping(source, target, names, pairs, proposed):
    assert matched(source, target, names) == (pairs, proposed, "")


@pytest.mark.parametrize(
    ("source", "target", "names", "problem"),
    [
        ("enc dec", "down up", None, "pass names={'enc': 'down', 'dec': 'up'}"),
        ("a b", "a", None, "'b': the target lacks this dense layer of size [2, 2]"),
        ("a", "a b", None, "'b': the run lacks"),
        ("0 1 2", "d_0 d_1", None, "'0', '1', '2': the target lacks"),
        ("a b", "c d", {"a": "c", "b": "c"}, "'a', 'b': names= sends them all to 'c'"),
        ("a", "c", {"a": "e"}, "sends it to 'e', which the target lacks. It has 'c'"),
        ("a", "a", {"z": "a"}, "has 'z', which matches no layer of the run"),
    ],
)
def test_problem(source, target, names, problem):
    assert problem in matched(source, target, names)[2]
