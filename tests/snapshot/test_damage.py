"""Damaged, foreign and oversized files give a `SnapshotError`, and never wrong values."""

import gzip
import io
import json
import os
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import agnostic as ag
from agnostic import snapshot as sn
from agnostic.snapshot._io import dumps, loads
from snapshot.kit import assert_same, edited, flip, plain_file, signed_file, split, version_1_tree

FUZZ_RUNS = int(os.environ.get("AGNOSTIC_TEST_FUZZ", "3000"))
TREE = {"w": np.arange(4, dtype="float32"), "genes": np.array(["a"], object), "step": 3}
DATA = dumps(TREE)


def refusal(data):
    """The message for `data`, which must be refused without a large allocation."""
    tracemalloc.start()
    try:
        with pytest.raises(ag.SnapshotError) as caught:
            loads(data)
        assert tracemalloc.get_traced_memory()[1] < 500_000 + 4 * len(data)
    finally:
        tracemalloc.stop()
    return str(caught.value)


def assert_refused_or_intact(data):
    try:
        loaded = loads(data)
    except ag.SnapshotError:
        return
    assert data == DATA, loaded


def test_every_flipped_bit_is_found():
    for position in range(len(DATA)):
        for bit in range(8):
            damaged = bytearray(DATA)
            damaged[position] ^= 1 << bit
            assert_refused_or_intact(damaged)


def test_every_cut_deletion_and_insertion_is_found():
    for position in range(len(DATA)):
        assert_refused_or_intact(DATA[:position])
        assert_refused_or_intact(DATA[:position] + DATA[position + 1 :])
        assert_refused_or_intact(DATA[: position + 1] + b" " + DATA[position + 1 :])


@pytest.mark.parametrize("filler", [b"\0", b" ", b"A"])
def test_every_overwritten_stretch_is_found(filler):
    for start in range(0, len(DATA), 3):
        for end in range(start + 1, len(DATA), 7):
            assert_refused_or_intact(DATA[:start] + filler * (end - start) + DATA[end:])


def test_a_snapshot_without_its_metadata_does_not_pass_for_an_ordinary_file():
    end = DATA.index(b',"w":') + 1
    blanked = DATA[:9] + b" " * (end - 9) + DATA[end:-1] + b"!"
    assert set(safetensors.numpy.load(blanked)) == {"w", "genes"}
    assert "header is damaged" in refusal(blanked)


def test_a_snapshot_edited_with_safetensors_is_refused():
    metadata = json.loads(split(DATA)[0])["__metadata__"]
    tensors = safetensors.numpy.load(DATA) | {"w": np.zeros(4, "float32")}
    assert "another program" in refusal(safetensors.numpy.save(tensors, metadata))


def test_damage_is_named_and_spares_the_other_tensors():
    damaged = DATA[:-1] + b"b"
    assert "'genes' is damaged" in refusal(damaged)
    assert_same(loads(damaged, subtree="w"), TREE["w"])


def test_damage_is_found_in_large_tensors_which_threads_read(tmp_path):
    tree = [np.full(size, n, "int32") for n, size in enumerate([300_000, 2] * 10)]
    sn.save(tmp_path / "large", tree)
    assert_same(sn.load(tmp_path / "large"), tree)
    assert_same(loads(dumps(tree)), tree)
    flip(tmp_path / "large", 2_000_000)
    with pytest.raises(ag.SnapshotError, match=r"'\[2\]' is damaged"):
        sn.load(tmp_path / "large")


def test_a_newer_version_is_told_from_damage():
    newer = (b'"agnostic.version":"1"', b'"agnostic.version":"3"')
    assert "version 3, and this release reads up to version 2. Upgrade" in refusal(
        edited(DATA, *newer)
    )
    assert "header is damaged" in refusal(DATA.replace(*newer))


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def entry(shape, size, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}


