"""``agnostic port export``: a Hugging Face model, with example inputs made from its config."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import agnostic_torch
from agnostic.errors import PortError
from agnostic.port import PortedModel
from agnostic.tree._internal import describe_all
from agnostic_torch._checkpoints._models import failing_as, fetched, open_model, read_json

Shape = tuple[int, ...]
# All differ, so that no two axes are equal by accident.
_BATCH, _TOKENS, _TARGET_TOKENS, _SAMPLES, _PIXELS = 2, 11, 7, 16_000, 224
_STATE_THEM = "State each input, as in --input pixel_values=2,3,224,224."


def export_pretrained(
    name: str, kind: str | None, dtype: str, inputs: Mapping[str, Shape | None]
) -> tuple[PortedModel, str]:
    """The ported model, and the name of its class. `inputs` replace the usual ones."""
    folder = fetched(name)
    model, missing = open_model(folder, kind, getattr(torch, dtype))
    title, taken = type(model).__name__, inspect.signature(model.forward).parameters
    if unknown := [x for x in inputs if x not in taken]:
        raise PortError(
            f"{title} takes {describe_all(taken, 12)}, but not {describe_all(unknown)}."
        )
    shapes, generator = dict[str, Shape](), torch.Generator().manual_seed(0)
    for key, shape in (inputs or dict.fromkeys(_usual_inputs(model, taken))).items():
        shapes[key] = shape or _usual_shape(key, model, folder, {**inputs, **shapes})
    example = {key: _example(key, shape, model, generator) for key, shape in shapes.items()}
    shown = ", ".join(f"{key}{list(shape)}" for key, shape in shapes.items())
    with failing_as(f"{title} does not run on {shown}", _STATE_THEM), torch.no_grad():
        needed = _runs_on_missing(model, example, missing)
    if needed and kind is None:
        raise PortError(
            f"{name!r} has no values for {describe_all(missing)}. Choose another class, or pass "
            f"--class {title} to start them at random."
        )
    if missing:
        warnings.warn(
            f"{describe_all(missing)} start at random, as {name!r} lacks them.", stacklevel=2
        )
    return agnostic_torch.export_model(model, kwargs=example), title


def _runs_on_missing(model: Any, example: dict[str, Any], missing: list[str]) -> bool:
    """Whether evaluation reads any of these tensors, as NaN in their place shows."""
    state = model.state_dict()
    spoilt = {x: state[x] * torch.nan for x in missing if state[x].is_floating_point()}
    outputs = torch.func.functional_call(model, spoilt, (), example, tie_weights=False)
    found = outputs.values() if isinstance(outputs, Mapping) else outputs
    return bool(spoilt) and any(x.isnan().any() for x in found if torch.is_tensor(x))


def _usual_inputs(model: Any, taken: Mapping[str, Any]) -> list[str]:
    """What the model's tokenizer or processor gives."""
    config, main = model.config, model.main_input_name
    names = [main] if isinstance(main, str) else list(main)
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):
        names = ["input_ids", "pixel_values"]
    if "input_ids" in names:
        names.append("attention_mask")
        names += ["token_type_ids"] if getattr(config, "type_vocab_size", 0) > 1 else []
    if config.is_encoder_decoder:
        names.append("decoder_input_ids")
    return [x for x in names if x in taken or x == main]


def _usual_shape(name: str, model: Any, folder: Path, known: Mapping[str, Shape | None]) -> Shape:
    config, batch = model.config, next((x[0] for x in known.values() if x), _BATCH)
    tokens = known.get("input_ids") or known.get("input_values") or (batch, _TOKENS)
    match name:
        case "input_ids" | "attention_mask" | "token_type_ids" | "position_ids":
            return tokens
        case "labels" if not config.is_encoder_decoder and model.can_generate():
            return tokens
        case "decoder_input_ids" | "decoder_attention_mask":
            return known.get("decoder_input_ids") or (batch, _TARGET_TOKENS)
        case "pixel_values":
            vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
            frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
            return batch, *frames, getattr(vision, "num_channels", 3), *_image_size(vision, folder)
        case "input_values" if hasattr(config, "num_mel_bins"):  # a spectrogram, as an image
            return batch, config.max_length, config.num_mel_bins
        case "input_values":
            return batch, _SAMPLES
        case "input_features" if config.model_type == "whisper":
            return batch, config.num_mel_bins, 2 * config.max_source_positions
    raise PortError(f"The config does not give the shape of {name!r}. {_STATE_THEM}")


def _image_size(config: Any, folder: Path) -> Shape:
    """That of the model's own preprocessing, since the export may have to fix it."""
    path = folder / "preprocessor_config.json"
    steps = read_json(path) if path.exists() else {}
    crop = steps.get("crop_size") if steps.get("do_center_crop", True) else None
    for size in (crop, steps.get("size"), getattr(config, "image_size", None)):
        match size:
            case int():
                return size, size
            case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
                return height, width
    return _PIXELS, _PIXELS


def _example(name: str, shape: Shape, model: Any, generator: torch.Generator) -> Any:
    if name.endswith("mask"):
        mask = torch.ones(shape, dtype=torch.int64)
        mask[1:, ..., (shape[-1] + 1) // 2 :] = 0  # with padding, so that the check covers it
        return mask
    if name == "position_ids":
        return torch.arange(shape[-1]).expand(shape).contiguous()
    if name.endswith("input_ids"):
        config = model.config.get_text_config(decoder=name.startswith("decoder") or None)
        return torch.randint(getattr(config, "vocab_size", 2), shape, generator=generator)
    if name.endswith(("_ids", "labels", "_positions")):
        return torch.randint(2, shape, generator=generator)
    return torch.randn(shape, generator=generator).to(model.dtype)
