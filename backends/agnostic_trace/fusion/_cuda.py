"""A loop as CUDA source, and the engine that launches it through CuPy.

The source needs no header. One block takes a chunk, and sums are made in a fixed order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from agnostic.backend._arrays import HALF
from agnostic.errors import BackendError
from agnostic_trace.fusion._loop import OPERATORS, Line, Loop, chunk_table
from agnostic_trace.fusion._plan import Engine, Launch

CHUNK = 1 << 13
THREADS = 256
OPTIONS = ("--fmad=false",)
"""Without contracted multiply-adds, a kernel rounds as the same calls do one by one."""

_TYPES = {
    "bool": "bool",
    "int32": "int",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
    **dict.fromkeys(HALF, "unsigned short"),
}
_MATH = """acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh exp expm1 floor hypot log
    log10 log1p log2 nextafter pow sin sinh sqrt tan tanh trunc"""
_REAL_FUNCTIONS = {name: name for name in _MATH.split()} | {"abs": "fabs", "round": "rint"}
_EXPRESSIONS = OPERATORS | {
    "where": "{} ? {} : {}",
    "maximum": "({0} > {1} || {0} != {0}) ? {0} : {1}",
    "minimum": "({0} < {1} || {0} != {0}) ? {0} : {1}",
    "sign": "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)",
    "reciprocal": "1 / {}",
    "isnan": "{0} != {0}",
    "isinf": "{0} == {0} && {0} - {0} != 0",
    "isfinite": "{0} - {0} == 0",
    "logical_and": "{} && {}",
    "logical_or": "{} || {}",
    "logical_xor": "!{} != !{}",
    "logical_not": "!{}",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
}
_FOLDS = {"sum": "{} + {}", "max": _EXPRESSIONS["maximum"], "min": _EXPRESSIONS["minimum"]}

_HALVES = """\
static __device__ float from_bfloat16(unsigned short h) { return __uint_as_float(h * 65536u); }
static __device__ unsigned short to_bfloat16(float x) {
    unsigned bits = __float_as_uint(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#ifdef __CUDA_ARCH__
static __device__ float from_float16(unsigned short h) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h));
    return x;
}
static __device__ unsigned short to_float16(float x) {
    unsigned short h;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x));
    return h;
}
#endif
"""

_KERNELS = """\
extern "C" __global__ void loop(const long long* addresses, const double* scalars,
                                const long long* chunks, double* partials, long long tensors) {{
    __shared__ double lanes[{threads}];
    const long long* chunk = chunks + 3ll * blockIdx.x;
    const long long tensor = chunk[0], end = chunk[1] + chunk[2];
    {before}
    for (long long i = chunk[1] + threadIdx.x; i < end; i += blockDim.x) {{
        {body}
    }}
    {after}
}}

