"""What the rules do without `like=`: PyTorch's steps where it has the rule, else the paper's."""

import dataclasses

import numpy as np
import pytest

from agnostic import optim
from conformance.oracles.papers import adabelief, adan, ademamix, ftrl, lars, schedule_free
from optim_natives import CASES
from optim_problem import GRADS, PARAMS, gap, run

# One of the parameters has three axes, to test what Muon does with those.
pytestmark = pytest.mark.filterwarnings("ignore:Muon orthogonalizes matrices only")

SAME_AS_OPTAX = ("Lion", "LAMB", "Yogi", "NovoGrad", "ADOPT")


@pytest.mark.parametrize(
    "case",
    [x for x in CASES if x.like == ("optax" if x.name in SAME_AS_OPTAX else "torch")],
    ids=str,
)
def test_the_usual_formula_is_a_framework_s(case):
    rule = case.rule
    usual = dataclasses.replace(rule, like=None)
    if case.like == "torch" and not case.options:
        assert usual == type(rule)()
    np.testing.assert_equal(run(usual, names=["tall"]), run(rule, names=["tall"]))


PAPERS = {
    ftrl: optim.FTRL(l1=0.05, l2=0.3),
    lars: optim.LARS(0.5, weight_decay=0.8),
    adabelief: optim.AdaBelief(),
    adan: optim.Adan(0.01, weight_decay=0.5),
    ademamix: optim.AdEMAMix(warmup_steps=60, weight_decay=0.1),
    schedule_free: optim.ScheduleFreeAdamW(warmup_steps=20, weight_decay=0.1),
}


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), ("float64", 1e-11)])
@pytest.mark.parametrize("paper", PAPERS)
def test_the_paper_s_algorithm(paper, dtype, limit):
    expected = paper(np.float64(PARAMS["tall"]), np.float64(GRADS["tall"]))
    results = run(PAPERS[paper], names=["tall"], dtype=dtype)
    for ours, reference in zip(results, expected, strict=False):
        assert gap(ours, {"tall": reference}) <= limit


def test_muon_gives_other_tensors_to_adamw():
    muon = optim.Muon(0.02, adam_lr_ratio=0.5, adam_betas=(0.8, 0.9), adam_weight_decay=0.3)
    adamw = optim.AdamW(0.01, (0.8, 0.9), eps=1e-7, weight_decay=0.3)
    names = ["cube", "vector"]
    np.testing.assert_equal(run(muon, names=names), run(adamw, names=names))
