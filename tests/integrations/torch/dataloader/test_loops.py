"""The DataLoader under the habits of real scripts: peeks, evaluation, zip, break and seeding."""

import itertools
import types

import pytest

import iterstate as its

from ....support import plain, take

torch = pytest.importorskip("torch")

from torch.utils import data  # noqa: E402

from iterstate.integrations.torch import DataLoader  # noqa: E402

from .loaders import Noisy, StatefulStream, seed_all  # noqa: E402

KINDS = {
    "seeded": lambda: DataLoader(Noisy(), 2, True, seed=0),
    "shuffled": lambda: DataLoader(Noisy(), 2, True),
    "distributed": lambda: DataLoader(Noisy(), 2, sampler=data.DistributedSampler(Noisy(), 1, 0)),
    "random": lambda: DataLoader(Noisy(), 2, sampler=data.RandomSampler(Noisy())),
    "stream": lambda: DataLoader(StatefulStream(), 2),
}


def train(folder, make, peek, stop=None):
    """Run three epochs as the manual does, or up to step `stop`. Return the batches."""
    seed_all(1)
    loader, seen = make(), []
    saver = its.Saver(folder, {"data": loader, "rng": its.GlobalRNG()})
    if peek == "before":
        next(iter(loader))
    if saver.restore() and peek == "after":
        next(iter(loader))
        next(iter(loader))
    for epoch in range(loader.epoch, 3):
        if type(loader.sampler) is data.DistributedSampler:
            loader.sampler.set_epoch(epoch)
        for index, batch in enumerate(loader, loader.position):
            seen.append([epoch, index, plain(batch)])
            saver.save(saver.step + 1)
            if saver.step == stop:
                return seen
    return seen


