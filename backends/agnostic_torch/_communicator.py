"""`torch.distributed` as a communicator: Gloo for what is on the host, NCCL for what is on GPUs."""

import atexit
import time
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from agnostic.distributed import Communicator
from agnostic.errors import BackendError
from agnostic.extend import Array


class TorchCommunicator(Communicator):
    engine = "torch"

    def __init__(self, timeout: float) -> None:
        self.timeout, self._limit = timeout, timedelta(seconds=timeout)
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=self._limit)
            atexit.register(_leave)
        # A thread of Gloo that lets go of its last tensor while Python exits aborts the process.
        atexit.register(time.sleep, 0.05)
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        # Groups of our own have our timeout, and our messages never meet the program's.
        self._host = dist.new_group(backend="gloo", timeout=self._limit)
        self._gpus: Any = None

    def sums_on_device(self, x: Array) -> bool:
        return isinstance(x, torch.Tensor) and x.is_cuda and dist.is_nccl_available()

    def sum_buffer(self, buffer: Array) -> None:
        tensor = torch.as_tensor(buffer)
        if not tensor.is_cuda:
            dist.all_reduce(tensor, group=self._host)
            return
        with torch.cuda.device(tensor.device):
            if self._gpus is None:
                self._check_own_gpu(tensor.device)
                self._gpus = dist.new_group(backend="nccl", timeout=self._limit)
            dist.all_reduce(tensor, group=self._gpus)

    def _check_own_gpu(self, device: torch.device) -> None:
        """By UUID, since each rank may see other GPUs under the same numbers."""
        cards = self.all_gather(str(torch.cuda.get_device_properties(device).uuid))
        for rank, card in enumerate(cards):
            if (first := cards.index(card)) < rank:
                raise BackendError(
                    f"Ranks {first} and {rank} are on the same GPU ({card}), and NCCL needs one "
                    f"for each rank. This rank is on {device} and sees "
                    f"{torch.cuda.device_count()}. Start no more ranks on a machine than it has "
                    'GPUs, and put the model on f"cuda:{LOCAL_RANK}" or name the device "gpu". To '
                    "train without a GPU, leave the model on the CPU."
                )

    def gather_buffer(self, own: np.ndarray, everyone: np.ndarray) -> None:
        dist.all_gather(list(torch.from_numpy(everyone)), torch.from_numpy(own), self._host)

    def broadcast_buffer(self, buffer: np.ndarray, root: int) -> None:
        dist.broadcast(torch.from_numpy(buffer), root, self._host)

    def send_buffer(self, buffer: np.ndarray, to: int) -> None:
        dist.send(torch.from_numpy(buffer), to, self._host)

    def receive_buffer(self, buffer: np.ndarray, source: int | None) -> int:
        return dist.recv(torch.from_numpy(buffer), source, self._host)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def create_communicator(timeout: float) -> Communicator:
    try:
        return TorchCommunicator(timeout)
    except (RuntimeError, ValueError) as error:
        raise BackendError(
            f"Cannot join the job through torch.distributed ({error}). Start every rank with "
            "torchrun, or call torch.distributed.init_process_group first."
        ) from error
