"""The wrappers, against PyTorch, optax and Keras, and on the cases that break other libraries."""

import itertools

import numpy as np
import pytest

import agnostic as ag
from agnostic.optim import SGD, Accumulate, Adam, AdamW, Average, Clip, Composite, Groups, Lookahead
from agnostic.optim.schedules import Linear


def tree(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return {
        name: (scale * rng.normal(size=n)).astype("f4") for name, n in [("b", 2), ("w", (3, 2))]
    }


START = tree(0)
GRADS = [tree(seed + 1, 10.0 ** (seed % 4 - 2)) for seed in range(12)]


class Run:
    """A rule on one backend in one form, which is given and gives NumPy values."""

    def __init__(self, be, form, rule, params):
        self.be, self.rule = be, rule
        self._params = self._placed(params)
        self._opt = None if form == "pure" else rule.bind(self._params, compile=form == "fused")
        assert self._opt is None or self._opt.execution == form
        self._state = rule.init(self._params)

    def _placed(self, values):
        def placed(x):
            return self.be.asarray(x) if isinstance(x, np.ndarray) else x

        return ag.tree.map(placed, values)

    def step(self, grads, **inputs):
        if self._opt is None:
            results = self.rule.update(self._params, self._placed(grads), self._state, **inputs)
        else:
            self._opt.step(self._placed(grads), **inputs)
            results = self._opt.params, self._opt.state
        self._params, self._state = results
        return self

    def steps(self, gradients):
        for grads in gradients:
            self.step(grads)
        return self

    @property
    def params(self):
        return ag.convert(self._params, "numpy")

    @property
    def state(self):
        return ag.convert(self._state, "numpy")

    @property
    def eval_params(self):
        return ag.convert(self.rule.eval_params(self._params, self._state), "numpy")


@pytest.fixture(params=["pure", "fused"])
def run(request, be):
    """Starts a run on each backend, in the pure form and as `bind` runs it."""
    return lambda rule, params: Run(be, request.param, rule, params)


@pytest.fixture(params=["pure", "fused"])
def run_numpy(request):
    return lambda rule, params=START: Run(ag.get_backend("numpy"), request.param, rule, params)


def plain(rule, params=START):
    return Run(ag.get_backend("numpy"), "plain", rule, params)


def assert_close(actual, expected, tolerance=2e-6):
    actual, expected = ag.tree.to_paths(actual), ag.tree.to_paths(expected)
    assert actual.keys() == expected.keys()
    for path in actual:
        np.testing.assert_allclose(actual[path], expected[path], tolerance, tolerance, err_msg=path)


def one(x, dtype="f4"):
    return np.array(x, dtype)


# Independent references


def torch_run(between):
    """The module after SGD on `GRADS`, with `between(module, optimizer)` for each step."""
    import torch

    module = torch.nn.ParameterDict({name: torch.tensor(x) for name, x in START.items()})
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    for grads in GRADS:
        for name, p in module.items():
            p.grad = torch.tensor(grads[name])
        between(module, optimizer)
    return module


def from_torch(module):
    return {name: p.detach().numpy() for name, p in module.items()}


def optax_run(tx, params=START):
    import jax
    import optax

    state, update = tx.init(params), jax.jit(tx.update)
    for grads in GRADS:
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return jax.tree.map(np.asarray, params)


@pytest.mark.parametrize("limit", ["global_norm", "tensor_norm", "value"])
def test_clip_follows_torch(limit, run_numpy):
    from torch.nn import utils

    def between(module, optimizer):
        clip = utils.clip_grad_value_ if limit == "value" else utils.clip_grad_norm_
        for group in module.values() if limit == "tensor_norm" else [module.parameters()]:
            clip(group, 0.5)
        optimizer.step()

    ours = run_numpy(Clip(SGD(0.1, 0.9), **{limit: 0.5})).steps(GRADS)
    assert_close(ours.params, from_torch(torch_run(between)))


def test_only_torch_adds_to_the_norm():
    for like, expected in [("torch", 0.5e-6), ("optax", 1e-6), ("keras", 1e-6)]:
        rule = Clip(SGD(1.0), global_norm=1e-6, like=like)
        assert plain(rule, one([0])).step(one([-1e-6])).params == pytest.approx([expected], 1e-6)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("global_norm", "clip_by_global_norm"), ("value", "clip")]
)
def test_clip_follows_optax(ours, theirs):
    import optax

    expected = optax_run(optax.chain(getattr(optax, theirs)(0.5), optax.sgd(0.1, 0.9)))
    assert_close(
        plain(Clip(SGD(0.1, 0.9), like="optax", **{ours: 0.5})).steps(GRADS).params, expected
    )


