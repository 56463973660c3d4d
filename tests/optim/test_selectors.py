"""`Groups` that chooses by rank or by a function, and patterns that may match nothing."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnostic as ag
from agnostic.distributed._replica import ZeroReplica
from agnostic.optim import SGD, AdamW, Clip, Groups, OptimizerFactory, SerializableOptimizer
from agnostic.optim._wrappers import _selectors
from optim_support import assert_close, draw

SHAPES = {"embed": (6, 3), "block.w": (3, 3), "block.bias": (3,), "head.w": (3, 2), "gain": ()}
NO_DECAY, FAST = {"weight_decay": 0.0}, {"lr": 0.5}


def wide(path, shape):
    return shape[:1] == (6,)


def around(groups):
    return Clip(Groups(AdamW(0.1, weight_decay=0.5), groups), global_norm=1.0)


SELECTING = around(
    {
        wide: "frozen",
        Groups.select("head", ndim=2): SGD(0.1, 0.9),
        Groups.select("norm", optional=True): FAST,
        Groups.select(ndim=(0, 1)): NO_DECAY,
    }
)
SPELLED_OUT = around(
    {"embed": "frozen", "head.w": SGD(0.1, 0.9), (): FAST, ("gain", "block.bias"): NO_DECAY}
)


def arrays(seed, backend="numpy"):
    return ag.convert(draw(SHAPES, seed), backend)


def run_pure(rule, backend="numpy", compile=lambda fn: fn):
    params, update = arrays(0, backend), compile(rule.update)
    state = rule.init(params)
    for step in range(3):
        params, state = update(params, arrays(step + 1, backend), state)
    return rule.eval_params(params, state), state


def test_selectors_do_what_their_paths_would_pure_compiled_and_bound(be):
    expected = run_pure(SPELLED_OUT)
    assert_close(run_pure(SELECTING, be), expected)
    assert_close(run_pure(SELECTING, be, be.compile), expected)
    opt = SELECTING.bind(arrays(0, be))
    for step in range(3):
        opt.step(arrays(step + 1, be))
    assert (opt.execution, opt.rule) == ("fused", SELECTING)
    assert_close((opt.eval_params, opt.state), expected)


def test_one_rule_serves_models_whose_paths_are_the_same():
    inner = Groups(SGD(1.0), {Groups.select(ndim=1, optional=True): {"lr": 2.0}})
    rule = Groups(SGD(3.0), {"w": inner})
    vector = rule.bind({"w": np.zeros(1)}, compile=False)
    matrix = vector.rule.bind({"w": np.zeros((1, 1))}, compile=False)
    vector.lr = 5.0
    for opt in (vector, matrix):
        opt.step(ag.tree.map(np.ones_like, opt.params))
    assert (vector.params["w"].item(), matrix.params["w"].item()) == (-2.0, -1.0)


def test_a_selected_group_has_a_view_and_follows_the_main_rule():
    grouped = SELECTING.bind(arrays(0), compile=False).base_optimizer
    vectors = grouped.groups[Groups.select(ndim=[1, 0])]
    grouped.lr = 0.25
    assert (vectors.lr, vectors.num_parameters) == (0.25, 4)
    assert grouped.groups[Groups.select("norm", optional=True)].num_parameters == 0
    assert pickle.loads(pickle.dumps(grouped)).rule == grouped.rule


def test_ranks_and_optional_patterns_are_saved_and_a_function_says_that_it_cannot_be():
    rule = around(
        {(Groups.select(ndim=1), "gain"): NO_DECAY, Groups.select("x", optional=True): {}}
    )
    opt = rule.bind(arrays(0), compile=False)
    config = json.loads(json.dumps(opt.config))
    assert OptimizerFactory.create(config) == rule
    opt.config = config
    again = SerializableOptimizer.deserialize(opt.serialize(), compile=False)
    for step in range(3):
        again.step(arrays(step + 1))
    expected = run_pure(around({("*.bias", "gain"): NO_DECAY, (): {}}))
    assert_close((again.params, again.state), expected, rtol=0)
    for key in (wide, Groups.select(wide, optional=True)):
        with pytest.raises(ag.OptimError, match=r"cannot describe the function .*wide"):
            around({key: FAST}).bind(arrays(0), compile=False).serialize()


@pytest.mark.parametrize(
    "key", ["norm", Groups.select(ndim=3), Groups.select("head", ndim=1), lambda path, shape: False]
)
def test_what_matches_nothing_is_an_error_unless_it_is_optional(key):
    with pytest.raises(ag.OptimError, match=r"matches no parameter.*optional=True"):
        Groups(SGD(), {key: FAST}).init(arrays(0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Groups(SGD(), {1: FAST}), r"Groups.select\(ndim=1\)"),
        (lambda: Groups(SGD(), [([{"rank": 1}], FAST)]), "must be strings"),
        (lambda: Groups.select(ndim=-1), "ndim to be a number of axes"),
        (lambda: Groups.select(ndim=()), "ndim to be a number of axes"),
        (lambda: Groups.select(2), "where to be a pattern"),
        (lambda: Groups(SGD(), {lambda p, s: "decay": FAST}).init(arrays(0)), "True or False"),
    ],
)
def test_bad_selectors_are_refused(make, message):
    with pytest.raises(ag.OptimError, match=message):
        make()


def test_the_learner_chooses_by_shape():
    def loss(params, batch, ctx):
        xp = ag.array_namespace(batch)
        return sum(xp.sum(p * p) for p in params.values()) * xp.mean(batch)

    def trained(rule):
        learner = ag.train.Learner(loss, arrays(0), rule)
        return learner.fit([np.ones(2, "float32")] * 3, epochs=1, renderer="silent").model

    assert_close(trained(SELECTING), trained(SPELLED_OUT), rtol=0)


def test_optax_chooses_by_shape():
    import optax

    import agnostic_jax

    tx, params = agnostic_jax.as_optax(SELECTING), arrays(0, "jax")
    state, update = tx.init(params), ag.get_backend("jax").compile(tx.update)
    for step in range(3):
        updates, state = update(arrays(step + 1, "jax"), state, params)
        params = optax.apply_updates(params, updates)
    assert_close(agnostic_jax.eval_params(SELECTING, params, state), run_pure(SPELLED_OUT)[0])


def test_the_pytorch_drop_in_chooses_by_shape():
    import torch

    import agnostic_torch

    params = {path: x.requires_grad_() for path, x in arrays(0, "torch").items()}
    opt = agnostic_torch.Optimizer([{"params": [pair]} for pair in params.items()], SELECTING)
    for step in range(3):
        for path, g in draw(SHAPES, step + 1).items():
            params[path].grad = torch.from_numpy(g)
        opt.step()
    assert_close({path: x.detach() for path, x in params.items()}, run_pure(SPELLED_OUT)[0])


def test_the_keras_drop_in_chooses_by_shape():
    import keras

    import agnostic_tensorflow

    variables = {path: keras.Variable(x, name=path) for path, x in arrays(0).items()}
    opt = agnostic_tensorflow.KerasOptimizer(SELECTING)
    for step in range(3):
        grads = map(keras.ops.convert_to_tensor, arrays(step + 1).values())
        opt.apply(list(grads), list(variables.values()))
    assert_close({path: np.asarray(x) for path, x in variables.items()}, run_pure(SPELLED_OUT)[0])


def test_a_shard_chooses_by_the_shapes_of_whole_parameters():
    shard = ZeroReplica(SELECTING, arrays(0), ag.distributed.Communicator(), compile=False)
    assert shard.optimizer.params["head.w"].ndim == 1
    for step in range(3):
        shard.optimizer.lr = 0.1
        shard.optimizer.base_optimizer.base_optimizer.epsilon = 1e-8
        shard.step(shard.tree.gradients(arrays(step + 1)), {})
    assert_close((shard.eval_params(), shard.state()), run_pure(SPELLED_OUT))


PIECES = st.sampled_from(["a", "b", "ab", ".", "[0]", '["a.b"]', "["])
PATHS = st.lists(PIECES, max_size=5).map("".join)
PATTERNS = st.lists(PIECES | st.just("*"), max_size=4).map("".join)


@given(st.lists(PATTERNS, max_size=6), st.lists(PATHS, min_size=8, max_size=8))
def test_the_index_finds_the_first_pattern_that_matches(patterns, paths):
    rule = Groups(SGD(), [(pattern, FAST) for pattern in patterns])
    for path in [*paths, *[x.replace("*", "b.a") + end for x in patterns for end in ("", "[0]")]]:
        matching = [at + 1 for at, x in enumerate(patterns) if _selectors.matches(x, path)]
        assert rule._index(path) == min(matching, default=0)


def test_each_of_many_tensors_is_tried_against_a_few_patterns(monkeypatch):
    tried, takes = [], _selectors.takes

    def counted(*args):
        tried.append(args)
        return takes(*args)

    monkeypatch.setattr("agnostic.optim._wrappers._groups.takes", counted)
    params = {f"layers.{i}.{name}": np.zeros(1) for i in range(1000) for name in "wb"}
    listed = tuple(f"layers.{i}.w" for i in range(1000))
    starred = tuple(f"layers.{i}.*" for i in range(1000))
    Groups(SGD(), {listed: FAST, starred: NO_DECAY}).init(params)
    assert len(params) <= len(tried) < 20 * len(params)
