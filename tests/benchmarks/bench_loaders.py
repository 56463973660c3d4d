"""The learner on 2 ranks, with one loader for all and with one for each, against DDP's loop.

python tests/benchmarks/bench_loaders.py
"""

import copy
import itertools
import sys
from pathlib import Path

from timing import interleaved, print_table

import agnostic as ag

WIDTHS = {"small": (64, 64, 10), "deep": (64, *[128] * 24, 10), "wide": (784, 2048, 2048, 10)}
ROWS, STEPS = 64, {"small": 200, "deep": 80, "wide": 16}


def compared(widths, steps, world):
    """Seconds for each batch. Ours include the start and the end of the call."""
    import torch

    import agnostic_torch

    torch.manual_seed(0)
    layers = [(torch.nn.Linear(a, b), torch.nn.Tanh()) for a, b in itertools.pairwise(widths)]
    module, rows = torch.nn.Sequential(*itertools.chain(*layers)), ROWS * world.world_size
    whole = [torch.randn(rows, widths[0]) for _ in range(steps)]
    own = [x[world.rank :: world.world_size].clone() for x in whole]
    ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(module))
    optimizer = torch.optim.AdamW(ddp.parameters(), fused=True)

    def native():
        for x in own:
            optimizer.zero_grad()
            ddp(x).square().mean().backward()
            optimizer.step()

    model = agnostic_torch.trainable(module, lambda m, x, ctx: m(x).square().mean())
    learner = ag.train.Learner(model.loss_fn, model.params, ag.optim.AdamW(), model.buffers)
    epochs = itertools.count(1)
    contenders = {
        "ddp": native,
        "own": lambda: learner.fit(own, next(epochs), renderer="silent"),
        "same": lambda: learner.fit(whole, next(epochs), renderer="silent"),
        "whole": lambda: learner.evaluate(whole, across_ranks=False),
        "divided": lambda: learner.evaluate(whole, across_ranks=True),
    }
    return [x / steps for x in interleaved(contenders, rounds=7, warmup=1).values()]


def main():
    world, rows = ag.distributed.connect(), []
    for name, widths in WIDTHS.items():
        rows.append([name, *[f"{1e3 * x:.2f}" for x in compared(widths, STEPS[name], world)]])
    if world.rank == 0:
        steps = ["DDP, ms", "Own loaders, ms", "One loader, ms"]
        print_table(["Model", *steps, "Validation on one rank, ms", "Divided, ms"], rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        main()
    else:
        sys.path.insert(0, str(Path(__file__).parents[1]))
        from distributed.jobs import succeed

        print(succeed("torch", 2, __file__, "rank"))
