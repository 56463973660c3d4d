"""Opening a Hugging Face name or folder with the classes of `transformers`, and no other code."""

from __future__ import annotations

import difflib
import importlib.util
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from agnostic.errors import AgnosticError, PortError
from agnostic.port._internal import CONFIG_FILES, PROCESSOR_FILES, read_index, weight_files
from agnostic.tree._internal import describe_all

_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def library() -> Any:
    """The module `transformers`."""
    if importlib.util.find_spec("transformers") is None:
        raise PortError("This needs transformers 5. Install it: pip install transformers.")
    return importlib.import_module("transformers")


@contextmanager
def failing_as(what: str, way_out: str = "") -> Iterator[None]:
    """Turn whatever a library raises over a file into a `PortError` that begins with `what`."""
    try:
        yield
    except (AgnosticError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}"
        if "weights_only" in str(error):  # PyTorch's own advice is to switch that off
            cause = "it is damaged, or holds more than tensors and would have to run code to load"
        raise PortError(f"{what}: {cause}. {way_out}".rstrip()) from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    with failing_as(f"Cannot read {path}"):
        return {**json.loads(path.read_bytes())}


def fetched(name: str) -> Path:
    """The folder `name`, or else the folder in the hub's cache of the model with that name."""
    if os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder)
    if os.path.exists(folder) or name.startswith((".", "~", os.sep)):
        raise PortError(
            f"Expected a model's folder or its name on the hub, but {name!r} is neither."
        )
    library()
    from huggingface_hub import snapshot_download

    with failing_as(f"{name!r} is no folder, and cannot be downloaded from the Hugging Face hub"):
        found = Path(snapshot_download(name, allow_patterns=[*CONFIG_FILES, *PROCESSOR_FILES]))
        for file in _WEIGHTS:  # only the first kind that it has
            snapshot_download(name, revision=found.name, allow_patterns=file)
            if (found / file).exists():
                shards = read_index(found / file).values() if file.endswith(".json") else [file]
                snapshot_download(name, revision=found.name, allow_patterns=sorted(set(shards)))
                break
    return found


def open_model(folder: Path, kind: str | type | None, dtype: Any) -> tuple[Any, list[str]]:
    """The model in `folder`, and the names of the tensors that the folder has no values for.

    `kind` is a class or the name of one in `transformers`. By default the config names it.
    """
    transformers = library()
    settings = _settings(folder)
    with failing_as(f"Cannot load {folder}"):
        cls: Any = kind if isinstance(kind, type) else _class(transformers, folder, settings, kind)
        # A config can name kernels on the hub, which are code. None chooses PyTorch's own.
        model, found = cls.from_pretrained(
            folder,
            dtype=dtype,
            trust_remote_code=False,
            weights_only=True,
            attn_implementation=None,
            experts_implementation=None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # only so that we can name them
        )
    if misfits := sorted(x[0] for x in found["mismatched_keys"]):
        raise PortError(f"The config of {folder} gives other shapes to {describe_all(misfits)}.")
    if unused := sorted(found["unexpected_keys"]):
        warnings.warn(f"{type(model).__name__} leaves out {describe_all(unused)}.", stacklevel=2)
    return model, sorted(found["missing_keys"])


def _settings(folder: Path) -> dict[str, Any]:
    """The config of a folder that `from_pretrained` may be given."""
    if (folder / "adapter_config.json").exists():
        raise PortError(
            f"{folder} holds a PEFT adapter, which is not a whole model. Load it with peft, and "
            "pass that model to export_model, or to load_run as its second argument."
        )
    if not (folder / "config.json").exists():
        steps = sorted(x.name for x in folder.glob("checkpoint-*"))
        inside = f" Name one of its checkpoints: {describe_all(steps)}." if steps else ""
        raise PortError(
            f"Expected a model of transformers, but {folder} has no config.json.{inside}"
        )
    settings = read_json(folder / "config.json")
    if settings.get("quantization_config"):
        raise PortError(f"{folder} holds a quantized model. Use the one that it was made from.")
    main = next((folder / x for x in _WEIGHTS if (folder / x).exists()), None)
    if main is None:
        raise PortError(f"Expected one of {', '.join(_WEIGHTS)} in {folder}, but it has none.")
    if main.suffix == ".json":
        (weight_files if "safetensors" in main.name else read_index)(main)
    return settings


def _class(transformers: Any, folder: Path, settings: dict[str, Any], chosen: str | None) -> Any:
    name = chosen or (settings.get("architectures") or ["AutoModel"])[0]
    cls = getattr(transformers, name, None)
    known = isinstance(cls, type) and (
        issubclass(cls, transformers.PreTrainedModel) or name.startswith("AutoModel")
    )
    if settings.get("auto_map"):
        if settings.get("model_type") not in transformers.CONFIG_MAPPING or not (known or chosen):
            raise PortError(
                f"{folder} needs code of its own, which is never run. If you trust it, load the "
                "model yourself and pass it to agnostic_torch.export_model."
            )
        warnings.warn(
            f"The model's own code is not run: this is transformers' {name}.", stacklevel=3
        )
    if not known:
        near = difflib.get_close_matches(name, [x for x in dir(transformers) if x != name], 1)
        raise PortError(
            f"transformers {transformers.__version__} has no model class {name!r}. Upgrade it, or "
            f"name another{f', such as {near[0]}' if near else ''}."
        )
    return cls


def read_tensors(path: Path) -> Any:
    """A file of `torch.save` that holds only tensors and plain values."""
    with failing_as(f"Cannot read {path}"):
        return torch.load(path, map_location="cpu", weights_only=True)
