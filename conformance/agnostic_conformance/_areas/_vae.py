"""The topic trainers and `level_llik` from given parameters, and a short fit of `TopicModel`."""

from typing import Any

import numpy as np
from scipy import sparse

from agnostic import vae
from agnostic.extend import Tree
from agnostic.vae._internal import DECODERS
from agnostic_conformance._areas import _likelihoods
from agnostic_conformance._areas._likelihoods import decoder_params
from agnostic_conformance._case import (
    DTYPES,
    Case,
    CaseContext,
    generator,
    normal,
    rounded,
    uniform,
)

_TOLERANCE = 1e-4


def _parts(levels: list[dict[str, Any]]) -> tuple[list[vae.LevelData], Any, list[list[Any]]]:
    """The data, the encoder and each level's decoders. Counts are given sparse."""
    data = []
    for level in levels:
        null = level["null"] and vae.BatchNull(*level["null"])
        targets = [x if name == "gaussian" else sparse.csr_array(x) for name, x in level["targets"]]
        data.append(vae.LevelData(sparse.csr_array(level["input"]), null, tuple(targets)))
    decoders = [[DECODERS[name](4, 3) for name, _ in level["targets"]] for level in levels]
    return data, vae.TopicEncoder(4, 3, hidden=4), decoders


def _check_finished(status: str) -> None:
    """A trainer takes Ctrl-C as a request to stop early, which is no fault of the backend."""
    if status == "interrupted":
        raise KeyboardInterrupt


def _trainer(
    context: CaseContext,
    levels: list[dict[str, Any]],
    params: Tree,
    settings: dict[str, Any],
    weights: list[float] | None = None,
    anchors: dict[int, list[int]] | None = None,
) -> list[Tree]:
    config = vae.TrainConfig(
        backend=context.backend,
        device=context.device,
        gpu_mem_fraction=None,
        decoder_learning_rate=None,
        average=None,
        loss_hook=vae.AnchorPenalty(anchors, weight=2.0) if anchors else None,
        renderer="silent",
        compile=context.mode != "eager",
        **settings,
    )
    (data, encoder, decoders), start = _parts(levels), context.place(params)
    if weights is None:
        fit = vae.train_mixed(data, encoder, [own for (own,) in decoders], config, params=start)
    else:
        fit = vae.train_mixed_multi_decoder(data, encoder, decoders, weights, config, params=start)
    _check_finished(fit.status)
    return [{"llik": fit.scores.llik, "kl": fit.scores.kl, "params": fit.params}]


def _level_llik(context: CaseContext, levels: list[dict[str, Any]], params: Tree) -> list[Tree]:
    data, encoder, decoders = _parts(levels)
    compile, flat = context.mode != "eager", [own for (own,) in decoders]
    means = vae.level_llik(data, encoder, flat, context.place(params), 0.01, 4, compile=compile)
    return [{"llik": means}]


def _topic_model(context: CaseContext, counts: np.ndarray, n_topics: int, top: int) -> list[Tree]:
    """The model chooses its own start and rates, which a release may improve. So its scores are
    held to those of NumPy, whose trainer the other cases hold to the oracle."""

    def fitted(**where: Any) -> vae.TopicModel:
        model = vae.TopicModel(n_topics, epochs=12, renderer="silent", **where).fit(counts)
        _check_finished(model.status_)
        return model

    model, reference = fitted(backend=context.backend.name, device=context.device), fitted()
    return [
        {
            "llik over NumPy's": np.divide(model.trace_.llik, reference.trace_.llik).tolist(),
            "score over NumPy's": model.score(counts) / reference.score(counts),
            "topics": sorted(" ".join(sorted(x)) for x in model.top_features(top)),
        }
    ]


# The last batch of four rows has two.
_COUNTS = rounded(
    [[3, 0, 1, 0], [0, 0, 7, 2], [1, 9, 0, 4], [5, 1, 0, 0], [0, 2, 2, 6], [1, 0, 0, 0]]
)
_NULL = uniform(0, 0.5, 1.5, 2, 4), np.array([0, 1, 1, 0, 1, 0], np.int32)
_ENCODER = {
    "inputs": [normal(1, 4, 4)],
    "bias": uniform(2, 0.2, 0.6, 4),
    "output": rounded(0.3 * normal(3, 4, 6)),
    "output_bias": rounded([0.1, -0.2, 0.3, -1, -2, -1.5]),
}
_SETTINGS = {
    "epochs": 3,
    "minibatch_size": 4,
    "learning_rate": 0.02,
    "weight_decay": 0.1,
    "topic_smoothing": 0.01,
    "grad_clip": 4.0,
    "bootstrap": False,
    "seed": 7,
}
_TWO_LEVELS = {
    "levels": [
        {"input": _COUNTS, "null": None, "targets": [("multinomial", x)]}
        for x in (_COUNTS + _COUNTS[:, ::-1], _COUNTS)
    ],
    "params": {
        "encoder": _ENCODER,
        "decoders": [decoder_params("multinomial", seed) for seed in (10, 20)],
    },
}
_TARGETS = [("poisson", _COUNTS), ("gaussian", normal(4, 6, 4))]
_TWO_DECODERS = {
    "levels": [{"input": _COUNTS, "null": _NULL, "targets": _TARGETS}],
    "params": {"encoder": _ENCODER, "decoders": [[decoder_params(name) for name, _ in _TARGETS]]},
    "settings": {**_SETTINGS, "bootstrap": True},
    "weights": [1.0, 0.5],
}
_PLANTED = generator(0).poisson(np.kron(np.eye(3), np.full((16, 3), 6.0)))

CASES = [
    *_likelihoods.CASES,
    Case(
        "vae/train_mixed",
        _trainer,
        {**_TWO_LEVELS, "settings": _SETTINGS, "anchors": {1: [0, 3]}},
        _TOLERANCE,
    ),
    Case("vae/train_mixed_multi_decoder", _trainer, _TWO_DECODERS, _TOLERANCE),
    Case("vae/level_llik", _level_llik, _TWO_LEVELS),
    Case(
        "vae/TopicModel",
        _topic_model,
        {"counts": _PLANTED, "n_topics": 3, "top": 3},
        _TOLERANCE,
        DTYPES[:1],
        ("compiled",),
    ),
]
