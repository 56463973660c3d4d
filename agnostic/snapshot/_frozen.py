"""The blocks that the steps of a repository share, which are found again by their digests."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agnostic.errors import SnapshotError
from agnostic.snapshot._atomic import Stamp, stamp_of
from agnostic.snapshot._dtypes import Shape
from agnostic.snapshot._manifest import FILE_NAME, split_block_name
from agnostic.snapshot._read import Reader, open_file
from agnostic.snapshot._retention import NonFinite, non_finite_blocks
from agnostic.snapshot._tensors import Tensor
from agnostic.snapshot._write import shard_contents

Content = tuple[str, Shape, str | None]
"""The dtype, shape and digests of a block."""


class _StoredBlocks(NamedTuple):
    stamp: Stamp | None
    names: dict[Content, str]
    intact: set[str]
    """The tensors that this process has written, or has read and checked."""


class FrozenStore:
    """What the files in `folder` hold. Use it only while the job has the lock of that."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, _StoredBlocks] = {}
        self._non_finite: dict[Content, list[NonFinite]] = {}

    def find(self, wanted: set[Content]) -> dict[Content, tuple[str, str]]:
        """The file and the name in it of each of these blocks that is stored and intact."""
        names = sorted(filter(FILE_NAME.fullmatch, os.listdir(self.folder)))
        self._files = {name: self._listing(name) for name in names}
        found: dict[Content, tuple[str, str]] = {}
        for name, listing in self._files.items():
            here = {x: listing.names[x] for x in wanted & listing.names.keys() if x not in found}
            if unchecked := set(here.values()) - listing.intact:
                with suppress(SnapshotError, OSError), open_file(self.folder / name) as file:
                    reader = Reader(file)
                    for tensor in unchecked:
                        reader.read(reader.tensors[tensor])
                    listing.intact.update(unchecked)
            if listing.intact.issuperset(here.values()):
                found |= {content: (name, tensor) for content, tensor in here.items()}
        return found

    def non_finite(
        self, blocks: dict[str, Tensor], contents: dict[str, Content]
    ) -> list[NonFinite]:
        """`non_finite_blocks`, without a second look at the contents of the last save."""
        seen = self._non_finite
        self._non_finite = {
            x: seen[x] if x in seen else non_finite_blocks(shard_contents({name: blocks[name]}))
            for name, x in contents.items()
        }
        return [
            found._replace(path=split_block_name(name)[0])
            for name, x in contents.items()
            for found in self._non_finite[x]
        ]

    def add(self, name: str) -> None:
        """Take note of a file that was just written."""
        listing = self._files[name] = self._listing(name)
        listing.intact.update(listing.names.values())

    def _listing(self, name: str) -> _StoredBlocks:
        stamp, names = stamp_of(self.folder / name), {}
        if name in self._files and self._files[name].stamp == stamp:
            return self._files[name]
        with suppress(SnapshotError, OSError), open_file(self.folder / name) as file:
            names = {(x.dtype, x.shape, x.digest): x.name for x in Reader(file).tensors.values()}
        return _StoredBlocks(stamp, names, set())
