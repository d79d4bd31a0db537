"""The DataLoader with samplers and data sets as other people write them."""

import argparse
import gc
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import types

import numpy as np
import pytest

import iterstate as its

from ....support import plain, python, take

torch = pytest.importorskip("torch")

from torch.utils import data  # noqa: E402

from iterstate.integrations.torch import DataLoader  # noqa: E402

from .loaders import Cursor, Endless, Noisy, Rows, in_new_process, seed_all  # noqa: E402
from .scripts import Rewinding, catching  # noqa: E402


def assert_resumes(make, steps=2, passes=2):
    """Save after some steps, and compare the rest of that pass and the next ones."""
    batches = iter(loader := make())
    take(batches, steps)
    state = loader.state_dict()
    expected = [list(batches), *(list(loader) for _ in range(passes - 1))]
    seed_all(99)
    (other := make()).load_state_dict(state)
    assert plain([list(other) for _ in range(passes)]) == plain(expected) and expected[0]


def test_a_stream_may_rewind_in_iter_or_give_an_iterator_that_has_only_next():
    class OnlyNext(data.IterableDataset):
        def __iter__(self):
            return type("Bare", (), {"__next__": iter(range(5)).__next__})()

    for make in OnlyNext, lambda: Rewinding(fails=False):
        assert plain(list(DataLoader(make(), 2))) == plain(list(data.DataLoader(make(), 2)))
        assert_resumes(lambda make=make: DataLoader(make(), 2))


RUNS = {
    "object": (argparse.Namespace, lambda run, n: setattr(run, "step", n)),
    "dict": (dict, lambda run, n: run.update(step=n)),
    "list": (list, lambda run, n: run.append(n)),
}


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize("role", ["sampler", "dataset"])
@pytest.mark.parametrize("until", [3, 5])
def test_a_restore_leaves_alone_what_a_sampler_or_stream_only_refers_to(
    tmp_path, kind, role, until
):
    class Referring(data.IterableDataset):
        def __init__(self, run):
            self.run = run

        def __iter__(self):
            return iter(range(3))

    def train(until):
        run = RUNS[kind][0]()
        RUNS[kind][1](run, 0)
        loader = DataLoader(**{"dataset": Rows(), role: Referring(run)})
        saver = its.Saver(tmp_path, {"run": run, "data": loader})
        for step, _ in saver.loop(loader, until=until):
            before = repr(run)
            RUNS[kind][1](run, step)
        return before, repr(run)

    assert train(until)[1] == train(until + 1)[0]


def test_a_stream_s_own_changes_to_another_object_are_restored():
    class Counting(data.IterableDataset):
        def __init__(self):
            self.counts = types.SimpleNamespace(passes=0)

        def __iter__(self):
            self.counts.passes += 1
            return iter([self.counts.passes] * 3)

    list(loader := DataLoader(Counting(), None))
    (other := DataLoader(Counting(), None)).load_state_dict(loader.state_dict())
    assert list(other) == [2, 2, 2]


def test_the_order_and_the_noise_follow_torch_s_generators():
    def epoch(**options):
        return torch.cat(list(DataLoader(Noisy(), 2, True, **options))).tolist()

    seed_all(1)
    first, made_anew = epoch(), epoch()
    assert first != made_anew and (seed_all(1) or epoch()) == first != (seed_all(2) or epoch())
    loader = DataLoader(Noisy(), generator=(generator := torch.Generator()))
    assert len({repr(generator.manual_seed(3) and list(loader)) for _ in range(2)}) == 1


def test_a_sampler_may_keep_a_generator():
    class Keeping(data.Sampler):
        def __init__(self):
            self.order = (index for index in range(7))

        def __iter__(self):
            yield from self.order

    assert_resumes(lambda: DataLoader(Rows(), 2, sampler=Keeping()), passes=1)


