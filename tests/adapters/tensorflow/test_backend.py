"""What is particular to TensorFlow in the backend: its kinds of array, tracing and AutoGraph."""

import subprocess
import sys
import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.autograph.impl.conversion import is_allowlisted

import agnostic as ag

be = ag.get_backend("tensorflow")
xp = be.xp


def cube(x):
    return xp.sum(x[xp.asarray([0, 1])] ** 3)


def test_every_kind_of_array_is_owned_and_read():
    values = [[0.0], [3.0]]
    slices = tf.IndexedSlices(tf.constant([[1.0], [2.0]]), tf.constant([1, 1]), tf.constant([2, 1]))
    for x in (tf.constant(values), tf.Variable(values), keras.Variable(values), slices):
        assert ag.get_backend(x) is ag.get_backend(be.wrap(x)) is be
        assert be.to_numpy(x).tolist() == values
        assert isinstance(be.asarray(x), tf.Tensor)
        assert be.compile(lambda x: x.T)(x).numpy().tolist() == [[0, 3]]
        assert be.device_of(x) in be.devices()
    assert not be.owns(np.ones(2))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("values", [1.5, [1.5, -2.0]])
def test_narrow_floats_reach_the_host(dtype, values):
    array = be.to_numpy(be.asarray(values, dtype))
    assert (array.dtype.name, array.tolist()) == (dtype, values)


def test_slices_without_a_shape_are_refused():
    with pytest.raises(ag.BackendError, match="dense_shape"):
        be.wrap(tf.IndexedSlices(tf.ones([1]), tf.constant([0])))


def test_copies_do_not_follow_their_source():
    buffer = np.zeros(4096 + 16, "float32")
    aligned = buffer[-buffer.ctypes.data % 64 // 4 :][:4096]
    variable = tf.Variable(aligned)
    copies = be.asarray(aligned), be.asarray(variable)
    aligned += 1
    variable.assign_add(aligned)
    tf.function(lambda: variable.assign_add(aligned), jit_compile=True, autograph=False)()
    be.to_numpy(copies[0])[:] = 1
    assert not np.any(copies)


def test_one_tensor_twice_is_two_parameters_and_a_closure_is_none():
    x = tf.constant(2.0)
    _, grads = be.value_and_grad(lambda p: p[0] * 3 + p[1] * x)([x, x, x])
    assert [float(g) for g in grads] == [3, 2, 0]


def test_stop_gradient():
    assert be.value_and_grad(lambda x: x * be.stop_gradient(x))(tf.constant(3.0))[1] == 3


def test_compiled_functions_nest_in_tapes_and_traces():
    x, compiled = tf.constant([1.0, 2.0]), be.compile(cube)
    gradient = be.value_and_grad(compiled)
    unknown = tf.function(lambda x: gradient(x), [tf.TensorSpec([None])], autograph=False)
    for fn in (gradient, be.compile(gradient), unknown):
        assert fn(x)[1].numpy().tolist() == [3, 12]
    assert be.hvp(compiled, x, x).numpy().tolist() == [6, 24]
    closure = be.value_and_grad(lambda p: be.compile(lambda y: xp.sum(p * y))(x))
    for fn in (closure, be.compile(closure)):
        assert fn(x)[1].numpy().tolist() == [1, 2]
    variable = tf.Variable(x)
    with tf.GradientTape() as tape:
        loss = compiled(variable)
    assert be.to_numpy(tape.gradient(loss, variable)).tolist() == [3, 12]


def test_a_compiled_function_sees_changes_to_a_variable_in_its_closure():
    variable = tf.Variable(1.0)
    read = be.compile(lambda: xp.asarray(variable) * 2)
    assert read() == 2
    variable.assign(4.0)
    assert read() == 8


def test_compile_uses_xla_and_allows_no_results():
    assert be.compile(lambda x: None)(tf.ones(1)) is None
    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA"):
        be.compile(lambda x: tf.strings.length(tf.as_string(x)))(tf.ones(1))


@pytest.mark.parametrize(
    "read",
    [bool, float, int, np.asarray, be.to_numpy, lambda x: bool(x.tensor), lambda x: x[x > 0]],
)
def test_reading_a_traced_value_is_an_error(read):
    with pytest.raises(ag.BackendError, match="cannot branch"):
        be.compile(read)(tf.ones(()))


def test_autograph_leaves_our_code_alone_and_converts_everyone_elses():
    assert all(map(is_allowlisted, (ag.random.normal, ag.convert, xp.sum, be.asarray)))
    assert not is_allowlisted(cube)

    @tf.function
    def branching(x):
        if x > 0:
            x = be.value_and_grad(lambda x: x * x)(x)[1]
        return x

    assert [float(branching(tf.constant(x))) for x in (3.0, -3.0)] == [6, -3]


def test_a_first_use_inside_tf_function_is_silent_and_flips_no_switch(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent("""
            import tensorflow as tf
            import agnostic as ag

            rule = ag.optim.AdamW(lr=0.5, weight_decay=0.0)

            @tf.function(input_signature=[tf.TensorSpec([None, 2])])
            def step(batch):
                params = {"w": tf.ones(2)}
                state = rule.init(params)
                noise = ag.random.uniform(ag.random.key(0, backend="tensorflow"), (2,))
                return rule.update(params, {"w": tf.reduce_sum(batch, 0) + noise}, state)[0]

            print(step(tf.ones((3, 2)))["w"].numpy().round(3), hasattr(tf.ones(1), "T"))
        """)
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert done.stdout == "[0.5 0.5] False\n", done.stderr
    assert "AutoGraph" not in done.stderr


@pytest.mark.parametrize("compile", [True, False])
def test_a_bound_step_inside_tf_function_is_refused_and_loses_nothing(compile):
    opt, g = ag.optim.SGD(lr=0.25).bind(tf.ones(2), compile=compile), tf.ones(2)

    def given(x):
        opt.step(x)

    def captured(x):
        opt.step(g)

    for expected in (0.75, 0.5):
        for step in (given, captured):
            with pytest.raises(ag.OptimError, match="cannot step inside"):
                tf.function(step, autograph=False)(g)
        opt.step(g)
        assert opt.params.numpy().tolist() == [expected] * 2
