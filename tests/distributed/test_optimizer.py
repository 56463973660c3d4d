"""`DistributedOptimizer` and `connect` in a single process."""

import subprocess
import sys

import numpy as np
import pytest

import agnostic as ag
from agnostic.distributed import AsyncOptimizer, Communicator, DistributedOptimizer, connect
from distributed.problem import assert_equal, drawn

RULE = ag.optim.AdamW(lr=0.1)


def test_one_process_gives_the_bits_of_the_bound_rule(be):
    params = ag.convert(drawn(0), be)
    opt, plain = DistributedOptimizer(RULE, params, compile=False), RULE.bind(params, compile=False)
    for step in range(3):
        opt.lr = plain.lr = 0.1 / (step + 1)
        opt.step(ag.convert(drawn(step + 1), be), rows=7)
        plain.step(ag.convert(drawn(step + 1), be))
    opt.sync_state()
    assert_equal([opt.params, opt.state_dict()["optimizer"]], [plain.params, plain.state])
    assert_equal(params, drawn(0))
    assert_equal(opt.all_reduce_gradients(params, rows=3), params)


def test_half_precision_is_reduced_to_float32_as_it_is_on_many_ranks():
    half = np.full(2, 0.5, "float16")
    mean = DistributedOptimizer(RULE, half, compile=False).all_reduce_gradients(half)
    assert (mean.dtype, mean.tolist()) == (np.float32, [0.5, 0.5])


def test_rows_weigh_accumulated_gradients():
    rule = ag.optim.Accumulate(ag.optim.SGD(lr=1.0), every=2)
    opt = DistributedOptimizer(rule, np.zeros(1), compile=False)
    opt.step(np.array([1.0]), rows=3)
    opt.step(np.array([5.0]), rows=np.int64(1))
    assert opt.params.tolist() == [-2.0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda opt: DistributedOptimizer(opt, drawn(0)), ag.OptimError, "Expected a rule"),
        (lambda opt: DistributedOptimizer(RULE, drawn(0), "mpi"), ag.DataError, "connect"),
        (lambda opt: DistributedOptimizer(RULE, {}), ag.OptimError, "no parameters"),
        (lambda opt: opt.step(), ag.OptimError, "paths of the parameters"),
        (lambda opt: opt.step(drawn(0), rows=np.nan), ag.OptimError, "rows"),
        (lambda opt: opt.step(drawn(0), row=3), ag.OptimError, "no argument 'row'"),
        (lambda opt: setattr(opt, "learning_rate", 1), ag.OptimError, "no setting"),
        (lambda opt: opt.load_state_dict(RULE.init(drawn(0))), ag.SnapshotError, "base_optimizer"),
        (
            lambda opt: opt.load_state_dict(
                AsyncOptimizer(RULE, drawn(0), compile=False).state_dict()
            ),
            ag.SnapshotError,
            "kind of optimizer",
        ),
        (lambda opt: opt.communicator.all_reduce([1]), ag.DataError, "sums arrays"),
        (lambda opt: opt.communicator.broadcast(1, root=1), ag.DataError, "from 0 to 0"),
        (lambda opt: opt.communicator.send(1, to=0), ag.DataError, "other than this"),
        (lambda opt: connect("mpy"), ag.BackendError, "Did you mean 'mpi'"),
        (lambda opt: connect(timeout=0), ag.DataError, "seconds above 0"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(call, error, message):
    opt = DistributedOptimizer(RULE, drawn(0), compile=False)
    with pytest.raises(error, match=message):
        call(opt)
    assert_equal(opt.params, drawn(0))


def test_after_a_failure_nothing_more_is_sent():
    class Broken(Communicator):
        calls = 0

        def sum_buffer(self, buffer):
            self.calls += 1
            raise TimeoutError("No answer came.")

    world = Broken()
    for _ in range(2):
        with pytest.raises(ag.BackendError, match=r"all-reduce failed.*No answer.*Restart"):
            world.barrier()
    assert world.calls == 1


def test_a_launcher_can_be_ignored_and_a_missing_engine_is_named(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "4")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ag.BackendError, match=r"agnostic-train\[mpi\].*DISTRIBUTED=single"):
        connect()
    monkeypatch.setenv("AGNOSTIC_DISTRIBUTED", "single")
    assert connect().world_size == 1
    monkeypatch.setenv("AGNOSTIC_DISTRIBUTED_TIMEOUT", "soon")
    with pytest.raises(ag.DataError, match="'soon'"):
        connect()


def test_without_a_launcher_no_engine_is_imported():
    program = (
        "import sys, agnostic as ag; ag.distributed.connect();"
        "print(sorted({'torch', 'jax', 'mpi4py', 'dp_accounting'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60).strip() == b"[]"
