"""Functions that draw from generators other than the one that `random_map` passes in."""

import functools
import json
import random
import threading
import time

import numpy as np
import pytest

import iterstate as its

from ..support import ROOT, read, restored

R = its.range(40)
STREAM = R.filter(lambda _: True)


def noisy(x):
    return x + random.random()


class Noisy:
    def __init__(self, rng=None):
        self.rng = rng or np.random.default_rng(0)

    def __call__(self, x):
        return x + self.rng.random()

    def __getitem__(self, x):
        return self(x)

    def __len__(self):
        return 40


class Lazy:
    def __call__(self, x):
        vars(self).setdefault("rng", random.Random())
        return x + self.rng.random()


def train(folder, pipeline, until, before=None, **items):
    random.seed(0), np.random.seed(0)
    loader, seen = its.Loader(pipeline), []
    saver = its.Saver(folder, {"data": loader, "seen": seen, **items})
    saver.restore()
    if before:
        before(loader)
    for _, batch in saver.loop(loader, until=until):
        seen.append((np.ravel(batch).tolist(), random.random(), np.random.normal()))
    return seen


@pytest.mark.parametrize("stop", [1, 9, 10])
@pytest.mark.parametrize("peek", [None, lambda loader: next(iter(loader))])
def test_a_loader_that_looks_ahead_resumes_with_the_same_draws(tmp_path, stop, peek):
    pipeline = STREAM.map(noisy).batch(4, collate=lambda b: np.array(b) * np.random.rand())
    train(tmp_path / "a", pipeline, stop, peek)
    train(tmp_path / "a", pipeline, stop, peek)  # This one makes no step.
    assert train(tmp_path / "a", pipeline, 14, peek) == train(tmp_path / "b", pipeline, 14, peek)


AHEAD = {
    "prefetch": R.map(noisy).batch(4).prefetch(2),
    "flip": R.map(lambda x: -x if np.random.rand() < 0.5 else x).prefetch(2),
    "skipping": R.map(noisy, on_error="skip").prefetch(2),
    "random_map": R.random_map(lambda x, rng: noisy(x)).prefetch(2),
    "collate": R.batch(4, collate=lambda b: np.array(b) * np.random.beta(1, 1)).prefetch(2),
    "filter": R.filter(lambda _: random.random() < 0.5).prefetch(2),
    "data set": its.from_sequence(Noisy(np.random)).prefetch(2),
    "threads": R.map(noisy, workers=2),
    "processes": R.map(lambda x: x + random.random(), workers=1, executor="process"),
    "lists": R.map(lambda xs: [noisy(x) for x in xs], batch_size=4),
    "cache": R.map(noisy).cache(),
    "replay": R.map(noisy).shuffle(buffer=4, save="replay"),
    "own": R.map(Noisy(), workers=2),
}


@pytest.mark.slow_except("prefetch")
@pytest.mark.parametrize("pipeline", AHEAD.values(), ids=AHEAD)
def test_draws_that_are_made_ahead_are_refused(pipeline):
    random.seed(0), np.random.seed(0)
    with pytest.raises(ValueError, match=r"draws from .*global_seed"):
        read(pipeline)


def test_a_function_is_not_blamed_for_the_draws_of_another_thread():
    def slow(x):
        time.sleep(0.001)
        return x

    def draw():
        while not done.wait(0.0001):
            random.random(), np.random.rand()

    done = threading.Event()
    (thread := threading.Thread(target=draw)).start()
    try:
        for pipeline in R.map(slow).prefetch(2), R.map(slow, workers=2):
            assert read(pipeline) == read(R)
    finally:
        done.set()
        thread.join()


@pytest.mark.slow
def test_a_function_that_seeds_for_each_input_is_accepted():
    rng = random.Random()
    for pipeline in (
        R.map(lambda x: random.seed(x) or random.random()).cache(),
        R.map(lambda x: rng.seed(x) or rng.random()),
    ):
        iterator = iter(pipeline)
        iterator.skip(3), next(iterator), next(iterator), next(iterator)
        assert list(restored(pipeline, iterator.state_dict())) == list(iterator)


OWN = {
    "callable": Noisy,
    "partial": lambda: functools.partial(lambda x, g: x + g.random(), g=random.Random(0)),
    "method": lambda: Noisy().__getitem__,
    "lazy": Lazy,
}


@pytest.mark.slow
@pytest.mark.soak_except("callable", "lazy")
@pytest.mark.parametrize("make", OWN.values(), ids=OWN)
def test_a_generator_of_its_own_is_refused_and_global_seed_seeds_it(tmp_path, make):
    with pytest.raises(Exception, match=r"draws from fn.*global_seed"):
        train(tmp_path, R.map(make()).batch(4), 5)
    first = iter(R.map(make(), global_seed=0))
    head = [next(first) for _ in range(5)]
    rest = list(restored(R.map(make(), global_seed=0), first.state_dict()))
    assert rest == list(first) and head + rest == read(R.map(make(), global_seed=0))
    assert len({round(x % 1, 9) for x in head + rest}) == 40


@pytest.mark.slow
def test_a_generator_that_is_an_item_is_accepted_unless_the_loader_looks_ahead(tmp_path):
    def run(folder, until, source=R):
        rng = np.random.default_rng(0)
        return train(tmp_path / folder, source.map(Noisy(rng)).batch(4), until, rng=rng)

    run("a", 3)
    assert run("a", 8) == run("b", 8)
    with pytest.raises(Exception, match="draws from fn.rng"):
        run("c", 3, STREAM)


def test_draws_after_a_restore_are_taken_back_and_a_seed_holds(tmp_path):
    torch = pytest.importorskip("torch")

    def run(until, between):
        saver = its.Saver(tmp_path, {"data": (loader := its.Loader(R))})
        saver.restore(1 if until > 1 else None)
        between()
        return (
            [draw() for _ in saver.loop(loader, until=until)]
            if until == 1
            else first(saver, loader)
        )

    def first(saver, loader):
        for _ in saver.loop(loader):
            return draw()

    def draw(n=1):
        return (
            [random.gauss() for _ in range(n)][-1],
            np.random.randn(n)[0],
            torch.randn(n)[0].item(),
        )

    def seed(word=0):
        random.seed(word), np.random.seed(word), torch.manual_seed(word)

    run(1, seed)
    expected = draw()
    for count in 1, 3, 70_000:
        assert run(2, functools.partial(draw, count)) == expected
    for word in 0, 1:
        seed(word)
        expected = draw()
        assert run(2, functools.partial(seed, word)) == expected


@pytest.mark.filterwarnings("ignore:restored although")
def test_old_states_of_refused_programs_open_after_the_upgrade_step():
    states = json.loads((ROOT / "fixtures/format-2/upgrades/draws/states.json").read_text())
    r = its.range(20)
    seeded = r.map(noisy, global_seed=0)
    for name in "prefetch", "workers":
        assert [int(x) for x in restored(r.map(noisy), states[name])] == read(r)[5:]
        assert list(restored(seeded, states[name], allow={"stages"})) == read(seeded)[5:]
    mixed = r.batch(2, collate=lambda b: noisy(b[0]))
    assert [int(x) for x in restored(mixed, states["collate"])] == [10, 12, 14, 16, 18]
    # One more random stage gives the shuffle another order, so that pass starts again.
    rest = restored(seeded.shuffle().batch(2), states["shuffled"], allow={"stages"})
    assert sorted(int(x) for batch in rest for x in batch) == read(r)
