"""Quantized state: AdamW with its moments in 16, 8 and 4 bits, on one block and a part of one."""

from agnostic import optim
from agnostic.extend import Tree
from agnostic_conformance._areas._stepping import problem, stepped
from agnostic_conformance._case import Case, CaseContext

_PROBLEM = problem(w=(3, 45))


def _adamw(context: CaseContext, bits: int, params: Tree, grads: list[Tree]) -> list[Tree]:
    rule = optim.Quantized(optim.AdamW(lr=0.01, betas=(0.75, 0.9375)), bits)
    return [{"params": step["params"]} for step in stepped(context, rule, params, grads)]


CASES = [
    Case(
        f"quantized/{bits}-bits",
        _adamw,
        {"bits": bits, "params": _PROBLEM["params"], "grads": _PROBLEM["grads"][:4]},
        # Levels of 16 bits are so close that float32 takes a neighbouring one now and then.
        tolerance=1e-4 if bits == 16 else 1e-5,
        modes=("eager", "bound"),
        quick=bits == 8,
    )
    for bits in (16, 8, 4)
]
