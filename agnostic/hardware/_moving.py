"""Copies of a bound optimizer, on its own device or another."""

from __future__ import annotations

from agnostic.backend import Backend, convert, get_backend
from agnostic.errors import BackendError
from agnostic.hardware._meter import device_of, wait
from agnostic.optim._internal import Binding


def find_device(backend: Backend, wanted: str) -> tuple[Backend, str]:
    """The backend and device that `wanted`, such as ``"gpu"``, means for arrays of `backend`."""
    kind = wanted.partition(":")[0]
    try:
        if backend.counterpart and not any(x.startswith(kind) for x in backend.devices()):
            backend = get_backend(backend.counterpart)
        return backend, backend.resolve_device(wanted)
    except BackendError as error:
        raise BackendError(f"The optimizer cannot move to {wanted!r}. {error}") from error


def copy_of(binding: Binding, backend: Backend, device: str, *, compile: bool) -> Binding:
    """An optimizer that would go on as `binding` does, and shares no memory with it."""
    with binding.lock:
        params = convert(binding.params(), backend, device=device)
        copy = Binding(binding.rule, params, donate=True, compile=compile)
        copy.load_state(binding.state())
    wait(copy)  # a device that works asynchronously reports a failure only now
    return copy


def move(binding: Binding, wanted: str) -> None:
    """Put `binding` on another device. The old arrays are let go only once the new are whole."""
    backend, device = find_device(binding.backend, wanted)
    with binding.lock:
        if (backend, device) == (binding.backend, origin := device_of(binding)):
            return
        try:
            copy = copy_of(binding, backend, device, compile=binding._compile)
        except Exception as error:  # each framework has its own error for running out of memory
            # Its traceback would keep the half-made copy alive on the device.
            reason = f"{type(error).__name__}: {error}"
        else:
            return binding.adopt(copy)
    raise BackendError(
        f"The optimizer could not be moved to {device}, and is still whole on {origin} ({reason}). "
        "If memory ran out, free some, or shrink the state with EdgeOptimizer.reduce_precision."
    )
