"""A checkpoint of `transformers.Trainer` as a run.

Its optimizer's state is numbered and not named, and its scheduler's holds no formula. Both are
built again as the Trainer builds them, and checked against all that the checkpoint records. The
arguments themselves are in training_args.bin, a pickle, which is never opened.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from agnostic import optim
from agnostic.backend._internal import describe_array
from agnostic.errors import PortError
from agnostic.extend import Tree
from agnostic.optim._internal import from_config, suggest, to_config
from agnostic.port import load_weights
from agnostic.port._internal import local_path
from agnostic.tree._internal import describe_all, describe_mismatch
from agnostic_torch._checkpoints._models import (
    failing_as,
    library,
    open_model,
    read_json,
    read_tensors,
)
from agnostic_torch._checkpoints._schedule import scheduler_of
from agnostic_torch._port._layers import unwrapped
from agnostic_torch._port._runs import export_run

_BY_HAND = "Load the optimizer yourself and call export_run, or pass optimizer=False."


def load_run(
    path: str | os.PathLike[str],
    model: torch.nn.Module | None = None,
    *,
    args: Any = None,
    optimizer: bool = True,
    roles: dict[str, str] | None = None,
) -> Tree:
    """The run in a checkpoint of `transformers.Trainer`, as `export_run` would have given it.

    `args` are its `TrainingArguments`, or a dict of some. They give the clipping, and the schedule
    where the recorded rates do not. `model` is needed if parameters were frozen, for PEFT, and for
    a class of your own; it is not changed. With `optimizer=False` only the weights are read, also
    from a folder of `save_pretrained`. No pickle is loaded except with `weights_only=True`.
    """
    folder, stated = local_path(path), _stated(args)
    model = _model(folder, model)
    if not optimizer:
        return export_run(model, roles=roles)
    for name in ("optimizer.pt", "scheduler.pt", "trainer_state.json"):
        if not (folder / name).exists():
            raise PortError(
                f"Expected a Trainer's checkpoint, but {folder} has no {name}. Those of DeepSpeed "
                "and FSDP are not read. Pass optimizer=False for the weights alone."
            )
    with failing_as(f"{folder} is damaged, or is not what a Trainer writes", _BY_HAND):
        native = _optimizer(model, read_tensors(folder / "optimizer.pt"))
        saved, state = (
            read_tensors(folder / "scheduler.pt"),
            read_json(folder / "trainer_state.json"),
        )
        scheduler = scheduler_of(native, saved, state, stated)
    run = export_run(model, native, scheduler, roles)
    if "max_grad_norm" in stated:
        _clip(run["optimizer"], stated["max_grad_norm"])
    if unknown := _unknown(folder, model, native, stated):
        warnings.warn("\n- ".join(["The run may go on differently:", *unknown]), stacklevel=2)
    return run


def _stated(args: Any) -> dict[str, Any]:
    cls = library().TrainingArguments
    names = [x.name for x in dataclasses.fields(cls)]
    if isinstance(args, cls):
        args = {name: getattr(args, name) for name in names}
    if not isinstance(args, Mapping | None):
        raise PortError(f"Expected TrainingArguments or a dict, but got {describe_array(args)}.")
    for name in args or {}:
        if name not in names:
            near = suggest(name, names).partition("Choose")[0]
            raise PortError(f"TrainingArguments has no {name!r}. {near}".strip())
    limit = (args or {}).get("max_grad_norm", 0)
    if not isinstance(limit, int | float) or not 0 <= limit < math.inf:
        raise PortError(f"Expected max_grad_norm as a finite number from 0, but got {limit!r}.")
    return dict(args or {})


def _model(folder: Path, given: Any) -> Any:
    """A new model with the checkpoint's weights, frozen where `given` is."""
    if not isinstance(given, torch.nn.Module | None):
        raise PortError(f"Expected a torch.nn.Module as model, but got {describe_array(given)}.")
    given = None if given is None else unwrapped(given)
    if given is None or isinstance(given, library().PreTrainedModel):
        model, missing = open_model(folder, None if given is None else type(given), "auto")
        _refuse_mismatch(folder, missing and f"missing {describe_all(missing)}")
        if given is not None:
            ours, theirs = dict(model.named_parameters()), dict(given.named_parameters())
            _refuse_mismatch(folder, describe_mismatch(theirs, ours))
            for name, p in ours.items():
                p.requires_grad_(theirs[name].requires_grad)
        return model
    model, weights = copy.deepcopy(given), load_weights(folder, "torch")
    with failing_as(f"{folder} does not fit the model"):
        if (folder / "adapter_config.json").exists():
            import peft

            expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
            _refuse_mismatch(folder, describe_mismatch(expected, expected.keys() & weights))
            unused = peft.set_peft_model_state_dict(model, weights).unexpected_keys
            _refuse_mismatch(folder, describe_mismatch([], unused))
        else:
            model.load_state_dict(weights)
    return model


def _refuse_mismatch(folder: Path, mismatch: Any) -> None:
    if mismatch:
        raise PortError(f"{folder} does not have the tensors of the model: {mismatch}.")


