"""Train 10 steps, move, train 10 more: four architectures in all six directions."""

import contextlib
import functools

import jax
import numpy as np
import pytest

import agnostic as ag
from port import kit, models

# The builders, the shape of one input, and the dtype: float64 where Adam amplifies rounding.
ARCHITECTURES = {
    "mlp": (kit.mlp(), (4,), "float32"),
    "conv_net": (models.CONV_NET, (4, 5, 3), "float64"),
    "transformer": (models.BLOCK, (3, 8), "float64"),
    "lstm": (models.LSTM, (3, 4), "float32"),
}


@functools.cache
def unbroken(name, framework):
    """The run after 10 steps and after 20, its outputs after 10, and its last ten losses."""
    builders, shape, dtype = ARCHITECTURES[name]
    side = kit.make(framework, builders, kit.adamw(framework))
    side.train(shape, range(10), dtype)
    halfway, outputs = side.export(), side.predict(kit.batch(shape, 99, dtype))
    losses = side.train(shape, range(10, 20), dtype)
    return halfway, side.export(), outputs, losses


def continued(name, framework, run):
    """A target with the framework's own optimizer or else the suggested rule, and the refusal."""
    builders = ARCHITECTURES[name][0]
    side, refusal = kit.make(framework, builders, kit.adamw(framework), seed=1), ""
    try:
        side.load(run)
    except ag.PortError as error:
        side, refusal = type(side)(side.model, error.rule), str(error)
        side.load(run)
    return side, refusal


@pytest.mark.parametrize(("source", "target"), kit.DIRECTIONS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_moved_run_goes_on_as_the_unbroken_one(name, source, target, record_property):
    builders, shape, dtype = ARCHITECTURES[name]
    merges = name == "lstm" and "torch" in (source, target)
    with (
        jax.enable_x64() if dtype == "float64" else contextlib.nullcontext(),
        kit.reported() as said,
    ):
        halfway, finished, outputs, losses = unbroken(name, source)
        side, refusal = continued(name, target, halfway)
        start, there = side.vector(), side.export()
        np.testing.assert_allclose(side.predict(kit.batch(shape, 99, dtype)), outputs, atol=2e-6)
        np.testing.assert_allclose(side.train(shape, range(10, 20), dtype), losses, rtol=1e-5)
        ends = [side.export(), finished, halfway]
        # PyTorch's two biases are compared by their sum, which is what the other model holds.
        measure = kit.make(source if target == "torch" else target, builders)
        vectors = [(measure.load(run), measure.vector())[1] for run in ends]
        if not (merges and source == "torch"):
            back, _ = continued(name, source, there)
            kit.assert_same_bits(back.export(), halfway)
    record_property("gap", float(kit.gap(*vectors)))
    assert kit.gap(*vectors) <= 1e-4
    assert np.linalg.norm(side.vector() - start) > 0.05
    assert ("the eps term" in refusal) == ("keras" in (source, target))
    assert ("two recurrent biases" in refusal) == merges
    assert bool(refusal) == ("keras" in (source, target) or merges)
    differs = name == "conv_net" and "torch" in (source, target)
    assert ("running_variance" in said[0]) == differs == bool(said[0])
