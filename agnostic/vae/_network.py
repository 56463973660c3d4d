"""An encoder and its decoders as one model: their parameters and forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agnostic import random
from agnostic.backend import array_namespace
from agnostic.backend._internal import Array, describe_array, is_array
from agnostic.errors import DataError
from agnostic.optim._internal import NON_NEGATIVE
from agnostic.tree import to_paths
from agnostic.tree._internal import Tree, describe, describe_mismatch
from agnostic.vae._batch import as_null, densified, entries
from agnostic.vae._checks import checked
from agnostic.vae._levels import Level, View
from agnostic.vae._likelihoods import smooth_topics
from agnostic.vae._protocols import Decoder, Encoder


def check_params(expected: Tree, given: Tree) -> None:
    """Refuse `given` unless it has the paths and shapes of `expected`."""
    wanted, got = to_paths(expected), to_paths(given)
    faults = [mismatch] if (mismatch := describe_mismatch(wanted, got)) else []
    faults += [
        f"{describe(path)} needs the shape {tuple(x.shape)}, but is {describe_array(got[path])}"
        for path, x in wanted.items()
        if path in got
        and is_array(x)
        and tuple(getattr(got[path], "shape", [-1])) != tuple(x.shape)
    ]
    if faults:
        raise DataError(
            f"The parameters do not fit the encoder and decoders: {'; '.join(faults[:8])}."
        )


_NEEDS = {
    "encoder": ("dim_latent", "init", "apply"),
    "decoder": ("name", "dim_obs", "init", "forward_with_llik"),
}


@dataclass(frozen=True)
class Network:
    """The parts of a model. Its parameters are `{"encoder": ..., "decoders": [...]}`."""

    encoder: Encoder
    decoders: list[list[Decoder]]
    """Those of each level."""
    weights: list[float]
    nested: bool
    """Whether each level has a list of decoders' parameters, or those of its only decoder."""

    @classmethod
    def of(cls, encoder: Any, decoders: Any, weights: Any, *, nested: bool) -> Network:
        """A network from what a user gave, if the parts follow their protocols."""
        levels = _listed("the decoders", decoders)
        levels = [_listed("each level's decoders", own) if nested else [own] for own in levels]
        _check_part("encoder", encoder)
        if weights is None:
            weights = [1.0] * len(levels[0])
        weights = [
            checked("A decoder's weight", x, NON_NEGATIVE) for x in _listed("weights", weights)
        ]
        for number, own in enumerate(levels):
            if len(own) != len(weights):
                raise DataError(
                    f"One list of {len(weights)} weights serves all levels, but level {number} "
                    f"has {len(own)} decoders."
                )
            for decoder in own:
                _check_part("decoder", decoder)
                if getattr(decoder, "dim_latent", encoder.dim_latent) != encoder.dim_latent:
                    raise DataError(
                        f"The encoder has {encoder.dim_latent} topics, but decoder "
                        f"{decoder.name!r} of level {number} has {decoder.dim_latent}."
                    )
        return cls(encoder, levels, weights, nested)

    def init(self, seed: int) -> Tree:
        """The first parameters. They are drawn on NumPy, so every backend gets the same bits."""
        key, decoders = random.fold(random.key(seed), "init"), []
        for level, own in enumerate(self.decoders):
            drawn = [x.init(random.fold(key, "decoder", level, at)) for at, x in enumerate(own)]
            decoders.append(drawn if self.nested else drawn[0])
        return {"encoder": self.encoder.init(random.fold(key, "encoder")), "decoders": decoders}

    def decoder_params(self, params: Tree, number: int) -> list[Tree]:
        """The parameters of each decoder of level `number`."""
        own = params["decoders"][number]
        return own if self.nested else [own]

    def encode(
        self, params: Tree, level: Level, batch: Tree, key: Array, train: bool
    ) -> tuple[Array, Array]:
        """`log z` and the KL divergence of each row."""
        x, null = zip(*[viewed(self.encoder, view, batch) for view in level.inputs], strict=True)
        if not level.several_inputs:
            x, null = x[0], null[0]
        elif all(factors is None for factors in null):
            null = None  # type: ignore[assignment]
        result, rows = self.encoder.apply(params["encoder"], x, null, key, train), _rows(batch)
        shapes = {"log_z": (rows, self.encoder.dim_latent), "kl": (rows,)}
        return _checked_pair(f"{type(self.encoder).__name__}.apply", result, shapes)

    def llik(self, params: Tree, number: int, level: Level, batch: Tree, log_z: Array) -> Array:
        """The weighted log-likelihood of each row, under the decoders of level `number`."""
        total, shapes = 0.0, {"reconstruction": None, "llik": (_rows(batch),)}
        parts = self.decoders[number], self.decoder_params(params, number), level.targets
        for decoder, own, view, weight in zip(*parts, self.weights, strict=True):
            result = decoder.forward_with_llik(own, log_z, *viewed(decoder, view, batch))
            name = f"{type(decoder).__name__}.forward_with_llik"
            total = total + weight * _checked_pair(name, result, shapes)[1]
        return total

    def forward(
        self,
        params: Tree,
        number: int,
        level: Level,
        batch: Tree,
        key: Array,
        train: bool,
        smoothing: float,
    ) -> tuple[Array, Array]:
        """The log-likelihood and the KL divergence of each row."""
        log_z, kl = self.encode(params, level, batch, key, train)
        return self.llik(params, number, level, batch, smooth_topics(log_z, smoothing)), kl

    def counts(self, number: int, level: Level, batch: Tree) -> Array:
        """Each row's total over the distinct targets. A continuous one counts 1 a feature."""
        decoders = {v.data: x for v, x in zip(level.targets, self.decoders[number], strict=True)}
        total = array_namespace(batch["mask"]).zeros_like(batch["mask"])
        for position, decoder in decoders.items():
            y = entries(batch["matrices"][position])
            continuous = getattr(decoder, "continuous", False)
            total = total + (decoder.dim_obs if continuous else y.row_sums(y.values))
        return total


def viewed(part: Any, view: View, batch: Tree) -> tuple[Any, Any]:
    """A batch and its null, in the form that an encoder or decoder takes."""
    x, null = (None if at is None else batch["matrices"][at] for at in view)
    return (x, as_null(null)) if getattr(part, "accepts_sparse", False) else densified((x, null))


def _rows(batch: Tree) -> int:
    return batch["mask"].shape[0]


def _listed(what: str, items: Any) -> list[Any]:
    items = items.tolist() if is_array(items) and hasattr(items, "tolist") else items
    if not isinstance(items, Sequence) or not items:
        raise DataError(f"Expected a list that is not empty for {what}, but got {items!r}.")
    return list(items)


def _check_part(kind: str, part: Any) -> None:
    if missing := [name for name in _NEEDS[kind] if not hasattr(part, name)]:
        raise DataError(
            f"Expected an ag.vae.{kind.title()}, but the {type(part).__name__} lacks "
            f"{', '.join(missing)}."
        )


def _checked_pair(name: str, result: Any, shapes: dict[str, Any]) -> tuple[Array, Array]:
    if not isinstance(result, tuple) or len(result) != 2:
        raise DataError(
            f"{name} must return ({', '.join(shapes)}), but it returned {describe_array(result)}."
        )
    for (what, shape), x in zip(shapes.items(), result, strict=True):
        if shape is not None and not (is_array(x) and tuple(x.shape) == shape):
            raise DataError(
                f"{name} must return {what} with the shape {shape}, but it is {describe_array(x)}."
            )
    return result
