"""A Keras model as a plain module of its weights, for the adapter's own trainer and exporter."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import keras
import torch
from torch import Tensor, nn

from agnostic import tree
from agnostic.backend import convert
from agnostic.backend._internal import is_array
from agnostic.errors import DataError, PortError
from agnostic.extend import Tree
from agnostic.port import PortedModel
from agnostic.port._internal import Inputs, patched
from agnostic.random._internal import apart, note_own_draws
from agnostic.train import Aux, Context
from agnostic.train._internal import Forward, is_probing, unscaled_loss
from agnostic_keras._internal import LOSS_SCALE, KerasCall, KerasModel, torch_random
from agnostic_torch._autograd import reached_by
from agnostic_torch._export._model import export_model
from agnostic_torch._internals import no_dispatch_modes, no_function_modes
from agnostic_torch._model import ModuleRunner
from agnostic_torch._watcher import named_tensors


class LentModel(KerasModel):
    """The variables' own parameters are lent the learner's values, forward and backward.

    A `keras.StatelessScope` would hide those from wrapped modules, `remat` and custom gradients.
    """

    def __init__(self, model: Any, loss: Any) -> None:
        super().__init__(model, loss)
        if odd := [k for k, x in self.weights.items() if x.trainable and x.overwrite_with_gradient]:
            raise DataError(
                f"The weight {odd[0]!r} is overwritten with its gradient, which the learner cannot "
                "do on PyTorch. Use model.fit, or Keras on JAX or TensorFlow."
            )
        seeds = [*[x for _, x in self._seeds], self._unseeded.state]
        self._seed_names = {id(x): f"_seeds.{at}" for at, x in enumerate(seeds)}
        named = self.weights | {self._seed_names[id(x)]: x for x in seeds}
        module = _module_of({name: x.value for name, x in named.items()}, {})
        module._wrapped = nn.ModuleList(wrapped_modules(model)).train()
        self._runner = ModuleRunner(module, lambda _, batch, ctx: self._lent_loss(batch, ctx))

    def start(self) -> tuple[Tree, Tree]:
        params, buffers = self._runner.start()
        seeds = self._seed_names.values()
        names = [x for x in self.weights | buffers if x not in seeds]  # in the model's order
        params, buffers = ({k: x[k].clone() for k in names if k in x} for x in (params, buffers))
        return params, buffers

    def write(self, params: Tree, buffers: Tree) -> None:
        self._runner.write(params, buffers)

    def _forward(self, params: Tree, batch: Tree, ctx: Context) -> Forward:
        seeds = {self._seed_names[id(x)]: key for x, key in self._seeded(apart(ctx.key))}
        outside = self._outside_weights()
        with no_function_modes(), no_dispatch_modes():
            before = [(x.value._version, is_probing() and x.value.clone()) for x in outside]
        result, buffers, written = self._runner.run(
            params, batch, ctx._replace(buffers={**ctx.buffers, **seeds})
        )
        changed = [
            (x, old) for x, (at, old) in zip(outside, before, strict=True) if x.value._version != at
        ]
        for x, old in changed if is_probing() else ():
            x.assign(old)
        if ctx.train:
            self._note_unsaved([x for x, _ in changed])
            if any(buffers[name] is not x for name, x in seeds.items()):
                note_own_draws("Keras")
            if reached := reached_by(result[0]):
                self._updated = {name for name, x in params.items() if id(x) in reached}
        return Forward(result, {name: buffers[name] for name in ctx.buffers}, written)

    def _lent_loss(self, batch: Tree, ctx: Context) -> tuple[Tensor, Aux]:
        with self._isolated():
            value, aux = self._total_loss(batch, ctx)
        if self._scaled and ctx.train and value.requires_grad:
            leaves = [*[x.value for x in self.weights.values()], *tree.leaves(batch)]
            value = _with_scaled_gradients(value, leaves)
        return unscaled_loss(value, ctx), aux  # which the runner scales itself

    def _own_loss(self, batch: Tree, ctx: Context) -> tuple[Tensor, Aux, Callable[[], bool]]:
        zeros: list[Tensor] = []

        def marked(term: Tensor) -> Tensor:
            zeros.append(torch.zeros_like(term, requires_grad=True))
            return term + zeros[-1]

        def adds_losses() -> bool:
            if not (zeros and value.requires_grad):
                return False
            found = torch.autograd.grad(value, zeros, retain_graph=True, allow_unused=True)
            return any(g is not None for g in found)

        with torch.enable_grad():
            value, aux = self._call(batch, ctx, marked)
        return value, aux, adds_losses

    def _outside_weights(self) -> list[Any]:
        """The variables of the model's metrics, and those that layers keep, as stateful RNNs do."""
        members = [x for layer in self._model._flatten_layers() for x in vars(layer).values()]
        members = [y for x in members for y in (x if isinstance(x, list | tuple) else [x])]
        found = [
            x for x in (*members, *self._model.metrics_variables) if isinstance(x, keras.Variable)
        ]
        return [*{id(x): x for x in found if id(x) not in self._known}.values()]


