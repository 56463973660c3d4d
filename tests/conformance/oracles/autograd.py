"""Derivatives by PyTorch, for the oracles of several areas."""

import torch

SOURCE = f"PyTorch {torch.__version__.partition('+')[0]}"


def derivatives(functions, inputs, order):
    """The values, the gradient of Σ (y + ½)², and the Hessian times the cosine of the inputs."""
    results = {"value": {}, "gradient": {}} | ({"hvp": {}} if order == 2 else {})
    for name, arrays in inputs.items():
        xs = [torch.tensor(x, requires_grad=True) for x in arrays]
        y = functions[name](*xs)
        grads = torch.autograd.grad(
            ((y + 0.5) ** 2).sum(), xs, create_graph=order == 2, materialize_grads=True
        )
        results["value"][name], results["gradient"][name] = y, list(grads)
        if order == 2:
            along = sum((g * x.detach().cos()).sum() for g, x in zip(grads, xs, strict=True))
            results["hvp"][name] = list(torch.autograd.grad(along, xs, materialize_grads=True))
    return [results]
