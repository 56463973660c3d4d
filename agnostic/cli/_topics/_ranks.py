"""``agnostic topics fit`` on the ranks other than 0, which help to train and write nothing."""

import argparse
import warnings
from pathlib import Path

from agnostic.cli._topics import _folder
from agnostic.cli._topics._folder import Record
from agnostic.cli._topics._inputs import for_model, read_data
from agnostic.cli._topics._settings import model_of
from agnostic.distributed import Communicator
from agnostic.distributed._internal import raise_together, together
from agnostic.vae._internal import split


def lead(world: Communicator, args: argparse.Namespace, record: Record) -> None:
    """Tell the other ranks what to fit, and wait until they have read it."""
    if world.world_size > 1:
        world.broadcast([record.paths, record.settings, args.resume, args.held_out])
        raise_together(world, None)


def follow(world: Communicator, args: argparse.Namespace, folder: Path) -> bool:
    """Take part in each fit of rank 0. Returns whether they were finished."""
    raise_together(world, None)  # rank 0 has checked the folder, and read the data
    paths, settings, resume, held_out = world.broadcast()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # rank 0 shows the same ones
        with together(world):
            data = read_data(paths, settings)
        counts, batch = for_model(data, len(data) > 1), settings["batch"]
        model = model_of(settings, compile=not args.no_compile, renderer="silent")
        model.fit(counts, batch=batch, directory=folder / _folder.CHECKPOINTS, resume=resume)
        if model.status_ == "finished" and held_out:
            parts = split(counts, batch, model.likelihood)
            model.fit(parts.training, batch=parts.training_batch)
    return model.status_ == "finished"
