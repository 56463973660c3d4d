"""A module as a pure function, against which an export checks itself."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from agnostic.extend import Tree
from agnostic.port._internal import DRAWN, Inputs, Weights, parts, patched, refusal
from agnostic.tree import map as tree_map
from agnostic.tree._internal import describe_all
from agnostic_torch._export._composites import DRAWS
from agnostic_torch._export._state import Unwritten, attributes, preserved, same
from agnostic_torch._export._tracing import results_of
from agnostic_torch._internals import TorchDispatchMode


class ModuleFunction:
    """Calls a module by the names of its arguments, and leaves it as it was."""

    def __init__(self, module: nn.Module, positional: list[str], frozen: tuple[str, ...]) -> None:
        self._module, self._positional, self._frozen = module, positional, frozen
        self._flags = {name: x.training for name, x in module.named_modules()}
        # Hugging Face's models would return a cache of keys and values, which is no array.
        takes = inspect.signature(module.forward).parameters
        self._defaults = {"use_cache": False} if "use_cache" in takes else {}

    def arguments(self, inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Named inputs as the module takes them."""
        named = self._defaults | inputs
        return tuple([named.pop(name) for name in self._positional]), named

    @contextmanager
    def mode(self, train: bool) -> Iterator[None]:
        """The block runs in this mode. Layers that a training module keeps in evaluation stay."""
        module = self._module
        plain = [x for x in parts(attributes(module)) if type(x) is Tensor and not x.requires_grad]
        values = [x.clone() for x in plain]  # a trace writes to these for real
        # A reentrant checkpoint would refuse the self-check's way to take gradients.
        with preserved(module), patched(CheckpointFunction, "apply", lambda f, _, *args: f(*args)):
            try:
                if not (train and module.training):
                    module.train(train)
                yield
            finally:
                module.train(self._flags[""])  # which may do more than set flags
                for x, old in zip(plain, values, strict=True):
                    if not same(x, old):
                        x.copy_(old)

    def notes(self) -> list[str]:
        """What to report of the modes."""
        held = {name for name, training in self._flags.items() if not training}
        outermost = [x for x in self._flags if x in held and x.rpartition(".")[0] not in held]
        if not self._flags[""] or not outermost:
            return []
        return [f"In training, {describe_all(outermost)} stay in evaluation mode, as they are now."]

    def run(self, params: Weights, buffers: Weights, inputs: Inputs, train: bool) -> Any:
        """As `ModelSource.run` says."""
        with self._running(train):
            outputs, after = self._call(params, buffers, inputs)
        return outputs, _fitting(after, buffers)

    def counters(self, params: Weights, buffers: Weights, inputs: Inputs, train: bool) -> list[str]:
        """The attributes that each call carries forward, unlike a cache. A graph cannot."""
        with torch.no_grad():
            with self._running(train):
                before = attributes(self._module)
                after = self._call(params, buffers, inputs)[1]
                if same(before, attributes(self._module)) and same(after, _fitting(after, buffers)):
                    return []
                outputs, second = self._call(params, after, inputs)[0], attributes(self._module)
            with self._running(train):
                ours = self._call(params, _fitting(after, buffers), inputs)[0]
                first = attributes(self._module)
        changing = [name for name, x in second.items() if not same(x, first.get(name))]
        if not same(ours, outputs, 1e-5):
            grown = [name for name, x in after.items() if x.shape != buffers[name].shape]
            raise refusal(
                "The model cannot be exported:",
                [f"Its outputs depend on earlier calls, through {describe_all(changing + grown)}."],
                "Hold that state in a buffer of a fixed shape.",
            )
        return changing

    @contextmanager
    def _running(self, train: bool) -> Iterator[None]:
        with self.mode(train), Unwritten(self._module.parameters()):
            yield

    def _call(self, params: Weights, buffers: Weights, inputs: Inputs) -> tuple[Tree, Weights]:
        # Each is a new object, whose `data` the module may assign to.
        state = {k: x.detach() if k in self._frozen else x.clone() for k, x in buffers.items()}
        state |= {k: x if x.requires_grad else x.detach() for k, x in params.items()}
        given = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, inputs)
        # Under a function mode, PyTorch's transformer layers take the path that is traced.
        with BaseTorchFunctionMode(), _SteadyDraws():
            outputs = torch.func.functional_call(self._module, state, *self.arguments(given))
        return results_of(outputs, []), {name: state[name] for name in buffers}


def _fitting(after: Weights, buffers: Weights) -> Weights:
    """A buffer that takes another shape is a cache, which a graph fills anew at each call."""
    return {
        name: x if x.shape == buffers[name].shape else buffers[name] for name, x in after.items()
    }


class _SteadyDraws(TorchDispatchMode):
    """Gives every draw the value that the self-check takes, and leaves the generator alone."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.__name__.partition(".")[0], dict(kwargs or {})
        draws = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        if not draws or "attention" in name or "rnn" in name:
            return op(*args, **kwargs)
        if name == "native_dropout":
            x, p, train = args
            return x / (1 - p) if train else x.clone(), torch.ones_like(x, dtype=torch.bool)
        if (pure := name.removesuffix("_")) in DRAWS and name != "normal_":
            with self:
                drawn = DRAWS[pure](*args, **kwargs)
            return drawn if name == pure else args[0].copy_(drawn)
        with torch.random.fork_rng([]):
            drawn = op(*args, **kwargs)
        if name.startswith("bernoulli"):
            return drawn.fill_(1)
        if name == "randint":
            return drawn.fill_(args[0] if len(args) > 2 else 0)
        if name in ("uniform_", "normal_"):
            first, second = list(args[1:]) + [0.0, 1.0][len(args) - 1 :]
            return drawn.fill_(first + DRAWN * (second - first * (name == "uniform_")))
        return (
            drawn.fill_(DRAWN) if name.startswith("rand") and drawn.is_floating_point() else drawn
        )
