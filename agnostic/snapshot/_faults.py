"""Saying what is wrong with a file."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from agnostic.errors import BackendError, SnapshotError

_PICKLED = "which can run code when it is read. If you trust it, load it with its own library"
_SIGNATURES = {
    rb"PK\x03\x04|PK\x05\x06": "a zip archive, as torch.save, numpy.savez and Keras write. "
    "Load it with its own library and save the arrays again",
    rb"\x80[\x02-\x05]": f"a Python pickle, {_PICKLED}",
    rb"\x89HDF\r\n": "an HDF5 file. Read it with h5py",
    rb"\x93NUMPY": "a NumPy .npy file. Read it with numpy.load",
    rb"GGUF": "a GGUF file",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]1AY": "compressed. Unpack it first",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the real file with: git lfs pull",
    rb"(?i)\s*<(!doctype|html)": "a web page, perhaps from a download that failed",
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
    known = (what for pattern, what in _SIGNATURES.items() if re.match(pattern, start))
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
