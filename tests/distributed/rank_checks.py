"""Checks that every rank of a job runs. Each rank writes down those that it passed.

python rank_checks.py FOLDER BACKEND,BACKEND,... CHECK...
"""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
from agnostic import optim
from agnostic.distributed import (
    AsyncOptimizer,
    ClientInfo,
    CompressionConfig,
    DistributedOptimizer,
    FederatedOptimizer,
    GradientCompressionOptimizer,
    PrivacyConfig,
    _buckets,
    _communicator,
)
from agnostic.snapshot._io import dumps, loads
from distributed import problem
from distributed.jobs import start_jax
from distributed.problem import assert_close, assert_equal, drawn
from support import fail_on_warnings

ADAM = optim.Clip(optim.AdamW(lr=0.05), global_norm=0.1)
METHODS = ("half", "int8", "sign", "topk", "powersgd")
MOMENTUM = optim.SGD(lr=0.1, momentum=0.9)


class Rank:
    def __init__(self, backends):
        self.world = ag.distributed.connect()
        self.rank, self.size = self.world.rank, self.world.world_size
        self.be, self.mixed = ag.get_backend(backends[self.rank]), len(set(backends)) > 1
        self.gradient = self.be.compile(self.be.value_and_grad(problem.loss))

    def own(self, tree):
        return ag.convert(tree, self.be)

    def make(self, rule, kind=DistributedOptimizer, dtype="float32", **options):
        """Every rank starts from other values, of which rank 0's have to win."""
        params = self.own(drawn(self.rank, dtype))
        return kind(rule, params, self.world, **{"compile": False, **options})

    def train(self, opt, steps, dtype="float32"):
        for step in steps:
            x, y = self.own(problem.batch(step, self.rank, self.size, dtype))
            opt.step(self.gradient(opt.params, x, y)[1], rows=x.shape[0])
        return opt

    def assert_ranks_agree(self, tree, exactly=False):
        for other in self.world.all_gather(tree):
            assert_close(other, tree, 1e-5 if self.mixed and not exactly else 0)


