import pytest

import iterstate as its

from ..support import take

KNOWN = its.range(128).shuffle().batch(2, collate=tuple).prefetch(2)
UNKNOWN = its.range(128).shuffle().filter(lambda _: True).batch(2, collate=tuple)
both = pytest.mark.parametrize("pipeline", [KNOWN, UNKNOWN])


def twin(loader, pipeline):
    other = its.Loader(pipeline)
    other.load_state_dict(loader.state_dict())
    return other


@both
def test_a_restore_in_the_third_epoch_gives_its_rest_and_the_next(pipeline):
    epochs = [list(pipeline.iterate(epoch)) for epoch in range(4)]
    assert len(set(map(tuple, epochs))) == 4
    loader = its.Loader(pipeline)
    assert [list(loader), list(loader), take(loader, 9)] == [*epochs[:2], epochs[2][:9]]
    loader = twin(loader, pipeline)
    assert (loader.epoch, loader.position) == (2, 9)
    assert [list(loader), list(loader)] == [epochs[2][9:], epochs[3]]


@both
def test_no_epoch_is_lost_or_repeated_by_a_save_at_its_end(pipeline):
    loader = its.Loader(pipeline)
    for _ in loader:
        on_last = twin(loader, pipeline)
    for other in (on_last, twin(loader, pipeline)):
        assert (other.epoch, other.position) == (1, 0)
        assert list(other) == list(pipeline.iterate(1))


@both
def test_a_restore_finishes_its_epoch_and_then_gives_whole_ones(pipeline):
    loader = its.Loader(pipeline)
    take(loader, 61)
    loader = twin(loader, pipeline)
    assert [len(list(loader)) for _ in range(3)] == [3, 64, 64]


@pytest.mark.parametrize("size", [1, 5, 50])
def test_an_epoch_ends_rightly_after_a_new_batch_size(size):
    loader = its.Loader(its.range(20).batch(3, collate=list))
    seen = take(loader, 3)
    for _ in range(2):
        loader = twin(loader, its.range(20).batch(size, collate=list))
    for batch in loader:
        seen.append(batch)
        assert loader.epoch == (batch[-1] == 19)
    assert [x for batch in seen for x in batch] == list(range(20))


def test_iter_has_no_side_effects_and_set_epoch_moves():
    loader = its.Loader(KNOWN)
    take(loader, 3)
    state, early = loader.state_dict(), iter(loader)
    loader.set_epoch(0)
    assert loader.state_dict() == state
    loader.set_epoch(5)
    assert list(early) == list(KNOWN.iterate(5))
    assert (list(early), loader.epoch, len(loader)) == ([], 6, 64)
    assert "epoch 6" in repr(loader)


def test_only_an_unknown_length_looks_ahead_and_an_error_there_waits_its_turn():
    calls = []
    next(iter(its.Loader(its.range(5).map(calls.append))))
    assert calls == [0]
    with its.Loader(its.range(3).filter(lambda x: 1 / (2 - x))) as loader:
        assert take(loader, 2) == [0, 1]
        with pytest.raises(ZeroDivisionError):
            next(iter(loader))
        assert (bool(loader), loader.epoch, loader.position) == (True, 0, 2)


@both
def test_a_restore_into_a_running_loader_drops_what_it_had_looked_at(pipeline):
    loader = its.Loader(pipeline)
    take(loader, 3)
    state = loader.state_dict()
    take(loader, 5)
    loader.load_state_dict(state)
    assert list(loader) == list(pipeline)[3:]


def test_an_interrupt_while_looking_ahead_loses_nothing():
    interrupts = [KeyboardInterrupt]

    def keep(x):
        if x == 2 and interrupts:
            raise interrupts.pop()
        return True

    loader, seen = its.Loader(its.range(4).filter(keep)), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(loader)
    assert seen + list(loader) == [0, 1, 2, 3]


def test_an_empty_epoch_counts():
    loader = its.Loader(its.range(0))
    assert (list(loader), loader.epoch) == ([], 1)
