"""What the trainers ask of an encoder and of a decoder."""

from __future__ import annotations

from typing import Any, Protocol, runtime_checkable

from agnostic.backend._internal import Array
from agnostic.tree._internal import Tree


@runtime_checkable
class Encoder(Protocol):
    """From rows to topic proportions. Its methods are pure, and `apply` is compiled.

    `x` and `null` are dense arrays, or tuples of them where the level's input is a tuple. With the
    attribute `accepts_sparse = True`, rows of a sparse matrix arrive as a `SparseBatch` instead,
    and a null as a `BatchNull`.
    """

    dim_latent: int
    """The number of topics."""

    def init(self, key: Array) -> Tree:
        """The first parameters. `key` is a NumPy array, and the trainer moves the result."""

    def apply(
        self, params: Tree, x: Any, null: Any, key: Array, train: bool
    ) -> tuple[Array, Array]:
        """`log_z[rows, topics]` and `kl[rows]`. No row's result may depend on another row."""


@runtime_checkable
class Decoder(Protocol):
    """From topic proportions to the likelihood of rows. `accepts_sparse` works as for `Encoder`."""

    name: str
    dim_obs: int
    """The number of features."""

    def init(self, key: Array) -> Tree:
        """The first parameters. `key` is a NumPy array, and the trainer moves the result."""

    def forward_with_llik(self, params: Tree, log_z: Array, y: Any, null: Any) -> tuple[Any, Array]:
        """The reconstruction of `y`, and the log-likelihood of each of its rows."""
