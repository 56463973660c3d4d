"""`DistributedOptimizer`, and the saved state of its kind, whose format is permanent."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, NoReturn

import numpy as np

from agnostic._internal import check_version
from agnostic.backend._internal import Array, describe_array, dtype_name, widened
from agnostic.distributed._agreement import agree, layout_of, together
from agnostic.distributed._buckets import Buckets
from agnostic.distributed._communicator import Communicator
from agnostic.distributed._launch import communicator_of
from agnostic.distributed._replica import Replica, ZeroReplica, first_ranks
from agnostic.errors import AgnosticError, OptimError, SnapshotError
from agnostic.optim import Rule
from agnostic.optim._internal import (
    FLAG,
    Check,
    Parameters,
    needs_no_gradients,
    number,
    plain_value,
    require,
    step_inputs,
    unknown_setting,
)
from agnostic.tree import to_paths
from agnostic.tree._internal import Tree

FORMAT, VERSION = "agnostic.distributed", 1


def written(optimizer: Tree) -> Tree:
    """The state around that of the rule. A subclass adds one section of its own."""
    return {"format": FORMAT, "version": VERSION, "optimizer": optimizer}


def check_state(state: Tree, owner: str, section: str | None) -> None:
    """Refuse what `written` did not give for this kind of optimizer."""
    if not isinstance(state, Mapping) or str(state.get("format")) != FORMAT:
        raise SnapshotError(
            f"Expected what {owner}.state_dict() gave, but got "
            f"{describe_array(state)} that is not that. The state of a plain optimizer goes "
            "to base_optimizer.load_state_dict."
        )
    check_version("This state", state.get("version"), VERSION, SnapshotError)
    wanted = {"format", "version", "optimizer", section or "optimizer"}
    if set(state) != wanted:
        raise SnapshotError(
            f"The state of a {owner} holds {sorted(wanted)}, but this one holds "
            f"{sorted(map(str, state))}. Load it into the kind of optimizer that saved it."
        )


@contextmanager
def reading(section: str | None) -> Iterator[None]:
    """Report a section that holds the wrong things as damaged."""
    try:
        yield
    except AgnosticError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise SnapshotError(
            f"The {section!r} part of this state is damaged ({error!r}). Load an earlier one."
        ) from error


_ROWS = number("a number from 0 to 2**31", lambda x: 0 <= x <= 2**31)

Gradients = list[Array | None]
"""One gradient, or `None`, for each trained parameter, sorted by path."""


class DistributedOptimizer:
    """Steps a copy of rank 0's `params` with the mean of all ranks' gradients.

    Every rank must make the same calls, the constructor and `state_dict` included. The rule sees
    the mean only, so ranks agree on clipping and on skipping a step. With `shard_state`, each rank
    keeps its own part of the rule's state.

    >>> import agnostic as ag
    >>> opt = DistributedOptimizer(ag.optim.SGD(lr=0.5), np.zeros(2))
    >>> opt.step(np.array([1.0, -2.0]), rows=32)
    >>> opt.params, opt.rank, opt.world_size
    (array([-0.5,  1. ]), 0, 1)
    """

    _section: ClassVar[str | None] = None
    """The key of a subclass's own part of the saved state."""

    def __init__(
        self,
        rule: Rule,
        params: Tree,
        communicator: Communicator | None = None,
        *,
        shard_state: bool = False,
        compile: bool = True,
    ) -> None:
        self._communicator = communicator = communicator_of(communicator)
        self._replica: Replica
        with together(communicator):
            if not isinstance(rule, Rule):
                raise OptimError(
                    "Expected a rule, such as ag.optim.AdamW(lr=1e-3), but got "
                    f"{describe_array(rule)}. Of a bound optimizer, pass opt.rule and opt.params."
                )
            shard_state = self._checked("shard_state", shard_state, FLAG)
            Parameters(rule, params)
        self._agree(layout_of("parameter", params), rule=rule, shard_state=shard_state)
        # Before the state is made, since some rules start theirs from the parameters.
        params = first_ranks(communicator, params)
        with together(communicator):
            if shard_state and communicator.world_size > 1:
                self._replica = ZeroReplica(rule, params, communicator, compile=compile)
            else:
                self._replica = Replica(rule, params, compile=compile)
        # Another thread sees the state of one step, a subclass's own included.
        self._lock = self._replica.optimizer._binding.lock
        self._tree, self._backend = self._replica.tree, self._replica.tree.backend
        by_path = to_paths(self.params)
        trained = [by_path[path] for path in self._tree.paths]
        self._devices = [self._backend.device_of(p) for p in trained]
        self._buckets = Buckets(communicator, self._backend, self._tree.expected, trained)

    @property
    def communicator(self) -> Communicator:
        """The processes that train together."""
        return self._communicator

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._communicator.rank

    @property
    def world_size(self) -> int:
        """How many processes there are."""
        return self._communicator.world_size

    @property
    def base_optimizer(self) -> Any:
        """The bound rule, for its settings. If the state is sharded, it holds this rank's part."""
        return self._replica.optimizer

    @property
    def params(self) -> Tree:
        """The parameters, valid until the next step. Setting them changes this rank's alone."""
        return self._replica.params()

    @params.setter
    def params(self, params: Tree) -> None:
        self._replica.set_params(params)

    @property
    def eval_params(self) -> Tree:
        """The parameters to evaluate: the average if the rule keeps one, else `params`."""
        with self._lock:
            return self._replica.eval_params()

    @property
    def lr(self) -> float | None:
        """The rate of the next step. Set it on every rank alike."""
        return self.base_optimizer.lr

    @lr.setter
    def lr(self, lr: Any) -> None:
        self.base_optimizer.lr = lr

    def step(self, grads: Tree = None, *, rows: float = 1, **inputs: Any) -> None:
        """Take one step with the mean gradient. `grads` is this rank's mean over its `rows`.

        A second-order rule takes `fn=` or `value_and_grad=` for this rank's rows instead.
        """
        with self._lock:
            self._step(grads, rows, inputs)

    def all_reduce_gradients(self, grads: Tree, rows: float = 1) -> Tree:
        """The mean of all ranks' `grads`, weighted by their `rows`, as a tree like `params`.

        `None` counts as zero, unless every rank gives it. Half precision comes back as float32.
        """
        means = zip(self._mean(grads, rows)[0], self._tree.expected, strict=True)
        return self._as_tree(
            [None if g is None else self._backend.asarray(g, widened(x)) for g, (_, x) in means]
        )

    def broadcast_parameters(self) -> None:
        """Give every rank the parameters of rank 0."""
        if self.world_size > 1:
            self.params = first_ranks(self._communicator, self.params)

    def sync_state(self) -> None:
        """Give every rank the parameters and rule state of rank 0, bit for bit.

        Ranks on one framework and kind of processor stay equal without this. Others drift by
        rounding. A sharded state has one copy only, and so stays as it is.
        """
        self.broadcast_parameters()
        if self.world_size > 1 and not isinstance(self._replica, ZeroReplica):
            self._replica.load_state(self._communicator.broadcast(self.base_optimizer.state))

    def state_dict(self) -> Tree:
        """A copy of the whole job's state, which any number of ranks and any backend can load."""
        with self._lock:
            state = written(self._replica.state())
            return state if self._section is None else {**state, self._section: self._own_state()}

    def load_state_dict(self, state: Tree) -> None:
        """Load what `state_dict` gave. An error on any rank changes nothing on any."""
        with self._lock, ExitStack() as undo:
            before = self.base_optimizer.state_dict()
            with together(self._communicator):
                check_state(state, type(self).__name__, self._section)
                with reading(self._section):
                    commit = self._read_own(state[self._section] if self._section else None)
                self._replica.load_state(state["optimizer"])
                undo.callback(self.base_optimizer.load_state_dict, before)
            undo.pop_all()
            commit()

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            advice = "Reach the rule's settings through base_optimizer."
            raise unknown_setting(type(self), name, advice)
        object.__setattr__(self, name, value)

    def __reduce__(self) -> NoReturn:
        raise OptimError(
            f"This {type(self).__name__} belongs to its processes and cannot be pickled or copied. "
            "Save params and state_dict(), and give them to a new one."
        )

    def __repr__(self) -> str:
        rule = self.base_optimizer.rule
        return f"<{type(self).__name__} {rule!r}: rank {self.rank} of {self.world_size}>"

    # For subclasses

    def _step(self, grads: Tree, rows: float, inputs: dict[str, Any]) -> bool:
        """Returns whether there was a step. There is none if no rank has rows."""
        rule = self.base_optimizer.rule
        if self.world_size > 1 and "loss_fn" in inputs:
            raise OptimError(
                "Sophia would estimate the Hessian from each rank's own loss, and the ranks would "
                "drift apart. Use the Learner, or estimator='manual' with an all-reduced estimate."
            )
        if needs_no_gradients(rule) and (inputs.get("fn") or inputs.get("value_and_grad")):
            own = inputs.pop("value_and_grad", None) or self._backend.value_and_grad(
                inputs.pop("fn")
            )
            inputs["value_and_grad"] = self._everywhere(own, rows)
            if grads is None:
                self._replica.step([None] * len(self._tree.paths), inputs)
                return True
        means, total = self._mean(grads, rows)
        if "weight" in step_inputs(rule, {}):
            inputs.setdefault("weight", total)
        if total:
            self._replica.step(means, inputs)
        return bool(total)

    def _reduce(
        self, grads: Gradients, rows: float, fault: Exception | None
    ) -> tuple[Gradients, float]:
        """The unwrapped means, valid until the next call, and the rows of all ranks."""
        if self.world_size > 1 or fault is not None or not rows:
            return self._buckets.mean(grads, rows, fault)
        return [None if g is None else self._backend.unwrap(g) for g in grads], rows

    def _own_state(self) -> Tree:
        raise NotImplementedError

    def _read_own(self, saved: Tree) -> Callable[[], None]:
        """Check what `_own_state` gave, and return the call that takes it on."""
        return lambda: None

    def _mean(self, grads: Tree, rows: float) -> tuple[Gradients, float]:
        try:
            rows, leaves = self._checked("rows", rows, _ROWS), self._tree.gradients(grads)
        except AgnosticError as error:
            return self._reduce([], 0, error)
        return self._reduce(leaves, rows, None)

    def _as_tree(self, grads: Gradients) -> Tree:
        """A tree like the parameters, with `None` for those that are frozen."""
        leaves: list[Any] = [None] * len(self._tree.all_paths)
        for position, g in zip(self._tree.positions, grads, strict=True):
            leaves[position] = g
        return self._tree.structure.unflatten(leaves)

    def _placed(self, arrays: Gradients) -> Gradients:
        """NumPy arrays, each moved to its parameter."""
        return [
            None if x is None else self._backend.from_host(np.asarray(x), device, copy=False)
            for x, device in zip(arrays, self._devices, strict=True)
        ]

    def _checked(self, name: str, value: Any, check: Check) -> Any:
        require(type(self).__name__, name, value := plain_value(value), check)
        return value

    def _agree(self, layout: Mapping[str, str] | None = None, **settings: Any) -> None:
        agree(self._communicator, layout or {}, optimizer=type(self).__name__, **settings)

    def _everywhere(self, value_and_grad: Callable[[Tree], Any], rows: float) -> Any:
        """The loss and gradient over all ranks' rows, from those over this rank's."""

        def reduced(params: Tree) -> tuple[Array, Tree]:
            loss, grads = value_and_grad(params)
            # A line search needs the true gradient, so this is never compressed.
            means, total = DistributedOptimizer._reduce(
                self, self._tree.gradients(grads), self._checked("rows", rows, _ROWS), None
            )
            own = np.array([self._backend.to_numpy(loss).item() * rows if rows else 0.0])
            mean = self._communicator.all_reduce(own)[0] / (total or 1)
            dtype = dtype_name(loss.dtype) if hasattr(loss, "dtype") else None
            copies = [None if g is None else self._backend.asarray(g) for g in means]
            return self._backend.asarray(mean.item(), dtype), self._as_tree(copies)

        return reduced
