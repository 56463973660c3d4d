"""Nothing that the library offers is left without a case."""

import inspect
from unittest import mock

import array_api_strict

import agnostic as ag
from agnostic.distributed._codecs import CODECS
from agnostic.nn._internal import TWINS
from agnostic.optim._wrappers._wrapper import Nest
from agnostic.vae._decoders import DECODERS
from agnostic_conformance._areas import _schedules, _wrappers, all_cases, cases_of
from agnostic_conformance._compare import first_difference, trace_of

NAMES = {case.name for case in all_cases()}
# Complex numbers, other libraries' arrays, and functions newer than the standard of 2024.
NOT_COVERED = {"imag", "from_dlpack", "unique_all", "broadcast_shapes", "isin"}


def offered(module, base):
    """Those that have a case of their own name in another area are left out."""
    others = [*cases_of("adaptive"), *cases_of("preconditioned")]
    elsewhere = {case.name.partition("/")[2].replace("-", "").lower() for case in others}
    classes = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, base)]
    return [x for x in classes if x.__name__.lower() not in elsewhere]


def accepts(rule, like):
    try:
        rule(like=like)
    except (ag.OptimError, TypeError):
        return False
    return True


def test_every_rule_in_every_convention():
    rules = [x for x in offered(ag.optim, ag.optim.Rule) if not issubclass(x, Nest)]
    wanted = {
        f"rules/{rule.__name__}-{like}"
        for rule in set(rules) - {ag.optim.Rule, ag.optim.ElementwiseRule}
        for like in ("usual", "torch", "optax", "keras")
        if like == "usual" or accepts(rule, like)
    }
    assert wanted == {case.name for case in cases_of("rules")}


def test_every_wrapper():
    rules = [x.compute.args[0] for x in _wrappers.CASES if hasattr(x.compute, "args")]
    coded = {ag.optim.Quantized, ag.optim.BFloat16State}
    assert set(offered(ag.optim, Nest)) - set(map(type, rules)) == coded
    assert {f"quantized/{bits}-bits" for bits in (16, 8, 4)} <= NAMES


def test_every_schedule():
    tabled = set(map(type, (_schedules._schedules(None) | _schedules._wsd()).values()))
    left = set(offered(ag.optim.schedules, ag.optim.Schedule)) - tabled - {ag.optim.Schedule}
    assert left == {ag.optim.schedules.ReduceOnPlateau}
    assert "schedules/plateau" in NAMES


def test_every_likelihood_and_trainer():
    trainers = [name for name in ag.vae.__all__ if name.startswith("train_")]
    assert {f"vae/{name}" for name in [*DECODERS, *trainers, "level_llik"]} <= NAMES


def test_every_method_of_compression():
    assert {f"distributed/{method}" for method in CODECS} <= NAMES


def test_every_neural_network_function():
    class Watched:
        def __getattr__(self, name):
            called.add(name)
            return getattr(ag.nn, name)

    called = set()
    *cases, initial = (case.given for case in cases_of("nn"))
    for given in cases:
        for name, call in given["calls"].items():
            call(Watched(), *given["inputs"][name], *given["fixed"][name])
    assert called == set(ag.nn.__all__) - {"init"}
    assert set(initial["names"]) == set(ag.nn.init.__all__) - {"calculate_gain"}


def test_every_neural_network_primitive_is_reached_and_its_twin_has_the_same_trace(monkeypatch):
    cases = {case.name: case for case in cases_of("nn")}
    given = cases["nn/twins"].given
    for name in TWINS:
        declined = mock.Mock(return_value=NotImplemented)
        monkeypatch.setattr(ag.get_backend("numpy"), "primitives", {name: declined})
        given["calls"][name](ag.nn, *given["inputs"][name], *given["fixed"][name])
        assert declined.called, name
    for mode in ("", "-eager"):
        parts = [trace_of(cases[f"nn/{x}{mode}"]).steps for x in ("primitives", "recurrent")]
        joined = [a | b for a, b in zip(*parts, strict=True)]
        assert first_difference(trace_of(cases["nn/twins"]).steps, joined, 1e-10) is None


def test_every_function_of_the_standard():
    class Watched:
        def __getattr__(self, name):
            called.add(name)
            return getattr(array_api_strict, name)

    called = set()
    for case in cases_of("namespace"):
        for name, call in case.given["calls"].items():
            call(Watched(), *map(array_api_strict.asarray, case.given["inputs"][name]))
    functions = {
        name
        for name, x in inspect.getmembers(array_api_strict, inspect.isfunction)
        if not name.startswith("_") and "array_api_strict" not in name
    }
    assert functions - called == NOT_COVERED
