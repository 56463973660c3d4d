"""Each convention's real optimizer. Without `like=`: PyTorch's, optax's, or the paper's box."""

from functools import partial
from importlib.metadata import version
from unittest import mock

import numpy as np

from conformance.oracles import Oracle, natives, papers

PAPERS = {
    "FTRL": papers.ftrl,
    "LARS": partial(papers.lars, gamma=1.0, eta=0.02),
    "AdaBelief": papers.adabelief,
    "Adan": partial(papers.adan, eta=1e-3),
    "AdEMAMix": partial(papers.ademamix, span=5),
    "ScheduleFreeAdamW": partial(papers.schedule_free, warmup=3),
}
# The rules whose usual formula is that of optax, with the usual rate.
AS_OPTAX = {"Lion": 1e-4, "LAMB": 1e-3, "Yogi": 1e-2, "NovoGrad": 1e-3, "ADOPT": 1e-3}
# These references hold a rate, a product or a decay in float32, whatever the parameters' dtype.
ROUNDING = {"keras", "NAdam-torch", "ASGD-torch", "Adafactor-optax"}


def by_paper(name, params, grads):
    def after(t):
        ends = {x: PAPERS[name](w, [g[x] for g in grads[:t]]) for x, w in params.items()}
        return {
            "params": {x: ends[x][0] for x in ends},
            "evaluated": {x: ends[x][-1] for x in ends},
        }

    return [after(t + 1) for t in range(len(grads))]


def by_torch(*args):
    import torch

    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):  # Muon's cast
        return natives.run_torch(*args)


def by_optax(name, *args):
    import jax

    with jax.enable_x64():
        return natives.run_optax(name, *args, usual_lr=AS_OPTAX.get(name, 1e-2))


def by_keras(name, settings, drop, params, grads):
    if name == "Muon":  # which refuses float64
        params, *grads = [{x: np.float32(tree[x]) for x in tree} for tree in (params, *grads)]
    return natives.run_keras(name, settings, drop, params, grads)


def first_order(source, name, like, settings, drop, params, grads):
    if source == "paper":
        steps = by_paper(name, params, grads)
    else:
        driver = {"torch": by_torch, "optax": by_optax, "keras": by_keras}[source]
        steps = driver(name, settings, drop, params, grads)
    if name in ("ASGD", "ScheduleFreeAdamW"):
        return [{"evaluated": step["params"], **step} for step in steps]
    return [{"params": step["params"]} for step in steps]


def loss(xp, a, x):
    return 0.5 * ((a @ x) ** 2).sum() + (xp.exp(x) - 2 * x).sum()


def lbfgs_of_torch(settings, x, a):
    import torch

    x = torch.tensor(x, requires_grad=True)
    optimizer = torch.optim.LBFGS([x], **settings)

    def closure():
        optimizer.zero_grad()
        value = loss(torch, torch.tensor(a), x)
        value.backward()
        return value

    while True:
        optimizer.step(closure)
        yield x.detach().numpy().copy()


def lbfgs_of_optax(settings, x, a):
    import jax
    import optax

    fn, transform = partial(loss, jax.numpy, a), optax.lbfgs(memory_size=settings["history_size"])

    @jax.jit
    def step(x, state):
        value, grad = jax.value_and_grad(fn)(x)
        updates, state = transform.update(grad, state, x, value=value, grad=grad, value_fn=fn)
        return x + updates, state

    state = None
    while True:
        with jax.enable_x64():
            x, state = step(x, state or transform.init(x))
        yield np.asarray(x)


def newton(settings, x, a):
    while True:
        hessian = a.T @ a + np.diag(np.exp(x) + settings["damping"])
        x = x - np.linalg.solve(hessian, a.T @ a @ x + np.exp(x) - 2)
        yield x


def second_order(source, name, like, settings, start, a):
    if (name, like) == ("LBFGS", "usual"):
        settings = {**settings, "line_search_fn": "strong_wolfe", "max_eval": 50}
    driver = {"torch": lbfgs_of_torch, "optax": lbfgs_of_optax, "paper": newton}[source]
    points = driver(settings, start, a)
    return [{"params": next(points)} for _ in range(3)]


def oracle(case):
    name, source = case.split("-")
    if source == "usual":
        by_hand = name in PAPERS or name == "NewtonCG"
        source = "paper" if by_hand else "optax" if name in AS_OPTAX else "torch"
    compute = partial(second_order if name in ("LBFGS", "NewtonCG") else first_order, source)
    if source == "paper":
        return Oracle(f"{name} written out from its paper", compute)
    tolerance = 2e-6 if {source, f"{name}-{source}"} & ROUNDING else 1e-9
    return Oracle(f"{name} of {source} {version(source).partition('+')[0]}", compute, tolerance)
