"""Scalar leaves, and their exact form in strict JSON."""

import base64
import json
import math
import re
import struct
from typing import Any

import numpy as np

from agnostic.backend._internal import describe_array
from agnostic.errors import SnapshotError
from agnostic.snapshot._faults import check_tree

_EXACT_INTEGERS = 2**53
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_NAN = re.compile("nan:([7f]ff[0-9a-f]{13})")
_USUAL_NAN = "7ff8000000000000"


class Json:
    """A JSON payload that counts as one leaf of a tree. `json` makes one."""

    __slots__ = ("_text",)

    def __init__(self, value: Any) -> None:
        check_tree(value)
        _check_payload(value)
        try:
            self._text = json.dumps(value, allow_nan=False)
        except ValueError as error:
            raise SnapshotError(
                f"JSON cannot hold this number ({error}). Keep it in a plain dict or list."
            ) from None

    @property
    def value(self) -> Any:
        """A copy of the payload."""
        return json.loads(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Json) and self._canonical() == other._canonical()

    def __hash__(self) -> int:
        return hash(self._canonical())

    def __repr__(self) -> str:
        return f"Json({self.value!r})"

    def _canonical(self) -> str:
        return json.dumps(self.value, sort_keys=True)


Scalar = bool | int | float | complex | str | bytes | Json | None


def is_scalar(node: Any) -> bool:
    """Whether `node` is `None`, a Python number, a string, bytes or a JSON payload."""
    return isinstance(node, Scalar) and not isinstance(node, np.generic)


def scalar_to_json(value: Scalar) -> Any:
    """A scalar as a value of strict JSON, from which `scalar_from_json` gives it back exactly.

    What JSON cannot say, or would confuse with something else, becomes an object with one key.

    >>> [scalar_to_json(x) for x in (3, 0.5, None, float("inf"), b"hi")]
    [3, 0.5, None, {'float': 'inf'}, {'bytes': 'aGk='}]
    """
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) <= _EXACT_INTEGERS else {"int": hex(value)}
    if isinstance(value, float):
        if math.isnan(value):
            bits = struct.pack(">d", value).hex()
            return {"float": "nan" if bits == _USUAL_NAN else f"nan:{bits}"}
        return float(value) if math.isfinite(value) else {"float": str(float(value))}
    if isinstance(value, str):
        return _checked_text(value)
    if isinstance(value, complex):
        return {"complex": [scalar_to_json(value.real), scalar_to_json(value.imag)]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Json):
        return {"json": value.value}
    raise SnapshotError(
        "Expected None, a number, a string, bytes or ag.snapshot.json(...), but got "
        f"{describe_array(value)}."
    )


def scalar_from_json(data: Any) -> Scalar:
    """The scalar that `scalar_to_json` turned into `data`.

    >>> scalar_from_json({"float": "-inf"}), scalar_from_json({"json": [1, 2]})
    (-inf, Json([1, 2]))
    """
    if data is None or isinstance(data, (int, float, str)):
        return data
    if isinstance(data, dict) and len(data) == 1:
        if "json" in data:
            return Json(data["json"])
        try:
            return _tagged(data)
        except ValueError:
            pass
    raise SnapshotError(
        f"Expected a result of scalar_to_json, but got {describe_array(data)} that is none. "
        "To keep any JSON value as one leaf, use ag.snapshot.json(value)."
    )


def text_size(node: Any) -> int:
    """About how many bytes a scalar that can be long takes in a header; 0 for other nodes."""
    if isinstance(node, (str, bytes)):
        return len(node) if isinstance(node, str) else len(node) * 4 // 3
    return len(node._text) if isinstance(node, Json) else 0


def _tagged(data: dict[str, Any]) -> Scalar:
    match data:
        case {"int": str(digits)}:
            return int(digits, 16)
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"complex": [real, imaginary]}:
            return complex(_float(real), _float(imaginary))
    return _float(data)


def _float(data: Any) -> float:
    match data:
        case float():
            return data
        case {"float": "inf" | "-inf" as name}:
            return float(name)
        case {"float": str(name)} if bits := _NAN.fullmatch(
            f"nan:{_USUAL_NAN}" if name == "nan" else name
        ):
            return struct.unpack(">d", bytes.fromhex(bits[1]))[0]
    raise ValueError


def _checked_text(text: str) -> str:
    if not text.isascii() and _SURROGATE_PAIR.search(text):
        raise SnapshotError(
            "The string holds the two halves of a UTF-16 pair, which JSON would read back as one "
            "character. Join them, or store the text as bytes."
        )
    return str.__str__(text)  # an enumeration's own __str__ gives its name


def _check_payload(value: Any) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise SnapshotError(
                    f"Keys in JSON must be strings, but got {describe_array(key)}. "
                    "Use str(key), or a plain dict, which keeps integer keys."
                )
            _checked_text(key)
            _check_payload(item)
    elif isinstance(value, (list, tuple)):
        for item in value:
            _check_payload(item)
    elif isinstance(value, str):
        _checked_text(value)
    elif not (value is None or isinstance(value, (int, float))):
        raise SnapshotError(
            "A JSON payload holds dicts, lists, strings, numbers, booleans and None, but this one "
            f"has {describe_array(value)}. Keep that outside the payload."
        )
