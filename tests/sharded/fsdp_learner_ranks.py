"""The learner on modules under `fully_shard`. Every rank of a job runs the checks that are named.

The usual reference is the learner of one process on the whole module and the whole batches.
"""

import gc
import sys
import traceback
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy

import agnostic as ag
from agnostic.optim import SGD, AdamW
from agnostic.train import Aux
from agnostic_torch import trainable
from sharded.fsdp_models import IGNORED, VOCABULARY, Net, llama, sharded, token_batches

CHECKS = {}
RAGGED = [4, 3, 1, 5]
"""Two ranks get equal shares, unequal ones, and one of them none."""
RULE = SGD(lr=0.1, momentum=0.5, weight_decay=0.1)
"""Unlike Adam, it shows a gradient of the wrong scale."""
ALONE = {"communicator": ag.distributed.Communicator(), "compile": False}


def check(fn):
    CHECKS[fn.__name__] = fn


def logits_of(module, tokens):
    out = module(tokens)
    return getattr(out, "logits", out).float()


def by_rows(module, batch, ctx):
    return cross_entropy(logits_of(module, batch[0]).transpose(1, 2), batch[1].clamp(min=0))


def by_tokens(module, batch, ctx):
    """Without any label, the loss and all its gradients are NaN."""
    logits, counts = logits_of(module, batch[0]), batch[1] != IGNORED
    each = cross_entropy(logits.transpose(1, 2), batch[1].clamp(min=0), reduction="none")
    metrics = {"size": logits.square().mean((1, 2))}
    return (each * counts).sum() / counts.sum(), Aux(metrics=metrics, weight=counts.sum())


def squared(module, batch, ctx):
    return module(batch).square().mean()


def whole(tree):
    return ag.tree.map(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, tree)


def close(got, wanted, tolerance=2e-6):
    torch.testing.assert_close(whole(got), whole(wanted), atol=tolerance, rtol=tolerance)


def learner_of(module, loss=by_tokens, rule=RULE, wrap=None, **options):
    model = trainable(module, loss)
    loss_fn, params = wrap(model) if wrap else (model.loss_fn, model.params)
    return ag.train.Learner(loss_fn, params, rule, model.buffers, **options)


def fit(module, data=None, epochs=2, valid=None, callbacks=(), **options):
    data = token_batches(RAGGED) if data is None else data
    return learner_of(module, **options).fit(
        data, epochs, valid=valid, callbacks=callbacks, renderer="silent"
    )


def same_result(got, wanted, tolerance=2e-6):
    close((got.model, got.buffers), (wanted.model, wanted.buffers), tolerance)
    for ours, theirs in zip(got.history, wanted.history, strict=True):
        assert ours == pytest.approx(theirs, rel=10 * tolerance, nan_ok=True)


def follows(make=Net, shard=sharded, tolerance=2e-6, **options):
    got = fit(shard(make()), **options)
    same_result(got, fit(make(), **ALONE, **options), tolerance)
    return got


