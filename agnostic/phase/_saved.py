"""Checks of a saved state."""

from collections.abc import Collection, Mapping
from typing import Any

from agnostic.backend._internal import describe_array
from agnostic.errors import OptimError
from agnostic.tree._internal import describe_mismatch


def unfit(fault: str) -> OptimError:
    """The error for a state that this trainer cannot go on from."""
    return OptimError(
        f"The state does not fit this phase trainer: {fault}. Load the state_dict() of a trainer "
        "with the same parameters and settings."
    )


def fields(what: str, saved: Any, names: Collection[str]) -> list[Any]:
    """The values of `saved` in the order of `names`, which must be exactly its keys."""
    if not isinstance(saved, Mapping):
        raise unfit(f"{what} must be a dict, not {describe_array(saved)}")
    if saved.keys() != set(names):
        raise unfit(f"in {what}, {describe_mismatch(names, map(str, saved))}")
    return [saved[name] for name in names]


def check_same(what: str, saved: Any, ours: Mapping[str, Any]) -> None:
    """Refuse `saved` unless it equals `ours`, a dict of plain values."""
    pairs = zip(ours.items(), fields(what, saved, ours), strict=True)
    changed = [
        f"{name} was {old!r} and is now {new!r}"
        for (name, new), old in pairs
        if not isinstance(old, (str, int, float, list, type(None))) or old != new
    ]
    if changed:
        raise unfit(f"in {what}, {'; '.join(changed[:8])}")
