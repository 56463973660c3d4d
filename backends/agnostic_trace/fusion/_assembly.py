"""Reading the width of a kernel's vectors from its assembly."""

import re

_X86 = re.compile(r"^\s*v?(?:add|sub|mul|div|sqrt|min|max)p[sd]\s.*%([xyz])mm\d+\b[^,]*$", re.M)
_X86_BITS = {"x": 128, "y": 256, "z": 512}
_NEON = re.compile(
    r"^\s*f(?:add|sub|mul|div|sqrt|min|max)(?:\.(?:4s|2d)\s|\s+v\d+\.(?:4s|2d))", re.M
)


def vector_bits(assembly: str) -> int:
    """The bits of the widest registers in which it does packed floating-point arithmetic, or 0."""
    widths = [_X86_BITS[letter] for letter in _X86.findall(assembly)]
    return max(widths, default=128 if _NEON.search(assembly) else 0)
