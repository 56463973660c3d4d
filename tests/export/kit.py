"""Comparing a ported model with its source, in ways that owe nothing to the export's own check."""

import tempfile

import numpy as np

import agnostic as ag


def reloaded(model, backend="numpy"):
    """`model`, after a trip through a file."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.safetensors")
        return ag.port.load_model(f"{folder}/model.safetensors", backend)


def arrays(tree):
    """The arrays of a tree by path, as NumPy's."""
    found = {path: x for path, x in ag.tree.to_paths(tree).items() if hasattr(x, "shape")}
    return {path: ag.get_backend(x).to_numpy(x) for path, x in found.items()}


def gap(ours, theirs, *, together=False):
    """The largest difference between two trees, over each array's largest entry.

    With `together` it is over the largest of all, since some gradients are nothing but rounding.
    """
    ours, theirs = arrays(ours), arrays(theirs)
    assert ours.keys() == theirs.keys()
    differences, scales = [0.0], [1.0e-30]
    for path, y in theirs.items():
        assert ours[path].shape == y.shape, path
        x, y = ours[path].astype(np.float64), y.astype(np.float64)
        usual = np.abs(y) < 1e30
        np.testing.assert_allclose(x[~usual], y[~usual], rtol=1e-6, err_msg=path)
        differences.append(np.abs(x[usual] - y[usual]).max(initial=0))
        scales.append(np.abs(y[usual]).max(initial=1e-30))
    return float(np.max(np.divide(differences, max(scales) if together else scales)))


def weighed(outputs):
    """A fixed random sum of the floating-point outputs, on their own backend."""
    rng, total = np.random.default_rng(1), 0.0
    for _, x in sorted(ag.tree.to_paths(outputs).items(), key=lambda item: item[0]):
        if "float" in str(getattr(x, "dtype", "")):
            be = ag.get_backend(x)
            weights = be.asarray(rng.standard_normal(tuple(x.shape)), x.dtype)
            total = total + be.xp.sum(be.xp.where(be.xp.abs(x) < 1e30, x, 0.0) * weights)
    return total


def results(model, args=(), kwargs=None, *, train=False, compiled=False):
    """The outputs, the new buffers and the gradients of `weighed`, for a ported model."""
    be = ag.get_backend((model.params, model.buffers))

    def loss(params, args, kwargs):
        key = ag.random.key(0, be)
        outputs, buffers = model.apply(params, model.buffers, args, kwargs, train=train, key=key)
        return weighed(outputs), (outputs, buffers)

    gradient = be.value_and_grad(loss, has_aux=True)
    gradient = be.compile(gradient) if compiled else gradient
    (_, (outputs, buffers)), grads = gradient(model.params, *ag.convert((args, kwargs), be))
    return outputs, buffers, grads


def torch_results(module, args=(), kwargs=None):
    """The same from PyTorch itself, in the mode that `module` is in."""
    import torch

    def plain(x):
        if hasattr(x, "items"):
            return {key: plain(item) for key, item in x.items()}
        return tuple(map(plain, x)) if isinstance(x, tuple | list) else x

    params = {name: x for name, x in module.named_parameters() if x.requires_grad}
    outputs = plain(module(*args, **(kwargs or {})))
    grads = torch.autograd.grad(weighed(outputs), params, materialize_grads=True)
    return outputs, dict(module.named_buffers()), dict(grads)


def torch_gaps(model, expected, args=(), kwargs=None, **options):
    """How far the outputs and buffers, and the gradients, are from those of `torch_results`."""
    outputs, buffers, grads = results(model, args, kwargs, **options)
    buffers = {name: buffers[name] for name in expected[1]}
    # A running mean may be all rounding, so the buffers are measured together.
    forward = max(gap(outputs, expected[0]), gap(buffers, expected[1], together=True))
    return forward, gap(grads, expected[2], together=True)
