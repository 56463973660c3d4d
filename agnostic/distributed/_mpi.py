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
_MESSAGE, _FAREWELL = 0, 1
_yield = getattr(os, "sched_yield", lambda: None)


class MpiCommunicator(Communicator):
    engine = "mpi"
    timeout: float

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.rank, self.world_size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
        self._collectives = 0
        # A communicator of our own, so that our messages never meet the program's.
        self._world, request = MPI.COMM_WORLD.Idup()
        self._farewell: int | None = None
        self._previous: int | None = None
        atexit.register(self._leave)
        with self._calling("start", 0):
            self._wait(request)
        self._previous = (self.rank - 1) % self.world_size

    def sum_buffer(self, buffer: np.ndarray) -> None:
        self._collective(self._world.Iallreduce(MPI.IN_PLACE, buffer))

    def gather_buffer(self, own: np.ndarray, everyone: np.ndarray) -> None:
        self._collective(self._world.Iallgather(own, everyone))

    def broadcast_buffer(self, buffer: np.ndarray, root: int) -> None:
        self._collective(self._world.Ibcast(buffer, root))

    def send_buffer(self, buffer: np.ndarray, to: int) -> None:
        self._wait(self._world.Isend(buffer, to, _MESSAGE))

    def receive_buffer(self, buffer: np.ndarray, source: int | None) -> int:
        status = MPI.Status()
        sender = MPI.ANY_SOURCE if source is None else source
        self._wait(self._world.Irecv(buffer, sender, _MESSAGE), status)
        return status.Get_source()

    def _collective(self, request: MPI.Request) -> None:
        self._collectives += 1
        self._wait(request)

    def _wait(self, request: MPI.Request, status: MPI.Status | None = None) -> None:
        start = time.monotonic()
        self._unfinished = request  # it holds the buffer, which MPI may write to after a timeout
        while not request.Test(status):
            waited = time.monotonic() - start
            if waited > self.timeout:
                raise TimeoutError("No answer came.")
            if waited < _EAGER_SECONDS:
                _yield()
            elif (made := self._made_before_leaving()) is not None and made < self._collectives:
                raise ConnectionError(f"Rank {self._previous} has ended.")
            else:
                time.sleep(5e-5)

    def _made_before_leaving(self) -> int | None:
        """How many collective calls the previous rank made in all, once it has ended."""
        if self._previous is not None and self._world.Iprobe(self._previous, _FAREWELL):
            count = np.zeros(1, np.int64)
            self._world.Recv(count, self._previous, _FAREWELL)
            self._farewell = int(count[0])
        return self._farewell

    def _leave(self) -> None:
        """Finalizing waits for all ranks, so one that waits for us must hear that we are gone."""
        if MPI.Is_finalized():
            return
        sys.stdout.flush()
        sys.stderr.flush()
        if self._failure or hasattr(sys, "last_value"):
            time.sleep(1.0)  # for the other ranks to print the same error
            MPI.COMM_WORLD.Abort(1)
        count = np.array([self._collectives], np.int64)
        request = self._world.Isend(count, (self.rank + 1) % self.world_size, _FAREWELL)
        while self._made_before_leaving() is None or not request.Test():
            time.sleep(0.005)


def create_communicator(timeout: float) -> Communicator:
    return MpiCommunicator(timeout)
