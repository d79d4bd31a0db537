"""Pipelines with one stage that is far slower than the others, for `iterstate profile`."""

import hashlib
import time

import iterstate as its

DATA = bytes(8 << 20)


def quick(x):
    return x


def sleep(x):
    time.sleep(0.01)
    return x


def spin(x):
    for _ in range(400_000):
        pass
    return x


def digest(x):
    hashlib.sha512(DATA).digest()  # It releases the GIL.
    return x


def numbers():
    return its.range(10_000).map(quick).repeat()


def lane(fn):
    return lambda _: numbers().map(fn).map(quick)


class Slow(its.Stage):
    def read(self, n):
        return list(map(spin, self.upstream.read(n)))


def waiting_map():
    return numbers().map(sleep).map(quick).batch(2)


def python_map():
    return its.range(10_000).map(spin).shuffle().batch(2).prefetch(2)


def native_map():
    return its.Loader(numbers().map(digest).filter(lambda x: x % 3))


def filter_():
    return iter(numbers().filter(spin).shuffle(buffer=4))


def mix_source():
    sources = {"web": numbers().map(quick), "code": numbers().map(sleep)}
    return its.mix(sources).batch(4).prefetch(2)


def map_on_threads():
    return numbers().map(quick, workers=2).map(spin, workers=2).batch(2)


def map_in_processes():
    return numbers().map(sleep, workers=2, executor="process").map(quick).batch(2)


def lanes_on_threads():
    return its.lanes(lane(spin), 4, workers=2).batch(2)


def lanes_in_processes():
    return its.lanes(lane(digest), 2, workers=1, executor="process").batch(2)


def inside_a_hosted_interleave():
    opened = numbers().interleave(lambda _: its.range(9).map(sleep), cycle=2)
    return opened.prefetch(4, executor="process")


def collate():
    return numbers().batch(4, collate=sleep).prefetch(2)


def own_stage():
    return numbers().apply(Slow).batch(2)


def seeded():
    return numbers().map(sleep, global_seed=0)


def empty():
    return its.range(0).map(quick)


def failing():
    return its.range(3).map(lambda x: 1 / (2 - x))


def stuck():
    return numbers().filter(lambda x: sleep(False))


def odd_names():
    return its.mix({"é\x1b[2J": its.range(9).map(sleep)})
