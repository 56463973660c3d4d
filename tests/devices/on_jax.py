"""What is particular to JAX's second device. `test_second_device.py` runs this."""

import jax
import jax.numpy as jnp
import numpy as np

import agnostic as ag

be = ag.get_backend("jax")


def test_the_gradient_of_an_unused_parameter_has_its_sharding():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("x",))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    params = jax.device_put([jnp.ones(4), jnp.ones(4)], sharding)
    _, grads = be.value_and_grad(lambda params: jnp.sum(params[0] ** 2))(params)
    assert grads[1].sharding == sharding


def test_an_unused_argument_may_be_on_another_device():
    unused, x = (be.asarray(1.0, device=name) for name in ("cpu", "cpu:1"))
    assert be.device_of(be.compile(lambda unused, x: x * 2)(unused, x)) == "cpu:1"


def test_what_is_made_beside_an_uncommitted_array_is_not_committed():
    padded = ag.nn.pad(jnp.ones(2), (1, 0))
    assert be.device_of(padded * be.asarray([1.0, 2, 3], device="cpu:1")) == "cpu:1"


def test_an_eager_gradient_can_cross_devices():
    def loss(w):
        assert be.device_of(w) == "cpu:1"
        moved = be.asarray(w, device="cpu")
        assert be.device_of(moved) == "cpu"
        return jnp.sum(moved**2)

    _, gradient = be.value_and_grad(loss)(be.asarray([1.0, 2.0], device="cpu:1"))
    assert (be.device_of(gradient), gradient.tolist()) == ("cpu:1", [2, 4])


def test_a_bound_optimizer_steps_sharded_parameters():
    sharding = jax.NamedSharding(
        jax.sharding.Mesh(np.array(jax.devices("cpu")), ("x",)), jax.P("x")
    )
    x = np.float32([1, 2, 3, 4])
    opt = ag.optim.SGD(lr=0.25, momentum=0.5).bind(jax.device_put(x, sharding))
    for _ in range(2):
        opt.step(opt.params)
    assert (opt.execution, opt.params.sharding) == ("fused", sharding)
    assert opt.params.tolist() == (0.4375 * x).tolist()
