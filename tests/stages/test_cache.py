import shutil

import numpy as np
import pytest

import iterstate as its

from ..compositions import Delay
from ..support import assert_exact, flip, plain, python, read, restored, spawn, state_after


@pytest.fixture
def calls():
    return []


@pytest.fixture
def make(tmp_path, calls):
    def make(n=500, path=tmp_path / "cache", seed=0, **options):
        source = its.range(n).map(lambda x: calls.append(x) or [x])
        return source.shuffle(buffer=3, seed=seed).cache(path, **options)

    return make


@pytest.mark.parametrize("memory", [True, False])
def test_the_first_epoch_is_computed_once(make, calls, memory):
    pipeline = make(path=None) if memory else make()
    first = read(pipeline.map(lambda x: x.pop()))
    assert [x for (x,) in pipeline.repeat(2).iterate(3)] == first * 2
    assert sorted(calls) == sorted(first) == list(range(500))


def test_filling_goes_on_from_what_is_there(make, calls):
    for count in (5, 5, 200, 70):
        head = read(make(), count)
    assert read(make())[:70] == head
    assert calls == list(range(500))


def test_deleting_it_changes_nothing(make, tmp_path):
    whole, state = read(make(path=None)), state_after(make(), 123)
    iterator = restored(make(), state)
    shutil.rmtree(tmp_path / "cache")
    assert list(iterator) == whole[123:]
    assert read(make()) == whole
    assert_exact(make, every=50)


def test_a_damaged_piece_is_computed_again(make, tmp_path, caplog):
    whole = read(make())
    for piece in sorted(tmp_path.rglob("*.piece"))[::2]:
        flip(piece)
    assert read(make()) == whole
    assert "checksum" in caplog.text


def test_a_cache_that_cannot_be_written_only_costs_time(make, tmp_path, caplog, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    assert read(make()) == read(make(path=None))
    assert "No space left" in caplog.text


@pytest.mark.parametrize("change", [{"n": 501}, {"seed": 1}, {"key": "v2"}])
def test_a_cache_of_something_else_is_not_used(make, calls, change):
    read(make())
    calls.clear()
    assert len(read(make(**change))) == len(calls)


def test_other_data_of_the_same_size_is_not_taken_for_the_old(tmp_path):
    path = tmp_path / "a.txt"
    for text in ("old", "new"):
        path.write_text(text)
        for source in (
            its.read_lines(path),
            its.files(path).interleave(its.read_lines, cycle=1),
            its.from_sequence([text]),
            its.from_sequence([path]).interleave(its.read_lines, cycle=1),
            its.from_arrays(np.array([text])),
            its.lanes(lambda _: its.read_lines(path), 1),
        ):
            assert read(source.cache(tmp_path / "cache")) == [text]


def test_an_upstream_whose_state_cannot_be_stored(tmp_path):
    def make():
        return its.range(300).map(slice).shuffle(buffer=3).map(repr)

    read(make().cache(tmp_path), 100)
    assert read(make().cache(tmp_path)) == read(make())
    with pytest.raises(its.UnstorableError, match="element"):
        read(its.range(3).map(slice).cache(tmp_path))


def test_two_iterators_fill_at_once(make):
    a, b = make().iterate(), make().batch(3, collate=list).unbatch().iterate()
    assert [x for pair in zip(a, b, strict=True) for x in set(map(tuple, pair))] == list(
        map(tuple, read(make()))
    )


def test_an_endless_upstream_warns():
    with pytest.warns(UserWarning, match="endless"):
        assert read(its.range(3).filter(bool).repeat().cache(), 5) == [1, 2, 1, 2, 1]


@pytest.mark.slow
def test_a_cache_survives_two_processes_that_are_killed_while_they_fill_it(tmp_path):
    code = """
        calls = []
        for x in its.range(5000).map(lambda x: calls.append(x) or x * x).cache(sys.argv[1]):
            if x == int(sys.argv[2]) ** 2:
                print(flush=True)
                input()
    """
    with spawn(code, tmp_path, 1000) as one, spawn(code, tmp_path, 3000) as other:
        assert one.stdout.readline() and other.stdout.readline()
    check = """
        calls = []
        squares = its.range(5000).map(lambda x: calls.append(x) or x * x).cache(sys.argv[1])
        assert list(squares) == [x * x for x in range(5000)]
        print(calls[0])
    """
    assert 1000 < int(python(check, tmp_path)) <= 3001


@pytest.mark.parametrize(
    "make",
    [
        lambda n: its.from_sequence([[1], [1, 1]]).batch(2, pad=n),
        lambda n: its.range(3).scan(lambda carry, x: (carry, carry), n),
        lambda n: its.range(3).apply(Delay, n),
        lambda n: its.from_sequence(np.arange(3) + n),
        lambda n: its.from_arrays(np.where(np.arange(10_000) == 1, n, 0)).take(3),
    ],
)
def test_arguments_that_are_no_settings_still_tell_caches_apart(tmp_path, make):
    for n in (5, 6):
        assert plain(read(make(n).cache(tmp_path))) == plain(read(make(n)))


def test_caches_inside_an_interleave_go_by_their_input(tmp_path):
    calls = []

    def inner(i):
        return its.range(2).map(lambda x: calls.append(i) or (i, x)).cache(tmp_path)

    elements = read(its.range(3).shuffle().repeat(2).interleave(inner, cycle=1))
    assert sorted(elements) == sorted([(i, x) for i in range(3) for x in range(2)] * 2)
    assert len(calls) == 6


def test_a_cache_that_cannot_see_its_data_asks_for_a_key(tmp_path):
    class Opaque(its.Stage):
        def __init__(self, upstream, _):
            super().__init__(upstream)
            self.read = upstream.read

    pipeline = its.range(3).apply(Opaque, object())
    with pytest.raises(ValueError, match="stage 2, Opaque, has changed.*Give cache.. a key"):
        read(pipeline.cache(tmp_path))
    assert read(pipeline.cache(tmp_path, key="1")) == [0, 1, 2]
