"""A loop as CUDA source.

The source needs no header. One block takes a chunk, and sums are made in a fixed order.
"""

from __future__ import annotations

from collections.abc import Container

from agnostic.backend._internal import BLOCK, HALF, HALF_BLOCK
from agnostic.errors import BackendError
from agnostic_trace.fusion._loop import OPERATORS, Line, Loop
from agnostic_trace.fusion._passes import stages

THREADS = 256
OPTIONS = ("--fmad=false",)
"""Without contracted multiply-adds, a kernel rounds as the same calls do one by one."""

_TYPES = {
    "bool": "bool",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int16": "short",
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
    {header} {{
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

_BY_ELEMENTS = """\
#pragma unroll 4
    for (long long i = chunk[1] + threadIdx.x; i < end; i += blockDim.x)"""

_BY_BLOCKS = f"for (long long i = chunk[1] + j; i - j < end; i += {BLOCK})"

# The bits of magnitudes are ordered as their values are, with NaN above all.
_PEAK_BITS = {
    "float32": ("unsigned", "__float_as_uint(fabsf({}))", "__uint_as_float({})"),
    "float64": (
        "unsigned long long",
        "(unsigned long long)__double_as_longlong(fabs({}))",
        "__longlong_as_double({})",
    ),
}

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


def threads(loop: Loop) -> int:
    """How many threads each block of the grid must have."""
    return BLOCK if loop.blocked else THREADS


def source(loop: Loop) -> str:
    """The kernels `loop`, which writes or reduces chunks, and `gather`, which folds the chunks."""
    before = [
        f"auto* __restrict__ a{row} = ({_TYPES[dtype]}*)addresses[{row} * tensors + tensor];"
        for row, dtype in enumerate(loop.arrays)
    ]
    scalars = [number for number, line in enumerate(loop.lines) if line.op == "scalar"]
    before += _computed(loop, scalars)
    if loop.blocked:
        before.append("const int j = threadIdx.x;")
        body = _by_blocks(loop)
    else:
        numbers = range(len(loop.lines))
        body = _computed(loop, [n for n in numbers if n not in scalars]) + _results(loop, numbers)
    after, gathers = [], []
    for row, (kind, number) in enumerate(loop.reductions):
        fold, dtype = _FOLDS[kind].format, loop.lines[number].dtype
        carrier = "float" if dtype == "float32" else "double"
        first = {"sum": "0", "max": "-", "min": ""}[kind]
        first += "" if kind == "sum" else "__uint_as_float(0x7F800000)"
        before.append(f"{carrier} r{row} = {first};")
        pair = "lanes[threadIdx.x]", "lanes[threadIdx.x + half]"
        after.append(_ACROSS_BLOCK.format(row=row, fold=fold(*pair)))
        gathers.append(_ACROSS_CHUNKS.format(row=row, fold=fold(f"r{row}", f"p{row}[c]")))
    return _HALVES + _KERNELS.format(
        threads=threads(loop),
        header=_BY_BLOCKS if loop.blocked else _BY_ELEMENTS,
        before="\n    ".join(before),
        body="\n        ".join(body),
        after="\n    ".join(after),
        gathers="\n    ".join(gathers),
    )


def _by_blocks(loop: Loop) -> list[str]:
    """Each thread has one element of a block of codes. Those past the end only help to meet."""
    byte = f"[block * {HALF_BLOCK} + j % {HALF_BLOCK}]"
    body = [f"const long long block = i / {BLOCK};", "const bool live = i < end;"]
    for row in loop.packed:
        body.append(f"__shared__ unsigned char u{row}[{BLOCK}];")
        body.append(f"u{row}[j] = a{row}{byte} >> j / {HALF_BLOCK} * 4 & 15;")
    for stage in stages(loop):
        numbers = stage.once + stage.each
        body += _computed(loop, [n for n in numbers if loop.lines[n].op != "scalar"])
        body += [f"if (live) {text}" for text in _results(loop, numbers)]
        peaks = {n: (*_PEAK_BITS[loop.lines[n].dtype], loop.lines[n]) for n in stage.peaks}
        body += [f"__shared__ {x[0]} m{n}; if (j == 0) m{n} = 0;" for n, x in peaks.items()]
        body.append("__syncthreads();")
        for n, (_, bits, _, line) in peaks.items():
            body.append(f"if (live) atomicMax(&m{n}, {bits.format(f'v{line.args[0]}')});")
        body += ["__syncthreads();"] if peaks else []
        for n, (_, _, value, line) in peaks.items():
            body.append(f"const {_TYPES[line.dtype]} v{n} = {value.format(f'm{n}')};")
    for row, number in loop.stores:
        if row in loop.scales:
            body.append(f"if (j == 0) a{row}[block] = v{number};")
        elif row in loop.packed:
            both = f"u{row}[j] | u{row}[j + {HALF_BLOCK}] << 4"
            body.append(f"if (j < {HALF_BLOCK}) a{row}{byte} = {both};")
    return [*body, "__syncthreads();"]


def _computed(loop: Loop, numbers: list[int]) -> list[str]:
    lines = {number: loop.lines[number] for number in numbers}
    return [f"const {_TYPES[x.dtype]} v{n} = {_expression(loop, x)};" for n, x in lines.items()]


def _results(loop: Loop, numbers: Container[int]) -> list[str]:
    return [f"{text};" for text in loop.results(numbers, _FOLDS)]


def _expression(loop: Loop, line: Line) -> str:
    if line.op == "load":
        guarded = loop.blocked and line.args[0] not in loop.scales
        return ("live ? {} : 0" if guarded else "{}").format(loop.entry(line.args[0]))
    if line.op == "lane":
        return "j"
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
