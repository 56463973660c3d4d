"""Scoring levels without training."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from agnostic import random
from agnostic.backend import get_backend
from agnostic.backend._internal import is_array
from agnostic.optim._internal import DECAY, flag, whole_number
from agnostic.train._internal import Place
from agnostic.tree import flatten
from agnostic.tree._internal import Tree
from agnostic.vae._checks import checked
from agnostic.vae._feed import Feed
from agnostic.vae._levels import LevelData, checked_levels
from agnostic.vae._network import Network
from agnostic.vae._protocols import Encoder
from agnostic.vae._start import check_params


def level_llik(
    level_data: Sequence[LevelData],
    encoder: Encoder,
    decoders: Sequence[Any],
    params: Tree,
    topic_smoothing: float = 1e-4,
    minibatch_size: int = 128,
    *,
    decoder_weights: Sequence[float] | None = None,
    compile: bool = True,
) -> list[float]:
    """Each level's mean log-likelihood per row, with the encoder in evaluation mode.

    It runs where `params` are and changes nothing. `decoders` is as for `train_mixed`, or, with
    `decoder_weights`, as for `train_mixed_multi_decoder`.
    """
    size = whole_number("minibatch_size", minibatch_size, least=1)
    smoothing = checked("topic_smoothing", topic_smoothing, DECAY)
    nested = isinstance(decoders, Sequence) and any(isinstance(x, Sequence) for x in decoders)
    network = Network.of(encoder, decoders, decoder_weights, nested=nested)
    levels = checked_levels(level_data, encoder, network.decoders)
    check_params(network.init(0), params)
    backend = get_backend(params)
    place = Place(backend, backend.device_of(next(filter(is_array, flatten(params)[0]))))
    params, key = place.put((params, random.key(0)), "params")

    def llik(number: int, params: Tree, batch: Tree, key: Any) -> Any:
        return network.forward(params, number, levels[number], batch, key, False, smoothing)[0]

    means = []
    for number, level in enumerate(levels):
        run: Any = partial(llik, number)
        run, total = backend.compile(run) if flag("compile", compile) else run, 0.0
        for batch, rows in Feed(level).in_order(place, min(size, level.rows)):
            total += backend.to_numpy(run(params, batch, key))[:rows].sum(dtype=np.float64)
        means.append(float(total / level.rows))
    return means
