"""The configs and states that version 1 wrote, of every rule, wrapper and schedule.

A state has no version number: its slots are checked by name. So a renamed slot or setting, or one
that comes to mean something else, strands a saved run, and shows here.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag

FILES = sorted((Path(__file__).parents[1] / "fixtures").glob("*rules-v1.safetensors"))
SAVED = {name: x for file in FILES for name, x in ag.snapshot.load(file).items()}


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


def test_every_rule_has_a_saved_run():
    """A new rule's goes into a new file, since a released one is never written again."""
    names = [x.lower() for x in ag.optim.__all__ if x.lower() in ag.optim.available()]
    assert len(names) > 30 and set(names) <= set(SAVED)
