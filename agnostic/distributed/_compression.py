"""`GradientCompressionOptimizer`: data-parallel steps that send few bytes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np

from agnostic.backend._internal import backend_of, describe_array, is_array, numpy_dtype, widened
from agnostic.distributed._agreement import raise_together, together
from agnostic.distributed._communicator import Communicator
from agnostic.distributed._compressor import CompressionConfig, Compressor, Tensors
from agnostic.distributed._optimizer import DistributedOptimizer, Gradients
from agnostic.distributed._wire import NOT_FINITE, Wire
from agnostic.errors import OptimError
from agnostic.optim import Rule
from agnostic.optim._internal import Check, suggest
from agnostic.tree._internal import Tree, describe

_BYTES = Check("a whole number that is not negative", lambda x: type(x) is int and x >= 0)


class GradientCompressionOptimizer(DistributedOptimizer):
    """A `DistributedOptimizer` whose `step` and `all_reduce_gradients` compress what they send.

    What compression leaves out is kept, and added to the next gradient. Gradients that are not
    finite arrive as NaN on every rank, and leave the residuals as they were.

    >>> import agnostic as ag
    >>> config = CompressionConfig("topk", k=1)
    >>> opt = GradientCompressionOptimizer(ag.optim.SGD(), np.zeros(2), compression=config)
    >>> opt.decompress_gradients(opt.compress_gradients(np.array([3.0, 1.0])))
    array([3., 0.])
    >>> opt.residuals
    array([0., 1.])
    """

    _section = "compression"

    def __init__(
        self,
        rule: Rule,
        params: Tree,
        communicator: Communicator | None = None,
        *,
        compression: CompressionConfig | str = "topk",
        shard_state: bool = False,
        compile: bool = True,
    ) -> None:
        super().__init__(rule, params, communicator, shard_state=shard_state, compile=compile)
        paths, layout = self._tree.paths, self._tree.expected
        self._compressor, self._wire = Compressor(paths, layout), Wire(paths, layout)
        self._sizes = [math.prod(shape) * numpy_dtype(dtype).itemsize for shape, dtype in layout]
        self.set_compression_config(compression)

    @property
    def compression_config(self) -> CompressionConfig:
        """The settings that are in force."""
        return self._compressor.config

    @property
    def compression_ratio(self) -> float | None:
        """The gradients' bytes over those sent for them since the config was set; else `None`."""
        return self._dense_bytes / self._sent_bytes if self._sent_bytes else None

    @property
    def residuals(self) -> Tree:
        """A copy of what this rank has yet to send, as a tree like the parameters."""
        kept, tree = self._compressor.residuals, self._tree
        arrays: Gradients = [
            kept[path].copy() if path in kept else np.zeros(shape, widened(dtype))
            for path, (shape, dtype) in zip(tree.paths, tree.expected, strict=True)
        ]
        return self._as_tree(self._placed(arrays))

    def set_compression_config(
        self, config: CompressionConfig | str | None = None, **changes: Any
    ) -> None:
        """Use `config`, a method's name or the present config, with `changes`. Residuals stay."""
        with together(self._communicator):
            config = self.compression_config if config is None else config
            config = CompressionConfig(config) if isinstance(config, str) else config
            if not isinstance(config, CompressionConfig):
                raise OptimError(
                    "Expected a CompressionConfig or the name of a method, such as 'topk', but "
                    f"got {describe_array(config)}."
                )
            known = [field.name for field in fields(config)]
            if unknown := [name for name in changes if name not in known]:
                raise OptimError(
                    f"There is no setting {unknown[0]!r}. {suggest(unknown[0], known)}"
                )
            config = replace(config, **changes)
        self._agree(compression=config)
        self._compressor.configure(config)
        self._dense_bytes = self._sent_bytes = 0

    @np.errstate(over="ignore", invalid="ignore")
    def compress_gradients(self, grads: Tree) -> bytes:
        """`grads` plus the residuals as bytes, which any backend can read. No rank is involved."""
        targets = self._compressor.targets(self._on_host(self._tree.gradients(grads)))
        data = self._encoded(targets)
        self._count(targets, len(data))
        return data

    def decompress_gradients(self, data: bytes) -> Tree:
        """The gradients in bytes of any method, if they are whole and made for these parameters."""
        return self._as_tree(self._placed(self._wire.read(data)))

    def _encoded(self, targets: Tensors) -> bytes:
        entries = self._compressor.encode(targets)
        if not any(entry is NOT_FINITE for entry in entries):
            sent = [x.decoded(*kind) for x, kind in zip(entries, self._tree.expected, strict=True)]
            self._compressor.remember(targets, sent)
        return self._wire.write(entries)

    @np.errstate(over="ignore", invalid="ignore")
    def _reduce(
        self, grads: Gradients, rows: float, fault: Exception | None
    ) -> tuple[Gradients, float]:
        communicator, layout = self._communicator, self._tree.expected
        before = communicator.bytes_sent
        own = self._on_host(grads) if rows and fault is None else [None] * len(layout)
        finite = all(np.isfinite(g).all() for g in own if g is not None)
        tally = np.array([rows, fault is not None, not finite, *[g is not None for g in own]], "f4")
        communicator._sum(tally)
        total, faults, spoilt, *given = tally.tolist()
        if faults:
            raise_together(communicator, fault)
        if spoilt or not total:
            nans = [np.full(shape, np.nan, widened(dtype)) for shape, dtype in layout]
            return self._placed([x if n else None for x, n in zip(nans, given, strict=True)]), total
        # A rank without some gradient still has its residual to send.
        own = [
            np.zeros(shape, widened(dtype)) if g is None and count else g
            for g, count, (shape, dtype) in zip(own, given, layout, strict=True)
        ]
        # Weighting comes first, so that a residual keeps its worth when the shares change.
        targets = self._compressor.targets(own, rows * self.world_size / total)
        if self.compression_config.method == "powersgd":
            means = self._compressor.low_rank_mean(targets, self._mean_over_ranks)
            if all(np.isfinite(x).all() for x in means if x is not None):
                self._compressor.remember(targets, means)
        else:
            means = self._gathered_mean(self._encoded(targets))
        self._count(targets, communicator.bytes_sent - before)
        return self._placed(means), total

    def _gathered_mean(self, data: bytes) -> Gradients:
        first, *others = self._communicator._gather_bytes(data)
        sums = self._wire.read(first.data)
        for message in others:
            for total, x in zip(sums, self._wire.read(message.data), strict=True):
                if total is not None:
                    total += x
        return [None if x is None else x / self.world_size for x in sums]

    def _mean_over_ranks(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        if not arrays:
            return []
        flat = np.concatenate([x.reshape(-1) for x in arrays]) / self.world_size
        self._communicator._sum(flat)
        pieces = np.split(flat, np.cumsum([x.size for x in arrays])[:-1])
        return [y.reshape(x.shape).astype(x.dtype) for x, y in zip(arrays, pieces, strict=True)]

    def _on_host(self, grads: Gradients) -> list[np.ndarray | None]:
        return [None if g is None else self._backend.to_host(g) for g in grads]

    def _count(self, targets: Tensors, sent: int) -> None:
        pairs = zip(self._sizes, targets, strict=True)
        self._dense_bytes += sum(size for size, x in pairs if x is not None)
        self._sent_bytes += sent

    def _own_state(self) -> Tree:
        compressor = self._compressor
        own = {
            "residuals": compressor.residuals,
            "starts": compressor.starts,
            "dense_bytes": self._dense_bytes,
            "sent_bytes": self._sent_bytes,
        }
        return {"config": asdict(compressor.config), "ranks": self._communicator.all_gather(own)}

    def _read_own(self, saved: Tree) -> Callable[[], None]:
        paths, layout, ranks = self._tree.paths, self._tree.expected, saved["ranks"]
        compressor = Compressor(paths, layout)
        compressor.configure(CompressionConfig(**saved["config"]))
        # Only the mean of the residuals matters, so another number of ranks starts from that.
        parts = [ranks[self.rank]] if len(ranks) == self.world_size else ranks
        residuals = {
            path: (shape, widened(x)) for path, (shape, x) in zip(paths, layout, strict=True)
        }
        for part in parts:
            for path, x in _fitting("residual", part["residuals"], residuals).items():
                x /= len(parts)
                compressor.residuals[path] = np.asarray(compressor.residuals.get(path, 0) + x)
        starts = {path: (compressor.start_shape(at), "float32") for at, path in enumerate(paths)}
        compressor.starts = _fitting("factor", parts[0]["starts"], starts)
        counts = [self._checked(x, parts[0][x], _BYTES) for x in ("dense_bytes", "sent_bytes")]

        def commit() -> None:
            self._compressor, (self._dense_bytes, self._sent_bytes) = compressor, counts

        return commit


def _fitting(what: str, saved: Tree, wanted: dict[str, Any]) -> dict[str, np.ndarray]:
    """NumPy copies of saved arrays, if each has the shape and dtype that its path wants."""
    for path, x in saved.items():
        shape, dtype = wanted.get(path, (None, None))
        expected = "nothing" if shape is None else f"{dtype}{list(shape)}"
        if not is_array(x) or describe_array(x) != expected:
            raise OptimError(
                f"The saved {what} of {describe(path)} is {describe_array(x)}, but these "
                f"parameters have {expected} there. Use the state that was made for them."
            )
    return {path: backend_of(x).to_numpy(x) for path, x in saved.items()}
