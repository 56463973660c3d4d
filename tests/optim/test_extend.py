"""Rules and wrappers written with `agnostic.extend`: the manual's, against their papers."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power

import agnostic as ag
import test_manual
from agnostic import extend, optim
from agnostic.distributed._replica import ZeroReplica
from agnostic.extend import with_gradient, with_state

PAGE = "docs/extending.md"
MANUAL = {"__name__": __name__}
for block in test_manual.examples(test_manual.PAGES[PAGE]):
    if "ag.train.Learner" not in block.code:
        exec(block.code, MANUAL)
Shampoo, Prodigy, Grokfast, Polyak = map(MANUAL.get, ("Shampoo", "Prodigy", "Grokfast", "Polyak"))

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(48, 3)).astype("float32")
Y = (X @ RANDOM.normal(size=(3, 2)) + 0.3 * RANDOM.normal(size=(48, 2))).astype("float32")
START = {"b": np.float32([0.5, -0.5]), "w": RANDOM.normal(size=(3, 2)).astype("float32")}


def loss(params, batch, ctx):
    return ag.array_namespace(params).mean((batch[0] @ params["w"] + params["b"] - batch[1]) ** 2)


def batches(p, epochs):
    """The loss and gradients of each batch at `p`, in float64 and without the library."""
    for _ in range(epochs):
        for x, y in zip(np.split(X, 3), np.split(Y, 3), strict=True):
            error = x @ p["w"] + p["b"] - y
            slope = 2 * error / error.size
            yield np.mean(error**2), {"b": slope.sum(0), "w": x.T @ slope}


def shampoo(p, epochs):
    left = {k: 1e-2 * np.eye(len(x)) for k, x in p.items()}
    right = {k: 1e-2 * np.eye(x.size // len(x)) for k, x in p.items()}
    for _, grads in batches(p, epochs):
        for k, g in grads.items():
            g = g.reshape(len(g), -1)
            left[k] += g @ g.T
            right[k] += g.T @ g
            roots = [fractional_matrix_power(x[k], -0.25) for x in (left, right)]
            p[k] -= 0.1 * (roots[0] @ g @ roots[1]).reshape(p[k].shape)


def prodigy(p, epochs):
    def flat(tree):
        return np.concatenate([tree["b"], tree["w"].ravel()])

    start, d, m, v, s, r, root = flat(p), 1e-6, 0, 0, 0, 0, 0.999**0.5
    for _, grads in batches(p, epochs):
        x, g = flat(p), flat(grads)
        m, v = 0.9 * m + 0.1 * d * g, 0.999 * v + 0.001 * (d * g) ** 2
        r = root * r + (1 - root) * d * d * (g @ (start - x))
        s = root * s + (1 - root) * d * d * g
        x, d = x - d * m / (np.sqrt(v) + d * 1e-8), max(d, r / np.abs(s).sum())
        p.update(b=x[:2], w=x[2:].reshape(3, 2))


def grokfast(p, epochs):
    slow = dict.fromkeys(p, 0)
    for _, grads in batches(p, epochs):
        for k, g in grads.items():
            slow[k] = 0.98 * slow[k] + 0.02 * g
            p[k] -= 0.05 * (g + 2 * slow[k])


def polyak(p, epochs):
    for value, grads in batches(p, epochs):
        rate = value / sum((g * g).sum() for g in grads.values())
        for k, g in grads.items():
            p[k] -= rate * g


def trained(be, rule, start, epochs, dtype="float32", **options):
    learner = ag.train.Learner(loss, ag.convert(start, be, dtype=dtype), rule, **options)
    data = ag.train.Batches((X.astype(dtype), Y.astype(dtype)), 16, shuffle=False)
    return ag.convert(learner.fit(data, epochs, renderer="silent").model, "numpy")


@pytest.mark.parametrize(
    ("rule", "reference", "epochs"),
    [
        (Shampoo(), shampoo, 10),
        (Prodigy(), prodigy, 20),
        (Grokfast(optim.SGD(lr=0.05)), grokfast, 10),
        (Polyak(), polyak, 1),
    ],
    ids=["Shampoo", "Prodigy", "Grokfast", "Polyak"],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_manuals_rules_train_in_the_learner(be_or_mlx, float64, rule, reference, epochs, dtype):
    # Prodigy's first steps are 1e-6, which float32 can add only to small numbers.
    start = {k: x * (reference is not prodigy) for k, x in START.items()}
    expected = {k: x.astype("float64") for k, x in start.items()}
    reference(expected, epochs)
    found = trained(be_or_mlx, rule, start, epochs, dtype)
    assert np.abs(expected["w"] - start["w"]).max() > 0.1
    for k, x in expected.items():
        np.testing.assert_allclose(found[k], x, atol=1e-4 if dtype == "float32" else 1e-9)


@dataclass(frozen=True)
class Counting(optim.ElementwiseRule):
    """Reads what one stand-in for several tensors would get wrong."""

    lr: float = 0.1
    way: str = "total"

    def update_leaves(self, ctx, leaves, shared):
        xp = ctx.xp
        sums = [xp.sum(x.g * x.g) for x in leaves]
        scale = {
            "total": lambda: ctx.total(sums) / len(leaves),
            "constants": lambda: ctx.total([ctx.scalar(1.0) for _ in leaves]),
            "sum": lambda: sum(sums),
            "first": lambda: sums[0],
            "tensors": lambda: ctx.total([x.g for x in leaves]),
        }[self.way]()
        return [with_state(x, {}, x.p - self.lr * scale * len(x.path)) for x in leaves], {}


@pytest.mark.parametrize(
    ("way", "scale", "fuses"),
    [
        ("total", 28 / 3, True),
        ("constants", 3, True),
        ("sum", 28, False),
        ("first", 2, False),
        ("tensors", 12, False),
    ],
)
def test_a_rule_sees_every_leaf_however_it_runs(be, way, scale, fuses):
    grads = {"a" * n: be.asarray([float(n)] * 2) for n in (1, 2, 3)}
    opt = Counting(way=way).bind(grads)
    opt.step(grads)
    assert (opt.execution == "fused") == fuses, opt.execution.reason
    for path, p in opt.params.items():
        assert be.to_numpy(p) == pytest.approx([len(path) * (1 - 0.1 * scale)] * 2, abs=1e-5)


@pytest.mark.parametrize("rule", [Prodigy(), Grokfast(optim.Adam())], ids=["rule", "wrapper"])
def test_they_fuse_and_agree_with_plain_calls(be, rule):
    fused, plain = (rule.bind(ag.convert(START, be), compile=x) for x in (True, False))
    for step in range(6):
        grads = ag.convert({"b": None if step == 2 else START["b"], "w": START["w"] + step}, be)
        fused.step(grads)
        plain.step(grads)
    assert fused.execution == "fused"
    states = (ag.tree.leaves(ag.convert(x.state_dict(), "numpy")) for x in (fused, plain))
    for a, b in zip(*states, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4)


def test_nested_wrappers_keep_their_own_slots(be):
    rule = Grokfast(Grokfast(optim.SGD(lr=1.0), decay=0.5, gain=1.0), decay=0.75, gain=4.0)
    opt = rule.bind(be.asarray([0.0]))
    opt.step(be.asarray([1.0]))
    (slots,) = ag.convert(opt.state_dict(), "numpy")["leaves"].values()
    assert (slots["slow_gradient_2"], slots["slow_gradient"]) == (0.25, 1.0)
    assert be.to_numpy(opt.params) == -3.0


@dataclass(frozen=True)
class RowScaled(optim.ElementwiseRule):
    lr: float = 0.1
    slots = ("rows", "previous")

    def init_leaf(self, xp, p):
        return {"rows": xp.eye(p.shape[0], dtype=p.dtype)}

    def update_leaf(self, xp, p, g, state, step):
        rows = state["rows"] + g @ g.T
        return p - self.lr * xp.linalg.solve(rows, g), {"rows": rows, "previous": p}


def test_an_elementwise_rule_may_have_matrices_in_its_pure_state(be):
    w = START["w"]
    new, _ = RowScaled().update(be.asarray(w), be.asarray(w), RowScaled().init(be.asarray(w)))
    expected = w - 0.1 * np.linalg.solve(np.eye(3) + w @ w.T, w)
    np.testing.assert_allclose(be.to_numpy(new), expected, atol=1e-6)


def test_a_slot_that_keeps_the_old_parameter_is_not_overwritten_by_a_drop_in():
    import torch

    import agnostic_torch

    p = torch.nn.Parameter(torch.ones(3, 2))
    opt, p.grad = agnostic_torch.Optimizer([("p", p)], RowScaled()), torch.ones(3, 2)
    opt.step()
    assert (p < 1).all()
    assert (opt.state[p]["previous"] == 1).all()


def wrapper(update, **declared):
    return type("Mine", (extend.Wrapper,), {"update_leaves": update, **declared})(optim.Adam())


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda self, ctx, leaves, shared: leaves, r"must return \(leaves, shared\)"),
        (lambda self, ctx, leaves, shared: (leaves[::-1], {}), "in their order"),
        (lambda self, ctx, leaves, shared: (leaves, {"d": ctx.scalar(1)}), "gave 'd'"),
        (lambda self, ctx, leaves, shared: (leaves, {"count": 1}), "slot 'count' as int32"),
        (
            lambda self, ctx, leaves, shared: ([x._replace(p=x.p[0]) for x in leaves], {}),
            "the parameter as float32",
        ),
    ],
)
def test_a_wrong_result_is_named(update, message):
    with pytest.raises(ag.OptimError, match=f"Mine.update_leaves.*{message}|{message}"):
        wrapper(update).bind(START).step(START)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"slots": ("m",)}, "keeps a slot named 'm'"),
        ({"shared_slots": {"count": 0}}, "other than 'count'"),
        ({"shared_slots": ("d",)}, "must be a dict"),
        ({"step_inputs": {"mask": None}}, "dict of Python numbers"),
    ],
)
def test_a_wrong_declaration_is_named(declared, message):
    with pytest.raises(ag.OptimError, match=message):
        wrapper(extend.Wrapper.update_leaves, **declared).init(START)


def test_an_input_may_be_negative(be):
    opt = Polyak().bind(be.asarray([3.0]))
    opt.step(be.asarray([6.0]), loss=-9.0)
    assert be.to_numpy(opt.params) == pytest.approx([4.5])


def test_what_would_hide_tensors_or_the_loss_from_a_rule_is_refused():
    with pytest.raises(ag.OptimError, match="one loss for each update"):
        trained(ag.get_backend("numpy"), optim.Accumulate(Polyak(), 2), START, 1)
    with pytest.raises(ag.OptimError, match="Grokfast cannot hold LBFGS"):
        Grokfast(optim.LBFGS())
    with pytest.raises(ag.OptimError, match="Prodigy works on all parameters at once"):
        ZeroReplica(optim.Clip(Prodigy()), START, ag.distributed.Communicator(), compile=True)


def test_a_wrapper_chooses_what_is_evaluated(be):
    class Halved(extend.Wrapper):
        def update_leaves(self, ctx, leaves, shared):
            return super().update_leaves(ctx, [with_gradient(x, x.g / 2) for x in leaves], shared)

        def eval_leaf(self, xp, leaf):
            return 10 * super().eval_leaf(xp, leaf)

    opt = Halved(optim.Average(optim.SGD(lr=1.0), decay=None)).bind(be.asarray([0.0]))
    for _ in range(2):
        opt.step(be.asarray([2.0]))
    assert (be.to_numpy(opt.params), be.to_numpy(opt.eval_params)) == (-2.0, -15.0)


def test_a_step_that_is_skipped_shows_the_rule_no_nan(be):
    opt = optim.Clip(Shampoo()).bind(ag.convert(START, be))
    opt.step(ag.convert({k: x * np.nan for k, x in START.items()}, be))
    np.testing.assert_array_equal(be.to_numpy(opt.params["w"]), START["w"])
    assert be.to_numpy(opt.state["shared"]["skipped"]) == 1


@pytest.mark.parametrize("compile", [True, False])
def test_parameters_of_two_dtypes_keep_them(be, float64, compile):
    grads = ag.convert({"a": np.float32([3, 0]), "b": np.float64([4])}, be)
    opt = Polyak().bind(grads, compile=compile)
    opt.step(grads, loss=12.5)
    found = ag.convert(opt.params, "numpy")
    assert [x.dtype for x in found.values()] == ["float32", "float64"]
    assert [*found["a"], *found["b"]] == pytest.approx([1.5, 0, 2])


def test_without_any_gradient_the_shared_scalars_stay():
    opt = Prodigy().bind(START)
    for grads in (START, START):
        opt.step(grads)
    before = float(opt.state["shared"]["r"])
    opt.step(dict.fromkeys(START))
    assert opt.state["shared"]["r"] == before != 0


def test_parameter_groups_cannot_split_a_rules_sums():
    import torch

    import agnostic_torch

    groups = [{"params": [p]} for p in torch.nn.Linear(2, 1).parameters()]
    with pytest.raises(ag.OptimError, match="Prodigy updates all parameters together"):
        agnostic_torch.Optimizer(groups, optim.Clip(Prodigy())).step()


def test_a_rule_whose_methods_have_no_module_is_a_users():
    scope = {"TensorRule": extend.TensorRule}
    exec("class Plain(TensorRule):\n def update_leaf(s, xp, p, g, *_): return p - g, {}", scope)
    rule, p = optim.Clip(scope["Plain"](), value=1.0), np.float32([1.0, 2.0])
    new, _ = rule.update(p, np.float32([0.5, 3.0]), rule.init(p))
    np.testing.assert_array_equal(new, [0.5, 1.0])
