"""The held-out score: how well a model predicts hidden counts of rows that it never trained on."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from agnostic.data import Counts
from agnostic.errors import DataError
from agnostic.vae import _settings
from agnostic.vae._modalities import batch_index, named, read
from agnostic.vae._model import TopicModel

HELD_OUT, SEEN = 0.1, 0.8


class HeldOutSplit(NamedTuple):
    """Data in three parts, each one `Counts` or a dict of them as the data was."""

    training: Any
    seen: Any
    hidden: Any
    training_batch: Any = None
    held_batch: Any = None


def held_out_score(model: TopicModel, X: Any, batch: Any = None) -> float:
    """Fit a model with the arguments of `model` to nine tenths of `X`, and score it on the rest.

    Proportions come from 80% of each remaining row's counts, and the score is
    `Σ hidden × log(π + 1e-8) / Σ hidden` over the other 20%. The split never changes, so scores
    compare between models and likelihoods. `model` itself is left as it is.
    """
    parts = split(X, batch, model.likelihood)
    twin = type(model)(**model.get_params())
    return hidden_score(twin.fit(parts.training, batch=parts.training_batch), parts)


def hidden_score(model: TopicModel, parts: HeldOutSplit) -> float:
    """The score of a model that was fitted to `parts.training`."""
    engine = model._inference()
    seen, hidden = (engine.level(x, parts.held_batch, False) for x in (parts.seen, parts.hidden))
    return engine.hidden_score(seen, hidden, _settings.use_settings(model)["refine_steps"])


def split(X: Any, batch: Any = None, likelihood: Any = "multinomial") -> HeldOutSplit:
    """The rows to train on, and the seen and the hidden counts of the others."""
    given = named(X)
    likelihoods = _settings.for_each("likelihood", likelihood, list(given), "multinomial")
    if "gaussian" in likelihoods.values():
        raise DataError("The held-out score splits counts, so it has no Gaussian form. Use score.")
    found = read(given, likelihoods, fractions=True)
    if any((counts.matrix.data % 1).any() for counts in found if counts.matrix.dtype.kind == "f"):
        raise DataError("The held-out score splits counts, so it needs whole numbers. Use score.")
    generator = np.random.default_rng(0)
    held = generator.random(found[0].shape[0]) < HELD_OUT
    if not held.any():
        raise DataError(f"{len(held)} rows are too few to hold out a tenth of them. Use score.")
    parts: list[dict[Any, Counts]] = [{}, {}, {}]
    for name, counts in zip(given, found, strict=True):
        whole = counts.matrix[held].astype(np.int64)
        seen = whole.copy()
        seen.data = generator.binomial(whole.data, SEEN)
        for part, matrix in zip(parts, (counts.matrix[~held], seen, whole - seen), strict=True):
            part[name] = Counts(matrix, features=counts.features)
    labels: list[Any] = []
    if batch is not None:
        batches, index = batch_index(found, batch)
        labels = [[batches[at] for at in index[rows]] for rows in (~held, held)]
    return HeldOutSplit(*[part.get(None, part) for part in parts], *labels)
