"""What `scan`, `cond`, `vmap`, `checkpoint` and `custom_vjp` do, each by itself."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import agnostic as ag
from distributed import share_cases
from support import BACKENDS

X = np.float32([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]])


@pytest.fixture
def be(be_or_mlx):
    return be_or_mlx


@pytest.fixture(params=["eager", "compiled"])
def run(request, be):
    """`run(fn)(*args)` on this backend, from and to NumPy."""

    def prepare(fn):
        fast = be.compile(fn) if request.param == "compiled" else fn

        def call(*args):
            given = ag.tree.map(lambda x: be.wrap(be.asarray(x)), args)
            return ag.tree.map(lambda x: be.to_numpy(x) if be.owns(x) else x, fast(*given))

        return call

    return prepare


@pytest.fixture
def tracing(be):
    """The backend, with MLX's compiler on."""
    if be.name == "mlx":
        import mlx.core as mx

        mx.enable_compile()
    return be


def grad(be, fn):
    return lambda *args: be.value_and_grad(lambda *args: be.xp.sum(fn(*args)))(*args)[1]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=False)


def test_scan_takes_trees_numbers_and_a_length(be, run):
    def fn(x):
        def step(carry, row):
            # The keys come back in another order.
            new = {"n": carry["n"] + 1, "sum": carry["sum"] + row["x"], "name": "a"}
            return new, (carry["sum"], None)

        start = {"sum": x[0] * 0, "name": "a", "n": 0}
        doubled = be.scan(lambda c, _: (2 * c, c), 1.0, length=3)
        return be.scan(step, start, {"x": x}), doubled, be.scan(step, start, {"x": x[:0]})

    (last, (sums, nothing)), doubled, (same, (empty, _)) = run(fn)(X)
    assert (last["n"], last["n"].dtype, last["name"], nothing) == (2, np.int32, "a", None)
    close(last["sum"], X.sum(0))
    close(sums, [np.zeros(3), X[0]])
    assert doubled[0] == 8
    close(doubled[1], [1, 2, 4])
    assert (same["n"], empty.shape) == (0, (0, 3))


def test_keys_draw_alike_in_every_transform(be, run):
    def draw(key):
        return ag.random.normal(key, (2,))

    def fn(key, steps):
        keys = be.scan(lambda key, at: (key, ag.random.fold(key, at)), key, steps)[1]
        noisy = be.checkpoint(lambda x: x * x * draw(keys[1]))
        return be.vmap(draw)(keys), grad(be, noisy)(be.xp.ones(2, dtype=be.xp.float32))

    key = ag.random.key(3)
    expected = [draw(ag.random.fold(key, at)) for at in range(2)]
    drawn, slope = run(fn)(key, np.int32([0, 1]))
    close(drawn, expected)
    close(slope, 2 * expected[1])


def test_eager_cond_runs_only_its_branch(be):
    x = be.asarray(X)
    for pred in (True, 3, be.asarray(True), be.asarray(0.5)):
        close(be.to_numpy(be.cond(pred, lambda x: -x, pytest.fail, x)), -X)
    assert be.to_numpy(be.cond(be.asarray(0), pytest.fail, lambda: 2.0)) == 2


@pytest.mark.usefixtures("tracing")
def test_a_branch_that_is_not_taken_may_hold_a_bad_index(be, run):
    def fn(table, at):
        return be.cond(at[0] < 2, lambda: ag.nn.embedding(at, table), lambda: table[:1] * 0)

    lookup = run(fn)
    for at, expected in [(7, 0 * X[:1]), (1, X[1:]), (9, 0 * X[:1])]:
        close(lookup(X, np.int32([at])), expected)


@pytest.mark.parametrize("name", [x for x in BACKENDS if x != "torch"])
def test_cond_is_traced_once_for_both_branches(name):
    be, calls = ag.get_backend(name), []

    @be.compile
    def fn(x):
        calls.append(x)
        return be.cond(x > 0, lambda: x * 2, lambda: x * 3)

    assert [be.to_numpy(fn(be.asarray(x))) for x in (1.0, -1.0, 2.0)] == [2, -3, 4]
    assert len(calls) == 1