def _with_scaled_gradients(loss: Tensor, leaves: Iterable[Any]) -> Tensor:
    """`loss`, whose gradients are found now, at the highest scale that does not overflow."""
    inputs = [*{id(x): x for x in leaves if isinstance(x, Tensor) and x.requires_grad}.values()]
    scale = LOSS_SCALE
    while inputs:
        found = torch.autograd.grad(loss * scale, inputs, retain_graph=True, allow_unused=True)
        pairs = [(x, g) for x, g in zip(inputs, found, strict=True) if g is not None]
        if scale <= 1 or all(g.isfinite().all() for _, g in pairs):
            zeros = [(g / scale * (x - x.detach())).sum() for x, g in pairs]
            return loss.detach() + sum(zeros, loss.new_zeros(())).to(loss.dtype)
        scale /= 8
    return loss


class TorchExporter(KerasCall):
    def export(self, inputs: Inputs, free: Any, operations: dict[str, Any]) -> PortedModel:
        if wrapped_modules(self.model):
            raise PortError(
                "A Keras model that holds a torch.nn.Module cannot be exported as one. Export that "
                "module with agnostic_torch.export_model, or write it with Keras's layers."
            )
        values = {name: x.value.detach() for name, x in self.variables.items()}
        learned = {
            k: nn.Parameter(values.pop(k), k in self.trained) for k in self.trained + self.frozen
        }
        module = _module_of(learned, values)
        seeded = torch_random().torch_seed_generator

        def generator(seed: Any) -> Any:
            """A ported model draws from its key, which stands for PyTorch's own generator."""
            return seeded(seed) if isinstance(seed, int) else None

        def forward(*args: Any, **kwargs: Any) -> Tree:
            weights, given = named_tensors(module), dict(zip(self.positional, args, strict=False))
            with patched(torch_random(), "torch_seed_generator", generator):
                outputs, written = self.stateless_call(weights, given | kwargs, module.training)
            outputs = (
                tree.map(lambda x: x.clone() if torch.is_tensor(x) else x, outputs)
                if written
                else outputs
            )
            for name, x in written.items():
                weights[name].detach().copy_(x.detach())
            return outputs

        names = [
            inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in self.positional
        ]
        vars(forward)["__signature__"] = inspect.Signature(names)
        module.forward = forward
        free = self.declared_axes(inputs) if free is None else free
        inputs = tree.map(lambda x: convert(x, "torch") if is_array(x) else x, inputs)
        return export_model(module, (), inputs, free=free, operations=operations, copy=True)


def wrapped_modules(model: Any) -> list[nn.Module]:
    """The modules of PyTorch's own inside a Keras model."""
    kind = keras.layers.TorchModuleWrapper
    return [x.module for x in model._flatten_layers() if isinstance(x, kind)]


def _module_of(parameters: dict[str, nn.Parameter], buffers: dict[str, Tensor]) -> nn.Module:
    """A module that has these tensors under their dotted names."""
    root = nn.Module()
    for name, x in (parameters | buffers).items():
        *path, last = name.split(".")
        module = root
        for part in path:
            module = module._modules.setdefault(part, nn.Module())
        (module._parameters if name in parameters else module._buffers)[last] = x
    return root