@pytest.mark.parametrize("options", [{}, {"seed": 0}])
def test_getitems_gets_whole_batches_although_something_draws(options):
    class Padding(Rows):
        def __getitems__(self, indices):
            return [torch.arange(max(indices) + 1.0) * index for index in indices]

    def masking(rows):
        return torch.stack(rows) * torch.rand(())

    assert_resumes(
        lambda: DataLoader(data.Subset(Padding(), range(7)), 2, collate_fn=masking, **options)
    )


class WithEpoch(Rows):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch or 0


class StreamWithEpoch(WithEpoch, data.IterableDataset):
    def __iter__(self):
        return ((self.epoch or 0) + random.random() / 2 for _ in range(2))


@pytest.mark.parametrize("options", [{}, {"seed": 0}])
def test_the_saver_s_loop_tells_a_data_set_its_epoch(tmp_path, options):
    seen = []
    for until in 9, 16:
        saver = its.Saver(tmp_path, {"data": (loader := DataLoader(WithEpoch(), None, **options))})
        seen += [epoch for _, epoch in saver.loop(loader, until=until)]
    assert seen == [0] * 7 + [1] * 7 + [2] * 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", [WithEpoch, StreamWithEpoch])
def test_persistent_workers_see_what_the_script_changes(kind):
    def run(first, state=None):
        seed_all(1)
        loader, seen = DataLoader(kind(), None, num_workers=1, persistent_workers=True), []
        if state:
            loader.load_state_dict(state)
        for epoch in range(first, 3):
            loader.dataset.epoch = epoch
            seen.append((list(loader), loader.state_dict()))
        return seen

    whole = in_new_process(run, 0)
    assert [{int(x) for x in rows} for rows, _ in whole] == [{0}, {1}, {2}]
    assert in_new_process(run, 2, whole[1][1])[0][0] == whole[2][0]


@pytest.mark.parametrize("make", [np.random.RandomState, np.random.default_rng, random.Random])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_the_generators_of_a_data_set_and_a_collator_are_restored(make, is_lazy):
    class Drawing(Rows):
        def __init__(self):
            self.rng = None if is_lazy else make(0)

        def __call__(self, rows):
            self.rng = self.rng or make(0)
            return [row + self.rng.random() for row in rows]

        def __getitem__(self, index):
            return self([index])[0]

    assert_resumes(lambda: DataLoader(Drawing(), 2, True, collate_fn=Drawing()))


def test_a_batch_that_raises_is_passed_over_only_if_the_script_reads_on():
    class Failing(Rows):
        def __getitem__(self, index):
            return index if index != 2 else open("/nonexistent")

    assert list(catching(iter(DataLoader(Failing(), None)))) == [0, 1, 3, 4, 5, 6]
    batches = iter(loader := DataLoader(Failing(), None))
    with pytest.raises(FileNotFoundError):
        list(batches)
    (other := DataLoader(Failing(), None)).load_state_dict(loader.state_dict())
    assert other.position == 2


def test_a_stream_that_is_its_own_iterator_is_loaded_after_iter():
    class Opening(Cursor, data.IterableDataset):
        def __init__(self):
            pass

        def __iter__(self):
            self.place = Cursor()
            return self

        def __next__(self):
            return next(self.place)

        def state_dict(self):
            return self.place.state_dict()

        def load_state_dict(self, state):
            self.place.load_state_dict(state)

    assert_resumes(lambda: DataLoader(Opening(), None), steps=4)


def test_a_state_from_before_the_first_batch_has_the_stream_s_own():
    stream = type("Stream", (Cursor, data.IterableDataset), {})
    next(advanced := stream())
    (loader := DataLoader(stream(), None)).load_state_dict(DataLoader(advanced, None).state_dict())
    assert list(loader) == [2, 3, 4, 5]


def test_a_state_from_before_the_first_pass_has_the_sampler_s_generator():
    def make(seed):
        sampler = data.RandomSampler(Rows(), generator=torch.Generator().manual_seed(seed))
        return DataLoader(Rows(), None, sampler=sampler)

    (other := make(2)).load_state_dict((loader := make(1)).state_dict())
    assert list(other) == list(loader)


