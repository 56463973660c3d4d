"""Muon says which parameters it treats in a way that users do not expect."""

import numpy as np
import pytest

from agnostic.optim import AdamW, Clip, Composite, Groups, Muon

SHAPES = {"experts": (2, 4, 3), "conv": (2, 2, 3, 3), "embedding": (4, 3), "bias": (3,)}
PARAMS = {name: np.ones(shape, "float32") for name, shape in SHAPES.items()}


@pytest.mark.parametrize("rule", [Muon(), Clip(Muon(), value=1.0), Composite([AdamW(), Muon()])])
def test_stacked_matrices_are_named_once(rule):
    with pytest.warns(RuntimeWarning, match="steps 'conv', 'experts' by AdamW.*Groups") as said:
        state, optimizer = rule.init(PARAMS), rule.bind(PARAMS, compile=False)
    assert len(said) == 2
    optimizer.reset_state()
    optimizer.step(PARAMS)
    stepped, _ = rule.update(PARAMS, PARAMS, state)
    np.testing.assert_allclose(optimizer.params["conv"], stepped["conv"])


def test_a_choice_of_the_users_needs_no_warning():
    state = Groups(Muon(), {"experts": AdamW(), "conv": "frozen"}).init(PARAMS)
    assert list(state["leaves"]) == ["bias", "embedding", "experts"]
    with pytest.warns(RuntimeWarning, match="steps 'experts' by AdamW"):
        Groups(AdamW(), {"e*": Muon()}).init(PARAMS)


def test_an_embedding_that_keras_would_give_to_adamw_is_named():
    with pytest.warns(RuntimeWarning, match="give 'embedding' to AdamW by name"):
        Muon(like="keras").init({"embedding": PARAMS["embedding"]})
