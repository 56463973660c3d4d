"""Putting each topic's features in order."""

import numpy as np


def ranked(dictionary: np.ndarray, continuous: bool, distinctive: bool) -> np.ndarray:
    """For each topic, the positions of its features from first to last.

    A distinctive feature has a large term `β log(β / mean β)` in the divergence of its topic from
    the mean of the others, so it is both common in the topic and rare elsewhere. A continuous one
    lies far above the mean of the others.
    """
    merit, topics = dictionary, len(dictionary)
    if distinctive and topics > 1:
        others = (dictionary.sum(axis=0) - dictionary) / (topics - 1)
        if continuous:
            merit = dictionary - others
        else:
            merit = dictionary * np.log((dictionary + 1e-12) / (others + 1e-12))
    return np.argsort(-merit, axis=1, kind="stable")
