import pytest

import iterstate as its

from ...support import assert_exact, read, restored, state_after, take

SPEEDS = [{}, {"workers": 2}]


def only(pipeline, good, **options):
    """Fails on the elements that are not in `good`, with a KeyError that names them."""
    return pipeline.map(lambda x: x if x in good else {}[x], on_error="skip", **options)


def skipped(iterator):
    return [row["skipped"] for row in iterator.stats() if "skipped" in row]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: only(its.range(7, 12), ()),
        lambda: only(its.range(7, 12), (), workers=2, executor="process").batch(2),
        lambda: only(its.range(7, 12), ()).prefetch(2).repeat(),
        lambda: only(its.range(7, 12), ()).prefetch(2, executor="process"),
        lambda: only(its.range(7, 12).repeat(), ()),
        lambda: its.range(7, 12).random_map(lambda x, _: {}[x], on_error="skip"),
        lambda: its.concat(its.range(3), only(its.range(7, 12), ()), its.range(3)),
        lambda: its.range(7, 12).interleave(lambda n: only(its.range(n, 20), ()), cycle=2),
        lambda: its.lanes(lambda _: only(its.range(7, 12), ()), 2, workers=2),
        lambda: its.mix({"a": its.range(3).repeat(), "b": only(its.range(7, 12), ()).repeat()}),
    ],
)
def test_a_map_that_fails_on_everything_raises_its_first_failure(make):
    with its.Loader(make()) as loader:
        for _ in range(2):
            with pytest.raises(KeyError, match=r"(?s)^7\n.*failed on every element"):
                take(iter(loader), 100)
        assert loader.epoch == 0


@pytest.mark.slow_except("speed1")
@pytest.mark.parametrize("speed", SPEEDS)
def test_a_map_raises_after_a_thousand_failures_only_if_it_has_given_nothing(speed):
    assert read(only(its.range(1001), [999], **speed)) == [999]
    assert read(only(its.range(1500), [0, 1499], **speed).batch(1500))[0].tolist() == [0, 1499]
    with pytest.raises(KeyError, match=r"^0\n"):
        read(only(its.range(1001), [1000], **speed))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: only(its.range(1100), [0, 1]),
        lambda: only(its.range(1100), [0, 1]).prefetch(2, executor="process"),
        lambda: its.range(3).interleave(lambda n: only(its.range(n, 600), [0]), cycle=1),
        lambda: its.range(3).interleave(lambda n: only(its.range(n, n + 1), [1]), cycle=1),
        lambda: its.lanes(lambda i: only(its.range(i, i + 1), [1]), 3, workers=2),
    ],
)
def test_a_bad_file_lane_or_ending_is_skipped_also_after_a_restore(make):
    assert assert_exact(make) > 0


def test_a_map_that_fails_on_everything_raises_after_a_restore_too():
    pipeline = its.concat(its.range(3), only(its.range(5), ()))
    with pytest.raises(KeyError):
        list(restored(pipeline, state_after(pipeline, 2)))
    with pytest.warns(UserWarning, match="was added"):
        added = restored(only(its.range(9), ()), state_after(its.range(9), 4), allow={"stages"})
    with pytest.raises(KeyError, match=r"^4\n"):
        list(added)


def test_an_epoch_of_failures_is_skipped_after_an_epoch_that_had_elements():
    good = [1]
    loader = its.Loader(only(its.range(3), good))
    assert list(loader) == [good.pop()]
    assert (list(loader), skipped(loader)) == ([], [5])


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_stats_count_what_was_skipped(executor):
    def lane(_):
        return only(its.range(6), [1, 2, 5]).map(lambda n: [n] * n).pack(4, **whole)

    whole = {"split": False, "too_long": "skip"}
    with iter(its.lanes(lane, 2, workers=2, executor=executor)) as iterator:
        assert skipped(iterator) == [0, 0]
        list(iterator)
        assert skipped(iterator) == [6, 2]


def test_a_reader_raises_if_no_record_of_any_file_is_good(tmp_path):
    (tmp_path / "a").write_text("x,y\n1,2\n")
    (tmp_path / "b").write_text("x,y\n")
    pattern = f"{tmp_path}/*"

    def read_one(path):
        return its.read_jsonl(path, on_error="skip")

    for pipeline in (read_one(pattern), its.files(pattern).interleave(read_one, cycle=1)):
        with pytest.raises(its.DataError, match=r'a", line 1'):
            read(pipeline)
    (tmp_path / "b").write_text("1\nx,y\n")
    for pipeline in (read_one(pattern), its.files(pattern).interleave(read_one, cycle=1)):
        iterator = iter(pipeline)
        assert (list(iterator), skipped(iterator)) == ([1], [3])
        assert_exact(lambda pipeline=pipeline: pipeline)
