"""A model as porting sees it: layers of known kinds, and where their tensors lie.

Each role has one canonical layout, whatever the framework:

    dense            kernel (in, out), bias
    conv             kernel (*window, in / groups, out), bias
    conv_transpose   the same, as the gradient of a convolution: PyTorch's and Keras's orientation
    embedding        embedding (rows, features)
    *norm            scale, bias, and for batch_norm also mean, variance and count
    lstm, gru        for each gate x: input_kernel_x (in, hidden), hidden_kernel_x (hidden, hidden),
                     and bias_x, or input_bias_x and hidden_bias_x. Gates are ifgo and rzn.
    array            value, as it is
    unknown          value, as it is, though another framework may lay it out in another way

Attention is four dense layers, named query, key, value and out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from agnostic.backend._internal import backend_of
from agnostic.port._findings import Remarks

Shape = tuple[int, ...]

NORMS = ("batch_norm", "layer_norm", "group_norm", "rms_norm", "norm")
"""``"norm"`` is one whose kind cannot be seen."""
GATES = {"lstm": "ifgo", "gru": "rzn"}
UNKNOWN = "unknown"
KINDS = ("dense", "conv", "conv_transpose", "embedding", "array", UNKNOWN, *NORMS, *GATES)
OFFSET = "scale_offset"
"""The setting of a norm that adds a number to its scale before it multiplies, as Gemma's does."""


class Layout(NamedTuple):
    """Where a canonical tensor lies in a framework's: a reshape, a slice and a transposition.

    All three are views, so that one description serves reading and writing.
    """

    shape: Shape
    """The canonical shape."""
    factors: Shape
    slices: tuple[slice, ...] = ()
    order: tuple[int, ...] | None = None

    def read(self, native: np.ndarray) -> np.ndarray:
        """The canonical tensor, which may be a view of `native`."""
        return self._view(native).reshape(self.shape)

    def write(self, native: np.ndarray, value: np.ndarray) -> None:
        """Put a canonical `value` in its place in `native`, which must be C-contiguous."""
        view = self._view(native)
        view[...] = value.reshape(view.shape)

    def _view(self, native: np.ndarray) -> np.ndarray:
        index: Any = (*self.slices, ...)
        view = native.reshape(self.factors)[index]
        return view if self.order is None else view.transpose(self.order)


class Spec(NamedTuple):
    """One of a framework's tensors, without its values."""

    shape: Shape
    dtype: str
    parameter: bool = True
    """False for a buffer."""
    frozen: bool = False
    """Whether the model itself keeps this parameter from being trained."""


class Piece(NamedTuple):
    """The part of a framework's tensor that plays one role."""

    tensor: str
    layout: Layout
    tied: tuple[str, str] | None = None
    """The layer and role that own these values, if this layer only borrows them."""


@dataclass
class Layer:
    """A layer that holds tensors."""

    name: str
    kind: str
    pieces: dict[str, Piece]
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that can be seen, in one convention: `momentum` weighs the new value, for example."""
    module: str = ""
    """The path of the framework's own layer. One of those can hold several of these."""
    channels: int | None = None
    """If the input is a flattened feature map, its channels; 0 if it is not; None if unseen."""
    channels_first: bool = False
    """Whether such an input has all positions of one channel together."""

    @property
    def borrows(self) -> bool:
        """Whether all its tensors belong to other layers, so that a port may leave it out."""
        return all(piece.tied for piece in self.pieces.values())

    @property
    def size(self) -> Shape:
        """The canonical shape of the tensor that says most about the layer."""
        first = f"input_kernel_{GATES.get(self.kind, ' ')[0]}"
        known = [role for role in ("kernel", first, "scale") if role in self.pieces]
        return self.pieces[known[0] if known else min(self.pieces)].layout.shape


@dataclass
class Model:
    """The layers of a model, in the order in which it defines them."""

    framework: str
    layers: dict[str, Layer]
    tensors: dict[str, Spec]
    ordered: bool = True
    """False for a bare tree, whose order says nothing."""
    ported: bool = False
    """Whether it is a ported model, whose tensors have the names and layouts of its source."""
    unsaved: tuple[str, ...] = ()
    """The buffers that it keeps out of its own checkpoints, and so out of a run."""
    doubts: Remarks = field(default_factory=Remarks)
    """Why its layers of the kind "unknown" are that."""

    def pieces(self) -> Iterator[tuple[Layer, str, Piece]]:
        """Every piece, with its layer and role."""
        for layer in self.layers.values():
            for role, piece in layer.pieces.items():
                yield layer, role, piece

    def canonical(self, read: Callable[[str], Any]) -> dict[str, dict[str, np.ndarray]]:
        """Copies by layer and role of what `read` gives for each tensor's name, such as gradients.

        Borrowed tensors are left out, and so are those for which `read` gives None.
        """
        found: dict[str, dict[str, np.ndarray]] = {}
        for layer, role, piece in self.pieces():
            if not piece.tied and (x := read(piece.tensor)) is not None:
                copy = np.array(piece.layout.read(host(x)), order="C")
                found.setdefault(layer.name, {})[role] = copy
        return found


def ported_model(tensors: dict[str, Spec]) -> Model:
    """A ported model, of which only the names of its tensors are known."""
    layers = {
        name: Layer(name, UNKNOWN, {"value": Piece(name, Layout(spec.shape, spec.shape))})
        for name, spec in tensors.items()
    }
    return Model("ported", layers, tensors, ported=True)


def host(x: Any) -> np.ndarray:
    """The values of an array of any backend, without a copy where there need be none."""
    return np.asarray(x) if isinstance(x, np.ndarray | np.generic) else backend_of(x).to_host(x)


def join(*parts: str) -> str:
    """A dotted name, without the parts that are empty."""
    return ".".join(part for part in parts if part)