@pytest.mark.parametrize(
    ("rule", "settings"),
    [
        (Clip(SGD(0.1), tensor_norm=0.5, like="keras"), {"clipnorm": 0.5}),
        (Clip(SGD(0.1), global_norm=0.5, like="keras"), {"global_clipnorm": 0.5}),
        (Clip(SGD(0.1), value=0.5, like="keras"), {"clipvalue": 0.5}),
        (Accumulate(SGD(0.1), every=3), {"gradient_accumulation_steps": 3}),
        (Average(SGD(0.1), decay=0.8), {"use_ema": True, "ema_momentum": 0.8}),
    ],
)
def test_follows_keras(rule, settings):
    import keras

    variables = [keras.Variable(x) for x in START.values()]
    optimizer = keras.optimizers.SGD(0.1, **settings)
    for grads in GRADS:
        optimizer.apply([keras.ops.convert_to_tensor(x) for x in grads.values()], variables)
    optimizer.finalize_variable_values(variables)
    ours = plain(rule).steps(GRADS).eval_params
    assert_close(list(ours.values()), [x.value.numpy() for x in variables])


def test_accumulate_follows_optax(run_numpy):
    import optax

    inner = optax.sgd(optax.linear_schedule(0.1, 0.0, 8), 0.9)
    ours = run_numpy(Accumulate(SGD(Linear(0.1, 8), 0.9), every=3)).steps(GRADS)
    assert_close(ours.params, optax_run(optax.MultiSteps(inner, 3)))


def test_lookahead_follows_optax(run_numpy):
    import optax

    tx = optax.lookahead(optax.sgd(0.1, 0.9), sync_period=5, slow_step_size=0.3)
    expected = optax_run(tx, optax.LookaheadParams.init_synced(START))
    ours = run_numpy(Lookahead(SGD(0.1, 0.9), k=5, alpha=0.3)).steps(GRADS)
    assert_close(ours.params, expected.fast)
    assert_close({path: x["slow"] for path, x in ours.state["leaves"].items()}, expected.slow)


@pytest.mark.parametrize(("decay", "start"), [(None, 0), (None, 4), (0.8, 0), (0.8, 4)])
def test_average_follows_torch(decay, start, run_numpy):
    from torch.optim import swa_utils

    averaged, count = [], itertools.count(1)

    def between(module, optimizer):
        optimizer.step()
        if not averaged:
            mixed = decay and swa_utils.get_ema_multi_avg_fn(decay)
            averaged.append(swa_utils.AveragedModel(module, multi_avg_fn=mixed))
        if next(count) > start:
            averaged[0].update_parameters(module)

    module = torch_run(between)
    ours = run_numpy(Average(SGD(0.1, 0.9), decay, start)).steps(GRADS)
    assert_close(
        (ours.params, ours.eval_params), (from_torch(module), from_torch(averaged[0].module))
    )


def test_average_follows_the_ema_of_optax():
    import optax

    ours, ema = plain(Average(SGD(0.1), decay=0.8)).step(GRADS[0]), optax.ema(0.8, debias=False)
    state = ema.init(START)._replace(ema=ours.params)
    for grads in GRADS[1:]:
        expected, state = ema.update(ours.step(grads).params, state)
    assert_close(ours.eval_params, expected)


def test_groups_follow_optax(run_numpy):
    import optax

    parts = {"b": optax.sgd(0.3, 0.9), "w": optax.adamw(0.1, weight_decay=0.5)}
    expected = optax_run(optax.multi_transform(parts, {"b": "b", "w": "w"}))
    rule = Groups(AdamW(like="optax"), {"w": {"lr": 0.1, "weight_decay": 0.5}, "b": SGD(0.3, 0.9)})
    assert_close(run_numpy(rule).steps(GRADS).params, expected, 2e-5)