def test_a_subclass_may_make_its_batch_sampler_endless():
    class Infinite(DataLoader):
        def __init__(self):
            super().__init__(range(7), 2, sampler=data.DistributedSampler(range(7), 1, 0))
            object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
            self.batches = super().__iter__()

        def __iter__(self):
            return itertools.islice(self.batches, 4)

    class Repeating:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    def epochs(loader, first):
        return [loader.sampler.set_epoch(n) or plain(list(loader)) for n in range(first, first + 2)]

    first = epochs(loader := Infinite(), 0)
    (other := Infinite()).load_state_dict(loader.state_dict())
    assert epochs(other, 2) == epochs(loader, 2) and first[0] != first[1]


def test_a_subclass_that_cuts_its_own_epochs_is_saved_only_between_them(tmp_path):
    class Cutting(DataLoader):
        def __init__(self):
            super().__init__(range(7), None, sampler=Endless())
            self.batches = super().__iter__()

        def __len__(self):
            return 4

        def __iter__(self):
            return itertools.islice(self.batches, len(self))

    list(loader := Cutting())
    state, expected = loader.state_dict(), list(loader)
    (other := Cutting()).load_state_dict(state)
    assert list(other) == expected
    take(other, 2)
    with pytest.raises(its.Error, match="between epochs.*persistent_workers"):
        other.state_dict()
    with pytest.raises(its.Error, match="persistent_workers"):
        list(its.Saver(tmp_path, {"data": (loader := Cutting())}).loop(loader, until=9))


def test_a_change_that_the_script_made_to_the_data_must_be_made_again():
    def relabel(loader):
        loader.dataset[:] = [row + 10 for row in loader.dataset]

    def restored(**options):
        (other := DataLoader(list(range(5)), None)).load_state_dict(state, **options)
        return other

    list(loader := DataLoader(list(range(5)), None))
    relabel(loader)
    take(batches := iter(loader), 2)
    state = loader.state_dict()
    with pytest.raises(its.MismatchError, match="make the change again"):
        list(restored())
    relabel(other := restored())
    assert list(other) == list(batches) == [12, 13, 14]
    assert list(restored(allow={"data"})) == [2, 3, 4]


def test_a_data_set_s_length_may_follow_its_epoch():
    class Growing(WithEpoch):
        def __len__(self):
            return 4 + 2 * (self.epoch or 0)

        def __getitem__(self, index):
            return index

    def run(state=None):
        seed_all(bool(state))
        loader, seen = DataLoader(Growing(), None, shuffle=True), []
        if state:
            loader.load_state_dict(state)
        for epoch in range(loader.epoch, 3):
            loader.dataset.set_epoch(epoch)
            seen += [(row, loader.state_dict()) for row in loader]
        return seen

    whole = run()
    assert [row for row, _ in run(whole[6][1])] == [row for row, _ in whole[7:]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_persistent_workers_follow_the_epoch_of_a_hugging_face_stream():
    datasets = pytest.importorskip("datasets")

    def run(kind):
        rows = datasets.Dataset.from_dict({"x": range(16)}).to_iterable_dataset(num_shards=4)
        rows = rows.shuffle(seed=1, buffer_size=3)
        loader = kind(rows, 2, num_workers=2, persistent_workers=True)
        return [rows.set_epoch(epoch) or plain(list(loader)) for epoch in range(4)]

    assert in_new_process(run, DataLoader) == in_new_process(run, data.DataLoader)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "seed": 0}])
def test_if_samples_are_gone_the_epoch_starts_again(options):
    take(batches := iter(loader := DataLoader(list(range(9)), None, **options)), 4)
    other = DataLoader(rest := [0, *range(2, 9)], None, **options)
    with pytest.raises(its.MismatchError, match='allow={"data"}'):
        other.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="restored although") as caught:
        other.load_state_dict(loader.state_dict(), allow={"data"})
    assert "starts again" in str(caught[0].message) and sorted(other) == rest and batches


