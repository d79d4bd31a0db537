"""How time and memory grow with the work. Each figure is the large case over the small one."""

import gc
import itertools
import queue
import random
import resource
import threading
import timeit
import tracemalloc
from functools import partial

import iterstate as its

from .checkpoints import Ours, hundred, measure
from .harness import corpus, entry, scratch_folder, timed


def drain(elements):
    return sum(1 for _ in elements)


def peak(action):
    gc.collect()  # It empties Python's free lists, whose reuse would not be counted.
    tracemalloc.start()
    action()
    found = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return found


def growth(case, small):
    """Ten small runs take turns with one large one. The best of a few small ones would be too
    quick, as it fits into a quiet moment and between two garbage collections.
    """
    case(small)
    sizes = [small] * 5 + [10 * small] + [small] * 5
    times = dict.fromkeys(sizes, 0)
    for size in sizes * 3:
        times[size] += timed(partial(case, size))[0]
    return {
        "time": times[10 * small] / (times[small] / 10),
        "memory": peak(partial(case, 10 * small)) / peak(partial(case, small)),
    }


def buffered(size, count=200_000):
    return its.read_jsonl(corpus(count)).shuffle(buffer=size)


@entry("scaling", "10 times the records")
def _():
    corpus(20_000), corpus()
    return growth(lambda count: drain(buffered(5000, count).batch(64)), 20_000)


@entry("scaling", "10 times the pipelines")
def _():
    return growth(lambda count: measure(Ours(), lambda: hundred(count), 10), 100)


def bare_threads(count):
    """The threads and reads of the case above in plain Python, with nothing saved."""
    done = threading.Event()

    def feed(out, seed):
        rng, held = random.Random(seed), list(range(9))
        for element in range(9, 100):
            held.append(element)
            out.put(held.pop(rng.randrange(10)))
            if done.is_set():
                return

    running = []
    for reads in (11, 1):  # The pipelines that are saved, and those that are restored.
        for seed in range(count):
            out = queue.Queue(10)
            thread = threading.Thread(target=feed, args=(out, seed))
            thread.start()
            running.append((out, thread))
            for _ in range(reads):
                out.get()
    done.set()
    for out, thread in running:
        if out.full():
            out.get()
        thread.join()


entry("scaling", "10 times the threads, in plain Python")(partial(growth, bare_threads, 100))


@entry("scaling", "10 times the buffer")
def _():
    return growth(lambda size: measure(Ours(), lambda: [iter(buffered(size))], size // 2), 10_000)


@entry("scaling", "a snapshot, at 1,000 times the buffer")
def _():
    def cost(size):
        iterator = iter(buffered(size))
        next(iterator)
        (stage,) = [n.stage for n in iterator._runner.node.walk() if n.recipe.kind == "shuffle"]
        return min(timeit.repeat(stage.save, number=10_000))

    return {"time": cost(100_000) / cost(100)}


@entry("scaling", "10 million elements, against the first million")
def _():
    batches = iter(its.range(10**7).map(str).shuffle(buffer=10_000).batch(100).prefetch(2))
    drain(itertools.islice(batches, 10**4))
    early = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    drain(batches)
    return {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / early}


@entry("scaling", "a buffer of JSON lines, against a list of as many records")
def _():
    alone = peak(lambda: list(its.read_jsonl(corpus()).take(50_000)))
    return {"memory": peak(lambda: drain(buffered(50_000).batch(64).prefetch(4))) / alone}


@entry("scaling", "saving and restoring an array of 4.5 GiB, against its size")
def _():
    import numpy as np

    weights = np.random.default_rng(0).integers(0, 2**63, 9 << 26)
    model, total = {"w": weights}, weights.sum()
    with scratch_folder() as folder:
        saver = its.Saver(folder, {"model": model})
        extra = peak(lambda: saver.save(1))
        weights.fill(0)
        extra = max(extra, peak(saver.restore))
    assert model["w"].sum() == total
    return {"memory": extra / weights.nbytes}
