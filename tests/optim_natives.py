"""Each rule in each convention, beside the real optimizer. As a script, it prints the gaps."""

import functools
from dataclasses import dataclass, field

import numpy as np

import agnostic as ag
from conformance.oracles import natives
from optim_problem import PARAMS, SHAPES, gap, gradients, run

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


PAIRS = sorted({(name, like) for name, likes, _ in OPTIONS for like in likes.split()})
DEFAULTS = [Case(*pair) for pair in PAIRS]
CASES = DEFAULTS + [Case(name, like, kw) for name, likes, kw in OPTIONS for like in likes.split()]


def run_native(case):
    """The real optimizer's final parameters, then those to evaluate if it gives them."""
    drivers = {
        "torch": natives.run_torch,
        "optax": functools.partial(natives.run_optax, usual_lr=case.rule.lr),
        "keras": natives.run_keras,
    }
    drop = (DROP_AT, DROP) if "lr" in case.options else None
    params = {name: PARAMS[name] for name in case.names}
    last = drivers[case.like](case.name, case.options, drop, params, gradients(case.names))[-1]
    return [last[what] for what in ("params", "evaluated") if what in last]


native = functools.cache(run_native)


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
