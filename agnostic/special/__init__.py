"""Special functions and products, for arrays of any backend and differentiable twice."""

from agnostic.special._einsum import einsum
from agnostic.special._elementwise import log_softmax, logsumexp, sigmoid, softmax, softplus
from agnostic.special._erf import erf, erfc
from agnostic.special._gamma import digamma, lgamma
from agnostic.special._sparse import sampled_matmul, scatter_add, sparse_matmul
from agnostic.special._top_k import top_k

__all__ = [
    "digamma",
    "einsum",
    "erf",
    "erfc",
    "lgamma",
    "log_softmax",
    "logsumexp",
    "sampled_matmul",
    "scatter_add",
    "sigmoid",
    "softmax",
    "softplus",
    "sparse_matmul",
    "top_k",
]