def test_composite_is_the_weighted_sum_of_separate_runs(run_numpy):
    rules, weights = [SGD(0.1, 0.9), Adam(0.1)], [0.25, -2.0]
    ends = [plain(rule).steps(GRADS).params for rule in rules]
    expected = {k: x + 0.25 * (ends[0][k] - x) - 2 * (ends[1][k] - x) for k, x in START.items()}
    assert_close(run_numpy(Composite(rules, weights)).steps(GRADS).params, expected, 1e-5)


# Nesting

WRAPPERS = {
    "clip": lambda rule: Clip(rule, global_norm=0.5),
    "accumulate": lambda rule: Accumulate(rule, every=2),
    "lookahead": lambda rule: Lookahead(rule, k=2),
    "average": lambda rule: Average(rule, decay=0.5),
    "groups": lambda rule: Groups(rule, {"b": rule}),
    "composite": lambda rule: Composite([rule, SGD(0.1)]),
}


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(WRAPPERS, repeat=2)))
@pytest.mark.filterwarnings("ignore:eval_params of a Composite")
def test_any_wrapper_nests_in_any_other_and_resumes(outer, inner):
    rule = WRAPPERS[outer](WRAPPERS[inner](Adam(Linear(0.1, 20))))
    opt = rule.bind(START, compile=False)
    for grads in GRADS:
        opt = opt.deserialize(opt.serialize(), compile=False)
        opt.step(grads)
    pure = Run(ag.get_backend("numpy"), "pure", rule, START).steps(GRADS)
    assert_close(
        (opt.params, opt.state, opt.eval_params), (pure.params, pure.state, pure.eval_params)
    )
    assert not np.allclose(opt.params["w"], START["w"])


def test_all_wrappers_together(run):
    rule = Adam(Linear(0.1, 20))
    for wrap in WRAPPERS.values():
        rule = wrap(rule)
    ours, expected = run(rule, START).steps(GRADS[:5]), plain(rule).steps(GRADS[:5])
    assert_close((ours.params, ours.state), (expected.params, expected.state), 1e-5)


def test_all_wrappers_trace_in_one_graph(be):
    rule = Adam(Linear(0.1, 20))
    for wrap in WRAPPERS.values():
        rule = wrap(rule)
    if be.name == "torch":
        import torch

        update = torch.compile(rule.update, fullgraph=True, backend="eager")
    else:
        update = be.compile(rule.update)
    params = ag.convert(START, be)
    state = rule.init(params)
    for grads in GRADS[:3]:
        params, state = update(params, ag.convert(grads, be), state)
    assert_close(ag.convert(params, "numpy"), plain(rule).steps(GRADS[:3]).params, 1e-5)


def test_settings_may_be_symbolic_under_torch_compile():
    """`dynamic=True` makes them so, and so does compiling one rule after another."""
    import torch

    rule, params = AdamW(0.1, betas=(0.8, 0.9)), ag.convert(START, "torch")
    update = torch.compile(rule.update, fullgraph=True, dynamic=True, backend="eager")
    params, _ = update(params, ag.convert(GRADS[0], "torch"), rule.init(params))
    assert_close(ag.convert(params, "numpy"), plain(rule).steps(GRADS[:1]).params, 1e-5)


def test_a_nest_follows_the_same_nest_in_optax():
    import optax

    inner = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, 0.9))
    expected = optax_run(optax.chain(optax.clip(5.0), optax.MultiSteps(inner, 3)))
    rule = Clip(Accumulate(Clip(SGD(0.1, 0.9), global_norm=0.5, like="optax"), 3), value=5.0)
    assert_close(plain(rule).steps(GRADS).params, expected)


def test_nested_accumulation_weighs_whole_groups():
    nested, flat = plain(Accumulate(Accumulate(SGD(1.0), 2), 2)), plain(Accumulate(SGD(1.0), 4))
    for grads, weight in zip(GRADS, [5, 1, 1, 2], strict=False):
        nested.step(grads, weight=weight), flat.step(grads, weight=weight)
    assert_close(nested.params, flat.params)


