"""The settings that define a run, as JSON values under the names of their options."""

import argparse
import inspect
from collections.abc import Sequence
from typing import Any

from agnostic.cli._topics._parser import positive
from agnostic.data._internal import listing, quote
from agnostic.errors import DataError
from agnostic.vae import TopicModel
from agnostic.vae._internal import DECODERS

Settings = dict[str, Any]

READING_EACH = ("layer", "genome", "feature_type")
READING_ALL = ("raw", "features_in_rows", "header", "row_names", "fractions", "encoding")
_AS_THEY_ARE = (
    "seed",
    "minibatch_size",
    "learning_rate",
    "hidden",
    "refine_steps",
    "anchor_weight",
)
_FIXED = (
    *("topics", "likelihood", "levels", "weight", "anchor", "batch"),
    *(_AS_THEY_ARE + READING_EACH + READING_ALL),
)
_FREE = ("epochs", "backend", "device", "label", "obs")
"""What may change when a run is resumed."""


def given_settings(args: argparse.Namespace, modalities: Sequence[str]) -> Settings:
    """The settings on the command line. Those that can differ by modality become dicts."""
    given = {name: x for name in _FIXED + _FREE if (x := getattr(args, name, None)) is not None}
    for name in given.keys() & {"likelihood", "weight", *READING_EACH}:
        given[name] = _by_modality(name, given[name], modalities)
    for kind in given.get("likelihood", {}).values():
        if kind not in DECODERS:
            raise DataError(f"Unknown --likelihood {quote(kind)}. Choose {listing(DECODERS)}.")
    if "weight" in given:
        if len(modalities) == 1:
            raise DataError("--weight weighs modalities against each other, and there is only one.")
        try:
            given["weight"] = {name: positive(x) for name, x in given["weight"].items()}
        except argparse.ArgumentTypeError as error:
            raise DataError(f"--weight: {error}.") from None
    if "anchor" in given:
        anchors: dict[str, list[str]] = {}
        for topic, features in given["anchor"]:
            anchors.setdefault(str(topic), []).extend(features)
        given["anchor"] = anchors
    return given


def with_defaults(given: Settings, modalities: Sequence[str]) -> Settings:
    """Every setting of a new run, so that a later change of a default cannot alter the run."""
    model = inspect.signature(TopicModel).parameters
    defaults = dict.fromkeys(_FIXED + _FREE) | {"topics": 10, "backend": "numpy"}
    settings = defaults | {name: model[name].default for name in _AS_THEY_ARE} | given
    plain = dict.fromkeys(modalities, model["likelihood"].default)
    return settings | {"likelihood": plain | given.get("likelihood", {})}


def resumed(saved: Settings, given: Settings) -> Settings:
    """The saved settings with the changes that a run allows. Others are refused by name."""
    changes = []
    for name in (name for name in _FIXED if name in given):
        before, now = saved.get(name), given[name]
        if isinstance(before, dict) and name != "anchor":
            now = before | now
        if now != before and not (now is False and before is None):
            changes.append(f"{flag(name)} was {shown(before)} and is now {shown(now)}")
    if changes:
        raise DataError(
            f"The run cannot resume with other settings: {'; '.join(changes)}. Leave them out to "
            "keep the run's own, or start a new run with another --out."
        )
    moved = given.get("backend", saved["backend"]) != saved["backend"]
    free = {name: given[name] for name in _FREE if name in given}
    return saved | ({"device": None} if moved else {}) | free


def model_of(settings: Settings, **more: Any) -> TopicModel:
    """The model that these settings describe."""
    kinds = settings["likelihood"]
    return TopicModel(
        settings["topics"],
        likelihood=kinds if len(kinds) > 1 else next(iter(kinds.values())),
        levels=tuple(settings["levels"] or ()),
        modality_weights=settings["weight"] and dict.fromkeys(kinds, 1.0) | settings["weight"],
        anchors=settings["anchor"] and {int(k): names for k, names in settings["anchor"].items()},
        fractions=bool(settings["fractions"]),
        **{name: settings[name] for name in (*_AS_THEY_ARE, "epochs", "backend", "device")},
        **more,
    )


def flag(name: str) -> str:
    """The option that gives a setting."""
    return f"--{name.replace('_', '-')}"


def shown(value: Any) -> str:
    """A setting's value in words."""
    if isinstance(value, dict):
        if len(value) == 1 and not isinstance(only := next(iter(value.values())), (list, float)):
            return shown(only)
        return ", ".join(f"{name}: {shown(x)}" for name, x in value.items())
    if isinstance(value, (list, tuple)):
        return ",".join(map(str, value))
    if value is None or isinstance(value, bool):
        return {None: "not given", True: "on", False: "off"}[value]
    return str(value)


def _by_modality(name: str, entries: list[str], modalities: Sequence[str]) -> dict[str, str]:
    """`VALUE` is for every modality, and `NAME=VALUE` for one."""
    shared, own = {}, {}
    for entry in entries:
        modality, equals, value = entry.partition("=")
        if equals and modality in modalities:
            own[modality] = value
        elif equals and len(modalities) > 1:
            raise DataError(
                f"{flag(name)} names the modality {quote(modality)}, but the modalities are "
                f"{listing(modalities)}. Name each DATA as NAME=FILE."
            )
        else:
            shared = dict.fromkeys(modalities, entry)
    return shared | own
