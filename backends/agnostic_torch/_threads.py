"""Running fused loops on PyTorch's own threads.

After a backward pass those threads spin for a while, waiting for more. A thread of ours would have
to wake, and then compete with one of them for its core.
"""

import ctypes
import os
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from agnostic.backend._internal import Commit, Tuning
from agnostic_torch._internals import LIBRARY
from agnostic_trace.fusion import HostEngine, HostLaunch

_LEAST_SHARED = 1 << 16
"""The fewest elements that are worth more than one thread."""
_PROCESS = os.getpid()


class TeamEngine(HostEngine):
    """Uses as many threads as `torch.get_num_threads()` says."""

    def tunings(self) -> list[Tuning]:
        self.threads = torch.get_num_threads()
        return super().tunings()

    def job(self, launches: Sequence[HostLaunch]) -> Commit:
        self.threads = torch.get_num_threads()
        # OpenMP waits for ever in a forked child, for threads that only its parent has.
        parallel = _open_mp() if os.getpid() == _PROCESS else None
        if parallel is None:
            return super().job(launches)
        for launch in launches:
            launch.job[0] = 0
        return partial(self._run_on, parallel, launches)

    def _run_on(self, parallel: Any, launches: Sequence[HostLaunch]) -> None:
        threads = self.threads if self.tuning is None else self.tuning.threads
        for launch in launches:
            if launch.elements < _LEAST_SHARED:
                launch.kernel(launch.job)
            else:
                parallel(launch.kernel, launch.job, threads, 0)


@cache
def _open_mp() -> Any:
    """The call that runs a function on each thread of PyTorch's team, or `None` if it has none."""
    try:
        parallel = ctypes.CDLL(LIBRARY).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel
