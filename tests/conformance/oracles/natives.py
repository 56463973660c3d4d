"""The real optimizers of PyTorch, optax and Keras, driven by our names for their settings.

Each `run_*` takes the rule's name, its settings, `drop` (the step at which the rate falls and by
what factor, or `None`), the parameters, and a list of gradients. For each step it returns the
"params", and those "evaluated" if the framework gives them.
"""

import inspect

import numpy as np

# Our settings under the frameworks' own names. A tuple of names spreads a tuple of values.
RENAMED = {
    "optax": {
        "lr": "learning_rate",
        "betas": ("b1", "b2", "b3"),
        "etas": ("eta_minus", "eta_plus"),
        "step_sizes": ("min_step_size", "max_step_size"),
        "RMSprop.alpha": "decay",
        "Muon.momentum": "beta",
        "Adafactor.weight_decay": "weight_decay_rate",
        "d": "clipping_threshold",
        "scale_parameter": "multiply_by_parameter_scale",
        "clip_power": "use_clipping",
    },
    "keras": {
        "lr": "learning_rate",
        "betas": ("beta_1", "beta_2"),
        "adam_betas": ("adam_beta_1", "adam_beta_2"),
        "eps": "epsilon",
        "Adafactor.eps": ("epsilon_1", "epsilon_2"),
        "alpha": "rho",
        "beta2_decay": "beta_2_decay",
        "d": "clip_threshold",
        "lr_power": "learning_rate_power",
        **{name: f"{name}_regularization_strength" for name in ("l1", "l2", "l2_shrinkage")},
    },
}


def renamed(like, name, settings):
    names, result = RENAMED.get(like, {}), {}
    for setting, value in settings.items():
        to = names.get(f"{name}.{setting}", names.get(setting, setting))
        result.update(zip(to, value, strict=False) if isinstance(to, tuple) else {to: value})
    return result


def run_torch(name, settings, drop, params, grads):
    import torch

    tensors = {path: torch.tensor(x) for path, x in params.items()}
    optimizer, steps = getattr(torch.optim, name)(tensors.values(), **settings), []
    for t, each in enumerate(grads):
        if drop and t == drop[0]:
            optimizer.param_groups[0]["lr"] *= drop[1]
        for path, g in each.items():
            tensors[path].grad = torch.tensor(g)
        optimizer.step()
        averages = {path: optimizer.state[p].get("ax", p) for path, p in tensors.items()}
        steps.append({"params": _copied(tensors), "evaluated": _copied(averages)})
    return steps


def _copied(tensors):
    return {path: x.numpy().copy() for path, x in tensors.items()}


def _transform(name, settings, drop, usual_lr):
    import optax

    options = renamed("optax", name, settings)
    name = name.lower().replace("schedulefree", "schedule_free_")
    name = "amsgrad" if options.pop("amsgrad", False) else name
    name += "w" if options.pop("decoupled_weight_decay", False) else ""
    if "beta2_decay" in options:
        options["decay_rate"] = -options.pop("beta2_decay")
    if options.pop("adjust_lr_fn", None):
        options["consistent_rms"] = 0.2
    make = getattr(optax, name, None) or getattr(optax.contrib, name)
    takes = inspect.signature(make).parameters
    if drop:
        options["learning_rate"] = optax.piecewise_constant_schedule(settings["lr"], dict([drop]))
    elif takes["learning_rate"].default is inspect.Parameter.empty or name == "adadelta":
        # Without a rate, optax's Adadelta does not change the sign either, and so climbs.
        options["learning_rate"] = usual_lr
    if "weight_decay" in options and "weight_decay" not in takes:
        return optax.chain(optax.add_decayed_weights(options.pop("weight_decay")), make(**options))
    return make(**options)


def run_optax(name, settings, drop, params, grads, usual_lr=None):
    """`usual_lr` is the rate where neither the settings nor optax give one."""
    import jax
    import optax

    transform = _transform(name, settings, drop, usual_lr)

    def step(carry, grads):
        params, state = carry
        updates, state = transform.update(grads, state, params)
        params = evaluated = optax.apply_updates(params, updates)
        if name == "ScheduleFreeAdamW":
            evaluated = optax.contrib.schedule_free_eval_params(state, params)
        return (params, state), {"params": params, "evaluated": evaluated}

    @jax.jit
    def every_step(params, grads):
        return jax.lax.scan(step, (params, transform.init(params)), grads)[1]

    stacked = {path: np.stack([each[path] for each in grads]) for path in params}
    steps = jax.tree.map(np.asarray, every_step(params, stacked))
    return [jax.tree.map(lambda x, t=t: x[t], steps) for t in range(len(grads))]


def run_keras(name, settings, drop, params, grads):
    import keras
    import tensorflow as tf

    (make,) = {x for known, x in vars(keras.optimizers).items() if known.lower() == name.lower()}
    optimizer, steps = make(**renamed("keras", name, settings)), []
    variables = [keras.Variable(x, dtype=x.dtype.name, name=path) for path, x in params.items()]
    optimizer.build(variables)
    step = tf.function(lambda grads: optimizer.apply(grads, variables), autograph=False)
    for t, each in enumerate(grads):
        if drop and t == drop[0]:
            optimizer.learning_rate = settings["lr"] * drop[1]
        step([tf.constant(each[path]) for path in params])
        # Keras offers no way to the averaged point of its schedule-free optimizer.
        steps.append({"params": _copied(dict(zip(params, variables, strict=True)))})
    return steps