def own_rows(batch):
    rank, ranks, rows = dist.get_rank(), dist.get_world_size(), len(batch[0])
    start, end = (-(-rows * at // ranks) for at in (rank, rank + 1))
    return [x[start:end] for x in batch]


def native(module, optimizer, data, loss=by_tokens):
    """PyTorch's own loop under FSDP2, on this rank's rows of each batch."""
    for batch in data:
        value, share = loss(module, own := own_rows(batch), None), 1.0
        if isinstance(value, tuple):
            counts = [(x[1] != IGNORED).sum() for x in (own, batch)]
            value, share = value[0], dist.get_world_size() * counts[0] / counts[1]
        (value * share).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}


@check
def rows_and_tokens_weigh_as_in_one_process():
    follows(loss=by_rows)
    result = follows(valid=token_batches([3, 2, 4], seed=2))
    close(result.model["unused.weight"], Net().unused.weight.detach(), 0)


@check
def every_way_to_shard():
    follows(shard=fully_shard)
    follows(shard=partial(sharded, reshard_after_forward=True))
    follows(shard=partial(sharded, reshard_after_forward=False), valid=token_batches([2]))

    def layers_alone(module):
        fully_shard(module.layers[0]), fully_shard(module.layers[1])
        return module

    def with_ignored(module):
        return sharded(module, ignored_params={module.layers[0].gain, module.embed.weight})

    follows(shard=layers_alone)
    follows(shard=with_ignored)


@check
def hsdp():
    shape = 2, dist.get_world_size() // 2
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    follows(shard=partial(sharded, mesh=mesh), rule=ag.optim.Clip(RULE, global_norm=0.05))


@check
def a_share_or_a_batch_without_weight():
    data = token_batches([4, 4, 4, 4])
    data[0][1][:2] = data[1][1][2:] = data[2][1][:] = IGNORED
    assert follows(data=data).history[0]["skipped"] == 1
    assert follows(data=data, accumulate=2).history[0]["skipped"] == 0


@check
def a_fault_on_one_rank_skips_the_step_on_all():
    def loss(module, batch, ctx):
        return by_rows(module, batch, ctx) * batch[2].mean()

    data = [(*x, torch.ones(4)) for x in token_batches([4, 4, 4])]
    data[1][2][3] = torch.nan
    assert follows(loss=loss, data=data).history[0]["skipped"] == 1


@check
def loaders_of_their_own_and_of_different_lengths():
    data = token_batches([4, 3, 1, 1])
    own = [tuple(x) for x in map(own_rows, data) if len(x[0])]
    same_result(fit(sharded(Net()), own, valid=own), fit(Net(), data, valid=data, **ALONE))
    # They begin with one batch for all, within a group of accumulated gradients.
    joined = tuple(torch.cat([x] * dist.get_world_size()) for x in data[1])
    got = fit(sharded(Net()), [tuple(data[1]), *own], accumulate=2)
    same_result(got, fit(Net(), [joined, *data], accumulate=2, **ALONE))


@check
def wrappers_of_the_rule():
    follows(rule=ag.optim.Clip(AdamW(lr=0.01), global_norm=0.05), accumulate=3)
    follows(rule=ag.optim.LossScale(ag.optim.Clip(RULE, global_norm=0.05)))
    follows(rule=ag.optim.Average(RULE, decay=0.5), valid=token_batches([3]))


@check
def early_stopping_and_evaluate():
    results, valid = [], token_batches([3, 2, 4], seed=2)
    for module, options in (sharded(Net()), {}), (Net(), ALONE):
        learner = learner_of(module, rule=SGD(lr=0.5), **options)
        stop = [ag.train.EarlyStopping(patience=2)]
        result = learner.fit(
            token_batches(RAGGED), 9, valid=valid, callbacks=stop, renderer="silent"
        )
        best = min(x["valid_loss"] for x in result.history)
        assert result.status == "stopped"
        assert learner.evaluate(valid)["loss"] == pytest.approx(best)
        results.append(result)
    same_result(*results, 1e-5)


@check
def the_gradient_norm_is_that_of_pytorch():
    class Norms(ag.train.Callback):
        def on_step(self, run):
            seen.append(run.grad_norm)

    module, data = Net(), token_batches([3])
    by_tokens(module, data[0], None)[0].backward()
    wanted = nn.utils.clip_grad_norm_(module.parameters(), 1.0).item()
    for accumulate in 1, 2:
        seen = []
        fit(sharded(Net()), data, 1, callbacks=[Norms()], accumulate=accumulate)
        assert seen == pytest.approx([wanted], rel=1e-5)


@check
def mixed_precision():
    data = token_batches([4, 4, 4])
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    module = sharded(Net(), mp_policy=policy)
    learner = learner_of(module, by_rows, SGD(lr=0.1))
    learner.evaluate(data)  # FSDP settles its dtypes in the first pass
    got = learner.fit(data, renderer="silent").model
    close(got, native(module, torch.optim.SGD(module.parameters(), 0.1), data, by_rows))

    for precision, dtype in ("bfloat16", torch.bfloat16), ("float16", torch.float16):

        def by_hand(*arguments, dtype=dtype):
            with torch.autocast("cpu", dtype):
                return by_rows(*arguments) * 1024

        rule, module = ag.optim.LossScale(SGD(lr=0.1), init_scale=1024.0), sharded(Net())
        got = fit(module, data, 1, loss=by_rows, rule=rule, precision=precision).model
        close(got, native(module, torch.optim.SGD(module.parameters(), 0.1 / 1024), data, by_hand))


@check
def dropout_and_activation_checkpointing():
    plain = fit(sharded(Net(0.5)))
    for reentrant in False, True:
        module = sharded(Net(0.5, reentrant))
        state = torch.manual_seed(int(reentrant) + 5).get_state()
        same_result(fit(module), plain)
        assert torch.equal(torch.get_rng_state(), state)

    def masks(seed):
        def loss(module, batch, ctx):
            drawn.append(tuple(nn.functional.dropout(torch.ones(64)).tolist()))
            return by_rows(module, batch, ctx)

        drawn = []
        fit(sharded(Net()), token_batches([4, 4]), 1, loss=loss, seed=seed)
        return drawn

    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, masks(0) + masks(1))
    assert len({x for own in everyone for x in own}) == 4 * len(everyone)


