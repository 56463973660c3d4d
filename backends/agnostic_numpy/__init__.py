"""The NumPy adapter, which ``ag.get_backend("numpy")`` loads. It has no calls of its own."""

__all__: list[str] = []
