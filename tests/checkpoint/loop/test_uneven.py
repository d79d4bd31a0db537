"""Ranks whose data ends at different steps."""

import pytest

import iterstate as its

from ...support import on_ranks


class Foreign:
    def __init__(self, pipeline):
        self.values, self.at = list(iter(pipeline)), 0

    def __iter__(self):
        while self.at < len(self.values):
            self.at += 1
            yield self.values[self.at - 1]

    def state_dict(self):
        return self.at

    def load_state_dict(self, at):
        self.at = at


def unsized(pipeline):
    return pipeline.filter(lambda _: True)


def torch_stream(pipeline):
    torch = pytest.importorskip("torch")
    from iterstate.integrations.torch import DataLoader

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(list(iter(pipeline)))

    return DataLoader(Stream(), None)


def torch_map(pipeline):
    pytest.importorskip("torch")
    from iterstate.integrations.torch import DataLoader

    return DataLoader(list(iter(pipeline)), None)


SIZED = {"iterator": iter, "loader": its.Loader, "DataLoader": torch_map}
UNSIZED = {
    "stream": lambda p: iter(unsized(p)),
    "loader of a stream": lambda p: its.Loader(unsized(p)),
    "switch": lambda p: its.Switch({"train": p}),
    "DataLoader of a stream": torch_stream,
}
OURS = SIZED | UNSIZED


def each(kinds):
    return pytest.mark.parametrize("make", kinds.values(), ids=kinds)


def run(folder, make, lengths, crash_at=None, errors=False, **options):
    """Return each rank's log of its elements, less 1000 times its rank, and of the epochs' ends."""

    def job(group):
        start, log = 1000 * group.rank, []
        data = make(its.range(start, start + lengths[group.rank]))
        saver = its.Saver(folder, {"data": data, "log": log}, group=group)
        more = {}
        if isinstance(data, its.Loader):
            more = {"epochs": 2, "on_epoch_end": lambda _: log.append("end")}
        for step, x in saver.loop(data, **more | options):
            if step == crash_at:
                saver.wait()
                break
            log.append([y and y % 1000 for y in x] if type(x) is list else x and x % 1000)
        return log

    return on_ranks(len(lengths), job, errors)


def epochs(make, elements):
    is_loader = isinstance(make(its.range(1)), its.Loader)
    return [*elements, "end"] * 2 if is_loader else list(elements)


@each(OURS | {"foreign": Foreign})
@pytest.mark.parametrize("lengths", [(3, 4, 4), (42, 38)])
def test_one_step_a_rank_or_five_percent_is_dropped_and_logged(tmp_path, caplog, make, lengths):
    assert run(tmp_path, make, lengths) == [epochs(make, range(min(lengths)))] * len(lengths)
    assert f"drops {sum(lengths) - min(lengths) * len(lengths)} of the others'" in caplog.text


@each(SIZED)
def test_known_lengths_are_refused_before_the_first_step_unless_a_limit_comes_first(tmp_path, make):
    for error in run(tmp_path, make, (43, 38), errors=True):
        assert isinstance(error, its.Error) and 'uneven="pad"' in str(error)
    assert its.Saver(tmp_path, {}).steps() == []
    assert run(tmp_path, make, (43, 38), until=38) == [list(range(38))] * 2


@pytest.mark.slow_except("pad-stream")
@each(UNSIZED | {"foreign": Foreign})
@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_a_large_remainder_saves_and_raises_and_a_rerun_chooses(tmp_path, make, uneven):
    for _ in range(2):
        for error in run(tmp_path, make, (3, 6), errors=True):
            assert isinstance(error, its.Error) and "after step 3" in str(error)
        assert its.load(tmp_path, 3)["log"] == [[0, 1, 2]] * 2
    rest = [[None] * 3, [3, 4, 5]] if uneven == "pad" else [[], []]
    expected = [epochs(make, [0, 1, 2, *own]) for own in rest]
    assert run(tmp_path, make, (3, 6), uneven=uneven) == expected


