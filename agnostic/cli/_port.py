"""``agnostic port export``, and ``agnostic port diff``, which needs no framework."""

import argparse
import importlib
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from agnostic.cli._terminal import say
from agnostic.errors import PortError


def register(commands: Any) -> None:
    parser = commands.add_parser("port", help="export a model, or find where a port differs")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    _register_export(actions)
    _register_diff(actions)


def _register_export(actions: Any) -> None:
    export = actions.add_parser("export", help="save a Hugging Face model for any backend")
    export.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    export.add_argument("--out", required=True, metavar="FILE", help="for ag.port.load_model")
    export.add_argument(
        "--class",
        dest="kind",
        metavar="NAME",
        help="a class of transformers, such as AutoModel (default: the one that the config names)",
    )
    export.add_argument(
        "--input",
        action="append",
        type=_input,
        metavar="NAME[=SHAPE]",
        help="an input, with an example's shape such as 2,3,224,224 if the config does not give "
        "it; repeat it for each (default: what the model's tokenizer or processor gives)",
    )
    export.add_argument(
        "--dtype",
        default="float32",
        choices=("float32", "bfloat16", "float16", "float64"),
        help="that of the weights (default: float32, whatever they were saved in)",
    )
    export.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    export.set_defaults(run=_export)


def _register_diff(actions: Any) -> None:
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


def _input(text: str) -> tuple[str, tuple[int, ...] | None]:
    found = re.fullmatch(r"(\w+)(?:=([1-9]\d{0,8}(?:,[1-9]\d{0,8})*))?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"expected one such as input_ids=2,16, not {text!r}")
    return found[1], tuple(map(int, found[2].split(","))) if found[2] else None


def _export(args: argparse.Namespace) -> int:
    out, source = (Path(os.path.realpath(os.path.expanduser(x))) for x in (args.out, args.model))
    if out.is_dir():
        raise PortError(f"--out must name a file, but {args.out!r} is a folder.")
    # There it would replace, or be taken for, the weights that it is made from.
    if out.parent == source and re.match(r"(pytorch_)?model[.-]|.*\.json$", out.name):
        raise PortError(f"{args.out!r} is a name that the model's folder needs. Name another file.")
    if out.exists() and not args.overwrite:
        raise PortError(f"{args.out!r} exists. Pass --overwrite to replace it.")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise PortError("This needs PyTorch and transformers 5: pip install torch transformers.")
    # By name, as backends are loaded: the core itself imports no adapter.
    adapter = importlib.import_module("agnostic_torch._checkpoints._examples")
    model, title = adapter.export_pretrained(
        args.model, args.kind, args.dtype, dict(args.input or ())
    )
    model.save(out)
    say(f"Wrote {args.out}: {title} in {args.dtype}, {out.stat().st_size / 1e6:,.1f} MB.")
    return 0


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
