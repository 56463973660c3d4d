"""Runs whose loaders have workers, each in a process group of its own that gets a signal.

python signalled_runs.py FOLDER CASE...

For each case it prints the name, how `fit` ended, and the saved steps, as JSON.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import agnostic as ag
from agnostic.train import _signals
from learner_run import At

FORK = multiprocessing.get_context("fork")
BATCH = np.ones((2, 1), "float32")


def fit(folder, data, *callbacks, **options):
    def loss(w, batch, ctx):
        return ag.array_namespace(w).mean((batch - w) ** 2)

    learner = ag.train.Learner(loss, np.zeros(1, "float32"), ag.optim.SGD(0.1), directory=folder)
    return learner.fit(data, callbacks=callbacks, renderer="silent", **options).status


def loader(batches=40, workers=2, **options):
    from torch.utils.data import DataLoader

    rows = np.ones((2 * batches, 1), "float32")
    return DataLoader(rows, 2, num_workers=workers, **options)


def kill_workers(number):
    """Returns when they have died, so that SIGCHLD arrives in the caller's code."""
    workers = [x.pid for x in multiprocessing.active_children()]
    for pid in workers:
        os.kill(pid, number)
    for pid in workers:
        # A process shows as a zombie once its first thread ends, but SIGCHLD waits for its last.
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)


def signal_group(number=signal.SIGTERM):
    """From another process, as a scheduler does. PyTorch's workers tell that from their parent."""
    if not (child := os.fork()):
        signal.signal(number, signal.SIG_IGN)
        os.killpg(0, number)
        os._exit(0)
    os.waitpid(child, 0)


def in_a_step(folder):
    return fit(folder, loader(), At(5, lambda run: (signal_group(), kill_workers(9))))


def ctrl_c(folder):
    return fit(folder, loader(), At(5, lambda run: signal_group(signal.SIGINT)))


def persistent(folder):
    data = loader(4, persistent_workers=True)
    status = fit(folder, data, At(6, lambda run: signal_group()), epochs=3)
    kill_workers(9)
    return status


def workers_first(folder):
    return fit(folder, loader(), At(5, lambda run: (kill_workers(9), signal_group())))


def workers_only(folder):
    return fit(folder, loader(), At(5, lambda run: kill_workers(9)))


def in_validation(folder):
    def valid(epoch):
        for number, batch in enumerate(loader()):
            if number == 3:
                signal_group()
                kill_workers(9)
            yield batch

    return fit(folder, [BATCH] * 5, valid=valid)


def work(number):
    if number == 6:
        os.killpg(0, signal.SIGTERM)
    return BATCH


def pooled(epoch):
    with FORK.Pool(2) as pool:
        for number in range(9):
            yield pool.apply(work, [number])


def pool(folder):
    return fit(folder, pooled)


def pool_in_validation(folder):
    return fit(folder, [BATCH] * 5, valid=pooled)


def pool_in_a_callback(folder):
    class Score(ag.train.Callback):
        def on_epoch(self, run):
            list(pooled(0))

    return fit(folder, [BATCH] * 5, Score(), epochs=2)


def to_another_thread(folder):
    """The system may hand a signal to any thread, and the main one then sleeps on."""

    def data(epoch):
        yield from [BATCH] * 6
        threading.Timer(0.1, signal.raise_signal, [signal.SIGTERM]).start()
        threading.Event().wait()

    return fit(folder, data)


def young_children(folder):
    """Each is told to end as soon as it exists."""

    def fork(run):
        for _ in range(5):
            (child := FORK.Process(target=time.sleep, args=(30,))).start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM

    return fit(folder, [BATCH] * 5, At(2, fork))


def orphan(folder):
    """A run is killed and its worker lives on. The folder must be free."""

    def die(run):
        if not os.fork():
            started.set()
            time.sleep(60)
        started.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    started = FORK.Event()
    if not (child := os.fork()):
        fit(folder, [BATCH] * 5, At(2, die))
    os.waitpid(child, 0)
    assert (folder / ".agnostic.lock").exists()
    return fit(folder, [BATCH] * 5, resume=True)


def run(name, folder):
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(60)
    try:
        outcome = globals()[name](folder)
    except BaseException as error:
        outcome = f"{type(error).__name__}: {error}"
    print(json.dumps([name, outcome, ag.snapshot.Repository(folder).steps()]), flush=True)


def main(folder, *names):
    multiprocessing.set_start_method("fork")
    _signals._PATIENCE = _signals._CALLBACK_PATIENCE = 0.4
    # Everything is imported once for all cases, which each install the loader's SIGCHLD handler.
    fit(None, list(loader(1, workers=0)) if "in_a_step" in names else [BATCH])
    for name in names:
        if not (child := os.fork()):
            run(name, Path(folder, name))
            os._exit(0)
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
