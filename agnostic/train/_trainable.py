"""What the adapters make of a framework's own model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agnostic.backend._arrays import describe_array
from agnostic.errors import DataError
from agnostic.train._checkpoints import like
from agnostic.train._steps import Context, LossFunction, split_loss
from agnostic.tree._path import describe_mismatch
from agnostic.tree._structure import Tree, leaves, to_paths

ModelLoss = Callable[[Any, Tree, Context], Any]
"""`loss(model, batch, ctx)`: a loss function that is given the model in place of parameters."""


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


def make_trainable(
    run: Callable[[Tree, Tree, Context], tuple[Any, Tree]],
    params: Tree,
    buffers: Tree,
    write: Callable[[Tree, Tree], None],
) -> Trainable:
    """`run(params, batch, ctx)` gives what the user's loss returned, and the new buffers."""

    def loss_fn(params: Tree, batch: Tree, ctx: Context) -> Any:
        given = {} if ctx.buffers is None else ctx.buffers
        if mismatch := describe_mismatch(to_paths(buffers), to_paths(given)):
            raise DataError(
                f"The learner lacks the model's buffers: {mismatch}. Give it buffers=model.buffers."
            )
        result, changed = run(params, batch, ctx._replace(buffers=given))
        loss, aux = split_loss(result)
        if aux.buffers is not None:
            raise DataError("A model keeps its own buffers. Return Aux with metrics alone.")
        return loss, aux._replace(buffers=changed if leaves(changed) else None)

    return Trainable(loss_fn, params, buffers, write)


def check_arguments(model: Any, kind: Any, expected: str, loss: Any) -> None:
    """Refuse a model that is not of `kind`, and a loss that is no function."""
    if not isinstance(model, kind):
        raise DataError(f"Expected {expected}, but got {describe_array(model)}.")
    if not callable(loss):
        raise DataError(f"loss must be a function loss(model, batch, ctx), not {loss!r}.")
