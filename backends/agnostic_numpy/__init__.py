"""The NumPy adapter."""

from agnostic_numpy._backend import NumPyBackend as create_backend

__all__ = ["create_backend"]