@check
def frozen_parameters():
    def make():
        module = Net()
        module.embed.requires_grad_(False), module.layers[0].requires_grad_(False)
        return module

    assert isinstance(follows(make).buffers["embed.weight"], DTensor)
    follows(rule=ag.optim.Groups(RULE, {"layers.0.*": "frozen"}))


@check
def running_statistics_are_averaged():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.BatchNorm1d(3, momentum=0.5), nn.Linear(3, 1))

    x, module = torch.arange(15.0).reshape(5, 3) ** 2, fully_shard(make())
    result = fit(module, [x], 1, valid=[x], loss=squared)
    close(result.buffers["0.running_mean"], x.mean(0) / 2)
    assert result.buffers["0.num_batches_tracked"] == 1
    assert not module[0].running_mean.any()


@check
def ranks_that_use_different_parameters():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))

        def forward(self, x, chosen):
            return torch.stack([self.experts[at](row) for row, at in zip(x, chosen, strict=True)])

    data = [(torch.arange(8.0).reshape(4, 2) / 8, torch.tensor([0, 0, 1, 1]))]
    follows(Experts, data=data, loss=lambda m, batch, ctx: m(*batch).square().mean())


@check
def a_loss_of_the_users_around_that_of_the_model():
    def loss(module, batch, ctx):
        value, aux = by_tokens(module, batch, ctx)
        return value * batch[2].sum(), aux

    def wrap(model):
        def loss_fn(params, batch, ctx):
            given = params["model"], (*batch, params["beside"])
            first, aux = model.loss_fn(*given, ctx)
            second, _ = model.loss_fn(given[0], (batch[0].flip(1), *given[1][1:]), ctx)
            return 0.3 * first + 0.1 * second + params["beside"].square().sum(), aux

        return loss_fn, {"model": model.params, "beside": torch.tensor([0.5, 0.7])}

    def with_metric(model):
        def loss_fn(params, batch, ctx):
            value, aux = model.loss_fn(params, batch, ctx)
            return value + aux.metrics["size"].mean()

        return loss_fn, model.params

    def unweighted(module, batch, ctx):
        return by_rows(module, batch, ctx), by_tokens(module, batch, ctx)[1]._replace(weight=None)

    follows(loss=loss, wrap=wrap)
    follows(loss=unweighted, wrap=with_metric)


