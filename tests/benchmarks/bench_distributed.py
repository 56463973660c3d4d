"""Distributed training: speed against DDP, accuracy on digits, and a model of the traffic.

python tests/benchmarks/bench_distributed.py [speed] [compression] [federated] [staleness] [model]
"""

import heapq
import itertools
import math
import sys
from pathlib import Path

import numpy as np
from timing import interleaved, print_table, verdict

import agnostic as ag
from agnostic.distributed import (
    AsyncOptimizer,
    ClientInfo,
    CompressionConfig,
    DistributedOptimizer,
    FederatedOptimizer,
    GradientCompressionOptimizer,
    PrivacyConfig,
    StalenessCompensation,
)

SEEDS, TARGET = range(5), 1.1
WIDTHS = {"small": (64, 64, 10), "deep": (64, *[128] * 24, 10), "wide": (784, 2048, 2048, 10)}
COMPRESSIONS = {
    "none": None,
    "half": CompressionConfig("half"),
    "int8": CompressionConfig("int8"),
    "sign": CompressionConfig("sign"),
    "topk, 1%": CompressionConfig("topk"),
    "topk, 1%, no error feedback": CompressionConfig("topk", error_feedback=False),
    "powersgd, rank 1": CompressionConfig("powersgd", rank=1),
    "powersgd, rank 2": CompressionConfig("powersgd"),
}


def first_params(seed, widths=WIDTHS["small"]):
    rng = np.random.default_rng(seed)
    return [
        {"w": rng.normal(0, a**-0.5, (a, b)).astype("f4"), "b": np.zeros(b, "f4")}
        for a, b in itertools.pairwise(widths)
    ]


def scores(params, x):
    for layer in params[:-1]:
        x = ag.array_namespace(x).tanh(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


class Digits:
    """1,437 rows to train on, and 360 to score."""

    def __init__(self):
        from sklearn.datasets import load_digits

        x, y = load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(x))
        self.x, self.y = (x[order] / 16).astype("f4"), y[order]
        self.train, self.test = np.arange(360, len(x)), np.arange(360)

        def loss(params, x, wanted):
            xp = ag.array_namespace(x)
            return -xp.sum(wanted * ag.special.log_softmax(scores(params, x))) / x.shape[0]

        be = ag.get_backend("numpy")
        self._gradient, self._wanted = be.compile(be.value_and_grad(loss)), np.eye(10, dtype="f4")

    def gradient(self, params, rows):
        return self._gradient(params, self.x[rows], self._wanted[self.y[rows]])[1]

    def accuracy(self, params):
        return 100 * np.mean(scores(params, self.x[self.test]).argmax(1) == self.y[self.test])


def spread(values):
    return f"{np.mean(values):.1f} ± {np.std(values, ddof=1):.1f}"


