"""The header of a safetensors file, and what a snapshot adds to it.

``docs/snapshot-format.md`` is the specification.
"""

import io
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from xxhash import xxh3_64

from agnostic._internal import check_version
from agnostic.errors import SnapshotError
from agnostic.snapshot._dtypes import WIDTHS, Shape
from agnostic.snapshot._faults import (
    MAX_HEADER_BYTES,
    DamagedError,
    brief,
    check_extent,
    check_header_size,
    check_marks,
    describe_file,
)

VERSION = 2
DIGEST_DIGITS = 16
DIGEST_SPAN = 1 << 20
"""The bytes of a tensor that one digest covers. In version 1, it covers all of them."""

_OPENING = b'{"__metadata__":{"agnostic.checksum":"'
_BLANK = b"0" * DIGEST_DIGITS
_PREAMBLE = re.compile(
    re.escape(_OPENING) + rb'(.{16})","agnostic.version":"([1-9][0-9]{0,8})"'
    rb'(?:,"agnostic.size":"([0-9]{20})")?'
)
# JSON white space that marks a snapshot at the far end of its header. Damage that wipes out the
# metadata and happens to leave valid JSON would otherwise leave an ordinary, unchecked file.
_SEAL = b"\t\r\t\n\t\r\t\n}"
_ALIGNMENT = 64
_MAX_AXES = 65


class Entry(NamedTuple):
    """One tensor of a file. The offsets count from the end of the header."""

    code: str
    shape: Shape
    begin: int
    end: int


class Header(NamedTuple):
    version: int | None
    """`None` for an ordinary safetensors file."""
    metadata: dict[str, str]
    entries: dict[str, Entry]
    size: int
    """Where the tensors' bytes begin."""

    @property
    def checksum(self) -> str:
        return self.metadata.get("agnostic.checksum", "")


