"""Client-level differential privacy: the noise, the secret sampling, and the account of ε."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agnostic import random
from agnostic.distributed._buckets import Layout
from agnostic.distributed._cohort import weighted_sum
from agnostic.errors import BackendError, OptimError
from agnostic.optim._internal import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    checked,
    integer,
    optional,
    required,
    setting,
    settle,
)

Ledger = dict[tuple[float, float], int]
"""How many rounds there were with each sampling rate and noise multiplier."""


@dataclass(frozen=True)
class PrivacyConfig:
    """The Gaussian mechanism over clients (McMahan et al., 2018).

        aggregate = (Σ clip(update, clip_norm) + N(0, (noise_multiplier clip_norm)²)) / cohort

    Args:
        clip_norm: The greatest L2 norm of one client's whole update.
        noise_multiplier: The noise's standard deviation, in units of `clip_norm`.
        cohort: The expected number of clients in a round. It is fixed, since dividing by the real
            number would reveal it.
        insecure_seed: For tests: makes noise and sampling repeatable, which voids the guarantee.
    """

    clip_norm: float = required(POSITIVE)
    noise_multiplier: float = required(NON_NEGATIVE)
    cohort: float = required(POSITIVE)
    insecure_seed: int | None = setting(None, optional(integer(0)))

    def __post_init__(self) -> None:
        settle(self)


def uniform(config: PrivacyConfig | None, count: int, *purpose: str | int) -> np.ndarray:
    """Numbers in [0, 1) with 53 bits each from the operating system, unless a test has a seed."""
    if config is not None and config.insecure_seed is not None:
        key = random.fold(random.key(config.insecure_seed), *purpose)
        return random.uniform(key, count, "float64")
    return (np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(11)) * 2.0**-53


def noise(config: PrivacyConfig, shape: tuple[int, ...], *purpose: str | int) -> np.ndarray:
    """The Gaussian noise for one tensor, in float64."""
    first, second = uniform(config, 2 * math.prod(shape), *purpose).reshape(2, -1)
    normal = np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)
    return (config.noise_multiplier * config.clip_norm * normal).reshape(shape)


def clip_factor(update: Sequence[np.ndarray | None], limit: float) -> float:
    """What brings the norm of a finite update down to `limit`. Its squares may overflow."""
    arrays = [np.asarray(x, np.float64) for x in update if x is not None]
    peak = max([float(np.max(np.abs(x), initial=0)) for x in arrays], default=0.0)
    if not peak:
        return 1.0
    return min(1.0, limit / peak / math.sqrt(sum(np.sum((x / peak) ** 2) for x in arrays)))


def noisy_update(
    config: PrivacyConfig,
    updates: Sequence[Sequence[np.ndarray | None]],
    layout: Layout,
    round: int,
) -> list[np.ndarray | None]:
    """The formula of `PrivacyConfig`, for each tensor."""
    factors = [clip_factor(update, config.clip_norm) for update in updates]
    joint: list[np.ndarray | None] = []
    for at, (shape, dtype) in enumerate(layout):
        total = weighted_sum([update[at] for update in updates], factors, shape)
        total += noise(config, shape, "noise", round, at)
        joint.append(np.asarray(total / config.cohort, dtype))
    return joint


def read_ledger(rows: Any) -> Ledger:
    """A ledger from its saved rows of rate, noise multiplier and rounds."""
    ledger = {}
    for rate, multiplier, rounds in rows:
        event = (
            checked("a rate", rate, FRACTION, OptimError),
            checked("noise", multiplier, NON_NEGATIVE, OptimError),
        )
        ledger[event] = checked("rounds", rounds, integer(1), OptimError)
    return ledger


def epsilon(ledger: Ledger, delta: float) -> float:
    """The ε of all rounds in `ledger`, by Rényi accounting."""
    if not all(multiplier > 0 for _, multiplier in ledger):
        return math.inf
    try:
        import dp_accounting as dp
    except ImportError as error:
        raise BackendError(
            'ε needs dp-accounting. Install it with: pip install "agnostic-train[privacy]"'
        ) from error
    accountant = dp.rdp.RdpAccountant()
    for (rate, multiplier), rounds in ledger.items():
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier)), rounds)
    return float(accountant.get_epsilon(delta))
