"""A ported model and the folders of `transformers`, in both directions and without PyTorch."""

from __future__ import annotations

import base64
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from agnostic.backend._internal import Array, describe_array, dtype_name, is_array
from agnostic.errors import PortError
from agnostic.port._checkpoints._keys import KeyMap
from agnostic.port._checkpoints._safetensors import WEIGHTS, load_weights, write_weights
from agnostic.port._findings import Remarks, refusal
from agnostic.port._model import host
from agnostic.snapshot._internal import CODES, atomic_write, make_folder, sync_folder

EXTRA = "hugging_face"
"""The key of a model's extras that holds `files`, `keys` and `prefix`, or else a `problem`."""
CONFIG_FILES = ("config.json", "generation_config.json")
PROCESSOR_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "source.spm", "target.spm"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "bpe.codes"),
    *("chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
"""With the configs, the only names that a model's file can have written: none is code."""
LARGEST_FILE = 1 << 27


def packed(data: bytes) -> str:
    """A file's contents as text for a model's extras."""
    return base64.b64encode(zlib.compress(data, 3)).decode()


def _unpacked(name: str, text: str) -> bytes:
    if name not in (*CONFIG_FILES, *PROCESSOR_FILES):
        raise ValueError(f"{name!r} is no file of a config or tokenizer")
    stream = zlib.decompressobj()
    data = stream.decompress(base64.b64decode(text, validate=True), LARGEST_FILE)
    if not stream.eof:
        raise ValueError(f"{name} is cut off, or longer than {LARGEST_FILE:,} bytes")
    return data


@contextmanager
def _reading_extras() -> Iterator[None]:
    try:
        yield
    except (
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        zlib.error,
    ) as error:
        raise PortError(
            f"The model's record of its Hugging Face folder is damaged ({error}). Export it again."
        ) from error


def _key_map(
    carried: Any, weights: Mapping[str, Array], ties: Mapping[str, str]
) -> tuple[KeyMap, dict[str, str]]:
    """The map of the checkpoint's keys, and the ported model's name for each of its tensors."""
    keys = KeyMap(**carried["keys"])
    names = {x: ties.get(name := carried["prefix"] + x, name) for x in keys.tensors}
    for name, spec in keys.tensors.items():
        if tuple(weights[names[name]].shape) != spec.shape or spec.dtype not in CODES:
            raise ValueError(f"{name!r} is not a {spec.dtype} tensor of shape {list(spec.shape)}")
    return keys, names


def save_pretrained(
    folder: Any, weights: Mapping[str, Array], ties: Mapping[str, str], extras: Mapping[str, Any]
) -> None:
    """Write what the source's `save_pretrained` would, with these `weights`."""
    carried = extras.get(EXTRA, {"problem": "it was not exported from a model of transformers"})
    if isinstance(carried, dict) and "problem" in carried:
        raise PortError(
            f"The model cannot be written as a Hugging Face folder: {carried['problem']}. Put its "
            "weights back into the source with import_weights, and save that."
        )
    with _reading_extras():
        keys, names = _key_map(carried, weights, ties)
        files = {name: _unpacked(name, text) for name, text in carried["files"].items()}
    tensor = keys.reader(lambda x: _cast(x, host(weights[names[x]]), keys.tensors[x].dtype))
    with _new_folder(folder) as draft:
        for name, data in files.items():
            with atomic_write(draft / name) as file:
                file.write(data)
        with atomic_write(draft / WEIGHTS) as file:
            write_weights(file, keys.keys, tensor)


@contextmanager
def _new_folder(folder: Any) -> Iterator[Path]:
    """A folder that appears as `folder`, complete, if the block ends without an error."""
    if not isinstance(folder, str | os.PathLike):
        raise PortError(f"Expected the path of a folder, but got {describe_array(folder)}.")
    target = Path(os.path.realpath(os.path.expanduser(folder)))
    draft = target.parent / f".agnostic-{secrets.token_hex(8)}.draft"
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise PortError(
                f"Expected a new or empty folder, but {target} is in use. Name another."
            )
        make_folder(draft)
        yield draft
        if target.exists():
            target.rmdir()  # which fails, as the rename does, if something has been put there since
        draft.rename(target)
        sync_folder(target.parent)
    except OSError as error:
        raise PortError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def matched_weights(
    checkpoint: Any,
    weights: Mapping[str, Array],
    ties: Mapping[str, str],
    extras: Mapping[str, Any],
) -> dict[str, np.ndarray]:
    """New values for `weights` from a checkpoint that has its folder's keys, or its own names."""
    given = checkpoint if isinstance(checkpoint, Mapping) else load_weights(checkpoint)
    if strangers := [k for k, x in given.items() if not isinstance(k, str) or not is_array(x)]:
        raise PortError(f"Expected arrays by name, but got something else under {strangers[0]!r}.")
    given, needed = {name: host(x) for name, x in given.items()}, list(weights)
    carried = extras.get(EXTRA)
    if isinstance(carried, dict) and "keys" in carried:
        with _reading_extras():
            keys, names = _key_map(carried, weights, ties)
        needed = list(names.values())  # a buffer that is not persistent is in no checkpoint
        own = given.keys() & {*weights, *ties}
        if given.keys() >= keys.keys.keys() or len(given.keys() & keys.keys.keys()) >= len(own):
            rest = {carried["prefix"] + k: given.pop(k) for k in given.keys() - keys.keys.keys()}
            _check(given, {k: x.shape for k, x in keys.keys.items()}, list(keys.keys))
            given = {key: _cast(key, x, keys.keys[key].dtype) for key, x in given.items()}
            given = rest | {names[name]: x for name, x in keys.assembled(given).items()}
    for alias in given.keys() & ties.keys():
        x = given.pop(alias)
        if not _same(given.setdefault(ties[alias], x), x):
            raise PortError(
                f"The model ties {alias!r} to {ties[alias]!r}, but they differ in the checkpoint. "
                "Export the model from that checkpoint."
            )
    _check(given, {name: tuple(x.shape) for name, x in weights.items()}, needed)
    return {name: _cast(name, x, dtype_name(weights[name].dtype)) for name, x in given.items()}


def _check(given: Mapping[str, np.ndarray], shapes: Mapping[str, Any], needed: list[str]) -> None:
    problems = Remarks()
    for name in needed:
        if name not in given:
            problems.add("missing from the checkpoint.", name)
    for name, x in given.items():
        if name not in shapes:
            problems.add("not in the model.", name)
        elif x.shape != shapes[name]:
            problems.add(f"{list(x.shape)} here, and {list(shapes[name])} in the model.", name)
    if lines := problems.lines():
        ending = "To drop or rename tensors, change what ag.port.load_weights gives, and pass that."
        raise refusal("The checkpoint does not fit the model, which is unchanged:", lines, ending)


def _cast(name: str, x: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        cast = x.astype(dtype, copy=False)
    if cast is not x and not _same(cast.astype(x.dtype), x):
        raise PortError(
            f"Expected {name!r} in {dtype}, but it is {dtype_name(x.dtype)} and would be rounded. "
            f"Cast it first, as ag.port.load_weights(path, dtype={dtype!r}) does."
        )
    return cast


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and bool(np.all((a == b) | ((a != a) & (b != b))))
