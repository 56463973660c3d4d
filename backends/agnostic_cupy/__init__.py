"""The CuPy adapter, which ``ag.get_backend("cupy")`` loads. It has no calls of its own."""

__all__: list[str] = []
