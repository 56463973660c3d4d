"""What the adapters make of a framework's own model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from agnostic.backend._internal import Array, describe_array
from agnostic.errors import DataError
from agnostic.train._checkpoints import like
from agnostic.train._compiling import model_fallback
from agnostic.train._effects import Effects, current_effects
from agnostic.train._steps import Context, LossFunction, split_loss
from agnostic.tree import leaves, to_paths
from agnostic.tree._internal import Tree, describe_all, describe_mismatch

ModelLoss = Callable[[Any, Tree, Context], Any]
"""`loss(model, batch, ctx)`: a loss function that is given the model in place of parameters."""
_PROBING = ContextVar("probing", default=False)


@dataclass(frozen=True, eq=False, repr=False)
class Trainable:
    """A model as the arguments of a `Learner`, which leaves the model itself alone."""

    loss_fn: LossFunction
    params: Tree
    buffers: Tree
    _write: Callable[[Tree, Tree], None]

    def assign(self, params: Tree, buffers: Tree) -> None:
        """Write trained values, of any backend, into the model. If one does not fit, none is."""
        self._write(like(self.params, params, "parameters"), like(self.buffers, buffers, "buffers"))


class Forward(NamedTuple):
    """What a model did in a call of the user's loss."""

    result: Any
    """What the loss returned."""
    buffers: Tree
    """All the buffers afterwards. One that is unchanged should be the array that was given."""
    params: dict[str, Array] | None = None
    """By path, the values that it left in the parameters which it wrote to."""


def make_trainable(
    run: Callable[[Tree, Tree, Context], tuple[Any, ...]],
    params: Tree,
    buffers: Tree,
    write: Callable[[Tree, Tree], None],
    *,
    constrain: Callable[[Tree], Tree] | None = None,
    skips_unused: bool = False,
) -> Trainable:
    """`run(params, batch, ctx)` gives a `Forward`. It may call `model_fallback().run_eagerly`.

    `constrain` maps the wrapped parameters after each update, and returns a leaf that it leaves
    alone as it is. `skips_unused` says that the framework's optimizers pass over a parameter that
    the loss does not reach.
    """

    def loss_fn(params: Tree, batch: Tree, ctx: Context) -> Any:
        given = {} if ctx.buffers is None else ctx.buffers
        if mismatch := describe_mismatch(buffer_paths, to_paths(given)):
            raise DataError(
                f"The learner lacks the model's buffers: {mismatch}. Give it buffers=model.buffers."
            )
        model_fallback()
        result, changed, overwritten = Forward(*run(params, batch, ctx._replace(buffers=given)))
        loss, aux = split_loss(result)
        if aux.buffers is not None:
            raise DataError("A model keeps its own buffers. Return Aux without any.")
        if (effects := current_effects()) is not None:
            effects.ran = True
            effects.skips_unused |= skips_unused
            if overwritten:
                effects.overwrite(params, overwritten)
            if constrain is not None and ctx.train:
                effects.constrain(params, constrain)
        return loss, aux._replace(buffers=changed if leaves(changed) else None)

    buffer_paths = to_paths(buffers)
    return Trainable(loss_fn, params, buffers, write)


class OwnValues:
    """Warns of a write to a model's own weights during a run, which the learner's copy misses.

    `read` gives, by name, something that changes with each of them.
    """

    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self._read = read
        self._before: dict[str, Any] = {}

    def watch(self, effects: Effects, ignored: Container[str] = ()) -> None:
        """Start, unless that has been done for this learner. `ignored` were donated to it."""
        if self.review not in effects.reviews:
            effects.reviews.append(self.review)
            self._before = {name: x for name, x in self._read().items() if name not in ignored}

    def accept(self) -> list[str]:
        """Take the values to be as they should be, and return the names of those that changed."""
        before, now = self._before, self._read() if self._before else {}
        self._before = {name: now[name] for name in before if name in now}
        return [name for name, x in self._before.items() if x != before[name]]

    def review(self) -> None:
        if written := self.accept():
            warnings.warn(
                f"The model's own {describe_all(written)} changed during the run, which has no "
                "effect: the learner trains a copy. Write to them in the model's call, or assign "
                "the result so far, change it, and make a new trainable and learner.",
                stacklevel=2,
            )


@contextmanager
def probing() -> Iterator[None]:
    """Inside, a step is run only to look at it, so a model should keep no trace of the call."""
    token = _PROBING.set(True)
    try:
        yield
    finally:
        _PROBING.reset(token)


def is_probing() -> bool:
    return _PROBING.get()


def check_arguments(model: Any, kind: Any, expected: str, loss: Any) -> None:
    """Refuse a model that is not of `kind`, and a loss that is no function."""
    if not isinstance(model, kind):
        raise DataError(f"Expected {expected}, but got {describe_array(model)}.")
    if not callable(loss):
        raise DataError(f"loss must be a function loss(model, batch, ctx), not {loss!r}.")
