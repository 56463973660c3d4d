"""The generated CUDA kernels on PyTorch's tensors, launched through the real `cuda-bindings`.

Everything is on the second GPU while the first is current.
"""

import dataclasses
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from cuda.bindings import nvrtc
from torch._subclasses.fake_tensor import FakeTensorMode

import agnostic as ag
import agnostic_torch
from agnostic import optim, random
from agnostic.optim._wrappers._quantized import with_bits
from agnostic.random._internal import Draw, Window
from agnostic_torch import _cuda, _mesh_axes, _stepper
from agnostic_trace import cuda
from agnostic_trace.cuda._driver import KernelCall
from agnostic_trace.cuda._loops import CHUNK
from interrupting import check_steps
from loop_functions import REAL, check_functions
from optim_support import ELEMENTWISE_RULES, assert_close, case_of, conforms, draw, stepped
from simulator import counted, driver, traffic
from support import LONG

GPU = "gpu:1"
CLIPPED = optim.Clip(optim.AdamW(lr=0.1), global_norm=1.0)


def on_gpu(tree, **options):
    return ag.convert(tree, "torch", device=GPU, **options)


def on_host(tree):
    return ag.convert(tree, "numpy")


# The simulator itself


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x + torch.ones(3),
        lambda x: x + torch.ones(3, device="cuda:0"),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.cat([x, torch.ones(1)]),
        lambda x: torch.zeros(()).add_(x[0]),
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: x.numpy(),
        lambda x: x.to("mps", torch.float64),
    ],
)
def test_the_simulated_devices_refuse_what_real_ones_do(misuse):
    with pytest.raises((RuntimeError, TypeError), match=r"device|float64"):
        misuse(torch.ones(3, device="cuda:1"))


@pytest.mark.parametrize(
    "read", [float, bool, torch.Tensor.tolist, torch.Tensor.cpu, torch.nonzero, lambda x: x[x > 0]]
)
def test_the_simulated_devices_count_reads(read):
    x = torch.ones(1, device="cuda:1")
    with counted() as counts:
        read(x)
    assert counts["read"] == 1


def test_the_simulated_driver_checks_addresses_and_streams():
    source = 'extern "C" __global__ void store(float* x) { *x = 1; }'
    gpu, x = cuda.gpu(1), torch.zeros(2, device="cuda:1")
    others = torch.zeros(1), torch.zeros(1, device="cuda:0")

    def store(address, stream=0):
        call = KernelCall(gpu.function(source, "store"), 1, 1, [address])
        gpu.job([call], stream)()

    store(x.data_ptr() + 4)
    assert x.tolist() == [0, 1]
    for address in (x.data_ptr() + 8, x.data_ptr() + 1, *(y.data_ptr() for y in others)):
        with pytest.raises(ag.BackendError, match=r"(ILLEGAL|MISALIGNED)_ADDRESS"):
            store(address)
    with pytest.raises(ag.BackendError, match="INVALID_HANDLE"):
        store(x.data_ptr(), stream=8)
    with pytest.raises(ag.BackendError, match=r"NVRTC cannot compile.*undeclared"):
        gpu.function(source.replace("1", "undeclared"), "store")


# The fused step


@pytest.mark.parametrize("name", ELEMENTWISE_RULES if LONG else ELEMENTWISE_RULES[::3])
def test_each_rule_gives_its_trace(name):
    with counted() as counts:
        conforms([case_of(name)], "torch", GPU, dtype="float32", mode="bound")
    assert ("launch", "kernel") in counts.names


@pytest.mark.parametrize("area", ["wrappers", "quantized", "schedules"])
def test_wrappers_and_schedules_give_their_traces(area):
    conforms([area], "torch", GPU, quick=True)


def test_conformance():
    conforms([], "torch", GPU, quick=not LONG)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_elementwise_function(dtype):
    check_functions(REAL, dtype, "torch", GPU)


