"""What a framework's model does to its parameters in a step, besides giving them gradients.

A loss function returns none of this, and the user may have wrapped it in one of their own. So a
`Trainable` reports to the step that it finds itself in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from agnostic.backend._internal import Array
from agnostic.distributed import Communicator
from agnostic.errors import DataError
from agnostic.tree import Structure, flatten
from agnostic.tree._internal import Tree

_CURRENT: ContextVar[Effects | None] = ContextVar("effects", default=None)


class Constraint(NamedTuple):
    """A function that a model's parameters go through after each update."""

    fn: Callable[[Tree], Tree]
    structure: Structure
    positions: list[int]
    """Where the model's parameters are among the learner's."""


class Portion:
    """A rank's part in one step of models that average their shards' gradients over the ranks."""

    def __init__(self, world: Communicator, rows: int) -> None:
        self.world, self.rows = world, rows
        self.stated = 0.0
        """The weight that the loss stated on this rank."""
        self.factor = 1.0
        """What to scale this rank's gradients by first. It is set before the backward pass."""
        self.checks: list[Callable[[Array], None]] = []
        """Each model adds one. It is given the step's loss, and raises if that is out of reach."""
        self.until = ExitStack()
        """Is closed when the step ends."""


class Effects:
    """The reports of the models in one step on `params`, by position among its leaves."""

    def __init__(self, params: Tree, reviews: list[Callable[[], None]] | None = None) -> None:
        self._params = params
        self.reviews = [] if reviews is None else reviews
        """What the learner calls when code of the user's has run between steps. It is kept."""
        self.given: list[Any] | None = None
        """The leaves that the loss function was handed, if the step differentiates it for us."""
        self.overwritten: dict[int, Array] = {}
        """The values that the forward pass left in parameters."""
        self.constraints: list[Constraint] = []
        self.ran = False
        """Whether there was a model in the step."""
        self.unsaved: list[str] = []
        """The names of what the models change as they train, and checkpoints cannot hold."""
        self.skips_unused = False
        """Whether a parameter that the loss does not reach is left alone, and so not decayed."""
        self.portion: Portion | None = None
        """Set in a training step on parameters that are sharded over ranks."""

    @contextmanager
    def collecting(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def overwrite(self, params: Tree, values: dict[str, Array]) -> None:
        """Note that a model which was given `params` has left `values` at some of their paths."""
        what = f"writes to its parameter {next(iter(values))!r}"
        if self.given is None:
            raise DataError(
                f"The model {what}, which a TrainStep cannot pass on. Give the learner "
                "model.loss_fn, or move the write into TrainStep.optimize."
            )
        position = dict(zip(flatten(params)[1].paths(), self._find(params, what), strict=True))
        self.overwritten.update({position[path]: x for path, x in values.items()})

    def constrain(self, params: Tree, fn: Callable[[Tree], Tree]) -> None:
        """Note that `params`, as a model was given them, must go through `fn` after the update."""
        constraint = Constraint(fn, flatten(params)[1], self._find(params, "has constraints"))
        if constraint not in self.constraints:
            self.constraints.append(constraint)

    def _find(self, params: Tree, what: str) -> list[int]:
        (leaves, structure), own = flatten(params), flatten(self._params)[1].paths()
        if self.given is None and sorted(structure.paths()) == sorted(own):
            return list(map(own.index, structure.paths()))
        position = {id(x): at for at, x in enumerate(self.given or ())}
        if any(id(x) not in position for x in leaves):
            raise DataError(
                f"The model {what}, but the parameters that it is given are not the learner's "
                "own arrays. Pass them on to model.loss_fn unchanged."
            )
        return [position[id(x)] for x in leaves]


def current_effects() -> Effects | None:
    """Where to report, inside a learner's step."""
    return _CURRENT.get()
