"""The cost of saving and restoring."""

import itertools
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import iterstate as its

from .harness import ON_REQUEST, corpus, entry, scratch_folder, stored, timed
from .peers import grain_lines, infinibatch_lines, parse


def named(iterators):
    return {f"p{i}": iterator for i, iterator in enumerate(iterators)}


def durably(path, write):
    with open(path, "wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


class Ours:
    def save(self, folder, iterators):
        saver = its.Saver(folder, named(iterators))
        saver.save(1, wait=False)
        return saver.wait

    def restore(self, folder, iterators):
        its.Saver(folder, named(iterators)).restore()


class TensorFlow:
    def save(self, folder, iterators):
        import tensorflow as tf

        tf.train.Checkpoint(**named(iterators)).write(f"{folder}/c")

    def restore(self, folder, iterators):
        import tensorflow as tf

        tf.train.Checkpoint(**named(iterators)).read(f"{folder}/c")


class Pickled:
    def __init__(self, get, put):
        self.get, self.put = get, put

    def save(self, folder, iterators):
        durably(f"{folder}/c", partial(pickle.dump, [getattr(it, self.get)() for it in iterators]))

    def restore(self, folder, iterators):
        for iterator, state in zip(
            iterators, pickle.loads(Path(folder, "c").read_bytes()), strict=True
        ):
            getattr(iterator, self.put)(state)


def measure(keeper, build, position):
    """Save after `position` elements; a restore is timed up to the first element of each."""

    def resume():
        iterators = build()
        keeper.restore(folder, iterators)
        return list(map(next, iterators))

    first = build()
    with scratch_folder() as folder:  # The first save in a process pays for imports.
        (keeper.save(folder, first[:1]) or int)()
    for iterator in first:
        sum(1 for _ in itertools.islice(iterator, position))
    with scratch_folder() as folder:
        held_up, wait = timed(lambda: keeper.save(folder, first))
        save = held_up + timed(wait or int)[0]
        wanted = list(map(next, first))
        restore, found = timed(resume)
        assert found == wanted
        return {
            "held up, ms": held_up,
            "save, ms": save,
            "restore, ms": restore,
            "bytes": stored(folder),
        }


# hundred: 100 small pipelines, each with a buffer and a prefetch, in one checkpoint


def hundred(count=100):
    pipelines = (its.range(100).shuffle(buffer=10, seed=i).prefetch(10) for i in range(count))
    return list(map(iter, pipelines))


entry("hundred", "iterstate")(partial(measure, Ours(), hundred, 10))


RESTORE = """
import gc, itertools, sys, tempfile, time
import iterstate as its
assert its.__file__.startswith(sys.argv[1])
def build():
    pipelines = (its.range(100).shuffle(buffer=10, seed=i).prefetch(10) for i in range(100))
    return {f"p{i}": iter(pipeline) for i, pipeline in enumerate(pipelines)}
def resume():
    gc.collect()
    start = time.process_time()
    its.Saver(folder, iterators := build()).restore()
    found = list(map(next, iterators.values()))
    seconds = time.process_time() - start
    assert found == wanted
    for iterator in iterators.values():
        iterator.close()
    return seconds
with tempfile.TemporaryDirectory() as folder:
    for iterator in (first := build()).values():
        list(itertools.islice(iterator, 10))
    its.Saver(folder, first).save(1)
    wanted = list(map(next, first.values()))
    print(1000 * min(resume() for _ in range(15)))
"""


def restore_with(folder):
    """Each release has a process of its own, which imports the package from its working folder."""
    folder = os.path.realpath(folder)
    command = [sys.executable, "-c", RESTORE, folder]
    return {"restore, CPU ms": float(subprocess.check_output(command, cwd=folder))}


entry("cpu hundred", "iterstate")(partial(restore_with, os.path.dirname(its.__path__[0])))
if baseline := os.environ.get("ITERSTATE_BASELINE"):
    entry("cpu hundred", "baseline")(partial(restore_with, baseline))
ON_REQUEST.add("cpu hundred")


@entry("hundred", "tf.data")
def _():
    import tensorflow as tf

    options = tf.data.Options()
    options.experimental_symbolic_checkpoint = True  # It leaves out what is prefetched.

    def build():
        pipelines = (tf.data.Dataset.range(100).shuffle(10, i, False) for i in range(100))
        return [iter(pipeline.prefetch(10).with_options(options)) for pipeline in pipelines]

    return measure(TensorFlow(), build, 10)


@entry("hundred", "grain")
def _():
    """It shuffles all 100, since Grain's window shuffle takes 3 ms an element in a window of 10."""
    import grain

    def one(seed):
        shuffled = grain.MapDataset.range(100).shuffle(seed)
        return iter(shuffled.to_iter_dataset(grain.ReadOptions(1, 10)))

    return measure(Pickled("get_state", "set_state"), lambda: list(map(one, range(100))), 10)


# buffer: JSON Lines through a buffer of 100,000, saved after 50,000

for save in ("contents", "replay"):

    @entry("buffer", f"iterstate, {save}")
    def _(save=save):
        pipeline = its.read_jsonl(corpus()).shuffle(buffer=100_000, save=save)
        return measure(Ours(), lambda: [iter(pipeline)], 50_000)


@entry("buffer", "tf.data")
def _():
    import tensorflow as tf

    lines = tf.data.TextLineDataset(corpus()).shuffle(100_000, 1, False)
    return measure(TensorFlow(), lambda: [iter(lines)], 50_000)


@entry("buffer", "grain")
def _():
    from grain import experimental as gx

    lines = gx.WindowShuffleIterDataset(grain_lines(corpus()), window_size=100_000, seed=1)
    rows = lines.map(parse)
    return measure(Pickled("get_state", "set_state"), lambda: [iter(rows)], 50_000)


@entry("buffer", "infinibatch")
def _():
    from infinibatch.iterators import BufferedShuffleIterator, MapIterator

    def build():
        lines = BufferedShuffleIterator(infinibatch_lines([corpus()]), 100_000, 1)
        return [MapIterator(lines, parse)]

    return measure(Pickled("getstate", "setstate"), build, 50_000)


# model: 1 GiB of float32 weights, saved durably


def save_model(ours):
    import torch

    weights = {str(i): torch.randn(4096, 1024) for i in range(64)}

    def once():
        with scratch_folder() as folder:
            if ours:
                return timed(lambda: its.Saver(folder, {"model": weights}).save(1))[0]
            return timed(lambda: durably(f"{folder}/c", partial(torch.save, weights)))[0]

    return {"save, ms": min(once() for _ in range(3))}


entry("model", "iterstate")(partial(save_model, True))
entry("model", "torch.save and fsync")(partial(save_model, False))


# stall: how long a background save of those weights holds training up, from the second save on


def stall(library, sharded=False, device="cpu"):
    import torch

    from iterstate.integrations.torch import Sharded

    weights = {str(i): torch.randn(4096, 1024, device=device) for i in range(64)}
    copy = torch.Tensor.copy_
    kept = [torch.zeros(4096, 1024, pin_memory=device == "cuda") for _ in weights]
    item = Sharded(torch.nn.ParameterDict(weights)) if sharded else weights
    if library == "numpy":
        item = weights = {name: weight.numpy() for name, weight in weights.items()}
        copy, kept = np.copyto, [buffer.numpy() for buffer in kept]
    stalls, copies = [], []
    with scratch_folder() as folder, its.Saver(folder, {"model": item}, keep=1) as saver:
        for step in range(4):
            copies.append(timed(lambda: list(map(copy, kept, weights.values())))[0])
            stalls.append(timed(partial(saver.save, step, wait=False))[0])
            saver.wait()
    return {"first, ms": stalls[0], "held up, ms": min(stalls[1:]), "copy, ms": min(copies[1:])}


entry("stall", "iterstate, torch")(partial(stall, "torch"))
entry("stall", "iterstate, NumPy")(partial(stall, "numpy"))
entry("stall", "iterstate, Sharded")(partial(stall, "torch", sharded=True))
entry("gpu stall", "iterstate, torch")(partial(stall, "torch", device="cuda"))
entry("gpu stall", "iterstate, Sharded")(partial(stall, "torch", sharded=True, device="cuda"))
ON_REQUEST.add("gpu stall")
