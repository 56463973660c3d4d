"""`Averages`: moving a model between its training weights and their average."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from agnostic.backend._internal import finish
from agnostic_torch._shards import gathered

Weights = dict[torch.Tensor, torch.Tensor]
Aside = dict[torch.Tensor, tuple[torch.Tensor, int]]


@dataclass
class Averages:
    """What the drop-in sets aside in eval mode.

    A host may load other weights into the model in either mode, and tells the optimizer nothing.
    Checksums show when it has.
    """

    aside: Aside | None = None
    """In eval mode: each parameter's training weights, and the checksum of what it holds now."""
    shown: list[int] = field(default_factory=list)
    """A checksum of each set of averages that the host was given, and so may load again."""

    def enter(
        self, params: list[torch.Tensor], averages: Callable[[], Weights], remember: bool
    ) -> None:
        """Write the averages into the model, unless it holds some that were shown before."""
        reloaded = self.shown and sum(map(_checksum, params)) in self.shown
        values = {} if reloaded else averages()
        aside = {p: (p.detach().clone(), _checksum(values.get(p, p))) for p in params}
        total = sum(checksum for _, checksum in aside.values())
        if remember and total not in self.shown:
            self.shown.append(total)
        self._switch(values, aside)

    def leave(self, *, keep_loaded: bool = True, warn: bool = True) -> None:
        """Put the training weights back, but not over weights that were loaded in the meantime."""
        values = {}
        for p, (weights, checksum) in (self.aside or {}).items():
            if not keep_loaded or _checksum(p) in (checksum, _checksum(weights)):
                values[p] = weights
        if warn and (loaded := len(self.aside or {}) - len(values)):
            warnings.warn(
                f"{loaded} of the model's weights were overwritten while the optimizer was in eval "
                "mode. Training goes on from the new values, but the optimizer's average is that "
                "of the old ones. Load the optimizer's state dict that was saved with them, or "
                "make a new optimizer.",
                RuntimeWarning,
                stacklevel=3,
            )
        self._switch(values, None)

    def _switch(self, values: Weights, aside: Aside | None) -> None:
        def commit() -> None:
            for p, value in values.items():
                p.detach().copy_(value)
            self.aside = aside

        finish(commit)


def _checksum(x: torch.Tensor) -> int:
    """A number that depends on the bits of `x`, and not on its device, layout or sharding."""
    values = gathered(x.detach()).cpu().contiguous()
    return zlib.crc32(values.view(-1).view(torch.uint8).numpy().data)
