"""Fitting a `TopicModel`: its levels of grouped features, its anchors, and the trainer's call."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from agnostic import random
from agnostic.backend import array_namespace, convert
from agnostic.backend._internal import Array, device_near, is_whole
from agnostic.data import Counts
from agnostic.data._internal import quote
from agnostic.errors import DataError
from agnostic.optim._internal import NON_NEGATIVE, whole_number
from agnostic.special import log_softmax
from agnostic.train._internal import check_settings
from agnostic.tree import flatten
from agnostic.tree._internal import Tree
from agnostic.vae import _settings
from agnostic.vae._checks import check_finite, checked
from agnostic.vae._config import TrainConfig
from agnostic.vae._fitted import Fitted, network_of
from agnostic.vae._levels import LevelData
from agnostic.vae._modalities import Modality, batch_index, named, read, row_blocks
from agnostic.vae._seeding import seeded
from agnostic.vae._trainers import TopicRun


class AnchorPenalty:
    """A `loss_hook` that adds `weight × Σ −mean(log β[topic, markers])` over the anchored topics.

    Args:
        anchors: For each topic that is anchored, the positions of its marker features.
        weight: Its pull is that of so many marker counts in every row, all drawn from the topic.
        level: The level whose features the positions refer to. The default is the last.
        decoder: Which of that level's decoders, where it has several.

    >>> AnchorPenalty({0: [3, 7]}, weight=2)
    AnchorPenalty({0: [3, 7]}, weight=2.0, level=None, decoder=0)
    """

    def __init__(
        self,
        anchors: Mapping[int, Iterable[int]],
        weight: float = 1.0,
        *,
        level: int | None = None,
        decoder: int = 0,
    ) -> None:
        self.anchors = {}
        for topic, markers in anchors.items() if isinstance(anchors, Mapping) else [(None, ())]:
            places = list(markers) if isinstance(markers, Iterable) else []
            if not places or not all(is_whole(x) and x >= 0 for x in [topic, *places]):
                raise DataError(
                    "anchors must map topic numbers to lists of feature positions, such as "
                    f"{{0: [3, 7]}}, but got {str(anchors)[:200]}."
                )
            self.anchors[int(topic)] = sorted({int(x) for x in places})
        self.weight = checked("weight", weight, NON_NEGATIVE)
        self.level = None if level is None else whole_number("level", level, least=0)
        self.decoder = whole_number("decoder", decoder, least=0)

    def __repr__(self) -> str:
        options = f"weight={self.weight}, level={self.level}, decoder={self.decoder}"
        return f"AnchorPenalty({self.anchors}, {options})"

    def __call__(self, loss: Array, level: int, params: Tree) -> Array:
        chosen = len(params["decoders"]) - 1 if self.level is None else self.level
        own = self._decoder(params["decoders"], chosen)
        if level != chosen:
            return loss
        xp, logits = array_namespace(loss), own["weight"] + own["bias"]
        targets = np.zeros(tuple(logits.shape), np.float32)
        for topic, markers in self.anchors.items():
            if topic >= len(targets) or markers[-1] >= targets.shape[1]:
                raise DataError(
                    f"Topic {topic} is anchored to feature {markers[-1]}, but the decoder has "
                    f"{len(targets)} topics and {targets.shape[1]:,} features, counted from 0."
                )
            targets[topic, markers] = self.weight / len(markers)
        return loss - xp.sum(xp.asarray(targets, device=device_near(logits)) * log_softmax(logits))

    def _decoder(self, levels: list[Tree], level: int) -> Tree:
        try:
            found = (levels[level] if isinstance(levels[level], list) else [levels[level]])[
                self.decoder
            ]
            return {name: found[name] for name in ("weight", "bias")}
        except (LookupError, TypeError):
            raise DataError(
                f"AnchorPenalty needs decoder {self.decoder} of level {level} to exist, with the "
                "parameters 'weight' (topics by features) and 'bias', as the built-in ones have."
            ) from None


SKETCH_WIDTH = 32
SKETCH_ROWS = 20_000


def group_features(matrix: sparse.csr_array, groups: int, key: Array) -> np.ndarray:
    """Each feature's group, from 0 to `groups` − 1, where `groups` is below the number of features.

    The group that holds the most counts is halved again and again, along the direction in which
    its features differ most. So groups hold similar numbers of counts, and none is empty.
    """
    profiles, mass = _sketch(matrix, key)
    heap = [(0.0, 0, np.arange(matrix.shape[1]))]
    for number in range(1, groups):
        _, kept, members = heapq.heappop(heap)
        for label, half in zip((kept, number), _halves(members, profiles, mass), strict=True):
            heapq.heappush(heap, (-mass[half].sum() if len(half) > 1 else 1.0, label, half))
    labels = np.empty(matrix.shape[1], np.int32)
    for _, label, members in heap:
        labels[members] = label
    return labels


def grouped(matrix: sparse.csr_array, labels: np.ndarray) -> sparse.csr_array:
    """`matrix` with the features of each group added up."""
    features = np.arange(len(labels) + 1, dtype=np.int32)
    membership = sparse.csr_array((np.ones(len(labels)), labels, features))
    blocks = [(block @ membership).astype(np.float32) for _, block in row_blocks(matrix)]
    coarse = sparse.csr_array(sparse.vstack(blocks, format="csr"))
    coarse.sort_indices()
    return coarse


def _sketch(matrix: sparse.csr_array, key: Array) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's direction in a randomized correspondence analysis, and its counts."""
    if matrix.shape[0] > SKETCH_ROWS:
        matrix = matrix[random.permutation(random.fold(key, "rows"), matrix.shape[0])[:SKETCH_ROWS]]
    x = matrix.astype(np.float32)
    depth, mass = (x.sum(axis=axis, dtype=np.float64) + 1e-3 for axis in (1, 0))
    x.data /= np.sqrt(np.repeat(depth, np.diff(x.indptr)) * mass[x.indices])
    # The leading singular vector is only each row's depth, which says nothing about a feature.
    trivial = np.sqrt(depth / depth.sum()).astype(np.float32)
    profiles = random.normal(key, (x.shape[1], SKETCH_WIDTH))
    for _ in range(3):
        rows = x @ profiles
        profiles = x.T @ np.linalg.qr(rows - np.outer(trivial, trivial @ rows))[0]
    return profiles / (np.linalg.norm(profiles, axis=1, keepdims=True) + 1e-12), mass


