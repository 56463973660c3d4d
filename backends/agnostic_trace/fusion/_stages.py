"""The order of work within one block of a loop over quantized state.

A code can be made only once the peak of its whole block is known. So a block is gone through in
stages, each a short loop over its elements, and the few values that pass from one stage to the next
wait in arrays of one block's length.
"""

from __future__ import annotations

from typing import NamedTuple

from agnostic_trace.fusion._loop import Loop


class LoopStage(NamedTuple):
    """Line numbers, in order."""

    once: list[int]
    """Computed first, once for the block."""
    each: list[int]
    """Computed for each element."""
    peaks: list[int]
    """Known when the stage ends."""
    kept: list[int]
    """Those of `each` that a later stage needs."""
    fetched: list[int]
    """What an earlier stage kept, and this one needs."""


def stages(loop: Loop) -> list[LoopStage]:
    """The stages of `loop`. All loads are in the first, so any stage may store."""
    number_of: list[int] = []
    alike: list[bool] = []  # whether a line is the same for all elements of a block
    for line in loop.lines:
        operands = line.operands
        number_of.append(max([number_of[x] for x in operands], default=0) + (line.op == "peak"))
        if line.op in ("load", "lane"):
            alike.append(line.op == "load" and line.args[0] in loop.scales)
        else:
            alike.append(line.op == "peak" or all(alike[x] for x in operands))
    _postpone(loop, number_of, alike)
    result = [LoopStage([], [], [], [], []) for _ in range(max(number_of) + 1)]
    for index, (line, number) in enumerate(zip(loop.lines, number_of, strict=True)):
        if line.op == "peak":
            stage = result[number - 1]
            stage.peaks.append(index)
        else:
            stage = result[number]
            (stage.once if alike[index] else stage.each).append(index)
        for operand in line.operands:
            maker = result[number_of[operand]]
            if not alike[operand] and maker is not stage:
                _add(maker.kept, operand)
                _add(stage.fetched, operand)
    return result


def _postpone(loop: Loop, number_of: list[int], alike: list[bool]) -> None:
    """Compute each value in the first stage that uses it, so that fewer have to wait."""
    first_use = {line: number_of[line] for _, line in (*loop.stores, *loop.reductions)}
    for index, line in reversed(list(enumerate(loop.lines))):
        if not alike[index] and line.op != "load":
            number_of[index] = first_use[index]
        number = number_of[index] - (line.op == "peak")
        for operand in line.operands:
            first_use[operand] = min(first_use.get(operand, number), number)


def _add(lines: list[int], line: int) -> None:
    if line not in lines:
        lines.append(line)
