"""Saying what is wrong with a file."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from agnostic._internal import describe_kind, file_kind
from agnostic.errors import BackendError, SnapshotError

_UNMARKED = {
    rb"\x00+\Z": "filled with zeros at its start, so it is damaged",
    rb"[^\x00-\x08\x0e-\x1f]+\Z": "a text file",
    rb"(?s).{1,8}\Z": "cut off within its first bytes",
    rb"\Z": "empty",
}
_WAYS_OUT = {
    errno.ENOSPC: "Free some space, or choose another disk.",
    errno.EDQUOT: "Free some space, or choose another disk.",
    errno.EROFS: "Choose a folder that can be written to.",
    errno.EACCES: "Check the permissions of the file and its folder.",
    errno.EPERM: "Check the permissions of the file and its folder.",
    errno.EISDIR: "Name a file, or use a Repository for a folder of steps.",
}


class DamagedError(SnapshotError):
    """The bytes of a file are not those that were saved. An earlier file may still be good."""


def describe_file(start: bytes) -> str:
    """What a file that begins with `start` is, for one that is no safetensors file."""
    if kind := file_kind(start):
        return f"this is {describe_kind(kind)}"
    known = (what for pattern, what in _UNMARKED.items() if re.match(pattern, start))
    return f"this is {next(known, 'of an unknown kind, or damaged at its start')}"


def brief(text: str, limit: int = 120) -> str:
    """Text from a file, quoted and cut short for a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn what goes wrong into a `SnapshotError` that begins "Cannot `action`"."""
    try:
        yield
    except (SnapshotError, BackendError) as error:
        kind = type(error) if isinstance(error, SnapshotError) else SnapshotError
        raise kind(f"Cannot {action}. {error}") from error.__cause__
    except OSError as error:
        kind = DamagedError if error.errno == errno.EIO else SnapshotError
        way_out = _WAYS_OUT.get(error.errno or 0, "")
        raise kind(f"Cannot {action}: {error.strerror or error}. {way_out}".rstrip()) from error
