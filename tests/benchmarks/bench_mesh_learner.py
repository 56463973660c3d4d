"""The learner's step on a mesh of 4 CPU devices, against a jitted and donated optax step."""

import itertools

import jax
import nn_models
import optax
from jax.sharding import AxisType
from timing import interleaved, print_table

import agnostic as ag

STEPS, RATE = 20, 1e-3


def on_mesh(params, kind):
    mesh = jax.make_mesh((4,), ("fsdp",), (kind,))
    rows, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("fsdp"), jax.P()))
    return jax.tree.map(lambda x: jax.device_put(x, whole if len(x) % 4 else rows), params), rows


def ours(loss, params, data, kind):
    learner = ag.train.Learner(loss, on_mesh(params, kind)[0], ag.optim.AdamW(RATE))
    epochs = itertools.count(1)
    return lambda: learner.fit(data, next(epochs), renderer="silent")


def theirs(loss, params, data):
    """Always on Auto axes, since the model states no shardings."""
    (params, rows), optimizer = on_mesh(params, AxisType.Auto), optax.adamw(RATE)
    key = ag.convert(ag.random.key(0), "jax")
    held = [params, optimizer.init(params)]

    def step(params, state, batch, key):
        value, grads = jax.value_and_grad(loss)(params, batch, nn_models.context(key))
        updates, state = optimizer.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    step, key = jax.jit(step, donate_argnums=(0, 1)), jax.device_get(key)

    def epoch():
        for batch in data:
            value, *held[:] = step(*held, jax.device_put(batch, rows), key)
        return jax.block_until_ready((value, held))

    return epoch


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    params, loss = nn_models.model("gpt")
    data = nn_models.batches("gpt", params, STEPS)
    loops = {
        kind.name: ours(loss, params, data, kind) for kind in (AxisType.Auto, AxisType.Explicit)
    }
    times = interleaved({**loops, "optax": theirs(loss, params, data)}, rounds=7)
    ms = {name: 1e3 * x / STEPS for name, x in times.items()}
    rows = [[x, f"{ms[x]:.0f}", f"{ms['optax']:.0f}", f"{ms[x] / ms['optax']:.2f}"] for x in loops]
    print_table(["Axes", "Learner, ms", "optax, ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