@check
def the_module_is_left_alone_until_assign():
    module, start = sharded(Net()), Net().state_dict()
    (batch,) = token_batches([2])
    before = module(batch[0]).detach()  # which leaves the root gathered
    model = trainable(module.eval(), by_tokens)
    learner = ag.train.Learner(model.loss_fn, model.params, RULE, model.buffers)
    result = learner.fit(token_batches(RAGGED), valid=[batch], renderer="silent")
    assert not module.training and all(p.grad is None for p in module.parameters())
    close(module(batch[0]).detach(), before, 0)
    assert {k: x.placements for k, x in result.model.items()} == {
        k: x.placements for k, x in model.params.items()
    }

    reference = Net()
    trainable(reference, by_tokens).assign(whole(result.model), result.buffers)
    model.assign(result.model, result.buffers)
    close(module(batch[0]), reference(batch[0]), 0)
    assert not torch.equal(reference(batch[0]), before)
    model.assign({k: start[k].numpy() for k in model.params}, model.buffers)
    close(module(batch[0]).detach(), before, 0)


@check
def donated_shards_are_trained_in_place():
    module = sharded(Net())
    result = fit(module, donate=True)
    same_result(result, fit(Net(), **ALONE))
    close({k: p.detach() for k, p in module.named_parameters()}, result.model, 0)


@check
def a_write_to_a_shard_is_kept():
    def loss(module, batch, ctx):
        module.layers[1].up.weight.data.clamp_(-0.1, 0.1)
        return by_rows(module, batch, ctx)

    follows(loss=loss)


@check
def the_loss_is_a_function_outside_the_learner_too():
    (batch,), be = token_batches([4]), ag.get_backend("torch")
    found = []
    for module, rows in (sharded(Net()), own_rows(batch)), (Net(), batch):
        model = trainable(module, by_rows)
        ctx = ag.train.Context(ag.random.key(0, "torch"), True, torch.tensor(0), model.buffers)
        params = {k: 2 * x for k, x in model.params.items()}
        found.append(be.value_and_grad(model.loss_fn, has_aux=True)(params, rows, ctx)[1])
        if len(found) == 1:
            with pytest.raises(ag.AgnosticError, match="first derivatives"):
                be.hvp(lambda x: model.loss_fn(x, rows, ctx)[0], params, params)  # noqa: B023
    close(*found)


@check
def no_process_holds_the_whole_state():
    def held():
        tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter)]
        return sum(
            {x.data_ptr(): x.nbytes() for x in map(torch.Tensor.untyped_storage, tensors)}.values()
        )

    class Look(ag.train.Callback):
        def on_step(self, run):
            look()

    def look(*_):
        seen.append(held() - base)

    gc.collect()
    base, seen, ranks = held(), [], dist.get_world_size()
    module = nn.Sequential(*[nn.Linear(128, 128, bias=False) for _ in range(16)])
    size = sum(p.nbytes for p in module.parameters())
    for layer in module:
        fully_shard(layer)
    module[8].register_forward_pre_hook(look)
    module[8].register_full_backward_pre_hook(look)
    options = {"rule": AdamW(), "loss": squared}
    fit(fully_shard(module), [torch.ones(4, 128)], callbacks=[Look()], donate=True, **options)
    # The shards of the weights and two moments; then some of the gradients, and a few layers.
    assert len(seen) == 6 and 3 * size / ranks <= min(seen), seen
    assert max(seen) <= 3.6 * size / ranks + size / 4, [x / size for x in seen]


