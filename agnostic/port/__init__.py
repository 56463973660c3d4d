"""Moving a model or a run between frameworks. The calls that export them are the adapters'."""

from agnostic.port._checkpoints._safetensors import load_weights
from agnostic.port._diff._compare import diff
from agnostic.port._diff._result import Diff, Measure
from agnostic.port._graph._model import ExportReport, PortedModel, load_model
from agnostic.port._learner import export_run, import_run, rule_of, unpack

__all__ = [
    "Diff",
    "ExportReport",
    "Measure",
    "PortedModel",
    "diff",
    "export_run",
    "import_run",
    "load_model",
    "load_weights",
    "rule_of",
    "unpack",
]
