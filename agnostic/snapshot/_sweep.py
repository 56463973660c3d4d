"""Removing the shard files that no snapshot names any more, or never came to name."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from agnostic.errors import SnapshotError
from agnostic.snapshot._atomic import LOCK_FILE, FolderLock, Stamp, stamp_of
from agnostic.snapshot._manifest import FROZEN_FOLDER, SUFFIX, read_manifest
from agnostic.snapshot._read import header_at

_OURS = re.compile(r"[0-9a-f]{16}-[0-9]+\.(safetensors|part|status)")
_STEP = re.compile(r"step-[0-9]+\.safetensors")


def _named_files(path: Path) -> frozenset[str] | None:
    """The names of the shard files of a snapshot, or `None` if it cannot be read."""
    with suppress(SnapshotError, OSError):
        return frozenset([x.name for x in read_manifest(header_at(path))[0]])
    return None


class Sweeper:
    """Looks after the shard folders in `parent`.

    Any file in `parent` keeps the shards that it names, so a snapshot can be renamed or copied
    there. One that cannot be read keeps all that it might name.
    """

    def __init__(self, parent: Path) -> None:
        self._parent = parent
        self._named: dict[str, tuple[Stamp, frozenset[str]]] = {}

    def sweep(self, names: Iterable[str], saved: str) -> None:
        """Clear each of these folders that no save holds, after a save of the file `saved`."""
        for name in names:
            user = saved if name == FROZEN_FOLDER else name.removesuffix(SUFFIX)
            self._sweep(name, user)

    def _sweep(self, name: str, user: str) -> None:
        folder = self._parent / name
        with suppress(OSError):
            found = {x for x in os.listdir(folder) if _OURS.fullmatch(x) or x == LOCK_FILE}
            if found and found <= (self._names(user) or set()):
                return
            lock = FolderLock(folder)
            try:
                for unused in self._unused(name):
                    (folder / unused).unlink(missing_ok=True)
            finally:
                lock.release()
            folder.rmdir()

    def _unused(self, folder: str) -> set[str]:
        unused = set(filter(_OURS.fullmatch, os.listdir(self._parent / folder)))
        names = os.listdir(self._parent) if unused else []
        self._named = {name: self._named[name] for name in names if name in self._named}
        for name in names:
            named = self._names(name)
            owns = name + SUFFIX == folder or (folder == FROZEN_FOLDER and _STEP.fullmatch(name))
            if named is None and owns:
                named = frozenset(x for x in unused if x.endswith(".safetensors"))
            unused -= named or set()
        return unused

    def _names(self, name: str) -> frozenset[str] | None:
        stamp = stamp_of(self._parent / name)
        if name in self._named and self._named[name][0] == stamp:
            return self._named[name][1]
        named = _named_files(self._parent / name)
        if stamp is not None and named is not None:
            self._named[name] = stamp, named
        return named