@pytest.mark.slow
@pytest.mark.soak
def test_a_loader_that_keras_s_fit_reads_is_refused():
    pytest.importorskip("keras")
    code = """
        import keras, torch
        from iterstate.integrations.torch import DataLoader
        loader = DataLoader(torch.utils.data.TensorDataset(torch.ones(8, 1), torch.ones(8, 1)), 2)
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        saving = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: loader.state_dict())
        try:
            model.fit(loader, callbacks=[saving], verbose=0)
        except its.Error as error:
            print(error)
    """
    assert "train_on_batch" in python(code, env={"KERAS_BACKEND": "torch"})


@pytest.mark.slow
def test_a_program_that_a_worker_starts_can_be_terminated():
    def run_and_end(_):
        with subprocess.Popen(["sleep", "20"]) as program:
            program.terminate()
        return program.returncode

    loader = DataLoader(range(1), num_workers=1, collate_fn=run_and_end)
    assert in_new_process(list, loader) == [-15]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
def test_workers_stop_at_a_break_and_leave_no_descriptors():
    def run():
        gc.disable()
        loader, counts = DataLoader(range(99), num_workers=2, collate_fn=list), []
        for _ in range(4):
            take(loader, 2)
            assert not multiprocessing.active_children()
            counts.append(len(os.listdir("/proc/self/fd")))
        take(DataLoader(range(99), num_workers=1, persistent_workers=True), 2)
        return counts, multiprocessing.active_children()

    counts, children = in_new_process(run)
    assert counts[-1] <= counts[0] + 4 and not children  # A queue's thread closes its own.


def test_it_takes_a_type_and_warns_as_torch_s_does():
    class Longer(data.IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            return iter(range(2))

    loader = DataLoader[torch.Tensor](Longer())
    assert len(loader) == 1
    with pytest.warns(UserWarning, match="reported to be 1"):
        list(loader)


@pytest.mark.slow
@pytest.mark.parametrize("is_installed", [False, True])
def test_it_takes_torchdata_s_place(is_installed):
    pytest.importorskip("torchdata")
    code = f"""
        from importlib.machinery import PathFinder
        find = PathFinder.find_spec
        hidden = {"accelerate"!r}, {"" if is_installed else "torchdata"!r}
        PathFinder.find_spec = lambda n, *a: None if n in hidden else find(n, *a)
        from iterstate.integrations.torch import DataLoader, replace_torchdata
        replace_torchdata()
        import torchdata.stateful_dataloader
        from torchdata.stateful_dataloader import StatefulDataLoader
        same = torchdata.stateful_dataloader.StatefulDataLoader is StatefulDataLoader is DataLoader
        print(same)
    """
    assert python(code).strip() == "True"


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.filterwarnings("ignore")
def test_lhotse_s_bucketing_sampler_resumes_with_workers():
    lhotse = pytest.importorskip("lhotse")
    from lhotse.dataset import DynamicBucketingSampler
    from lhotse.testing.dummies import dummy_cut

    class Names:
        def __getitem__(self, cuts):
            return [cut.id for cut in cuts], random.random()

    def run(first=0, state=None):
        seed_all(bool(state))
        cuts = lhotse.CutSet.from_cuts(dummy_cut(n, duration=1 + n % 7) for n in range(60))
        sampler = DynamicBucketingSampler(cuts, max_duration=20, num_buckets=3, shuffle=True)
        loader, seen = DataLoader(Names(), None, sampler=sampler, num_workers=2), []
        if state:
            loader.load_state_dict(state)
        for epoch in range(first, 2):
            sampler.set_epoch(epoch)
            seen += [(batch, epoch, loader.state_dict()) for batch in loader]
            seen.append((None, epoch + 1, loader.state_dict()))
        return seen

    whole = in_new_process(run)
    assert len({name for batch, *_ in whole if batch for name in batch[0]}) == 60
    for at, (_, epoch, state) in enumerate(whole, 1):
        assert [x[0] for x in in_new_process(run, epoch, state)] == [x[0] for x in whole[at:]], at
