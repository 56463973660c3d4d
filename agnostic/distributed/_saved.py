"""The saved state of the distributed optimizers. Its format is permanent."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from agnostic._internal import check_version
from agnostic.backend._internal import describe_array
from agnostic.errors import AgnosticError, SnapshotError
from agnostic.tree._internal import Tree

FORMAT, VERSION = "agnostic.distributed", 1


def written(optimizer: Tree) -> Tree:
    """The state around that of the rule. A subclass adds one section of its own."""
    return {"format": FORMAT, "version": VERSION, "optimizer": optimizer}


def check_state(state: Tree, owner: str, section: str | None) -> None:
    """Refuse what `written` did not give for this kind of optimizer."""
    if not isinstance(state, Mapping) or str(state.get("format")) != FORMAT:
        raise SnapshotError(
            f"Expected what {owner}.state_dict() gave, but got "
            f"{describe_array(state)} that is not that. The state of a plain optimizer goes "
            "to base_optimizer.load_state_dict."
        )
    check_version("This state", state.get("version"), VERSION, SnapshotError)
    wanted = {"format", "version", "optimizer", section or "optimizer"}
    if set(state) != wanted:
        raise SnapshotError(
            f"The state of a {owner} holds {sorted(wanted)}, but this one holds "
            f"{sorted(map(str, state))}. Load it into the kind of optimizer that saved it."
        )


@contextmanager
def reading(section: str | None) -> Iterator[None]:
    """Report a section that holds the wrong things as damaged."""
    try:
        yield
    except AgnosticError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise SnapshotError(
            f"The {section!r} part of this state is damaged ({error!r}). Load an earlier one."
        ) from error
