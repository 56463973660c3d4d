"""Time and extra memory to move two published models with their optimizers' state."""

import gc
import sys
import threading
import time
import warnings
from pathlib import Path

import jax
import keras
import psutil
import torch
from timing import print_table, verdict

import agnostic as ag
import agnostic_jax
import agnostic_tensorflow
import agnostic_torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from port import pretrained


def measured(work):
    """What `work` returns, its seconds, and the peak of resident memory while it ran."""
    process, done, peaks = psutil.Process(), threading.Event(), []

    def watch():
        while not done.wait(0.002):
            peaks.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return result, seconds, max([*peaks, process.memory_info().rss])


def stepped(model, optimizer):
    """Give the optimizer its state."""
    for p in model.parameters():
        p.grad = torch.ones_like(p)
    optimizer.step()


def resnet():
    source = pretrained.torch_resnet()
    optimizer = torch.optim.SGD(source.parameters(), 1e-4, momentum=0.9)
    stepped(source, optimizer)
    (target, names), sgd = pretrained.keras_resnet(64), keras.optimizers.SGD(1e-4, momentum=0.9)
    sgd.build(target.trainable_variables)
    return (
        lambda: agnostic_torch.export_run(source, optimizer),
        lambda run: agnostic_tensorflow.import_run(run, target, sgd, names=names),
    )


def gpt2():
    source, optimizer, scheduler = pretrained.torch_gpt2()
    stepped(source, optimizer)
    scheduler.step()
    module, tx = pretrained.FlaxGPT2(), pretrained.gpt2_optimizer()
    shapes = jax.eval_shape(module.init, jax.random.key(0), pretrained.tokens(0))["params"]
    trees = shapes, jax.eval_shape(tx.init, shapes)
    params, state = jax.block_until_ready(
        jax.tree.map(lambda x: jax.numpy.ones(x.shape, x.dtype), trees)
    )
    options = {"tx": tx, "names": pretrained.GPT2_NAMES, "donate": True}
    return (
        lambda: agnostic_torch.export_run(source, optimizer, scheduler, pretrained.GPT2_ROLES),
        lambda run: jax.block_until_ready(agnostic_jax.import_run(run, params, state, **options)),
    )


def row(label, export, load):
    gc.collect()
    before = psutil.Process().memory_info().rss
    run, exporting, first = measured(export)
    _, importing, second = measured(lambda: load(run))
    size = sum(getattr(x, "nbytes", 0) for x in ag.tree.leaves(run))
    times = f"{exporting:.2f} s", f"{importing:.2f} s", verdict(exporting + importing, 10)
    return [label, f"{size / 1e6:.0f} MB", *times, verdict((max(first, second) - before) / size, 2)]


def main():
    warnings.filterwarnings("ignore", "The port may behave differently")
    print_table(
        ["Move", "Run", "Export", "Import", "Seconds in all", "Extra memory / run"],
        [
            row("ResNet-18, PyTorch to Keras", *resnet()),
            row("DistilGPT2, PyTorch to Flax", *gpt2()),
        ],
    )


if __name__ == "__main__":
    main()
