"""What keeps a run of the tests short. None of it changes a number that a test sees."""

import gc
import os
import shutil
import tempfile
from collections import Counter

import pytest

from support import HALF_WRITTEN

SLOWEST = [
    "conformance/test_suite.py",
    "devices/test_simulated.py",
    "devices/test_second_device.py",
    "export/test_transformers.py",
    "cli/test_real_data.py",
    "distributed/test_engines.py",
    "distributed/test_training.py",
]
"""Files of a few long tests. They start first, so that no worker is left with one at the end."""


NOT_QUICK = [
    *("adapters/", "distributed/", "hardware/", "port/", "release/", "surface/", "test_manual.py"),
    *("cli/test_real_data.py", "cli/test_resume.py", "conformance/test_suite.py"),
    *("conformance/test_traces.py", "optim/rules/test_natives.py", "train/test_battery_"),
    *("nn/test_functions.py", "trace/test_libraries.py", "train/test_models.py"),
    *("train/test_progress.py", "tree/test_pytrees.py", "export/", "devices/", "gpu_check/"),
    "keras_backends/",
]
"""What `make quick` leaves out: most of it drives a framework, or waits for other processes."""


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow files")


def pytest_ignore_collect(collection_path, config):
    starts = tuple(f"{config.rootpath / 'tests'}/{start}" for start in NOT_QUICK)
    return (config.getoption("quick") and str(collection_path).startswith(starts)) or None


def pytest_configure(config):
    """Workers, and the processes that tests start, inherit these variables."""
    # Threads that spin while they wait take the core that the other worker needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # With this set, each new process would compile the package's source again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        _share_compiled_programs(config)
    config.addinivalue_line("filterwarnings", f"ignore:{HALF_WRITTEN}")
    config.option.loadscopereorder = False  # xdist would undo the order given below
    gc.set_threshold(50_000)


def _share_compiled_programs(config):
    """JAX compiles each distinct program once in a run, and not once in each test and process."""
    folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="agnostic-jax-")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """For several workers: the slowest files, and then the others from most tests to fewest."""
    if not hasattr(config, "workerinput"):
        return
    first = [config.rootpath / "tests" / name for name in SLOWEST]
    counts = Counter(item.path for item in items)
    ranks = {x: (first.index(x) if x in first else len(first), -n, x) for x, n in counts.items()}
    items.sort(key=lambda item: ranks[item.path])


def pytest_collection_finish():
    """The frameworks are imported by now, and the collector need not walk them again."""
    gc.freeze()
