"""Special functions and sparse products, for arrays of any backend and differentiable twice."""

from agnostic.special._elementwise import lgamma, log_softmax, logsumexp, sigmoid, softmax, softplus
from agnostic.special._sparse import sampled_matmul, scatter_add, sparse_matmul

__all__ = [
    "lgamma",
    "log_softmax",
    "logsumexp",
    "sampled_matmul",
    "scatter_add",
    "sigmoid",
    "softmax",
    "softplus",
    "sparse_matmul",
]
