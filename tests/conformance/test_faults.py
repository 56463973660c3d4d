"""The suite can fail: each planted fault is caught, by a run that passes without it."""

import dataclasses

import numpy as np
import pytest

import agnostic as ag
from agnostic.backend import _transforms
from agnostic.distributed import _compressor
from agnostic.distributed._compressor import Compressor
from agnostic.nn import _activations, _pooling
from agnostic.optim import _codes
from agnostic.optim._rules import _adam
from agnostic.optim._settings import with_values
from agnostic.phase._cycle import Cycle
from agnostic.random import _keys
from agnostic.train import _loop, _steps
from agnostic.train._model import ModelState
from agnostic.vae import _network
from agnostic.vae._feed import Feed
from agnostic_conformance._runner import select

NUMPY = ag.get_backend("numpy")
FAULTS = {}


def fault(owner, name, case, dtype="float32", mode="eager"):
    """Declare a function that takes the real `owner.name` and its arguments, and gets it wrong."""

    def declare(wrong):
        FAULTS[wrong.__name__] = owner, name, wrong, case, dtype, mode
        return wrong

    return declare


@fault(ag.optim.Adam, "update_leaf", "rules/AdamW-torch")
def epsilon_in_the_wrong_place(real, rule, *args):
    return real(with_values(rule, like="keras"), *args)


@fault(ag.optim.Adam, "update_leaf", "rules/AdamW-optax")
def weight_decay_added_to_the_gradient(real, rule, *args):
    return real(with_values(rule, _decoupled=False), *args)


@fault(_adam, "bias_correction", "rules/Adam-usual")
def bias_correction_off_by_one_step(real, xp, beta, t):
    return real(xp, beta, t + 1)


@fault(_adam, "bias_correction", "rules/Adam-usual", "float64")
def beta_rounded_to_float32(real, xp, beta, t):
    return real(xp, float(np.float32(beta)), t)


@fault(ag.optim.schedules.Step, "_at", "rules/SGD-keras")
def frozen_learning_rate(real, schedule, xp, t, shared):
    return real(schedule, xp, 0 * t, shared)


@fault(ag.optim.schedules.Cosine, "_at", "schedules/optax")
def schedule_one_step_ahead(real, schedule, xp, t, shared):
    return real(schedule, xp, t + 1, shared)


@fault(ag.optim.Clip, "_guarded", "wrappers/clip-global")
def each_tensor_clipped_alone(real, rule, *args):
    return real(with_values(rule, global_norm=None, tensor_norm=rule.global_norm), *args)


@fault(ag.optim.Rule, "update", "wrappers/missing-gradient")
def none_taken_for_zero(real, rule, params, grads, state):
    zeroed = {name: 0 * params[name] if g is None else g for name, g in grads.items()}
    return real(rule, params, zeroed, state)


@fault(ag.optim.Rule, "update", "wrappers/accumulate")
def micro_batches_weighted_equally(real, *args, weight, last):
    return real(*args, last=last)


@fault(NUMPY, "fused_step", "rules/Lion-usual", mode="bound")
def step_silently_not_fused(real, spec):
    raise ag.BackendError("no kernel")


@fault(NUMPY, "differentiate", "gradients/network")
def dropped_gradient(real, fn, arrays):
    outputs, grads = real(fn, arrays)
    return outputs, [*grads[:-1], 0 * grads[-1]]


@fault(NUMPY, "differentiate", "gradients/products")
def transposed_gradient(real, fn, arrays):
    outputs, grads = real(fn, arrays)
    return outputs, [g.T if g.shape == (4, 4) else g for g in grads]


@fault(NUMPY, "stop_gradient", "gradients/promises")
def gradient_that_is_not_stopped(real, x):
    return x


@fault(_transforms, "hvp", "kinks/second-order", mode="compiled")
def no_curvature_at_zero(real, backend, fn, params, *args):
    found = real(backend, fn, params, *args)
    return ag.tree.map(lambda x, h: NUMPY.xp.where(x == 0, 0.0, h), params, found)