@pytest.mark.parametrize(
    ("message", "data"),
    [
        ("a zip archive", written(lambda file: np.savez(file, w=np.ones(2)))),
        (".npy file", written(lambda file: np.save(file, np.ones(2)))),
        ("a pickle", pickle.dumps({"w": [1.0] * 9})),
        ("compressed", gzip.compress(DATA)),
        ("an HDF5 file", b"\x89HDF\r\n\x1a\n" + bytes(99)),
        ("a text file", "epoch,loss\n1,0.5é\n".encode()),
        ("JSON", b'{"abcd":{"b": 1}}'),
        ("Git LFS", b"version https://git-lfs.github.com/spec/v1\n"),
        ("a web page", b"<!DOCTYPE html><html>"),
        ("zeros", bytes(999)),
        ("empty", b""),
        ("cut off", DATA[:5]),
        ("cut off", DATA[:100]),
        ("cut off", DATA[:-1]),
        ("bytes after its end", DATA + b"\0"),
        ("cut off", (1 << 39).to_bytes(8, "little") + b"{}"),
        ("cut off", plain_file({"w": entry([10**12], 10**12)})),
        ("do not agree", plain_file({"w": entry([10**12], 1)}, b"x")),
        ("do not agree", plain_file({"w": entry([-1, -1], 1)}, b"x")),
        ("do not agree", plain_file({"w": entry([True], 1)}, b"x")),
        ("'w' is damaged", plain_file({"w": entry([0, 2**62, 2**62], 0)})),
        ("overlap", plain_file({"a": entry([1], 1), "b": entry([1], 1)}, b"x")),
        ("repeated", plain_file(b'{"a":1,"a":2}')),
        ("'F4', which this release cannot read", plain_file({"w": entry([2], 1, "F4")}, b"x")),
        ("nested too deep", plain_file(b'{"a":' + b"[" * 100_000)),
        ("commas and opening brackets", plain_file(b'{"a":[' + b"[]," * 4_000_000 + b"0]}")),
        ("misdescribes", edited(DATA, b'str]\\",[1]', b'str]\\",[1000000000000]')),
        ("misdescribes", edited(DATA, b"object[str]", b"str[99999999]")),
        ("not part of its tree", edited(DATA, b'[\\"tensor\\",\\"w\\"]', b"0")),
        ("at most 64 deep", edited(DATA, b",3]]", b"," + b'[\\"list\\",[' * 64 + b"]]" * 65)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_is_called_what_it_is(message, data):
    assert message in refusal(data)


def test_an_oversized_header_is_refused_unread(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.write((2**31).to_bytes(8, "little") + b'{"w"')
        file.truncate(2**32)
    with pytest.raises(ag.SnapshotError, match="at most 100,000,000 bytes"):
        sn.load(tmp_path / "huge")


def test_a_file_with_too_many_leaves_is_refused():
    with pytest.raises(ag.SnapshotError, match="at most 1,000,000 leaves"):
        loads(edited(dumps([7]), b"[7]", b"[" + b"7," * 1_000_000 + b"7]"))
    assert "1,000,000 leaves" in refusal(plain_file(b'{"' + b'"data_offsets"' * 1_000_001))


def nested(depth, width=1):
    tree = 0
    for _ in range(depth):
        tree = [tree] * width
    return tree


def circular():
    tree = {}
    tree["self"] = tree
    return tree


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested(65), "at most 64 deep"),
        (circular, "contains itself"),
        (lambda: [0] * 1_000_000, "at most 1,000,000 leaves"),
        (lambda: nested(40, width=10), "at most 1,000,000 leaves"),
        (lambda: "," * 8_000_000, "commas and opening brackets"),
        (lambda: ["x" * 1_000_000] * 100_000, "at most 100,000,000 bytes"),
        (lambda: bytes(80_000_000), "at most 100,000,000 bytes"),
        (lambda: {"k" * 1_000_000: [np.ones(1)] * 1000}, "at most 100,000,000 bytes"),
    ],
)
def test_a_tree_beyond_the_limits_is_not_written(make, message, tmp_path):
    with pytest.raises(ag.SnapshotError, match=message):
        sn.save(tmp_path / "tree", make())
    assert not list(tmp_path.iterdir())


def test_the_deepest_tree_comes_back():
    assert loads(dumps(nested(64))) == nested(64)


ODD_VALUES = [
    *(None, True, 0, -1, 1, 2**63, 10**30, 0.5, "", "\ud800", "F32", "U8", "tied", "tensor"),
    *("element", "dict", "list", "text", "str[1]", "object", "complex128", "datetime64[9D]"),
    *([], [0], [1] * 65, [2**62, 0, 2**62], [[]], {}, {"int": "x"}, {"json": {}}, {"float": 1}),
    *({"complex": [1, 2]}, {"bytes": "é"}, {"float": "nan:7ff0000000000000"}),
]


def mutate(value, chance):
    """`value` with one part, at any depth, replaced, removed or repeated."""
    if not isinstance(value, (list, dict)) or not value or chance.random() < 0.05:
        return chance.choice(ODD_VALUES)
    value = value.copy()
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    roll = chance.random()
    if roll < 0.05:
        del value[key]
    elif roll < 0.1 and isinstance(value, list):
        value.append(value[key])
    else:
        value[key] = mutate(value[key], chance)
    return value


def test_fuzzed_headers_raise_only_snapshot_errors():
    """Most get a right checksum, or they would never reach the parser."""
    chance = random.Random(0)
    text, body = split(dumps(version_1_tree()))
    header = json.loads(text)
    metadata = header.pop("__metadata__")
    outline = json.loads(metadata["agnostic.tree"])

    def snapshot(metadata):
        fields = {"__metadata__": metadata, **header}
        return signed_file(json.dumps(fields, separators=(",", ":")).encode(), body)

    def with_changed_bytes():
        start = chance.randrange(len(text))
        noise = bytes(chance.choices(b'{}[]",:\\019e-. u\xff', k=chance.randrange(3)))
        return signed_file(text[:start] + noise + text[start + chance.randrange(3) :], body)

    makers = [
        with_changed_bytes,
        lambda: plain_file(mutate(header | {"__metadata__": {"a": "b"}}, chance), body),
        lambda: snapshot(mutate(metadata, chance)),
        lambda: snapshot(metadata | {"agnostic.tree": json.dumps(mutate(outline, chance))}),
    ]
    outcomes = set()
    for _ in range(FUZZ_RUNS):
        try:
            loads(chance.choices(makers, [3, 2, 1, 6])[0]())
            outcomes.add("loaded")
        except ag.SnapshotError as error:
            outcomes.add(str(error))
    for reached in ("loaded", "malformed node", "malformed scalar", "misdescribes", "do not agree"):
        assert any(reached in outcome for outcome in outcomes), reached
