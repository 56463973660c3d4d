"""Signs that a model has more topics than its data supports."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from agnostic.vae._model import TopicModel

DUPLICATE_SIMILARITY = 0.9
UNUSED_SHARE = 0.1
"""A topic is unused below this part of an even share, unless it makes up half of some row."""


class Diagnosis(NamedTuple):
    """What `diagnose` found."""

    usage: np.ndarray
    """Each topic's mean proportion."""
    duplicates: list[tuple[int, int, float]]
    """Pairs of used topics that are nearly the same, with their similarity."""
    unused: list[int]

    def messages(self) -> list[str]:
        """One sentence for each finding."""
        alike = [
            f"Topics {i} and {j} are nearly the same (similarity {similarity:.2f})."
            for i, j, similarity in self.duplicates
        ]
        idle = [f"Topic {k} is unused ({self.usage[k]:.2%} of the rows' mix)." for k in self.unused]
        return alike + idle


def diagnose(model: TopicModel, proportions: np.ndarray) -> Diagnosis:
    """The duplicate and unused topics of `model`, given what `transform` made of some rows."""
    usage = proportions.mean(axis=0, dtype=np.float64)
    idle = (usage < UNUSED_SHARE / len(usage)) & (proportions.max(axis=0) < 0.5)
    similarity = similarities(model)
    pairs = np.argwhere(np.triu(similarity > DUPLICATE_SIMILARITY, 1) & np.outer(~idle, ~idle))
    duplicates = [(int(i), int(j), float(similarity[i, j])) for i, j in pairs]
    return Diagnosis(usage, duplicates, np.flatnonzero(idle).tolist())


def similarities(model: TopicModel) -> np.ndarray:
    """The cosine between the ways in which two topics depart from the data's mean, for all pairs.

    Topics themselves would all look alike where a few features dominate every row. Square roots
    give common and rare features the same sampling noise.
    """
    fitted = model._fitted
    departures = np.hstack(
        [
            topics / np.sqrt(topics.shape[1])
            if modality.continuous
            else np.sqrt(topics) - np.sqrt(modality.mean / modality.mean.sum())
            for modality, topics in zip(fitted.modalities, fitted.dictionaries(), strict=True)
        ]
    )
    departures /= np.linalg.norm(departures, axis=1, keepdims=True) + 1e-12
    return departures @ departures.T
