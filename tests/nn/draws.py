"""Seeded arguments for each function of `ag.nn`. A few are ones that PyTorch refuses."""

from functools import partial

import numpy as np

import agnostic as ag

DRAWERS = {}
"""For each function, what takes a `Source` and gives its arguments by name."""
KINKS = [-6, -3, -1, -0.5, 0, 0, 0, 0.5, 1, 1, 2, 3, 6]
DEFAULT = object()
"""Stands for an argument that is left out."""


class Source:
    """Random choices. A third of all sources give few distinct values, and some large sizes."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.tied, self.large = self.chance(1 / 3), self.chance(1 / 8)

    def chance(self, p=0.5):
        return bool(self.rng.random() < p)

    def whole(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def option(self, *options):
        """One of `options`, or else the argument's default."""
        return self.pick(*options) if self.chance(0.6) else DEFAULT

    def size(self, low=1, high=4):
        return self.whole(low, high * (5 if self.large and self.chance() else 1))

    def shape(self, low, high):
        return tuple(self.size() for _ in range(self.whole(low, high)))

    def batch(self, unbatched=0.2):
        """The leading axis, which may be missing or empty."""
        return () if self.chance(unbatched) else (0,) if self.chance(0.07) else (self.size(1, 3),)

    def sizes(self, count, low, high):
        """One number for all axes, or one for each."""
        each = [self.whole(low, high) for _ in range(count)]
        return self.pick(each[0], tuple(each), each)

    def values(self, *shape):
        """Numbers that float32 holds exactly."""
        x = self.rng.choice(KINKS, shape) if self.tied else self.rng.standard_normal(shape)
        return exact(x)

    def weights(self, *shape):
        return exact(self.values(*shape) / (4 if self.tied else 2) / max(1, shape[-1] / 8) ** 0.5)

    def positive(self, *shape):
        return exact(self.rng.uniform(0.2, 2, shape))

    def labels(self, limit, *shape):
        return np.asarray(self.rng.integers(0, limit, shape), self.pick("int32", "int64"))

    def holes(self, x, value, p=0.25):
        return np.asarray(np.where(self.rng.random(x.shape) < p, value, x), x.dtype)

    def logits(self, *shape):
        return exact(self.values(*shape) * self.pick(1, 1, 1, 32))

    def broadcastable(self, shape):
        return tuple(self.pick(n, n, 1) for n in shape[self.whole(0, len(shape)) :])

    def key(self):
        return ag.random.key(self.whole(0, 2**20), "numpy")


def exact(x):
    return np.asarray(x, np.float32).astype(np.float64)


def drawer(*names, ranks=()):
    """Register a drawer. With `ranks` it serves NAME1d and so on, and takes that number too."""

    def register(draw):
        for name in names or [draw.__name__]:
            ranked = {f"{name}{n}d": partial(draw, n=n) for n in ranks}
            DRAWERS.update(ranked or {name: draw})
        return draw

    return register


def extent(d, n):
    return tuple(d.size(*[(3, 10), (3, 7), (3, 4)][n - 1]) for _ in range(n))


def image(d, n, unbatched=0.2):
    return d.values(*d.batch(unbatched), d.size(1, 3), *extent(d, n))


# Layers


@drawer()
def linear(d):
    inputs, outputs = d.size(), d.size()
    x = d.values(*d.batch(), *d.shape(0, 2), inputs)
    return {"input": x, "weight": d.weights(outputs, inputs), "bias": d.option(d.values(outputs))}


def convolution(d, n, transposed):
    groups, inputs, outputs = d.pick(1, 1, 1, 2, 3), d.pick(1, d.size()), d.pick(1, d.size())
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    kernel = d.pick([3] * n, [1] * n, *[[d.whole(1, 4) for _ in range(n)]] * 4)
    lengths = extent(d, n)
    if lengths[-1] > 16 and d.chance():
        kernel = [*kernel[:-1], 17]
    return {
        "input": d.values(*d.batch(), groups * inputs, *lengths),
        "weight": d.weights(*channels, *kernel),
        "bias": d.option(d.values(groups * outputs)),
        "stride": d.option(d.sizes(n, 1, 3)),
        "padding": d.option(d.sizes(n, 0, 3), 1),
        "dilation": d.option(d.sizes(n, 1, 2), 1),
        "groups": groups,
    }


@drawer(ranks=(1, 2, 3))
def conv(d, n):
    named = {"padding": d.pick("same", "same", "valid"), "stride": d.pick(1, 1, 1, 1, 1, 2)}
    return convolution(d, n, False) | (named if d.chance(0.25) else {})