def test_vmap_follows_its_axes(be, run):
    def fn(pair, scale, *, shift):
        return {"sum": pair["a"] * scale + pair["b"] + shift, "shared": scale * 2, "one": 1}

    def mapped(x, scale):
        axes = ({"b": None, "a": -1}, None), {"sum": 1, "shared": None, "one": 0}
        empty = be.vmap(lambda row: row[:2])(x[:0])
        return be.vmap(fn, *axes)({"a": x, "b": x[:, 0]}, scale, shift=x[1]), empty

    found, empty = run(mapped)(X, np.float32(3))
    close(found["sum"], X * 3 + X[:, :1] + X[1])
    assert (found["shared"], found["one"].tolist(), empty.shape) == (6, [1, 1, 1], (0, 2))


@pytest.mark.usefixtures("tracing")
def test_eager_code_may_branch_in_a_body_and_compiled_code_may_not(be):
    def flip(x):
        return x if x > 0 else -x

    x = be.asarray(X[0])
    for fn in (be.vmap(flip), lambda x: be.scan(lambda c, x: (c, flip(x)), None, x)[1]):
        close(be.to_numpy(fn(x)), abs(X[0]))
        with pytest.raises(ag.BackendError, match="cannot branch"):
            be.compile(fn)(x)
    close(be.to_numpy(grad(be, be.checkpoint(flip))(x[1])), -1)


def test_kinks_have_pytorchs_slopes_inside_bodies(be):
    def kinked(x):
        return abs(x) + x**0.0 + be.xp.clip(x, 0, 1)

    def loss(x):
        stepped = be.scan(lambda c, x: (c, kinked(x)), None, x)[1]
        branched = be.vmap(lambda x: be.cond(x == 0, kinked, lambda x: x, x))(x)
        return stepped + branched + be.checkpoint(kinked)(x)

    close(be.to_numpy(be.compile(grad(be, loss))(be.asarray([0.0]))), [3])


def test_custom_vjp_takes_trees_and_hides_the_slope_of_forward(be, run):
    xp = be.xp

    def forward(pair, count, name):
        big = xp.exp(pair["x"])  # whose slope is infinite
        return {"y": xp.where(pair["x"] > 20, pair["x"], xp.log1p(big)), "n": count}, (big, name)

    def backward(residuals, g):
        assert residuals[1] == "softplus"
        return {"x": g["y"] * (1 - 1 / (1 + residuals[0])), "rest": None}, None, None

    def fn(x, count):
        pair = {"rest": [x, x], "x": x}
        return be.custom_vjp(forward, backward)(pair, count, "softplus")["y"]

    with np.errstate(over="ignore"):
        close(run(grad(be, fn))(np.float32([0, 200]), np.int32(1)), [0.5, 1])


def test_a_nonlinear_backward_sees_each_step_and_each_example(be, run):
    clipped = be.custom_vjp(lambda x: (x, None), lambda _, g: be.xp.clip(g, -1, 1))

    def stepped(x):
        return be.scan(lambda c, scale: (clipped(c) * scale, None), x[0, 0], x[0])[0]

    def mapped(w, x):
        return be.vmap(lambda row: clipped(w) * row)(x)

    # Backwards through the scales 2, -1 and 0.5, the gradient is 1, -1 and -0.5.
    slopes, shared = run(lambda x: (grad(be, stepped)(x), grad(be, mapped)(x[0], x)))(X)
    close(slopes[0], [-0.5 - 0.5, 0.25, -0.25])
    close(shared, np.clip(X, -1, 1).sum(0))


def test_residuals_may_come_from_a_scan(be, run):
    def forward(x):
        last, before = be.scan(lambda c, row: (c * row, c), x[0] * 0 + 1, x)
        return last, (before, x)

    def backward(residuals, g):
        before, x = residuals
        return be.scan(lambda g, row: (g * row, g), g, x, reverse=True)[1] * before

    close(run(grad(be, be.custom_vjp(forward, backward)))(X), X[::-1])


