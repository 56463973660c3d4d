"""MPI through mpi4py, for every backend. MPI has no timeouts, so every call is polled."""

from __future__ import annotations

import atexit
import os
import sys
import time

import numpy as np
from mpi4py import MPI

from agnostic.distributed._communicator import Communicator

_EAGER_SECONDS = 0.05
"""For this long a wait only yields its core. After that it sleeps between polls."""
_yield = getattr(os, "sched_yield", lambda: None)


class MpiCommunicator(Communicator):
    engine = "mpi"
    timeout: float

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.rank, self.world_size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
        atexit.register(self._leave)
        # A communicator of our own, so that our messages never meet the program's.
        self._world, request = MPI.COMM_WORLD.Idup()
        with self._calling("start", 0):
            self._wait(request)

    def sum_buffer(self, buffer: np.ndarray) -> None:
        self._wait(self._world.Iallreduce(MPI.IN_PLACE, buffer))

    def gather_buffer(self, own: np.ndarray, everyone: np.ndarray) -> None:
        self._wait(self._world.Iallgather(own, everyone))

    def broadcast_buffer(self, buffer: np.ndarray, root: int) -> None:
        self._wait(self._world.Ibcast(buffer, root))

    def send_buffer(self, buffer: np.ndarray, to: int) -> None:
        self._wait(self._world.Isend(buffer, to))

    def receive_buffer(self, buffer: np.ndarray, source: int | None) -> int:
        status = MPI.Status()
        self._wait(self._world.Irecv(buffer, MPI.ANY_SOURCE if source is None else source), status)
        return status.Get_source()

    def _wait(self, request: MPI.Request, status: MPI.Status | None = None) -> None:
        start = time.monotonic()
        while not request.Test(status):
            waited = time.monotonic() - start
            if waited > self.timeout:
                self._unfinished = request  # it holds the buffer, which MPI may still write to
                raise TimeoutError("No answer came.")
            if waited < _EAGER_SECONDS:
                _yield()
            else:
                time.sleep(5e-5)

    def _leave(self) -> None:
        """End the whole job after a failure. Finalizing would wait for ranks that wait for us."""
        if (self._failure or hasattr(sys, "last_value")) and not MPI.Is_finalized():
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(1.0)  # for the other ranks to print the same error
            MPI.COMM_WORLD.Abort(1)


def create_communicator(timeout: float) -> Communicator:
    return MpiCommunicator(timeout)
