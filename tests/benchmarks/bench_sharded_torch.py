"""An optimizer's step under FSDP2 on 2 ranks, against PyTorch's fused AdamW.

Each step gets gradients that are new DTensors, as it does after a backward pass. Pass ``small`` to
leave out the larger model.
"""

import os
import statistics
import sys
import time
from pathlib import Path

from timing import print_table, verdict

MODELS = {
    "small": {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 176, "layers": 4},
    "large": {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 1408, "layers": 8},
}
ROUNDS = {"small": 150, "large": 25}


def sharded_llama(layers, **sizes):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, num_attention_heads=4, **sizes))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=MESH)
    tokens = torch.randint(sizes["vocab_size"], (2, 16))
    model(input_ids=tokens, labels=tokens).loss.backward()
    return model


def contenders(params):
    fused = torch.optim.AdamW(params, 1e-4, fused=True)

    def clipped():
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        fused.step()

    return {
        "fused": fused.step,
        "Optimizer": at.Optimizer(params, ag.optim.AdamW(1e-4)).step,
        "optim.AdamW": at.optim.AdamW(params, 1e-4).step,
        "clipped": clipped,
        "Clip": at.Optimizer(params, ag.optim.Clip(ag.optim.AdamW(1e-4), global_norm=1.0)).step,
    }


def measure(name):
    """The median time of each contender, on the slower rank. They take turns."""
    params = list(sharded_llama(**MODELS[name]).parameters())
    grads, steps = [p.grad for p in params], contenders(params)
    names, samples = list(steps), {name: [] for name in steps}
    for turn in range(-3, ROUNDS[name]):
        for each in names[turn % len(names) :] + names[: turn % len(names)]:
            for p, g in zip(params, grads, strict=True):
                p.grad = g.clone()
            dist.barrier()
            start = CLOCK()
            steps[each]()
            samples[each] += [CLOCK() - start] if turn >= 0 else []
    times = torch.tensor([statistics.median(x) for x in samples.values()])
    dist.all_reduce(times, dist.ReduceOp.MAX)
    ms = dict(zip(names, (1e3 * times).tolist(), strict=True))
    return [
        f"{sum(p.numel() for p in params) / 1e6:.1f}M",
        f"{ms['fused']:.2f}",
        *(verdict(ms[x] / ms["fused"], 1.1) for x in ("Optimizer", "optim.AdamW")),
        f"{ms['clipped']:.2f}",
        f"{ms['Clip'] / ms['clipped']:.2f}",
    ]


if "RANK" not in os.environ:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from distributed.jobs import succeed

    print(succeed("torch by hand", 2, __file__, *sys.argv[1:]))
else:
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    import agnostic as ag
    import agnostic_torch as at

    CLOCK = time.perf_counter
    dist.init_process_group("gloo")
    MESH = dist.init_device_mesh("cpu", (2,))
    rows = [measure(name) for name in sys.argv[1:] or MODELS]
    if dist.get_rank() == 0:
        header = ["Llama", "`fused=True`, ms", "`Optimizer`, ×", "`optim.AdamW`, ×"]
        print_table([*header, "With `clip_grad_norm_`, ms", "`Clip`, ×"], rows)
    dist.destroy_process_group()
