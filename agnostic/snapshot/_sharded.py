"""A save in which each process writes a file of its own, and rank 0 then the file that names all.

Until that last rename nothing refers to the new shard files, and the old ones are removed only
after it. Rank 0 holds the locks of the shard folders throughout, which keeps sweeps out.
"""

import json
import os
import secrets
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from agnostic.backend._internal import describe_array, is_sharded
from agnostic.errors import SnapshotError
from agnostic.snapshot._atomic import FolderLock, make_folder, sync, sync_folder
from agnostic.snapshot._faults import brief, reporting
from agnostic.snapshot._frozen import Content, FrozenStore
from agnostic.snapshot._manifest import (
    FROZEN_FOLDER,
    MANIFEST_KEY,
    Layout,
    ShardFile,
    manifest_text,
    shard_folder,
    split_block_name,
    tiling_fault,
)
from agnostic.snapshot._outline import Stored
from agnostic.snapshot._ranks import (
    Report,
    StatusFiles,
    World,
    describe_fault,
    exchange,
    polling,
    telling,
)
from agnostic.snapshot._read import Reader, open_file
from agnostic.snapshot._retention import NonFinite, merged, non_finite_blocks
from agnostic.snapshot._scalars import is_scalar, scalar_to_json
from agnostic.snapshot._sweep import Sweeper
from agnostic.snapshot._write import FilePlan, digest_of, shard_contents, write
from agnostic.tree import to_paths
from agnostic.tree._internal import Tree, describe

Commit = Callable[[FilePlan, list[NonFinite]], Collection[str]]
"""Writes the snapshot's own file, and returns the shard folders to sweep after that.

It is also given the leaves that are not finite in the shard files, if a repository saves.
"""


class Sharing(NamedTuple):
    """What a save has in common with the others in its folder."""

    sweeper: Sweeper
    store: FrozenStore | None = None
    """Only a repository has one."""
    frozen: Collection[str] = ()
    """The paths of the tensors that go there."""


def facts_of(tree: Tree, sharded_only: bool) -> dict[str, str]:
    """What the trees of all ranks must have in common, by path."""
    facts = {}
    for path, x in to_paths(tree).items():
        if is_sharded(x):
            facts[path] = f"a sharded {describe_array(x)}"
        elif not sharded_only:
            facts[path] = json.dumps(scalar_to_json(x)) if is_scalar(x) else describe_array(x)
    return facts


