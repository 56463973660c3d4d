"""A model file runs no code, and a damaged or oversized one is a `PortError`."""

import copy
import json
import os
import random
import warnings
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
from agnostic.port._graph import _file
from agnostic.port._internal import Size
from export import graphs, kit
from export.graphs import built, sample
from support import BACKENDS

LONG = os.environ.get("AGNOSTIC_TEST_LONG") == "1"


class File:
    """The tree and the description of a saved model, to change and load."""

    def __init__(self, path):
        self.path = path
        built(graphs.everything).save(path)
        self._tree = ag.snapshot.load(path)
        self.reset()

    def reset(self):
        self.tree = copy.deepcopy(self._tree)
        self.description = json.loads(self.tree.pop("description").tobytes())
        self.graph = self.description["graphs"]["eval"]

    def load(self, text=None, backend="numpy"):
        text = json.dumps(self.description).encode() if text is None else text
        ag.snapshot.save(self.path, {"description": np.frombuffer(text, np.uint8), **self.tree})
        return ag.port.load_model(self.path, backend)

    def refused(self, match, text=None):
        with pytest.raises(ag.PortError, match=match):
            self.load(text)

    def add(self, op, *args, **kwargs):
        self.graph["nodes"].append([op, args, kwargs, 0])


@pytest.fixture
def file(tmp_path):
    return File(tmp_path / "model.safetensors")


X, FLOAT = {"node": 0}, {"dtype": "float32"}


def test_a_model_survives_the_trip(file):
    model, loaded = built(graphs.everything), file.load()
    for train in (False, True):
        ours, theirs = (
            x.apply(x.params, x.buffers, (sample(),), train=train, key=ag.random.key(0))
            for x in (loaded, model)
        )
        np.testing.assert_equal(ours, theirs)


