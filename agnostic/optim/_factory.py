"""Making rules from names and configs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from agnostic.errors import OptimError
from agnostic.optim import _registry
from agnostic.optim._config import from_config
from agnostic.optim._rule import Rule
from agnostic.optim._wrappers._wrapper import Nest

Class = TypeVar("Class", bound=type)


def create(name: str, /, **settings: Any) -> Rule:
    """The rule or wrapper with this name, whatever its case, hyphens and underscores.

    A setting that is a rule or a schedule may be given as the object or as its config.

    >>> create("adamw", lr=0.01).lr
    0.01
    """
    if "name" in settings:
        raise OptimError("Give the rule's name once, as the first argument: create('adamw').")
    return from_config({"name": name, **settings})


def available() -> list[str]:
    """The names of the rules, registered ones included. `create` also knows the wrappers."""
    return [name for name, cls in _registry.known(Rule).items() if not issubclass(cls, Nest)]


class OptimizerFactory:
    """Makes rules from plain data. All factories in a process know the same names.

    >>> factory = OptimizerFactory()
    >>> rule = factory.create({"name": "clip", "global_norm": 1.0, "rule": {"name": "adam"}})
    >>> type(rule.rule).__name__, "adam" in factory.available_variants
    ('Adam', True)
    """

    @staticmethod
    def create(config: Mapping[str, Any]) -> Rule:
        """The rule that `config` describes, as the `config` of a bound optimizer does."""
        return from_config(config)

    @staticmethod
    def create_by_name(name: str, /, **settings: Any) -> Rule:
        """The same as `ag.optim.create`."""
        return create(name, **settings)

    @property
    def available_variants(self) -> list[str]:
        """The same as `ag.optim.available`."""
        return available()

    @staticmethod
    def register(recipe: Class, name: str | None = None) -> Class:
        """Let configs and serialized optimizers name a rule or a schedule of your own.

        The name is that of the class unless one is given. This also works as a decorator.
        """
        _registry.register(recipe, name)
        return recipe