@fault(NUMPY.xp, "abs", "kinks/piecewise", mode="compiled")
def slope_of_one_at_zero(real, x):
    return NUMPY.xp.where(x >= 0, x, -x)


@fault(NUMPY.xp, "clip", "kinks/eager")
def gradient_halved_at_a_bound(real, x, min=-np.inf, max=np.inf):
    return NUMPY.xp.minimum(NUMPY.xp.maximum(x, min), max)


@fault(NUMPY.xp, "sort", "kinks/piecewise", mode="compiled")
def ties_reversed_in_a_descending_sort(real, x, axis, descending):
    return NUMPY.xp.flip(real(x, axis=axis), axis=axis) if descending else real(x, axis=axis)


@fault(NUMPY.xp, "std", "kinks/singular", mode="compiled")
def no_slope_for_equal_entries(real, x, axis):
    return NUMPY.xp.sqrt(NUMPY.xp.var(x, axis=axis))


@fault(NUMPY.xp.linalg, "vector_norm", "kinks/norms", mode="compiled")
def no_slope_for_a_zero_vector(real, x, axis, ord):
    xp = NUMPY.xp
    return xp.sqrt(xp.sum(x * x, axis=axis)) if ord == 2 else real(x, axis=axis, ord=ord)


@fault(_transforms, "hvp", "special/sparse")
def second_derivative_halved(real, *args):
    return ag.tree.map(lambda x: x / 2, real(*args))


@fault(NUMPY, "place", "namespace/unary")
def silent_cast_to_half_precision(real, array, *args, **options):
    return real(array.astype("float16").astype(array.dtype), *args, **options)


@fault(NUMPY.xp, "matmul", "namespace/products", "float64")
def float64_computed_in_float32(real, a, b):
    return real(np.float32(a), np.float32(b)).astype(a.dtype)


@fault(NUMPY.xp, "mean", "namespace/reductions")
def result_widened_to_float64(real, x, **options):
    return real(x, **options).astype("float64")


@fault(NUMPY.xp, "round", "namespace/rounding")
def halves_rounded_up(real, x):
    return np.floor(x + 0.5)


@fault(NUMPY, "trace", "gradients/network", mode="compiled")
def arguments_frozen_into_the_trace(real, fn, arrays):
    results = fn(arrays)
    return lambda arrays: results


@fault(NUMPY, "trace", "gradients/branching", mode="compiled")
def branch_on_a_traced_value(real, fn, arrays):
    return fn


@fault(_keys, "top_bits", "random/known-answers")
def signed_shift_in_threefry(real, words, count):
    return words >> (32 - count)


@fault(_keys, "_digest", "random/fold")
def changed_random_stream(real, kind, data):
    return real(kind, data + b"\0")


@fault(NUMPY.primitives, "scatter_add", "special/sparse")
def repeated_indices_overwritten(real, values, indices, size):
    last = [i not in indices[at + 1 :] for at, i in enumerate(indices)]
    return real(values * np.array(last, values.dtype)[:, None], indices, size)


@fault(NUMPY.primitives, "lgamma", "vae/poisson")
def rough_lgamma(real, x):
    return (x - 0.5) * NUMPY.xp.log(x) - x + 0.9189385 + 1 / (12 * x)


@fault(_activations, "_softmax", "nn/primitives", mode="compiled")
def softmax_along_the_other_axis(real, backend, x, axis):
    return real(backend, x, 1 - axis)


@fault(_pooling, "_first_maxima", "nn/twins", mode="compiled")
def tied_maxima_share_the_gradient(real, backend, x, positions, windows):
    for axis in reversed(range(2, x.ndim)):
        x = backend.xp.max(windows(x, axis - 2), axis=axis)
    return x, positions


@fault(_codes, "_noise", "quantized/8-bits")
def same_rounding_noise_at_every_step(real, step, count):
    return real(0 * step + 1, count)


@fault(Compressor, "_entry", "distributed/topk")
def largest_entries_dropped(real, compressor, at, target, exponent):
    return real(compressor, at, np.where(abs(target) > np.median(abs(target)), 0, target), exponent)


