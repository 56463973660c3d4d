"""The standard's ``linalg`` extension."""

# ruff: noqa: F401

from agnostic_tensorflow._namespace._linalg import (
    cholesky,
    det,
    diagonal,
    eigh,
    inv,
    matrix_norm,
    outer,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
    trace,
    vector_norm,
)
from agnostic_tensorflow._namespace._products import matmul, matrix_transpose, tensordot, vecdot
