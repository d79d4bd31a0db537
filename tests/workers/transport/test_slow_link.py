"""A real Dask cluster behind a link that adds 50 ms each way, and allows 100 Mbit/s."""

import zlib

import numpy as np
import pytest

import iterstate as its
from iterstate.workers.hosting import remote_pipeline

from ...executors import dask_client, dask_warns
from ...relay import Relay
from ...support import read, restored, take, wait_for

pytestmark = [pytest.mark.slow, dask_warns]
SIZES = [10**3, 10**4, 10**5, 20 * 10**6, 10**6, 10**3]


@pytest.fixture(scope="module")
def near():
    with dask_client(2) as client:
        yield client


@pytest.fixture(scope="module")
def relay(near):
    with Relay(near.cluster.scheduler.port) as found:
        yield found


@pytest.fixture(scope="module")
def client(near, relay):
    with type(near)(f"tcp://127.0.0.1:{relay.port}", set_as_default=False) as found:
        yield found


def noise(pipeline, **options):
    """Turn each size into as many bytes, which cannot be compressed."""
    return pipeline.map(lambda size: np.random.default_rng(size).bytes(size), **options)


def digests(elements):
    return [(len(element), zlib.crc32(element)) for element in elements]


def tasks_fetched(near):
    return sum(near.run(lambda dask_worker: dask_worker.transfer_outgoing_count_total).values())


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize("kind", ["map", "lanes"])
def test_elements_of_all_sizes_arrive_once_across_a_save_and_a_restore(
    client, relay, tmp_path, kind
):
    def pipeline(**options):
        if kind == "map":
            return noise(its.from_sequence(SIZES), **options)
        return its.lanes(lambda i: noise(its.from_sequence(SIZES[i::2])), 2, **options)

    before = relay.down.bytes
    with iter(pipeline(workers=2, executor=client)) as iterator:
        head = take(iterator, 4)
        its.Saver(tmp_path, {"data": iterator}).save(1)
    with iter(pipeline(workers=2, executor=client)) as iterator:
        assert its.Saver(tmp_path, {"data": iterator}).restore() == 1
        assert digests(head + list(iterator)) == digests(read(pipeline()))
    assert sum(SIZES) < relay.down.bytes - before < 1.2 * sum(SIZES)


@pytest.mark.soak
def test_large_inputs_reach_a_map(client):
    inputs = noise(its.from_sequence([10**3, 20 * 10**6]))
    assert read(inputs.map(zlib.crc32, workers=2, executor=client)) == read(inputs.map(zlib.crc32))


@pytest.mark.soak
def test_a_state_that_is_long_on_the_way_is_saved_whole_and_sent_back_once(
    client, relay, monkeypatch
):
    def pipeline(**options):
        held = noise(its.range(10**5, 10**5 + 300)).shuffle(buffer=200).map(zlib.crc32)
        return its.lanes(lambda _: held, 1, **options)

    monkeypatch.setattr(remote_pipeline, "_ANSWER_SECONDS", 1.5)  # The 20 MB take 1.6 s or more.
    monkeypatch.setattr(remote_pipeline, "_ANCHORS_PER_ANSWER", 0)
    with iter(pipeline(workers=1, executor=client)) as hosted, iter(pipeline()) as local:
        assert take(hosted, 5) == take(local, 5)
        state = hosted.state_dict()
        assert zlib.crc32(str(state).encode()) == zlib.crc32(str(local.state_dict()).encode())
        before = relay.up.bytes
        with restored(pipeline(workers=1, executor=client), state) as resumed:
            assert list(resumed) == list(local)
    assert 19e6 < relay.up.bytes - before < 25e6


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["map", "lanes"])
def test_small_elements_take_few_round_trips(near, client, kind):
    numbers, options = its.range(10_000), {"workers": 2, "executor": client}

    def pad(x):
        return x.to_bytes(1000)

    if kind == "map":
        pipeline = numbers.map(pad, **options)
    else:
        pipeline = its.lanes(lambda i: numbers.shard(i, 4).map(pad), 4, **options)
    before = tasks_fetched(near)
    batches = read(pipeline.batch(500, collate=list))
    assert [int.from_bytes(x) for batch in batches for x in batch] == list(range(10_000))
    assert tasks_fetched(near) - before < 35


def test_large_elements_after_small_ones_are_not_all_read_ahead(near, tmp_path):
    def grow(x):
        (tmp_path / str(x)).touch()
        return bytes(1000 if x < 10 else 5 * 10**6)

    with iter(its.lanes(lambda _: its.range(999).map(grow), 1, executor=near)) as iterator:
        take(iterator, 11)
        assert len(list(tmp_path.iterdir())) < 35


def test_closing_in_the_middle_of_a_transfer_leaves_the_client_working(client, relay):
    before = relay.down.bytes
    with iter(noise(its.from_sequence([1, 10**7]), workers=1, executor=client)) as iterator:
        next(iterator)
        wait_for(lambda: relay.down.bytes - before > 10**6)
    assert client.submit(abs, -1).result() == 1
