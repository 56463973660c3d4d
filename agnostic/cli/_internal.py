"""What the project's other packages may use of this one. None of it is public."""

from agnostic.cli._main import run_reporting_errors