@drawer(ranks=(1, 2, 3))
def conv_transpose(d, n):
    wider = {"stride": d.sizes(n, 2, 3), "output_padding": d.sizes(n, 0, d.pick(1, 1, 2))}
    given = convolution(d, n, True)
    if not given["input"].size:  # PyTorch checks less for an empty batch.
        return given | {"padding": 0}
    return given | (wider if d.chance(0.4) else {})


def pooling(d, n):
    x = image(d, n)
    kernel = d.pick(2, d.sizes(n, 2, 4), d.sizes(n, 1, 3), d.sizes(n, 2, 5), x.shape[-n:])
    return {
        "input": x,
        "kernel_size": kernel,
        "stride": d.option(d.sizes(n, 1, 3)),
        "padding": d.option(d.sizes(n, 0, 1), (np.broadcast_to(kernel, n) // 2).tolist()),
        "ceil_mode": d.option(True),
    }


def indexed(d):
    return {"return_indices": d.option(True, False)}


@drawer(ranks=(1, 2, 3))
def max_pool(d, n):
    given = pooling(d, n) | {"dilation": d.option(1, d.sizes(n, 1, 2))} | indexed(d)
    if d.chance(0.15):  # Of several NaN, PyTorch gives the index of the last.
        odd = -np.inf if given["return_indices"] is True else d.pick(-np.inf, np.nan)
        given["input"] = d.holes(given["input"], odd, 0.1)
    return given


@drawer(ranks=(1, 2, 3))
def avg_pool(d, n):
    divisor = {"divisor_override": d.option(None, 3)} if n > 1 else {}
    return pooling(d, n) | {"count_include_pad": d.option(False)} | divisor


@drawer(ranks=(1, 2, 3))
def adaptive_avg_pool(d, n):
    some = tuple(d.pick(None, 1, 2, 3, 5) for _ in range(n))
    size = d.pick(1, d.sizes(n, 1, 6), some if n > 1 else 2)
    return {"input": image(d, n), "output_size": size}


@drawer(ranks=(1, 2, 3))
def adaptive_max_pool(d, n):
    return adaptive_avg_pool(d, n) | indexed(d)


@drawer()
def interpolate(d):
    n = d.pick(1, 2, 2, 2, 3)
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][n - 1]
    mode = d.pick(DEFAULT, "nearest-exact", "area", *smooth, *smooth)
    given = {"input": image(d, n, unbatched=0), "mode": mode}
    if d.chance():
        given["size"] = d.sizes(n, 1, 11)
    else:
        factors = tuple(d.pick(0.4, 0.5, 0.75, 1.0, 1.1, 1.5, 1.7, 2.0, 2.1, 3.0) for _ in range(n))
        given["scale_factor"] = d.pick(2, factors[0], factors)
        given["recompute_scale_factor"] = d.option(True, False)
    if mode in smooth or d.chance(0.05):
        given["align_corners"] = d.option(True, False)
        given["antialias"] = d.option(n == 2)
    if n == 2 and d.chance(0.1):
        given |= {"mode": "lanczos", "antialias": d.chance(0.9)}
    return given


@drawer()
def pad(d):
    n, mode = d.whole(1, 3), d.option("constant", "reflect", "replicate", "circular")
    x, low = image(d, n), d.pick(0, 0, -1)
    constant = mode in (DEFAULT, "constant")
    count = d.whole(0, x.ndim) if constant else n
    widths = [d.whole(low, d.pick(2, 2, 4)) for _ in range(2 * count)]
    value = d.option(1.5, -np.inf) if constant else DEFAULT
    return {"input": x, "pad": d.pick(widths, tuple(widths)), "mode": mode, "value": value}


@drawer()
def embedding(d):
    rows = d.size(1, 6)
    return {
        "input": d.labels(rows, *d.batch(), *d.shape(0, 2)),
        "weight": d.values(rows, d.size()),
        "padding_idx": d.option(d.whole(-rows, rows - 1)),
    }


@drawer()
def one_hot(d):
    classes = d.size()
    return {
        "tensor": d.labels(classes, *d.batch(), *d.shape(0, 2)),
        "num_classes": d.option(classes),
    }


# Normalization


def features(d, *shape):
    """At times far from zero, where the mean of the squares would lose the variance."""
    return exact(d.values(*shape) + d.pick(0, 0, 0, 40))


@drawer()
def rms_norm(d):
    shape = (*d.shape(0, 1), d.size(1, 8))
    return {
        "input": features(d, *d.batch(), *d.shape(0, 1), *shape),
        "normalized_shape": d.pick(shape, list(shape)),
        "weight": d.option(d.values(*shape)),
        "eps": d.option(1e-6, 0.1),
    }


@drawer()
def layer_norm(d):
    given = rms_norm(d)
    return given | {"bias": d.option(d.values(*given["normalized_shape"]))}


def affine(d, channels):
    weight, bias = d.option(d.values(channels)), d.option(d.values(channels))
    return {"weight": weight, "bias": bias, "eps": d.option(1e-3, 0.1)}


@drawer()
def group_norm(d):
    groups = d.whole(1, 3)
    channels = groups * d.size(1, 3)
    x = features(d, *d.batch(0), channels, *d.shape(0, 3))
    return {"input": x, "num_groups": groups} | affine(d, channels)


@drawer()
def batch_norm(d):
    channels, training = d.size(), d.option(True)
    tracked = d.chance(0.7 if training is True else 0.95)
    return affine(d, channels) | {
        "input": features(d, *d.batch(0), channels, *d.shape(0, 3)),
        "running_mean": d.values(channels) if tracked else None,
        "running_var": d.positive(channels) if tracked else None,
        "training": training,
        "momentum": d.option(0.0, 0.3, 1.0),
    }


def along(d, x):
    return d.whole(-x.ndim, x.ndim - 1) if x.size else -1


@drawer()
def normalize(d):
    x = d.values(*d.batch(0), *d.shape(1, 2))
    if d.chance(0.2):
        x[..., 0] = x[:1] = 0
    p = d.option(1, 2, 3.0, 1.5, np.inf)
    return {"input": x, "p": p, "dim": d.option(along(d, x)), "eps": d.option(1e-3, 0.7)}


# Activations


def elementwise(d, **options):
    x = d.logits(*d.batch(), *d.shape(0, 2))
    if d.chance(0.1):
        x = d.holes(x, np.nan)
    return {"input": x} | {name: d.option(*values) for name, values in options.items()}


PLAIN = "relu relu6 selu silu mish softsign sigmoid logsigmoid tanh hardsigmoid hardswish"
drawer(*PLAIN.split())(elementwise)
drawer("leaky_relu")(partial(elementwise, negative_slope=(0.0, 0.2, -0.5, 2.0)))
drawer("elu", "celu")(partial(elementwise, alpha=(0.5, 2.0)))
drawer("gelu")(partial(elementwise, approximate=("tanh", "tanh", "none")))
drawer("softplus")(partial(elementwise, beta=(0.5, 2, -1.0), threshold=(1.0, 6, 50.0)))
drawer("hardtanh")(partial(elementwise, min_val=(-3.0, 0), max_val=(0.5, 2)))


@drawer()
def prelu(d):
    x = d.values(*d.batch(), *d.shape(0, 3))
    return {"input": x, "weight": d.values(d.pick(1, x.shape[1]) if x.ndim > 1 else 1)}


@drawer()
def glu(d):
    x = d.values(*d.batch(0), *(2 * n for n in d.shape(1, 2)))
    return {"input": x, "dim": d.option(along(d, x))}


@drawer("softmax", "log_softmax")
def softmax(d):
    x = d.logits(*d.batch(), *d.shape(1, 3))
    x = d.holes(x, -np.inf) if d.chance(0.25) else x
    return {"input": x, "dim": d.pick(-1, along(d, x), along(d, x))}


@drawer()
def dropout(d):
    x = d.values(*d.batch(), *d.shape(0, 3))
    p = d.option(0.0, 0.1, 0.75, 1.0)
    return {"input": x, "p": p, "training": d.option(True, True, False), "key": d.key()}


# Sequences


@drawer()
def scaled_dot_product_attention(d):
    rows, columns, width = d.size(), d.size(1, 5), d.size()
    heads = shared = d.pick(*[(*d.batch(0), d.size(1, 2))] * 4, d.shape(0, 3))
    given = {"scale": d.option(0.3, 1.0, -0.5)}
    if heads and d.chance(0.35):
        heads, given["enable_gqa"] = (*heads[:-1], heads[-1] * d.whole(1, 3)), True
    elif d.chance(0.15):
        shared = d.broadcastable(heads)
    given["q"] = d.values(*heads, rows, width)
    given["k"] = d.weights(*shared, columns, width)
    given["v"] = d.values(*shared, columns, d.pick(width, d.size()))
    shape = (*d.broadcastable(heads), d.pick(rows, rows, 1), columns)
    allowed = d.rng.random(shape) < 0.7
    if d.chance():
        allowed[..., -1, :] = False
    bias = d.values(*shape)
    masks = [allowed, bias, np.where(allowed, bias, -np.inf)]
    given |= d.pick({}, *[{"is_causal": True}] * 2, *({"attn_mask": x} for x in masks))
    if d.chance(0.2):
        given |= {"dropout_p": d.pick(0.25, 0.5, 1.0), "key": d.key()}
    return given


def recurrent(d, gates):
    steps, batch, inputs, hidden = d.size(1, 5), d.batch(), d.size(), d.size(2, 4)
    layers, directions, biased = d.pick(1, 1, 2, 3), d.pick(1, 1, 2), d.chance(0.75)
    outputs = d.whole(1, hidden - 1) if gates == 4 and d.chance(0.25) else hidden
    params = {}
    for layer in range(layers):
        width = outputs * directions if layer else inputs
        shapes = {"weight_ih": (gates * hidden, width), "weight_hh": (gates * hidden, outputs)}
        shapes |= dict.fromkeys(["bias_ih", "bias_hh"] * biased, (gates * hidden,))
        shapes |= {"weight_hr": (outputs, hidden)} if outputs < hidden else {}
        for suffix in ["", "_reverse"][:directions]:
            params |= {f"{name}_l{layer}{suffix}": d.weights(*x) for name, x in shapes.items()}
    h, c = (d.weights(layers * directions, *batch, n) for n in (outputs, hidden))
    first = d.option(True)
    given = {
        "input": d.values(*((*batch, steps) if first is True else (steps, *batch)), inputs),
        "params": params,
        "hx": d.option((h, c) if gates == 4 else h),
        "batch_first": first,
    }
    if any(batch) and d.chance(0.4):
        given["lengths"] = d.labels(steps, *batch) + 1
    if d.chance(0.25):  # The two settings in which the result does not depend on the draws.
        certain = d.pick({"dropout": 1.0}, {"dropout": 0.5, "training": False})
        given |= certain | {"key": d.key()}
    return given


drawer("lstm")(partial(recurrent, gates=4))
drawer("gru")(partial(recurrent, gates=3))


# Losses


def reduction(d):
    return {"reduction": d.option("none", "sum", "mean")}


@drawer()
def nll_loss(d):
    batch, classes = d.batch(), d.size(1, 5)
    rest = d.shape(0, 2) if batch and d.chance(0.4) else ()
    ignored = d.option(0, -1, 255)
    target = d.labels(classes, *batch, *rest)
    target = d.holes(target, -100 if ignored is DEFAULT else ignored, d.pick(0, 0, 0.3, 0.3, 1))
    x = d.logits(*batch, classes, *rest)
    return reduction(d) | {
        "input": d.holes(x, -np.inf, 0.15) if d.chance(0.15) else x,
        "target": target,
        "weight": d.option(d.holes(d.positive(classes), 0, 0.1)),
        "ignore_index": ignored,
    }


@drawer()
def cross_entropy(d):
    given = nll_loss(d) | {"label_smoothing": d.option(0.0, 0.1, 1.0)}
    if d.chance(0.3):
        shape = given["input"].shape
        soft = d.holes(d.positive(*shape) / 4, 0)
        given |= {"input": d.logits(*shape), "target": soft, "ignore_index": DEFAULT}
    return given


@drawer()
def binary_cross_entropy_with_logits(d):
    shape = (*d.batch(), *d.shape(0, 2))
    target = d.rng.random(shape)
    return reduction(d) | {
        "input": d.logits(*shape),
        "target": exact(d.pick(target, target > 0.5)),
        "weight": d.option(d.positive(*d.broadcastable(shape))),
        "pos_weight": d.option(d.positive(*d.broadcastable(shape))),
    }


def regression(d, weighted=True, **options):
    shape = (*d.batch(), *d.shape(0, 2))
    given = {"input": d.values(*shape), "target": d.values(*shape)} | reduction(d)
    given |= {"weight": d.option(d.positive(*shape))} if weighted else {}
    return given | {name: d.option(*values) for name, values in options.items()}


drawer("mse_loss", "l1_loss")(regression)
drawer("huber_loss")(partial(regression, delta=(0.5, 2.0)))
drawer("smooth_l1_loss")(partial(regression, weighted=False, beta=(0.0, 0.5, 2.0)))


@drawer()
def kl_div(d):
    shape, logged = (*d.batch(), *d.shape(0, 2)), d.option(True, False)
    target = d.values(*shape) if logged is True else d.holes(d.positive(*shape), 0)
    return {
        "input": d.values(*shape),
        "target": target,
        "reduction": d.option("none", "sum", "mean", "batchmean", "batchmean"),
        "log_target": logged,
    }