def collectives(job):
    world, rank, size = job.world, job.rank, job.size
    for dtype in ("float32", "bfloat16", "int32"):
        total = world.all_reduce(job.be.asarray([[rank + 1, 2]], dtype))
        assert job.be.owns(total)
        assert_equal(total, job.be.asarray([[size * (size + 1) // 2, 2 * size]], dtype))
    assert world.all_reduce(np.array(1 + 2.0**-40)) == size * (1 + 2.0**-40)
    trees = [{"name": "x" * 700 * at, "values": np.arange(at, dtype="f4")} for at in range(size)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_communicator, "PIECE", 600)
        assert_equal(world.all_gather(trees[rank]), trees)
        assert_equal(world.broadcast(trees[rank], root=size - 1), trees[-1])
    world.barrier()
    if world.engine == "jax":
        with pytest.raises(ag.BackendError, match="no send and receive"):
            world.send(1, to=(rank + 1) % size)
    elif rank:
        world.send(trees[rank], to=0)
        assert world.receive(0) == (0, rank)
    else:
        assert_equal(dict(world.receive() for _ in trees[1:]), dict(list(enumerate(trees))[1:]))
        for other in range(1, size):
            world.send(other, other)


def uneven_shares_match_one_process(job):
    opt = job.train(DistributedOptimizer(ADAM, job.own(drawn(job.rank))), range(6))
    assert (opt.rank, opt.world_size) == (job.rank, job.size)
    assert opt.base_optimizer.execution == "fused"
    expected = problem.alone(ADAM, 6)
    assert_close(opt.params, expected.params)
    assert_close(opt.state_dict()["optimizer"], expected.state)
    job.assert_ranks_agree([opt.params, opt.base_optimizer.state])
    opt.sync_state()
    job.assert_ranks_agree([opt.params, opt.base_optimizer.state], exactly=True)


def missing_gradients_and_empty_shares(job):
    opt, first = job.make(optim.AdamW(lr=0.1)), job.rank == 0
    ones = ag.tree.map(np.ones_like, drawn(0))
    grads = job.own({**ones, "b1": None, "w2": ones["w2"] if first else None})
    mean = opt.all_reduce_gradients(grads, rows=2 if first else 2 / (job.size - 1))
    expected = {**ones, "b1": None, "w2": ones["w2"] / 2}
    spoilt = job.own(ag.tree.map(lambda x: x * np.nan, ones))
    assert_equal(
        opt.all_reduce_gradients(grads if first else spoilt, rows=3 * first), {**ones, "b1": None}
    )
    assert_close(mean, expected)
    opt.step(spoilt, rows=0)
    assert_equal(opt.params, drawn(0))
    opt.step(grads)
    assert_equal(opt.params["b1"], drawn(0)["b1"])


def one_bad_gradient_is_skipped_by_all(job):
    grads = drawn(1)
    grads["w2"][0, 0] = np.inf if job.rank == job.size - 1 else 0
    for options in ({}, {"shard_state": True}, {"kind": GradientCompressionOptimizer}):
        opt = job.train(job.make(ADAM, **options), range(1))
        before = problem.host([opt.params, opt.state_dict()])
        opt.step(job.own(grads))
        after = problem.host([opt.params, opt.state_dict()])
        changed = {path for path in before if not np.array_equal(before[path], after[path])}
        assert {path.rpartition(".")[2] for path in changed} == {"skipped", "skipped_in_a_row"}


def sharding_changes_nothing_but_memory(job):
    for rule, compile in ((MOMENTUM, True), (ADAM, False), (optim.LAMB(lr=0.05), False)):
        opt = job.train(job.make(rule, shard_state=True, compile=compile), range(2))
        saved, expected = loads(dumps(opt.state_dict())), problem.alone(rule, 2)
        assert_close([opt.params, saved["optimizer"]], [expected.params, expected.state])
        job.assert_ranks_agree(opt.params, exactly=True)
        held = opt.base_optimizer.memory_usage["m"]["elements"]
        assert held <= (52 if isinstance(rule, optim.LAMB) else 97 / job.size + 3)
        twin = job.make(rule, shard_state=True, compile=compile)
        twin.params = opt.params
        twin.load_state_dict(saved)
        assert_equal(job.train(twin, [2]).params, job.train(opt, [2]).params)


def compressed_runs_agree_and_resume(job):
    for method in METHODS:
        config = CompressionConfig(method, fraction=0.2)
        opt, twin = (job.make(MOMENTUM, GradientCompressionOptimizer) for _ in range(2))
        opt.set_compression_config(config)
        twin.params = job.train(opt, range(2)).params
        twin.load_state_dict(loads(dumps(opt.state_dict())))
        assert_equal(job.train(twin, [2, 3]).params, job.train(opt, [2, 3]).params)
        assert twin.compression_ratio == opt.compression_ratio
        job.assert_ranks_agree(opt.params)
        if method == "half":
            assert_close(opt.params, problem.alone(MOMENTUM, 4).params, 1e-3)


def ranks_that_differ_all_get_the_error(job):
    odd, params = job.rank == job.size - 1, job.own(drawn(0))
    shorter = {**params, "b1": job.own(np.zeros(7, "f4"))}
    for message, rule, tree, options in [
        (r"'b1' is float32\[7\] on rank . and float32\[8\] on rank 0", ADAM, shorter, {}),
        ("'extra' is float32", ADAM, {**params, "extra": params["b1"]}, {}),
        ("lr is 0.5 on rank . and 0.05", ADAM.replace(lr=0.5), params, {}),
        ("rule is SGD", optim.SGD(), params, {}),
        ("shard_state is True", ADAM, params, {"shard_state": True}),
        ("real floating-point", ADAM, {**params, "b1": job.own(np.zeros(8, "i4"))}, {}),
    ]:
        with pytest.raises(ag.OptimError, match=message):
            given = (rule, tree) if odd else (ADAM, params)
            DistributedOptimizer(*given, compile=False, **(options if odd else {}))
    with pytest.raises(ag.OptimError, match="method is 'sign'"):
        job.make(ADAM, GradientCompressionOptimizer, compression="sign" if odd else "topk")
    for kind in (DistributedOptimizer, GradientCompressionOptimizer):
        opt = job.make(MOMENTUM, kind)
        first = opt.state_dict()
        with pytest.raises(ag.OptimError, match="b1"):
            opt.step(shorter if odd else params)
        with pytest.raises(ag.OptimError, match="rows"):
            opt.step(params, rows=-1 if odd else 1)
        assert_equal(opt.params, drawn(0))
        later = job.train(opt, range(1)).state_dict()
        with pytest.raises(ag.SnapshotError, match="version 9"):
            opt.load_state_dict({**first, "version": 9 if odd else 1})
        assert_equal(opt.state_dict(), later)


def every_rule_runs_sharded_or_not(job):
    def nested(rule):
        return optim.Lookahead(optim.Clip(rule, global_norm=0.1), k=2)

    groups = {"w1": optim.Clip(MOMENTUM, global_norm=0.01), "b1": "frozen"}
    wrapped = [nested(optim.Adam(0.1)), nested(optim.LAMB(0.1)), optim.Groups(ADAM, groups)]
    wrapped += [
        optim.Clip(MOMENTUM, tensor_norm=0.01),
        optim.Accumulate(ADAM, 2),
        optim.Average(ADAM),
    ]
    wrapped += [optim.Cautious(optim.Adam(0.1)), optim.LossScale(ADAM, growth_interval=2)]
    asked = {"sophia": {"estimator": "empirical_fisher", "batch_size": 99}, "adammini": {"axis": 0}}
    names = [name for name in optim.available() if name not in ("lbfgs", "newtoncg")]
    bare = [optim.create(name, **asked.get(name, {})) for name in names]
    for rule in [*bare, *wrapped]:
        expected = problem.alone(rule, 4, "float64")
        for sharded in (False, True):
            opt = job.make(rule, dtype="float64", shard_state=sharded)
            job.train(opt, range(4), "float64")
            got = [opt.params, opt.eval_params, opt.state_dict()["optimizer"]]
            assert_close(got, [expected.params, expected.eval_params, expected.state], 1e-9)


def second_order_rules_see_all_rows(job):
    own, whole = (problem.batch(0, *share, "float64") for share in [(job.rank, job.size), (0, 1)])
    opt = job.make(optim.LBFGS(max_iter=3), dtype="float64")
    opt.step(fn=lambda params: problem.loss(params, *own), rows=len(own[0]))
    expected = optim.LBFGS(max_iter=3).bind(drawn(0, "float64"))
    expected.step(fn=lambda params: problem.loss(params, *whole))
    assert_close(opt.params, expected.params, 1e-9)
    assert problem.loss(opt.params, *whole) < problem.loss(drawn(0, "float64"), *whole)
    with pytest.raises(ag.OptimError, match="cannot be sharded"):
        job.make(optim.LBFGS(), shard_state=True)
    with pytest.raises(ag.OptimError, match="drift apart"):
        opt = job.make(optim.Sophia(estimator="hutchinson"), dtype="float64")
        opt.step(opt.params, loss_fn=lambda params: problem.loss(params, *own), rows=1)


def buckets_hold_mixed_dtypes(job):
    shapes = {"float64": (9,), "float16": (3, 4), "bfloat16": (), "float32": (0, 2)}
    params = {f"{x}{n}": job.be.asarray(np.ones(s), x) for x, s in shapes.items() for n in "ab"}
    grads = ag.tree.map(lambda x: job.be.asarray(np.full(x.shape, job.rank), x.dtype), params)
    mean = sum(at * (at + 1) for at in range(job.size)) / sum(range(job.size + 1))
    expected = optim.SGD(lr=0.25).bind(params, compile=False)
    wide = {k: x.dtype if "64" in k else "float32" for k, x in params.items()}
    expected.step({k: job.be.asarray(np.full(x.shape, mean), wide[k]) for k, x in params.items()})
    for on_device, sharded in ((False, False), (True, False), (False, True)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_buckets, "BUCKET_BYTES", 80)
            patch.setattr(job.world, "sums_on_device", lambda x, answer=on_device: answer)
            opt = DistributedOptimizer(optim.SGD(0.25), params, compile=False, shard_state=sharded)
        opt.step(grads, rows=job.rank + 1)
        assert_close(opt.params, expected.params, 1e-7)


def error_feedback_loses_nothing(job):
    """What was applied and what is still held add up to the true gradients, as shares change."""
    for method in METHODS:
        opt = job.make(optim.SGD(1.0), GradientCompressionOptimizer, "float64", compression=method)
        owed = drawn(0, "float64")
        for step in range(5):
            rows = [(step + at) % job.size for at in range(job.size)]
            grads = [drawn(10 * step + at, "float64") for at in range(job.size)]
            opt.step(grads[job.rank], rows=rows[job.rank])
            for name in owed:
                owed[name] -= np.average([x[name] for x in grads], axis=0, weights=rows)
        single = GradientCompressionOptimizer(
            optim.SGD(1.0), opt.params, ag.distributed.Communicator()
        )
        single.load_state_dict(opt.state_dict())
        assert_close(ag.tree.map(np.subtract, opt.params, single.residuals), owed, 1e-12)


def servers_pool_their_ranks(job):
    clients, updates = [ClientInfo(at, at + 1) for at in range(5)], [drawn(at) for at in range(5)]
    own = slice(job.rank, None, job.size)
    for aggregation in ("mean", "median"):
        opt = job.make(MOMENTUM, FederatedOptimizer, aggregation=aggregation)
        opt.step(updates[own], clients[own])
        alone = FederatedOptimizer(MOMENTUM, drawn(0), aggregation=aggregation, compile=False)
        alone.step(updates, clients)
        assert_close(opt.params, alone.params)
    opt = job.make(MOMENTUM, FederatedOptimizer, privacy=PrivacyConfig(1.0, 1.0, 5))
    opt.step(updates[own], clients[own])
    job.assert_ranks_agree([opt.params, opt.select_clients(range(99), 9, poisson=True)])
    opt = job.make(optim.SGD(1.0), AsyncOptimizer, max_staleness=1)
    assert opt.apply_delayed_gradients(drawn(0), job.rank) == (job.rank < 2)
    assert_close(opt.params, ag.tree.map(lambda x: x / 4, drawn(0)))
    assert (opt.updates, opt.refused) == (1, job.size - 2)


def main(folder, backends, *checks):
    start_jax()
    job, outcomes = Rank(backends.split(",")), {}
    fail_on_warnings()
    outcomes["engine"] = job.world.engine
    for name in checks:
        # A failure ends the job, since the other ranks may be waiting in the middle of the check.
        globals()[name](job)
        outcomes[name] = "passed"
        Path(folder, f"{job.rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
