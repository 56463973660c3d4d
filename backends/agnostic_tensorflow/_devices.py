"""Devices by the names that all backends use: ``"cpu"`` and ``"gpu:N"``."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import tensorflow as tf

from agnostic.errors import BackendError


@cache
def known_devices() -> dict[str, str]:
    """TensorFlow's name for each device, the default first. Asking starts its runtime."""
    names = [
        f"{kind}:{number}"
        for kind in ("GPU", "CPU")
        for number in range(len(tf.config.list_logical_devices(kind)))
    ]
    return {_short(name): name for name in names}


def default_device() -> str:
    return next(iter(known_devices()))


def device_of(tensor: Any) -> str:
    """The device of a tensor; the default one for a traced tensor that has none yet."""
    name = _short(tensor.device.rpartition("device:")[2])
    return name if name in known_devices() else default_device()


def on_device(device: str | None) -> AbstractContextManager[Any]:
    """A scope that puts new tensors on `device`. `None` leaves the choice to TensorFlow."""
    if device is None:
        return nullcontext()
    known = known_devices()
    if device not in known:
        raise BackendError(
            f"TensorFlow has no device {device!r} here. Choose one of: {', '.join(known)}."
        )
    return tf.device(known[device]) if len(known) > 1 else nullcontext()


def moved(tensor: Any, device: str | None) -> Any:
    """`tensor` on `device`."""
    if device is None or device == device_of(tensor):
        return tensor
    with on_device(device):
        return tf.identity(tensor)


def _short(name: str) -> str:
    return "cpu" if name == "CPU:0" else name.lower()
