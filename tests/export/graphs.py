"""Ported models that are built node by node, with no framework: chosen ones, and drawn ones."""

import contextlib
import random

import numpy as np

import agnostic as ag
from agnostic.port._graph._file import Contents
from agnostic.port._internal import Builder, DType, Frame, Size

BATCH, LENGTH, WIDTH = Size("x_0"), Size("x_1"), 3


class Net:
    """One mode of a model under construction. A weight is made when it is first asked for."""

    def __init__(self, train, params, buffers):
        self.g, self.train, self.inputs, self.updates = Builder(), train, {}, {}
        self._params, self._buffers = params, buffers

    @contextlib.contextmanager
    def layer(self, name, kind):
        outer = self.g.scope
        self.g.scope = (*outer, Frame(self.path(name), kind))
        yield
        self.g.scope = outer

    def path(self, name):
        return f"{self.g.scope[-1].path}.{name}" if self.g.scope else name

    def weight(self, name, *shape, buffer=False, absolute=False):
        name, rng = name if absolute else self.path(name), np.random.default_rng(len(self._params))
        values = rng.uniform(0.5, 1, shape) if buffer else rng.normal(0, 0.6, shape)
        (self._buffers if buffer else self._params).setdefault(name, values.astype(np.float32))
        return self.g.weight(name)

    def linear(self, name, x):
        with self.layer(name, "Linear"):
            return self.g.nn.linear(x, self.weight("weight", WIDTH, WIDTH))

    def dropout(self, x, p=0.25):
        with self.layer("dropout", "Dropout"):
            return self.g.nn.dropout(x, p, key=self.g.key()) if self.train else x

    def batch_norm(self, name, x):
        g = self.g
        with self.layer(name, "BatchNorm"):
            names = [self.path("mean"), self.path("var")]
            old = [self.weight(x, WIDTH, buffer=True, absolute=True) for x in names]
            old = [self.updates.get(name, x) for name, x in zip(names, old, strict=True)]
            rows = g.xp.reshape(x, (-1, WIDTH))
            y, *new = g.items(g.nn.batch_norm(rows, *old, training=self.train), 3)
            self.updates.update(zip(names, new, strict=True) if self.train else ())
            return g.xp.reshape(y, (BATCH, LENGTH, WIDTH))

    def recurrent(self, name, x, *, dropout=False, reverse=False):
        g = self.g

        def step(carry, row):
            with self.layer("cell", "Cell"):
                h = g.xp.tanh(self.linear("input", row[0]) + self.linear("hidden", carry[0]))
                h = self.dropout(h) if dropout else h
            return [h], [h]

        with self.layer(name, "Recurrent"):
            start, rows = g.full((BATCH, WIDTH), 0.0, "float32"), g.xp.moveaxis(x, 1, 0)
            return g.xp.moveaxis(g.scan(step, [start], [rows], LENGTH, reverse)[1][0], 0, 1)


def built(forward, *, modes=("eval", "train"), name="x", notes=()):
    """The model of ``forward(net, x)``, for an input of float32[batch, length, 3]."""
    params, buffers, graphs, constants = {}, {}, {}, {}
    for mode in modes:
        net = Net(mode == "train", params, buffers)
        net.inputs[name] = x = net.g.input(name, (BATCH, LENGTH, WIDTH), "float32")
        graphs[mode] = net.g.graph(net.inputs, forward(net, x), net.updates)
        constants |= net.g.constants
    report = {"shapes": {}, "conditions": [], "gap": 0.0, "gradient_gap": None, "checked": []}
    weights = params, buffers, constants, (), {}
    contents = Contents("numpy", (name,), graphs, *weights, report | {"notes": list(notes)}, {})
    return ag.port.PortedModel(contents, ag.get_backend("numpy"))


def sample(batch=2, length=4):
    return np.random.default_rng(0).normal(size=(batch, length, WIDTH)).astype(np.float32)


