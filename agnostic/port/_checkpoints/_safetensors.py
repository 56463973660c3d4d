"""Ordinary safetensors files: reading one, or shards by their index, and writing one."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import numpy as np

from agnostic import snapshot
from agnostic.backend._internal import Array, describe_array, is_array, numpy_dtype
from agnostic.errors import PortError, SnapshotError
from agnostic.port._findings import Remarks, refusal
from agnostic.port._model import Spec
from agnostic.snapshot._internal import CODES, Tensor, open_file, parse_json, read_header, reporting

WEIGHTS = "model.safetensors"
_INDEX = ".safetensors.index.json"


def load_weights(
    path: str | os.PathLike[str],
    backend: Any = "numpy",
    *,
    device: str | None = None,
    dtype: Any = None,
) -> dict[str, Array]:
    """The tensors of a safetensors checkpoint, by the names that they have there.

    `path` is a file, the index of several shards, or a folder that holds either. Each tensor of an
    index must be in its own shard and in no other. `dtype` casts the floating-point tensors.
    """
    weights: dict[str, Array] = {}
    for file in weight_files(path):
        try:
            found = snapshot.load(file, backend, device=device, dtype=dtype)
        except SnapshotError as error:
            raise PortError(str(error)) from error
        if not isinstance(found, dict) or not all(map(is_array, found.values())):
            raise PortError(
                f"Expected tensors by name, but {file} is the snapshot of another tree. Open it "
                "with ag.snapshot.load, or with ag.port.load_model if it is a model."
            )
        weights |= found
    return weights


def local_path(path: Any) -> Path:
    """The file or folder that a user has named as a checkpoint."""
    if not isinstance(path, str | os.PathLike):
        raise PortError(f"Expected the path of a checkpoint, but got {describe_array(path)}.")
    if not path or not os.path.exists(found := os.path.expanduser(path)):
        raise PortError(f"Expected a checkpoint at {os.fspath(path)!r}, but nothing is there.")
    return Path(found)


def weight_files(path: Any) -> list[Path]:
    """The files that make up a checkpoint. Shards are checked against their index."""
    found = local_path(path)
    if found.is_dir():
        found = _main_file(found)
    try:
        return _shards(found) if found.suffix == ".json" else [found]
    except SnapshotError as error:
        raise PortError(str(error)) from error


def _main_file(folder: Path) -> Path:
    """What `from_pretrained` would open, or else the only checkpoint in `folder`."""
    usual = [x for x in (folder / WEIGHTS, folder / f"model{_INDEX}") if x.exists()]
    found = usual[:1] or sorted(folder.glob(f"*{_INDEX}")) or sorted(folder.glob("*.safetensors"))
    if len(found) != 1 or "-of-" in found[0].name:
        held = ", ".join(repr(x.name) for x in found[:4]) or "neither"
        raise PortError(
            f"Expected {WEIGHTS} or the index of its shards in {folder}, but it has {held}. Name "
            "the file or the index. For pytorch_model.bin, use agnostic_torch.load_run."
        )
    return found[0]


def read_index(index: Path) -> dict[str, str]:
    """The shard of each tensor, as the name of a file beside `index`."""
    with reporting(f"read {index}"), open_file(index) as file:
        fields = parse_json(file.read(), "index")
    homes = fields.get("weight_map") if isinstance(fields, dict) else None
    if not homes or not isinstance(homes, dict):
        raise PortError(f"Expected the index of a checkpoint, but {index} has no weight_map.")
    for home in homes.values():
        # Windows has the stricter idea of a name: it also splits at backslashes and drives.
        plain = isinstance(home, str) and home.isprintable() and PureWindowsPath(home).name == home
        if not plain or home in ("", ".."):
            raise PortError(f"A shard must be a file beside its index, but {index} names {home!r}.")
    return homes


def _shards(index: Path) -> list[Path]:
    homes, problems = read_index(index), Remarks()
    held = {shard: _names(index.parent / shard) for shard in dict.fromkeys(homes.values())}
    for name, home in homes.items():
        if name not in held[home]:
            problems.add(f"missing from {home!r}.", name)
    for shard, names in held.items():
        for name in names:
            if homes.get(name) != shard:
                listed = f"has it in {homes[name]!r}" if name in homes else "does not list it"
                problems.add(f"found in {shard!r}, but the index {listed}.", name)
    if lines := problems.lines():
        ending = "They may be of different saves. Copy the checkpoint again."
        raise refusal(f"The shards do not agree with {index}:", lines, ending)
    return [index.parent / shard for shard in held]


def _names(shard: Path) -> Mapping[str, object]:
    with reporting(f"read the shard {shard}"), open_file(shard) as file:
        return read_header(file, shard.stat().st_size).entries


def write_weights(
    file: IO[bytes], specs: Mapping[str, Spec], read: Callable[[str], np.ndarray]
) -> None:
    """Write tensors as `save_pretrained` does, asking `read` for one at a time."""
    widths = {name: numpy_dtype(spec.dtype).itemsize for name, spec in specs.items()}
    order = sorted(specs, key=lambda name: -widths[name])  # so that each is aligned without a gap
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in order:
        shape, dtype = specs[name].shape, specs[name].dtype
        begin, end = end, end + math.prod(shape) * widths[name]
        header[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in order:
        for piece in Tensor(read(name)).pieces():
            file.write(piece.view(np.uint8).data)