@dataclasses.dataclass(frozen=True)
class Integers(optim.ElementwiseRule):
    """Stores functions of two integers, for each element and as scalars of each tensor."""

    slots = (
        *("add", "subtract", "multiply", "remainder", "pow", "abs", "negative", "square", "sign"),
        *("round", "bitwise_invert", "bitwise_left_shift", "bitwise_right_shift"),
    )

    def update_leaf(self, xp, p, g, state, step):
        a, b = xp.astype(p, xp.int32), xp.astype(g, xp.int32)
        operands = {"pow": (a, xp.abs(b % 40))}
        new = {
            x: getattr(xp, x)(*operands.get(x, (a, b))[: getattr(getattr(np, x), "nin", 1)])
            for x in self.slots
        }
        return p, {name: xp.astype(x, p.dtype) for name, x in new.items()}


def test_integers_wrap_and_round_as_in_numpy():
    values = np.array([-(2**31), -33, -7, -1, 0, 1, 2, 31, 32, 2**31 - 1], "float64")
    p, g = (x.ravel() for x in np.meshgrid(values, values))
    opt = Integers().bind(on_gpu(p))
    opt.step(on_gpu(g))
    assert opt.execution.engine == "cuda"
    with np.errstate(all="ignore"):
        assert_close(opt.state, Integers().update(p, g, Integers().init(p))[1], rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_clipped_step_over_many_chunks(dtype):
    shapes = {"large": (3, CHUNK + 1), "empty": (0,), "scale": (), **dict.fromkeys("abcde", (5,))}
    params, grads = (ag.convert(draw(shapes, seed), "numpy", dtype=dtype) for seed in (0, 1))
    opt = CLIPPED.bind(on_gpu(params))
    opt.step(on_gpu(grads))
    assert opt.execution.engine == "cuda"
    expected, state = CLIPPED.update(params, grads, CLIPPED.init(params))
    assert_close(opt.params, expected, rtol=1e-6 if dtype == "float32" else 2**-8)
    assert_close(opt.state, state)


def test_quantized_state_gets_the_very_codes_of_the_plain_calls():
    rule = optim.Clip(with_bits(optim.AdamW(lr=0.01), 4), value=1.0)
    opt, plain = (
        stepped(rule, "torch", "float64", device=GPU),
        stepped(rule, "numpy", "float64", compile=False),
    )
    assert opt.execution.engine == "cuda"
    assert_close([opt.params, opt.state], [plain.params, plain.state], rtol=1e-15)


def test_bfloat16_state_gets_the_very_bits_of_the_plain_calls():
    rule = optim.BFloat16State(optim.SGD(lr=0.125, momentum=0.5))
    opt, plain = (
        stepped(rule, "torch", "bfloat16", device=GPU),
        stepped(rule, "numpy", "bfloat16", compile=False),
    )
    assert opt.execution.engine == "cuda"
    assert_close([opt.params, opt.state], [plain.params, plain.state], rtol=0)


def test_a_clipped_step_on_200_tensors_is_five_launches_and_eight_passes():
    params, grads = (on_gpu(draw(dict.fromkeys(range(200), (8, 8)), seed)) for seed in (0, 1))
    opt, finite = CLIPPED.bind(params, donate=True), on_gpu(np.array(True))
    slots = [x[name] for x in opt.state["leaves"].values() for name in "mv"]
    addresses = [x.data_ptr() for x in (*params.values(), *grads.values(), *slots)]
    with counted() as counts:
        opt.step(grads, finite=finite)
    assert counts == {"launch": 5}
    assert traffic(addresses) == 8 * sum(x.nbytes for x in params.values())


def test_the_drop_in_follows_pytorchs_adamw_with_twelve_groups_in_as_many_launches():
    def optimizer(make, device):
        params = ag.convert(draw(dict.fromkeys(range(12), (7,)), 0), "torch", device=device)
        groups = [
            {"params": [p.requires_grad_()], "lr": 0.01 * (1 + at), "weight_decay": 0.1 * (at % 2)}
            for at, p in params.items()
        ]
        made = make(groups)
        return list(params.values()), made, torch.optim.lr_scheduler.ExponentialLR(made, 0.9)

    ours = optimizer(lambda x: agnostic_torch.Optimizer(x, CLIPPED), GPU)
    theirs = optimizer(torch.optim.AdamW, "cpu")
    for step in range(20):
        for params, made, schedule in (theirs, ours):
            for p, g in zip(
                params, draw(dict.fromkeys(range(12), (7,)), step).values(), strict=True
            ):
                p.grad = torch.tensor(g, device=p.device)
            if made is theirs[1]:
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            with counted() as counts:
                made.step()
                schedule.step()
        assert step == 0 or counts == {"launch": 5}
    assert_close(ours[0], theirs[0])


def test_neither_groups_nor_missing_gradients_make_more_kernels():
    def optimizer(count, make, device):
        params = ag.convert([np.ones(3, "float32")] * 2 * count, "torch", device=device)
        groups = [{"params": params[2 * at :][:2], "lr": 0.1 / (1 + at)} for at in range(count)]
        return [p.requires_grad_() for p in params], make(groups)

    ours, sources = partial(agnostic_torch.Optimizer, rule=optim.AdamW()), []
    for count in (3, 12):
        both = optimizer(count, ours, GPU), optimizer(count, torch.optim.AdamW, "cpu")
        for present in np.random.default_rng(0).random((12, 2 * count)) < 0.7:
            for params, made in both:
                for p, there in zip(params, present, strict=True):
                    p.grad = p.detach().sin() if there else None
                made.step()
        assert_close(both[0][0], both[1][0])
        sources.append(len(driver.SOURCES))
    assert sources[0] == sources[1]


@pytest.mark.parametrize("other", ["gpu:0", "cpu"])
@pytest.mark.parametrize("rule", [CLIPPED, optim.Lookahead(optim.LAMB(), k=2), optim.Adafactor()])
def test_parameters_on_two_devices_step_and_stay_there(rule, other):
    def apart(tree):
        places = {"w": GPU, "b": other, "scale": other}
        return {k: ag.convert(x, "torch", device=places[k]) for k, x in tree.items()}

    shapes = {"w": (4, 3), "b": (3,), "scale": ()}
    opt, reference = rule.bind(apart(draw(shapes, 0))), rule.bind(draw(shapes, 0), compile=False)
    for seed in range(1, 5):
        opt.step(apart(draw(shapes, seed)))
        reference.step(draw(shapes, seed))
        opt.load_state_dict(opt.state_dict())
    assert_close([opt.params, opt.state], [reference.params, reference.state])
    for name, p in apart(draw(shapes, 0)).items():
        own = [opt.params[name], *opt.state["leaves"][name].values()]
        assert {x.device for x in own} == {p.device}


def test_a_step_is_refused_while_a_cuda_graph_is_captured(monkeypatch):
    opt = stepped(CLIPPED, "torch", "float32", steps=1, device=GPU)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ag.OptimError, match="CUDA graph"):
        opt.step(opt.params)


