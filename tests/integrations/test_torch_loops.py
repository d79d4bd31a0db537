"""The DataLoader under the habits of real scripts: peeks, evaluation, zip, break and seeding."""

import itertools
import logging

import pytest

import iterstate as its

from ..support import plain

torch = pytest.importorskip("torch")

from torch.utils import data  # noqa: E402

from iterstate.integrations.torch import DataLoader, seed_advice  # noqa: E402

from .loaders import Noisy, StatefulStream, seed_all  # noqa: E402

KINDS = {
    "seeded": lambda: DataLoader(Noisy(), 2, True),
    "one batch": lambda: DataLoader(Noisy(), 7, True),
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
    if kind in ("seeded", "distributed"):
        assert whole == train(tmp_path / "no peek", KINDS[kind], None)
    for stop in {1, 2, min(4, len(whole) - 1)}:
        run = tmp_path / str(stop), KINDS[kind], peek
        assert train(*run, stop) + train(*run) == whole


def test_the_saver_s_loop_trains_on_the_peeked_batch_even_if_its_iterator_is_kept(tmp_path):
    loader = DataLoader(range(3), None)
    next(kept := iter(loader))
    steps = its.Saver(tmp_path, {"data": loader}).loop(loader)
    assert [row for _, row in steps] == [0, 1, 2]
    del kept


def test_training_on_a_new_iterator_at_each_step_gets_new_batches():
    loader, other = (DataLoader(range(99), 9, True) for _ in range(2))
    firsts = [next(iter(loader)).tolist() for _ in range(4)]
    assert firsts == [list(other)[0].tolist() for _ in range(4)]  # noqa: RUF015


@pytest.mark.parametrize("kind", ["seeded", "distributed"])
def test_evaluating_inside_the_saver_s_loop_uses_up_no_epoch(tmp_path, kind):
    def run(name, evaluate):
        loader, seen = KINDS[kind](), []
        saver = its.Saver(tmp_path / name, {"data": loader})
        for step, batch in saver.loop(loader, epochs=3, on_epoch_end=lambda _: evaluate(loader)):
            seen.append(plain(batch))
            if step == 4 or (step == 6 and kind == "seeded"):
                evaluate(loader)
        return seen

    assert len(whole := run("plain", id)) == 12 and run("evaluating", list) == whole


def test_a_nested_loop_leaves_the_outer_one_where_it_was():
    loader = DataLoader(range(3), None)
    steps = itertools.islice(loader, 9)
    assert [(row, list(loader)) for row in steps] == [(row, [0, 1, 2]) for row in range(3)]
    assert loader.epoch == 1
    assert list(zip(loader, loader, strict=False)) == [(0, 0), (1, 1), (2, 2)]


def test_a_pass_for_statistics_before_the_loop_costs_no_epoch(tmp_path):
    saver = its.Saver(tmp_path, {"data": (loader := DataLoader(range(2)))})
    sum(loader), loader.set_epoch(0)
    assert len(list(saver.loop(loader, epochs=2))) == 4
    saver = its.Saver(tmp_path / "other", {"data": (loader := DataLoader(range(2)))})
    sum(loader)
    assert len(list(saver.loop(loader, epochs=2))) == 4


@pytest.mark.parametrize("sizes", [(3, 5), (5, 3)])
def test_zipped_loaders_of_unequal_length_resume_at_an_epoch_s_end(tmp_path, sizes):
    def run(stop):
        a, b = (DataLoader(range(size), None, True) for size in sizes)
        saver = its.Saver(tmp_path / str(stop is None), {"a": a, "b": b})
        saver.restore()
        for _ in range(a.epoch, 3):
            for pair in zip(a, b, strict=False):
                yield pair
                saver.save(saver.step + 1)
                if saver.step == stop:
                    return

    assert len(whole := list(run(None))) == 9 and [*run(3), *run(99)] == whole


def test_cycle_is_warned_of():
    next(batches := itertools.cycle(loader := DataLoader(range(3))))
    with pytest.warns(UserWarning, match="itertools.cycle repeats"):
        loader.state_dict()
    del batches


def test_a_random_loader_that_is_not_saved_is_warned_of(tmp_path):
    saver = its.Saver(tmp_path, {"rng": its.GlobalRNG()})
    fixed, given_epochs, noisy = DataLoader(range(3)), DataLoader(Noisy()), DataLoader(Noisy())
    list(fixed), given_epochs.set_epoch(0), list(given_epochs), saver.save(1), list(noisy)
    with pytest.warns(UserWarning, match="not among the saver's items"):
        saver.save(2)


def test_with_a_sampler_the_transforms_follow_manual_seed_and_a_restore_keeps_them():
    def new(seed):
        torch.manual_seed(seed)
        return DataLoader(Noisy(), sampler=range(3))

    assert plain(list(new(1))) == plain(whole := list(new(1))) != plain(list(new(2)))
    next(iter(first := new(1)))
    (second := new(2)).load_state_dict(first.state_dict())
    assert plain(list(second)) == plain(whole[1:])


def test_the_default_seed_is_pointed_out_where_it_may_surprise(caplog, monkeypatch):
    monkeypatch.setattr(seed_advice, "_lengths", set())
    seed_advice._advise.cache_clear()
    torch.manual_seed(5)
    with caplog.at_level(logging.WARNING, "iterstate"):
        list(DataLoader(range(3))), list(DataLoader(range(3), shuffle=True, seed=0))
        assert not caplog.text
        list(DataLoader(range(3), shuffle=True))
        assert "manual_seed does not affect" in caplog.text and "repeats" not in caplog.text
        list(DataLoader(range(3), shuffle=True))
        assert "repeats the order" in caplog.text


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


def test_a_stream_with_state_methods_warns_of_other_contents(tmp_path):
    (file := tmp_path / "rows").write_text("abcd")
    list(itertools.islice(loader := DataLoader(Lines([file])), 3))
    file.write_text("wxyz")
    (other := DataLoader(Lines([file]))).load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="another batch from its saved state"):
        list(other)


def test_the_saver_s_errors_give_the_way_out(tmp_path):
    saver = its.Saver(tmp_path, {"data": (loader := DataLoader(range(2)))})
    with pytest.raises(ValueError, match=r"tqdm\(saver.loop\(loader\)\)"):
        saver.loop(itertools.cycle(loader))
    with pytest.raises(TypeError, match="Keep its rows in a list"):
        its.Saver(tmp_path, {"table": pytest.importorskip("pandas").DataFrame({"a": [1]})})
