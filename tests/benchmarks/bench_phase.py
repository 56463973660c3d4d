"""Phase training against plain Adam, and what its steps cost. Each part takes up to a minute.

    python tests/benchmarks/bench_phase.py [safety] [digits] [topics] [transformer] [cost]

Training runs through the learner on NumPy. `topics` reads newsgroups_2k.h5ad from the folder in
AGNOSTIC_DATA. The default settings were chosen on seeds below 100, and results are on others.
"""

import math
import sys
import time
from statistics import fmean, median

import numpy as np
from phase_problems import DIGITS_ROWS, digits, topics, train, transformer
from timing import print_table, verdict

import agnostic as ag
from agnostic.optim import Adam
from agnostic.phase import DeterministicPhaseConfig, DeterministicPhaseTrainer

TUNING_SEEDS, SEEDS = range(2), range(100, 105)
DEFAULT = DeterministicPhaseConfig()
UNGUARDED = {"guarded": False, "adaptive_phases": False, "max_grad_norm": None}
VARIANTS = {
    "Default": DEFAULT,
    "Mean, unguarded": DeterministicPhaseConfig(**UNGUARDED),
    "Linear": DeterministicPhaseConfig(predictor="linear"),
    "Linear, unguarded": DeterministicPhaseConfig(
        predictor="linear", residual_threshold=None, **UNGUARDED
    ),
}
MODELS = {"8 of 4K": (8, 4096), "200 of 1K": (200, 1024), "16 of 256K": (16, 2**18)}
COST_TARGET = 2.0


def safety():
    """The loss after 300 backward passes, at rates that are not tuned."""
    rows = []
    for size, rate in DIGITS_ROWS:
        plain, *others = [
            [train(digits(size), Adam(rate), phases, seed, 300) for seed in SEEDS]
            for phases in (None, *VARIANTS.values())
        ]
        loss = median(x.loss for x in plain)
        ratios = [f"{median(x.loss for x in runs) / loss:.3g}x" for runs in others]
        worst = max(x.loss / y.loss for x, y in zip(others[0], plain, strict=True))
        default = [ratios[0], f"{worst:.2f}x", median(x.predicted for x in others[0])]
        rows.append([f"{size}, {rate}", f"{loss:.2g}", *default, *ratios[1:]])
    default = ["Default", "Its worst seed", "Its predicted steps"]
    print_table(["Batch, rate", "Adam's loss", *default, *list(VARIANTS)[1:]], rows)


def race(name, problem, rates, passes, every):
    """Rows for one problem. The target is the loss of tuned Adam after `passes` backward passes."""

    def tuned(phases):
        return min(
            (fmean(train(problem, Adam(x), phases, s, passes).loss for s in TUNING_SEEDS), x)
            for x in rates
        )

    target, rate = tuned(None)
    own_rate = tuned(DEFAULT)[1]
    entries = {("Adam", rate): None, ("Phases", rate): DEFAULT, ("Phases", own_rate): DEFAULT}
    runs = {entry: [] for entry in entries}
    for seed in SEEDS:
        for entry, phases in entries.items():
            outcome = train(problem, Adam(entry[1]), phases, seed, 2 * passes, target, every)
            missed = outcome._replace(passes=math.inf, seconds=math.inf)
            runs[entry].append(outcome if outcome.loss <= target else missed)

    def spread(values, digits):
        low, middle, high = (f"{f(values):.{digits}f}" for f in (min, median, max))
        return f"{middle} ({low} to {high})".replace("inf", "never")

    return [
        [
            f"{name}, {target:.4g}",
            *entry,
            spread([x.passes for x in found], 0),
            median(x.predicted for x in found),
            spread([x.seconds for x in found], 2),
        ]
        for entry, found in runs.items()
    ]


def print_races(rows):
    header = ["Model, target", "Method", "Rate", "Backward passes", "Predicted steps", "Seconds"]
    print_table(header, rows)


def step_costs(be, tensors, size):
    """Seconds for a step of AdamW: alone, as a predicted step, and as a correction.

    A run of predicted steps is timed whole, so it includes its decision and its prediction.
    """
    params = {f"w{at}": be.asarray(np.ones(size, np.float32)) for at in range(tensors)}
    grads = ag.tree.map(lambda x: x * 1e-3, params)
    opt, length = ag.optim.AdamW().bind(params), DEFAULT.correct_every - 1
    assert opt.execution == "fused"
    config = DeterministicPhaseConfig(predict_steps=2**30)
    trainer = DeterministicPhaseTrainer([(name, (size,)) for name in params], config, be)

    def correct():
        trainer.begin_step()
        trainer.record_full_gradients(grads)
        opt.step(grads)
        trainer.end_step(1.0)

    def predict():
        trainer.begin_step()
        opt.step(trainer.get_predicted_gradients())
        trainer.end_step()

    def seconds(step, calls):
        start = time.perf_counter()
        for _ in range(calls):
            step()
        be.to_host(opt.params["w0"])  # waits for the device
        return (time.perf_counter() - start) / calls

    while trainer.needs_backward():
        correct()
    # The three take turns as in `interleaved`, but in the order that the cycle demands.
    turns = [(lambda: opt.step(grads), length), (predict, length), (correct, 1)]
    rounds = [[seconds(*turn) for turn in turns] for _ in range(42)]
    return np.median(rounds[2:], axis=0)


def cost():
    rows = []
    for backend in ("numpy", "torch", "jax", "tensorflow"):
        for name, model in MODELS.items():
            plain, predicted, corrected = step_costs(ag.get_backend(backend), *model)
            ratios = verdict(predicted / plain, COST_TARGET), f"{corrected / plain:.1f}"
            rows.append([backend, name, f"{plain * 1e3:.3f}", *ratios])
    print_table(["Backend", "Tensors", "AdamW, ms", "Predicted step", "Correction"], rows)


def digits_races():
    rates = (0.003, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)
    sizes = (32, 256, 1797)
    print_races([x for n in sizes for x in race(f"Digits, batch {n}", digits(n), rates, 300, 5)])


PARTS = {
    "safety": safety,
    "digits": digits_races,
    "topics": lambda: print_races(race("Topics", topics(), (0.01, 0.03, 0.06, 0.1), 200, 10)),
    "transformer": lambda: print_races(
        race("Transformer", transformer(), (0.003, 0.006, 0.01, 0.02), 400, 10)
    ),
    "cost": cost,
}


def main():
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()


if __name__ == "__main__":
    main()