def test_more_tensors_than_one_kernels_argument_holds():
    params, grads = (draw(dict.fromkeys(range(1000), (1,)), seed) for seed in (0, 1))
    opt, reference = CLIPPED.bind(on_gpu(params)), CLIPPED.bind(params)
    reference.step(grads)
    grads = on_gpu(grads)
    with counted() as counts:
        opt.step(grads)
    assert counts == {"launch": 7}
    assert_close(opt.params, reference.params)


def test_views_of_one_buffer_get_the_bits_of_aligned_tensors():
    values, grads = (on_gpu(draw({"w": (1003,)}, seed)) for seed in (0, 1))
    shifted = [torch.cat([x["w"][:1], x["w"]])[1:] for x in (values, grads)]
    aligned, other = CLIPPED.bind(values), CLIPPED.bind({"w": shifted[0]}, donate=True)
    aligned.step(grads)
    other.step({"w": shifted[1]})
    assert other.params["w"].data_ptr() % 16 == 4
    assert_close([other.params, other.state], [aligned.params, aligned.state], rtol=0)


def test_adamw_reads_and_writes_four_floats_at_a_time():
    with mock.patch.object(cuda.Gpu, "function", wraps=cuda.gpu(1).function) as function:
        optim.AdamW().bind(on_gpu(np.ones(4, "float32")))
    source = function.call_args.args[0]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=compute_90"])
    ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    accesses = re.findall(rb"(ld|st)\.global\.v4", ptx)
    assert accesses.count(b"ld") * 3 == accesses.count(b"st") * 4 > 0
    assert b".local" not in ptx


