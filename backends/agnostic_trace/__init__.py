"""The recorder that adapters share: it records Array API calls, differentiates and compiles.

It serves the adapters that ship with it. Nothing in it or in its subpackages is public.
"""

from agnostic_trace._backend import TapeBackend

__all__ = ["TapeBackend"]