@pytest.mark.parametrize("follower", ["lookahead", "average"])
def test_followers_count_only_steps_that_are_taken(follower):
    wrap, nan = WRAPPERS[follower], tree(0, np.nan)
    held = plain(wrap(Clip(Accumulate(SGD(0.1), 2))))
    for grads in GRADS[:5]:
        held.steps([grads, nan, grads])
    expected = plain(wrap(SGD(0.1))).steps(GRADS[:5])
    assert_close((held.params, held.eval_params), (expected.params, expected.eval_params))


def test_patterns_name_subtrees_and_the_first_match_wins():
    params = {"enc": [{"w": one(0), "bias": one(0)}], "encore": one(0), "head.0.bias": one(0)}
    rule = Groups(SGD(1.0), {"*.bias": {"lr": 2.0}, "enc": {"lr": 3.0}})
    ours = plain(rule, params).step(ag.tree.map(lambda x: one(-1), params))
    assert ours.params == {"enc": [{"w": 3, "bias": 2}], "encore": 1, "head.0.bias": 2}


def test_a_frozen_gradient_is_no_part_of_the_global_norm():
    rule = Clip(Groups(SGD(1.0), {"b": "frozen"}), global_norm=1.0, like="optax")
    ours = plain(rule, {"a": one(0), "b": one(0)}).step({"a": one(3), "b": one(np.nan)})
    assert ours.params == {"a": -1, "b": 0}


# Cases that break other libraries


def test_none_zero_and_frozen_gradients(run):
    rule = Groups(AdamW(lr=0.1, weight_decay=0.1), {"frozen": "frozen"})
    ours = run(rule, dict.fromkeys(["none", "zero", "frozen"], one([1])))
    before = ours.state["leaves"]["none"]
    ours.step({"none": None, "zero": one([0]), "frozen": one([1])})
    assert ours.params == {"none": [1], "zero": pytest.approx([0.99]), "frozen": [1]}
    assert_close(ours.state["leaves"]["none"], before, 0)
    assert "frozen" not in ours.state["leaves"]


def test_float16_with_a_gradient_of_zero(run):
    ours = run(Adam(0.1), one([1], "f2")).step(one([0], "f2"))
    assert (ours.params, ours.params.dtype) == ([1], "float16")
    assert all(np.isfinite(x).all() for x in ag.tree.leaves(ours.state))


def test_small_steps_add_up_in_bfloat16(run, be):
    ones = be.asarray([1.0], "bfloat16")
    ours = run(SGD(1e-3), ones).steps([ones] * 100)
    assert ours.params.dtype.name == "bfloat16"
    assert float(ours.params[0]) == pytest.approx(0.9, abs=2**-9)


def test_a_gradient_that_is_not_finite_is_skipped_and_counted(run):
    ours = run(Clip(Adam(Linear(0.1, 4)), global_norm=1.0), one([1])).step(one([2]))
    params, state = ours.params, ours.state
    ours.steps([one([np.nan]), one([-np.inf])])
    state["shared"].update(skipped=2, skipped_in_a_row=2)
    assert_close((ours.params, ours.state), (params, state), 0)
    assert ours.step(one([2])).state["shared"] == {"count": 2, "skipped": 2, "skipped_in_a_row": 0}


@pytest.mark.parametrize(("limit", "moves"), [("global_norm", [0.6, 0.8]), ("tensor_norm", [1, 1])])
def test_global_and_per_tensor_norms(run, limit, moves):
    ours = run(Clip(SGD(1.0), **{limit: 1.0}), {"a": one([0]), "b": one([0])})
    ours.step({"a": one([3]), "b": one([4])})
    assert_close([-x[0] for x in ours.params.values()], moves)
    ours.step({"a": one([3e30]), "b": one([4e30])})  # whose squares overflow
    assert_close([-x[0] / 2 for x in ours.params.values()], moves)


def test_unequal_micro_batches_and_a_last_partial_group(run):
    ours = run(Accumulate(SGD(Linear(1.0, 2)), every=2), one([0]))
    assert ours.step(one([1]), weight=3).params == [0]
    assert ours.step(one([5]), weight=np.float32(1)).params == [-2]
    assert ours.state["shared"]["count"] == 1
    assert ours.step(one([4]), weight=2, last=True).params == [-4]


