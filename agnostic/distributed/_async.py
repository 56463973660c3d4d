"""`AsyncOptimizer`: a server that takes gradients as they arrive, however old."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from agnostic.backend._internal import describe_array, widened
from agnostic.distributed._agreement import together
from agnostic.distributed._communicator import Communicator
from agnostic.distributed._optimizer import DistributedOptimizer
from agnostic.errors import OptimError
from agnostic.optim import Rule
from agnostic.optim._internal import (
    NON_NEGATIVE,
    SHARE,
    integer,
    one_of,
    optional,
    plain_value,
    require,
    setting,
    settle,
)
from agnostic.tree._internal import Tree

_COUNT = integer(0)


@dataclass(frozen=True)
class StalenessCompensation:
    """The factor for a gradient that is `s` updates old.

    ``"none"`` is 1, ``"linear"`` is `1 / (1 + s)`, ``"exponential"`` is `decay ** s`, and
    ``"polynomial"`` is `(1 + s) ** -degree`.

    >>> StalenessCompensation("polynomial", degree=2).factor(3)
    0.0625
    """

    kind: str = setting("linear", one_of("none", "linear", "exponential", "polynomial"))
    decay: float = setting(0.9, SHARE)
    degree: float = setting(2, NON_NEGATIVE)

    def __post_init__(self) -> None:
        settle(self)

    def factor(self, staleness: int) -> float:
        """What a gradient of this age is multiplied by."""
        require("StalenessCompensation", "staleness", staleness := plain_value(staleness), _COUNT)
        if self.kind == "exponential":
            return self.decay**staleness
        return (1.0 + staleness) ** -{"none": 0, "linear": 1, "polynomial": self.degree}[self.kind]


class AsyncOptimizer(DistributedOptimizer):
    """Scales each gradient by its age, and refuses one that is older than `max_staleness`.

    It lives on the server, which is this process alone unless a `communicator` is given. A worker
    notes `updates` with the parameters that it gets; the staleness is how far that has moved since.

    >>> import numpy as np
    >>> import agnostic as ag
    >>> opt = AsyncOptimizer(ag.optim.SGD(lr=1.0), np.zeros(1), max_staleness=4)
    >>> [opt.apply_delayed_gradients(np.ones(1), staleness) for staleness in (3, 5)]
    [True, False]
    >>> opt.params, opt.updates, opt.refused
    (array([-0.25]), 1, 1)
    """

    _section = "staleness"

    def __init__(
        self,
        rule: Rule,
        params: Tree,
        communicator: Communicator | None = None,
        *,
        max_staleness: int | None = None,
        compensation: StalenessCompensation | str = "linear",
        shard_state: bool = False,
        compile: bool = True,
    ) -> None:
        communicator = Communicator() if communicator is None else communicator
        super().__init__(rule, params, communicator, shard_state=shard_state, compile=compile)
        self._updates = self._refused = 0
        self.max_staleness = max_staleness
        self.set_staleness_compensation(compensation)

    @property
    def max_staleness(self) -> int | None:
        """The greatest age that is still applied, or `None` for any. It may be set."""
        return self._max_staleness

    @max_staleness.setter
    def max_staleness(self, limit: int | None) -> None:
        with together(self._communicator):
            limit = self._checked("max_staleness", limit, optional(_COUNT))
        self._agree(max_staleness=limit)
        self._max_staleness = limit

    @property
    def staleness_compensation(self) -> StalenessCompensation:
        """The compensation that is in force."""
        return self._compensation

    @property
    def updates(self) -> int:
        """How many steps have been taken: the version of `params`."""
        return self._updates

    @property
    def refused(self) -> int:
        """How many gradients were too old."""
        return self._refused

    def set_staleness_compensation(self, compensation: StalenessCompensation | str) -> None:
        """Use this compensation, or the one of this name, from now on."""
        with together(self._communicator):
            if isinstance(compensation, str):
                compensation = StalenessCompensation(compensation)
            if not isinstance(compensation, StalenessCompensation):
                raise OptimError(
                    "Expected a StalenessCompensation or the name of one, such as 'linear', but "
                    f"got {describe_array(compensation)}."
                )
        self._agree(compensation=compensation)
        self._compensation = compensation

    def step(self, grads: Tree = None, *, rows: float = 1, **inputs: Any) -> None:
        """Take one step with gradients that are fresh."""
        with self._lock:
            self._updates += self._step(grads, rows, inputs)

    def apply_delayed_gradients(self, grads: Tree, staleness: int, **inputs: Any) -> bool:
        """Step with `grads`, taken `staleness` updates ago. Returns whether they were used.

        On several ranks, each gives a gradient with its own age, and those in time are averaged.
        """
        with together(self._communicator):
            staleness, leaves = (
                self._checked("staleness", staleness, _COUNT),
                self._tree.gradients(grads),
            )
        in_time = self._max_staleness is None or staleness <= self._max_staleness
        if in_time and (factor := self._compensation.factor(staleness)) != 1:
            xp = self._backend.xp
            # The product of a half-precision gradient could round to zero.
            leaves = [
                None
                if g is None
                else xp.astype(g, getattr(xp, widened(dtype)), copy=False) * factor
                for g, (_, dtype) in zip(leaves, self._tree.expected, strict=True)
            ]
        means, used = self._reduce(leaves, int(in_time), None)
        with self._lock:
            if used:
                self._replica.step(means, inputs)
                self._updates += 1
            self._refused += self.world_size - int(used)
        return in_time

    def _own_state(self) -> Tree:
        return {
            "updates": self._updates,
            "refused": self._refused,
            "max_staleness": self._max_staleness,
            "compensation": asdict(self._compensation),
        }

    def _read_own(self, saved: Tree) -> Callable[[], None]:
        counts = [self._checked(name, saved[name], _COUNT) for name in ("updates", "refused")]
        limit = self._checked("max_staleness", saved["max_staleness"], optional(_COUNT))
        compensation = StalenessCompensation(**saved["compensation"])

        def commit() -> None:
            self._updates, self._refused = counts
            self._max_staleness, self._compensation = limit, compensation

        return commit
