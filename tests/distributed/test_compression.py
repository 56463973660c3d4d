import struct
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_digest

import agnostic as ag
from agnostic.distributed import CompressionConfig, GradientCompressionOptimizer
from distributed.problem import assert_close, assert_equal, drawn

METHODS = ("half", "int8", "sign", "topk", "powersgd")


def make(params, method="topk", **settings):
    config = CompressionConfig(method, **settings)
    return GradientCompressionOptimizer(
        ag.optim.SGD(1.0), params, compression=config, compile=False
    )


def round_trip(grads, method, **settings):
    opt = make(grads, method, **settings)
    return opt.decompress_gradients(opt.compress_gradients(grads))


def sealed(body):
    return bytes(body) + xxh3_64_digest(bytes(body))


def test_another_thread_gets_the_state_and_the_residuals_of_one_step():
    class Read(GradientCompressionOptimizer):
        def _reduce(self, *arguments):
            means = super()._reduce(*arguments)
            reader.start()
            reader.join(0.05)  # in which it would finish, if it did not have to wait for the step
            return means

    read, config = [], CompressionConfig("topk", k=1)
    opt = Read(ag.optim.Adam(), np.zeros(2, "f4"), compression=config, compile=False)
    reader = threading.Thread(target=lambda: read.append(opt.state_dict()))
    opt.step(np.float32([3, 1]))
    reader.join()
    assert_equal(read, [opt.state_dict()])


def test_the_residual_of_top_1_is_saved_and_restored(be, tmp_path):
    opt = make(be.asarray([0.0, 0.0]), k=1)
    opt.step(be.asarray([3.0, 1.0]))
    ag.snapshot.save(tmp_path / "state", opt.state_dict())
    resumed = make(opt.params, "sign")
    resumed.load_state_dict(ag.snapshot.load(tmp_path / "state", be))
    assert be.to_numpy(resumed.residuals).tolist() == [0, 1]
    resumed.step(be.asarray([0.5, 0.0]))
    assert be.to_numpy(resumed.params).tolist() == [-3, -1]


def test_each_method_is_its_formula():
    x = np.random.default_rng(0).normal(size=(30, 20)).astype("f4")
    np.testing.assert_array_equal(round_trip(x, "half"), (x * 256).astype("f2") / np.float32(256))
    np.testing.assert_allclose(round_trip(x, "sign"), np.sign(x) * np.abs(x).mean(), rtol=1e-6)
    top = np.where(np.abs(x) >= np.sort(np.abs(x), None)[-42], x, 0)
    np.testing.assert_array_equal(round_trip(x, "topk", fraction=0.07), top)
    x.reshape(-1)[256:] *= 1e-6
    for block in np.split(np.stack([x, round_trip(x, "int8")]).reshape(2, -1), [256, 512], axis=1):
        assert 0 < np.abs(block[0] - block[1]).max() <= np.abs(block[0]).max() / 253.9
    assert round_trip(np.array([1.0, -2, 2, 2]), "topk", k=2).tolist() == [0, -2, 2, 0]


def test_powersgd_converges_to_the_truncated_svd_even_after_zeros():
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(n, 4)))[0] for n in (12, 15))
    x = ((u * [8, 4, 1, 0.5]) @ v.T).reshape(3, 4, 3, 5)
    opt = make(x, "powersgd", rank=2, error_feedback=False)
    assert not opt.all_reduce_gradients(0 * x).any()
    for _ in range(8):
        reduced, data = opt.all_reduce_gradients(x), opt.compress_gradients(x)
    best = ((u[:, :2] * [8, 4]) @ v[:, :2].T).reshape(x.shape)
    assert_close([reduced, opt.decompress_gradients(data)], [best, best])
    assert not opt.residuals.any()
    np.testing.assert_allclose(round_trip(np.ones((9, 9)), "powersgd", rank=3), 1, rtol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_bytes_are_the_same_from_every_backend(be, method):
    opt, reference = make(ag.convert(drawn(0), be), method), make(drawn(0), method)
    for grads in (drawn(1), {**drawn(2), "b1": None}):
        data = opt.compress_gradients(ag.convert(grads, be))
        assert data == reference.compress_gradients(grads)
        back = opt.decompress_gradients(data)
        assert be.owns(back["w1"])
        assert_equal(back, reference.decompress_gradients(data))
    assert back["b1"] is None


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("dtype", "power"), [("f4", 127), ("f4", -110), ("f8", 900), ("f8", -900)])
def test_the_scale_of_a_gradient_does_not_matter(method, dtype, power):
    grads = {**drawn(1, dtype), "empty": np.zeros((0, 3), dtype), "zero": np.zeros((9, 9), dtype)}
    got = round_trip(ag.tree.map(lambda x: np.asarray(np.ldexp(x, power)), grads), method)
    assert_equal(ag.tree.map(lambda x: np.ldexp(x, -power), got), round_trip(grads, method))


