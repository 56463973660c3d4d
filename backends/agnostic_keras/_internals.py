"""The private names of Keras. One that has moved costs only its feature."""

from typing import Any

from agnostic_trace import private

keras_globals = private("keras.src.backend.common.global_state")
get_keras_mask = private("keras.src.backend.common.masking:get_keras_mask") or (lambda x: None)
set_keras_mask = private("keras.src.backend.common.masking:set_keras_mask") or (lambda *x: None)


def torch_random() -> Any:
    """Keras's draws on PyTorch. Looking them up imports that."""
    return private("keras.src.backend.torch.random")


KERAS_LOGITS = "_keras_logits"
"""The attribute in which the result of a softmax or a sigmoid keeps its input."""
