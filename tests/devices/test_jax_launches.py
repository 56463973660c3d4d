"""On a GPU, JAX's programs are compiled without overlapping launches, where XLA has a race."""

import numpy as np
import pytest

import agnostic as ag
from support import BACKENDS

pytestmark = pytest.mark.parametrize("be", {"jax"} & {*BACKENDS}, indirect=True)
X = np.arange(7, dtype="float32")


@pytest.fixture
def compiled(be, monkeypatch):
    """The name and the options of each program, compiled as if there were a GPU."""
    import jax
    from jax._src import compiler

    from agnostic_jax._jit import compiler_options

    found, native = [], compiler.backend_compile_and_load

    def spy(backend, module, devices, options, *rest):
        found.append((module.operation.attributes["sym_name"].value, options.env_option_overrides))
        return native(backend, module, devices, options, *rest)

    monkeypatch.setattr(compiler, "backend_compile_and_load", spy)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    compiler_options.cache_clear()
    yield found
    compiler_options.cache_clear()


def test_functions_steps_and_learners_have_the_option(be, compiled):
    def loss(w, x, ctx):
        return be.xp.sum((w - x) ** 2) / 2

    def in_sequence(call, name):
        compiled.clear()
        np.testing.assert_array_equal(call(), X)
        options = [dict(x) for title, x in compiled if title == name]
        assert options and all(x == {"xla_gpu_enable_pdl": False} for x in options), compiled

    def step():
        opt = ag.optim.SGD(lr=1.0).bind(be.asarray(0 * X))
        opt.step(be.asarray(-X))
        return opt.params

    learner = ag.train.Learner(loss, be.asarray(0 * X), ag.optim.SGD(lr=1.0))
    in_sequence(lambda: be.compile(lambda x: x + 1)(be.asarray(X - 1)), "jit_guarded")
    in_sequence(step, "jit_step")
    in_sequence(lambda: learner.fit([X], renderer="silent").model, "jit_guarded")


def test_a_compiled_function_still_runs_inside_other_transforms(be, compiled):
    import jax

    total = be.compile(lambda x: be.xp.sum(x * x) / 2)
    assert total(be.asarray(X)) == 45.5
    for gradient in (jax.grad(total), jax.jit(jax.grad(total)), be.compile(jax.grad(total))):
        np.testing.assert_array_equal(gradient(be.asarray(X)), X)


def test_an_xla_without_the_option_compiles_as_usual(be, compiled, monkeypatch):
    monkeypatch.setattr("agnostic_jax._jit._IN_SEQUENCE", {"xla_gpu_unknown": False})
    np.testing.assert_array_equal(be.compile(lambda x: x + 1)(be.asarray(X - 1)), X)
