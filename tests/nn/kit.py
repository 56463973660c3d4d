"""Running drawn calls of `ag.nn` on a backend, and comparing them with PyTorch in float64."""

import warnings
import zlib
from contextlib import nullcontext
from functools import cache, cached_property, partial

import ml_dtypes
import numpy as np
import torch

import agnostic as ag
from agnostic.backend._internal import FLOATING, device_near, dtype_name, numpy_dtype
from nn.draws import DEFAULT, DRAWERS, Source
from nn.references import reference

TOLERANCES = {"float64": 1e-9, "float32": 1e-5, "float16": 3e-3, "bfloat16": 2.4e-2}
CONSTANTS = {"running_mean", "running_var", "pos_weight"}
WEIGHTED = {"cross_entropy", "nll_loss", "binary_cross_entropy_with_logits"}
"""PyTorch has no gradient in `CONSTANTS`, nor in the `weight` of these."""
KINKED = {"elu", "selu", "celu", "prelu", "softplus", "hardswish", "huber_loss", "smooth_l1_loss"}
"""At their kinks, PyTorch's second derivative takes either side, whichever its first one took."""


class Call:
    """Arguments, drawn unless `given`. Derivatives up to `order` are taken in `params`."""

    def __init__(self, name, seed, dtype="float64", order=1, given=None):
        self.name, self.seed, self.dtype = name, seed, dtype
        self.source = Source([zlib.crc32(name.encode()), seed])
        arguments = given or DRAWERS[name](self.source)
        self.arguments = {k: x for k, x in arguments.items() if x is not DEFAULT}
        self.leaves = ag.tree.to_paths(self.arguments)
        arrays = {k: self.stored(x) for k, x in self.leaves.items() if isinstance(x, np.ndarray)}
        constants = CONSTANTS | ({"weight"} if name in WEIGHTED else set())
        free = [k for k, x in arrays.items() if x.dtype.name in FLOATING and k not in constants]
        if free and not given and self.source.chance(0.3):
            free = [k for k in free if self.source.chance()] or free[-1:]
        self.order = min(order, 1 if self.source.tied and name in KINKED else 2) if free else 0
        self.traceable = name != "one_hot" or "num_classes" in self.arguments
        self.params = {k: arrays.pop(k) for k in free}
        self.fixed = arrays

    def stored(self, x):
        """`x` in the call's dtype, and at times with its axes reversed in memory."""
        dtype = numpy_dtype(self.dtype) if x.dtype.kind == "f" else x.dtype
        return x.astype(dtype, order=self.source.pick("C", "C", "C", "F"))

    def __repr__(self):
        def brief(x):
            return f"{x.dtype.kind}{list(x.shape)}" if isinstance(x, np.ndarray) else x

        arguments = ag.tree.map(brief, self.arguments)
        return f"Call({self.name!r}, {self.seed}, {self.dtype!r}, {self.order}): {arguments}"

    def apply(self, function, params, fixed):
        """The arrays that `function` returns, in a list."""
        leaves = self.leaves | params | fixed
        given = ag.tree.flatten(self.arguments)[1].unflatten(list(leaves.values()))
        result = function(*[given.pop(name) for name in "qkv" if name in given], **given)
        return [y for y in ag.tree.flatten(result)[0] if y is not None]

    def run(self, params, fixed):
        return self.apply(getattr(ag.nn, self.name), params, fixed)

    def differentiable(self, values):
        return values if self.name in ("lstm", "gru") else values[:1]

    def by_pytorch(self, dtype, order):
        def tensor(x):
            kind = dtype if x.dtype.name in FLOATING else torch.int64
            return torch.tensor(x.astype("float64", order="C")).to(kind)

        params = {k: tensor(x).requires_grad_() for k, x in self.params.items()}
        fixed = {
            k: torch.tensor(x) if k == "key" or x.dtype == bool else tensor(x)
            for k, x in self.fixed.items()
        }
        with warnings.catch_warnings(action="ignore"):
            values = self.apply(reference(self.name), params, fixed)
        results = {"value": values}
        # Some of PyTorch's derivatives fail on an empty batch, where all of them are zero.
        scalar = loss(torch, [y for y in self.differentiable(values) if y.numel()])
        for what in ["gradient", "hvp"][:order]:
            results[what] = dict(zip(params, gradient(scalar, params.values()), strict=True))
            scalar = sum((g * pattern(torch, g)).sum() for g in results[what].values())
        return on_host(results)

    @cached_property
    def refusal(self):
        """What PyTorch has against the arguments, if anything."""
        try:
            self.by_pytorch(torch.float64, 0)
        except (RuntimeError, ValueError, IndexError) as error:
            return str(error)

    @cached_property
    def expected(self):
        return self.by_pytorch(torch.float64, self.order)

    @cached_property
    def rounded(self):
        """PyTorch's results in float32, whose error shows how ill-conditioned the draw is."""
        return self.by_pytorch(torch.float32, self.order)

    def check(self, found, what):
        """Compare the results of one kind: "value", "gradient" or "hvp"."""
        expected = {k: x for k, x in self.expected.items() if k.startswith(what)}
        inputs = ag.tree.to_paths({what: self.params})
        found = on_host({what: found})
        assert found.keys() == expected.keys(), self
        for path, wanted in expected.items():
            got, where = found[path], f"{path} of {self}"
            assert got.shape == wanted.shape, where
            if wanted.dtype.kind == "i":
                assert got.dtype.kind == "i" and np.array_equal(got, wanted), where
                continue
            assert got.dtype.name == self.dtype, where
            known = np.full(wanted.shape, True)
            if what != "value":  # There is no derivative at NaN, nor where PyTorch finds none.
                known = (abs(wanted) < ml_dtypes.finfo(got.dtype).max) & ~np.isnan(inputs[path])
            got, wanted = got.astype("float64")[known], wanted[known]
            tolerance = TOLERANCES[self.dtype] * (1 if what == "value" else 3)
            margin = tolerance * largest(wanted, 1)
            if not np.allclose(got, wanted, tolerance, margin, equal_nan=True):
                with np.errstate(invalid="ignore"):
                    margin += self.magnification * largest(self.rounded[path][known] - wanted)
                np.testing.assert_allclose(got, wanted, tolerance, margin, err_msg=where)

    @property
    def magnification(self):
        """How many times PyTorch's own error in float32 is allowed besides the tolerance."""
        return 1e-7 if self.dtype == "float64" else 10