class ShardedSave:
    """`prepare` runs on the caller's thread and makes all collective calls. `finish` makes none."""

    def __init__(self, path: Path, plan: FilePlan, world: World | None, sharing: Sharing) -> None:
        self._path, self._plan, self._world = path, plan, world
        self._sweeper, self._store, frozen = sharing
        self._rank, self._folder = 0 if world is None else world.rank, shard_folder(path)
        self._token, self._held = secrets.token_hex(8), ExitStack()
        self._status: StatusFiles | None = None
        if self._rank:
            plan.keep_shards_only()
        self._own = plan.blocks([name for name in plan.apart if name not in frozen])
        self._frozen = plan.blocks([name for name in plan.apart if name in frozen])
        for split in plan.apart.values():
            split.blocks = {}
        self._folders = [self._folder] if world or self._own.tensors else []
        if self._store and plan.apart.keys() & frozen:
            self._folders.append(self._store.folder)
        self._sources: dict[str, tuple[str, str, str]] = {}
        """The folder, file and name there of each of this rank's blocks."""
        self._non_finite: list[NonFinite] = []

    def prepare(self, facts: dict[str, str], copy: bool) -> None:
        world = self._world
        try:
            with telling(lambda: world):
                if self._rank == 0:
                    self._open()
            exchange(world)
            first = facts
            if world is not None:
                self._token, text = world.broadcast((self._token, json.dumps(facts)))
                first = json.loads(text)
            with telling(lambda: world):
                _compare(facts, first, self._rank)
                if world is not None and self._rank:
                    self._status = StatusFiles(self._folder, self._token, world)
                self._assign_files()
                for contents in (self._plan, self._own, self._frozen) if copy else ():
                    contents.detach()
            shown = exchange(world, self._status is not None and self._status.sees_lock)
            if self._status is not None:
                self._status.locks_show = shown
        except BaseException:
            self._close()
            raise

    def finish(self, commit: Commit) -> None:
        unswept: Collection[str] = ()
        try:
            if self._rank == 0:
                unswept = self._lead(commit)
            else:
                self._follow()
        finally:
            self._close(unswept)

    def _open(self) -> None:
        self._sweeper.sweep([self._folder.name], self._path.name)
        for folder in self._folders:
            awaited = f"Another save to {folder} did not end"
            for _ in polling(self._world, awaited, time.monotonic()):
                with suppress(BlockingIOError, FileNotFoundError):  # a sweep may remove the folder
                    make_folder(folder)
                    self._held.callback(FolderLock(folder).release)
                    break
        if self._world is not None:
            self._status = StatusFiles(self._folder, self._token, self._world)

    def _close(self, unswept: Collection[str] = ()) -> None:
        if self._status is not None:
            self._status.leave()
        self._held.close()
        if self._rank == 0:
            self._sweeper.sweep({*unswept, *(x.name for x in self._folders)}, self._path.name)

    def _assign_files(self) -> None:
        """Say where each block lies, and drop the frozen ones that need not be written."""
        name = f"{self._token}-{self._rank}.safetensors"
        self._sources = {x: (self._folder.name, name, x) for x in self._own.tensors}
        if self._store is None or not (blocks := self._frozen.tensors):
            return
        contents: dict[str, Content] = {
            x: (tensor.dtype, tensor.shape, digest_of(self._frozen, x))
            for x, tensor in blocks.items()
        }
        self._non_finite = self._store.non_finite(blocks, contents)
        found, new = self._store.find(set(contents.values())), {}
        name = f"{secrets.token_hex(8)}-{self._rank}.safetensors"
        for block, content in contents.items():
            if content not in found:
                found[content], new[block] = (name, block), blocks[block]
            self._sources[block] = FROZEN_FOLDER, *found[content]
        self._frozen = shard_contents(new)

    def _write(self) -> Report:
        """Make this rank's files durable, and return its report."""
        if self._store is not None:
            self._non_finite += non_finite_blocks(self._own)
        for contents in (self._own, self._frozen):
            if contents.tensors:
                folder, name, _ = self._sources[next(iter(contents.tensors))]
                path = self._path.parent / folder / name
                with open(path.with_suffix(".part"), "xb") as file:
                    write(file, contents, {})
                    file.flush()
                    sync(file.fileno())
                os.replace(file.name, path)
                if contents is self._frozen and self._store is not None:
                    self._store.add(name)
        return {"sources": self._sources, "non_finite": self._non_finite}

    def _follow(self) -> None:
        assert self._status is not None
        try:
            report = self._write()
        except Exception as error:
            self._status.submit({"fault": describe_fault(error)})
            raise
        if fault := self._status.submit(report).get("fault"):
            raise SnapshotError(fault)

    def _lead(self, commit: Commit) -> Collection[str]:
        if (status := self._status) is None:
            return self._commit([self._write()], commit)
        try:
            try:
                own = self._write()
            finally:  # nobody is to be still writing when a failed save is cleared away
                others = status.collect()
            unswept = self._commit([own, *others], commit)
        except Exception as error:
            status.announce({"fault": describe_fault(error)})
            raise
        status.announce({})
        return unswept

    def _commit(self, reports: list[Report], commit: Commit) -> Collection[str]:
        for rank, report in enumerate(reports):
            if "fault" in report:
                path = self._folder / f"{self._token}-{rank}.safetensors"
                raise SnapshotError(f"Its shard {path} was not written. {report['fault']}")
        for folder in self._folders:
            sync_folder(folder)
        layouts = self._layouts([x for report in reports for x in report["sources"].items()])
        tensors = {k: (x.code, x.stored_shape, layouts[k]) for k, x in self._plan.apart.items()}
        if tensors:
            self._plan.version, self._plan.metadata = 2, {MANIFEST_KEY: manifest_text(tensors)}
        non_finite = merged(NonFinite(*x) for report in reports for x in report["non_finite"])
        return commit(self._plan, non_finite)

    def _layouts(self, sources: list[tuple[str, tuple[str, str, str]]]) -> dict[str, Layout]:
        """Where each block lies, once the files are seen to hold them."""
        layouts: dict[str, Layout] = {name: {} for name in self._plan.apart}
        digests: dict[str, str | None] = {}

        @cache
        def listed(folder: str, name: str) -> tuple[ShardFile, dict[str, Stored]]:
            path = self._path.parent / folder / name
            with reporting(f"read {path}"), open_file(path) as file:
                reader = Reader(file)
            return ShardFile(folder, name, reader.header.checksum), reader.tensors

        for part, (folder, file_name, stored) in sources:
            (name, block), (file, tensors) = split_block_name(part), listed(folder, file_name)
            digest = tensors[stored].digest
            if name not in layouts or digests.setdefault(part, digest) != digest:
                raise SnapshotError(
                    f"The ranks hold different arrays at {describe(name)}. Put them on one mesh of "
                    "all the ranks, and tie them alike on each."
                )
            layouts[name].setdefault(block, (file, None if stored == part else stored))
        for name, layout in layouts.items():
            if fault := tiling_fault(layout, self._plan.apart[name].shape):
                raise SnapshotError(
                    f"The ranks' blocks of {describe(name)} do not make up the array: {fault}. "
                    "Shard it and tie it alike on every rank."
                )
        return layouts


def _compare(facts: dict[str, str], first: dict[str, str], rank: int) -> None:
    differences = [
        f"{describe(path)} is {brief(facts.get(path, 'missing'))} on rank {rank} and "
        f"{brief(first.get(path, 'missing'))} on rank 0"
        for path in first | facts
        if first.get(path) != facts.get(path)
    ]
    if differences:
        raise SnapshotError(
            f"Every rank must save the same tree, but {'; '.join(differences[:6])}. Gather what "
            "differs with all_gather, or leave it out."
        )
