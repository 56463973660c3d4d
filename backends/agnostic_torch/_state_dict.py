"""The drop-in's state dict: PyTorch's layout, read by name and without casting the state."""

from typing import Any

import torch

from agnostic import tree
from agnostic.backend._arrays import describe_array
from agnostic.errors import OptimError
from agnostic.tree._path import describe_mismatch
from agnostic_torch._averages import Averages
from agnostic_torch._param_groups import OPTIONS, Group
from agnostic_torch._running import State, listed

_OURS = ("shared", "shared_in_eval", "averages_shown")


def written(
    native: dict[str, Any], params: list[torch.Tensor], shared: Any, averages: Averages
) -> dict[str, Any]:
    """A copy of PyTorch's state dict with the shared state in its first group.

    `torch.distributed.checkpoint` would drop a key beside ``"state"`` and ``"param_groups"``. It
    also skips saved slots that the loading optimizer lacks, as it would the training weights of
    eval mode. The shared state then has another key, so that such a load fails.
    """
    state, (first, *others) = dict(native["state"]), native["param_groups"]
    own = {"shared" if averages.aside is None else "shared_in_eval": shared}
    if averages.shown:
        own["averages_shown"] = averages.shown
    for index, p in zip(listed(native["param_groups"]), params, strict=True):
        if averages.aside and p in averages.aside:
            weights, checksum = averages.aside[p]
            aside = {"training_weights": weights, "average_checksum": torch.tensor(checksum)}
            state[index] = {**state.get(index, {}), **aside}
    return copied({**native, "state": state, "param_groups": [{**first, **own}, *others]})


def copied(state_dict: Any) -> Any:
    """`state_dict` with tensors of its own."""
    return tree.map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, state_dict)


def read(saved: Any, groups: list[Group]) -> tuple[list[Group], State, Any, Averages]:
    """The groups, each parameter's state, the shared state and the mode that `saved` describes."""
    match saved:
        case {"state": _, "param_groups": [{"shared": shared} as first, *_]}:
            averages = Averages()
        case {"state": _, "param_groups": [{"shared_in_eval": shared} as first, *_]}:
            averages = Averages({})
        case _:
            raise OptimError(
                "Expected the state dict of an agnostic_torch.Optimizer, with 'state' and "
                "'param_groups', the first of which has 'shared', but got "
                f"{list(saved) if isinstance(saved, dict) else type(saved)} without it. "
                "The state of PyTorch's own optimizers has other slots."
            )
    if len(saved["param_groups"]) != len(groups):
        raise OptimError(
            f"The state dict has {len(saved['param_groups'])} parameter groups, but the optimizer "
            f"has {len(groups)}. Make the optimizer with the same groups."
        )
    averages.shown = list(first.get("averages_shown", ()))
    loaded, state = [], {}
    for number, (theirs, ours) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        for p, index in zip(ours["params"], _indices(number, theirs, ours), strict=True):
            if index in saved["state"]:
                slots = state[p] = dict(saved["state"][index])
                if averages.aside is not None and "training_weights" in slots:
                    weights = _like(p, slots.pop("training_weights"))
                    averages.aside[p] = weights, int(slots.pop("average_checksum"))
        settings = {k: x for k, x in theirs.items() if k not in ("params", "param_names", *_OURS)}
        # As in PyTorch, an option that the saved group lacks is off.
        stays = {k: x for k, x in ours.items() if k not in OPTIONS}
        loaded.append({**stays, **copied(settings)})
    return loaded, state, shared, averages


def _like(p: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if (weights.shape, weights.dtype) != (p.shape, p.dtype):
        raise OptimError(
            f"The state dict has training weights of {describe_array(weights)} for a parameter of "
            f"{describe_array(p)}. Use the state that was made for these parameters."
        )
    return weights.to(p.device, copy=True)


def _indices(number: int, theirs: Group, ours: Group) -> list[int]:
    """Where the saved state has each parameter of one of our groups."""
    names, saved_names = ours.get("param_names", ()), theirs.get("param_names", ())
    if names and saved_names and len(set(names)) == len(names):
        if mismatch := describe_mismatch(names, saved_names):
            raise OptimError(f"Group {number} of the state dict has other parameters: {mismatch}.")
        by_name = dict(zip(saved_names, theirs["params"], strict=True))
        return [by_name[name] for name in names]
    if len(theirs["params"]) != len(ours["params"]):
        raise OptimError(
            f"Group {number} of the state dict has {len(theirs['params'])} parameters, but the "
            f"optimizer's has {len(ours['params'])}. Make the optimizer with the same parameters."
        )
    return list(theirs["params"])
