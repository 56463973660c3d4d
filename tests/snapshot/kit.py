"""What the snapshot tests share: exact comparison, hand-made files and the fixture's tree."""

import json
import struct
import subprocess
import sys
from collections import OrderedDict

import ml_dtypes
import numpy as np
import xxhash

import agnostic as ag
from agnostic.backend._arrays import is_array


def assert_same(actual, expected, path="tree"):
    """The same types, keys, order and bits."""
    assert type(actual) is type(expected), path
    if isinstance(expected, dict):
        assert [(type(k), k) for k in actual] == [(type(k), k) for k in expected], path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), path
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{position}]")
    elif isinstance(expected, (float, complex)) or ag.snapshot.is_tensor(expected):
        a, b = (on_host(x) for x in (actual, expected))
        assert (a.dtype, a.shape) == (b.dtype, b.shape), path
        if a.dtype.kind in "OT":
            assert a.tolist() == b.tolist(), path
        else:
            assert a.tobytes() == b.tobytes(), path
    else:
        assert actual == expected, path


def on_host(x):
    if is_array(x) and not isinstance(x, (np.ndarray, np.generic)):
        return ag.get_backend(x).to_numpy(x)
    return np.asarray(x)


def run_python(code, *args):
    """What a new interpreter prints."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def split(data):
    """The header of a file, as text, and the bytes after it."""
    (length,) = struct.unpack_from("<Q", data)
    return data[8 : 8 + length], data[8 + length :]


def plain_file(header, body=b""):
    """A file of any header, given as bytes or as a JSON value."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def signed_file(header, body=b""):
    """A snapshot of an edited header, with the size and checksum that make it look intact."""
    before, key, after = header.partition(b'"agnostic.size":"')
    if key and len(after) > 20:
        header = before + key + b"%020d" % (8 + len(header) + len(body)) + after[20:]
    blank = plain_file(header[:38] + b"0" * 16 + header[54:])
    return blank[:46] + xxhash.xxh3_64_hexdigest(blank).encode() + blank[62:] + body


def edited(data, old, new):
    header, body = split(data)
    assert old in header
    return signed_file(header.replace(old, new, 1), body)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def version_1_tree():
    """What tests/fixtures/snapshot-v1.safetensors holds. Neither may ever change."""
    weight = np.arange(6, dtype="float32").reshape(2, 3)
    plain = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float64 complex64"
    return {
        "layers": [{"w": weight, "b": np.array([0.5, -0.0], ml_dtypes.bfloat16)}],
        "tied": weight,
        "dtypes": {name: np.array([0, 1], name) for name in plain.split()},
        "carried": OrderedDict(
            complex128=np.array([1 + 2j]),
            float8=np.array([1.5], ml_dtypes.float8_e4m3fn),
            int4=np.array([3, 7], ml_dtypes.int4),
            days=np.array(["2024-02-29"], "datetime64[D]"),
            genes=np.array(["CD4", "TNF-α"]),
            barcodes=np.array([b"ACGT", b"T"]),
            text=np.array([["a", ""], ["ß", "bc"]], np.dtypes.StringDType()),
            names=np.array(["x", "yz"], object),
            blobs=np.array([b"\x00", b""], object),
        ),
        "shapes": (np.array(7, "int32"), np.zeros((0, 3), "float32"), np.float32(0.25)),
        "scalars": [None, True, 3, -(2**70), 0.1, -0.0, 2.0, 1 - 2j, "é\n", b"\xff\x00"],
        "non_finite": [float("inf"), float("-inf"), float("nan"), -float("nan")],
        "config": ag.snapshot.json({"lr": 0.001, "tags": ["a", None]}),
        "empty": [{}, [], ()],
        "__metadata__": np.array([1], "uint8"),
        "a.b": {0: np.array([2], "int8"), "0": "zero", "": 1},
    }
