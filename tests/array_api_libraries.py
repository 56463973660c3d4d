"""Calls of array-api-extra and SciPy, and their gradients on the recorder beside PyTorch's.

SciPy reads SCIPY_ARRAY_API at its import, so its calls run with this file as a program. That prints
how each one fares, eagerly and compiled.
"""

import importlib
import os

import array_api_compat
import array_api_extra
import numpy as np
import scipy
import torch

import agnostic as ag

EXTRA = """
angle(x); apply_where(x > 0.5, (x, y), lambda a, b: a * b, lambda a, b: a - b)
apply_where(x > 0.5, x, xp.log, fill_value=0.0); argpartition(v, 2)[2]
at(x * 1)[0].set(y[1, :]); at(x * 1)[:, 1:3].add(2.0); at(x, 1).multiply(y[0, :], copy=True)
at(x * 1)[x > 0.5].set(0.0); at(x * 1)[x > 0.5].subtract(1.0); at(xp.zeros_like(x))[0].set(v)
at(x, 1).divide(2.0, copy=True); at(x, 1).power(2, copy=True)
at(x, 1).min(v, copy=True); at(x, 1).max(v, copy=True)
atleast_nd(x, ndim=4); cov(x); create_diagonal(x, offset=1); deg2rad(x); rad2deg(x)
expand_dims(x, axis=(0, 2)); isclose(x, y, rtol=0.3); isin(x, v); kron(x, y)
lazy_apply(xp.sin, x); nan_to_num(holed); nanmax(holed, axis=1); nanmin(holed, axis=1)
nanmean(holed, axis=0); nansum(holed, axis=0); nunique(x); one_hot(xp.argmax(x, axis=1), 5)
pad(x, 1); pad(x, ((1, 0), (0, 2)), constant_values=3.0); partition(v, 2)[2]
searchsorted(xp.sort(x), y); setdiff1d(n, n + 1); sinc(x); union1d(n, n + 1)
unravel_index(xp.argmax(x), x.shape); x[diag_indices(3, xp=xp)]
x[tril_indices(3, xp=xp)]; x[triu_indices(3, xp=xp)]
"""
SCIPY = """
special.logsumexp(x); special.logsumexp(x, axis=1, b=y, keepdims=True)
special.softmax(x, axis=1); special.log_softmax(x, axis=0); special.erf(x)
special.logsumexp(x, axis=0, b=y - 0.5, return_sign=True); special.expit(x); special.xlogy(x, y)
special.gammaln(x); special.rel_entr(x, y); special.ndtr(x)
stats.moment(x, 3, axis=1); stats.skew(x, axis=1); stats.kurtosis(x, axis=1); stats.gmean(x)
stats.hmean(x); stats.pmean(x, 2); stats.variation(x); stats.sem(x); stats.zscore(x)
stats.gzscore(x); stats.zmap(x, y); stats.gstd(x); stats.tmean(x, (0.3, 0.9)); stats.tvar(v)
stats.tstd(v); stats.tmin(x); stats.tmax(x); stats.describe(x)[2:]; stats.kstat(v, 3)
stats.entropy(x); stats.entropy(x, y); stats.circmean(x); stats.circvar(x); stats.circstd(x)
stats.quantile(x, 0.3, axis=1); stats.iqr(x); stats.median_abs_deviation(x)
stats.differential_entropy(xp.reshape(x, (-1,))); stats.boxcox_llf(0.5, v); stats.trim_mean(v, 0.2)
stats.directional_stats(x).mean_direction; stats.ttest_1samp(x, 0.5).statistic
stats.pearsonr(x, y, axis=1).statistic
integrate.trapezoid(x); integrate.cumulative_trapezoid(x, initial=0); integrate.simpson(x)
integrate.cumulative_simpson(x); integrate.romb(x); cluster.vq.whiten(x)
fft.fftshift(x); fft.rfft(x); fft.dct(x); signal.detrend(x); signal.convolve(v, v)
ndimage.gaussian_filter(x, 1.0); linalg.block_diag(x, y)
spatial.transform.Rotation.from_rotvec(x[:, :3]).as_matrix()
spatial.transform.Rotation.from_quat(x[:, :4]).apply(y[:, :3])
"""


def calls(text):
    return [call for line in text.strip().splitlines() for call in line.split("; ")]


def loss_of(call):
    def loss(arrays):
        x, y = arrays
        xp = array_api_compat.array_namespace(x)
        names = {"xp": xp, "x": x, "y": y, "v": y[0, :] * x[1, :]}
        names["holed"] = xp.where(y > 0.7, xp.nan, x)
        names["n"] = xp.astype(x * 9, xp.int64)
        package = call.partition(".")[0]
        if package in scipy.submodules:
            names[package] = importlib.import_module(f"scipy.{package}")
        result, total = eval(call, vars(array_api_extra) | names), xp.sum(x * y)
        for part in result if isinstance(result, tuple) else [result]:
            flat = xp.astype(xp.reshape(xp.asarray(part), (-1,)), x.dtype)
            total = total + xp.sum(xp.sin(flat + xp.arange(flat.shape[0], dtype=x.dtype)))
        return total

    return loss


def by_torch(loss, arrays):
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):  # against writes
        value = loss(leaves)
    return [value.item(), *torch.autograd.grad(value, leaves)]


def outcome(call, compiled):
    """Whether the value and the gradients are "right", "wrong" or "refused"."""
    be, loss = ag.get_backend("numpy"), loss_of(call)
    others, arrays = np.random.default_rng(0).uniform(0.2, 0.8, (2, 2, 3, 5))
    run = be.compile(be.value_and_grad(loss)) if compiled else be.value_and_grad(loss)
    try:
        run(list(others))  # so that a frozen value shows
        value, grads = run(list(arrays))
    except ag.BackendError:
        return "refused"
    pairs = zip([value, *grads], by_torch(loss, arrays), strict=True)
    return "right" if all(np.allclose(a, b, 1e-9, 1e-9) for a, b in pairs) else "wrong"


if __name__ == "__main__":
    os.environ["SCIPY_ARRAY_API"] = "1"
    torch.set_default_dtype(torch.float64)
    for call in calls(SCIPY):
        print(call, outcome(call, False), outcome(call, True), sep="\t")
