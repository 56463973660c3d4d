"""scikit-learn's conventions for an estimator, without scikit-learn."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from agnostic.data import Counts
from agnostic.data._internal import are_named, is_frame
from agnostic.errors import DataError
from agnostic.optim._internal import suggest


class NotFittedError(DataError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` tells whether a model is fitted."""


class Estimator:
    """Keeps its constructor's arguments as attributes, unchanged, and checks them in `fit`."""

    _sklearn_output_config: Mapping[str, str] = {}  # `clone` copies it by this name

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {name: x.default for name, x in inspect.signature(cls).parameters.items()}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, by name."""
        return {name: getattr(self, name) for name in self._defaults()}

    def set_params(self, **params: Any) -> Self:
        """Change some of the constructor's arguments."""
        known = self._defaults()
        if unknown := [name for name in params if name not in known]:
            hint = suggest(unknown[0], known)
            raise DataError(f"{type(self).__name__} has no argument {unknown[0]!r}. {hint}")
        vars(self).update(params)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """Have `transform` return a DataFrame (``"pandas"``) or an array (``"default"``)."""
        if transform is not None:
            self._sklearn_output_config = {"transform": _container(transform)}
        return self

    def _output(self, values: np.ndarray, columns: np.ndarray, data: Any) -> Any:
        """`values` as `set_output` asks, or else as scikit-learn's own setting does."""
        kind = self._sklearn_output_config.get("transform")
        if kind is None and (sklearn := sys.modules.get("sklearn")):
            kind = sklearn.get_config()["transform_output"]
        if kind != "pandas":
            return values
        try:
            pandas = importlib.import_module("pandas")
        except ImportError as error:
            raise DataError("Output as a DataFrame needs pandas: pip install pandas") from error
        return pandas.DataFrame(values, _row_names(data), columns)

    def __repr__(self) -> str:
        defaults = self._defaults()
        changed = [
            f"{name}={value!r}"
            for name, value in self.get_params().items()
            if repr(value) != repr(defaults[name])
        ]
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        utils = importlib.import_module("sklearn.utils")  # only scikit-learn itself asks

        return utils.Tags(
            estimator_type=None,
            target_tags=utils.TargetTags(required=False),
            transformer_tags=utils.TransformerTags(preserves_dtype=["float32"]),
            input_tags=utils.InputTags(sparse=True, positive_only=True),
        )


def _container(kind: Any) -> str:
    if kind not in ("default", "pandas"):
        raise DataError(f"The output of transform must be 'default' or 'pandas', not {kind!r}.")
    return kind


def _row_names(data: Any) -> Any:
    """The names that `data`, or the first of its modalities that has any, gives its rows."""
    if isinstance(data, Mapping):
        return next((x for x in map(_row_names, data.values()) if x is not None), None)
    if isinstance(data, Counts):
        return list(data.rows) if are_named(data.rows) else None
    return data.index if is_frame(data) else getattr(data, "obs_names", None)