def largest(x, least=0):
    return np.abs(x[np.isfinite(x)]).max(initial=least)


def on_host(tree):
    return {k: ag.get_backend(x).to_numpy(x) for k, x in ag.tree.to_paths(tree).items()}


def gradient(scalar, inputs):
    if not getattr(scalar, "requires_grad", False):
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(scalar, list(inputs), create_graph=True, materialize_grads=True)


@cache
def wave(shape):
    """Eighths from -1 to 1, which every dtype holds, in no regular order."""
    return np.asarray(np.random.default_rng(0).integers(-8, 9, shape) / 8)


def pattern(xp, like):
    return xp.asarray(wave(tuple(like.shape)).copy(), dtype=like.dtype, device=device_near(like))


def loss(xp, values):
    """A function of the finite values with two derivatives, both small enough for float16."""
    total = 0
    for y in values:
        if dtype_name(y.dtype) in ("float16", "bfloat16"):
            y = xp.astype(y, xp.float32)
        y = xp.where(xp.isfinite(y), y, xp.zeros_like(y))
        total = total + xp.sum(y * pattern(xp, y) + xp.sqrt(1 + y * y / 16))
    return total


def placed(be, arrays, device=None):
    """Copies on `be`, which keep their strides where it has any."""
    options = {"copy": False} if device is None else {"device": device}
    return ag.tree.map(lambda x: be.asarray(x.copy("K"), **options), arrays)


def stacked(be, call, arrays):
    """Axes and arrays for `vmap`. Some arrays become the second of two examples."""
    axes, pairs, paths = {}, dict(arrays), list(arrays)
    for path, x in arrays.items():
        axes[path] = 0 if path == paths[call.seed % len(paths)] or call.source.chance() else None
        if axes[path] == 0:
            x = be.wrap(x)
            floating = dtype_name(x.dtype) in FLOATING
            pairs[path] = be.xp.stack([x / 2 if floating else be.xp.flip(x) if x.ndim else x, x])
    return axes, pairs


def mapped(be, call, fn):
    def run(params, fixed):
        axes, arrays = stacked(be, call, params | fixed)

        def one(arrays):
            return fn({k: arrays[k] for k in params}, {k: arrays[k] for k in fixed})

        return ag.tree.map(lambda y: y[1, ...], be.vmap(one, (axes,))(arrays))

    return run


def scanned(be, call, fn):
    def run(*args):
        _, ys = be.scan(lambda carry, _: (carry, fn(*args)), (), be.xp.arange(2))
        return [y[1, ...] for y in ys]

    return run


def branched(be, call, fn):
    def run(params, fixed):
        taken = be.xp.count_nonzero(be.wrap(next(iter((params | fixed).values())))) >= 0
        return be.cond(taken, fn, lambda *args: [y + y for y in fn(*args)], params, fixed)

    return run


INSIDE = {
    "vmap": mapped,
    "scan": scanned,
    "cond": branched,
    "checkpoint": lambda be, call, fn: be.checkpoint(fn),
}
"""Transforms that stand between a gradient and a call, and leave its results as they are."""


def results_of(be, call, within, params, fixed):
    if within == "per-example":
        return mapped(be, call, partial(results_of, be, call, None))(params, fixed)
    evaluate = INSIDE[within](be, call, call.run) if within else call.run

    def objective(params, fixed):
        values = evaluate(params, fixed)
        return loss(be.xp, call.differentiable(values)), values

    if not call.order:
        return {"value": evaluate(params, fixed)}
    (_, values), grads = be.value_and_grad(objective, has_aux=True)(params, fixed)
    results = {"value": values, "gradient": grads}
    if call.order == 2:
        vector = {k: pattern(be.xp, be.wrap(x)) for k, x in params.items()}
        results["hvp"] = be.hvp(lambda *args: objective(*args)[0], params, vector, fixed)
    return results


def compare(be, calls, compiled=False, within=None, device=None):
    """Run `calls` as one function, so that they share a compilation, and check every result."""

    def run(arrays):
        return [results_of(be, x, within, *own) for x, own in zip(calls, arrays, strict=True)]

    given = [(call.params, call.fixed) for call in calls]
    finite = all(np.isfinite(x).all() for call in calls for x in call.expected.values())
    wide = be.allow_float64() if any(x.dtype == "float64" for x in calls) else nullcontext()
    with wide, np.errstate(all=None if finite and not within else "ignore"):
        try:
            if compiled:  # It is traced on other values, of which none may stay.
                run = be.compile(run)
                with np.errstate(all="ignore"):
                    run(placed(be, ag.tree.map(lambda x: np.asarray(np.flip(x)), given), device))
            found = run(arrays := placed(be, given, device))
        except Exception as error:
            error.add_note("\n".join(map(repr, calls)))
            raise
        for call, results in zip(calls, found, strict=True):
            for what, tree in results.items():
                call.check(tree, what)
        for path, x in on_host(arrays).items():
            assert np.array_equal(x, ag.tree.to_paths(given)[path], equal_nan=True), calls