@pytest.mark.parametrize("method", METHODS)
def test_a_gradient_that_is_not_finite_arrives_as_nan_and_leaves_no_trace(method):
    opt, twin = make(drawn(0), method), make(drawn(0), method)
    assert opt.compress_gradients(drawn(1)) == twin.compress_gradients(drawn(1))
    spoilt = {**drawn(2), "gain": np.array(np.inf, "f4")}
    assert np.isnan(opt.decompress_gradients(opt.compress_gradients(spoilt))["gain"])
    assert opt.compress_gradients(drawn(3)) == twin.compress_gradients(drawn(3))


def test_the_ratio_counts_the_bytes_that_were_made():
    x = np.random.default_rng(0).normal(size=(300, 300)).astype("f4")
    opt = make(x.astype("f2"))
    for method, least in zip(METHODS, (0.99, 1.96, 15.9, 24, 37), strict=True):
        opt.set_compression_config(method)
        assert opt.compression_ratio is None
        sent = len(opt.compress_gradients(x))
        assert least < opt.compression_ratio == x.size * 2 / sent
    opt.set_compression_config(rank=4)
    assert opt.compression_config == CompressionConfig("powersgd", rank=4)


@pytest.mark.parametrize("method", METHODS)
def test_every_damaged_byte_and_every_cut_is_refused(method):
    opt = make(drawn(0), method)
    data = opt.compress_gradients(drawn(1))
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :]):
            with pytest.raises(ag.DataError, match="compressed gradients"):
                opt.decompress_gradients(damaged)


def test_false_claims_are_refused_without_a_large_allocation():
    opt = make(np.zeros(100), k=2)
    head = opt.compress_gradients(np.arange(100.0))[:14]

    def message(code, count, payload=b""):
        return sealed(head + struct.pack("<BhI", code, 0, count) + payload)

    cases = {
        "counts 4,294,967,295": message(6, 2**32 - 1),
        "counts 1,000": message(7, 1000),
        "out of range": message(6, 1, struct.pack("<Hf", 100, 1)),
        "out of order": message(6, 2, struct.pack("<HHff", 3, 3, 1, 1)),
        "no method 99": message(99, 0),
        "malformed": message(3, 0, bytes(10)),
        "after the last": message(0, 0, bytes(10)),
        "never need more": head + bytes(10**7),
        "other paths or shapes": make(np.zeros((10, 10))).compress_gradients(np.ones((10, 10))),
        "version 2": sealed(b"AGGR\2\0" + head[6:]),
        "Expected the bytes": "text",
    }
    tracemalloc.start()
    try:
        for expected, data in cases.items():
            with pytest.raises(ag.DataError, match=expected):
                opt.decompress_gradients(data)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@given(st.sampled_from(METHODS), st.lists(st.tuples(st.integers(14, 400), st.integers(0, 255))))
def test_any_bytes_with_a_right_checksum_are_read_or_refused(method, edits):
    opt = make(drawn(0), method, fraction=0.2)
    body = bytearray(opt.compress_gradients(drawn(1))[:-8])
    for at, value in edits:
        body[at % len(body)] = value
    try:
        grads = opt.decompress_gradients(sealed(body))
    except ag.DataError:
        return
    assert all(x is None or x.shape == drawn(0)[name].shape for name, x in grads.items())


def test_bad_settings_and_states_change_nothing():
    opt = make(drawn(0), "powersgd")
    opt.step(drawn(1))
    state = opt.state_dict()
    for changes in ({"method": "top-k"}, {"fraction": 0}, {"k": 1.5}, {"ratio": 1}, {"config": 3}):
        with pytest.raises(ag.OptimError, match=r"(?i)" + next(iter(changes))):
            opt.set_compression_config(**changes)
    other = make({**drawn(0), "b1": np.zeros(3, "f4")}, "sign")
    other.step(other.params)
    with pytest.raises(ag.OptimError, match=r"residual of 'b1' is float32\[3\]"):
        opt.load_state_dict(other.state_dict())
    with pytest.raises(ag.SnapshotError, match="damaged"):
        opt.load_state_dict({**state, "compression": {"config": {}, "ranks": []}})
    assert_equal(opt.state_dict(), state)