def _halves(members: np.ndarray, profiles: np.ndarray, mass: np.ndarray) -> list[np.ndarray]:
    weights = mass[members] / mass[members].sum()
    centred = profiles[members] - weights @ profiles[members]
    position = centred @ np.linalg.eigh(centred.T @ (centred * weights[:, None]))[1][:, -1]
    above = position > 0
    if above.all() or not above.any():
        return np.array_split(members, 2)
    return [members[above], members[~above]]


LEARNING_RATE, ENCODER_SHARE = 0.075, 0.2
WEIGHT_DECAY = 0.05
"""It draws every topic towards the features' overall frequencies, which steadies rare ones."""
AVERAGE = 0.97


def fit(model: Any, data: Any, batch: Any, directory: Any, resume: bool, stop: Any) -> Fitted:
    """Check everything, then train."""
    settings, given = _settings.plain_settings(model), named(data)
    names, fractions = list(given), _settings.use_settings(model)["fractions"]
    likelihoods = _settings.for_each("likelihood", settings["likelihood"], names, "multinomial")
    weights = _settings.for_each("modality_weights", settings["modality_weights"], names, 1.0)
    found = read(given, likelihoods, fractions)
    batches, index = (None, None) if batch is None else batch_index(found, batch)
    finest = [
        Modality(name, likelihoods[name], weights[name], counts.features, np.empty(0)).measured(
            counts.matrix, index
        )
        for name, counts in zip(names, found, strict=True)
    ]
    _check_usable(finest, found, settings["levels"], corrected=batch is not None)
    config = _config(model, settings, found[0].shape[0], stop)
    anchors = _settings.located_anchors(settings, finest)
    hooks = [AnchorPenalty(x, settings["anchor_weight"], decoder=at) for at, x in anchors.items()]
    config = replace(config, loss_hook=partial(_penalized, hooks))

    run = TopicRun(directory, resume)
    shared = {**settings, "modalities": names, "batches": len(batches or ())}
    if run.saved is not None:
        check_settings({name: run.saved.settings.get(name) for name in shared}, shared)
    rows = [x.rows(counts.matrix) for x, counts in zip(finest, found, strict=True)]
    nulls = [x.null_rows(counts.matrix, index) for x, counts in zip(finest, found, strict=True)]
    levels, level_data = [], []
    for size in [*settings["levels"], None]:
        level, targets, target_nulls = list(finest), list(rows), list(nulls)
        for at, (modality, counts) in enumerate(zip(finest, found, strict=True)):
            if size is not None and _is_grouped(modality, size):
                coarse = _coarse(run, counts.matrix, at, size, config.seed)
                # A group of binary features holds a count.
                likelihood = modality.likelihood.replace("bernoulli", "multinomial")
                level[at] = own = replace(modality, likelihood=likelihood).measured(coarse, index)
                targets[at], target_nulls[at] = own.rows(coarse), own.null_rows(coarse, index)
        levels.append(level)
        level_data.append(
            LevelData(tuple(rows), tuple(nulls), tuple(targets), target_null=tuple(target_nulls))
        )
    network = network_of(levels, settings["n_topics"], settings["hidden"])
    start = partial(seeded, [x.continuous for x in finest], anchors, config.seed)
    result = run.train(level_data, network, config, start, shared)

    kept = {"encoder": result.params["encoder"], "decoders": result.params["decoders"][-1:]}
    kept = convert(kept, "numpy")
    check_finite("parameters", flatten(kept)[0])
    check_finite("scores in the last epoch", [np.array(result.scores.llik[-1:])])
    column = batch if isinstance(batch, str) else None
    return Fitted(finest, kept, batches, column, *result[1:])