def test_the_file_of_version_1_gives_the_numbers_that_it_gave(be):
    """It is `graphs.everything`, and beside it are its results then. Never regenerate them."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    model = ag.port.load_model(fixtures / "model-v1.safetensors", be)
    for train, expected in enumerate(ag.snapshot.load(fixtures / "model-v1-results.safetensors")):
        found = kit.results(model, (sample(3, 5),), train=bool(train), compiled=be.name == "jax")
        assert kit.gap(found, expected) < 1e-5


def test_other_files_are_refused(file, tmp_path):
    whole = file.path.read_bytes()
    for content in (b"", b"\x80\x04K\x01.", whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1])):
        file.path.write_bytes(content)
        with pytest.raises(ag.PortError, match="Expected a file that model"):
            ag.port.load_model(file.path)
    ag.snapshot.save(file.path, {"weight": sample()})
    for path in (file.path, tmp_path, tmp_path / "missing", None):
        with pytest.raises(ag.PortError, match="Expected a file that model"):
            ag.port.load_model(path)


def test_a_newer_version_is_refused(file):
    file.tree["version"] = 2
    file.refused("version 2.*Upgrade")


@pytest.mark.parametrize(
    ("op", "args", "kwargs"),
    [
        ("eval", ["1"], {}),
        ("xp.load", ["weights.npy"], {}),
        ("xp.__class__", [], {}),
        ("nn.init", [], {}),
        ("argument", [], {}),
        ("xp.sin", [X, X], {}),
        ("xp.sin", [X], {"out": X}),
        ("xp.clip", [X, 0, 1, X], {}),
        ("xp.sum", [X], {"axis=0); print(": 0}),
        ("xp.multiply", ["text", X], {}),
        ("xp.pow", [9, 9], {}),
        ("stop_gradient", [9], {}),
        ("xp.astype", [X, "object"], {}),
        ("xp.astype", [X, {"dtype": "object"}], {}),
        ("xp.full", [[], 1], {"dtype": None}),
        ("xp.sum", [X], {"dtype": "object"}),
        ("xp.sin", [{"node": 10**6}], {}),
        ("xp.sin", [{"node": -1}], {}),
        ("xp.add", [X, 2**64], {}),
        ("xp.add", [X, {"size": "other_0"}], {}),
        ("item", [X, "shape"], {}),
        ("weight", ["absent"], {}),
        ("input", ["y", [], "float32"], {}),
    ],
)
def test_calls_come_from_the_table(file, op, args, kwargs):
    file.add(op, *args, **kwargs)
    file.refused("damaged")


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "exit()",
        "x_0.real",
        "abs",
        "abs(x_0)(1)",
        "max(*x_0)",
        "round(x_0, ndigits=1)",
        "lambda: 1",
        "x_0 << 9",
        "1if x_0 else 2",
        "1j",
        "None",
        "ｘ_0",
        "x_0\n+ 1",
        "",
        "(" * 300 + "1" + ")" * 300,
        "-" * 3000 + "1",
        "max(" + "1," * 600 + ")",
        "1" + " " * 4000,
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_size_is_only_arithmetic(text):
    with pytest.raises(ag.PortError, match="Expected arithmetic on sizes"):
        Size(text)


@pytest.mark.parametrize(
    "text", ["9**9**9**9", "x_0**64*2", "1//(x_0-2)", "(-x_0)**.5", "max(x_0)"]
)
def test_a_size_without_a_value_is_an_error(text):
    with pytest.raises(ag.PortError, match="has no value"):
        Size(text).value({"x_0": 2})


@pytest.mark.parametrize(
    "text",
    [
        "(x_0 - 2) ** 2",
        "-7 // x_0 % 3",
        "x_0 and 5",
        "0 or x_0",
        "not x_0",
        "1 if x_0 < 2 else 0.5",
    ],
)
def test_a_size_means_what_it_does_in_python(text):
    assert repr(Size(text).value({"x_0": 2})) == repr(eval(text, {"x_0": 2}))


def nested(x, depth, wrap):
    return x if not depth else nested(wrap(x), depth - 1, wrap)


def scans(depth):
    def scan(nodes):
        return [["scan", [{"body": [0, nodes, []]}, [], []], {"length": 1, "reverse": False}, 0]]

    return nested([], depth, scan)


LIMITS = {
    "arguments are nested more than 32": (
        32,
        lambda file, n: file.add("xp.concat", nested(X, n - 1, lambda x: [x])),
    ),
    "layers are nested more than 64": (
        64,
        lambda file, n: file.graph["scopes"].append([["a", "A"]] * n),
    ),
    "scans are nested more than 4": (4, lambda file, n: file.graph["nodes"].extend(scans(n))),
    "name has more than 1,000": (
        1000,
        lambda file, n: file.graph["scopes"].append([["a" * n, ""]]),
    ),
    "a name has more than 1,000 characters": (
        1000,
        lambda file, n: file.tree["params"].update({"a" * n: sample()}),
    ),
}


@pytest.mark.parametrize("message", LIMITS)
def test_limits_on_depth_and_names(file, message):
    limit, change = LIMITS[message]
    change(file, limit)
    assert "def apply" in file.load().source()
    file.reset()
    change(file, limit + 1)
    file.refused(message)


def test_an_oversized_description_is_refused_before_it_is_parsed(file):
    """Neither text is JSON, which would be the complaint otherwise."""
    file.refused("more than 67,108,864 bytes", b"?" * (2**26 + 1))
    file.refused("more than 4,194,304 values", b"?" + b"[]," * (2**21 + 1))


def test_too_many_nodes_are_refused_before_one_is_read(file):
    file.graph["nodes"] = [0] * 100_001
    file.refused("more than 100,000 nodes")
    file.reset()
    file.add("scan", {"body": [10**15, [], []]}, [], [], length=1, reverse=False)
    file.refused("more than 100,000 nodes")


def test_too_many_sizes_are_refused(file):
    file.graph["conditions"] = [f"x_0 <{' ' * 3990}{n}" for n in range(132)]
    file.refused("more than 524,288 characters")


def test_deep_json_is_refused(file):
    file.refused("damaged or too large", b"[" * 100_000)


def test_a_model_beyond_the_limits_is_not_saved(tmp_path):
    model = built(lambda net, x: x * net.weight("w" * (_file.MAX_NAME + 1), 3))
    with pytest.raises(ag.PortError, match="too large"):
        model.save(tmp_path / "model.safetensors")
    assert list(tmp_path.iterdir()) == []


# Integers are small or impossibly large, since a valid model may ask for all the memory there is.
VALUES = [
    *(None, True, False, 0, 1, 2, 3, -1, -2, 2**62, 2**70, 0.5, -0.0, float("nan")),
    *("", "x", "eval", "float32", "scan", "x_0", "a\n\"'\\{", [], [[]], [0, 1], {}),
    *({"size": text} for text in ("x_0", "x_1 - 9", "x_1 / 2", "1 // 0", "x_0 > 1", "2")),
    *({"dtype": name} for name in ("bool", "int32", "float64")),
    *({"slice": [None, 1, None]}, {"ellipsis": None}, {"float": "inf"}, {"list": [X]}),
    *({"dict": [["a", X], [1, 2]]}, [{"slice": [1, 2, 1]}], [X, X], [None, X], [2, -1]),
]
ARRAYS = [np.zeros(()), np.zeros((0, 3), np.float32), np.ones(3, bool), np.array(["a"]), sample()]


def places(x):
    if isinstance(x, dict | list):
        for key in list(x) if isinstance(x, dict) else range(len(x)):
            yield x, key
            yield from places(x[key])


def arguments(op, first, rng):
    """Any values, for a call that its signature allows."""
    args, kwargs = [], {}
    for name, x in _file.OPERATIONS[op].signature.parameters.items():
        value = copy.deepcopy(rng.choice([*first, X] if not args or rng.random() < 0.3 else VALUES))
        if x.default is x.empty and x.kind != x.KEYWORD_ONLY:
            args.append(value)
        elif x.default is x.empty or rng.random() < 0.3:
            kwargs[name] = value
    return args, kwargs


def mutate(file, rng):
    """One change. Most keep to the syntax, so that the model loads and its faults come later."""
    graph = rng.choice(list(file.description["graphs"].values()))
    node, kind = rng.choice(graph["nodes"]), max(0, rng.randrange(-2, 8))
    if kind == 0:
        node[0] = rng.choice([*_file.OPERATIONS, "scan", "key", "weight"])
        if rng.random() < 0.8 and node[0] in _file.OPERATIONS:
            node[1:3] = arguments(node[0], node[1][:1], rng)
    elif kind == 1:
        node[3] = rng.randrange(len(graph["scopes"]))
    elif kind == 2:
        rng.choice([x for x, key in places(graph) if key == "node"])["node"] = rng.randrange(40)
    elif kind == 3:
        graph["nodes"].append(copy.deepcopy(node))
    else:
        found = list(places([file.tree, file.description, node, node][kind - 4]))
        (holder, key), (other, its_key) = rng.choice(found), rng.choice(found)
        options = [*VALUES, *ARRAYS * 5] if kind == 4 else VALUES
        if (chance := rng.random()) < 0.15:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(other[its_key] if chance < 0.3 else rng.choice(options))


def exercise(model):
    """Whether it gives a result. It may raise only our errors, and its source must agree."""
    str(model.report), repr(model)
    names, x, key = {}, sample(), ag.random.key(0)
    exec(compile(model.source(), "source.py", "exec"), names)
    arrays = ag.tree.leaves((model.params, model.buffers, x, key))
    before, results = [y.tobytes() for y in ag.convert(arrays, "numpy")], 0
    for train in (False, True):
        call = model.params, model.buffers, (x,)
        try:
            expected = model.apply(*call, train=train, key=key)
        except ag.AgnosticError:
            continue
        got = names["apply"](*call, train=train, key=key)
        np.testing.assert_equal(*ag.convert((got, expected), "numpy"))
        results += 1
    assert [y.tobytes() for y in ag.convert(arrays, "numpy")] == before
    return results == 2


@pytest.mark.parametrize("seed", range(40 if LONG else 1))
def test_fuzz(file, seed):
    backend = "torch" if seed % 4 == 3 and "torch" in BACKENDS else "numpy"
    rng, outcomes = random.Random(seed), []
    for _ in range(250):
        file.reset()
        mutate(file, rng)
        try:
            model = file.load(backend=backend)
        except ag.PortError:
            outcomes.append("refused")
            continue
        with warnings.catch_warnings(action="ignore"):  # of means of nothing, for example
            outcomes.append("runs" if exercise(model) else "fails")
    assert min(map(outcomes.count, ("refused", "runs", "fails"))) >= 10
