"""Parsing the command line, and turning errors into messages."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence

from agnostic import __version__
from agnostic.errors import AgnosticError

_COMMANDS = ("snapshot",)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the ``agnostic`` command and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="agnostic", description="Training that runs on NumPy, PyTorch, JAX, TensorFlow, CuPy."
    )
    parser.add_argument("--version", action="version", version=f"agnostic {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        importlib.import_module(f"agnostic.cli._{name}").register(commands)
    args = parser.parse_args(argv)
    return run_reporting_errors(parser.prog, lambda: args.run(args))


def run_reporting_errors(program: str, run: Callable[[], int]) -> int:
    """The exit status of `run`. Bad input gives one paragraph on stderr and no traceback."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow's start-up notices
    try:
        return run()
    except BrokenPipeError:  # as under `| head`; stop Python's last flush from complaining too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (AgnosticError, OSError, MemoryError) as error:
        print(f"{program}: {str(error) or 'Out of memory.'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"{program}: Interrupted.", file=sys.stderr)
        return 130
