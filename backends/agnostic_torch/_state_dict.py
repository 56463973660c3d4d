"""The drop-in's state dict: PyTorch's layout, read by name and without casting the state."""

from typing import Any

import torch

from agnostic import tree
from agnostic.errors import OptimError
from agnostic.tree._path import describe_mismatch
from agnostic_torch._param_groups import Group
from agnostic_torch._running import State


def written(native: dict[str, Any], shared: Any) -> dict[str, Any]:
    """A copy of PyTorch's state dict with the shared state in its first group.

    `torch.distributed.checkpoint` would drop a key beside ``"state"`` and ``"param_groups"``.
    """
    first, *others = native["param_groups"]
    return _copied({**native, "param_groups": [{**first, "shared": shared}, *others]})


def _copied(state_dict: dict[str, Any]) -> dict[str, Any]:
    """`state_dict` with tensors of its own."""
    return tree.map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, state_dict)


def read(saved: Any, groups: list[Group]) -> tuple[list[Group], State, Any]:
    """The groups, the state of each parameter and the shared state that `saved` describes."""
    match saved:
        case {"state": _, "param_groups": [{"shared": shared}, *_]}:
            pass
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
    loaded, state = [], {}
    for number, (theirs, ours) in enumerate(zip(saved["param_groups"], groups, strict=True)):
        for p, index in zip(ours["params"], _indices(number, theirs, ours), strict=True):
            if index in saved["state"]:
                state[p] = dict(saved["state"][index])
        settings = {k: x for k, x in theirs.items() if k not in ("params", "param_names", "shared")}
        loaded.append({**ours, **_copied(settings)})
    return loaded, state, shared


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
