"""Taking an optax transformation apart into the stages that each tensor passes through."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax

from agnostic.errors import OptimError
from agnostic.port._internal import number
from agnostic_jax._optax import _keyed
from agnostic_jax._port._closures import opened
from agnostic_jax._port._layers import Keys


@dataclass(eq=False)
class Transformation:
    """One of optax's elementary transformations."""

    maker: str
    settings: dict[str, Any]
    state: Any
    """Its part of the state, with the position of each array in place of the array."""
    tensors: set[str]
    clocks: list[int] = field(default_factory=list)
    """The positions of further counters that run with a schedule."""


class Stages:
    """Walks a transformation beside its state, whose arrays are `leaves`."""

    def __init__(self, params: Any, name_of: Callable[[Keys], str], leaves: list[Any]) -> None:
        self._params, self._name_of, self._leaves = params, name_of, leaves

    def of(self, update: Any, state: Any, tensors: set[str]) -> Iterator[Transformation]:
        """The stages of the transformation with this `update`, which acts on `tensors`."""
        maker, held = opened(update)
        if maker == "with_extra_args_support":
            yield from self.of(held["tx"].update, state, tensors)
        elif maker == "chain":
            for part, its_state in zip(held["update_fns"], state, strict=True):
                yield from self.of(part, its_state, tensors)
        elif maker == "named_chain":
            for name, part in held["transforms"]:
                yield from self.of(part.update, state[name], tensors)
        elif maker == "masked":
            chosen = {name for name, x in self._labels(held["mask"]).items() if x}
            yield from self.of(held["inner"].update, state.inner_state, tensors & chosen)
        elif maker == "partition":
            labels = self._labels(held["param_labels"])
            for label, part in held["transforms"].items():
                chosen = {name for name in tensors if labels[name] == label}
                yield from self.of(part.update, state.inner_states[label].inner_state, chosen)
        elif maker == "inject_hyperparams":
            yield from self._injected(held, state, tensors)
        elif maker != "identity":
            yield Transformation(maker, held, state, tensors)

    def _labels(self, given: Any) -> dict[str, Any]:
        """What a mask or labels, which may be a function or a prefix, give each tensor."""
        is_function = callable(given) and all(map(callable, jax.tree.leaves(given)))
        labels = given(self._params) if is_function else given
        full = jax.tree.map(lambda x, part: jax.tree.map(lambda _: x, part), labels, self._params)
        return {self._name_of(keys): x for keys, x in _keyed(full)}

    def _injected(
        self, held: dict[str, Any], state: Any, tensors: set[str]
    ) -> Iterator[Transformation]:
        numbers = {name: number(self._leaves[at]) for name, at in state.hyperparams.items()}
        scheduled = held["sched_hps"]
        if set(scheduled) - {"learning_rate"}:
            raise OptimError(f"only the learning rate may have a schedule, not {list(scheduled)}.")
        # The schedule becomes a stage of its own, beside the factory's rate of 1.
        numbers.update(dict.fromkeys(scheduled, 1.0))
        inner = held["inner_factory"](**held["other_hps"], **numbers)
        for stage in self.of(inner.update, state.inner_state, tensors):
            if scheduled and stage.maker == "scale":
                settings = {"step_size_fn": scheduled["learning_rate"].schedule_fn}
                clock = state.hyperparams_states["learning_rate"]
                yield Transformation(
                    "scale_by_schedule", settings, clock, stage.tensors, [state.count]
                )
            yield stage
