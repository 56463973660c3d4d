"""The learner on a Llama under FSDP2, against PyTorch's own loop with its fused AdamW.

    python tests/benchmarks/bench_sharded_learner.py [WIDTH LAYERS ROUNDS]

It starts two ranks of one thread. Memory is how far a rank's resident set grows, on Linux, from
before the module is made.
"""

import gc
import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from timing import interleaved, print_table

from distributed.jobs import succeed

STEPS, ROWS, LENGTH, VOCABULARY = 8, 4, 128, 2048


def compare(what, width=256, layers=4, rounds=5):
    import torch
    import torch.distributed as dist

    import agnostic as ag
    from agnostic_torch import trainable
    from sharded.fsdp_models import llama, sharded, token_batches

    dist.init_process_group("gloo")
    data = token_batches([ROWS] * STEPS, VOCABULARY, LENGTH, seed=dist.get_rank())

    def loss(module, batch, ctx):
        return module(batch[0], labels=batch[1]).loss

    def native(data):
        module = sharded(llama(width, layers, VOCABULARY))
        optimizer = torch.optim.AdamW(module.parameters(), fused=True)

        def epoch():
            for batch in data:
                loss(module, batch, None).backward()
                optimizer.step()
                optimizer.zero_grad()

        return epoch

    def learner(data, donate):
        model = trainable(sharded(llama(width, layers, VOCABULARY)), loss)
        rule, epochs = ag.optim.AdamW(), iter(range(1, 1000))
        ours = ag.train.Learner(model.loss_fn, model.params, rule, model.buffers, donate=donate)
        return lambda: ours.fit(data, next(epochs), renderer="silent")

    def peak(make):
        make(data[:2])()  # which imports and compiles
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        before = high_water_mark()
        make(data[:2])()
        return high_water_mark() - before

    makers = {
        "PyTorch's loop": native,
        "Learner": lambda data: learner(data, False),
        "Learner, `donate=True`": lambda data: learner(data, True),
    }
    if what == "memory":
        found = {name: peak(make) for name, make in makers.items()}
    else:
        found = interleaved({k: make(data) for k, make in makers.items()}, rounds=rounds, warmup=1)
    if dist.get_rank() == 0:
        print(json.dumps(found))
    dist.destroy_process_group()


def high_water_mark():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def measured(what, **variables):
    output = succeed("torch by hand", 2, __file__, what, *sys.argv[1:], **variables)
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


if __name__ == "__main__" and "RANK" in os.environ:
    compare(sys.argv[1], *map(int, sys.argv[2:]))
elif __name__ == "__main__":
    # With this threshold, a tensor that is freed goes back to the system at once.
    times, peaks = measured("time"), measured("memory", MALLOC_MMAP_THRESHOLD_=16384)
    base = times["PyTorch's loop"]
    rows = [
        [name, f"{1e3 * x / STEPS:.1f}", f"{x / base:.2f}", f"{peaks[name]:.0f}"]
        for name, x in times.items()
    ]
    print_table(["", "Step, ms", "Ratio", "Peak of a rank, MiB"], rows)
