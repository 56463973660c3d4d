"""``agnostic snapshot show``, ``diff`` and ``verify``, which need no framework."""

import argparse
from collections.abc import Sequence
from typing import Any

from agnostic.cli._terminal import counted, say
from agnostic.errors import SnapshotError
from agnostic.snapshot import Repository
from agnostic.snapshot._internal import (
    NOTE_KEY,
    Container,
    DamagedError,
    Inspected,
    Note,
    Stored,
    describe_node,
    differences,
    resolve,
)

_WIDEST_COLUMN = 60


def register(commands: Any) -> None:
    parser = commands.add_parser("snapshot", help="show, compare and check snapshot files")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    show = actions.add_parser("show", help="list the leaves of a file, or the steps of a folder")
    show.add_argument(
        "path", metavar="PATH", help="a snapshot, a safetensors file or a repository's folder"
    )
    show.set_defaults(run=_show)

    diff = actions.add_parser("diff", help="compare two files; exit with 1 if they differ")
    diff.add_argument("first", metavar="A", help="a snapshot or a safetensors file")
    diff.add_argument("second", metavar="B", help="the file to compare it with")
    diff.add_argument(
        "--tolerance", type=float, default=0.0, help="absolute difference to ignore (default: 0)"
    )
    diff.set_defaults(run=_diff)

    verify = actions.add_parser("verify", help="check every byte; exit with 1 on damage")
    verify.add_argument("paths", nargs="+", metavar="PATH", help="a file or a repository's folder")
    verify.set_defaults(run=_verify)


def _show(args: argparse.Namespace) -> int:
    if resolve(args.path).is_dir():
        _print_columns([(f"step {step}", _describe_step(x)) for step, x in _steps(args.path)])
        return 0
    with Inspected(args.path) as file:
        say(f"{args.path}: {_summary(file)}")
        rows, first_paths = [], dict[Stored, str]()
        for path, node in file.nodes.items():
            if isinstance(node, Stored) and first_paths.setdefault(node, path) != path:
                rows.append((path, f"{node}, tied to {first_paths[node]}"))
            elif isinstance(node, Stored) and node.layout:
                rows.append((path, f"{node}, in {counted(len(node.layout), 'block')}"))
            elif not (isinstance(node, Container) and node.size):
                rows.append((path, describe_node(node)))
        if file.reader.header.version is None:  # these go by their own names
            rows = [(name, str(stored)) for name, stored in file.reader.tensors.items()]
    _print_columns(rows)
    return 0


def _diff(args: argparse.Namespace) -> int:
    if not args.tolerance >= 0:
        raise SnapshotError(f"--tolerance must be 0 or more, not {args.tolerance}.")
    with Inspected(args.first) as first, Inspected(args.second) as second:
        rows = list(differences(first, second, args.tolerance))
    _print_columns(rows)
    within = f" beyond {args.tolerance:g}" if args.tolerance else ""
    say(f"{counted(len(rows), 'difference')}{within}." if rows else f"No differences{within}.")
    return 1 if rows else 0


def _verify(args: argparse.Namespace) -> int:
    paths: list[str] = []
    for path in args.paths:
        paths += [x for _, x in _steps(path)] if resolve(path).is_dir() else [path]
    status = 0
    for path in paths:
        try:
            with Inspected(path) as file:
                faults = [f"{path}: {fault}" for fault in file.faults()]
                verdict = "readable" if file.reader.header.version is None else "intact"
                summary = f"{path}: {verdict}; {_summary(file)}"
        except SnapshotError as error:
            say(str(error), error=True)
            status = max(status, 1 if isinstance(error, DamagedError) else 2)
            continue
        for line in faults or [summary]:
            say(line, error=bool(faults))
        status = max(status, 1 if faults else 0)
    return status


def _steps(folder: str) -> list[tuple[int, str]]:
    repository = Repository(folder)
    steps = [(step, str(repository.path(step))) for step in repository.steps()]
    if not steps:
        raise SnapshotError(f"The folder {folder} holds no steps of a repository. Name a file.")
    return steps


def _describe_step(path: str) -> str:
    try:
        with Inspected(path) as file:
            return _summary(file)
    except SnapshotError as error:
        return str(error)


def _summary(file: Inspected) -> str:
    header, tensors = file.reader.header, file.reader.tensors
    contents = f"{counted(len(tensors), 'tensor')}, {counted(file.reader.size, 'byte')}"
    if header.version is None:
        return f"ordinary safetensors without checksums, {contents}"
    if shards := {x[0] for stored in tensors.values() for x in (stored.layout or {}).values()}:
        apart = sum(x.entry.end for x in tensors.values() if x.layout)
        contents += f" and {apart:,} in {counted(len(shards), 'shard file')}"
    note = Note.parse(header.metadata.get(NOTE_KEY, ""))
    metrics = [f", {name} {value:.6g}" for name, value in note.metrics.items()] if note else []
    return f"snapshot format {header.version}, {contents}{''.join(metrics)}"


def _print_columns(rows: Sequence[tuple[str, str]]) -> None:
    rows = [(path or "(root)", text) for path, text in rows]
    width = min(_WIDEST_COLUMN, max((len(path) for path, _ in rows), default=0))
    for path, text in rows:
        say(f"{path:{width}}  {text}")
