"""Momentum, orthogonalized by Newton-Schulz iteration."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

from agnostic.backend import array_namespace
from agnostic.backend._internal import Array, Leaf, Namespace, Slots, is_array
from agnostic.errors import OptimError
from agnostic.optim._base import MomentSlots
from agnostic.optim._elementwise import TensorRule, Update
from agnostic.optim._formulas import age, bias_correction, decayed, is_on, scalar_slot
from agnostic.optim._rates import Rate
from agnostic.optim._rules import _matrices as mx
from agnostic.optim._rules import _roles
from agnostic.optim._rules._adam import AdamW
from agnostic.optim._rules._nadam import NAdam
from agnostic.optim._settings import (
    BETAS,
    DECAY,
    FINITE,
    FLAG,
    NON_NEGATIVE,
    POSITIVE,
    Check,
    conventions,
    one_of,
    setting,
    several,
    with_values,
)
from agnostic.optim._step import Outcome, StepContext, on_whole
from agnostic.tree._internal import describe_all

_ADAMW, _NADAMW = AdamW(), NAdam(decoupled_weight_decay=True, like="optax")


@dataclass(frozen=True)
class Muon(TensorRule):
    """Muon (Jordan et al., 2024) for matrices, and AdamW for all other tensors.

        m ← μ m + (1 − μ) g
        X = μ m + (1 − μ) g, or m without Nesterov, divided by its Frobenius norm
        X ← a X + (b A + c A²) X           with A = X Xᵀ, `ns_steps` times
        p ← p − lr (s X + λ p)

    `s` is `√max(1, rows / columns)`, and with ``adjust_lr_fn="match_rms_adamw"`` it is
    `0.2 √max(rows, columns)`. optax swaps rows and columns, as it stores weights the other way
    round, corrects the bias of `m`, and gives AdamW the Nesterov step too. Keras leaves out the
    factors `1 − μ`. The iteration runs in float32 or float64, and with ``ns_dtype="bfloat16"``
    rounds each result as PyTorch's does. For a whole model, use `for_transformer`: without
    `roles`, embeddings are matrices like any other, and tensors with more axes go to AdamW with a
    warning.
    """

    lr: Rate = 1e-3
    weight_decay: float = setting(0.1, NON_NEGATIVE, optax=0.0, keras=4e-3)
    momentum: float = setting(0.95, DECAY)
    nesterov: bool = setting(True, FLAG)
    ns_coefficients: tuple[float, float, float] = setting(
        (3.4445, -4.775, 2.0315), several(FINITE, 3)
    )
    eps: float = setting(1e-7, POSITIVE, optax=1e-8)
    ns_steps: int = setting(
        5, Check("an integer from 0 to 99", lambda x: type(x) is int and 0 <= x < 100)
    )
    adjust_lr_fn: str | None = setting(
        None, one_of(None, "original", "match_rms_adamw"), keras="match_rms_adamw"
    )
    adam_lr_ratio: float = setting(1.0, NON_NEGATIVE)
    adam_betas: tuple[float, float] = setting((0.9, 0.999), BETAS)
    adam_weight_decay: float = setting(1e-2, NON_NEGATIVE, optax=0.0, keras=4e-3)
    like: str | None = conventions("torch", "optax", "keras")
    _: KW_ONLY
    ns_dtype: str | None = setting(None, one_of(None, "bfloat16"))
    roles: Any = setting(None, _roles.ROLES)

    slots = ("m", "v")
    _first_moment = MomentSlots(("m",), "momentum")
    _gathers: ClassVar[bool] = False
    _role: ClassVar[_roles.Role | None] = None
    """With `roles`, that of the tensor in hand."""

    def __post_init__(self) -> None:
        if isinstance(self.roles, Mapping):
            object.__setattr__(self, "roles", tuple(self.roles.items()))
        super().__post_init__()

    @classmethod
    def for_transformer(cls, lr: Rate = 1e-3, *, roles: Any = (), **settings: Any) -> Self:
        """Muon for the hidden matrices of a transformer, and AdamW for the rest, at one `lr`.

        Names tell embeddings, heads, convolutions and vectors from hidden matrices. Scanned layers
        and experts are orthogonalized one by one. Steps have the RMS of AdamW's, so its rate is a
        good start, and only the hidden matrices decay.

        A parameter whose name does not say what it is raises an error. `roles` then maps patterns,
        as in `Groups`, to ``"adamw"``, to ``"matrix"``, or to how many of the last axes make the
        rows and the columns. The first that matches decides.

        >>> rule = Muon.for_transformer(3e-3)
        >>> rule = Muon.for_transformer(3e-3, roles={"Dense_2": "adamw", "Dense_*": "matrix"})
        """
        usual = {
            "adjust_lr_fn": "match_rms_adamw",
            "adam_betas": (0.9, 0.95),
            "adam_weight_decay": 0.0,
        }
        return cls(lr, roles=() if roles is None else roles, **{**usual, **settings})

    def _kind(self, path: str) -> Hashable:
        return () if self.roles is None else _roles.role_of(self.roles, path)

    def _check_paths(self, paths: list[str]) -> None:
        super()._check_paths(paths)
        if self.roles is not None:
            _roles.check_names(type(self).__name__, self.roles, paths)

    def _check_shapes(self, shapes: dict[str, tuple[int, ...]]) -> None:
        if self.roles is not None:
            _roles.check_layouts(type(self).__name__, self.roles, shapes)
            return self._check_outputs(shapes)
        if stacks := [path for path, shape in shapes.items() if len(shape) > 2]:
            warnings.warn(
                f"Muon orthogonalizes matrices only, so it steps {describe_all(stacks)} by AdamW: "
                "they have more than two axes, as stacked layers, experts and convolutions do. "
                "Use Muon.for_transformer(), or choose a rule for them with "
                "Groups(Muon(), {pattern: AdamW()}).",
                RuntimeWarning,
                stacklevel=1,
            )
        named = [x for x, shape in shapes.items() if len(shape) == 2 and "embedding" in x.lower()]
        if named and self.like == "keras":
            warnings.warn(
                f"Keras's Muon would give {describe_all(named)} to AdamW by name, but this one "
                "orthogonalizes every matrix. Use Groups(Muon(like='keras'), {pattern: "
                "AdamW(like='keras')}).",
                RuntimeWarning,
                stacklevel=1,
            )

    def _check_outputs(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """GPT-2 has the names of nanoGPT, but stores its weights the other way round."""
        for path, shape in shapes.items() if self.adjust_lr_fn != "match_rms_adamw" else ():
            rule, bias = self._at(path, shape), shapes.get("bias".join(path.rsplit("weight", 1)))
            outputs = shape[-1:] if rule._inputs_first else shape[:1]
            if len(shape) == 2 and rule._stack(shape) and bias not in (None, (1,), shape, outputs):
                raise OptimError(
                    f"The bias of {path!r} shows that its outputs are not on the usual axis, so "
                    "the step would be scaled wrongly. Use adjust_lr_fn='match_rms_adamw'."
                )

    def _at(self, path: str, shape: tuple[int, ...]) -> Self:
        """This rule, knowing the role of one parameter."""
        if self.roles is None:
            return self
        role = _roles.role_of(self.roles, path)
        if _roles.matrix_shape(role, shape) is None:
            raise _roles.unclear(type(self).__name__, [path])
        return with_values(self, roles=None, _role=role)

    def _stack(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """The shape of a tensor's matrices, if it is to be orthogonalized."""
        if self._role is not None:
            return _roles.matrix_shape(self._role, shape)
        return shape if len(shape) == 2 and 0 not in shape else None

    @property
    def _inputs_first(self) -> bool:
        return self.like == "optax" or (self._role is not None and self._role.inputs_first)

    def _init_leaf(self, xp: Namespace, path: str, p: Array) -> Slots:
        return TensorRule._init_leaf(self._at(path, tuple(p.shape)), xp, path, p)

    def update_leaves(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        if self.roles is None:
            return super().update_leaves(ctx, leaves, shared)
        rules = [(self._at(leaf.path, tuple(leaf.p.shape)), leaf) for leaf in leaves]
        return [rule.update_leaves(ctx, [leaf], shared)[0][0] for rule, leaf in rules], {}

    def init_leaf(self, xp: Namespace, p: Array) -> Slots:
        stack = self._stack(tuple(p.shape))
        return {"v": self._second_slot(xp, _reshaped(xp, p, stack))} if stack else {}

    def update_leaf(self, xp: Namespace, p: Array, g: Array, state: Slots, step: Array) -> Update:
        if not (stack := self._stack(tuple(p.shape))):
            return self._adam().update_leaf(xp, p, g, state, step)
        p, g = decayed(self, p, g, decoupled=True)
        mu, t = self.momentum, age(state, "m", step)
        fresh = g if self.like == "keras" else (1 - mu) * g
        m = x = mu * state["m"] + fresh
        if self.like == "optax":
            x = m / bias_correction(xp, mu, t + 1 if self.nesterov else t)
            fresh = fresh / bias_correction(xp, mu, t)

        def finished(x: Array, slots: Slots) -> tuple[Array, Slots]:
            x, new = self._finished(xp, self._orthogonalized(xp, _reshaped(xp, x, stack)), slots)
            return _reshaped(xp, x, tuple(p.shape)), new

        others = {name: y for name, y in state.items() if name != "m"}
        x, new = on_whole(xp, p, finished, mu * x + fresh if self.nesterov else x, others)
        return p - x, {"m": m, **new}

    def _second_slot(self, xp: Namespace, x: Array) -> Array:
        """The first `v` of the matrices `x`."""
        return scalar_slot(xp, x)

    def _finished(self, xp: Namespace, x: Array, state: Slots) -> tuple[Array, Slots]:
        """The step for the orthogonalized matrices `x`, and the slots that this changes."""
        return (self.lr * self._scale(x)) * x, {}

    def _orthogonalized(self, xp: Namespace, x: Array) -> Array:
        def rounded(y: Array) -> Array:
            return _in_bfloat16(xp, y) if self.ns_dtype else y

        (a, b, c), tall, x = self.ns_coefficients, x.shape[-2] > x.shape[-1], rounded(x)
        size, added = xp.sqrt(mx.squares(xp, x)), self.like in ("optax", "keras")
        size = size + self.eps if added else xp.where(size < self.eps, self.eps, size)
        x = rounded(x / rounded(size))
        x = xp.matrix_transpose(x) if tall else x  # so that the Gram matrix is the smaller one
        for _ in range(self.ns_steps):
            gram = rounded(mx.gram(xp, x))
            x = rounded(a * x + rounded(b * gram + c * (gram @ gram)) @ x)
        return xp.matrix_transpose(x) if tall else x

    def _scale(self, p: Array) -> Array:
        outputs, inputs = (p.shape[-1], p.shape[-2]) if self._inputs_first else p.shape[-2:]
        if self.adjust_lr_fn == "match_rms_adamw":
            return 0.2 * math.sqrt(max(outputs, inputs))
        return math.sqrt(max(1, outputs / inputs))

    def _adam(self) -> TensorRule:
        """The rule for tensors that are not matrices."""
        lr: Array = self.lr
        decay = self.adam_weight_decay
        if self.like == "keras" and is_on(ratio := self.adam_lr_ratio):
            ratio = mx.nonzero(array_namespace(ratio), ratio) if is_array(ratio) else ratio
            decay = decay / ratio  # Keras decays at the rate before the ratio
        return with_values(
            _NADAMW if self.like == "optax" and self.nesterov else _ADAMW,
            lr=lr * self.adam_lr_ratio,
            betas=self.adam_betas,
            eps=self.eps,
            weight_decay=decay,
            like=self.like,
        )


def _reshaped(xp: Namespace, x: Array, shape: tuple[int, ...]) -> Array:
    return x if tuple(x.shape) == shape else xp.reshape(x, shape)


def _in_bfloat16(xp: Namespace, x: Array) -> Array:
    """`x` rounded to 8 bits by Veltkamp's splitting. NumPy lacks the dtype, and XLA skips casts."""
    single = xp.astype(x, xp.float32)
    large = single * 2.0**16 + single  # the product is exact, so a fused multiply-add is harmless
    return xp.astype(large - (large - single), x.dtype)
