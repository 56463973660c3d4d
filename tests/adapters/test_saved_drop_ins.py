"""What the drop-ins of version 1 saved through their frameworks, which later ones go on from.

Each run took one step of ``SGD(lr=0.5, momentum=0.5)`` from zero, with the gradient ``[1, 4]``
clipped to ``[1, 2]``.
"""

from pathlib import Path

import pytest

from agnostic.optim import SGD, Clip

FIXTURES = Path(__file__).parents[1] / "fixtures"
GRADIENT = [0.0, 1.0]
AFTER = [-0.5 - 0.5 * (0.5 + 0), -1 - 0.5 * (1 + 1)]


def test_a_pytorch_state_dict_of_version_1():
    import torch

    import agnostic_torch

    w = torch.nn.Parameter(torch.tensor([-0.5, -1.0]))
    optimizer = agnostic_torch.Optimizer([("w", w)], Clip(SGD(lr=9, momentum=0.9), value=2.0))
    optimizer.load_state_dict(torch.load(FIXTURES / "torch-optimizer-v1.pt", weights_only=True))
    w.grad = torch.tensor(GRADIENT)
    optimizer.step()
    assert (w.tolist(), int(optimizer.state[w]["step"])) == (AFTER, 2)


# Keras's own variables lack the `copy` argument that NumPy 2 passes to `__array__`.
@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
def test_a_keras_model_of_version_1():
    """Keras holds an optimizer's variables by position, so their order is part of the format."""
    import keras

    from agnostic_tensorflow import KerasOptimizer

    model = keras.models.load_model(FIXTURES / "keras-optimizer-v1.keras")
    optimizer, (kernel,) = model.optimizer, model.trainable_variables
    assert isinstance(optimizer, KerasOptimizer)
    optimizer.apply_gradients([(keras.ops.array([GRADIENT]), kernel)])
    assert kernel.numpy().tolist() == [AFTER]
    shared = {name: int(x) for name, x in optimizer.state_dict()["shared"].items()}
    assert shared == {"count": 2, "skipped": 0, "skipped_in_a_row": 0}
