"""An Orbax checkpoint as a run. It holds arrays by path, and neither classes nor settings."""

from __future__ import annotations

import importlib.util
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from agnostic.errors import PortError
from agnostic.extend import Tree
from agnostic.port._internal import local_path
from agnostic.tree import format_path, parse_path
from agnostic.tree._internal import describe_all, describe_mismatch
from agnostic_jax._optax import _keyed
from agnostic_jax._port._layers import is_nnx
from agnostic_jax._port._moving import export_run

Address = tuple[str, ...]
_MARK = "_METADATA"


def load_run(
    path: str | os.PathLike[str],
    *,
    tx: Any = None,
    params: str | None = None,
    opt_state: str | None = None,
    roles: dict[str, str] | None = None,
    module: Any = None,
    example: Any = None,
) -> Tree:
    """The run in an Orbax checkpoint, or in the latest step of a manager's folder.

    The optimizer is read if you pass the `tx` that trained it, whose settings no checkpoint holds.
    `params` and `opt_state` are dotted paths in the checkpoint, if its names are not the usual
    ones. For NNX, `module` is a model like the saved one, which may be abstract and is not changed.
    The other arguments are those of `export_run`.
    """
    saved = _SavedTree(local_path(path))
    state_home = saved.find("opt_state", opt_state, ("opt_state",))
    if tx is not None and state_home is None:
        raise PortError(
            f"The checkpoint has no 'opt_state' among {saved.outline()}. Pass its path as "
            "opt_state=, or leave tx out for the weights alone."
        )
    # In a bare tree of weights, "model" is one of its layers.
    usual = ("params", "model") if state_home or is_nnx(module, "Module") else ("params",)
    home = saved.find("params", params, usual)
    if home is None and state_home is not None:
        raise PortError(f"Pass the path of the weights as params=, among {saved.outline()}.")
    home = home or ()
    if is_nnx(module, "Module"):
        from flax import nnx

        graph, variables = nnx.split(module)
        kept, random = nnx.split_state(variables, nnx.Not(nnx.RngState), ...)
        model = nnx.merge(graph, saved.filled(kept, home, beside=random), random, copy=True)
        trained, module = [nnx.as_pure(nnx.state(model, nnx.Param))], None
    else:
        model, trained = _variables(saved, home)
    state = None
    if tx is not None and state_home is not None:
        likes = [jax.eval_shape(tx.init, x) for x in trained]
        like = next((x for x in likes if not saved.mismatch(x, state_home)), likes[0])
        state = saved.filled(like, state_home)
    if left := saved.unread(state_home):
        warnings.warn(f"The run leaves out the checkpoint's {describe_all(left)}.", stacklevel=2)
    return export_run(model, state, tx=tx, roles=roles, module=module, example=example)


def _variables(saved: _SavedTree, home: Address) -> tuple[Tree, list[Tree]]:
    """The weights with their batch statistics, and the trees that an optimizer may be given."""
    if saved.is_boxed(home):
        raise PortError(
            "The checkpoint holds the state of an NNX model, which does not show which variables "
            "are parameters. Pass the model, or nnx.eval_shape of it, as module=."
        )
    tree = saved.subtree(home)
    if isinstance(tree, dict) and "params" in tree:
        return tree, [tree["params"], tree]
    statistics = saved.subtree((*home[:-1], "batch_stats")) if home else None
    return ({"params": tree, "batch_stats": statistics} if statistics else tree), [tree]