def test_an_empty_micro_batch_and_a_group_of_none_leave_no_trace(run):
    ours = run(Accumulate(SGD(1.0, weight_decay=1.0), every=2), {"a": one([1]), "b": one([1])})
    ours.step({"a": one([np.nan]), "b": one([np.nan])}, weight=0).step({"a": one([2]), "b": None})
    assert ours.params == {"a": [-2], "b": [1]}


def sparse_gradient(name):
    """Two entries for row 0 of a 2 × 1 parameter, in a framework's own sparse class."""
    values = one([[1], [2]])
    if name == "torch":
        import torch

        return torch.sparse_coo_tensor([[0, 0]], values, (2, 1), check_invariants=True)
    if name == "jax":
        from jax.experimental import sparse

        return sparse.BCOO((values, one([[0], [0]], "i4")), shape=(2, 1))
    if name == "tensorflow":
        import tensorflow as tf

        return tf.IndexedSlices(tf.constant(values), tf.constant([0, 0]), tf.constant([2, 1]))
    import scipy.sparse

    return scipy.sparse.coo_array((values[:, 0], ([0, 0], [0, 0])), shape=(2, 1))


def test_a_sparse_gradient_steps_as_the_dense_one(run, be):
    rule, params = AdamW(0.1, weight_decay=0.1), {"w": one([[1], [1]])}
    ours = run(rule, params).step({"w": sparse_gradient(be.name)})
    dense = plain(rule, params).step({"w": one([[3], [0]])})
    assert_close((ours.params, ours.state), (dense.params, dense.state))


def test_complex_parameters_are_refused_by_name(be):
    for start in (SGD().init, SGD().bind):
        with pytest.raises(ag.OptimError, match=r"'z' is complex64.*real and imaginary"):
            start({"z": be.asarray(one([1j], "c8"))})


# Bad input


def nested(depth):
    return Clip(nested(depth - 1)) if depth else SGD()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Clip(SGD(), global_norm=1.0, value=1.0), "takes one of"),
        (lambda: Clip(SGD(), global_norm=0), "above 0"),
        (lambda: Clip(SGD), "a rule, such as"),
        (lambda: Clip(SGD(), like="flax"), "the frameworks that have it"),
        (lambda: Clip(SGD()).replace(lr=-1), "not negative"),
        (lambda: Clip(SGD()).replace(rule=None, lr=1), "a rule, such as"),
        (lambda: Accumulate(SGD(), every=0), "needs every"),
        (lambda: plain(Accumulate(SGD(), 2)).step(START, weight=-1), "needs weight"),
        (lambda: plain(Accumulate(SGD(), 2)).step(START, wieght=1), "Did you mean 'weight'"),
        (lambda: Average(SGD(), decay=1.0), r"\[0, 1\)"),
        (lambda: Composite([]), "at least one rule"),
        (lambda: Composite(SGD()), "needs rules"),
        (lambda: Groups("sgd", {"b": {}}), "a rule, such as"),
        (lambda: Groups(SGD(), "b"), "a dict from patterns"),
        (lambda: Groups(SGD(), {1: "frozen"}), "must be strings"),
        (lambda: Groups(SGD(), {"b": "freeze"}), "a dict of settings"),
        (lambda: Groups(SGD(), {"b": ("lr", 0.1)}), "a dict of settings"),
        (lambda: Groups(SGD(), {"b": np.ones(2)}), "a dict of settings"),
        (lambda: Groups(SGD(), {"b": {"lr": -1}}), "not negative"),
        (lambda: Groups(SGD(), {"b": {"momentun": 0.9}}), "Did you mean 'momentum'"),
        (lambda: plain(Groups(SGD(), {"bias": "frozen"})), "matches no parameter"),
        (lambda: plain(Groups(SGD(), {"*": "frozen"})), "no parameters to train"),
        (lambda: nested(16) and nested(17), "at most 16 deep"),
    ],
)
def test_bad_input_is_explained(make, message):
    with pytest.raises(ag.OptimError, match=message):
        make()


def test_a_composite_warns_that_it_does_not_evaluate_an_average_within_it():
    opt = Composite([Average(SGD(0.1)), SGD(0.1)]).bind(np.ones(2), compile=False)
    with pytest.warns(RuntimeWarning, match="Put Average outside"):
        np.testing.assert_equal(opt.eval_params, opt.params)
