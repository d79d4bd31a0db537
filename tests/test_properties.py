"""The promises, over random nested compositions of all stages."""

import json
import logging

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import iterstate as its
from iterstate.testing.strategies import _zipped

from .compositions import build, bump, model, recipes
from .support import read, restored, take

# A random composition may put a shard inside an interleave, which is rightly warned of.
pytestmark = pytest.mark.filterwarnings("ignore:.*draws alike on all ranks")

strides = st.lists(st.integers(0, 9), min_size=1, max_size=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    logging.disable(logging.WARNING)
    yield tmp_path_factory.mktemp("sources")
    logging.disable(logging.NOTSET)


@given(recipes, st.integers(0, 4))
def test_output_equals_the_model(folder, recipe, speed):
    expected = model(recipe)
    assume(expected is not None)
    assert read(build(recipe, folder, speed)) == expected


@pytest.mark.slow
@given(recipes, st.integers(1, 5))
def test_speed_settings_change_neither_stream_nor_length_nor_state(folder, recipe, speed):
    def trace(pipeline):
        with pipeline.iterate(1) as iterator:
            return pipeline._recipe.length, [(x, iterator.state_dict()) for x in iterator]

    length, elements = trace(build(recipe, folder))
    assert trace(build(recipe, folder, speed)) == (length, elements)
    assert length in (None, len(elements))


@pytest.mark.slow
@given(recipes, strides, st.integers(0, 5))
def test_any_chain_of_restores_is_exact(folder, recipe, counts, speed):
    whole, seen = read(build(recipe, folder)), []
    iterator = build(recipe, folder, speed).iterate()
    for hop, count in enumerate(counts):
        block = take(iterator, count)
        seen += json.loads(json.dumps(block))
        for element in block:
            bump(element)
        text = json.dumps(iterator.state_dict())
        iterator = restored(build(recipe, folder, (speed + hop) % 6), json.loads(text))
    assert seen + list(iterator) == whole


@pytest.mark.slow
@given(recipes, strides, st.integers(0, 5))
def test_reads_of_any_sizes_give_the_same_stream(folder, recipe, sizes, speed):
    """Reads of any sizes give the same elements, and leave a state that gives the rest."""
    whole, seen = read(build(recipe, folder)), []
    state = None
    for size in sizes:
        with build(recipe, folder, speed).batch(size + 1, collate=list).iterate() as iterator:
            if state:
                iterator.load_state_dict(state)
            seen += [element for block in take(iterator, 2) for element in block]
            state = iterator.state_dict()
    rest = restored(build(recipe, folder).batch(1, collate=list), state)
    assert seen + [element for (element,) in rest] == whole


@pytest.mark.slow
@given(recipes, strides, st.integers(0, 5))
def test_skipping_equals_reading(folder, recipe, counts, speed):
    whole, iterator = read(build(recipe, folder)), build(recipe, folder, speed).iterate()
    for hop, count in enumerate(counts):
        start = iterator.position
        assert iterator.skip(count) == len(whole[start : start + count])
        assert take(iterator, hop % 2) == whole[start + count : start + count + hop % 2]
    assert (
        list(restored(build(recipe, folder), iterator.state_dict())) == whole[iterator.position :]
    )


@pytest.mark.slow
@given(recipes, strides)
def test_a_snapshot_never_changes(folder, recipe, counts):
    """The saver encodes it later, on another thread, while the iterator goes on."""
    iterator, pairs = build(recipe, folder).iterate(), []
    for count in counts:
        list(map(bump, take(iterator, count)))
        pairs.append((iterator._snapshot(), iterator.state_dict()))
    list(map(bump, iterator))
    assert [iterator._state_at(mark) for mark, _ in pairs] == [state for _, state in pairs]


@pytest.mark.slow
@given(recipes, st.sets(st.integers(0, 40), max_size=5), st.integers(0, 5))
def test_interrupts_lose_nothing(folder, recipe, moments, speed):
    calls = iter(range(10**6))

    def interrupt(x):
        bump(x)
        if next(calls) in moments:
            raise KeyboardInterrupt
        return x

    iterator, seen = (
        build(recipe, folder, speed).map(interrupt).batch(3, collate=list).iterate(),
        [],
    )
    for _ in range(len(moments) + 1):
        try:
            for block in iterator:
                seen += block
        except KeyboardInterrupt:
            pass
    assert seen == list(map(bump, read(build(recipe, folder))))


@pytest.mark.soak
@pytest.mark.slow
@given(recipes, strides, st.integers(0, 5))
def test_a_loader_gives_each_epoch_whole_through_restores(folder, recipe, counts, speed):
    expected = [x for epoch in range(3) for x in build(recipe, folder).iterate(epoch)]
    loader, seen = its.Loader(build(recipe, folder, speed)), []
    for count in counts:
        if loader.epoch < 3:
            seen += take(loader, count)
        state, loader = loader.state_dict(), its.Loader(build(recipe, folder, speed))
        loader.load_state_dict(state)
    for _ in range(loader.epoch, 3):
        seen += [*iter(loader)]
    assert seen == expected


def keeping_the_index(inner):
    small = st.integers(0, 4)
    return st.one_of(
        st.builds(its.concat, inner, inner),
        st.builds(_zipped, inner, inner),
        st.builds(its.Pipeline.take, inner, st.integers(0, 20)),
        st.builds(its.Pipeline.skip, inner, small),
        st.builds(its.Pipeline.repeat, inner, small),
        st.builds(lambda p, i: p.repeat().take(7 * i), inner, small),
        st.builds(lambda p, i, more: p.shard(i, i + 1 + more), inner, small, small),
        inner.map(lambda p: p.enumerate()),
        inner.map(lambda p: p.shuffle(reshuffle=True)),
        inner.map(lambda p: p.random_map(lambda x, rng: (x, rng.random()))),
    )


@settings(max_examples=300)
@given(st.recursive(st.builds(its.range, st.integers(0, 30)), keeping_the_index, max_leaves=6))
def test_a_full_shuffle_fetches_the_elements_that_reading_gives(pipeline):
    assert sorted(read(pipeline.enumerate().shuffle())) == list(enumerate(read(pipeline)))
