"""Moving a run between frameworks. Each adapter has its own `export_run` and `import_run`."""

from agnostic.port._learner import import_run, unpack

__all__ = ["import_run", "unpack"]
