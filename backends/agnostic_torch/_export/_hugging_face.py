"""What a ported model needs of `transformers` to be written back as a folder without it."""

from __future__ import annotations

import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from agnostic.errors import PortError
from agnostic.extend import dtype_name
from agnostic.port._internal import (
    CONFIG_FILES,
    EXTRA,
    PROCESSOR_FILES,
    KeyMap,
    StridedView,
    packed,
)
from agnostic.tree._internal import describe_mismatch
from agnostic_torch._internals import TorchDispatchMode, memory_of

aten = torch.ops.aten


def extras_of(module: torch.nn.Module) -> dict[str, Any]:
    """The extras for `module`, if it is a model of `transformers` or a wrapper around one."""
    library = sys.modules.get("transformers.modeling_utils")
    layers = module.named_modules() if library else ()
    found = next((x for x in layers if library and isinstance(x[1], library.PreTrainedModel)), None)
    if found is None:
        return {}
    path, model = found
    try:
        if len(list(model.parameters())) != len(list(module.parameters())):
            raise PortError(f"it has parameters outside its {type(model).__name__}")
        extra = {"prefix": path and f"{path}.", "keys": _keys(model), "files": _files(model)}
    except Exception as error:  # the export is as good without; only writing a folder must fail
        extra = {"problem": " ".join(str(error).split()).rstrip(".")}
    return {EXTRA: json.loads(json.dumps(extra))}


def _keys(model: Any) -> dict[str, Any]:
    """The arguments of a `KeyMap`, observed as `save_pretrained` converts tensors with no data."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    state = model.state_dict()
    _check_config(model, state)
    state = {k: x for k, x in state.items() if k not in (model._keys_to_ignore_on_save or ())}
    state = remove_tied_weights_from_state_dict(state, model)
    blanks = {k: torch.empty(x.shape, dtype=x.dtype, device="meta") for k, x in state.items()}
    with _Rearrangements(blanks) as seen:
        saved = revert_weight_conversion(model, dict(blanks))
    found: dict[str, Any] = {
        "tensors": {name: (x.shape, dtype_name(x.dtype)) for name, x in state.items()},
        "copies": seen.copies,
        "keys": {key: seen.view(x) for key, x in saved.items()},
    }
    KeyMap(**found)
    return found


def _check_config(model: Any, state: dict[str, torch.Tensor]) -> None:
    """`from_pretrained` builds what the config says, without a changed head or LoRA's layers."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        built = type(model)(copy.deepcopy(model.config)).state_dict()
    theirs, ours = ([f"{k} {list(x.shape)}" for k, x in side.items()] for side in (built, state))
    if mismatch := describe_mismatch(theirs, ours):
        raise PortError(f"its tensors are not those that its config describes ({mismatch})")


class _Rearrangements(TorchDispatchMode):
    """Follows tensors through views, which keep their memory, and through copies."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.copies: list[tuple[int, list[StridedView]]] = []
        # Each tensor is held, so that no other gets the number of its memory.
        self._sources: dict[int, Any] = {memory_of(x): (name, x) for name, x in tensors.items()}

    def view(self, x: torch.Tensor) -> StridedView:
        if memory_of(x) not in self._sources:
            raise PortError("transformers computes its checkpoint, and does not only rearrange it")
        return StridedView(self._sources[memory_of(x)][0], x.shape, x.stride(), x.storage_offset())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in (aten.clone, aten.cat, aten.stack):
            parts, axis = args[0], args[1] if len(args) > 1 else 0
            if op.overloadpacket is aten.stack:
                parts = [x.unsqueeze(axis) for x in parts]
            elif op.overloadpacket is aten.clone:
                parts = [parts.unsqueeze(0)]
            result = result.contiguous()
            self._sources[memory_of(result)] = len(self.copies), result
            self.copies.append((axis, [self.view(x) for x in parts]))
        elif op._schema.is_mutable:
            raise PortError(f"transformers changes its tensors by {op} as it saves them")
        return result


def _files(model: Any) -> dict[str, str]:
    """The configs as they are now, and the tokenizer that came with the model."""
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        paths = [Path(folder, name) for name in CONFIG_FILES]
        paths += _processor_files(model.config)
        return {x.name: packed(x.read_bytes()) for x in paths if x.is_file()}


def _processor_files(config: Any) -> list[Path]:
    """Those in the folder that the model was loaded from, which may be in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    name = config.name_or_path
    found: Any = name and Path(name, "config.json")
    if name and not found.is_file():
        try:
            found = try_to_load_from_cache(name, "config.json")
        except ValueError:  # a folder that has gone, whose path is no name on the hub
            return []
    if not found or not isinstance(found, str | Path):
        return []
    # A model whose embedding was resized has a tokenizer that we do not know.
    size = getattr(config, "vocab_size", None)
    if json.loads(Path(found).read_bytes()).get("vocab_size", size) != size:
        return []
    return [Path(found).with_name(x) for x in PROCESSOR_FILES]
