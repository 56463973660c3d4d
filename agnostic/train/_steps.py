"""What a user's step is given and gives back, its view of the optimizer included."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from agnostic.backend import get_backend
from agnostic.backend._internal import (
    FLOATING,
    Array,
    Namespace,
    Slots,
    compute_dtype,
    describe_array,
    dtype_name,
    is_array,
    non_parameters,
)
from agnostic.errors import DataError, OptimError
from agnostic.optim import Rule, Schedule
from agnostic.optim._internal import (
    DEFAULT,
    RATE,
    Parameters,
    StepContext,
    map_rates,
    named_rates,
    rate_at,
    scoped,
)
from agnostic.train._effects import Effects, current_effects
from agnostic.train._metrics import PerRow, mean_over_rows
from agnostic.tree import flatten
from agnostic.tree import map as tree_map
from agnostic.tree._internal import Tree, describe_mismatch


class Context(NamedTuple):
    """What a step is told besides its parameters and batch."""

    key: Array
    """A random key of this batch's own. Derive others with `ag.random.fold`."""
    train: bool
    """False in validation and evaluation. It is a Python value, so code may branch on it."""
    step: Array
    """How many batches have been trained on before this one, as an int32 scalar."""
    buffers: Tree
    """State that is not trained, such as running statistics."""


class _AuxFields(NamedTuple):
    buffers: Tree
    metrics: Mapping[str, Any] | None


class _OutputFields(NamedTuple):
    grads: Tree
    item: Any
    buffers: Tree


class Aux(_AuxFields):
    """What a loss function may return beside its loss: a tuple of two, or three with `weight`."""

    __slots__ = ()
    buffers: Tree
    """The new buffers, if they change. They are ignored in evaluation."""
    metrics: Mapping[str, Any] | None
    """By name, the mean over the batch's rows, or one value for each row."""
    weight: Any = None
    """What the loss is a mean over, such as the number of tokens, if that is not the rows."""

    def __new__(
        cls, buffers: Tree = None, metrics: Mapping[str, Any] | None = None, weight: Any = None
    ) -> Aux:
        if weight is None:
            return super().__new__(cls, buffers, metrics)
        return _WeightedAux(buffers, metrics, weight)

    def _replace(self, **changes: Any) -> Aux:
        return type(self)(**self._asdict() | changes)


class TrainOutput(_OutputFields):
    """The result of a forward and backward pass: a tuple of three, or four with `weight`."""

    __slots__ = ()
    grads: Tree
    """A tree like the parameters, or a dict by path. `None` leaves a parameter alone."""
    item: Any
    """The loss, or a dict of whatever the metrics need. Its scalars are reported as they are."""
    buffers: Tree
    """The new buffers, if they change."""
    weight: Any = None
    """What the gradients and the item's scalars are means over, if that is not the rows."""

    def __new__(
        cls, grads: Tree, item: Any, buffers: Tree = None, weight: Any = None
    ) -> TrainOutput:
        if weight is None:
            return super().__new__(cls, grads, item, buffers)
        return _WeightedOutput(grads, item, buffers, weight)

    def _replace(self, **changes: Any) -> TrainOutput:
        return type(self)(**self._asdict() | changes)


# Released programs unpack these tuples, so a weight is an entry only where one is given. It has to
# be an entry then: frameworks rebuild a named tuple from its entries, and would drop an attribute.
class _WeightedAux(namedtuple("_WeightedAux", "buffers metrics weight"), Aux):  # type: ignore[misc]
    __slots__ = ()


class _WeightedOutput(namedtuple("_WeightedOutput", "grads item buffers weight"), TrainOutput):  # type: ignore[misc]
    __slots__ = ()


class TrainStep(ABC):
    """One step of training. All three methods run inside compiled code."""

    _overflows = False
    """Whether gradients overflow in the normal course, so that a finite loss keeps its buffers."""

    @abstractmethod
    def step(self, params: Tree, batch: Tree, ctx: Context) -> TrainOutput:
        """The forward and backward pass. Gradients are means over the rows, or over `weight`."""

    def optimize(self, optimizer: StepOptimizer, lr: Any, grads: Tree) -> None:
        """Update `optimizer.params` with `grads`, a tree like them.

        `lr` is this step's learning rate as a scalar array, or a dict of them by group.
        """
        optimizer.lr = lr
        optimizer.step(grads)

    def optimize_multi(self, optimizer: StepOptimizer, lr: Any, grads: Sequence[Tree]) -> None:
        """Update with one set of gradients from each device. Their mean is the whole batch's."""

        def mean(*each: Array | None) -> Array | None:
            given = [g for g in each if g is not None]
            return sum(given[1:], given[0]) / len(each) if given else None

        self.optimize(optimizer, lr, tree_map(mean, *grads))


