"""The CuPy adapter."""

from agnostic_cupy._backend import create_backend

__all__ = ["create_backend"]
