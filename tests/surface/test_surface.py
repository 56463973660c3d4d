"""The public names, signatures and flags are those of the listings beside this file."""

import pytest

import agnostic as ag
from agnostic.cli import _snapshot
from support import BACKENDS
from surface import listing

LEFT_OUT = {f"agnostic_{name}" for name in ("torch", "jax", "tensorflow") if name not in BACKENDS}


def changes(name):
    return listing.changes(listing.committed(name), list(listing.LISTINGS[name]()))


@pytest.mark.parametrize("name", [name for name in listing.LISTINGS if name not in LEFT_OUT])
def test_the_surface_is_as_listed(name):
    if found := changes(name):
        advice = "If that is meant, run `python tests/surface/listing.py` and commit the result."
        pytest.fail(f"{name}.txt is out of date.\n{found}\n{advice}", pytrace=False)


def test_no_listing_outlives_its_package():
    assert {file.stem for file in listing.HERE.glob("*.txt")} <= listing.LISTINGS.keys()


def removed_name(patch):
    patch.setattr(ag.random, "__all__", [x for x in ag.random.__all__ if x != "permutation"])
    return "agnostic", "agnostic.random.permutation(key, n)", None


def changed_default(patch):
    patch.setitem(ag.convert.__kwdefaults__, "donate", True)
    line = "agnostic.convert(tree, backend, *, dtype=None, device=None, donate={})"
    return "agnostic", line.format(False), line.format(True)


def lost_setter(patch):
    patch.setattr(ag.optim.Optimizer, "lr", property(ag.optim.Optimizer.lr.fget))
    return "agnostic", "agnostic.optim.Optimizer.lr: settable", "agnostic.optim.Optimizer.lr"


def leaked_method(patch):
    patch.setattr(ag.optim.Rule, "parts", ag.optim.Rule._parts, raising=False)
    return "agnostic", None, "agnostic.optim.Rule.parts()"


def new_flag(patch):
    def register(commands, real=_snapshot.register):
        real(commands)
        commands.choices["snapshot"].add_argument("--fast", action="store_true")

    patch.setattr(_snapshot, "register", register)
    return "commands", None, "agnostic snapshot --fast"


@pytest.mark.parametrize(
    "plant", [removed_name, changed_default, lost_setter, leaked_method, new_flag]
)
def test_a_planted_change_is_named(plant, monkeypatch):
    with monkeypatch.context() as patch:
        name, gone, new = plant(patch)
        changed = list(listing.LISTINGS[name]())
    expected = [f"{listing.REMOVED}:\n    {gone}"] * bool(gone)
    expected += [f"{listing.ADDED}:\n    {new}"] * bool(new)
    assert listing.changes(list(listing.LISTINGS[name]()), changed) == "\n".join(expected)