class InferenceStep(ABC):
    """One step of validation, without gradients."""

    @abstractmethod
    def step(self, params: Tree, batch: Tree, ctx: Context) -> Any:
        """An item, as in `TrainOutput`, or `TrainOutput(None, item, weight=...)`."""


def customizes_update(step: TrainStep) -> bool:
    """Whether `step` has an `optimize` or `optimize_multi` of its own."""
    return any(
        getattr(getattr(step, name), "__func__", None) is not getattr(TrainStep, name)
        for name in ("optimize", "optimize_multi")
    )


LossFunction = Callable[[Tree, Tree, Context], Any]


class LossStep(TrainStep):
    """A loss function as a step. Parameters whose paths `trains` refuses get no gradient."""

    def __init__(
        self, loss_fn: LossFunction, trains: Callable[[str], bool] = lambda path: True
    ) -> None:
        self._loss_fn, self._trains = loss_fn, trains
        self._overflows = getattr(loss_fn, "_half", None) == "float16"

    def step(self, params: Tree, batch: Tree, ctx: Context) -> TrainOutput:
        leaves, structure = flatten(params)
        paths = structure.paths()
        chosen = [x if self._trains(path) else None for path, x in zip(paths, leaves, strict=True)]
        for position in non_parameters(leaves, structure):
            chosen[position] = None
        effects = current_effects() or Effects(params)

        def loss_of(chosen: list[Any]) -> tuple[Array, Any]:
            merged = [old if new is None else new for new, old in zip(chosen, leaves, strict=True)]
            effects.given = merged
            output = read_loss(self._loss_fn(structure.unflatten(merged), batch, ctx))
            # Differentiation may return new arrays, which would hide that a buffer is unchanged.
            kept = {id(x): _Kept(x) for x in flatten(ctx.buffers)[0]}
            buffers = tree_map(lambda x: kept.get(id(x), x), output.buffers)
            loss = scaled_loss(output.item["loss"], ctx)
            return loss, (output.item, buffers, output.weight, effects.overwritten)

        backend = get_backend(ctx.key)
        (_, aux), grads = backend.value_and_grad(loss_of, has_aux=True)(chosen)
        item, buffers, weight, effects.overwritten = aux
        buffers = tree_map(lambda x: x.value if isinstance(x, _Kept) else x, buffers)
        return TrainOutput(structure.unflatten(grads), item, buffers, weight)


def loss_scale(ctx: Context) -> Array | None:
    """What `LossScale` has the loss multiplied by in this step, if anything."""
    return getattr(ctx, "shared", {}).get("loss_scale")


def scaled_loss(loss: Array, ctx: Context) -> Array:
    """The loss to take gradients of."""
    if (scale := loss_scale(ctx)) is None:
        return loss
    return get_backend(scale).xp.astype(loss, scale.dtype) * scale


def unscaled_loss(loss: Array, ctx: Context) -> Array:
    """Undo `scaled_loss`, for a model that has run its own backward pass from that."""
    return loss if (scale := loss_scale(ctx)) is None else loss / scale


class _Kept:
    def __init__(self, value: Any) -> None:
        self.value = value


class _Inference(InferenceStep):
    def __init__(self, step: TrainStep | LossFunction) -> None:
        self._step = step

    def step(self, params: Tree, batch: Tree, ctx: Context) -> Any:
        if isinstance(self._step, TrainStep):
            return checked_output(self._step, self._step.step(params, batch, ctx))
        return read_loss(self._step(params, batch, ctx))


def inference_of(step: TrainStep | LossFunction) -> InferenceStep:
    """Validation by the training code. Compiling drops the gradients that a `TrainStep` makes."""
    return _Inference(step)


def checked_output(step: TrainStep, output: Any) -> TrainOutput:
    """`output`, if it is what `step.step` has to return."""
    if not isinstance(output, TrainOutput):
        raise DataError(
            f"{type(step).__name__}.step must return ag.train.TrainOutput(grads, item), but it "
            f"returned {describe_array(output)}."
        )
    return output


