"""Raw writes: what must be checked first, and threads, forks and the disk cache."""

import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import agnostic as ag
from agnostic.optim import SGD, AdamW, Clip
from agnostic_trace.fusion import _numba
from optim_support import assert_close, draw

RULE = Clip(AdamW(lr=0.1), global_norm=1.0)
LARGE = {"a": (700, 1001), "b": (5,)}


def stepped(params, grads, steps=2, **options):
    opt = RULE.bind(params, **options)
    for _ in range(steps):
        opt.step(grads)
    return opt


def misaligned(x):
    copy = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, x.size, 1).reshape(x.shape)
    copy[...] = x
    return copy


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


LAYOUTS = {
    "fortran": (np.asfortranarray, "fused"),
    "strided": (lambda x: np.repeat(x, 2, axis=1)[:, ::2], "plain"),
    "reversed": (lambda x: x[::-1].copy()[::-1], "plain"),
    "misaligned": (misaligned, "plain"),
    "read-only": (read_only, "plain"),
    "byte-swapped": (lambda x: x.astype(">f4"), None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_memory_layout_gives_the_same_step(layout):
    arrange, path = LAYOUTS[layout]
    p, g = draw({"p": (3, 4), "g": (3, 4)}, 0).values()
    expected = stepped(p, g, compile=False).params
    opt = stepped(p, g, steps=1)
    opt.step(arrange(g))
    assert opt.execution == "fused"
    assert_close(opt.params, expected)
    donated = stepped(arrange(p), g, donate=True)
    assert path in (None, donated.execution)
    assert_close(donated.params, expected)


def test_a_broadcast_gradient_is_read_as_its_values():
    opt = SGD(lr=1.0).bind(np.zeros((2, 3)))
    opt.step(np.ones((2, 3)))
    opt.step(np.broadcast_to(np.float64(2), (2, 3)))
    assert (opt.params == -3).all()


def test_overlapping_parameters_take_the_plain_path():
    memory = np.zeros(3)
    opt = SGD(lr=1.0).bind([memory[:2], memory[1:]], donate=True)
    opt.step([np.ones(2), np.ones(2)])
    assert "share memory" in opt.execution.reason
    assert np.array(opt.params).tolist() == [[-1, -1], [-1, -1]]


def test_a_gradient_that_overlaps_a_parameter_is_read_before_the_step():
    memory = np.arange(41.0)
    opt = SGD(lr=1.0).bind(memory[1:], donate=True)
    opt.step(np.zeros(40))
    opt.step(memory[:-1])
    assert opt.execution == "fused"
    assert (memory[1:] == 1).all()


def test_the_bits_do_not_depend_on_the_number_of_threads(monkeypatch):
    results = []
    for threads in ("1", "2", "5"):
        monkeypatch.setenv("AGNOSTIC_NUM_THREADS", threads)
        results.append(stepped(draw(LARGE, 0), draw(LARGE, 1)).params)
    assert any(thread.name.startswith("agnostic") for thread in threading.enumerate())
    assert_close(results[1:], [results[0]] * 2, rtol=0)
    assert_close(results[0], stepped(draw(LARGE, 0), draw(LARGE, 1), compile=False).params)


def test_two_threads_may_step_at_once():
    grads = draw(LARGE, 1)
    shared, *own = (RULE.bind(draw(LARGE, 0)) for _ in range(3))

    def work(opt):
        for _ in range(3):
            opt.step(grads)
            shared.step(grads)

    threads = [threading.Thread(target=work, args=(opt,)) for opt in own]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = [stepped(draw(LARGE, 0), grads, steps).params for steps in (3, 3, 6)]
    assert_close([opt.params for opt in (*own, shared)], expected, rtol=0)


def test_a_step_allocates_nothing_like_a_parameter():
    grads = draw(LARGE, 1)
    opt = stepped(draw(LARGE, 0), grads)
    tracemalloc.start()
    opt.step(grads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < grads["a"].nbytes / 20


def test_new_settings_and_schedules_need_no_new_kernel():
    opt = stepped(np.ones(3, "float32"), np.ones(3, "float32"))
    kernels = _numba.compile_loop.cache_info().misses
    opt.lr, opt.base_optimizer.momentum_coeff = 0.3, 0.5
    opt.step(np.ones(3, "float32"))
    opt.lr = ag.optim.schedules.Cosine(0.1, 10)
    opt.step(np.ones(3, "float32"))
    assert _numba.compile_loop.cache_info().misses == kernels


PROGRAM = """
import os, numpy as np, agnostic as ag
from numba.core.event import install_recorder
ones = np.ones(1 << 20, "float32")
with install_recorder("numba:run_pass") as compilations:
    opt = ag.optim.SGD(lr=1.0).bind(ones)
opt.step(ones)
if not (child := os.fork()):
    opt.step(ones)
    os._exit(int(not (opt.params == -1).all()))
assert os.waitpid(child, 0)[1] == 0 and not opt.params.any()
print(opt.execution, "compiled" if compilations.buffer else "loaded")
"""


def run_with_cache(folder):
    env = {**os.environ, "AGNOSTIC_CACHE_DIR": str(folder), "AGNOSTIC_NUM_THREADS": "2"}
    return subprocess.check_output([sys.executable, "-c", PROGRAM], env=env, text=True).strip()


def test_kernels_come_from_the_disk_survive_a_fork_and_are_rebuilt_if_damaged(tmp_path):
    assert run_with_cache(tmp_path) == "fused compiled"
    (code,) = tmp_path.rglob("*.nbc")
    data = bytearray(code.read_bytes())
    data[len(data) // 8] ^= 1
    code.write_bytes(data)
    assert run_with_cache(tmp_path) == "fused compiled"
    assert run_with_cache(tmp_path) == "fused loaded"


def test_a_cache_folder_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert run_with_cache(tmp_path / "file" / "cache") == "fused compiled"
