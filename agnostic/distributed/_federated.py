"""`FederatedOptimizer`: a server that steps with what its clients learned."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from agnostic import random
from agnostic.backend import convert
from agnostic.backend._internal import (
    FLOATING,
    describe_array,
    dtype_name,
    is_array,
    numpy_dtype,
    widened,
)
from agnostic.distributed import _privacy
from agnostic.distributed._agreement import from_first, layout_of, together
from agnostic.distributed._cohort import (
    ClientInfo,
    Contribution,
    Expected,
    Id,
    candidates,
    check_distinct,
    check_round,
    combined,
    joint_update,
)
from agnostic.distributed._communicator import Communicator
from agnostic.distributed._optimizer import DistributedOptimizer
from agnostic.distributed._privacy import PrivacyConfig
from agnostic.distributed._replica import first_ranks
from agnostic.errors import AgnosticError, DataError, OptimError
from agnostic.optim import Rule
from agnostic.optim._internal import FLAG, Check, integer, number, one_of
from agnostic.tree import flatten, to_paths
from agnostic.tree._internal import Tree, describe

_AGGREGATION = one_of("mean", "median", "trimmed_mean")
_TRIM = number("a number in [0, 0.5)", lambda x: 0 <= x < 0.5)
_DELTA = number("a number in (0, 1)", lambda x: 0 < x < 1)
_PRIVACY = Check("a PrivacyConfig or None", lambda x: isinstance(x, PrivacyConfig | None))


class FederatedOptimizer(DistributedOptimizer):
    """The server of federated learning. `SGD(lr=1)` is FedAvg, `Adam` FedAdam, `Yogi` FedYogi.

    An update is the server's parameters minus the client's after its training, so it points the
    way that a gradient does. `buffers`, such as running statistics, are only ever averaged. The
    server is this process alone, unless a `communicator` is given, whose ranks pool their clients.

    >>> import agnostic as ag
    >>> opt = FederatedOptimizer(ag.optim.SGD(lr=1.0), np.zeros(1))
    >>> opt.step([np.array([1.0]), np.array([5.0])], [ClientInfo("a", 30), ClientInfo("b", 10)])
    >>> opt.params
    array([-2.])
    """

    _section = "federated"

    def __init__(
        self,
        rule: Rule,
        params: Tree,
        communicator: Communicator | None = None,
        *,
        buffers: Tree = None,
        aggregation: str = "mean",
        trim: float = 0.1,
        privacy: PrivacyConfig | None = None,
        seed: int = 0,
        shard_state: bool = False,
        compile: bool = True,
    ) -> None:
        communicator = Communicator() if communicator is None else communicator
        super().__init__(rule, params, communicator, shard_state=shard_state, compile=compile)
        tree, by_path = self._tree, {} if buffers is None else to_paths(buffers)
        with together(communicator):
            self._aggregation = self._checked("aggregation", aggregation, _AGGREGATION)
            self._trim = self._checked("trim", trim, _TRIM)
            self._privacy: PrivacyConfig | None = self._checked("privacy", privacy, _PRIVACY)
            self._key = random.key(seed)
            _check_options(buffers, aggregation, privacy)
            self._buffers = convert(buffers, self._backend, device=self._devices[0])
        settings = {"aggregation": aggregation, "trim": trim, "privacy": privacy, "seed": int(seed)}
        self._agree(layout_of("buffer", buffers), **settings)
        self._buffers = first_ranks(communicator, self._buffers)
        layout = [(tuple(x.shape), dtype_name(x.dtype)) for x in by_path.values()]
        self._expected_buffers = Expected("buffer tree", list(by_path), list(by_path), layout)
        sums = [(shape, widened(dtype)) for shape, dtype in tree.expected]
        self._expected = Expected("update", tree.all_paths, tree.paths, sums)
        self._round = 0
        self._rejected: dict[Id, str] = {}
        self._ledger: _privacy.Ledger = {}
        self._sample: tuple[float, set[Id]] | None = None
        self._released: list[Any] | None = None

    @property
    def buffers(self) -> Tree:
        """The clients' last average of what is not trained."""
        return self._buffers

    @property
    def round(self) -> int:
        """How many rounds have been aggregated."""
        return self._round

    @property
    def rejected(self) -> dict[Id, str]:
        """Why each client that was left out of the last round was, by its id."""
        return dict(self._rejected)

    def select_clients(
        self, available: Iterable[Any], n: int, *, poisson: bool = False
    ) -> list[Any]:
        """`n` of `available`, which are ids or `ClientInfo`, chosen by the seed and the round.

        With `poisson`, each is chosen in secret with probability `n / len(available)`, by the
        operating system's randomness. Only such a choice, used whole, lowers ε.
        """
        clients, ids = candidates(available)
        if self._checked("n", n, integer(1)) > len(ids):
            raise DataError(f"Cannot select {n} clients, since only {len(ids)} are available.")
        if not self._checked("poisson", poisson, FLAG):
            self._sample, key = (1.0, set()), random.fold(self._key, "clients", self._round)
            return [clients[at] for at in sorted(random.permutation(key, len(ids))[:n])]
        draws = from_first(
            self._communicator,
            lambda: _privacy.uniform(self._privacy, len(ids), "clients", self._round),
        )
        chosen = [at for at, draw in enumerate(draws) if draw < n / len(ids)]
        # Choosing again until the result pleases is no longer Poisson sampling.
        self._sample = (1.0 if self._sample else float(n / len(ids))), {ids[at] for at in chosen}
        return [clients[at] for at in chosen]

    def aggregate_updates(
        self, updates: Sequence[Tree], clients: Sequence[ClientInfo], buffers: Any = None
    ) -> Tree:
        """Close a round: return the clients' joint update, and average their `buffers`.

        A client whose trees are misshapen or not finite is left out, with a warning, and appears
        in `rejected`. With `privacy`, this is `apply_differential_privacy`.
        """
        cohort, privacy = self._cohort(updates, clients, buffers), self._privacy
        used = [x for x in cohort if x.fault is None and x.examples]
        layout = self._expected.layout
        if privacy is None:
            event, result = (1.0, 0.0), joint_update(used, layout, self._aggregation, self._trim)
            self._average_buffers(used)
        else:
            rate, sampled = self._sample or (1.0, set())
            # In a sample that was cut down, one client may displace another, beyond the bound.
            rate = rate if {x.id for x in cohort} == sampled else 1.0
            event = rate, privacy.noise_multiplier if privacy.insecure_seed is None else 0.0
            result = from_first(
                self._communicator,
                lambda: _privacy.noisy_update(
                    privacy, [x.update for x in used], layout, self._round
                ),
            )
        self._ledger[event] = self._ledger.get(event, 0) + 1
        self._round, self._sample = self._round + 1, None
        joint = self._as_tree(self._placed(result))
        self._released = None if privacy is None else flatten(joint)[0]
        return joint

    def apply_differential_privacy(
        self, updates: Sequence[Tree], clients: Sequence[ClientInfo]
    ) -> Tree:
        """Close a round: clip each update, add them up with equal weights, and add noise."""
        if self._privacy is None:
            raise OptimError(
                "This optimizer has no privacy settings. Make it with "
                "privacy=ag.distributed.PrivacyConfig(clip_norm, noise_multiplier, cohort)."
            )
        return self.aggregate_updates(updates, clients)

    def step(  # type: ignore[override]
        self,
        updates: Any,
        clients: Sequence[ClientInfo] | None = None,
        buffers: Any = None,
        **inputs: Any,
    ) -> None:
        """Aggregate a round and step the rule. Without `clients`, `updates` is an aggregate.

        With `privacy`, the only aggregate taken is the one that the last round returned.
        """
        if clients is None and buffers is None:
            self._check_noised(updates)
            return super().step(updates, **inputs)
        with self._lock:
            joint = self._tree.gradients(self.aggregate_updates(updates, clients, buffers))  # type: ignore[arg-type]
            if any(x is not None for x in joint):
                self._replica.step(
                    [None if x is None else self._backend.unwrap(x) for x in joint], inputs
                )

    def epsilon(self, delta: float) -> float:
        """The ε spent so far on any one client. It is infinite after a round without true noise."""
        return _privacy.epsilon(self._ledger, self._checked("delta", delta, _DELTA))

    def _check_noised(self, update: Tree) -> None:
        if self._privacy is None:
            return
        given, released = flatten(update)[0], self._released
        if released is None or set(map(id, given)) != set(map(id, released)):
            raise OptimError(
                "This server is private, and that update has not been clipped, noised or counted "
                "in ε. Call step(updates, clients), or pass what aggregate_updates last returned."
            )

    def _cohort(self, updates: Any, clients: Any, buffers: Any) -> list[Contribution]:
        with together(self._communicator):
            check_round(updates, clients, buffers)
            if buffers is not None and self._buffers is None:
                raise DataError("To average buffers, make the optimizer with their first values.")
        cohort = []
        for at, client in enumerate(clients):
            try:
                update = self._expected.read(updates[at])
                own = [] if buffers is None else self._expected_buffers.read(buffers[at])
                cohort.append(Contribution(client.id, client.examples, update, own, None))
            except AgnosticError as error:
                cohort.append(Contribution(client.id, client.examples, [], [], str(error)))
        if self.world_size > 1:
            parts = self._communicator.all_gather([list(x) for x in cohort])
            cohort = [Contribution(*x) for part in parts for x in part]
        check_distinct([x.id for x in cohort])
        self._rejected = {x.id: x.fault for x in cohort if x.fault is not None}
        if self._rejected:
            name, why = next(iter(self._rejected.items()))
            warnings.warn(
                f"Round {self._round + 1} leaves out {len(self._rejected)} of {len(cohort)} "
                f"clients, such as {name!r}: {why}. opt.rejected lists them all.",
                RuntimeWarning,
                stacklevel=3,
            )
        return cohort

    def _average_buffers(self, used: list[Contribution]) -> None:
        leaves, structure = flatten(self._buffers)
        for at, (_, dtype) in enumerate(self._expected_buffers.layout):
            if givers := [x for x in used if x.buffers and x.buffers[at] is not None]:
                arrays: list[Any] = [x.buffers[at] for x in givers]
                mean = combined(arrays, [x.examples for x in givers], self._aggregation, self._trim)
                mean = np.asarray(mean if dtype in FLOATING else np.rint(mean), numpy_dtype(dtype))
                leaves[at] = self._backend.from_host(mean, self._devices[0], copy=False)
        self._buffers = structure.unflatten(leaves)

    def _own_state(self) -> Tree:
        state = {
            "round": self._round,
            "key": self._key.tolist(),
            "buffers": convert(self._buffers, self._backend),
            "ledger": [[*event, rounds] for event, rounds in self._ledger.items()],
        }
        return state if self._privacy is None else {**state, "privacy": asdict(self._privacy)}

    def _read_own(self, saved: Tree) -> Callable[[], None]:
        count = self._checked("round", saved["round"], integer(0))
        key = random.fold(np.array(saved["key"], np.int32))
        ledger = _privacy.read_ledger(saved["ledger"])
        # A state may turn privacy on, but never turns it off or replaces what was asked for.
        privacy = self._privacy
        if privacy is None and "privacy" in saved:
            privacy = PrivacyConfig(**saved["privacy"])
            _check_options(self._buffers, self._aggregation, privacy)
        if layout_of("buffer", saved["buffers"]) != layout_of("buffer", self._buffers):
            raise OptimError(
                "The saved buffers have other paths, shapes or dtypes than this optimizer's. "
                "Make it with the buffers that the run started with."
            )
        by_path, structure = to_paths(saved["buffers"]), flatten(self._buffers)[1]
        buffers = structure.unflatten([by_path[path] for path in structure.paths()])
        buffers = convert(buffers, self._backend, device=self._devices[0])

        def commit() -> None:
            self._round, self._key, self._ledger, self._buffers = count, key, ledger, buffers
            self._privacy, self._sample, self._released, self._rejected = privacy, None, None, {}

        return commit


def _check_options(buffers: Tree, aggregation: str, privacy: Any) -> None:
    by_path = {} if buffers is None else to_paths(buffers)
    for path, x in by_path.items():
        if not is_array(x) or "complex" in dtype_name(x.dtype):
            raise DataError(
                f"Buffers must be real arrays, but {describe(path)} is {describe_array(x)}."
            )
    if privacy is not None and (by_path or aggregation != "mean"):
        raise OptimError(
            "The privacy bound holds for the mean of clipped updates alone. Use "
            "aggregation='mean', and no buffers, which would be released without noise."
        )
