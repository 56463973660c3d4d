"""Recompute the stored traces, and show what would change. Only --write changes anything.

    python tests/conformance/regenerate.py [--write] [AREA ...]

A trace comes from the NumPy backend, eagerly and in the case's widest dtype, and is stored only if
its oracle agrees.
"""

import argparse
import importlib
import sys
from pathlib import Path

import agnostic as ag
from agnostic_conformance import _compare
from agnostic_conformance._areas import AREAS, cases_of
from agnostic_conformance._compare import first_difference, on_host
from agnostic_conformance._runner import CaseRun

ROUNDING = 1e-11
"""A trace is stored to 12 digits, and a change below this is none."""


def oracle_of(case):
    area, _, name = case.name.partition("/")
    return importlib.import_module(f"conformance.oracles.{area}").oracle(name)


def disagreement(case, steps):
    """Where `steps` first differ from what the oracle of `case` says, if anywhere."""
    oracle = oracle_of(case)
    expected = [on_host(step) for step in oracle.compute(**case.given)]
    return first_difference(expected, steps, oracle.tolerance if case.tolerance else 0)


def recomputed(case):
    oracle = oracle_of(case)
    run = CaseRun(case, oracle.dtype or case.dtypes[-1], case.modes[0])
    source = f"NumPy backend, {run.dtype}; checked against {oracle.source}"
    return _compare.Trace(run.results(ag.get_backend("numpy"), "cpu"), case.tolerance, source)


def change(old, new):
    if old is None:
        return "new"
    if difference := first_difference(old.steps, new.steps, min(ROUNDING, new.tolerance)):
        return f"values changed: {difference}"
    if old.tolerance != new.tolerance:
        return f"tolerance changed from {old.tolerance} to {new.tolerance}"
    return None


def regenerate(area, write):
    """Whether the file of `area` is up to date afterwards."""
    file = _compare.FOLDER / f"{area}.json"
    stored, traces, refused = _compare.read(file), {}, False
    for case in cases_of(area):
        new, old = recomputed(case), stored.get(case.name)
        if difference := disagreement(case, new.steps):
            print(f"{case.name}: REFUSED, its oracle disagrees: {difference}")
            refused = True
        elif what := change(old, new):
            print(f"{case.name}: {what}")
        else:
            new = old
        traces[case.name] = new
    for name in sorted(stored.keys() - traces.keys()):
        print(f"{name}: removed")
    same = stored.keys() == traces.keys() and all(traces[x] is stored[x] for x in stored)
    if write and not refused and not same:
        _compare.write(file, traces)
        print(f"Wrote {file.name}.")
    return not refused and (same or write)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"of: {', '.join(AREAS)}")
    parser.add_argument("--write", action="store_true", help="store the changes")
    args = parser.parse_args(argv)
    if unknown := set(args.areas) - set(AREAS):
        parser.error(f"unknown area {min(unknown)!r}; choose from: {', '.join(AREAS)}")
    outcomes = [regenerate(area, args.write) for area in args.areas or AREAS]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])  # the tests' root, as under pytest
    sys.exit(main())
