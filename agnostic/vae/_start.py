"""Checking parameters that come from outside against those that a model would draw."""

from agnostic.backend._internal import describe_array, is_array
from agnostic.errors import DataError
from agnostic.tree import to_paths
from agnostic.tree._internal import Tree, describe, describe_mismatch


def check_params(expected: Tree, given: Tree) -> None:
    """Refuse `given` unless it has the paths and shapes of `expected`."""
    wanted, got = to_paths(expected), to_paths(given)
    faults = [mismatch] if (mismatch := describe_mismatch(wanted, got)) else []
    faults += [
        f"{describe(path)} needs the shape {tuple(x.shape)}, but is {describe_array(got[path])}"
        for path, x in wanted.items()
        if path in got
        and is_array(x)
        and tuple(getattr(got[path], "shape", [-1])) != tuple(x.shape)
    ]
    if faults:
        raise DataError(
            f"The parameters do not fit the encoder and decoders: {'; '.join(faults[:8])}."
        )
