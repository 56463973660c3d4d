"""A job in which one rank's data raises. All ranks save the step, raise, and can resume.

python failing_ranks.py FOLDER
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag


def batches(epoch, fail_at=None):
    for number in range(5):
        yield np.full((4, 1), number, "float32")
        if number == fail_at:
            raise OSError("the share is gone")


def fit(folder, data=batches, valid=batches):
    def loss(w, batch, ctx):
        return ag.array_namespace(w).mean((batch - w) ** 2)

    learner = ag.train.Learner(loss, np.zeros(3, "float32"), ag.optim.Adam(0.1), directory=folder)
    return learner.fit(data, 2, valid=valid, resume=folder is not None, renderer="silent")


def main(top):
    world, unbroken = ag.distributed.connect(), fit(None)
    for rank in range(world.world_size):
        for where, number, saved in [("data", 3, 3), ("valid", 1, 5), ("valid", 4, 5)]:
            folder = Path(top, f"{rank}-{where}-{number}")
            own = {where: partial(batches, fail_at=number)} if world.rank == rank else {}
            with pytest.raises((OSError, ag.BackendError), match="share is gone"):
                fit(folder, **own)
            world.barrier()
            assert ag.snapshot.Repository(folder).steps() == [saved]
            assert fit(folder).history == unbroken.history


if __name__ == "__main__":
    main(sys.argv[1])