@pytest.mark.parametrize("device", [GPU, "cpu", "gpu:0"])
def test_a_flag_on_any_device_skips_the_step(device):
    opt = stepped(CLIPPED, "torch", "float32", steps=1, device=GPU)
    before = on_host([opt.params, opt.state["leaves"]])
    opt.step(on_gpu(before[0]), finite=ag.convert(np.array(False), "torch", device=device))
    assert_close([opt.params, opt.state["leaves"]], before, rtol=0)
    assert opt.state["shared"]["skipped"].item() == 1


def test_a_step_runs_on_the_current_stream_of_any_thread_and_leaves_its_context():
    def step_on_side_stream():
        with driver.on_stream(1, 0x100 + threading.get_ident() % 7 * 16):
            opt.step(on_gpu(grads))
            random.normal(random.key(0, "torch", device=GPU), 3)
        return driver.LIBCUDA.open_contexts()

    params, grads = (draw({"w": (5,)}, seed) for seed in (0, 1))
    opt, reference = CLIPPED.bind(on_gpu(params)), CLIPPED.bind(params)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(step_on_side_stream).result() == step_on_side_stream() == 0
    reference.step(grads), reference.step(grads)
    assert_close(opt.params, reference.params)


def test_a_new_setting_compiles_nothing():
    opt, reference = (
        stepped(CLIPPED, *x) for x in [("torch", "float32", 1, GPU), ("numpy", "float32", 1)]
    )
    compiled, grads = len(driver.SOURCES), ag.tree.map(np.ones_like, reference.params)
    for one, given in ((opt, on_gpu(grads)), (reference, grads)):
        one._binding.set_rule(optim.Clip(optim.AdamW(lr=0.3, betas=(0.5, 0.6)), global_norm=0.1))
        one.step(given)
    assert len(driver.SOURCES) == compiled
    assert_close([opt.params, opt.state], [reference.params, reference.state])


def test_an_interrupted_step_is_taken_whole(default_handler):
    assert check_steps(ag.get_backend("torch"), device=GPU).execution.engine == "cuda"
    assert driver.LIBCUDA.open_contexts() == 0


@pytest.mark.parametrize("device", [GPU, "mps"])
def test_without_kernels_the_drop_in_steps_by_foreach_and_resumes(device, monkeypatch):
    def run(device, stop):
        model = torch.nn.ParameterList(
            ag.convert(list(draw({0: (3, 4), 1: (4,)}, 0).values()), "torch", device=device)
        )
        optimizer = agnostic_torch.Optimizer(model.parameters(), CLIPPED)
        for step in range(4):
            for p in model:
                p.grad = p.detach().sin()
            optimizer.step()
            if step == stop:
                saved = ag.tree.map(
                    lambda x: x.cpu() if torch.is_tensor(x) else x, optimizer.state_dict()
                )
                optimizer = agnostic_torch.Optimizer(model.parameters(), CLIPPED)
                optimizer.load_state_dict(saved)
        assert {x.device for slots in optimizer.state.values() for x in slots.values()} == {
            p.device
        }
        return list(model), optimizer.execution.engine

    monkeypatch.setattr(_stepper, "gpu_of", lambda index: None)
    resumed, engine = run(device, stop=1)
    assert engine == "foreach"
    assert_close(resumed, run(device, stop=None)[0], rtol=0)
    assert_close(resumed, run("cpu", stop=None)[0])


def test_parameters_that_share_memory_are_not_fused_on_a_device_without_addresses():
    flat = torch.zeros(8, device="mps")
    apart, overlapping = (
        optim.SGD().bind([flat[:4], x], donate=True) for x in (flat[4:], flat[3:])
    )
    assert (apart.execution, overlapping.execution) == ("fused", "plain")


# Draws

