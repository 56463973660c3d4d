"""Quantized state: what the codes promise, and that every way of running a rule gives the same."""

import copy
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import agnostic as ag
from agnostic import optim
from agnostic.hardware import EdgeOptimizer
from agnostic.optim._wrappers._quantized import Quantized, with_bits
from optim_support import Signum, assert_close, draw
from support import BACKENDS

WIDTHS = (16, 8, 4)
SHAPES = {"w": (9, 37), "whole": (2, 128), "b": (5,), "scale": ()}
FIXTURE = Path(__file__).parents[1] / "fixtures" / "quantized-v1.safetensors"


def edge(rule, params, bits, **options):
    return EdgeOptimizer(with_bits(rule, bits), params, **options)


def run(opt, steps, backend="numpy", dtype="float32"):
    for step in steps:
        grads = ag.convert(draw(SHAPES, step + 1), backend, dtype=dtype)
        opt.step({**grads, "whole": None} if step == 1 else grads)
    return opt.params, opt.state_dict()


def state_bytes(opt):
    return sum(slot["bytes"] for slot in opt.memory_usage.values())


@pytest.mark.parametrize(("bits", "share"), [(16, 0.52), (8, 0.27), (4, 0.15)])
def test_the_size_of_the_state(bits, share):
    opt = EdgeOptimizer(optim.AdamW(), draw({"w": (300, 100), "b": (100,)}, 0), compile=False)
    full = state_bytes(opt)
    opt.reduce_precision(bits)
    assert bits / 32 < state_bytes(opt) / full <= share


@pytest.mark.parametrize("bits", [8, 4])
def test_a_fused_step_allocates_nothing_like_a_parameter(bits):
    p, g = draw({"p": (700, 1001), "g": (700, 1001)}, 0).values()
    opt = edge(optim.AdamW(), p, bits)
    opt.step(g)
    tracemalloc.start()
    opt.step(g)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert opt.execution == "fused"
    assert peak < p.nbytes / 40


CLIPPED = optim.Clip(optim.AdamW(lr=0.01), value=1.0)


@pytest.mark.parametrize(
    ("rule", "bits", "dtype"),
    [
        *[(optim.AdamW(lr=0.01), bits, "float32") for bits in WIDTHS],
        (CLIPPED, 4, "float64"),
        (optim.Lookahead(optim.Accumulate(Signum(), 2), k=2), 8, "bfloat16"),
        (optim.Composite([optim.AdaBelief(), optim.SGD(0.1, 0.9)]), 4, "float32"),
    ],
)
def test_fused_plain_and_pure_steps_give_the_same_bits(rule, bits, dtype):
    params = ag.convert(draw(SHAPES, 0), "numpy", dtype=dtype)
    fused, plain = (edge(rule, params, bits, compile=x) for x in (True, False))
    assert fused.execution == "fused", fused.execution.reason
    expected = run(plain, range(5), dtype=dtype)
    assert_close(run(fused, range(5), dtype=dtype), expected, rtol=0)
    grads = ag.convert(draw(SHAPES, 9), "numpy", dtype=dtype)
    fused.step(grads)
    pure = plain.rule.update(expected[0], grads, expected[1])
    assert_close(pure, (fused.params, fused.state), rtol=0)


@pytest.mark.parametrize("name", [x for x in optim.available() if x not in ("lbfgs", "newtoncg")])
def test_every_rule_stays_near_its_full_precision_run(name):
    rule, start = optim.create(name, lr=0.01), draw(SHAPES, 0)
    full = run(rule.bind(start, compile=False), range(8))[0]["w"]
    for bits, share in [(16, 1e-3), (8, 0.03), (4, 0.35)]:
        opt = edge(rule, start, bits, compile=False)
        error = run(opt, range(8))[0]["w"] - full
        assert np.abs(error).sum() <= share * np.abs(full - start["w"]).sum(), bits


def test_norms_of_decoded_moments_fuse():
    fused, plain = (edge(optim.LAMB(lr=0.01), draw(SHAPES, 0), 8, compile=x) for x in (True, False))
    assert fused.execution == "fused"
    assert_close(run(fused, range(3)), run(plain, range(3)))


@pytest.mark.parametrize("bits", WIDTHS)
def test_a_small_second_moment_never_becomes_zero(bits):
    g = np.zeros(256, "float32")
    g[:3], g[128] = [1e6, 1e-6, 1e-17], 1e-17
    opt = edge(optim.AdamW(betas=(0.9, 0.5), weight_decay=0.0), np.zeros(256, "float32"), bits)
    for step in range(300):
        opt.step(g if step == 0 else np.where(g > 1, g, 0))
    v = opt.base_optimizer.base_optimizer.variance_buffers[""]
    assert ((v > 0) == (g > 0)).all()
    assert np.abs(opt.params[1:]).max() < 0.01