@fault(Compressor, "start_shape", "distributed/powersgd-full-rank")
def nothing_compressed(real, compressor, at):
    return None


@fault(Compressor, "remember", "distributed/powersgd-full-rank")
def no_error_feedback(real, *args):
    return None


@fault(_compressor, "next_start", "distributed/powersgd-full-rank")
def no_warm_start(real, q, old):
    return old


@fault(_loop, "_pass_keys", "learner/fit", mode="compiled")
def same_noise_in_every_epoch(real, key, level, epoch):
    return [real(key, level, epoch)[0], real(key, level, 0)[1]]


@fault(_loop, "_pass_keys", "learner/fit", mode="compiled")
def same_order_in_every_epoch(real, key, level, epoch):
    return [real(key, level, 0)[0], real(key, level, epoch)[1]]


@fault(_steps.LossStep, "step", "learner/fit", mode="compiled")
def buffers_never_updated(real, *args):
    return real(*args)._replace(buffers=None)


@fault(_steps.LossStep, "step", "learner/resume")
def rows_counted_for_tokens(real, *args):
    return real(*args)._replace(weight=None)


@fault(ModelState, "adopt", "learner/resume")
def optimizer_state_not_resumed(real, model, leaves, structure):
    saved = structure.unflatten(leaves)._replace(opt_state=model.state().opt_state)
    return real(model, *ag.tree.flatten(saved))


@fault(ModelState, "adopt", "learner/carry", mode="compiled")
def buffers_not_resumed(real, model, leaves, structure):
    saved = structure.unflatten(leaves)._replace(buffers=model.state().buffers)
    return real(model, *ag.tree.flatten(saved))


@fault(ag.train.Learner, "fit", "learner/resume")
def run_started_over(real, learner, *args, **options):
    learner._loop.checkpoints = None
    return real(learner, *args, **options | {"resume": False})


@fault(ag.snapshot, "save", "snapshots/round-trip-float32")
def transposed_tensor_saved_in_memory_order(real, path, tree):
    return real(path, {**tree, "transposed": tree["transposed"].ravel("K").reshape(4, 3)})


@fault(ag.optim.StatefulOptimizer, "load_state_dict", "snapshots/resume")
def schedule_restarted_on_resume(real, opt, state):
    return real(opt, {**state, "shared": {"count": 0 * state["shared"]["count"]}})


@fault(NUMPY, "to_numpy", "devices/transfers")
def host_copy_that_shares_memory(real, x):
    return x


@fault(NUMPY, "device_of", "devices/placement")
def result_on_another_device(real, x):
    return "gpu:0" if x.ndim == 2 else real(x)


@fault(NUMPY, "memory_info", "devices/memory")
def memory_in_kilobytes(real, device):
    return dataclasses.replace(real(device), used=real(device).used // 1024)


@fault(Cycle, "planned", "phases/mean")
def correction_one_step_late(real, cycle, config):
    return real(cycle, dataclasses.replace(config, correct_every=config.correct_every + 1))


@fault(_network, "smooth_topics", "vae/train_mixed")
def topics_not_smoothed(real, log_z, alpha):
    return log_z


@fault(Feed, "in_order", "vae/level_llik")
def padding_rows_scored(real, feed, place, size):
    return ((batch, size) for batch, _ in real(feed, place, size))


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_caught(fault, monkeypatch):
    owner, name, wrong, case, dtype, mode = FAULTS[fault]
    (run,) = select([case], dtype=dtype, mode=mode)
    assert run.on(NUMPY).status == "passed"

    is_table = isinstance(owner, dict)
    real = owner[name] if is_table else getattr(owner, name)
    plant = monkeypatch.setitem if is_table else monkeypatch.setattr
    plant(owner, name, lambda *args, **options: wrong(real, *args, **options))
    result = run.on(NUMPY)
    assert result.status == "failed"
    assert not result.traceback, "the fault must be found, and not crash the case"