DRAWS = {
    "bits": lambda key: random.bits(key, (3, 100)),
    "uniform": lambda key: random.uniform(key, (3, 100)),
    "uniform64": lambda key: random.uniform(key, (3, 100), "float64"),
    "randint": lambda key: random.randint(key, (3, 100), -5, 2**31),
    "bernoulli": lambda key: random.bernoulli(key, 0.3, (3, 100)),
    "fold": lambda key: random.fold(key, "name"),
    "fold an index": lambda key: random.fold(key, key[1]),
    "normal": lambda key: random.normal(key, (3, 100)),
    "truncated_normal": lambda key: random.truncated_normal(key, -1, 2.5, (3, 100)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_one_launch_with_numpys_numbers(name):
    key = random.key(2**63 + 5)
    strided = on_gpu(np.stack([key, key], axis=1))[:, 1]
    with counted() as counts:
        drawn = DRAWS[name](strided)
    assert counts == {"launch": 1} and drawn.device == strided.device
    assert_close(drawn, DRAWS[name](key), rtol=1e-6 if "normal" in name else 0)


def test_dropout_is_two_launches_and_another_rate_compiles_nothing():
    x, key = np.arange(300, dtype="float32"), random.key(0)
    given, sources = on_gpu([x, key]), set()
    for p in (0.1, 0.25, 1.0):
        with counted() as counts:
            dropped = ag.nn.dropout(given[0], p, key=given[1])
        assert counts == {"launch": 2}
        assert_close(dropped, ag.nn.dropout(x, p, key=key), rtol=0)
        sources.add(len(driver.SOURCES))
    assert len(sources) == 1


@pytest.mark.parametrize(("rows", "at_once"), [(range(2, 5), True), ([0, 3, 3], False)])
def test_a_share_of_a_batch_draws_its_rows_of_the_whole(rows, at_once):
    key = random.key(3, "torch", device=GPU)
    with counted() as counts, Window(rows, 7, [Draw((4, 1, 5), axis=1)]).opened():
        share = random.uniform(key, (4, 3, 5))
    assert (counts == {"launch": 1}) == at_once and counts["launch"] < 20
    assert_close(share, random.uniform(random.key(3), (4, 7, 5))[:, rows], rtol=0)


def test_draws_that_are_empty_compiled_mapped_or_without_kernels(monkeypatch):
    def noise(key):
        return random.uniform(random.fold(key, "noise", key[0]), 5)

    be, keys = ag.get_backend("torch"), np.arange(6, dtype="int32").reshape(3, 2)
    expected, keys = np.stack([noise(key) for key in keys]), on_gpu(keys)
    assert random.normal(keys[0], (0, 3)).shape == (0, 3)
    for fn in (be.compile(noise), torch.compile(noise, backend="aot_eager", fullgraph=True)):
        assert_close(torch.stack([fn(key) for key in keys]), expected, rtol=0)
    assert_close(be.vmap(noise)(keys), expected, rtol=0)
    monkeypatch.setattr(_cuda, "gpu_of", lambda index: None)
    assert_close(noise(keys[0]), expected[0], rtol=0)


def test_fake_tensors_draw_and_step_on_their_device():
    with FakeTensorMode(), counted() as counts:
        key = torch.zeros(2, dtype=torch.int32, device="cuda:1")
        drawn = [draw(key) for draw in DRAWS.values()]
        rule, p = optim.Clip(optim.AdamW(), global_norm=1.0), drawn[1]
        results = ag.tree.leaves([drawn, rule.update(p, p, rule.init(p))])
    assert {x.device for x in results} == {key.device} and not counts


# Shards, with a second rank that is made up and holds the same values


def with_twin(axes, params):
    axes._split, axes._device = {(0, 1): set(range(len(params)))}, params[0].device
    axes._groups = {(0, 1): SimpleNamespace(size=lambda: 2)}


def from_twin(rows, x, group):
    for row in rows:
        row.copy_(x)


def test_reductions_are_combined_between_the_launches():
    rule, rng = optim.Clip(optim.LAMB(0.1, eps=0.1), global_norm=1.0), np.random.default_rng(0)
    params, *grads = [[rng.normal(size=n).astype("float32") for n in (5, 70)] for _ in range(3)]
    reference = rule.bind([np.tile(x, 2) for x in params], compile=False)
    with (
        mock.patch.object(_stepper, "_sharded", lambda spec: True),
        mock.patch.object(_mesh_axes.MeshAxes, "__init__", with_twin),
        mock.patch.object(torch.distributed, "all_gather", from_twin),
    ):
        opt = rule.bind(on_gpu(params))
        for step in grads:
            opt.step(on_gpu(step))
            reference.step([np.tile(x, 2) for x in step])
    assert opt.execution.engine == "cuda"
    assert_close(opt.params, [x[: x.size // 2] for x in reference.params])
