"""Running the command in this process, in a new folder."""

import pytest

from agnostic.cli import main
from cli.kit import Outcome, planted, write_table


@pytest.fixture
def agnostic(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder that holds ``counts.csv``."""
    monkeypatch.chdir(tmp_path)
    write_table("counts.csv", planted())

    def run(*args):
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def topics(agnostic):
    """Runs an action of ``agnostic topics`` that must succeed."""

    def run(*args):
        outcome = agnostic("topics", *args)
        assert outcome.status == 0, outcome.err
        return outcome

    return run


@pytest.fixture
def refused(agnostic):
    """Runs an action that must be refused in one line, and gives that line."""

    def run(*args):
        status, out, err = agnostic("topics", *args)
        assert (status, out) == (2, "")
        assert len(err.splitlines()) == 1, err
        return err.strip()

    return run
