"""Pipelines in workers give the stream and the states that they give with none."""

import dataclasses
import json
import logging
import os
import threading
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iterstate as its

from ..compositions import build, recipes
from ..executors import KINDS, dask_warns, executor_of
from ..support import our_threads, plain, python, read, restored, state_after, take, wait_for
from .helpers import TEN, fail_on

pytestmark = dask_warns


@pytest.fixture(scope="module", params=KINDS)
def executor(request):
    with executor_of(request.param) as found:
        yield found


def in_this_process(executor):
    return executor == "thread" or type(executor).__name__ == "ThreadPoolExecutor"


def lane(i):
    documents = its.range(i, 2000, 4).random_map(lambda x, rng: np.full(rng.integers(1, 30), x))
    return documents.shuffle(buffer=50).pack(32)


def rows(**options):
    return its.lanes(lane, 4, **options).batch(3)


@pytest.mark.slow
def test_the_stream_and_its_states_are_those_of_a_run_without_workers(executor):
    with iter(rows(workers=2, executor=executor)) as hosted, iter(rows()) as local:
        assert hosted.state_dict() == local.state_dict()
        for count, (ours, theirs) in enumerate(zip(hosted, local, strict=True)):
            assert plain(ours) == plain(theirs)
            if count % 37 == 0:
                assert hosted.state_dict() == local.state_dict()
        assert count > 200 and hosted.state_dict() == local.state_dict()


@pytest.mark.slow
def test_a_state_from_without_workers_goes_on_in_workers(executor):
    with restored(rows(workers=2, executor=executor), state_after(rows(), 50)) as iterator:
        assert plain(list(iterator)) == plain(read(rows())[50:])


@pytest.mark.slow_except("thread-iter")
@pytest.mark.parametrize("wrap", [iter, its.Loader])
def test_closing_keeps_the_whole_state(executor, wrap):
    def used(pipeline):
        with wrap(pipeline.filter(bool)) as data:
            take(data, 70)
        return data.state_dict()

    assert used(rows(workers=2, executor=executor)) == used(rows())


def test_everything_upstream_of_a_prefetch_runs_in_the_worker(executor):
    def where(_):
        return os.getpid(), threading.get_ident()

    places = read(its.range(50).flat_map(lambda x: [where(x)]).prefetch(8, executor=executor))
    assert len(places) == 50 and where(0) not in places
    assert (os.getpid() in dict(places)) == in_this_process(executor)


def test_an_error_comes_at_its_own_position_with_its_type_and_traceback(executor):
    class Rotten(Exception):
        def __init__(self, number, reason):
            super().__init__(f"{number} is {reason}")

    def taste(x):
        if x == 301:
            raise Rotten(x, "rotten")
        return x

    pipeline = its.lanes(lambda i: its.range(i, 600, 2).map(taste), 2, workers=2, executor=executor)
    with iter(pipeline) as iterator:
        assert take(iterator, 301) == list(range(301))
        for _ in range(2):
            with pytest.raises(Rotten, match="301 is rotten") as caught:
                next(iterator)
        shown = str(caught.value.__notes__) + str(list(caught.traceback))
        assert "map, at position 150" in shown and ("taste" in shown or __file__ in shown)
        assert iterator.skip(1) == 1 and sorted(iterator) == list(range(302, 600))


def test_warnings_and_log_records_reach_the_trainer(executor, caplog):
    def grumble(x):
        if x == 3:
            warnings.warn("three is odd", stacklevel=1)
        return 1 // (x - 5)

    pipeline = TEN.map(grumble, on_error="skip").prefetch(4, executor=executor)
    with pytest.warns(UserWarning, match="three is odd"), caplog.at_level(logging.WARNING):
        assert len(read(pipeline)) == 9
    assert caplog.text.count("skipped the element at position 5") == 1


@pytest.mark.slow
@pytest.mark.soak_except("thread", "process")
def test_maps_with_workers_caches_and_epochs_work_inside_and_around(executor, tmp_path):
    def epochs(folder, inner, **options):
        def cached(i, seed):
            numbers = its.range(i, 90, 3).map(lambda x: x * x, **inner)
            return numbers.cache(folder / "inside").shuffle(buffer=9, seed=seed).map(abs).cache()

        def lanes(seed):
            def varying(i):
                return its.zip(cached(i, seed), its.range(30).shuffle(seed=seed + 1)).map(sum)

            return its.lanes(varying, 3, **options)

        both = its.zip(lanes(0).map(float, workers=2), lanes(2).cache(folder / "around"))
        with its.Loader(both.prefetch(2)) as loader:
            return [list(loader) for _ in range(3)]

    expected = epochs(tmp_path / "a", {})
    inner = {"workers": 1, "executor": "process"}
    assert epochs(tmp_path / "b", inner, workers=2, executor=executor) == expected
    assert expected[0] != expected[1]