@check
def what_cannot_be_right_is_refused():
    def refused(match, module=None, **options):
        with pytest.raises(ag.AgnosticError, match=match):
            fit(sharded(Net()) if module is None else module, **options)

    def wrapped(fn):
        return lambda model: (partial(fn, model.loss_fn), model.params)

    def penalised(loss_fn, params, batch, ctx):
        return loss_fn(params, batch, ctx)[0] + params["embed.weight"].square().sum().full_tensor()

    def inside(module, batch, ctx):
        return by_rows(module, batch, ctx) + module.layers[0].up.weight.square().sum().full_tensor()

    def portable(loss_fn, params, batch, ctx):
        return (torch.ones(2, VOCABULARY) @ params["embed.weight"]).mean()

    class Step(ag.train.TrainStep):
        def step(self, params, batch, ctx):
            raise AssertionError

    def dropping_a_layer(module, batch, ctx):
        """As LayerDrop does. The layers are equally large, so FSDP itself notices nothing."""
        layers, module.layers = module.layers, module.layers[dist.get_rank() % 2 :][:1]
        try:
            return by_rows(module, batch, ctx)
        finally:
            module.layers = layers

    module = sharded(Net())
    module(torch.zeros(1, 1, dtype=torch.long))  # which sets FSDP up for all layers
    refused("LayerDrop", module, loss=dropping_a_layer)
    module = sharded(Net())
    refused("weight_decay", module, wrap=wrapped(penalised))
    refused("weight_decay", module, loss=inside)
    refused("negative", module, loss=lambda *given: (by_rows(*given), Aux(weight=-dist.get_rank())))
    same_result(fit(module), fit(Net(), **ALONE))  # the failures have left nothing behind
    refused("only a sharded model", wrap=wrapped(portable))
    refused("TrainStep", wrap=lambda model: (Step(), model.params))
    refused("SAM", rule=ag.optim.SAM(RULE))
    refused("Sophia", rule=ag.optim.Sophia(estimator="hutchinson"))
    refused("mesh of 2 ranks", **ALONE)
    refused("after fully_shard", wrap=lambda model: (model.loss_fn, whole(model.params)))
    refused("CPUOffloadPolicy", sharded(Net(), offload_policy=CPUOffloadPolicy(pin_memory=False)))
    viewing = fully_shard(nn.Sequential(nn.BatchNorm1d(2)))
    viewing.first = viewing[0].running_mean[:1]
    refused("view in forward", viewing, data=[torch.ones(4, 2)], loss=squared)
    module.set_gradient_divide_factor(1.0)
    refused("divide factor", module)
    module.set_requires_gradient_sync(False)
    refused("gradient sync", module)

    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    refused("tensor parallelism", parallelize_module(nn.Linear(2, 2), mesh, ColwiseParallel()))


@check
def llama_follows_one_process_and_the_native_loop():
    for loss, sizes in (by_rows, [4] * 20), (by_tokens, [4, 3, 2, 5] * 5):
        data, module = token_batches(sizes, 67, 8), sharded(llama())
        options = {"data": data, "epochs": 1, "loss": loss, "rule": AdamW(lr=1e-3)}
        got = follows(llama, tolerance=2e-5, **options)
        close(got.model, native(module, torch.optim.AdamW(module.parameters()), data, loss), 2e-5)


@check
def llama_with_muon():
    rule = ag.optim.Muon()
    follows(llama, data=token_batches(RAGGED * 5, 67, 8), epochs=1, rule=rule, tolerance=2e-5)


@check
def llama_with_lora_and_checkpointing():
    from peft import LoraConfig, get_peft_model

    def make():
        base = llama()
        base.activation_checkpointing_enable()
        return get_peft_model(base, LoraConfig(r=3, target_modules=["q_proj", "v_proj"]))

    data = token_batches(RAGGED, 67, 8)
    result = follows(make, data=data, valid=data, rule=SGD(lr=1.0))
    assert len(result.model) == 8 and all(x.any() for x in whole(result.model).values())


def fail_on_the_last_rank():
    def loss(module, batch, ctx):
        if ctx.step == 1 and dist.get_rank() == dist.get_world_size() - 1:
            raise ValueError("a bad batch")
        return by_rows(module, batch, ctx)

    fit(sharded(Net()), loss=loss)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=180))
    warnings.simplefilter("error")
    if sys.argv[1:] == ["fail"]:
        fail_on_the_last_rank()
    for name in sys.argv[1:] or CHECKS:
        try:
            CHECKS[name]()
        except (Exception, pytest.fail.Exception):
            print(f"{name} failed on rank {dist.get_rank()}\n{traceback.format_exc()}", flush=True)
        else:
            print(f"{name} passed on rank {dist.get_rank()}", flush=True)
    dist.destroy_process_group()