extern "C" __global__ void gather(const long long* firsts, const double* partials,
                                  double* results, long long tensors) {{
    const long long tensor = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (tensor >= tensors) return;
    {gathers}
}}
"""

_ACROSS_BLOCK = """\
lanes[threadIdx.x] = r{row};
    for (unsigned half = blockDim.x / 2; half; half /= 2) {{
        __syncthreads();
        if (threadIdx.x < half) lanes[threadIdx.x] = {fold};
    }}
    if (threadIdx.x == 0) partials[{row}ll * gridDim.x + blockIdx.x] = lanes[0];
    __syncthreads();"""

_ACROSS_CHUNKS = """\
const double* p{row} = partials + {row} * firsts[tensors];
    double r{row} = p{row}[firsts[tensor]];
    for (long long c = firsts[tensor] + 1; c < firsts[tensor + 1]; c++) r{row} = {fold};
    results[{row} * tensors + tensor] = r{row};"""


def source(loop: Loop) -> str:
    """The kernels `loop`, which writes or reduces chunks, and `gather`, which folds the chunks."""
    before = [
        f"auto* __restrict__ a{row} = ({_TYPES[dtype]}*)addresses[{row} * tensors + tensor];"
        for row, dtype in enumerate(loop.arrays)
    ]
    body: list[str] = []
    after, gathers = [], []
    for number, line in enumerate(loop.lines):
        text = f"const {_TYPES[line.dtype]} v{number} = {_expression(loop, line)};"
        (before if line.op == "scalar" else body).append(text)
    body += [f"a{row}[i] = v{number};" for row, number in loop.stores]
    for row, (kind, number) in enumerate(loop.reductions):
        fold, dtype = _FOLDS[kind].format, loop.lines[number].dtype
        carrier = "float" if dtype == "float32" else "double"
        first = {"sum": "0", "max": "-", "min": ""}[kind]
        first += "" if kind == "sum" else "__uint_as_float(0x7F800000)"
        before.append(f"{carrier} r{row} = {first};")
        body.append(f"r{row} = {fold(f'r{row}', f'v{number}')};")
        pair = "lanes[threadIdx.x]", "lanes[threadIdx.x + half]"
        after.append(_ACROSS_BLOCK.format(row=row, fold=fold(*pair)))
        gathers.append(_ACROSS_CHUNKS.format(row=row, fold=fold(f"r{row}", f"p{row}[c]")))
    return _HALVES + _KERNELS.format(
        threads=THREADS,
        before="\n    ".join(before),
        body="\n        ".join(body),
        after="\n    ".join(after),
        gathers="\n    ".join(gathers),
    )


def _expression(loop: Loop, line: Line) -> str:
    if line.op == "load":
        return f"a{line.args[0]}[i]"
    if line.op == "scalar":
        text, given = f"scalars[{line.args[0]} * tensors + tensor]", "float64"
    else:
        names, given = [f"v{arg}" for arg in line.args], loop.lines[line.args[-1]].dtype
        if line.op in _EXPRESSIONS:
            text = _EXPRESSIONS[line.op].format(*names)
        elif line.op == "bitwise_invert":
            text = ("!" if given == "bool" else "~") + names[0]
        elif line.op in _REAL_FUNCTIONS and given.startswith("float"):
            text = f"{_REAL_FUNCTIONS[line.op]}{'f' * (given == 'float32')}({', '.join(names)})"
        else:
            raise BackendError(f"there is no CUDA form of {line.op} for {given}")
    if line.op == "where":
        return text
    return (
        f"to_{line.dtype}({text})"
        if line.dtype in HALF
        else f"from_{given}({text})"
        if given in HALF
        else text
    )


Kernel = Callable[[tuple[int], tuple[int], tuple[Any, ...]], None]


class CudaLaunch(Launch):
    def __init__(self, xp: Any, loop: Loop, kernels: Sequence[Kernel], sizes: np.ndarray) -> None:
        chunks, firsts = chunk_table(sizes, CHUNK)
        self._xp, self._kernels, self._tensors = xp, kernels, sizes.size
        self._chunks, self._firsts = xp.asarray(chunks), xp.asarray(np.append(firsts, len(chunks)))
        self.scalars = xp.zeros((loop.scalars, sizes.size), "float64")
        self._addresses = xp.zeros((len(loop.arrays), sizes.size), "int64")
        self._partials = xp.zeros((len(loop.reductions), len(chunks)), "float64")
        self._results = xp.zeros((len(loop.reductions), sizes.size), "float64")

    def point(self, row: int, addresses: np.ndarray) -> None:
        self._addresses[row] = self._xp.asarray(addresses)

    def reduced(self, row: int) -> Any:
        return self._results[row]

    def run(self) -> None:
        (loop, gather), tensors = self._kernels, np.int64(self._tensors)
        tables = self._addresses, self.scalars, self._chunks, self._partials
        loop((len(self._chunks),), (THREADS,), (*tables, tensors))
        if len(self._results):
            blocks = -(-self._tensors // THREADS)
            gather((blocks,), (THREADS,), (self._firsts, self._partials, self._results, tensors))


class CudaEngine(Engine):
    """`build(source, name)` gives a kernel that is called as a `cupy.RawKernel` is."""

    name = "cuda"

    def __init__(self, xp: Any, build: Callable[[str, str], Kernel]) -> None:
        self.xp, self._build = xp, build

    def prepare(self, loop: Loop, sizes: np.ndarray) -> Launch:
        text = source(loop)
        return CudaLaunch(self.xp, loop, [self._build(text, x) for x in ("loop", "gather")], sizes)

    def run(self, launches: Sequence[CudaLaunch]) -> None:
        for launch in launches:
            launch.run()