def digest_count(entry: Entry, version: int) -> int:
    return 1 if version == 1 else -((entry.begin - entry.end) // DIGEST_SPAN)


class SpanHash:
    """Like `xxh3_64`, but gives the joined digests of each `DIGEST_SPAN` bytes."""

    def __init__(self) -> None:
        self._states: list[xxh3_64] = []
        self._room = 0

    def update(self, data: memoryview) -> None:
        while data:
            if not self._room:
                self._states.append(xxh3_64())
                self._room = DIGEST_SPAN
            part, data = data[: self._room], data[self._room :]
            self._states[-1].update(part)
            self._room -= len(part)

    def hexdigest(self) -> str:
        return "".join([state.hexdigest() for state in self._states])


class Draft:
    """A header of known size that lacks only the checksums of its tensors."""

    def __init__(
        self, entries: Mapping[str, Entry], metadata: Mapping[str, str], version: int
    ) -> None:
        self._names, self._version = sorted(entries), version
        rest = [f",{json.dumps(key)}:{json.dumps(value)}" for key, value in metadata.items()]
        rest.append("}")
        for name, (code, shape, begin, end) in entries.items():
            rest.append(
                f',{json.dumps(name)}:{{"dtype":"{code}","shape":[{",".join(map(str, shape))}],'
                f'"data_offsets":[{begin},{end}]}}'
            )
        self._rest = "".join(rest).encode() + _SEAL
        self._file_size = 0
        unpadded = self._text(_BLANK * sum(digest_count(x, version) for x in entries.values()))
        self.size = -(-(8 + len(unpadded)) // _ALIGNMENT) * _ALIGNMENT
        self._file_size = self.size + max((entry.end for entry in entries.values()), default=0)
        check_header_size(self.size - 8)
        check_marks(unpadded)

    def finish(self, digests: Mapping[str, str]) -> bytes:
        """The first `size` bytes of the file."""
        text = self._text("".join([digests[name] for name in self._names]).encode())
        text = text.ljust(self.size - 8)
        return len(text).to_bytes(8, "little") + text.replace(_BLANK, _checksum(text), 1)

    def _text(self, digests: bytes) -> bytes:
        fields = b'","agnostic.version":"%d","agnostic.size":"%020d","agnostic.digests":"%b"'
        return _OPENING + _BLANK + fields % (self._version, self._file_size, digests) + self._rest


def read_header(file: io.BufferedIOBase, file_size: int) -> Header:
    """The checked header of a snapshot or of an ordinary safetensors file."""
    start = file.read(512)
    length = int.from_bytes(start[:8], "little")
    if not re.match(rb'\s*\{\s*(["}]|$)', start[8:256]) or length >= 1 << 40:
        raise DamagedError(f"Expected a safetensors file, but {describe_file(start)}.")
    if length > file_size - 8:
        raise _wrong_size(file_size, f"at least {length + 8:,}")
    if length > MAX_HEADER_BYTES and start.startswith(_OPENING, 8):
        raise DamagedError(f"It is damaged: its header claims to be {length:,} bytes long.")
    check_header_size(length)
    file.seek(8)
    text = file.read(length)
    version = _check_preamble(text, file_size)
    check_marks(text)
    check_extent(text.count(b'"data_offsets"'), depth=0)
    fields = parse_json(text, "header")
    metadata = fields.pop("__metadata__", None)
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, dict) or not all(isinstance(x, str) for x in metadata.values()):
        raise DamagedError("It is damaged: its metadata is not a table of strings.")
    ours = "agnostic.checksum" in metadata or "agnostic.tree" in metadata
    if version is None and (ours or text.rstrip(b" ").endswith(_SEAL)):
        raise DamagedError("Its header is damaged, or was rewritten by another program.")
    entries = {name: _entry(name, field) for name, field in fields.items()}
    _check_layout(entries, 8 + length, file_size)
    return Header(version, metadata, entries, 8 + length)


def parse_json(text: bytes | str, what: str) -> Any:
    """Strict JSON, in which no object repeats a key."""
    try:
        decoded = text if isinstance(text, str) else text.decode()
        return json.loads(decoded, object_pairs_hook=_unique, parse_constant=_no_constant)
    except RecursionError:
        raise DamagedError(f"It is damaged: its {what} is nested too deep.") from None
    except ValueError as error:
        raise DamagedError(f"It is damaged: its {what} is not valid JSON ({error}).") from None


def checked_shape(sizes: Any) -> Shape | None:
    """`sizes` as a shape, or `None` if it is not a list of sizes that an array could have."""
    if type(sizes) is not list or len(sizes) > _MAX_AXES:
        return None
    for size in sizes:
        if type(size) is not int or not 0 <= size < 1 << 63:
            return None
    return tuple(sizes)


def _checksum(text: bytes) -> bytes:
    state = xxh3_64(len(text).to_bytes(8, "little") + _OPENING + _BLANK)
    state.update(memoryview(text)[len(_OPENING) + DIGEST_DIGITS :])
    return state.hexdigest().encode()


def _check_preamble(text: bytes, file_size: int) -> int | None:
    """The format version, once the header is known to be intact; `None` if it has none."""
    preamble = _PREAMBLE.match(text)
    if preamble is None:
        return None
    version = int(preamble[2])
    if preamble[1] != _checksum(text):
        claim = f" It claims the newer format version {version}." if version > VERSION else ""
        raise DamagedError(
            "Its header is damaged, or was rewritten by another program: the checksum does not "
            f"match.{claim}"
        )
    check_version("It", version, VERSION, SnapshotError)
    if preamble[3] is None:
        raise DamagedError("It is damaged: its header does not give the file's size.")
    if int(preamble[3]) != file_size:
        raise _wrong_size(file_size, f"{int(preamble[3]):,}", longer=file_size > int(preamble[3]))
    return version


def _entry(name: str, field: Any) -> Entry:
    if type(field) is dict:
        code, shape = field.get("dtype"), checked_shape(field.get("shape"))
        span = checked_shape(field.get("data_offsets"))
        if type(code) is str and shape is not None and span is not None and len(span) == 2:
            if code not in WIDTHS:
                raise SnapshotError(
                    f"The tensor {brief(name)} has the dtype {brief(code)}, which this release "
                    f"cannot read. It reads {', '.join(WIDTHS)}."
                )
            if math.prod(shape) * WIDTHS[code] == span[1] - span[0]:
                return Entry(code, shape, span[0], span[1])
    raise DamagedError(f"It is damaged: dtype, shape and offsets of {brief(name)} do not agree.")


def _check_layout(entries: dict[str, Entry], start: int, file_size: int) -> None:
    position = 0
    for begin, end in sorted([entry[2:] for entry in entries.values()]):
        if begin != position:
            raise DamagedError(f"It is damaged: tensors overlap or part at byte {start + begin:,}.")
        position = end
    if start + position != file_size:
        raise _wrong_size(file_size, f"{start + position:,}", longer=file_size > start + position)


def _wrong_size(actual: int, expected: str, *, longer: bool = False) -> DamagedError:
    fault = "It has bytes after its end" if longer else "It is cut off"
    return DamagedError(
        f"{fault}: the header describes {expected} bytes, but there are {actual:,}. "
        "Copy the file again, or use an earlier one."
    )


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) != len(pairs):
        raise ValueError("a key is repeated")
    return found


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is no number")