@pytest.mark.parametrize("bits", [8, 4])
def test_slow_moments_follow_their_averages_beside_a_steady_neighbour(bits):
    """Each step moves them by far less than a level, so rounding to the nearest would not."""
    g = np.ones((8, 128), "float32")
    opt = edge(optim.Adam(betas=(0.999, 0.999)), g, bits)
    state = optim.Adam().init(g)
    state["leaves"][""] |= {"m": g, "v": g}
    opt.reduce_precision(None)
    opt.load_state_dict(state)
    opt.reduce_precision(bits)
    g = np.where(np.arange(128) == 0, g, 0)
    for _ in range(700):
        opt.step(g)
    inner = opt.base_optimizer.base_optimizer
    for buffers in (inner.momentum_buffers, inner.variance_buffers):
        assert buffers[""][:, 1:].mean() == pytest.approx(0.999**700, rel=0.1)
        assert buffers[""][:, 0] == pytest.approx(1, rel=1e-3)


def test_every_backend_steps_alike_and_a_skipped_step_changes_nothing(be):
    bits = 4  # conformance has the other widths
    opt = edge(CLIPPED, ag.convert(draw(SHAPES, 0), be), bits)
    assert opt.execution == "fused", opt.execution.reason
    params, state = copy.deepcopy(ag.convert(run(opt, [0, 2, 3], be), "numpy"))
    expected = run(edge(CLIPPED, draw(SHAPES, 0), bits, compile=False), [0, 2, 3])
    assert_close((params, state), expected)
    opt.step(ag.convert({**draw(SHAPES, 1), "b": np.full(5, np.nan, "float32")}, be))
    assert_close((opt.params, opt.state["leaves"]), (params, state["leaves"]), rtol=0)


@pytest.mark.parametrize("compile", [True, False])
def test_a_bare_rule_passes_nan_on_within_its_block(compile):
    g = np.ones(256, "float32")
    opt = edge(optim.AdamW(lr=0.01), g, 8, compile=compile)
    opt.step(np.where(np.arange(256) == 3, np.nan, g))
    opt.step(g)
    assert (np.isnan(opt.params) == (np.arange(256) < 128)).all()


def test_a_run_resumes_exactly_and_moves_between_backends():
    whole, opt = (edge(optim.AdamW(lr=0.01), draw(SHAPES, 0), 4, compile=False) for _ in "ab")
    run(opt, [0])
    for step, backend in enumerate(BACKENDS, 1):
        moved = EdgeOptimizer.deserialize(opt.serialize(), backend, compile=False)
        assert_close(moved.state, opt.state, rtol=0)
        run(opt := moved, [step], backend)
    assert isinstance(opt, EdgeOptimizer)
    assert_close((opt.params, opt.state), run(whole, range(len(BACKENDS) + 1)))
    resumed = EdgeOptimizer.deserialize(whole.serialize())
    assert_close(run(resumed, [7, 8]), run(whole, [7, 8]), rtol=0)


def test_the_first_version_of_the_saved_form_still_means_the_same():
    saved = ag.snapshot.load(FIXTURE)
    for bits in WIDTHS:
        entry = saved[str(bits)]
        opt = EdgeOptimizer.deserialize(entry["optimizer"].tobytes())
        inner = opt.base_optimizer.base_optimizer
        assert_close([inner.momentum_buffers, inner.variance_buffers], entry["moments"], rtol=0)
        opt.step(saved["gradient"])
        assert_close([opt.params, opt.state], entry["next"], rtol=1e-6)


def test_the_pytorch_drop_in_resumes_with_groups():
    import torch

    import agnostic_torch

    def run_from(values, state, steps):
        params = [torch.nn.Parameter(x.detach().clone()) for x in values]
        groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0.1}]
        opt = agnostic_torch.Optimizer(groups, with_bits(CLIPPED, 4), compile=False)
        if state:
            opt.load_state_dict(state)
        for _ in range(steps):
            sum((p**4).sum() for p in params).backward()
            opt.step()
            opt.zero_grad()
        assert opt.state[params[1]]["m"].dtype == torch.uint8
        return params, opt.state_dict()

    start = list(ag.convert(draw(SHAPES, 0), "torch").values())
    assert_close(run_from(*run_from(start, None, 2), 2)[0], run_from(start, None, 4)[0], rtol=0)


def test_a_state_of_another_width_is_refused():
    params = draw(SHAPES, 0)
    eight, four = (with_bits(optim.AdamW(), bits) for bits in (8, 4))
    with pytest.raises(ag.OptimError, match="codes_v1_4_bits"):
        eight.bind(params, compile=False).load_state_dict(four.init(params))
    with pytest.raises(ag.OptimError, match="codes_v1_4_bits"):
        eight.update(params, params, four.init(params))
    with pytest.raises(ag.OptimError, match=r"'m' of .*must be float32\[3, 300\]"):
        eight.update(*[np.ones((3, 300), "float32")] * 2, eight.init(np.ones(300, "float32")))