def _config(model: Any, settings: dict[str, Any], rows: int, stop: Any) -> TrainConfig:
    size = settings["minibatch_size"] or _settings.default_minibatch_size(rows)
    epochs = _settings.optional_count("epochs", model.epochs, 0)
    rate = settings["learning_rate"] or LEARNING_RATE
    return TrainConfig(
        backend=model.backend,
        device=model.device,
        epochs=_settings.default_epochs(rows, size) if epochs is None else epochs,
        minibatch_size=size,
        learning_rate=rate * ENCODER_SHARE,
        decoder_learning_rate=rate,
        weight_decay=WEIGHT_DECAY,
        average=AVERAGE,
        seed=model.seed,
        stop=stop,
        renderer=model.renderer,
        compile=model.compile,
    )


def _penalized(hooks: list[AnchorPenalty], loss: Any, level: int, params: Any) -> Any:
    for hook in hooks:
        loss = hook(loss, level, params)
    return loss


def _is_grouped(modality: Modality, size: int) -> bool:
    return not modality.continuous and size < len(modality.features)


def _coarse(
    run: TopicRun, matrix: sparse.csr_array, at: int, size: int, seed: int
) -> sparse.csr_array:
    """One modality with `size` groups of features. Rounding may differ on another machine, so the
    groups are saved with the run."""
    note = f"groups/{at}/{size}"
    if len(run.notes.get(note, ())) != matrix.shape[1]:
        run.notes[note] = group_features(matrix, size, random.fold(random.key(seed), "groups", at))
    return grouped(matrix, run.notes[note])


def _check_usable(
    modalities: list[Modality], found: list[Counts], levels: tuple[int, ...], *, corrected: bool
) -> None:
    for modality, counts in zip(modalities, found, strict=True):
        if counts.matrix.nnz == 0:
            subject = "The data" if modality.name is None else f"Modality {quote(modality.name)}"
            raise DataError(f"{subject} holds nothing but zeros, so there are no topics to find.")
    if corrected and all(modality.continuous for modality in modalities):
        raise DataError(
            "Batch correction multiplies counts, so it does not apply to the Gaussian likelihood. "
            "Centre each batch's features beforehand, and leave out batch."
        )
    if levels and not any(_is_grouped(modality, levels[-1]) for modality in modalities):
        widest = max([0, *[len(x.features) for x in modalities if not x.continuous]])
        raise DataError(
            f"levels asks for {levels[-1]:,} groups, but there are only {widest:,} features with "
            "counts to group. List only the coarser levels; the finest is always added."
        )
