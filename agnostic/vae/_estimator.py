"""scikit-learn's conventions for an estimator, without scikit-learn."""

from __future__ import annotations

import importlib
import inspect
from typing import Any, Self

from agnostic.errors import DataError
from agnostic.optim._settings import suggest


class NotFittedError(DataError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` tells whether a model is fitted."""


class Estimator:
    """Keeps its constructor's arguments as attributes, unchanged, and checks them in `fit`."""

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