def speed():
    """One forward pass, backward pass and AdamW step of one torch module, on 64 rows a rank."""
    import torch

    world, be, rows = ag.distributed.connect(), ag.get_backend("torch"), []
    for (name, widths), calls in zip(WIDTHS.items(), (30, 5, 1), strict=True):
        linear = [torch.nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
        module = torch.nn.Sequential(*[x for a in linear for x in (a, torch.nn.Tanh())][:-1])
        x, y = torch.randn(64, widths[0]), torch.randint(10, (64,))
        params = {name: p.detach() for name, p in module.named_parameters()}
        ours, sharded = (
            DistributedOptimizer(ag.optim.AdamW(), params, shard_state=x) for x in (False, True)
        )
        ddp = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
        native = torch.optim.AdamW(ddp.parameters(), fused=True)

        def loss(params, module=module, x=x, y=y):
            output = torch.func.functional_call(module, params, (x,), tie_weights=False)
            return torch.nn.functional.cross_entropy(output, y)

        def ddp_step(ddp=ddp, native=native, x=x, y=y):
            native.zero_grad()
            torch.nn.functional.cross_entropy(ddp(x), y).backward()
            native.step()

        def step_of(opt, gradient=be.value_and_grad(loss)):  # noqa: B008
            return lambda: opt.step(gradient(opt.params)[1], rows=64)

        contenders = {"ddp": ddp_step, "ours": step_of(ours), "sharded": step_of(sharded)}
        times = interleaved(contenders, rounds=25, calls=calls)
        state = [
            max(world.all_gather(sum(x["bytes"] for x in opt.base_optimizer.memory_usage.values())))
            for opt in (ours, sharded)
        ]
        rows.append(
            [
                f"{name}: {sum(p.numel() for p in params.values()):,} in {len(params)} tensors",
                *[f"{1000 * times[x]:.2f}" for x in ("ddp", "ours")],
                verdict(times["ours"] / times["ddp"], TARGET),
                f"{1000 * times['sharded']:.2f}",
                f"{state[1] / state[0]:.3f}",
            ]
        )
    if world.rank == 0:
        header = ["Parameters", "DDP, ms", "Ours, ms", "Ratio", "Sharded, ms", "Sharded state"]
        print_table(header, rows)


def compressing(config, rule, params, world=None):
    if config is None:
        return DistributedOptimizer(rule, params, world)
    return GradientCompressionOptimizer(rule, params, world, compression=config)


def compression():
    """600 steps of SGD with momentum, on batches of 64."""
    world, digits, rows, whole = ag.distributed.connect(), Digits(), [], None
    for name, config in COMPRESSIONS.items():
        accuracies = []
        for seed in SEEDS:
            opt = compressing(config, ag.optim.SGD(0.05, momentum=0.9), first_params(seed))
            rng, before = np.random.default_rng(seed), world.bytes_sent
            for _ in range(600):
                own = rng.choice(digits.train, 64, replace=False)[world.rank :: world.world_size]
                opt.step(digits.gradient(opt.params, own), rows=len(own))
            accuracies.append(digits.accuracy(opt.params))
        sent = (world.bytes_sent - before) / 600
        whole = whole or sent
        rows.append([name, f"{sent:,.0f}", f"{whole / sent:.1f}×", spread(accuracies)])
    if world.rank == 0:
        print_table(["Method", "Bytes a step", "Fewer", "Accuracy, %"], rows)


def federated():
    """100 clients with one or two labels each; 10 a round take 5 steps; 100 rounds."""
    digits, sgd, rows = Digits(), ag.optim.SGD(1.0), []
    shards = np.array_split(digits.train[np.argsort(digits.y[digits.train], stable=True)], 200)
    pairs = np.random.default_rng(0).permutation(200).reshape(100, 2)
    held = [np.concatenate([shards[a], shards[b]]) for a, b in pairs]
    clients = [ClientInfo(at, len(own)) for at, own in enumerate(held)]

    def update(start, client, hostile):
        params = start
        for _ in range(5):
            grads = digits.gradient(params, held[client.id])
            params = ag.tree.map(lambda p, g: p - 0.2 * g, params, grads)
        return ag.tree.map(
            lambda a, b: (a - b) * (-10 if client.id < hostile else 1), start, params
        )

    for name, rule, hostile, options in [
        ("FedAvg", sgd, 0, {}),
        ("FedAdam", ag.optim.Adam(0.02, eps=1e-3), 0, {}),
        ("FedYogi", ag.optim.Yogi(0.02, eps=1e-3), 0, {}),
        ("FedAvg, median", sgd, 0, {"aggregation": "median"}),
        ("FedAvg, 10 hostile clients", sgd, 10, {}),
        ("the same, median", sgd, 10, {"aggregation": "median"}),
        ("the same, trimmed by 0.2", sgd, 10, {"aggregation": "trimmed_mean", "trim": 0.2}),
        ("FedAvg, clip 0.5, noise 1", sgd, 0, {"privacy": PrivacyConfig(0.5, 1.0, 10)}),
    ]:
        accuracies = []
        for seed in SEEDS[:3]:
            opt = FederatedOptimizer(rule, first_params(seed), seed=seed, **options)
            for _ in range(100):
                chosen = opt.select_clients(clients, 10, poisson="privacy" in options)
                opt.step([update(opt.params, x, hostile) for x in chosen], chosen)
            accuracies.append(digits.accuracy(opt.params))
        rows.append([name, spread(accuracies), f"{opt.epsilon(1e-3):.1f}".replace("inf", "")])
    print_table(["Server", "Accuracy, %", "ε at δ = 0.001"], rows)


def staleness():
    """16 workers on a simulated clock, the slowest 16 times the fastest; 1,000 gradients."""
    digits, rows = Digits(), []

    def run(lr, seed, options):
        opt = AsyncOptimizer(ag.optim.SGD(lr), first_params(seed), **options)
        rng, queue = np.random.default_rng(seed), []

        def start(now, worker):
            grads = digits.gradient(opt.params, rng.choice(digits.train, 32))
            heapq.heappush(
                queue, (now + worker * rng.uniform(0.8, 1.2), worker, opt.updates, grads)
            )

        for worker in range(1, 17):
            start(0, worker)
        for _ in range(1000):
            now, worker, version, grads = heapq.heappop(queue)
            opt.apply_delayed_gradients(grads, opt.updates - version)
            start(now, worker)
        return digits.accuracy(opt.params), opt.refused

    for name, options in {
        "none": {"compensation": "none"},
        "none, `max_staleness=8`": {"compensation": "none", "max_staleness": 8},
        "linear": {"compensation": "linear"},
        "exponential, 0.9": {"compensation": "exponential"},
        "polynomial, 0.5": {"compensation": StalenessCompensation("polynomial", degree=0.5)},
        "polynomial, 2": {"compensation": "polynomial"},
    }.items():
        runs = np.array([[run(lr, seed, options) for seed in SEEDS[:3]] for lr in (0.1, 1.0)])
        rows.append([name, *map(spread, runs[..., 0]), f"{runs[..., 1].mean():.0f}"])
    print_table(["Compensation", "Accuracy at lr 0.1, %", "At lr 1, %", "Refused"], rows)


def model(latency=20e-6, bandwidth=25e9 / 8):
    """Bytes and host time are measured, on the wide network. The rest is arithmetic."""
    params, grads, rows = first_params(0, WIDTHS["wide"]), first_params(1, WIDTHS["wide"]), []
    for name, config in COMPRESSIONS.items():
        if config is not None and not config.error_feedback:
            continue
        world = ag.distributed.connect("single")
        opt = compressing(config, ag.optim.SGD(), params, world)
        before = world.bytes_sent
        opt.all_reduce_gradients(grads)
        # A single process sends no plain gradients at all.
        sent = world.bytes_sent - before or sum(x.nbytes for x in ag.tree.leaves(grads))
        host = interleaved({0: lambda opt=opt: opt.all_reduce_gradients(grads)}, rounds=5)[0]
        summed, calls = config is None or config.method == "powersgd", 1 if config is None else 3
        times = [
            calls * latency * 2 * math.log2(n)
            + sent * (n - 1) * (2 / n if summed else 1) / bandwidth
            for n in (8, 32, 128, 1024)
        ]
        rows.append([name, f"{sent:,}", f"{1000 * host:.0f}", *[f"{1000 * x:,.1f}" for x in times]])
    print_table(["Method", "Bytes", "Host, ms", "8 ranks", "32", "128", "1,024"], rows)


def main():
    engines = {"speed": "torch", "compression": "mpi"}
    for name in sys.argv[1:] or ["speed", "compression", "federated", "staleness", "model"]:
        if name in engines and ag.distributed.connect().world_size == 1:
            sys.path.insert(0, str(Path(__file__).parents[1]))
            from distributed.jobs import succeed

            print(succeed(engines[name], 2, __file__, name, timeout=600))
        else:
            globals()[name]()


if __name__ == "__main__":
    main()