def everything(net, x):
    """A small model with each kind of node and argument."""
    g = net.g
    g.require(LENGTH <= 6)
    x = x + g.constant(np.array([0.1, -np.inf, 2], np.float32))[0:1]
    for at in range(2):
        with net.layer(f"blocks.{at}", "Block"):
            x = x + net.dropout(g.nn.gelu(net.linear("up", x), approximate="tanh"))
            x = net.batch_norm("norm", x)
    x = net.recurrent("rnn", x, dropout=True)
    x = x @ g.xp.permute_dims(net.weight("kernel", WIDTH, WIDTH), (1, 0))
    last = g.xp.arange(LENGTH - 1, LENGTH, dtype=DType("int64"))
    y = g.call("index", g.xp.moveaxis(x, 1, 0), (last,))
    y = g.xp.clip(g.call("stop_gradient", y) + y, -np.inf, 0.5)
    return {"all": x, "last": [y, BATCH * 2, None]}


def drawn(seed):
    """A `forward` of repeated blocks, of which a few differ in one constant, wire or operation."""

    def forward(net, x):
        rng, g = random.Random(seed), net.g
        oddness, root = rng.choice([0, 0, 0.02, 0.1]), g.key()

        def steps(values, design, depth):
            """`design` decides as it did in the blocks before, unless `rng` overrules it."""

            def pick(options):
                usual = options[int(design.random() * len(options))]
                return rng.choice(options) if rng.random() < oddness else usual

            for number in range(design.randint(1, 4)):
                a, b, name = pick(values[-2:]), pick(values[-4:]), f"part{number}"
                kind, inner = pick(range(14 if depth < 3 else 10)), design.random()
                choice, scale = pick(range(4)), pick([0.5, 0.25, -1.0, 0.0, -0.0, 1, 1.0])
                if kind >= 10:
                    values += repeated(name, [b, a], inner, depth + 1, choice)
                    continue
                with net.layer(name, "Part") if choice == 0 else contextlib.nullcontext():
                    values.append(step(kind, name, a, b, choice, scale))
            return values

        def key(choice):
            return g.random.fold(g.random.fold(root, len(g.nodes)), "a") if choice % 2 else g.key()

        def step(kind, name, a, b, choice, scale):
            match kind:
                case 0 | 1:
                    return g.xp.tanh(net.linear(name, a))
                case 2:
                    return [a - b, a - (b - a), -a * g.xp.sin(b), (a * a + 1) ** -0.5][choice]
                case 3:
                    return a * scale + net.weight("shared", WIDTH, absolute=choice < 2)
                case 4:
                    return net.dropout(a, 0.125 * (choice + 1))
                case 5:
                    return net.batch_norm(name, a)
                case 6:
                    return net.recurrent(name, a, dropout=choice < 2, reverse=choice % 2 == 1)
                case 7 if net.train:
                    return a * g.random.uniform(key(choice), (BATCH, 1, 1)) if choice else b
                case 7:
                    return g.xp.cos(a) if choice > 1 else a
                case 8:
                    options = {"dropout_p": 0.25, "key": g.key()} if net.train else {}
                    return g.nn.scaled_dot_product_attention(a, b, b, **options)
            table = g.constant(np.arange(WIDTH, dtype=np.float32) * scale)
            return g.xp.reshape(g.xp.reshape(a, (BATCH * LENGTH, -1)) + table, (BATCH, LENGTH, -1))

        def repeated(name, values, design, depth, style):
            kept, fixed = [], values[0]
            for at in range(random.Random(design).choice([1, 2, 3, 5])):
                with net.layer(f"{name}.{at * [1, 1, 2, 0][style]}", "Block"):
                    given = [fixed, values[-1]] if style else values[-2:]
                    values = steps(given, random.Random(design), depth)
                kept.append(values[-1])
            states.append(kept)
            return values[-2:]

        states = []
        last = repeated("blocks", [x, x], seed, 1, seed % 4)
        return {"last": last, "states": tuple(states[-1]) if seed % 3 == 0 else None}

    return forward
