"""Bytes and states that version 1 wrote, which every later release has to read."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
from agnostic import distributed
from agnostic.distributed import ClientInfo, CompressionConfig, GradientCompressionOptimizer
from distributed.problem import assert_close, assert_equal

FIXTURE = Path(__file__).parents[1] / "fixtures" / "distributed-v1.safetensors"
METHODS = ("half", "int8", "sign", "topk", "powersgd")
RULE = ag.optim.SGD(lr=0.5, momentum=0.5)
GRADS = {
    "w": np.outer([1, -2, 4], [3, 0, -1, 2]).astype("f4"),
    "b": np.array([3, -1], "f4"),
    "idle": None,
}
PARAMS = {"w": np.zeros((3, 4), "f4"), "b": np.zeros(2, "f4"), "idle": np.zeros((), "f4")}
KINDS = {
    "DistributedOptimizer": {},
    "GradientCompressionOptimizer": {"compression": CompressionConfig("powersgd", rank=1)},
    "AsyncOptimizer": {"max_staleness": 3, "compensation": "exponential"},
    "FederatedOptimizer": {"buffers": {"variance": np.ones(1, "f4")}, "seed": 5},
}


def compressor(method):
    config = CompressionConfig(method, k=1, rank=1)
    return GradientCompressionOptimizer(RULE, PARAMS, compression=config, compile=False)


def stepped(kind):
    opt = getattr(distributed, kind)(RULE, PARAMS, compile=False, **KINDS[kind])
    if kind == "FederatedOptimizer":
        opt.step([GRADS], [ClientInfo("a", 2)], [{"variance": np.full(1, 0.25, "f4")}])
    else:
        opt.step(GRADS)
    return opt


@pytest.mark.parametrize("method", METHODS)
def test_compressed_bytes_of_version_1(method):
    data, opt = ag.snapshot.load(FIXTURE)["bytes"][method], compressor(method)
    w = GRADS["w"]
    expected = {
        "int8": {"w": np.rint(w * 127 / 12) * 12 / 127, "b": np.array([3, -42 * 3 / 127], "f4")},
        "sign": {"w": np.where(w < 0, -3.5, 3.5).astype("f4"), "b": np.array([2, -2], "f4")},
        "topk": {"w": w * (w == 12), "b": np.array([3, 0], "f4")},
    }
    assert_close(opt.decompress_gradients(data), {**GRADS, **expected.get(method, {})}, 1e-6)
    assert method == "powersgd" or opt.compress_gradients(GRADS) == data


@pytest.mark.parametrize("kind", KINDS)
def test_states_of_version_1(kind):
    saved = ag.snapshot.load(FIXTURE)["states"][kind]
    options = {k: x for k, x in KINDS[kind].items() if k == "buffers"}
    opt = getattr(distributed, kind)(RULE, PARAMS, compile=False, **options)
    opt.load_state_dict(saved)
    assert_equal(opt.state_dict(), saved)
    assert_close(stepped(kind).state_dict(), saved)


@pytest.mark.parametrize("kind", KINDS)
def test_pickling_is_refused_with_the_way_out(kind):
    with pytest.raises(ag.OptimError, match=rf"{kind}.*cannot be pickled.*state_dict"):
        pickle.dumps(stepped(kind))
