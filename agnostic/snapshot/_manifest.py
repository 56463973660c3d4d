"""What a snapshot says about the tensors that lie, in blocks, in shard files beside it."""

import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from agnostic.backend._internal import Block
from agnostic.snapshot._dtypes import WIDTHS, Shape
from agnostic.snapshot._faults import DamagedError, check_marks
from agnostic.snapshot._header import Entry, Header, checked_shape, parse_json

MANIFEST_KEY = "agnostic.shards"
SUFFIX = ".shards"
FROZEN_FOLDER = f"frozen{SUFFIX}"
FILE_NAME = re.compile(r"[0-9a-f]{16}-[0-9]+\.safetensors")


class ShardFile(NamedTuple):
    folder: str
    name: str
    checksum: str
    """That of its header, which covers those of its tensors."""


Layout = dict[Block, tuple[ShardFile, str | None]]
"""The file that holds each block of a tensor, and its name there unless that is `block_name`."""


def shard_folder(path: Path) -> Path:
    return path.with_name(path.name + SUFFIX)


def whole(shape: Shape) -> Block:
    return tuple([(0, size) for size in shape])


def shape_of(block: Block) -> Shape:
    return tuple([stop - start for start, stop in block])


def block_name(name: str, block: Block) -> str:
    """The name of a block in its shard file.

    >>> block_name("w", ((0, 4), (2, 8)))
    'w[0:4,2:8]'
    """
    return f"{name}[{','.join([f'{start}:{stop}' for start, stop in block])}]"


def split_block_name(text: str) -> tuple[str, Block]:
    name, _, bounds = text.rpartition("[")
    return name, tuple([(int(a), int(b)) for a, b in re.findall(r"(\d+):(\d+)", bounds)])


def tiling_fault(blocks: Collection[Block], shape: Shape) -> str | None:
    """Why distinct `blocks` are not the cells of one grid over `shape`, if they are not."""
    if 0 in shape and not blocks:
        return None
    if any(len(block) != len(shape) for block in blocks):
        return "their axes differ"
    cells = 1
    for axis, size in enumerate(shape):
        spans = sorted({block[axis] for block in blocks})
        joined = [start for start, _ in spans] + [size] == [0] + [stop for _, stop in spans]
        if not joined or any(start >= stop for start, stop in spans):
            return f"along axis {axis}, of length {size}, they span {spans[:8]}"
        cells *= len(spans)
    return None if cells == len(blocks) else f"there are {len(blocks)} of {cells}"


def manifest_text(tensors: Mapping[str, tuple[str, Shape, Layout]]) -> str:
    """For the code, stored shape and layout of each tensor. Equal layouts are listed once."""
    files: dict[ShardFile, int] = {}
    layouts: dict[tuple[Any, ...], int] = {}
    described = {}
    for name, (code, shape, layout) in tensors.items():
        rows = [
            (files.setdefault(file, len(files)), alias, *sum(block, ()))
            for block, (file, alias) in layout.items()
        ]
        described[name] = code, shape, layouts.setdefault(tuple(rows), len(layouts))
    manifest = {"files": list(files), "layouts": list(layouts), "tensors": described}
    return json.dumps(manifest, separators=(",", ":"))


def read_manifest(header: Header) -> tuple[list[ShardFile], dict[str, tuple[Entry, Layout]]]:
    """The files that a header names, and the tensors that lie in them."""
    if header.version in (None, 1) or MANIFEST_KEY not in header.metadata:
        return [], {}
    text = header.metadata[MANIFEST_KEY]
    check_marks(text.encode(errors="replace"))
    data = parse_json(text, "list of shards")
    try:
        files = {at: _file(*fields) for at, fields in enumerate(data["files"])}
        layouts = {at: _layout(rows, files) for at, rows in enumerate(data["layouts"])}
        tensors = {
            name: (_entry(code, shape), layouts[layout])
            for name, (code, shape, layout) in data["tensors"].items()
        }
    except (AttributeError, LookupError, TypeError, ValueError):
        raise DamagedError("It is damaged: its list of shards is malformed.") from None
    return list(files.values()), tensors


def _file(folder: str, name: str, checksum: str) -> ShardFile:
    beside = folder.endswith(SUFFIX) and Path(folder).name == folder and "\0" not in folder
    if not (beside and FILE_NAME.fullmatch(name) and isinstance(checksum, str)):
        raise ValueError
    return ShardFile(folder, name, checksum)


def _layout(rows: Any, files: Mapping[int, ShardFile]) -> Layout:
    layout: Layout = {}
    for file, alias, *bounds in rows:
        if not isinstance(alias, str | None) or any(type(x) is not int for x in bounds):
            raise ValueError
        layout[tuple(zip(bounds[::2], bounds[1::2], strict=True))] = files[file], alias
    return layout


def _entry(code: str, sizes: Any) -> Entry:
    if (shape := checked_shape(sizes)) is None:
        raise ValueError
    return Entry(code, shape, 0, math.prod(shape) * WIDTHS[code])
