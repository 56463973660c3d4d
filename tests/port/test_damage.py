"""Saved runs and recordings that hold the wrong things."""

import math
from pathlib import Path

import pytest

import agnostic as ag

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_run_with_an_infinite_count():
    run = ag.snapshot.load(FIXTURES / "run-v1.safetensors")
    with pytest.raises(ag.PortError, match=r"cannot be read.*infinity"):
        ag.port.unpack({**run, "step": math.inf})


def test_a_recording_with_a_list_for_an_array():
    recording = ag.snapshot.load(FIXTURES / "recording-v1.safetensors")
    recording["steps"][0]["loss"] = []
    with pytest.raises(ag.PortError, match=r"recording A cannot be read.*list"):
        ag.port.diff(recording, recording)


def test_a_run_with_a_scalar_for_a_moment():
    run = ag.snapshot.load(FIXTURES / "run-v1.safetensors")
    tensors = [x for layer in run["layers"].values() for x in layer["tensors"].values()]
    state = next(x["state"] for x in tensors if x.get("state"))
    state["m"] = state["m"].sum(keepdims=True).reshape(())
    with pytest.raises(ag.PortError, match=r"cannot be read.*its 'm' \[\]"):
        ag.port.unpack(run)
