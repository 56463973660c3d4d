"""The PyTorch adapter."""

from agnostic_torch._backend import TorchBackend as create_backend

__all__ = ["create_backend"]
