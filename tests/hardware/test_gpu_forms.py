"""What runs on a GPU, as far as a CPU can show: the CUDA source, and the `_foreach` calls."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import torch

import agnostic as ag
from agnostic import optim
from agnostic.optim._wrappers._quantized import with_bits
from agnostic_conformance._runner import select
from agnostic_torch import _foreach, _stepper
from cuda_shim import CUPY, compile_for_gpu, use_cuda_on_cpu
from optim_support import assert_close, draw

SHAPES = {"w": (9, 37), "empty": (0,), "b": (5,), "scale": ()}
CLASSES = {type(optim.create(name)) for name in optim.available()}
RULES = sorted(x.__name__ for x in CLASSES if issubclass(x, optim.ElementwiseRule))
RULES = [name for name in RULES if name in optim.__all__]


def passes(patterns, backend, **options):
    results = [run.on(ag.get_backend(backend)) for run in select(patterns, mode="bound", **options)]
    assert [str(result) for result in results if result.status != "passed"] == []


@pytest.mark.compiler
@pytest.mark.parametrize("name", RULES)
def test_each_rules_cuda_source_compiles_for_a_gpu_and_gives_its_trace(name, monkeypatch):
    sources = use_cuda_on_cpu(monkeypatch, to_host=np.array)
    passes([f"rules/{name}-usual"], "numpy", dtype="float32")
    assert sources
    for source in sources:
        compile_for_gpu(source)


@pytest.mark.compiler
def test_the_cuda_source_for_quantized_state_gives_its_traces(monkeypatch):
    sources = use_cuda_on_cpu(monkeypatch)
    passes(["quantized"], "numpy", dtype="float32")
    assert sources
    for source in sources:
        compile_for_gpu(source)


def stepped(rule, backend, dtype, **options):
    opt = rule.bind(ag.convert(draw(SHAPES, 0), backend, dtype=dtype), **options)
    for step in range(3):
        grads = ag.convert(draw(SHAPES, step + 1), backend, dtype=dtype)
        opt.step({**grads, "b": None} if step == 1 else grads)
    return opt


@pytest.mark.compiler
def test_the_cuda_source_makes_the_very_codes_of_the_plain_calls(monkeypatch):
    sources = use_cuda_on_cpu(monkeypatch)
    rule = optim.Clip(with_bits(optim.AdamW(lr=0.01), 4), value=1.0)
    cuda, plain = (stepped(rule, "numpy", "float64", compile=x) for x in (True, False))
    assert cuda.execution.engine == "cuda"
    assert_close([cuda.params, cuda.state], [plain.params, plain.state], rtol=0)
    for source in sources:
        compile_for_gpu(source)


@pytest.fixture
def foreach(monkeypatch):
    """Makes the PyTorch backend step CPU tensors as it would step those on a GPU without CuPy."""
    monkeypatch.setattr(_stepper, "make_stepper", _stepper.foreach_stepper)
    monkeypatch.setattr(_foreach, "GROUP", 14)


@pytest.mark.usefixtures("foreach")
def test_foreach_calls_give_the_traces_of_every_rule_and_wrapper():
    passes([*(f"rules/{name}-*" for name in RULES), "wrappers"], "torch", dtype="float32")


@pytest.mark.usefixtures("foreach")
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_foreach_calls_agree_with_plain_calls(dtype):
    rule = optim.Lookahead(optim.Clip(optim.Adan(lr=0.01), global_norm=1.0), k=2)
    opt, plain = (stepped(rule, "torch", dtype, compile=x) for x in (True, False))
    assert opt.execution.engine == "foreach"
    assert_close(opt.state["leaves"]["w"]["slow"], plain.state["leaves"]["w"]["slow"])
    assert_close(opt.params, plain.params, rtol=1e-12 if dtype == "float64" else 2**-7)


@pytest.mark.usefixtures("foreach")
def test_the_number_of_calls_does_not_grow_with_the_tensors_and_no_gradient_is_kept(monkeypatch):
    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(_foreach, "GROUP", 1 << 20)
    counts = []
    for tensors in (2, 20):
        opt, names = optim.AdamW().bind([torch.ones(3)] * tensors), []
        grads = [torch.ones(3) for _ in range(tensors)]
        with Calls():
            opt.step(grads)
        counts.append(sum(any(x in name for x in ("mul", "add", "sqrt")) for name in names))
    assert counts[0] == counts[1] > 0
    held = weakref.ref(grads[0])
    del grads
    gc.collect()
    assert held() is None


@pytest.mark.usefixtures("foreach")
def test_quantized_state_without_the_kernel_takes_the_plain_path():
    execution = with_bits(optim.AdamW(), 8).bind(torch.ones(128)).execution
    assert execution == "plain"
    assert "CuPy" in execution.reason


@pytest.mark.compiler
@pytest.mark.parametrize(("rule", "on_host"), [(optim.AdamW(), True), (optim.LAMB(), False)])
def test_the_kernel_on_pytorchs_memory_runs_within_its_scope(rule, on_host, monkeypatch):
    from agnostic_trace.fusion import _cupy
    from cuda_shim import build

    inside, read_back = [], []

    @contextlib.contextmanager
    def scope():
        inside.append(True)
        yield
        inside.pop()

    def checked_build(source, name):
        kernel = build(source, name)
        return lambda *args: kernel(*args) if inside else pytest.fail("launched outside the scope")

    def engine(xp, build, to_host):
        read_back.append(to_host is not None)
        return real(CUPY, checked_build, to_host and np.array)

    real, memory = _cupy.CudaEngine, _stepper._TorchMemory(torch.device("cpu"))
    use_cuda_on_cpu(monkeypatch)
    monkeypatch.setattr(_cupy, "CudaEngine", engine)
    monkeypatch.setattr(_stepper, "make_stepper", lambda *x: _cupy.CudaStepper(*x, memory, scope))
    opt, plain = (stepped(rule, "torch", "float32", compile=x) for x in (True, False))
    assert (opt.execution.engine, read_back) == ("cuda", [on_host])
    assert_close([opt.params, opt.state], [plain.params, plain.state])
