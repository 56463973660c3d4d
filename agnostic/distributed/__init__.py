"""One rule across many processes: data-parallel, compressed, federated and asynchronous."""

from agnostic.distributed._async import AsyncOptimizer, StalenessCompensation
from agnostic.distributed._communicator import Communicator
from agnostic.distributed._compression import CompressionConfig, GradientCompressionOptimizer
from agnostic.distributed._federated import ClientInfo, FederatedOptimizer
from agnostic.distributed._launch import connect
from agnostic.distributed._optimizer import DistributedOptimizer
from agnostic.distributed._privacy import PrivacyConfig

__all__ = [
    "AsyncOptimizer",
    "ClientInfo",
    "Communicator",
    "CompressionConfig",
    "DistributedOptimizer",
    "FederatedOptimizer",
    "GradientCompressionOptimizer",
    "PrivacyConfig",
    "StalenessCompensation",
    "connect",
]
