import gc
import weakref

import pytest

import iterstate as its

from ..support import (
    assert_exact,
    read,
    restored,
    state_after,
)


def test_a_buffer_frees_what_has_left_it():
    alive = weakref.WeakSet()

    class Element:
        def __init__(self, _):
            alive.add(self)

    iterator = iter(its.range(10**4).map(Element).shuffle(buffer=500).prefetch(4))
    old = iterator.state_dict(), next(iterator), iterator._snapshot()
    iterator.skip(5000)
    assert len(alive) < 1600
    del old
    gc.collect()
    assert len(alive) < 520


def test_a_large_buffer_gives_one_order_in_blocks_and_one_at_a_time():
    shuffled = its.range(9000).shuffle(buffer=1500)
    whole, blocks = read(shuffled), shuffled.batch(100).prefetch(3)
    rest = restored(blocks, state_after(blocks, 20))
    assert [x for batch in rest for x in batch.tolist()] == whole[2000:]


@pytest.mark.parametrize("save", ["contents", "replay"])
def test_a_buffer_larger_than_the_data_resumes(save):
    assert assert_exact(lambda: its.range(12).shuffle(buffer=1000, save=save)) == 12


@pytest.mark.parametrize(
    "before",
    [its.range(60), its.range(60).shuffle(), its.range(60).shuffle(buffer=3).map(abs)],
)
def test_a_buffer_may_be_added(before):
    def make(pipeline):
        return pipeline.random_map(lambda x, rng: x).batch(2, collate=list)

    present, state = make(before.shuffle(buffer=20)), state_after(make(before), 5)
    with pytest.raises(its.MismatchError, match='allow={"stages"}'):
        restored(present, state)
    with pytest.warns(UserWarning, match="shuffle, was added"):
        iterator = restored(present, state, allow={"stages"})
    head = [next(iterator)]
    rest = [x for batch in (*head, *restored(present, iterator.state_dict())) for x in batch]
    unshuffled = list(before.iterate(0))[10:]
    assert sorted(rest) == sorted(unshuffled) and rest != unshuffled
