"""``agnostic topics transform``, ``score`` and ``report``, which use a fitted model."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from agnostic.cli._terminal import counted, say
from agnostic.cli._topics import _folder
from agnostic.cli._topics._folder import Record
from agnostic.cli._topics._inputs import Data, first_of, for_model, named_paths, read_data
from agnostic.cli._topics._results import Results, labels_of, likelihoods_of
from agnostic.cli._topics._settings import Settings, given_settings
from agnostic.cli._topics._tables import proportions_csv
from agnostic.errors import DataError
from agnostic.vae import TopicModel


class _Loaded(NamedTuple):
    model: TopicModel
    data: Data
    settings: Settings
    record: Record | None

    @property
    def counts(self) -> Any:
        return for_model(self.data, self.model.modalities_ is not None)


def transform(args: argparse.Namespace) -> int:
    out = None if args.out in (None, "-") else _checked_output(args.out, args.overwrite)
    loaded = _load(args, out)
    proportions = loaded.model.transform(loaded.counts, batch=args.batch)
    lines = proportions_csv(first_of(loaded.data).rows, proportions)
    if out is not None:
        _folder.write_text(out, lines)
        say(f"Wrote the proportions of {counted(len(proportions), 'row')} to {out}")
    elif sys.stdout.isatty():
        for line in lines:
            say(line.removesuffix("\n"))
    else:  # the bytes of the file, whatever the locale's encoding
        sys.stdout.buffer.writelines(line.encode() for line in lines)
        sys.stdout.buffer.flush()
    return 0


def score(args: argparse.Namespace) -> int:
    loaded = _load(args, None)
    say(f"{loaded.model.score(loaded.counts, batch=args.batch):.6f}")
    return 0


def report(args: argparse.Namespace) -> int:
    file = _model_file(args)
    # A run's own page is there to be made again. Any other file may be someone's work.
    own = (
        args.out is None and file.name == _folder.MODEL and file.with_name(_folder.RECORD).exists()
    )
    out = _checked_output(args.out or str(file.with_name(_folder.REPORT)), own or args.overwrite)
    loaded = _load(args, out)
    settings = loaded.settings
    labels = labels_of(first_of(loaded.data), settings.get("label"), settings.get("batch"))
    results = Results(loaded.model, loaded.data, args.batch)
    _folder.write_text(out, [results.page(labels, loaded.record)])
    say(f"Wrote {out}")
    return 0


def _checked_output(path: str, overwrite: bool) -> Path:
    out = Path(path).expanduser()
    if out.is_dir():
        raise DataError(f"--out {path!r} is a folder. Name a file.")
    if os.path.lexists(out) and not overwrite:
        raise DataError(f"{path!r} exists. Replace it (--overwrite), or choose another --out.")
    _folder.check_writable(out.parent)
    return out


def _model_file(args: argparse.Namespace) -> Path:
    path = Path(args.model).expanduser()
    file = path / _folder.MODEL if path.is_dir() else path
    if not file.exists():
        stopped = (path / _folder.RECORD).exists()
        remedy = "Finish the run with fit --resume" if stopped else "Give the folder of a fit"
        raise DataError(f"There is no model at {str(file)!r}. {remedy}.")
    return file


def _load(args: argparse.Namespace, out: Path | None) -> _Loaded:
    file = _model_file(args)
    model = TopicModel.load(file, args.backend or "numpy", device=args.device)
    record = _folder.read_record(file.parent) if file.name == _folder.MODEL else None
    names = model.modalities_ or ["data"]
    if record is not None and len(record.paths) == len(names):
        names = model.modalities_ or list(record.paths)
    else:
        record = None
    if args.data:
        paths = named_paths(args.data, names)
    elif record is not None and list(record.paths) == names:
        paths = record.paths
    else:
        raise DataError(f"Name the DATA: no {_folder.RECORD} beside the model says what it was.")
    # The run's own files are read as they were for the fit. Others may be of any format.
    absolute = {name: os.path.abspath(path) for name, path in paths.items()}
    inherited = record.settings if record is not None and absolute == record.paths else {}
    settings = inherited | given_settings(args, names)
    model.set_params(fractions=model.fractions or bool(args.fractions))
    settings["fractions"] = model.fractions
    settings["likelihood"] = dict(zip(names, likelihoods_of(model), strict=True))
    if out is not None:
        _folder.check_not_input(out, [*paths.values(), settings.get("obs"), str(file)])
    return _Loaded(model, read_data(paths, settings), settings, record)
