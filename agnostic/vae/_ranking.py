"""Putting each topic's features in order."""

import numpy as np


def ranked(dictionary: np.ndarray, continuous: bool, distinctive: bool) -> np.ndarray:
    """For each topic, the positions of its features from first to last.

    A distinctive feature has a large `√β log(β / β')`, where `β'` is the mean of the other topics.
    That is its fold change over the sampling noise of one, so neither the commonest features nor
    the rarest lead. A continuous one lies far above the mean of the others.
    """
    merit, topics = dictionary, len(dictionary)
    if distinctive and topics > 1:
        others = (dictionary.sum(axis=0) - dictionary) / (topics - 1)
        if continuous:
            merit = dictionary - others
        else:
            merit = np.sqrt(dictionary) * np.log((dictionary + 1e-12) / (others + 1e-12))
    return np.argsort(-merit, axis=1, kind="stable")
