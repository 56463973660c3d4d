"""The backend protocol, and the registry that finds an adapter from a name or an array."""

from agnostic.backend._memory import MemoryInfo
from agnostic.backend._protocol import Backend
from agnostic.backend._registry import array_namespace, available_backends, convert, get_backend

__all__ = [
    "Backend",
    "MemoryInfo",
    "array_namespace",
    "available_backends",
    "convert",
    "get_backend",
]
