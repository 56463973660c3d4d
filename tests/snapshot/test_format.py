"""The file itself, against the safetensors library and against its specification."""

import base64
import json
import shutil
import struct
from collections import OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import xxhash

import agnostic as ag
from agnostic import snapshot as sn
from agnostic.snapshot._dtypes import CODES
from agnostic.snapshot._io import dumps, loads
from snapshot.kit import assert_same, split, version_1_tree

FIXTURE = Path(__file__).parents[1] / "fixtures" / "snapshot-v1.safetensors"


def test_the_version_1_fixture_opens():
    tree = sn.load(FIXTURE)
    assert_same(tree, version_1_tree())
    assert tree["tied"] is tree["layers"][0]["w"]


def test_the_same_tree_still_gives_the_bytes_of_the_fixture():
    assert dumps(version_1_tree()) == FIXTURE.read_bytes()


def read_by_the_specification(data):
    """A second reader, which follows docs/snapshot-format.md and shares no code with the first."""
    text, _ = split(data)
    metadata = json.loads(text)["__metadata__"]
    blank = data[:46] + b"0" * 16 + data[62 : 8 + len(text)]
    assert xxhash.xxh3_64_hexdigest(blank) == metadata["agnostic.checksum"]
    assert (metadata["agnostic.version"], int(metadata["agnostic.size"])) == ("1", len(data))
    tensors = dict(safetensors.deserialize(data))
    digests = [xxhash.xxh3_64_hexdigest(tensors[name]["data"]) for name in sorted(tensors)]
    assert "".join(digests) == metadata["agnostic.digests"]

    def tensor(name, dtype=None, shape=None):
        code, raw = tensors[name]["dtype"], bytes(tensors[name]["data"])
        if dtype is None:
            special = {"BOOL": "?", "BF16": "bfloat16", "F8_E4M3": ml_dtypes.float8_e4m3fn}
            dtype = special.get(code) or f"<{code[0].lower()}{int(code[1:]) // 8}"
            return np.frombuffer(raw, dtype).reshape(tensors[name]["shape"])
        if dtype.startswith(("text", "object")):
            count = int(np.prod(shape))
            ends = 8 * count + np.cumsum([0, *np.frombuffer(raw, "<i8", count)])
            items = [raw[ends[i] : ends[i + 1]] for i in range(count)]
            items = items if dtype == "object[bytes]" else [item.decode() for item in items]
            return np.array(items, "T" if dtype == "text" else "O").reshape(shape)
        if dtype.startswith(("str", "bytes")):
            dtype = dtype.replace("str[", "<U").replace("bytes[", "S").rstrip("]")
        return np.frombuffer(raw, dtype).reshape(shape)

    def node(item):
        match item:
            case ["tensor", *rest]:
                return tensor(*rest)
            case ["element", *rest]:
                return tensor(*rest)[()]
            case [kind, children]:
                return {"list": list, "tuple": tuple}[kind](map(node, children))
            case [kind, keys, children]:
                pairs = zip(map(node, keys), map(node, children), strict=True)
                return {"dict": dict, "ordered": OrderedDict}[kind](pairs)
            case {"int": digits}:
                return int(digits, 16)
            case {"float": name} if ":" in name:
                return struct.unpack(">d", bytes.fromhex(name[4:]))[0]
            case {"float": name}:
                return float(name)
            case {"complex": parts}:
                return complex(*map(node, parts))
            case {"bytes": encoded}:
                return base64.b64decode(encoded)
            case {"json": payload}:
                return sn.json(payload)
        return item

    return node(json.loads(metadata["agnostic.tree"]))


def test_the_specification_is_enough_for_another_reader():
    assert_same(read_by_the_specification(FIXTURE.read_bytes()), version_1_tree())


def test_safetensors_finds_the_tensors_under_their_paths(be, tmp_path):
    w = np.arange(6, dtype="float32").reshape(2, 3)
    tree = {"layers": [{"w": w.T, "on": w > 2}], "a.b": np.array(1, "int32"), "step": 3}
    sn.save(tmp_path / "tree", ag.convert(tree, be.name))
    found = safetensors.numpy.load_file(tmp_path / "tree")
    assert_same(dict(sorted(found.items())), dict(sorted(sn.flatten_tensors(tree).items())))


def test_dtypes_mean_what_they_mean_to_safetensors():
    import safetensors.torch
    import torch

    tree = {name: torch.tensor([1.0, 2.0]).to(getattr(torch, name)) for name in sorted(CODES)}
    theirs = safetensors.torch.save(tree)
    assert dict(safetensors.deserialize(dumps(tree))) == dict(safetensors.deserialize(theirs))
    assert_same(dict(sorted(loads(theirs, "torch").items())), tree)


def test_every_tensor_is_aligned():
    data = dumps([np.ones(3, name) for name in ("u1", "f8", "i2", "c16", "f4", "u1", "c8")])
    text, _ = split(data)
    assert (8 + len(text)) % 64 == 0
    for position, width in enumerate([1, 8, 2, 8, 4, 1, 8]):
        assert json.loads(text)[f"[{position}]"]["data_offsets"][0] % width == 0


def test_100000_leaves_fit_in_a_header_that_safetensors_opens(tmp_path):
    values = np.arange(100_000, dtype="int32")[:, None]
    tree = {"model": {"experts": [{"down_projection": {"weight": x}} for x in values]}}
    sn.save(tmp_path / "many", tree)
    assert (tmp_path / "many").stat().st_size < 30_000_000
    with safetensors.safe_open(tmp_path / "many", "numpy") as file:
        assert file.get_tensor("model.experts[99999].down_projection.weight") == [99_999]
    assert sn.load(tmp_path / "many", subtree="model.experts[7].down_projection.weight") == [7]


def test_a_published_model_loads():
    import huggingface_hub

    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        path = huggingface_hub.hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"needs {name} from the Hugging Face hub: {error}")
    expected = safetensors.numpy.load_file(path)
    assert_same(dict(sorted(sn.load(path).items())), dict(sorted(expected.items())))
    query = sn.load(path, subtree="encoder.layer.0.attention.self.query")
    assert {name: x.shape for name, x in query.items()} == {"weight": (384, 384), "bias": (384,)}


def test_a_repository_of_version_1_keeps_its_meaning(tmp_path):
    """It saved steps 1, 2 and 9, went back to step 2, and saved 3 and then 4, which is NaN."""
    shutil.copytree(FIXTURE.with_name("repository-v1"), tmp_path, dirs_exist_ok=True)
    repository = sn.Repository(tmp_path, keep_last=1, keep_best=1)
    assert repository.steps() == [1, 2, 3, 4, 9]
    assert (repository.best_step(), repository.metrics(9)) == (2, {"loss": 0.75})
    assert repository.load_latest()[0] == 4
    step, tree = repository.load_latest(finite=True)
    assert (step, tree["w"].tolist()) == (3, [3, 3])
    repository.save(10, tree, {"loss": 0.5})
    assert repository.steps() == [2, 10]