def test_backward_may_close_over_a_value_that_is_differentiated(be, run):
    def fn(x):
        return be.custom_vjp(lambda x: (x, None), lambda _, g: g * x)(x)

    close(run(grad(be, lambda x: fn(x) + be.scan(lambda c, x: (c, fn(x)), None, x)[1]))(X), 2 * X)


def test_what_forward_closes_over_has_a_gradient_and_no_wrong_second_one(be):
    def loss(p):
        scaled = be.custom_vjp(lambda x: (x * p[1], None), lambda _, g: g * 7)
        return scaled(p[0])

    p = [be.asarray(2.0), be.asarray(3.0)]
    assert [be.to_numpy(g) for g in be.value_and_grad(loss)(p)[1]] == [7, 2]
    with pytest.raises(ag.BackendError, match="Pass that value as an argument"):
        be.hvp(loss, p, p)


@pytest.mark.parametrize("compiled", [False, True])
def test_checkpoint_lowers_numpys_peak_memory(compiled):
    be, x = ag.get_backend("numpy"), np.ones(2**14)

    def block(x):
        for _ in range(8):
            x = be.xp.sin(x)
        return x

    def peak(block):
        fn = grad(be, lambda x: block(block(block(block(block(block(x)))))))
        tracemalloc.start()
        (be.compile(fn) if compiled else fn)(x)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(be.checkpoint(block)) < 0.5 * peak(block)


def test_a_learner_trains_through_every_transform(be):
    def loss_with(transforms):
        def loss(params, batch, ctx):
            def cell(h, row):
                h = be.xp.tanh(h * params["w"] + row)
                return ag.nn.dropout(h, 0.25, key=ctx.key)

            def sequence(x):
                if not transforms:
                    h = cell(cell(x[0], x[0]), x[1])
                    return h if x[0, 0] > 0 else -2 * h
                same = be.custom_vjp(lambda h: (h, None), lambda _, g: g)
                h = be.scan(lambda h, row: (same(be.checkpoint(cell)(h, row)), None), x[0], x)[0]
                return be.cond(x[0, 0] > 0, lambda: h, lambda: -2 * h)

            if transforms:
                return be.xp.mean(be.vmap(sequence)(batch))
            return be.xp.mean(be.xp.stack([sequence(x) for x in be.xp.unstack(batch)]))

        return loss

    found = []
    for transforms in (True, False):
        params = {"w": be.asarray(X[0])}
        learner = ag.train.Learner(
            loss_with(transforms), params, ag.optim.SGD(0.5), compile=transforms
        )
        batches = [np.stack([X, -X]), np.stack([-X, -2 * X])]
        found.append(be.to_numpy(learner.fit(batches, 1, renderer="silent").model["w"]))
    assert not np.allclose(found[1], X[0])
    close(*found)


@pytest.mark.parametrize("name", [x for x in ("numpy", "torch") if x in BACKENDS])
def test_draws_in_bodies_do_not_depend_on_how_a_batch_is_shared(name):
    be = ag.get_backend(name)

    def loss(w, x, ctx):
        def cell(h, at):
            return ag.nn.dropout(be.xp.tanh(h @ w), 0.25, key=ag.random.fold(ctx.key, at)), None

        steps = be.xp.arange(3, dtype=be.xp.int32)
        h = be.scan(be.checkpoint(cell), x, steps)[0]
        h = be.cond(w[0, 0] > -9, lambda: cell(h, 3)[0], lambda: h * cell(h, 4)[0])
        return be.xp.mean(h * h)

    batches = ag.train.Batches(share_cases.X[:8, 0], 8)
    run = partial(share_cases.trained, loss, be.asarray(share_cases.W), batches)
    share_cases.assert_shared_alike(run, {"devices": ["cpu", "cpu"]})