def test_a_state_in_a_newer_code_is_refused():
    opt = optim.Quantized(optim.AdamW(), bits=8).bind(draw(SHAPES, 0), compile=False)
    state = opt.state_dict()
    state["shared"]["codes_v2_8_bits"] = state["shared"].pop("codes_v1_8_bits")
    with pytest.raises(ag.OptimError, match=r"missing 'codes_v1_8_bits'.*'codes_v2_8_bits'"):
        opt.load_state_dict(state)


def test_changing_the_width_or_a_setting_keeps_the_moments():
    rule = optim.Groups(optim.AdamW(lr=0.01), {"whole": {"lr": 0.1}, "b": optim.Lion()})
    opt = EdgeOptimizer(rule, draw(SHAPES, 0), compile=False)
    before = run(opt, range(3))[1]
    opt.reduce_precision(16)
    assert [opt.state["leaves"][x]["m"].dtype for x in ("w", "whole", "b")] == ["i2", "i2", "f4"]
    opt.reduce_precision(8)
    opt.reduce_precision(None)
    assert opt.rule == rule
    assert_close(opt.state, before, rtol=0.02)


def test_the_views_of_a_quantized_rule_show_and_clear_values():
    opt = edge(optim.AdamW(lr=0.01), draw(SHAPES, 0), 8, compile=False)
    full = optim.AdamW(lr=0.01).bind(draw(SHAPES, 0), compile=False)
    for each, inner in [(opt, opt.base_optimizer.base_optimizer), (full, full)]:
        run(each, range(3))
        inner.clear_momentum()
        inner.config = {**inner.config, "amsgrad": True}
        assert not inner.momentum_buffers["w"].any()
        run(each, [4])
    assert {opt.state["leaves"]["w"][x].dtype.name for x in ("m", "v", "v_max")} == {"int8"}
    assert_close(opt.base_optimizer.base_optimizer.variance_buffers, full.variance_buffers, 0.03)
    assert_close(opt.params, full.params, rtol=1e-3)
    opt.load_state_dict(opt.state_dict())


@dataclass(frozen=True)
class Anchored(optim.ElementwiseRule):
    lr: float = 0.1
    slots = ("squares", "start")

    def init_leaf(self, xp, p):
        return {"start": p}

    def update_leaf(self, xp, p, g, state, step):
        squares = state["squares"] + g * g
        return p - self.lr * (g + p - state["start"]) / xp.sqrt(squares), {"squares": squares}


def test_a_users_rule_keeps_its_divisors_and_its_copies_of_parameters():
    p = np.linspace(1, 2, 128, dtype="float32")
    opt = edge(Anchored(), p, 4, compile=False)
    opt.step(np.logspace(-6, 3, 128, dtype="float32"))
    opt.step(np.zeros_like(p))
    assert np.isfinite(opt.params).all()
    assert opt.memory_usage["squares"]["bytes"] == 64
    assert (opt.state["leaves"][""]["start"] == p).all()


def test_a_parameter_that_is_not_in_c_order_takes_the_plain_path():
    p, g = draw({"p": (9, 37), "g": (9, 37)}, 0).values()
    turned = edge(optim.AdamW(lr=0.01), np.asfortranarray(p), 8, donate=True)
    straight = edge(optim.AdamW(lr=0.01), p, 8)
    for opt in (turned, straight):
        opt.step(np.asfortranarray(g))
    assert "C order" in turned.execution.reason
    assert_close([turned.params, turned.state], [straight.params, straight.state], rtol=0)


def test_a_width_may_be_a_numpy_integer():
    opt = EdgeOptimizer(optim.AdamW(), np.ones(128, "float32"), compile=False)
    opt.reduce_precision(np.int64(4))
    assert opt.memory_usage["m"]["bytes"] == 64


@pytest.mark.parametrize("bits", [0, 2, 12, 32, 8.0, "8", True, -8, ml_dtypes.bfloat16])
def test_other_widths_are_refused(bits):
    opt = EdgeOptimizer(optim.AdamW(), np.ones(128), compile=False)
    with pytest.raises(ag.OptimError, match="16, 8 or 4"):
        opt.reduce_precision(bits)
    assert opt.rule == optim.AdamW()


@pytest.mark.parametrize("rule", [optim.SGD(), optim.FTRL(), optim.ASGD(), optim.LBFGS()])
def test_a_rule_without_moments_is_refused(rule):
    with pytest.raises(ag.OptimError, match="keeps no moment"):
        EdgeOptimizer(rule, np.ones(128), compile=False).reduce_precision(8)


def test_the_wrapper_has_a_name_and_must_be_innermost():
    assert optim.create("quantized", rule={"name": "lion"}, bits=4) == Quantized(optim.Lion(), 4)
    with pytest.raises(ag.OptimError, match="Put wrappers outside"):
        Quantized(CLIPPED)
