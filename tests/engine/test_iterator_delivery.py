"""Where every stage has `read_available`, the iterator hands out a block one element at a time."""

import json
import sys
import threading

import pytest

import iterstate as its
from iterstate.engine.iterator import Iterator

from ..stages.helpers import counting, fail_on
from ..support import restored, take

SIZE = 1100  # It is more than one block of each source.
FILES = {
    "lines": (its.read_lines, str),
    "jsonl": (its.read_jsonl, json.dumps),
    "csv": (lambda paths: its.read_csv(paths, header=False), str),
}


def number(element):
    return int(element[0] if isinstance(element, list) else element)


@pytest.fixture(params=["range", "from_sequence", *FILES])
def source(request, tmp_path):
    """A pipeline whose elements `number` turns into 0, 1, 2 and so on."""
    if request.param not in FILES:
        return its.range(SIZE) if request.param == "range" else its.from_sequence(range(SIZE))
    reader, encode = FILES[request.param]
    for name, numbers in [("a", range(300)), ("b", range(300, SIZE))]:
        (tmp_path / name).write_text("".join(f"{encode(n)}\n" for n in numbers))
    return reader(tmp_path / "*")


@pytest.fixture(params=["alone", "map", "filter and map"])
def stream(request, source):
    """A pipeline, and the numbers that it gives."""
    if request.param == "filter and map":
        return source.filter(lambda x: number(x) % 3).map(number), [n for n in range(SIZE) if n % 3]
    return source.map(number) if request.param == "map" else source, list(range(SIZE))


def numbers(elements):
    return list(map(number, elements))


@pytest.mark.slow_except("alone-range")
def test_elements_and_states_equal_those_of_single_reads(stream, monkeypatch):
    def trace():
        iterator = stream[0].iterate()
        rows = [(number(x), iterator.state_dict(), bool(iterator._open_block)) for x in iterator]
        return (*zip(*rows, strict=True), iterator.state_dict())

    elements, states, from_blocks, last = trace()
    assert list(elements) == stream[1] and sum(from_blocks) > len(elements) * 0.9
    monkeypatch.setattr(Iterator, "_uses_blocks", False)
    assert trace() == (elements, states, (False,) * len(elements), last)


def test_a_function_runs_only_when_its_element_is_asked_for(source):
    calls = []
    assert numbers(take(source.map(counting(calls)).iterate(), 5)) == numbers(calls) == [*range(5)]


@pytest.mark.parametrize("kind", ["map", "filter"])
@pytest.mark.parametrize("bad", [1, 7, 257, 300, SIZE - 1])
def test_an_error_comes_at_its_own_position_and_comes_again(source, kind, bad):
    iterator = getattr(source.map(number), kind)(lambda x: fail_on(bad)(x) + 1).iterate()
    assert len(take(iterator, bad)) == bad
    for _ in range(2):
        with pytest.raises(KeyError) as caught:
            next(iterator)
        assert caught.value.__notes__ == [f"in stage 3, {kind}, at position {bad}"]
        assert iterator.position == bad
    if kind == "map":
        assert iterator.skip(1) == 1 and list(iterator) == list(range(bad + 2, SIZE + 1))


def test_a_map_before_a_filter_gets_the_blame_for_its_own_error(source):
    iterator = source.map(number).map(fail_on(8)).filter(lambda x: x % 3 == 0).iterate()
    assert take(iterator, 3) == [0, 3, 6]
    with pytest.raises(KeyError) as caught:
        next(iterator)
    assert (caught.value.__notes__, iterator.position) == (["in stage 3, map, at position 8"], 3)


def test_a_bad_record_comes_after_the_good_ones_before_it(tmp_path):
    (tmp_path / "a").write_text("0\n1\n2\n{\n4\n")
    iterator = its.read_jsonl(tmp_path / "a").iterate()
    assert take(iterator, 3) == [0, 1, 2]
    with pytest.raises(its.DataError):
        next(iterator)
    assert iterator.position == 3


@pytest.mark.parametrize("count", [0, 1, 9, 400, 5000])
def test_skip_goes_on_from_the_middle_of_a_block(stream, count):
    pipeline, expected = stream
    iterator = pipeline.iterate()
    take(iterator, 5)
    assert iterator.skip(count) == len(expected[5 : 5 + count]) == iterator.position - 5
    rest = restored(pipeline, iterator.state_dict())
    assert numbers(iterator) == numbers(rest) == expected[5 + count :]


def test_close_and_load_in_the_middle_of_a_block_keep_the_place(stream):
    pipeline, expected = stream
    iterator = pipeline.iterate()
    take(iterator, 5)
    iterator.close()
    state = iterator.state_dict()
    assert numbers(take(iterator, 5)) == expected[5:10]
    iterator.load_state_dict(state)
    assert numbers(iterator) == expected[5:]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["map", "filter"])
def test_a_state_taken_inside_a_function_is_from_before_its_element(source, kind):
    inside = []
    pipeline = getattr(source, kind)(lambda x: inside.append(iterator.state_dict()) or [x])
    iterator = pipeline.iterate()
    before = [iterator.state_dict(), *(iterator.state_dict() for _ in iterator)]
    assert inside == before[:SIZE]


def test_ctrl_c_inside_a_function_loses_nothing(stream):
    pipeline, expected = stream
    moments, seen = {1, 8, 257, 301, SIZE - 1}, []

    def interrupt(x):
        if number(x) in moments:
            moments.remove(number(x))
            raise KeyboardInterrupt
        return x

    iterator = pipeline.map(interrupt).iterate()
    while moments:
        with pytest.raises(KeyboardInterrupt):
            seen.extend(iterator)
        assert iterator.position == len(seen)
    assert numbers([*seen, *iterator]) == expected


def test_two_threads_share_the_elements_without_loss_or_repeats(stream):
    pipeline, expected = stream
    iterator, parts, barrier = pipeline.iterate(), ([], []), threading.Barrier(2)

    def consume(part):
        barrier.wait(30)
        for element in iterator:
            part.append(number(element))

    threads = [threading.Thread(target=consume, args=[part]) for part in parts]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert sorted(parts[0] + parts[1]) == expected and iterator.position == len(expected)
