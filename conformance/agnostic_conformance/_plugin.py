"""The pytest plugin. pytest loads it in every project, so it imports nothing until it is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from agnostic.backend import Backend
    from agnostic_conformance._runner import CaseRun


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("agnostic").addoption
    add(
        "--agnostic-backend",
        action="append",
        metavar="NAME",
        help="a backend for the `backend` fixture, which must run; repeatable (default: all)",
    )
    add("--agnostic-device", metavar="D", help="the device for `conformance_case`")
    add("--agnostic-quick", action="store_true", help="only the quick cases in `conformance_case`")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # The parameters go to private fixtures, which leaves a project's own `backend` alone.
    if "_agnostic_backend" in metafunc.fixturenames:
        from agnostic.backend._internal import known_backends

        names = metafunc.config.getoption("agnostic_backend") or known_backends()
        metafunc.parametrize("_agnostic_backend", list(dict.fromkeys(names)))
    if "_agnostic_run" in metafunc.fixturenames:
        from agnostic_conformance._runner import select

        runs = select(quick=metafunc.config.getoption("agnostic_quick"))
        metafunc.parametrize("_agnostic_run", runs, ids=str)


@pytest.fixture
def backend(_agnostic_backend: str, pytestconfig: pytest.Config) -> Backend:
    """Each of agnostic's backends. One that cannot run is skipped, or fails if it was named."""
    from agnostic import get_backend
    from agnostic.backend._internal import why_unavailable

    if reason := why_unavailable(_agnostic_backend):
        if pytestconfig.getoption("agnostic_backend"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    return get_backend(_agnostic_backend)


@pytest.fixture
def conformance_case(
    _agnostic_run: CaseRun, pytestconfig: pytest.Config
) -> Callable[[str | Backend], None]:
    """Each run of the conformance suite, as a function that checks it on a backend."""

    def check(backend: str | Backend) -> None:
        from agnostic import get_backend

        result = _agnostic_run.on(get_backend(backend), pytestconfig.getoption("agnostic_device"))
        if result.status == "skipped":
            pytest.skip(result.message)
        if result.status == "failed":
            pytest.fail(f"{result}\n{result.traceback}".rstrip(), pytrace=False)

    return check
