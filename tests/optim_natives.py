"""Each rule in each convention, beside the real optimizer. As a script, it prints the gaps."""

import functools
from dataclasses import dataclass, field

import numpy as np

import agnostic as ag
from optim_problem import GRADS, PARAMS, SHAPES, gap, gradients, run

DROP_AT, DROP = 50, 0.3
"""Cases with a rate of their own lower it on the way, which shows where each buffer holds it."""

ALL, T, X, K = "torch optax keras", "torch", "optax", "keras"
ADAM = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-5}
DECAY = {"weight_decay": 0.1}
DECOUPLED = {**DECAY, "decoupled_weight_decay": True}

# The rule, the frameworks that have it, and options. Each pair also runs with its defaults.
OPTIONS = [
    ("SGD", ALL, {"lr": 0.01, "momentum": 0.9, **DECAY}),
    ("SGD", ALL, {"lr": 0.01, "momentum": 0.8, "nesterov": True}),
    ("SGD", T, {"lr": 0.01, "momentum": 0.9, "dampening": 0.3}),
    ("Adam", ALL, {**ADAM, **DECAY}),
    ("Adam", ALL, {**ADAM, "amsgrad": True}),
    ("AdamW", ALL, {**ADAM, **DECAY}),
    ("NAdam", ALL, {**ADAM, **DECAY}),
    ("NAdam", T, {**ADAM, **DECOUPLED, "momentum_decay": 0.1}),
    ("NAdam", X, {**ADAM, **DECOUPLED}),
    ("RAdam", f"{T} {X}", {**ADAM, **DECAY}),
    ("RAdam", T, {**ADAM, **DECOUPLED}),
    ("RAdam", T, {"betas": (0.9, 0.5)}),
    ("Adamax", ALL, {**ADAM, **DECAY}),
    ("Adamax", X, {**ADAM, **DECOUPLED}),
    ("Adagrad", ALL, {"lr": 0.1, "initial_accumulator_value": 1e-6, "eps": 1e-5, **DECAY}),
    ("Adagrad", T, {"lr_decay": 0.05}),
    ("Adadelta", ALL, {"lr": 0.5, "rho": 0.8, "eps": 1e-5, **DECAY}),
    ("RMSprop", ALL, {"lr": 1e-3, "alpha": 0.8, "eps": 1e-5, "momentum": 0.9, **DECAY}),
    ("RMSprop", ALL, {"centered": True}),
    ("Rprop", f"{T} {X}", {"etas": (0.4, 1.5), "step_sizes": (1e-3, 0.02)}),
    ("ASGD", T, {"lr": 0.05, "lambd": 0.1, "alpha": 0.6, "t0": 20, **DECAY}),
    ("FTRL", K, {"lr": 0.1, "l1": 0.05, "l2": 2.0, "l2_shrinkage": 0.1, "beta": 0.5, **DECAY}),
    ("FTRL", K, {"lr": 0.1, "lr_power": -0.3, "initial_accumulator_value": 1e-3}),
    ("Lion", f"{X} {K}", {"lr": 0.01, "betas": (0.8, 0.95), **DECAY}),
    ("LAMB", f"{X} {K}", {**ADAM, **DECAY}),
    ("LARS", X, {"lr": 0.3, "trust_coefficient": 0.02, "eps": 0.01, "nesterov": True, **DECAY}),
    ("Adafactor", ALL, {"lr": 0.3, "beta2_decay": -0.6, "d": 1.1, **DECAY}),
    ("Adafactor", f"{T} {K}", {"eps": (1e-5, 0.1)}),
    ("Adafactor", X, {"lr": 0.01, "min_dim_size_to_factor": 3, "momentum": 0.9}),
    ("Adafactor", X, {"lr": 0.01, "scale_parameter": False, "d": None}),
    ("AdaBelief", X, {**ADAM, **DECAY, "eps_root": 1e-9}),
    ("Yogi", X, {**ADAM, **DECAY}),
    ("NovoGrad", X, {**ADAM, **DECAY}),
    ("Adan", X, {**ADAM, **DECAY, "betas": (0.9, 0.8, 0.95), "eps_root": 1e-10}),
    ("AdEMAMix", X, {**ADAM, **DECAY, "betas": (0.8, 0.95, 0.99), "alpha": 3.0}),
    ("ADOPT", X, {**ADAM, **DECAY}),
    ("ADOPT", X, {"clip_power": None}),
    ("ScheduleFreeAdamW", f"{X} {K}", {**ADAM, **DECAY}),
    ("ScheduleFreeAdamW", f"{X} {K}", {"warmup_steps": 20}),
    ("Muon", ALL, {"lr": 0.02, "momentum": 0.8, "nesterov": False, "ns_steps": 3, **DECAY}),
    ("Muon", f"{T} {X}", {"adjust_lr_fn": "match_rms_adamw"}),
    ("Muon", K, {"adam_lr_ratio": 0.2, "adam_betas": (0.8, 0.95), "adam_weight_decay": 0.5}),
]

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


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    like: str
    options: dict = field(default_factory=dict)

    def __str__(self):
        return "-".join([self.name, self.like, *(self.options or ["defaults"])])

    @property
    def names(self):
        """PyTorch's Muon takes only matrices."""
        return ("tall", "wide") if (self.name, self.like) == ("Muon", "torch") else tuple(SHAPES)

    @property
    def rule(self):
        options = dict(self.options)
        if "lr" in options:
            options["lr"] = ag.optim.schedules.Step(options["lr"], gamma=DROP, milestones=[DROP_AT])
        return getattr(ag.optim, self.name)(**options, like=self.like)

    def native_options(self):
        renamed, result = RENAMED.get(self.like, {}), {}
        for name, value in self.options.items():
            to = renamed.get(f"{self.name}.{name}", renamed.get(name, name))
            result.update(zip(to, value, strict=False) if isinstance(to, tuple) else {to: value})
        return result