@pytest.mark.slow
def test_a_warning_that_is_an_error_in_the_trainer_is_raised(executor):
    def grumble(x):
        if x % 100 == 40:
            warnings.warn(f"number {x}", stacklevel=1)

    with pytest.raises(UserWarning, match="number 40"):
        read(its.range(99).map(grumble).prefetch(64, executor=executor))
    with pytest.raises(UserWarning, match="number 140"):
        read(its.range(100, 199).map(grumble, workers=1, executor=executor))


@pytest.mark.slow
def test_a_value_that_changes_between_epochs_reaches_the_workers(executor):
    limit = {"below": 3}
    speed = {"workers": 1, "executor": executor}
    lanes = its.lanes(lambda _: TEN.filter(lambda x: x < limit["below"]), 1, **speed)
    with its.Loader(lanes.map(lambda _: limit["below"], **speed)) as loader:
        assert list(loader) == [3] * 3
        limit["below"] = 8
        assert list(loader) == [8] * 8


@pytest.mark.slow_except("thread")
def test_a_later_shard_has_only_its_own_elements_made(executor):
    pipeline = its.range(40).map(fail_on(7)).prefetch(4, executor=executor).shard(2, 3)
    with iter(pipeline) as iterator:
        head = take(iterator, 5)
        assert head + list(restored(pipeline, iterator.state_dict())) == list(range(2, 40, 3))


@pytest.mark.slow_except("thread")
def test_a_buffer_after_the_worker_keeps_its_form(executor, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(99)))
    lines = its.read_jsonl(tmp_path / "a.jsonl")
    for save in ("contents", "replay"):
        hosted = lines.prefetch(9, executor=executor).shuffle(buffer=9, save=save)
        assert state_after(hosted, 70) == state_after(lines.shuffle(buffer=9, save=save), 70)


