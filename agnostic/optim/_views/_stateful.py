"""The classes that every bound optimizer has: its state, and its bytes."""

from __future__ import annotations

import json
import math
from typing import Any, ClassVar

from agnostic._internal import check_version
from agnostic.backend import convert
from agnostic.backend._internal import dtype_name, numpy_dtype
from agnostic.errors import OptimError, SnapshotError
from agnostic.optim._binding import Binding
from agnostic.optim._config import Config, classes_in, from_config, to_config
from agnostic.optim._optimizer import Optimizer, view, view_of
from agnostic.optim._pure import first_shared, first_state
from agnostic.optim._state import check_names
from agnostic.snapshot._internal import dumps, loads
from agnostic.tree._internal import Tree, describe

_FORMAT = "agnostic.optimizer"


@view_of(lambda rule, bare: True, rank=1)
class StatefulOptimizer(Optimizer):
    """An optimizer whose settings and state can be read and written."""

    @property
    def config(self) -> Config:
        """The rule as plain JSON data. Set it to other settings for the same classes of rule."""
        return to_config(self.rule)

    @config.setter
    def config(self, config: Config) -> None:
        rule = from_config(config, classes_in(self.rule))
        whole = self._subrule.substituted(rule)
        old, new = [[type(x).__name__ for x in r._walk()] for r in (self.rule, rule)]
        if old != new:
            raise OptimError(
                f"This optimizer holds the state of {', '.join(old)}, but the config describes "
                f"{', '.join(new)}. Bind that rule to opt.params instead."
            )
        whole._for_shapes(self._binding.tree.shapes)._check_paths(self._binding.tree.all_paths)
        self._binding.set_rule(whole)
        self._refit()

    @property
    def state(self) -> Tree:
        """The state, laid out as `Rule.init` makes it. Its arrays are valid until the next step.

        Setting it is `load_state_dict`.
        """
        state = self._binding.state()
        if not self._subrule.route:
            return state
        names, shared = self._subrule.names(state)
        return {
            "shared": {own: state["shared"][name] for own, name in shared.items()},
            "leaves": {
                path: {own: state["leaves"][path][name] for own, name in slots.items()}
                for path, slots in names.items()
            },
        }

    @state.setter
    def state(self, state: Tree) -> None:
        self.load_state_dict(state)

    def state_dict(self) -> Tree:
        """A copy of `state`. It is that of one step, even while another thread takes steps."""
        with self._binding.lock:
            return convert(self.state, self._binding.backend)

    def load_state_dict(self, state: Tree) -> None:
        """Load a copy of `state`, which may come from any backend."""
        with self._binding.lock:
            self._binding.load_state(self._merged(state) if self._subrule.route else state)

    def _merged(self, state: Tree) -> Tree:
        """The whole state, with `state` for the part of this inner rule."""
        rule, whole = self.rule, self._binding.state()
        names, shared = self._subrule.names(whole)
        check_names(rule, "the state", ("shared", "leaves"), state)
        check_names(rule, "the shared state", shared, state["shared"])
        check_names(rule, "the state's parameters", names, state["leaves"])
        whole["shared"].update({shared[own]: x for own, x in state["shared"].items()})
        prefix = self._subrule.prefixes()[0]
        for path, slots in state["leaves"].items():
            if not isinstance(slots, dict):
                check_names(rule, f"the state of {describe(path)}", names[path], slots)
            own = set(names[path].values())
            others = {name: x for name, x in whole["leaves"][path].items() if name not in own}
            given = {names[path].get(name, f"{prefix}{name}"): x for name, x in slots.items()}
            if foreign := others.keys() & given.keys():
                raise OptimError(
                    f"The state of {describe(path)} holds {min(foreign)!r}, which belongs to a "
                    f"wrapper around this {type(rule).__name__}. Load it into the outer optimizer."
                )
            whole["leaves"][path] = {**others, **given}
        return whole

    def reset_state(self) -> None:
        """Reset the state, as if no step had been taken. The parameters stay as they are."""
        if not self._subrule.route:
            self._binding.reset_state()
            return
        with self._binding.lock:
            arrays = {leaf.path: leaf.p for leaf in self._binding.leaves()[0]}
            paths, backend = self._subrule.paths(), self._binding.backend
            own = [arrays[path] for path in paths]
            leaves = dict(zip(paths, first_state(self.rule, backend, paths, own)[0], strict=True))
            shared = first_shared(self.rule, backend.xp, list(arrays.values()))
            self.load_state_dict({"shared": shared, "leaves": leaves})

    @property
    def memory_usage(self) -> dict[str, dict[str, int]]:
        """The ``"elements"`` and ``"bytes"`` of each slot, summed over the parameters."""
        state = self.state
        usage: dict[str, dict[str, int]] = {}
        for slots in [*state["leaves"].values(), state["shared"]]:
            for name, x in slots.items():
                entry = usage.setdefault(name, {"elements": 0, "bytes": 0})
                entry["elements"] += math.prod(x.shape)
                entry["bytes"] += math.prod(x.shape) * numpy_dtype(dtype_name(x.dtype)).itemsize
        return usage

    @property
    def num_parameters(self) -> int:
        """How many numbers the rule trains."""
        return sum(self._subrule.sizes())


@view_of(lambda rule, bare: True, rank=0)
class SerializableOptimizer(Optimizer):
    """An optimizer that can be written as bytes, and continued from them on any backend."""

    version: ClassVar[int] = 1
    """The layout that `serialize` writes. `deserialize` reads this and all earlier ones."""

    def serialize(self) -> bytes:
        """The whole optimizer as a snapshot: its rule, parameters and state. It has no pickle."""
        binding = self._binding
        with binding.lock:
            return dumps(
                {
                    "format": _FORMAT,
                    "version": self.version,
                    "rule": json.dumps(to_config(binding.rule)),
                    "params": binding.params(),
                    "state": binding.state(),
                }
            )

    @classmethod
    def deserialize(
        cls, data: bytes, backend: Any = None, *, device: str | None = None, compile: bool = True
    ) -> Any:
        """The optimizer that `serialize` wrote, on `backend` (NumPy by default) and `device`.

        Dataclasses and named tuples among the parameters come back as dicts with the same paths.
        """
        saved = loads(data, backend, device=device)
        binding = Binding(
            from_config(cls._checked(saved)), saved["params"], donate=True, compile=compile
        )
        binding.load_state(saved["state"])
        return view(binding)

    @classmethod
    def _checked(cls, saved: Any) -> Any:
        """The config in a snapshot that is an optimizer which this version can read."""
        kind = saved.get("format") if isinstance(saved, dict) else None
        if not isinstance(kind, str) or kind != _FORMAT:
            raise SnapshotError(
                "These bytes are a snapshot, but not one that opt.serialize() wrote. "
                "Read it with ag.snapshot.load."
            )
        check_version("This optimizer", saved.get("version"), cls.version, SnapshotError)
        try:
            if {"params", "state"} <= saved.keys():
                return json.loads(saved["rule"])
        except (KeyError, TypeError, ValueError, RecursionError):
            pass
        raise SnapshotError("This optimizer is damaged: it lacks its rule, parameters or state.")
