"""Where the benchmarks find the real data sets, which are not part of the project."""

import os
from pathlib import Path

DATA = Path(os.environ.get("AGNOSTIC_DATA", Path(__file__).parents[3] / "shared" / "data"))
