"""Moving a run between frameworks. Each adapter has its own `export_run` and `import_run`."""

from agnostic.port._diff._compare import diff
from agnostic.port._diff._result import Diff, Measure
from agnostic.port._learner import import_run, unpack

__all__ = ["Diff", "Measure", "diff", "import_run", "unpack"]