@pytest.mark.slow_except("3-iterator")
@each(OURS | {"foreign": Foreign})
@pytest.mark.parametrize("crash_at", [3, 4, 5])
def test_padding_gives_every_element_once_across_a_restart(tmp_path, make, crash_at):
    run(tmp_path, make, (2, 4), crash_at, uneven="pad", every_steps=1)
    expected = [epochs(make, [0, 1, None, None]), epochs(make, range(4))]
    assert run(tmp_path, make, (2, 4), uneven="pad") == expected


@each(OURS)
def test_padded_lists_are_equally_long(tmp_path, make):
    short, long = [[0, 1], [2, None], [None]], [[0, 1], [2, 3], [4]]
    found = run(tmp_path, make, (3, 5), uneven="pad", accumulate=2)
    assert found == [epochs(make, short), epochs(make, long)]


@each(UNSIZED | {"foreign": Foreign})
def test_a_short_step_before_the_error_loses_nothing(tmp_path, make):
    assert all(
        isinstance(e, its.Error) for e in run(tmp_path, make, (3, 9), None, True, accumulate=2)
    )
    found = run(tmp_path, make, (3, 9), uneven="pad", accumulate=2)
    assert found[1][:5] == [[0, 1], [2], [3, 4], [5, 6], [7, 8]]


def test_uneven_files_in_buckets_are_refused_and_padding_then_reads_them_all(tmp_path):
    lines = [[f"{n} {i}" for i in range(30 if n == 0 else 3)] for n in range(8)]
    for n, own in enumerate(lines):
        (tmp_path / f"{n}.txt").write_text("\n".join(own))

    def job(group, **options):
        paths = its.files(tmp_path / "*.txt").shuffle().shard(group.rank, 2)
        rows = paths.interleave(its.read_lines, cycle=2).bucket(len, [4], [2, 2], collate=list)
        data, seen = its.Loader(rows), []
        saver = its.Saver(tmp_path / "run", {"data": data, "seen": seen}, group=group)
        for _, batch in saver.loop(data, epochs=2, **options):
            seen += batch or []
        return seen

    for _ in range(2):
        assert all('uneven="pad"' in str(error) for error in on_ranks(2, job, errors=True))
    one, other = on_ranks(2, lambda group: job(group, uneven="pad"))
    assert sorted(one + other) == sorted([line for own in lines for line in own] * 2)


def test_an_empty_rank_and_an_endless_one_are_refused(tmp_path):
    assert "after step 0" in str(run(tmp_path, UNSIZED["loader of a stream"], (0, 5), errors=True))
    assert its.Saver(tmp_path, {}).steps() == []

    def make(pipeline):
        return iter(unsized(pipeline.repeat() if len(pipeline) == 5 else pipeline))

    assert "after step 9" in str(run(tmp_path, make, (9, 5), errors=True))


@pytest.mark.parametrize("uneven", ["raise", "pad"])
def test_replay_is_right_or_refuses_around_an_uneven_end(tmp_path, uneven):
    def job(group):
        data = its.Loader(unsized(its.range(7).shuffle().shard(group.rank, 2)))
        saver = its.Saver(tmp_path, {"data": data}, group=group, keep=None)
        given = dict(saver.loop(data, epochs=3, every_steps=2, uneven=uneven))
        if uneven == "pad":
            for step in (4, 8, 12):
                with pytest.raises(its.Error, match="cannot be replayed"):
                    saver.replay(step, "data")
                del given[step]
        assert {step: saver.replay(step, "data") for step in given} == given
        return len(given)

    assert on_ranks(2, job) == [9, 9]


def test_another_word_is_refused(tmp_path):
    with pytest.raises(ValueError, match='"raise", "drop" or "pad"'):
        run(tmp_path, iter, [3], uneven="fill")
