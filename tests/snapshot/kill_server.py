"""Forks saving processes, kills them, and checks what they leave. It imports no framework.

Usage: python kill_server.py FOLDER random COUNT | python kill_server.py FOLDER each
"""

import itertools
import os
import random
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np

from agnostic import snapshot as sn

FILE_CALLS = {"open", "chmod", "flock", "seek", "write", "flush", "fsync", "replace", "unlink"}


def state(step):
    return {"step": step, "w": [np.full(size, step, "int32") for size in (3, 150_000, 40_000)]}


def save_steps(folder, steps, report, background):
    repository = sn.Repository(folder, keep_last=1)
    for step in steps:
        repository.save(step, state(step), background=background)
        sn.save(folder / "single", state(step))
        repository.wait()
        os.write(report, b"%d " % step)


def run_child(work, after_fork=lambda child: None):
    """Whether the child was killed, and the steps that it reported as finished."""
    read, write = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            work(write)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(write)
    after_fork(child)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), status
    with open(read, "rb") as pipe:
        return status != 0, [int(step) for step in pipe.read().split()]


def check(folder, finished):
    """The latest step, which must be whole and no earlier than the last finished one."""
    step, tree = sn.Repository(folder).load_latest()
    assert tree["step"] == step
    for found in (tree, sn.load(folder / "single")):
        assert found["step"] >= finished, f"step {finished} was lost"
        pairs = zip(found["w"], state(found["step"])["w"], strict=True)
        assert all(np.array_equal(a, b) for a, b in pairs)
    return step


def leftovers(folder):
    return len(list(folder.glob(".*.tmp")))


def kill_at_random(folder, count):
    chance, latest, finished, mid_write = random.Random(0), 0, 0, 0

    def kill(child):
        time.sleep(chance.uniform(0, 0.04))
        os.kill(child, signal.SIGKILL)

    for turn in range(count):
        steps, background = itertools.count(latest + 1), turn % 2 == 1
        killed, reported = run_child(
            lambda pipe, a=steps, b=background: save_steps(folder, a, pipe, b), kill
        )
        assert killed
        finished = max([finished, *reported])
        latest = check(folder, finished)
        mid_write += leftovers(folder) > 0
    return count, mid_write, latest


def kill_before_each_file_call(folder):
    finished = mid_write = 0
    for doomed in itertools.count():

        def work(pipe, doomed=doomed):
            calls = itertools.count()

            def watch(frame, event, function):
                if event == "c_call" and function.__name__ in FILE_CALLS and next(calls) == doomed:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.setprofile(watch)
            save_steps(folder, [2 * doomed + 1], pipe, background=False)

        killed, reported = run_child(work)
        check(folder, max([finished, *reported]))
        mid_write += leftovers(folder) > 0
        finished = 2 * doomed + 2
        run_child(lambda pipe, step=finished: save_steps(folder, [step], pipe, background=False))
        if not killed:
            return doomed, mid_write, finished


def main(folder, how, count=None):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork")  # NumPy's idle BLAS threads
    run_child(lambda pipe: save_steps(folder, [0], pipe, background=False))
    kills, mid_write, latest = (
        kill_at_random(folder, int(count))
        if how == "random"
        else kill_before_each_file_call(folder)
    )
    run_child(lambda pipe: save_steps(folder, [latest + 1], pipe, background=False))
    assert sorted(os.listdir(folder)) == ["single", f"step-{latest + 1:08d}.safetensors"]
    print(kills, "kills,", mid_write, "left a temporary file,", latest, "steps")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
