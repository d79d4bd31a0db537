"""What a script reads from the loop's source before the loop."""

import warnings

import pytest

import iterstate as its

from ...support import on_ranks, read

DATA = its.range(6).shuffle()


def stream():
    return DATA.filter(lambda _: True).shuffle(buffer=3).prefetch(2)


class Counter:
    """A source of another library, which goes on from where it stands."""

    at = 0

    def __iter__(self):
        while self.at < 6:
            self.at += 1
            yield self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def data_loader(kind):
    torch = pytest.importorskip("torch")
    from iterstate.integrations.torch import DataLoader

    if kind == "stream":
        return DataLoader(type("Stream", (Counter, torch.utils.data.IterableDataset), {})(), None)
    if kind == "generator":
        return DataLoader(range(6), None, True, generator=torch.Generator().manual_seed(1))
    if kind == "sampler":
        return DataLoader(
            range(6), None, sampler=torch.utils.data.DistributedSampler(range(6), 1, 0)
        )
    return DataLoader(range(6), None, True, seed=0)


SOURCES = {
    "iterator": lambda: iter(stream()),
    "loader": lambda: its.Loader(DATA),
    "loader of a stream": lambda: its.Loader(stream()),
    "switch": lambda: its.Switch({"train": DATA, "val": DATA}),
    "ledger": lambda: its.Ledger(iter(its.range(6).shuffle())),
    **{k: lambda k=k: data_loader(k) for k in ("seeded", "generator", "sampler", "stream")},
}
each_source = pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)


def peek(source):
    next(iter(source))


def count(source):
    return sum(1 for _ in source)


def train(saver, source, **options):
    found = []
    for _, element in saver.loop(source, **options):
        if isinstance(source, its.Ledger):
            source.done(element[0])
        found.append(element)
    return found


def start(folder, make, **items):
    source = make()
    return its.Saver(folder, {"data": source, **items}), source


@each_source
@pytest.mark.parametrize("look", [peek, count])
def test_a_look_before_the_saver_is_made_costs_no_step(tmp_path, caplog, make, look):
    whole = train(*start(tmp_path / "whole", make))
    assert len(whole) == 6 and not caplog.text
    look(source := make())
    assert train(*start(tmp_path / "looks", lambda: source)) == whole
    assert "takes those elements back" in caplog.text


@each_source
@pytest.mark.parametrize("until", [2, 5])
def test_a_peek_after_a_restore_or_a_loop_costs_no_step(tmp_path, make, until):
    whole = train(*start(tmp_path / "whole", make))
    saver, source = start(tmp_path / "run", make)
    found = train(saver, source, until=1)
    peek(source)
    found += train(saver, source, until=until)
    saver, source = start(tmp_path / "run", make)
    saver.restore()
    peek(source)
    assert found + train(saver, source) == whole


@each_source
def test_a_count_from_the_middle_of_a_restored_epoch_is_refused(tmp_path, make):
    whole = train(*start(tmp_path / "whole", make))
    train(*start(tmp_path / "run", make), until=2)
    saver, source = start(tmp_path / "run", make)
    saver.restore()
    assert count(source) == 4
    with pytest.raises(its.Error, match=r"only a part.*save\(saver.step\)"):
        saver.loop(source)
    saver, source = start(tmp_path / "run", make)
    assert count(source) == 6
    assert train(saver, source) == whole[2:]


@each_source
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: type("State", (Counter,), {})()])
def test_training_before_the_loop_is_refused_until_it_is_saved(tmp_path, make, wrap):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    if (item := wrap(optimizer)) is not optimizer:
        item.optimizer = optimizer
    whole = train(*start(tmp_path / "whole", make))
    saver, source = start(tmp_path / "run", make, optimizer=item)
    peek(source), optimizer.step()
    with pytest.raises(its.Error, match=r"optimizer has stepped.*save\(saver.step\)"):
        saver.loop(source)
    saver.save(saver.step)
    assert train(saver, source) == whole[1:]


def test_steps_before_an_explicit_move_do_not_count_against_a_later_peek(tmp_path):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    saver, loader = start(tmp_path, SOURCES["loader"], optimizer=optimizer)
    count(loader), optimizer.step(), loader.set_epoch(0), peek(loader)
    assert train(saver, loader) == read(DATA)


def test_explicit_moves_are_kept(tmp_path):
    def first(name, source):
        peek(source)
        return train(*start(tmp_path / name, lambda: source), until=1)[0]

    (skipped := iter(DATA)).skip(2)
    (loaded := iter(DATA)).load_state_dict(skipped.state_dict())
    assert first("skip", skipped) == first("load", loaded) == read(DATA)[2]
    for name, make in [("ours", SOURCES["loader"]), ("torch's", SOURCES["seeded"])]:
        (loader := make()).set_epoch(3)
        (other := make()).set_epoch(3)
        peek(loader), loader.set_epoch(3)
        assert first(name, loader) == next(iter(other))
    switch = its.Switch({"a": DATA, "b": its.range(10, 20)})
    next(switch), switch.select("b"), next(switch), switch.select("a")
    switch.add("c", DATA)
    assert first("switch", switch) == read(DATA)[1]


def test_a_peek_at_a_pipeline_that_is_added_after_the_restore_is_taken_back(tmp_path):
    saver, switch = start(tmp_path, SOURCES["switch"])
    switch.add("more", its.range(4)), switch.select("more")
    assert train(saver, switch, until=1) == [0]
    saver, switch = start(tmp_path, SOURCES["switch"])
    saver.restore(), switch.add("more", its.range(4)), peek(switch)
    assert train(saver, switch) == [1, 2, 3]


def test_a_source_that_cannot_go_back_is_refused(tmp_path):
    saver, source = start(tmp_path / "a", Counter)
    peek(source)
    with pytest.raises(its.Error, match=r"cannot take those elements back.*save\(saver.step\)"):
        saver.loop(source)
    saver.save(saver.step)
    assert train(saver, source) == [2, 3, 4, 5, 6]
    saver, source = start(tmp_path / "b", Counter)
    assert count(source) == len(train(saver, source)) == 6


def test_torchdata_s_loader_may_be_looked_at_only_before_a_restore(tmp_path):
    library = pytest.importorskip("torchdata.stateful_dataloader")

    def make():
        return library.StatefulDataLoader(range(6), None)

    with warnings.catch_warnings(action="ignore"):
        saver, source = start(tmp_path, make)
        peek(source)
        assert train(saver, source, until=2) == [0, 1]
        saver, source = start(tmp_path, make)
        saver.restore(), peek(source)
        with pytest.raises(its.Error, match="cannot take those elements back"):
            saver.loop(source)
        saver.restore()
        assert train(saver, source) == [2, 3, 4, 5]


def test_one_rank_s_look_is_taken_back_or_refused_on_all(tmp_path):
    def job(group):
        data = iter(its.range(6).shard(group.rank, 2))
        saver = its.Saver(tmp_path, {"data": data}, group=group)
        if saver.restore() and group.rank:
            count(data)
        elif group.rank:
            peek(data)
        return train(saver, data, until=2)

    assert on_ranks(2, job) == [[0, 2], [1, 3]]
    assert all("before loop() on rank 1" in str(e) for e in on_ranks(2, job, errors=True))
