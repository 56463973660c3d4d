"""The MLX adapter, written with public names alone. Get it with ``ag.get_backend("mlx")``."""

__all__: list[str] = []
