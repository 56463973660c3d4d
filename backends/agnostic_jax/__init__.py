"""The JAX adapter."""

from agnostic_jax._backend import JaxBackend as create_backend

__all__ = ["create_backend"]
