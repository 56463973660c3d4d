"""The standard's ``linalg`` extension."""

# ruff: noqa: F401

from agnostic_tensorflow._namespace._linalg import (
    cholesky,
    cross,
    det,
    diagonal,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    inv,
    matrix_norm,
    matrix_power,
    matrix_rank,
    outer,
    pinv,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
    trace,
    vector_norm,
)
from agnostic_tensorflow._namespace._products import matmul, matrix_transpose, tensordot, vecdot
