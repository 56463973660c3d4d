"""``agnostic port diff``, which needs no framework."""

import argparse
from pathlib import Path
from typing import Any

from agnostic.cli._terminal import say
from agnostic.errors import PortError


def register(commands: Any) -> None:
    parser = commands.add_parser("port", help="find where a ported model trains differently")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    diff = actions.add_parser("diff", help="compare two recordings; exit with 1 if they diverge")
    diff.add_argument(
        "a", metavar="A", help="the recording of the original, as a Recorder wrote it"
    )
    diff.add_argument("b", metavar="B", help="the recording of the port")
    diff.add_argument(
        "--name",
        action="append",
        type=_renaming,
        metavar="IN_A=IN_B",
        help="which layers of A are which of B, by prefix or with *; may be repeated",
    )
    diff.add_argument(
        "--tolerance",
        type=float,
        help="relative error that rounding may leave in a layer's output (default: 1e-5, and "
        "more in half precision)",
    )
    diff.add_argument(
        "--html", metavar="FILE", help="write a page with the error by layer and step"
    )
    diff.set_defaults(run=_diff)


def _renaming(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected IN_A=IN_B, such as fc=Dense_0, not {text!r}")
    return ours, theirs


def _diff(args: argparse.Namespace) -> int:
    from agnostic.port import diff

    page = args.html and Path(args.html).expanduser()
    recordings = [Path(x).expanduser() for x in (args.a, args.b)]
    if page and page.exists() and any(x.exists() and page.samefile(x) for x in recordings):
        raise PortError(f"--html would overwrite the recording {args.html!r}. Name another file.")
    found = diff(args.a, args.b, names=dict(args.name or ()), tolerance=args.tolerance)
    for line in str(found).split("\n"):
        say(line)
    if page:
        found.write_page(page)
        say(f"Wrote {args.html}.")
    return int(found.first is not None)
