"""A diverged model is an error, never NaN in a result."""

import numpy as np
import pytest

import agnostic as ag
from agnostic.vae import TopicModel

COUNTS = np.random.default_rng(0).poisson(2.0, (30, 8))


def fitted(**options):
    return TopicModel(2, epochs=5, renderer="silent", compile=False, **options).fit(COUNTS)


@pytest.mark.parametrize("rate", [1e20, 1e30, 1e38])
def test_a_rate_at_which_steps_overflow(rate):
    with pytest.raises(ag.OptimError, match=r"are not finite.*lower learning_rate"):
        fitted(learning_rate=rate)


def test_finite_parameters_whose_sum_overflows():
    model = fitted()
    for x in model._fitted.params["encoder"]["inputs"]:
        x[...] = 3e38
    with pytest.raises(ag.OptimError, match="proportions are not finite"):
        model.transform(COUNTS)
