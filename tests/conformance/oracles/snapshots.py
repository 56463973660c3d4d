"""What went in must come out, and a resumed run is PyTorch's unbroken one."""

import torch

from conformance.oracles import Oracle, autograd


def round_trip(arrays, others):
    arrays = {**arrays, "transposed": arrays["w"].T, "tied": arrays["w"]}
    loaded = {
        name: f"{x.dtype.name}{list(x.shape)} on the device: {x.tobytes().hex()}"
        for name, x in arrays.items()
    }
    loaded |= {name: repr(x) for name, x in others.items()}
    return [{"loaded": loaded, "tie is kept": True, "file is NumPy's": True}]


def resume(params, grads):
    params, steps = {name: torch.tensor(x) for name, x in params.items()}, []
    optimizer = torch.optim.AdamW(params.values(), lr=0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, 10)
    for each in grads:
        for name, p in params.items():
            p.grad = torch.tensor(each[name])
        optimizer.step()
        scheduler.step()
        steps.append({"params": {name: p.clone() for name, p in params.items()}, "same bits": True})
    return steps


def oracle(name):
    if name == "resume":
        return Oracle(f"an unbroken run of {autograd.SOURCE}'s AdamW", resume)
    return Oracle("the bytes of the inputs", round_trip)