def _optimizer(model: Any, saved: dict[str, Any]) -> torch.optim.Optimizer:
    groups = saved["param_groups"]
    names, params = _grouped_names(model, groups), dict(model.named_parameters())
    optimizer = _class(groups)([{"params": [params[x] for x in own]} for own in names])
    optimizer.load_state_dict({**saved, "state": {}})  # it would round the state to bfloat16
    optimizer.defaults |= {k: x for k, x in groups[0].items() if k in optimizer.defaults}
    for group, own in zip(groups, names, strict=True):
        for number, name in zip(group["params"], own, strict=True):
            if number in saved["state"]:
                _check_shapes(name, params[name].shape, saved["state"][number])
                optimizer.state[params[name]] = saved["state"][number]
    return optimizer


def _check_shapes(name: str, shape: tuple[int, ...], slots: dict[str, Any]) -> None:
    factored = {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": shape[:-2] + shape[-1:]}
    for slot, x in slots.items():
        if torch.is_tensor(x) and x.ndim and x.shape != factored.get(slot, shape):
            raise PortError(
                f"The optimizer's {slot} of shape {list(x.shape)} should be that of {name!r}, "
                f"which is {list(shape)}. The Trainer had parameters in another order. {_BY_HAND}"
            )


def _class(groups: list[dict[str, Any]]) -> Any:
    """The state does not name its optimizer, but each has settings that no other has."""
    classes = {
        "amsgrad": torch.optim.AdamW,
        "nesterov": torch.optim.SGD,
        "lr_decay": torch.optim.Adagrad,
        "centered": torch.optim.RMSprop,
        "relative_step": library().Adafactor,
    }
    group = groups[0]
    settings = group.keys() - {"params", "param_names", "initial_lr"}
    cls = next((x for mark, x in classes.items() if mark in settings), None)
    if cls is None or not settings <= cls([torch.zeros(())]).defaults.keys():
        raise PortError(
            f"Expected the state of Adam, {', '.join(x.__name__ for x in classes.values())}, but "
            f"this optimizer has the settings {', '.join(sorted(settings))}. {_BY_HAND}"
        )
    if cls is not torch.optim.AdamW:
        return cls
    # Before PyTorch 2.6, Adam and AdamW look alike. A Trainer's own two groups have AdamW.
    if "decoupled_weight_decay" not in group and len(groups) != 2 and group["weight_decay"]:
        raise PortError(f"The state does not tell whether it is Adam's or AdamW's. {_BY_HAND}")
    return cls if group.get("decoupled_weight_decay", True) else torch.optim.Adam


def _grouped_names(model: Any, groups: list[dict[str, Any]]) -> list[list[str]]:
    """The parameters of each group in order: as named there, all in one, or as the Trainer's."""
    if all("param_names" in group for group in groups):
        return [group["param_names"] for group in groups]
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    sizes = [len(group["params"]) for group in groups]
    if sizes == [len(trained)]:
        return [trained]
    decayed = set(library().Trainer.get_decay_parameter_names(None, model))
    names = [[x for x in trained if (x in decayed) == side] for side in (True, False)]
    if sizes != [len(x) for x in names] or groups[1].get("weight_decay"):
        raise PortError(
            f"For this model a Trainer makes a group of {len(names[0])} parameters and one of "
            f"{len(names[1])} without decay, but the checkpoint has groups of {sizes}. If some "
            f"were frozen, pass the model as it was trained. For groups of your own: {_BY_HAND}"
        )
    return names


def _clip(optimizer: Tree, limit: Any) -> None:
    """Make the Trainer's clipping part of the run's rules."""
    optimizer["sees_clipping"] = True
    for group in optimizer["groups"] if limit else ():
        rule = optim.Clip(from_config(group["rule"]), global_norm=limit, like="torch")
        group["rule"] = to_config(rule)


def _unknown(folder: Path, model: Any, optimizer: Any, stated: dict[str, Any]) -> list[str]:
    """What the checkpoint leaves open."""
    found = []
    if "max_grad_norm" not in stated:
        found.append(
            "A Trainer clips gradients to a norm of 1 unless told otherwise, which the checkpoint "
            "does not show. The run does not clip: pass args={'max_grad_norm': 1.0}, or 0."
        )
    config, installed = folder / "config.json", library().__version__
    writer = read_json(config).get("transformers_version") if config.exists() else None
    if writer not in (None, installed) and "param_names" not in optimizer.param_groups[0]:
        found.append(
            f"transformers {writer} wrote it, and {installed} reads it. If the two define the "
            "model's parameters in different orders, those of one shape swap their moments."
        )
    held = {p for group in optimizer.param_groups for p in group["params"]}
    idle = [k for k, p in model.named_parameters() if p in held and not optimizer.state.get(p)]
    if idle and len(idle) < len(held):
        found.append(f"{describe_all(idle)} never had a gradient, so PyTorch did not decay them.")
    if (folder / "scaler.pt").exists():
        found.append("The loss scale of float16 training is not moved.")
    return found