PAIRS = sorted({(name, like) for name, likes, _ in OPTIONS for like in likes.split()})
DEFAULTS = [Case(*pair) for pair in PAIRS]
CASES = DEFAULTS + [Case(name, like, kw) for name, likes, kw in OPTIONS for like in likes.split()]


def run_torch(case):
    import torch

    params = {name: torch.tensor(PARAMS[name]) for name in case.names}
    optimizer = getattr(torch.optim, case.name)(params.values(), **case.native_options())
    for t, grads in enumerate(gradients(case.names)):
        if t == DROP_AT and "lr" in case.options:
            optimizer.param_groups[0]["lr"] *= DROP
        for name, g in grads.items():
            params[name].grad = torch.tensor(g)
        optimizer.step()
    evaluated = {name: optimizer.state[p].get("ax", p) for name, p in params.items()}
    return [ag.convert(tree, "numpy") for tree in (params, evaluated)]


def _transform(case):
    import inspect

    import optax

    name, options = (
        case.name.lower().replace("schedulefree", "schedule_free_"),
        case.native_options(),
    )
    name = "amsgrad" if options.pop("amsgrad", False) else name
    name += "w" if options.pop("decoupled_weight_decay", False) else ""
    if "beta2_decay" in options:
        options["decay_rate"] = -options.pop("beta2_decay")
    if options.pop("adjust_lr_fn", None):
        options["consistent_rms"] = 0.2
    make = getattr(optax, name, None) or getattr(optax.contrib, name)
    takes = inspect.signature(make).parameters
    if "lr" in case.options:
        lr = options["learning_rate"]
        options["learning_rate"] = optax.piecewise_constant_schedule(lr, {DROP_AT: DROP})
    elif takes["learning_rate"].default is inspect.Parameter.empty or name == "adadelta":
        # Without a rate, optax's Adadelta does not change the sign either, and so climbs.
        options["learning_rate"] = case.rule.lr
    if "weight_decay" in options and "weight_decay" not in takes:
        return optax.chain(optax.add_decayed_weights(options.pop("weight_decay")), make(**options))
    return make(**options)


def run_optax(case):
    import jax
    import optax

    transform = _transform(case)

    def step(carry, grads):
        params, state = carry
        updates, state = transform.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    @jax.jit
    def final(params, grads):
        (params, state), _ = jax.lax.scan(step, (params, transform.init(params)), grads)
        averaged = case.name == "ScheduleFreeAdamW"
        return params, optax.contrib.schedule_free_eval_params(
            state, params
        ) if averaged else params

    return ag.convert(final(PARAMS, GRADS), "numpy")


def run_keras(case):
    import keras
    import tensorflow as tf

    (make,) = {x for name, x in vars(keras.optimizers).items() if name.lower() == case.name.lower()}
    optimizer = make(**case.native_options())
    variables = [keras.Variable(PARAMS[name], name=name) for name in SHAPES]
    optimizer.build(variables)
    step = tf.function(lambda grads: optimizer.apply(grads, variables), autograph=False)
    for t, grads in enumerate(gradients()):
        if t == DROP_AT and "lr" in case.options:
            optimizer.learning_rate = case.options["lr"] * DROP
        step([tf.constant(grads[name]) for name in SHAPES])
    # Keras offers no way to the averaged point of its schedule-free optimizer.
    return [{name: x.numpy() for name, x in zip(SHAPES, variables, strict=True)}]


@functools.cache
def native(case):
    """The real optimizer's final parameters, then those to evaluate if it gives them."""
    return {"torch": run_torch, "optax": run_optax, "keras": run_keras}[case.like](case)


def gap_to(reference, case, backend="numpy"):
    ours = run(case.rule, backend, case.names)
    return float(np.max([gap(*pair) for pair in zip(ours, reference, strict=False)]))


def main():
    print("| Rule | PyTorch | optax | Keras |\n| --- | --- | --- | --- |")
    for name in dict.fromkeys(row[0] for row in OPTIONS):
        cells = []
        for like in ALL.split():
            gaps = [gap_to(native(c), c) for c in CASES if (c.name, c.like) == (name, like)]
            text = f"{max(gaps):.0e}" if gaps else ""
            cells.append(text.replace("e-0", "e-").replace("0e+00", "0"))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