class _SavedTree:
    """The arrays of a checkpoint, by paths in which an index is a string as every other key."""

    def __init__(self, folder: Path) -> None:
        self._tree = _restore(folder)
        self._leaves = {_address(keys): x for keys, x in _keyed(self._tree) if x is not None}
        self._read: set[Address] = set()

    def outline(self) -> str:
        return describe_all(dict.fromkeys(format_path(x[:2]) for x in self._leaves))

    def find(self, option: str, given: Any, usual: Address) -> Address | None:
        """The path `given`, or else the outermost one with a `usual` name, if there is any."""
        nodes = {x[:n] for x in self._leaves for n in range(len(x))}
        if given is not None:
            found = [x for x in [_address(parse_path(given))] if x in nodes]
        else:
            named = [x for x in nodes if x and x[-1] in usual and "opt_state" not in x[:-1]]
            found = [x for x in named if len(x) == min(map(len, named))]
            if not found:
                return None
        if len(found) != 1:
            raise PortError(f"Pass one of the checkpoint's paths as {option}=: {self.outline()}.")
        return found[0]

    def _below(self, home: Address) -> dict[Address, Any]:
        return {x[len(home) :]: v for x, v in self._leaves.items() if x[: len(home)] == home}

    def is_boxed(self, home: Address) -> bool:
        """Whether each array is the `value` of a variable, as NNX saves it."""
        return all(x[-1:] == ("value",) for x in self._below(home))

    def _arrays(self, home: Address) -> dict[Address, Any]:
        cut = -1 if self.is_boxed(home) else None
        return {x[:cut]: v for x, v in self._below(home).items()}

    def subtree(self, home: Address) -> Tree:
        """What is saved at `home` in dicts and lists, or None."""
        self._read.add(home)
        tree = self._tree
        for key in home:
            tree = tree.get(key) if isinstance(tree, dict) else tree[int(key)]
        return tree

    def mismatch(self, like: Tree, home: Address, beside: Tree = ()) -> str:
        """How the paths and shapes at `home` differ from those of `like`, leaving out `beside`."""
        ignored = dict(_addressed(beside))
        theirs = [(k, x) for k, x in self._arrays(home).items() if k not in ignored]
        sides = _addressed(like), theirs
        return describe_mismatch(
            *[[f"{format_path(k)} {list(np.shape(x))}" for k, x in side] for side in sides]
        )

    def filled(self, like: Tree, home: Address, beside: Tree = ()) -> Tree:
        """A tree with the classes of `like` and the arrays at `home`."""
        if mismatch := self.mismatch(like, home, beside):
            raise PortError(
                f"The checkpoint's {format_path(home) or 'tree'} does not fit: {mismatch}. Pass "
                "the tx and the module that it was trained with."
            )
        self._read.add(home)
        arrays = self._arrays(home)
        return jax.tree.structure(like).unflatten([arrays[x] for x, _ in _addressed(like)])

    def unread(self, other: Address | None) -> list[str]:
        """Where it has weights, which counters and keys are not, that nothing has asked for."""
        homes = self._read if other is None else {*self._read, other}
        known = {home[:n] for home in homes for n in range(len(home) + 1)}
        left = [
            next((path[:n] for n in range(len(path)) if path[:n] not in known), path)
            for path, x in self._leaves.items()
            if np.ndim(x) and jax.numpy.issubdtype(x.dtype, np.floating)
            if not any(path[: len(home)] == home for home in homes)
        ]
        return [format_path(x) for x in dict.fromkeys(left)]


def _address(keys: Any) -> Address:
    return tuple(map(str, keys))


def _addressed(tree: Tree) -> Iterator[tuple[Address, Any]]:
    return ((_address(keys), x) for keys, x in _keyed(tree) if x is not None)


def _restore(folder: Path) -> Tree:
    """The tree in NumPy arrays, whichever devices wrote it. Several items are a dict by name."""
    if importlib.util.find_spec("orbax") is None:
        raise PortError("This needs Orbax. Install it: pip install orbax-checkpoint.")
    import orbax.checkpoint as ocp

    def read(item: Path) -> Tree:
        with ocp.PyTreeCheckpointer() as reader:
            layout = reader.metadata(item).item_metadata.tree
            on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
            return reader.restore(item, restore_args=on_host)

    folder = folder.absolute()
    try:
        if (folder / _MARK).exists():
            return read(folder)
        steps = ocp.step.standard_name_format().find_all(folder) if folder.is_dir() else ()
        latest = max(steps, key=lambda x: x.step, default=None)
        step = folder if latest is None else Path(latest.path)
        marks = [*step.glob(_MARK), *sorted(step.glob(f"*/{_MARK}"))]
        items = {x.parent.name: read(x.parent) for x in marks if _is_step(step)}
    except MemoryError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise PortError(f"Orbax cannot read {folder}: {cause}") from error
    if not items:
        inside = sorted(x.name for x in folder.glob("*") if x.is_dir())
        raise PortError(
            f"Expected an Orbax checkpoint or a folder of numbered steps, but {folder} is neither."
            + (f" Name one of its folders: {describe_all(inside)}." if inside else "")
        )
    return next(iter(items.values())) if len(items) == 1 else items


def _is_step(folder: Path) -> bool:
    """Whether Orbax wrote `folder` in one save. Its subfolders are otherwise separate ones."""
    return (folder / "_CHECKPOINT_METADATA").exists()
