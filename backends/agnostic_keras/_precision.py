"""A model that was built in float32, run as if it had been built under a mixed dtype policy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from agnostic.backend._internal import HALF
from agnostic.port._internal import patched
from agnostic_keras._internals import KERAS_LOGITS, get_keras_mask, set_keras_mask


@contextmanager
def mixed_policy(model: Any, half: str) -> Iterator[None]:
    """Inside, the layers compute in `half`, and the model returns float32 for the loss.

    In a model that has a mixed policy already, a float32 layer is meant, and stays so.
    """
    layers, call = model._flatten_layers(), model.call
    mixed = [x for x in layers if x.dtype_policy.name.startswith("mixed_")]
    policy = keras.DTypePolicy(f"mixed_{half}")

    def widened(*args: Any, **kwargs: Any) -> Any:
        return keras.tree.map_structure(_widened, call(*args, **kwargs))

    with ExitStack() as stack:
        for layer in mixed or [x for x in layers if x.dtype_policy.name == "float32"]:
            stack.enter_context(patched(layer, "_dtype_policy", policy))
        stack.enter_context(patched(model, "call", widened))
        yield


def _widened(x: Any) -> Any:
    if not keras.ops.is_tensor(x) or keras.backend.standardize_dtype(x.dtype) not in HALF:
        return x
    wide = keras.ops.cast(x, "float32")
    set_keras_mask(wide, get_keras_mask(x))
    # Without its logits, a cross-entropy clips the probabilities, and the worst rows go untrained.
    if hasattr(x, KERAS_LOGITS):
        setattr(wide, KERAS_LOGITS, keras.ops.cast(getattr(x, KERAS_LOGITS), "float32"))
    return wide