def scanning(step, **options):
    return lambda be, x: be.scan(step, {"h": x[0]}, x, **options)


def pulling(backward):
    return lambda be, x: grad(be, be.custom_vjp(lambda x, y: (x, None), backward))(x, {"b": x})


BAD = {
    r"carry.h went in as float32\[3\] and came out as float32\[2\]": scanning(
        lambda c, x: ({"h": x[:2]}, None)
    ),
    r"carry.h went in as float32\[3\] and came out as bool\[3\]": scanning(
        lambda c, x: ({"h": x > 0}, None)
    ),
    "missing 'carry.h'; unexpected 'carry.c'": scanning(lambda c, x: ({"c": x}, None)),
    r"return \(carry, y\), but got a dict": scanning(lambda c, x: c),
    r"length=5, but it is float32\[2, 3\]": scanning(None, length=5),
    "length to be an integer from 0 up, but got -1": scanning(None, length=-1),
    "needs an array in xs, or a length": lambda be, x: be.scan(None, x),
    r"xs.a is float32\[2, 3\] with 2 and xs.b is float32\[3\] with 3": lambda be, x: be.scan(
        None, None, {"a": x, "b": x[0]}
    ),
    r"pred to be a scalar, but got bool\[2, 3\]": lambda be, x: be.cond(x > 0, None, None),
    r"args\[0\] is float32\[2, 3\] with 2 and args\[1\] is float32\[2, 3\] with 3": lambda be, x: (
        be.vmap(None, (0, 1))(x, x)
    ),
    r"from -2 to 1 for args\[0\], which is float32\[2, 3\], but got 2": lambda be, x: be.vmap(
        None, 2
    )(x),
    r"in_axes to match args, with the keys \[0\], but got the keys \[0, 1\]": lambda be, x: be.vmap(
        None, (0, 0)
    )(x),
    "in_axes=None names none": lambda be, x: be.vmap(None, None)(x),
    "out_axes to be None or an axis from -2 to 1": lambda be, x: be.vmap(abs, 0, 2)(x),
    r"like args\[1\].b, float32\[2, 3\], but got float32\[3\]": pulling(
        lambda _, g: (g, {"b": g[0]})
    ),
    r"a tree or None for each argument, to match args": pulling(lambda _, g: g),
    r"forward to return \(output, residuals\)": lambda be, x: be.custom_vjp(abs, None)(x),
}


def test_bad_input_is_named(be, run):
    for message, call in BAD.items():
        with pytest.raises(ag.DataError, match=message):
            run(lambda x, call=call: call(be, x))(X)


@pytest.mark.usefixtures("tracing")
def test_branches_that_disagree_are_named_in_compiled_code(be):
    fn = be.compile(lambda x: be.cond(x[0, 0] > 0, lambda: {"y": x}, lambda: {"y": x[0]}))
    with pytest.raises(
        ag.DataError, match=r"result.y is float32\[2, 3\] for if_true and float32\[3\]"
    ):
        fn(be.asarray(X))


def test_a_result_that_is_said_to_be_shared_and_is_not_is_an_error_or_nan(be):
    fn, x = be.vmap(abs, out_axes=None), be.asarray(X)
    with pytest.raises(ag.DataError, match="result to be the same for all examples"):
        fn(x)
    if be.name != "mlx":  # which the fixture does not compile
        assert np.isnan(be.to_numpy(be.compile(fn)(x))).all()


def test_a_step_may_add_to_its_carry_in_place(be, run):
    def step(h, x):
        h += x
        return h, h

    def total(xs, start):
        ys = be.scan(step, start, xs)[1]
        return be.xp.sum(ys), (ys, start)

    given = np.float32([1, 2, 3]), np.float32([0])
    value, slope = run(be.value_and_grad(total, has_aux=True))(*given)
    for _, (ys, start) in run(total)(*given), value:
        assert (ys.tolist(), start.tolist()) == ([[1], [3], [6]], [0])
    assert slope.tolist() == [3, 2, 1]
