"""The recorder that adapters share: it records Array API calls, differentiates and compiles."""

from agnostic_trace._backend import TapeBackend

__all__ = ["TapeBackend"]
