import pytest

import iterstate as its

from ..stages.helpers import fail_on
from ..support import (
    python,
    read,
    restored,
    state_after,
    take,
)


def shuffled(n=40):
    return its.range(n).shuffle(buffer=7).map(lambda x: x * 2).prefetch(3)


def test_a_state_loads_into_a_running_or_finished_iterator():
    pipeline, state = shuffled(), state_after(shuffled(), 11)
    assert len(pipeline) == 40
    iterator = iter(pipeline)
    take(iterator, 20)
    for _ in range(2):
        iterator.load_state_dict(state)
        assert list(iterator) == read(pipeline)[11:]


def test_a_restored_iterator_saves_the_state_that_it_loaded():
    iterator = restored(its.range(10), state_after(its.range(10), 3))
    take(iterator, 3)
    state = iterator.state_dict()
    again = restored(its.range(10), state).state_dict()
    assert again == state
    assert next(restored(its.range(10), again)) == 6


@pytest.mark.parametrize("speed", [{}, {"workers": 2}])
@pytest.mark.parametrize(
    "rest", [lambda p: p, lambda p: p.prefetch(4), lambda p: p.filter(lambda _: True).prefetch(2)]
)
def test_an_error_comes_again_until_it_is_skipped(rest, speed):
    def make():
        return rest(its.range(8).map(fail_on(3), **speed))

    iterator = iter(make())
    assert take(iterator, 3) == [0, 1, 2]
    for _ in range(2):
        with pytest.raises(KeyError) as caught:
            next(iterator)
        assert "in stage 2, map, at position 3" in caught.value.__notes__
    assert iterator.skip(1) == 1
    assert list(restored(make(), iterator.state_dict())) == list(iterator) == [4, 5, 6, 7]


@pytest.mark.parametrize("save", ["contents", "replay"])
def test_skip_gets_past_a_failure_before_a_buffer(save):
    pipeline = its.range(30).map(fail_on(12)).shuffle(buffer=5, save=save)
    iterator, seen = iter(pipeline), []
    with pytest.raises(KeyError):
        seen.extend(iterator)
    iterator.skip(1)
    seen += take(iterator, 3)
    assert sorted(seen + list(restored(pipeline, iterator.state_dict()))) == [
        *range(12),
        *range(13, 30),
    ]


@pytest.mark.parametrize(
    "aligned", [lambda p: p.shuffle(), lambda p: p.shard(0, 2), lambda p: its.zip(p, its.range(9))]
)
def test_skip_never_shifts_pairs_or_shards(aligned):
    iterator = iter(aligned(its.range(9).map(fail_on(4))).filter(lambda _: True))
    with pytest.raises(KeyError, match="move the map after those"):
        iterator.skip(9)
    assert iterator.position == 0


def test_a_closed_iterator_keeps_its_place():
    with iter(shuffled()) as iterator:
        head = take(iterator, 5)
    assert "at 5" in repr(iterator)
    assert head + list(iterator) == read(shuffled())


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        "iter(its.range(10**9))",
        "iter(its.range(10**9).map(int).prefetch(2))",
        "iter(its.read_lines(sys.argv[1]).repeat().enumerate().map(lambda pair: pair[0]))",
        "its.Loader(its.range(10**9).filter(lambda _: True))",
        "its.Switch({'a': its.range(10**9)})",
        "iter(its.lanes(lambda i: its.range(i, 10**9, 2), 2, workers=1))",
    ],
)
def test_ctrl_c_inside_next_never_counts_an_element_that_was_not_returned(make, tmp_path):
    (tmp_path / "lines").write_text("line\n" * 1000)
    code = f"""
        import random
        numbers, expected, random = {make}, 1, random.Random(0)
        assert next(iter(numbers)) == 0  # This does the imports, which take longer than any timer.
        sys.setswitchinterval(1e-4)  # So does the turn of a busy thread.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in a finalizer.
        for _ in range(600):
            try:
                signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-5, -2.3))
                for number in numbers:
                    assert number == expected
                    expected += 1
                    if expected % 100_000 == 0:  # So the loop ends if the interrupt was dropped.
                        signal.setitimer(signal.ITIMER_REAL, 1e-3)
            except KeyboardInterrupt:
                pass
        print(expected)
    """
    assert int(python(code, tmp_path / "lines")) > 1


@pytest.mark.slow
@pytest.mark.parametrize("ahead", [".prefetch(2)", ".map(int, workers=1, executor='process')"])
def test_a_forked_child_and_its_parent_both_read_on(ahead):
    python(f"""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        iterator = iter(its.range(500){ahead})
        next(iterator)
        if not (child := os.fork()):
            sys.exit(list(iterator) != list(range(1, 500)))
        assert os.waitpid(child, 0)[1] == 0
        assert list(iterator) == list(range(1, 500))
    """)


@pytest.mark.parametrize(
    "both",
    [
        lambda p: its.mix({"a": p, "b": p}),
        lambda p: its.concat(p, p),
        lambda p: its.lanes(lambda _: p.shard(0, 1), 2),
        lambda p: its.range(2).interleave(lambda _: p, cycle=2),
    ],
)
def test_skip_passes_only_the_element_that_failed(both):
    pipeline = both(its.from_sequence([1, 0, 2]).map(lambda x: 4 // x))
    iterator, seen, failures = iter(pipeline), [], 0
    while len(seen) < 4:
        try:
            seen.append(next(iterator))
        except ZeroDivisionError:
            failures += iterator.skip(1)
            iterator = restored(pipeline, iterator.state_dict())
    assert (sorted(seen), failures) == ([2, 2, 4, 4], 2)
