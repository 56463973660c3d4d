"""The configs and states that version 1 wrote, of every rule, wrapper and schedule.

A state has no version number: its slots are checked by name. So a renamed slot or setting, or one
that comes to mean something else, strands a saved run, and shows here.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag

SAVED = ag.snapshot.load(Path(__file__).parents[1] / "fixtures" / "rules-v1.safetensors")


def loss(params):
    xp = ag.array_namespace(params)
    return xp.sum(params["w"] ** 4) + xp.sum(params["w"])


@pytest.mark.parametrize("name", SAVED)
def test_a_run_of_version_1_goes_on_as_it_did(name):
    """Each entry was saved after three steps, and `later` is where three more took it."""
    saved = SAVED[name]
    rule = ag.optim.OptimizerFactory.create(json.loads(saved["config"]))
    opt = rule.bind(saved["params"], compile=False)
    opt.load_state_dict(saved["state"])
    for _ in range(3):
        if isinstance(opt, ag.optim.SecondOrderOptimizer):
            opt.step(fn=loss)
        else:
            opt.step({"w": 4 * opt.params["w"] ** 3 + 1})
    assert not np.allclose(saved["later"]["w"], saved["params"]["w"], rtol=1e-6)
    np.testing.assert_allclose(opt.params["w"], saved["later"]["w"], rtol=1e-9)