@pytest.mark.parametrize("peek", ["before", "after"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_peek_uses_up_nothing_and_keeps_a_resume_exact(tmp_path, kind, peek):
    whole = train(tmp_path / "whole", KINDS[kind], peek)
    assert [step[0] for step in whole if not step[1]] == [0, 1, 2]
    for stop in 1, 2, 5:
        run = tmp_path / str(stop), KINDS[kind], peek
        assert train(*run, stop) + train(*run) == whole


def test_the_saver_s_loop_trains_on_the_peeked_batch_even_if_its_iterator_is_kept(tmp_path):
    loader = DataLoader(range(3), None)
    next(kept := iter(loader))
    steps = its.Saver(tmp_path, {"data": loader}).loop(loader)
    assert [row for _, row in steps] == [0, 1, 2]
    del kept


@pytest.mark.parametrize("kind", ["seeded", "distributed"])
def test_evaluating_inside_the_saver_s_loop_uses_up_no_epoch(tmp_path, kind):
    def run(name, evaluate):
        loader, seen = KINDS[kind](), []
        saver = its.Saver(tmp_path / name, {"data": loader})
        for step, batch in saver.loop(loader, epochs=3, on_epoch_end=lambda _: evaluate(loader)):
            seen.append(batch[:, 0].tolist())
            if step in (4, 6):
                evaluate(loader)
        return seen

    assert len(whole := run("plain", id)) == 12 and run("evaluating", list) == whole


def test_the_saver_s_loop_takes_back_what_a_count_has_drawn(tmp_path):
    def run(name, look):
        torch.manual_seed(1)
        look(loader := KINDS["shuffled"]())
        return plain(list(its.Saver(tmp_path / name, {"data": loader}).loop(loader, epochs=2)))

    assert run("counted", list) == run("plain", id)


def test_a_nested_loop_leaves_the_outer_one_where_it_was():
    loader = DataLoader(range(3), None)
    steps = itertools.islice(loader, 9)
    assert [(row, list(loader)) for row in steps] == [(row, [0, 1, 2]) for row in range(3)]
    assert loader.epoch == 1
    assert list(zip(loader, loader, strict=False)) == [(0, 0), (1, 1), (2, 2)]


def restored_at(steps, rows=6):
    take(batches := iter(loader := DataLoader(range(rows), None)), steps)
    (other := DataLoader(range(rows), None)).load_state_dict(loader.state_dict())
    return batches and other


def test_an_inner_loop_that_takes_the_restored_place_is_an_error():
    next(outer := iter(loader := restored_at(2)))
    take(loader, 2)
    with pytest.raises(its.Error, match="took the restored place.*second DataLoader"):
        next(outer)


@pytest.mark.parametrize("stop", range(1, 9))
def test_loaders_of_unlike_lengths_under_zip_resume_in_their_first_epoch(stop):
    def run(states=()):
        seed_all(bool(states))
        loaders, seen = [DataLoader(range(rows), None, True) for rows in (3, 7)], []
        for loader, state in zip(loaders, states, strict=False):
            loader.load_state_dict(state)
        for _ in range(loaders[0].epoch, 3):
            for pair in zip(*loaders, strict=False):
                seen.append((pair, [loader.state_dict() for loader in loaders]))
        return seen

    whole = run()
    assert [pair for pair, _ in run(whole[stop - 1][1])] == [pair for pair, _ in whole[stop:]]


def test_a_pass_for_statistics_that_a_resume_would_get_wrong_is_an_error():
    def run(state=None, asks_loader=False):
        loader = DataLoader(range(4), None)
        if state:
            loader.load_state_dict(state)
        total = sum(loader)
        for _ in range(loader.epoch if asks_loader else 0, 2):
            states = [loader.state_dict() for _ in loader]
        return total and states[1]

    state = run()
    with pytest.raises(its.Error, match="used up this DataLoader's restored place"):
        run(state)
    with pytest.raises(its.Error, match="loader.epoch is not the script's epoch"):
        run(asks_loader=True)


def test_a_pass_for_statistics_before_the_loop_costs_no_epoch(tmp_path):
    saver = its.Saver(tmp_path, {"data": (loader := DataLoader(range(2)))})
    sum(loader), loader.set_epoch(0)
    assert len(list(saver.loop(loader, epochs=2))) == 4
    saver = its.Saver(tmp_path / "other", {"data": (loader := DataLoader(range(2)))})
    sum(loader)
    assert len(list(saver.loop(loader, epochs=2))) == 4


def test_with_a_sampler_the_transforms_follow_manual_seed_and_a_restore_keeps_them():
    def new(seed):
        torch.manual_seed(seed)
        return DataLoader(Noisy(), sampler=range(3))

    assert plain(list(new(1))) == plain(whole := list(new(1))) != plain(list(new(2)))
    next(batches := iter(first := new(1)))
    (second := new(2)).load_state_dict(first.state_dict())
    assert plain(list(second)) == plain(whole[1:]) == plain(list(batches))


class Lines(data.IterableDataset):
    def __init__(self, files):
        self.files, self.at = files, 0

    def __iter__(self):
        for line in [line for file in self.files for line in file.read_text()][self.at :]:
            self.at += 1
            yield line

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("kind", ["own", pytest.param("Hugging Face", marks=pytest.mark.slow)])
@pytest.mark.parametrize("through", ["DataLoader", "from_iterable"])
def test_a_stream_with_state_methods_refuses_other_files(tmp_path, kind, through):
    files = [tmp_path / f"{number}.txt" for number in range(3)]
    for number, file in enumerate(files):
        file.write_text(f"{number}\na\nb\n")

    def new(files):
        stream = Lines(files)
        if kind != "own":
            stream = pytest.importorskip("datasets").IterableDataset.from_text(
                [*map(str, files)], cache_dir=str(tmp_path / "cache")
            )
        if through == "DataLoader":
            return DataLoader(stream, None)
        return its.Loader(its.from_iterable(lambda: stream if kind != "own" else Lines(files)))

    batches = iter(loader := new(files))
    next(batches), next(batches)
    (same := new(files)).load_state_dict(state := loader.state_dict())
    assert list(same) == list(batches)
    for other in (files[::-1], files[:2]):
        with pytest.raises(its.MismatchError, match=r"other files|another element"):
            new(other).load_state_dict(state)


def test_the_saver_s_errors_give_the_way_out(tmp_path):
    saver = its.Saver(tmp_path, {"data": (loader := DataLoader(range(2)))})
    with pytest.raises(ValueError, match=r"tqdm\(saver.loop\(loader\)\)"):
        saver.loop(itertools.cycle(loader))
    with pytest.raises(TypeError, match="Keep its rows in a list"):
        its.Saver(tmp_path, {"table": pytest.importorskip("pandas").DataFrame({"a": [1]})})


def test_each_iter_starts_a_pass_with_its_own_order_whatever_its_line():
    for options in {}, {"seed": 0}:
        loaders = [DataLoader(range(99), 9, True, **options) for _ in range(2)]
        torch.manual_seed(1)
        on_one_line = [next(iter(loaders[0])).tolist() for _ in range(2)]
        torch.manual_seed(1)
        first = next(iter(loaders[1])).tolist()
        second = next(iter(loaders[1])).tolist()
        assert on_one_line == [first, second] and first != second and loaders[0].epoch == 0


def test_a_peek_on_one_rank_of_a_group_keeps_the_ranks_in_one_order():
    groups = [types.SimpleNamespace(rank=rank, world_size=2) for rank in range(2)]
    loaders = [DataLoader(range(20), None, True, group=group) for group in groups]
    next(iter(loaders[0]))
    assert sorted([*loaders[0], *loaders[1]]) == list(range(20))


def test_after_a_save_on_the_last_batch_the_first_loop_is_empty():
    loader, other = (DataLoader(range(2), None) for _ in range(2))
    for _ in loader:
        state = loader.state_dict()
    other.load_state_dict(state)
    assert (other.epoch, list(other), other.epoch, list(other)) == (0, [], 1, [0, 1])


def test_a_pass_that_was_left_goes_on_unless_the_earlier_ones_were_left_too():
    def resumed():
        (other := DataLoader(range(5), None)).load_state_dict(loader.state_dict())
        return other

    take(loader := DataLoader(range(5), None), 2)
    with pytest.warns(UserWarning, match=r"set_epoch\(loader.epoch \+ 1\)"):
        assert list(resumed()) == [2, 3, 4]
    (other := resumed()).set_epoch(1)
    assert len(list(other)) == 5
    take(loader, 3)
    assert (other := resumed()).epoch == 2 and len(list(other)) == 5


def test_a_later_epoch_for_the_sampler_ends_a_restored_pass():
    take(batches := iter(loader := KINDS["distributed"]()), 2)
    (other := KINDS["distributed"]()).load_state_dict(loader.state_dict())
    other.sampler.set_epoch(1)
    assert len(list(other)) == 4 and other.epoch == 2 and batches


def test_a_wrapper_that_counts_epochs_from_0_again_gets_the_later_ones():
    def epochs(loader, count):
        for epoch in range(count):
            loader.sampler.set_epoch(epoch)
            yield [batch[:, 0].tolist() for batch in loader]

    for kind in "distributed", "seeded":
        whole = list(epochs(KINDS[kind](), 3))
        list(epochs(loader := KINDS[kind](), 1))
        (other := KINDS[kind]()).load_state_dict(loader.state_dict())
        assert list(epochs(other, 2)) == whole[1:]


def test_a_second_pass_in_each_epoch_is_refused_if_the_script_asks_the_loader_for_its_epoch():
    def run(loader, first, state=None):
        for _ in range(first, 3):
            list(loader)
            sum(loader)
            state = loader.state_dict()
        return state

    loader = DataLoader(range(2))
    with pytest.raises(its.Error, match="two different loops.*second DataLoader"):
        run(loader, loader.epoch)
    (loader := DataLoader(range(2))).load_state_dict(run(DataLoader(range(2)), 0))
    with pytest.raises(its.Error, match="two different loops"):
        _ = loader.epoch


def test_one_loop_that_calls_iter_on_two_lines_is_not_refused():
    loader = DataLoader(range(3))
    assert loader.epoch == 0
    batches = iter(loader)
    for _ in range(10):
        if next(batches, None) is None:
            next(batches := iter(loader))
        loader.state_dict()
    assert loader.epoch == 3


def test_a_save_after_a_loop_inside_another_is_refused():
    take(outer := iter(loader := DataLoader(range(5))), 2), take(loader, 3)
    with pytest.raises(its.Error, match="a loop inside another"):
        loader.state_dict()
    next(outer)
    (other := DataLoader(range(5))).load_state_dict(loader.state_dict())
    assert plain(list(other)) == plain(list(outer))


@pytest.mark.parametrize("steps", [1, 4])
def test_cycle_is_refused(steps):
    take(batches := itertools.cycle(loader := DataLoader(range(3))), steps)
    with pytest.raises(its.Error, match="yield from loader"):
        loader.state_dict()
    del batches


def test_a_loader_that_depends_on_its_earlier_passes_and_is_not_saved_is_warned_of(tmp_path):
    saver = its.Saver(tmp_path, {"steps": []})
    list(DataLoader(Noisy(), shuffle=True)), saver.save(1)
    list(loader := DataLoader(Noisy(), shuffle=True, generator=torch.Generator()))
    with pytest.warns(UserWarning, match="not among the saver's items"):
        saver.save(2)
    assert loader.epoch == 1


def test_a_stream_with_state_methods_refuses_other_contents(tmp_path):
    (file := tmp_path / "rows").write_text("abcd")
    take(batches := iter(loader := DataLoader(Lines([file]), None)), 3)
    file.write_text("wxyz")
    (other := DataLoader(Lines([file]), None)).load_state_dict(state := loader.state_dict())
    with pytest.raises(its.MismatchError, match='allow={"data"}'):
        list(other)
    other.load_state_dict(state, allow={"data"})
    with pytest.warns(UserWarning, match="restored although"):
        assert list(other) == ["z"] and batches
