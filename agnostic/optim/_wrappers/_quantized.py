"""A rule whose moments are held in 16, 8 or 4 bits."""

import math
from dataclasses import dataclass
from typing import Any

from agnostic.backend._internal import BLOCK, CODE_BITS, SCALE, Array, Leaf, Namespace, Slots
from agnostic.errors import OptimError
from agnostic.optim._codes import NONZERO, PERIOD, POSITIVE, SIGNED, decoded, encode, encoded
from agnostic.optim._elementwise import TensorRule
from agnostic.optim._rule import Rule
from agnostic.optim._settings import Check, setting
from agnostic.optim._step import Outcome, StepContext, on_whole, scalar_beside
from agnostic.optim._wrappers._wrapper import Wrapper

BITS = Check("16, 8 or 4", lambda x: type(x) is int and x in CODE_BITS.values())


@dataclass(frozen=True)
class Quantized(Wrapper):
    """Hold the moments of `rule` in `bits` bits, with a scale for each block of 128 elements.

    A step decodes them, updates them and the parameter in full precision, and encodes them again.
    A slot with fewer elements than a block stays as it is, beside a scale of 1.
    """

    bits: int = setting(8, BITS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.rule, TensorRule):
            raise OptimError(
                f"Quantized must be directly around a first-order rule, but got "
                f"{type(self.rule).__name__}. Put wrappers outside it."
            )

    def _period(self) -> int:
        return PERIOD

    def _shared_slots(self) -> dict[str, int | float]:
        # Names are checked wherever a state is read, so another version or width is refused.
        return {**self.rule._shared_slots(), f"codes_v1_{self.bits}_bits": BLOCK}

    def _leaf_slots(self, path: str) -> tuple[str, ...]:
        scales = [name + SCALE + kind for name, kind in code_kinds(self.rule).items()]
        return (*self.rule._leaf_slots(path), *scales)

    def _init_leaf(self, xp: Namespace, path: str, p: Array) -> Slots:
        state = self.rule._init_leaf(xp, path, p)
        dtype = getattr(xp, {bits: name for name, bits in CODE_BITS.items()}[self.bits])
        for name, kind in code_kinds(self.rule).items():
            x, scale = state[name], scalar_beside(xp, p, 1, p.dtype)
            if math.prod(p.shape) >= BLOCK and is_moment(xp, self.rule, name, x, p):
                x, scale = on_whole(
                    xp, p, encode, xp, x, kind, dtype, (state["step"], state["step"])
                )
            state[name], state[name + SCALE + kind] = x, scale
        return state

    def eval_leaf(self, xp: Namespace, leaf: Leaf) -> Array:
        return super().eval_leaf(xp, _opened(xp, leaf))

    def update_leaves(self, ctx: StepContext, leaves: list[Leaf], shared: Slots) -> Outcome:
        xp = ctx.xp
        opened = [leaf if leaf.g is None else _opened(xp, leaf) for leaf in leaves]
        stepped, shared = super().update_leaves(ctx, opened, shared)
        return [
            new if old.g is None else Leaf(*new[:3], encoded(xp, new.state, old.state, seen.state))
            for new, seen, old in zip(stepped, opened, leaves, strict=True)
        ], shared


def _opened(xp: Namespace, leaf: Leaf) -> Leaf:
    return Leaf(leaf.path, leaf.p, leaf.g, decoded(xp, leaf.p, leaf.state))


def is_moment(xp: Namespace, rule: Any, name: str, x: Array, p: Array) -> bool:
    """Whether `x`, the first value of one of the `code_kinds` of `rule`, can do with few bits."""
    if (x.shape, x.dtype) != (p.shape, p.dtype):
        return False
    # A slot of a user's rule that does not start at zero may hold a copy of the parameter.
    return code_kinds(rule)[name] != NONZERO or name not in rule.init_leaf(xp, p)


def code_kinds(rule: Any) -> dict[str, str]:
    """The slots of a rule that can do with few bits, and the kind of code for each."""
    kinds = rule._codes
    if kinds is None:
        moments = [(rule._first_moment, SIGNED), (rule._second_moment, POSITIVE)]
        kinds = {name: kind for moment, kind in moments if moment for name in moment.slots}
        kinds = kinds or dict.fromkeys(rule.slots, NONZERO)  # any may be a divisor, or negative
    return {name: kind for name, kind in kinds.items() if name in rule.slots}


def with_bits(rule: Any, bits: int | None) -> Rule:
    """`rule` with the moments of each rule within it held in `bits` bits, or in full for `None`."""
    if isinstance(rule, Quantized):
        return with_bits(rule.rule, bits)
    for index, part in enumerate(rule._parts()):
        rule = rule._with_part(index, with_bits(part, bits), {})
    return Quantized(rule, bits) if bits and isinstance(rule, TensorRule) else rule