@pytest.mark.slow_except("thread")
@pytest.mark.filterwarnings("ignore:.*draws alike on all ranks")
@settings(max_examples=8)
@given(recipes, st.integers(0, 12))
def test_any_composition_is_exact_in_a_worker(executor, tmp_path_factory, recipe, count):
    pipeline = build(recipe, tmp_path_factory.getbasetemp())
    hosted, state = pipeline.prefetch(6, executor=executor), state_after(pipeline, count // 2)
    with restored(hosted, state) as ours, restored(pipeline, state) as theirs:
        assert take(ours, count) == take(theirs, count)
        assert ours.state_dict() == theirs.state_dict()
        assert list(ours) == list(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["thread", "process"])
def test_the_same_workers_serve_all_epochs_and_keep_their_caches(kind):
    def made_by(i):
        return its.range(5).map(lambda _: (os.getpid(), threading.get_ident(), os.urandom(8)))

    with its.Loader(its.lanes(lambda i: made_by(i).cache(), 6, workers=3, executor=kind)) as loader:
        first, second = list(loader), list(loader)
    assert first == second and len({element[:2] for element in first}) == 3


def test_the_lanes_of_a_worker_share_one_copy_of_their_data():
    table = list(range(99))
    where = TEN.map(lambda _: (os.getpid(), id(table)))
    lanes = its.lanes(lambda _: where.map(tuple), 6, workers=2, executor="process")
    assert len(set(read(lanes))) == 2


@pytest.mark.parametrize("n", [1, 2, 9])
def test_a_prefetch_reads_no_further_ahead_than_it_is_told(n):
    with executor_of("thread pool") as pool:
        calls = []
        with iter(its.range(999).map(lambda x: calls.append(x)).prefetch(n, executor=pool)) as data:
            for count in range(1, 200):
                next(data)
                assert len(calls) <= count + n
            wait_for(lambda: len(calls) > count)


def test_lanes_read_a_bounded_amount_ahead():
    made = []
    megabytes = its.range(10**6).map(lambda _: made.append(0) or np.zeros(1 << 20, np.uint8))
    with iter(its.lanes(lambda _: megabytes, 4, workers=2)) as iterator:
        for count in range(1, 300):
            next(iterator)
            assert len(made) <= count + 4 * 20  # At most nine chunks of two for each lane.


@pytest.mark.slow
def test_a_dropped_iterator_leaves_no_thread():
    before, iterator = set(our_threads()), iter(rows(workers=2, executor="process"))
    next(iterator)
    del iterator
    wait_for(lambda: set(our_threads()) <= before)


def test_closing_wakes_a_reader_that_waits_for_a_worker():
    entered, release = threading.Event(), threading.Event()
    stalled = TEN.map(lambda _: (entered.set(), release.wait()))
    iterator = iter(its.lanes(lambda _: stalled, 2, workers=1))
    threading.Thread(target=lambda: (entered.wait(), iterator.close())).start()
    with pytest.raises(RuntimeError, match="closed"):
        next(iterator)
    release.set()


def test_classes_of_a_notebook_travel_in_elements_and_buffers():
    @dataclasses.dataclass
    class Sample:
        number: int

    pipeline = its.range(300).map(Sample).shuffle(buffer=20)
    assert read(pipeline.prefetch(50, executor="process")) == read(pipeline)


@pytest.mark.slow
def test_what_cannot_be_pickled_is_an_error_at_its_position_with_the_way_out():
    lock = threading.Lock()
    with pytest.raises(TypeError, match='cannot be sent to a worker.*Use executor="thread"'):
        read(TEN.map(lambda _: lock).prefetch(2, executor="process"))
    odd_one = its.range(99).map(lambda x: threading.Lock() if x == 50 else x)
    with iter(odd_one.prefetch(64, executor="process")) as iterator:
        assert take(iterator, 50) == list(range(50))
        with pytest.raises(TypeError, match="cannot pickle"):
            next(iterator)


@pytest.mark.slow
def test_sparse_tensors_and_the_attributes_of_tensors_arrive():
    torch = pytest.importorskip("torch")

    def tensors(x):
        (dense := torch.ones(2)).origin = x
        return dense, dense.to_sparse()

    found = read(TEN.map(tensors).prefetch(4, executor="process"))
    assert [(dense.origin, sparse.is_sparse) for dense, sparse in found] == [(x, True) for x in TEN]


@pytest.mark.slow
def test_global_seed_works_in_a_process_and_is_refused_on_a_thread():
    seeded = TEN.map(lambda _: np.random.random(), global_seed=1)
    assert read(seeded.prefetch(2, executor="process").prefetch(2)) == read(seeded)
    with pytest.raises(ValueError, match='global_seed.*executor="process"'):
        its.lanes(lambda _: seeded, 2, workers=2)


def test_to_device_is_refused_in_another_process_with_the_way_out():
    moved = TEN.to_device(json.dumps)
    assert len(read(its.lanes(lambda _: moved, 2, workers=2))) == 20
    with pytest.raises(ValueError, match="to_device cannot run in a worker.*Put it after"):
        its.lanes(lambda _: moved, 2, workers=2, executor="process")
    with pytest.raises(ValueError, match="to_device cannot run in a worker"):
        read(TEN.interleave(lambda _: moved, cycle=1).prefetch(2, executor="process"))


@pytest.mark.soak
@pytest.mark.slow
def test_lanes_whose_files_exceed_the_trainers_descriptors_are_restored(tmp_path):
    for number in range(128):
        lines = (f"{number}-{line}\n" for line in range(20))
        (tmp_path / f"{number:03}.txt").write_text("".join(lines))
    code = """
        import resource
        from itertools import islice

        class OwnReader(its.Stage):
            file = None

            def __init__(self, upstream, path):
                self.upstream, self.path = upstream, path

            def read(self, n):
                self.file = self.file or open(self.path)
                return [self.file.readline() for _ in self.upstream.read(n)]

            def save(self):
                return self.file.tell() if self.file else 0

            def restore(self, state):
                self.file = open(self.path)
                self.file.seek(state)

            def close(self):
                if self.file:
                    self.file.close()

        def lanes(read, **options):
            def lane(i):
                paths = its.files(f"{sys.argv[1]}/*.txt").shard(i, 64)
                lines = paths.interleave(read, cycle=2)
                return lines.shuffle(buffer=3, save="replay" if i % 2 else "contents")

            return its.lanes(lane, 64, **options)

        readers = its.read_lines, lambda path: its.range(20).apply(OwnReader, path)
        wholes = [list(lanes(read)) for read in readers]
        resource.setrlimit(resource.RLIMIT_NOFILE, (110, 110))
        for number, (read, whole) in enumerate(zip(readers, wholes)):
            pipeline, run = lanes(read, workers=2, executor="process"), f"{sys.argv[1]}/{number}"
            with iter(pipeline) as first, iter(pipeline) as second:
                head = list(islice(first, 200))
                its.Saver(run, {"data": first}).save(1)
                assert its.Saver(run, {"data": second}).restore() == 1
                assert second.state_dict() == first.state_dict()
                assert head + list(second) == whole and len(whole) == 128 * 20
    """
    python(code, tmp_path)


def test_a_skip_just_after_a_restore_jumps_and_makes_no_element():
    pipeline = its.range(10**12).map(fail_on(10**6)).prefetch(2, executor="process")
    with restored(pipeline, state_after(its.range(10**12).map(fail_on(10**6)), 5)) as iterator:
        iterator.skip(10**11)
        assert take(iterator, 2) == [10**11 + 5, 10**11 + 6]


@pytest.mark.parametrize("bad", [{"workers": -1}, {"workers": 1, "executor": "fiber"}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValueError, match="workers|executor"):
        rows(**bad)
    with pytest.raises(ValueError, match="executor"):
        TEN.prefetch(0, executor="fiber")
