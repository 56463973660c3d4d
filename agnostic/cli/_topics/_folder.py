"""The folder of a run, and the record in it that lets later commands find the settings."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from agnostic.errors import DataError
from agnostic.snapshot._atomic import atomic_write
from agnostic.train._history import BLOCKS_FILE

if sys.platform != "win32":
    import fcntl

MODEL, RECORD, REPORT, CHECKPOINTS = "model.safetensors", "run.json", "report.html", "checkpoints"
TOPICS, PROPORTIONS, TRACE = "topics.csv", "proportions.csv", "trace.csv"
RESULTS = (MODEL, TOPICS, PROPORTIONS, TRACE, REPORT)
_SET_ASIDE = ".replaced-checkpoints"
_FORMAT, _VERSION = "agnostic.topics.run", 1


@dataclass
class Record:
    """The content of ``run.json``."""

    paths: dict[str, str]
    """The absolute path of each modality."""
    fingerprints: dict[str, str]
    settings: dict[str, Any]
    held_out: float | None = None

    def write(self, folder: Path) -> None:
        content = {"format": _FORMAT, "version": _VERSION, **asdict(self)}
        text = json.dumps(content | {"checksum": _checksum(content)}, indent=2)
        write_text(folder / RECORD, [text, "\n"])


def _checksum(content: dict[str, Any]) -> str:
    """Settings that were edited would describe another run than the checkpoints hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())


def read_record(folder: Path) -> Record | None:
    """The record in `folder`, if there is one."""
    path = folder / RECORD
    if not path.is_file():
        return None
    version = None
    try:
        content = json.loads(path.read_bytes())
        version = content["version"] if content["format"] == _FORMAT else None
        if version == _VERSION and content.pop("checksum") == _checksum(content):
            del content["format"], content["version"]
            return Record(**content)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        pass
    if isinstance(version, int) and version > _VERSION:
        raise DataError(
            f"{str(path)!r} has version {version} of a run's record, and this release reads "
            f"version {_VERSION}. Upgrade agnostic-train."
        )
    raise DataError(
        f"{str(path)!r} is damaged or edited, or is not the record of a run. "
        "Remove it, and the model can still be used on DATA that you name."
    )


def write_text(path: Path, lines: Iterable[str]) -> None:
    """Replace a text file all at once."""
    with atomic_write(path, "w") as file:
        file.writelines(lines)


def check_free(folder: Path) -> None:
    """Refuse a folder in which a new run would replace anything."""
    found = [name for name in (RECORD, *RESULTS, CHECKPOINTS) if os.path.lexists(folder / name)]
    if RECORD in found:
        raise DataError(
            f"{str(folder)!r} holds a run already. Go on with it (--resume), replace it "
            "(--overwrite), or choose another --out."
        )
    if found:
        raise DataError(
            f"{str(folder)!r} holds {', '.join(found)} already, which a run would replace. "
            "Allow that with --overwrite, or choose another --out."
        )


def check_writable(folder: Path) -> None:
    """Make sure, by trying, that files can be made in `folder`, which may not exist yet."""
    nearest = next(x for x in (folder, *folder.parents) if os.path.lexists(x))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise DataError(
            f"Cannot write in {str(nearest)!r}: {error.strerror}. Choose another --out."
        ) from None


def check_not_input(out: Path, inputs: Iterable[str | None]) -> None:
    """Refuse to write over a file that is being read, even under ``--overwrite``."""
    for path in filter(None, inputs):
        if os.path.realpath(os.path.expanduser(path)) == os.path.realpath(out):
            raise DataError(f"Writing would replace the input {path!r}. Choose another --out.")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold `folder` against other fits. If this makes it and it stays empty, it is removed."""
    check_writable(folder)
    if taken := [name for name in (RECORD, *RESULTS) if (folder / name).is_dir()]:
        raise DataError(
            f"{str(folder / taken[0])!r} is a folder. Move it, or choose another --out."
        )
    made = [x for x in (folder, *folder.parents) if not x.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        try:
            yield
        finally:
            with suppress(OSError):
                for path in [folder / CHECKPOINTS] * (folder / CHECKPOINTS).exists() + made:
                    path.rmdir()


class Replacement:
    """Makes room for a new run, but loses nothing of the old one until `commit`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._aside = folder, folder / _SET_ASIDE
        self._checkpoints = folder / CHECKPOINTS

    def __enter__(self) -> "Replacement":
        if self._checkpoints.exists():
            if foreign := [x for x in self._checkpoints.iterdir() if not _is_checkpoint(x)]:
                raise DataError(
                    f"{str(foreign[0])!r} is no checkpoint of a run, and would be lost. "
                    "Move it, or choose another --out."
                )
            shutil.rmtree(self._aside, ignore_errors=True)
            self._checkpoints.rename(self._aside)
        return self

    def commit(self) -> None:
        """The new run has started, so nothing of the old may be taken for part of it."""
        shutil.rmtree(self._aside, ignore_errors=True)
        for name in RESULTS:
            (self._folder / name).unlink(missing_ok=True)

    def __exit__(self, *error: object) -> None:
        if self._aside.exists():
            with suppress(FileNotFoundError):
                self._checkpoints.rmdir()
            self._aside.rename(self._checkpoints)


def _is_checkpoint(path: Path) -> bool:
    return path.match("step-*.safetensors") or path.name == BLOCKS_FILE or path.name.startswith(".")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DataError(
                f"Another fit is running in {str(folder)!r}. Wait for it, or choose another --out."
            ) from None
        except OSError:
            pass  # a file system without locks
        yield
    finally:
        os.close(descriptor)
