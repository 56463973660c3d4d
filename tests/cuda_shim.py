"""The generated CUDA source without a GPU: compiled by NVRTC, and run on the CPU through g++."""

import atexit
import ctypes
import functools
import inspect
import subprocess
import tempfile
from pathlib import Path

import array_api_compat.numpy
import numpy as np
import pytest

import agnostic as ag
from agnostic_numpy._stepper import _NumPyMemory
from agnostic_trace.fusion import _cuda
from agnostic_trace.fusion._cupy import CudaEngine
from agnostic_trace.fusion._in_place import InPlaceStepper

# A block's threads are real threads here, so that the sums across a block are tested too.
HEADER = """
#include <atomic>
#include <barrier>
#include <bit>
#include <math.h>
#include <thread>
#include <vector>
#define __global__
#define __device__
#define __shared__ static
struct Index { unsigned x; };
static thread_local Index threadIdx, blockIdx;
static Index blockDim, gridDim;
static std::barrier<>* meeting;
static void __syncthreads() { meeting->arrive_and_wait(); }
static float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
static unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
static long long __double_as_longlong(double x) { return std::bit_cast<long long>(x); }
static double __longlong_as_double(long long x) { return std::bit_cast<double>(x); }
template <class T> static void atomicMax(T* place, T x) {
    std::atomic_ref<T> shared(*place);
    for (T seen = shared; seen < x && !shared.compare_exchange_weak(seen, x);) {}
}
static float from_float16(unsigned short x) { return std::bit_cast<_Float16>(x); }
static unsigned short to_float16(float x) { return std::bit_cast<unsigned short>((_Float16)x); }
"""
LAUNCHERS = """
template <class Kernel> static void launch(unsigned blocks, unsigned threads, Kernel kernel) {
    std::barrier<> barrier(threads);
    meeting = &barrier, gridDim.x = blocks, blockDim.x = threads;
    std::vector<std::jthread> team;
    for (unsigned t = 0; t < threads; t++) team.emplace_back([=] {
        for (threadIdx.x = t, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) kernel();
    });
}
typedef long long I;
extern "C" void run_loop(I blocks, I threads, I* a, double* b, I* c, double* d, I n) {
    launch(blocks, threads, [=] { loop(a, b, c, d, n); });
}
extern "C" void run_gather(I blocks, I threads, I* a, double* b, double* c, I n) {
    launch(blocks, threads, [=] { gather(a, b, c, n); });
}
"""


GXX = ["g++", "-std=c++20", "-ffp-contract=off", "-fPIC"]


@functools.cache
def workshop():
    """A folder with the header compiled, which is most of the time that a kernel would take."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    header = Path(folder.name, "shim.h")
    header.write_text(HEADER)
    subprocess.run([*GXX, "-xc++-header", header], check=True)
    return header


@functools.cache
def library(source):
    path = workshop().with_name(f"{library.cache_info().currsize}.so")
    command = [*GXX, "-include", workshop(), "-shared", "-xc++", "-", "-o", path]
    subprocess.run(command, input=source + LAUNCHERS, text=True, check=True)
    return ctypes.CDLL(str(path))


class DeviceArray(np.ndarray):
    """Like CuPy's array, it does not mix with NumPy's, and no result of it is a bare number."""

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return on_device(getattr(ufunc, method)(*map(from_device, inputs), **options))

    def __getitem__(self, index):
        return on_device(np.asarray(self)[index])

    def __setitem__(self, index, value):
        np.asarray(self)[index] = from_device(value)


def on_device(x):
    return np.asarray(x).view(DeviceArray)


def from_device(x):
    if type(x) is np.ndarray:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return np.asarray(x) if isinstance(x, DeviceArray) else x


class CuPyOnHost:
    """The functions of `array_api_compat.cupy`, which take only the arguments that those take."""

    @functools.cache  # noqa: B019 (there is one instance)
    def __getattr__(self, name):
        from array_api_compat import cupy

        real, function = getattr(cupy, name), getattr(array_api_compat.numpy, name)
        signature = None if isinstance(real, cupy.ufunc) else inspect.signature(real)

        def call(*args, **options):
            if signature is not None:
                signature.bind(*args, **options)
            args = args if name == "asarray" else map(from_device, args)
            return on_device(function(*args, **options))

        return call


CUPY = CuPyOnHost()


def build(source, name):
    def kernel(grid, block, args):
        assert all(isinstance(x, (DeviceArray, np.int64)) for x in args)
        words = [*grid, *block, *(x.ctypes.data if x.ndim else int(x) for x in args)]
        getattr(library(source), f"run_{name}")(*map(ctypes.c_int64, words))

    return kernel


def use_cuda_on_cpu(monkeypatch, to_host=None):
    """Makes the NumPy backend run the CUDA source. Gives the list of sources that it builds."""
    sources = []

    def noted(source, name):
        if source not in sources:
            sources.append(source)
        return build(source, name)

    def stepper(backend, spec):
        return InPlaceStepper(backend, spec, _NumPyMemory(), CudaEngine(CUPY, noted, to_host))

    monkeypatch.setattr(_cuda, "THREADS", 4)
    monkeypatch.setattr(type(ag.get_backend("numpy")), "fused_step", stepper)
    return sources


@functools.cache
def compile_for_gpu(source):
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source, "step.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["--gpu-architecture=sm_90", *_cuda.OPTIONS])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