def split_loss(result: Any) -> tuple[Array, Aux]:
    """The loss and the `Aux` in what a loss function returned."""
    paired = isinstance(result, tuple) and len(result) == 2
    loss, aux = result if paired else (result, Aux())
    if not isinstance(aux, Aux) or not isinstance(aux.metrics, Mapping | None):
        got = f"metrics that are {describe_array(aux.metrics)}" if isinstance(aux, Aux) else None
        raise DataError(
            "A loss function must return a loss, or (loss, ag.train.Aux(buffers=..., "
            f"metrics={{name: value}})), but beside the loss came {got or describe_array(aux)}."
        )
    if not is_array(loss) or tuple(loss.shape) != () or dtype_name(loss.dtype) not in FLOATING:
        raise DataError(
            f"The loss must be a floating-point scalar array, but it is {describe_array(loss)}. "
            "Return its mean over the batch's rows, as from xp.mean."
        )
    return loss, aux


def read_loss(result: Any) -> TrainOutput:
    """What a loss function returned, as the output of a step that has no gradients yet."""
    loss, aux = split_loss(result)
    metrics = aux.metrics or {}
    if unnamed := [name for name in metrics if not isinstance(name, str)]:
        raise DataError(f"The name of a metric must be text, but got {unnamed[0]!r}.")
    if "loss" in metrics:
        raise DataError("The loss is reported as 'loss' already. Give that metric another name.")
    item = {"loss": loss, **{k: mean_over_rows(k, x) for k, x in metrics.items()}}
    if aux.weight is not None:
        item |= {k: PerRow(item[k]) for k, x in metrics.items() if is_array(x) and x.shape}
    return TrainOutput(None, item, aux.buffers, aux.weight)


class StepOptimizer:
    """The parameters and the optimizer during one step. `params` and `lr` may be set.

    `lr` is a scalar, or a dict with ``"default"`` and the pattern of each group. A new rate holds
    for this step only.
    """

    def __init__(self, rule: Rule, params: Tree, state: Tree, inputs: dict[str, Any]) -> None:
        self.params = params
        self._rule, self._state, self._inputs = rule, state, inputs
        tree = Parameters(rule, params)
        xp, shared = tree.backend.xp, state["shared"]
        dtype = getattr(xp, compute_dtype(tree.arrays))
        step = StepContext(xp, sum, shared[min(shared)], dtype, inputs)
        self._rates = {
            name: rate_at(step, lr, scoped(prefix, shared))
            for name, prefix, lr in named_rates(rule)
        }
        self.lr: Any = dict(self._rates) if len(self._rates) > 1 else self._rates.get(DEFAULT)

    def step(self, grads: Tree, **inputs: Any) -> None:
        """Apply the rule to `params`, at the rate `lr`. `inputs` are as for `Rule.update`."""
        rates = iter(self._new_rates())
        rule = map_rates(self._rule, lambda lr: lr if (x := next(rates)) is None else _Given(x, lr))
        inputs = self._inputs | inputs
        self.params, self._state = rule.update(self.params, grads, self._state, **inputs)

    def _new_rates(self) -> list[Any]:
        """For each part with a rate, the new one, or `None` if it stays."""
        given = self.lr if isinstance(self.lr, Mapping) else dict.fromkeys(self._rates, self.lr)
        if mismatch := describe_mismatch(self._rates, given):
            raise OptimError(f"lr must have one rate for each group: {mismatch}.")
        for name, rate in given.items():
            if not RATE.holds(rate) or (callable(rate) and not is_array(rate)):
                raise OptimError(
                    f"The rate for {name!r} must be a scalar that is not negative, not {rate!r}."
                )
        return [None if given[name] is old else given[name] for name, old in self._rates.items()]


@dataclass(frozen=True)
class _Given(Schedule):
    """A rate for one step, which leaves the state of the schedule that it replaces in place."""

    rate: Any
    replaced: Any

    def _at(self, xp: Namespace, t: Array, shared: Slots) -> Array:
        return xp.astype(self.rate, t.dtype) if is_array(self.rate) else xp.full_like(t, self.rate)

    def _slots(self) -> dict[str, int | float]:
        return self.replaced._slots() if isinstance(self.replaced, Schedule) else {}
