"""What remote readers fetch ahead, counted at a real server."""

import functools
import gzip
import itertools
import json
import os
import random
import re
import signal
import threading

import numpy as np
import pytest

import iterstate as its

from .. import formats
from ..support import our_threads, python, read, restored, spawn, state_after, take, wait_for
from .sample_files import csv_bytes

SIZE, PER_FILE, FILES = 1000, 256, 32
BLOCK = 64


@functools.cache
def payload(number):
    return f"{number:08}{random.Random(number).randbytes(SIZE // 2 - 4).hex()}"


def as_lines(texts):
    return "".join(f"{text}\n" for text in texts).encode()


def as_json_lines(texts):
    return as_lines(map(json.dumps, texts))


def as_parquet(texts):
    return formats.parquet([{"a": x} for x in texts], row_group_size=BLOCK, write_statistics=False)


def joined(texts):
    return "".join(texts).encode()


# For each format: its reader, how to write some payloads, and how to get one back from an element.
FORMATS = {
    "lines": (its.read_lines, as_lines, str),
    "jsonl": (its.read_jsonl, as_json_lines, str),
    "gzip": (its.read_jsonl, lambda xs: gzip.compress(as_json_lines(xs), 1), str),
    "csv": (its.read_csv, lambda xs: csv_bytes({"a": x, "b": 1} for x in xs), lambda x: x["a"]),
    "tfrecord": (its.read_tfrecord, lambda xs: formats.tfrecord(map(str.encode, xs)), bytes.decode),
    "tar": (
        its.read_webdataset,
        lambda xs: formats.webdataset([{"__key__": x[:8], "a": x.encode()} for x in xs]),
        lambda sample: sample["a"].decode(),
    ),
    "parquet": (
        its.read_parquet,
        as_parquet,
        lambda row: row["a"],
    ),
    "records": (functools.partial(its.read_records, record_bytes=SIZE), joined, bytes.decode),
    "tokens": (
        functools.partial(its.read_tokens, length=SIZE, dtype="uint8"),
        joined,
        lambda window: window.tobytes().decode(),
    ),
}
INDEXED = ["jsonl", "tfrecord", "tar", "parquet", "records", "tokens"]
ALWAYS_INDEXED = ["records", "tokens"]

pytestmark = pytest.mark.usefixtures("cache")


class Bucket:
    """Files of one format on a server. Each payload starts with its number."""

    def __init__(self, url, options, server, put, name, files, per_file):
        self.reader, write, self.unwrap = FORMATS[name]
        self.name, self.options, self.server, self.count = name, options, server, files * per_file
        self.pattern, self.size = f"{url}/d/*.bin", 0
        for file in range(files):
            content = write(list(map(payload, range(file * per_file, (file + 1) * per_file))))
            put(f"d/{file:03}.bin", content)
            self.size += len(content)

    def stream(self):
        return self.reader(self.pattern, storage_options=self.options)

    def paths(self):
        return its.files(self.pattern, storage_options=self.options)

    def indexed(self):
        more = {} if self.name in ALWAYS_INDEXED else {"indexed": True}
        return self.reader(self.pattern, storage_options=self.options, **more)

    def numbers(self, elements):
        texts = list(map(self.unwrap, elements))
        assert all(text == payload(int(text[:8])) for text in texts[::37])
        return [int(text[:8]) for text in texts]


@pytest.fixture
def on_web(web):
    def make(name, files=4, per_file=PER_FILE):
        return Bucket(web.url, None, web, web.files.__setitem__, name, files, per_file)

    return make


@pytest.fixture
def on_s3(proxied_s3):
    url, options, proxy, fs = proxied_s3

    def make(name, files=4, per_file=PER_FILE):
        put = lambda key, content: fs.pipe_file(f"{url}/{key}", content)  # noqa: E731
        return Bucket(url, options, proxy, put, name, files, per_file)

    return make


def span_of(request):
    first, last = map(int, re.findall(r"\d+", request.headers.get("range", "0-0")))
    return range(first, last + 1)


def settle():
    wait_for(lambda: not any(thread.name == "iterstate-fetch" for thread in threading.enumerate()))


def epoch_on_two_ranks(lane):
    return [x for rank in (0, 1) for x in its.lanes(lane, 16, rank=rank, world_size=2)]


@pytest.mark.soak_except("lines", "gzip", "tar", "parquet")
@pytest.mark.parametrize("name", FORMATS)
def test_lanes_that_divide_the_files_fetch_each_byte_once(on_s3, name):
    bucket = on_s3(name, FILES, 2 * PER_FILE if name == "tokens" else PER_FILE)  # It takes samples.
    paths = bucket.paths()
    bucket.server.forget()
    found = epoch_on_two_ranks(
        lambda i: paths.shuffle().shard(i, 16).interleave(bucket.reader, cycle=2)
    )
    assert sorted(bucket.numbers(found)) == list(range(bucket.count))
    assert bucket.server.bytes_sent <= 1.1 * bucket.size


@pytest.mark.soak_except(
    "True-jsonl", "True-tfrecord", "False-tar", "True-parquet", "True-records", "False-tokens"
)
@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.parametrize("shuffles", [False, True])
def test_lanes_that_divide_the_blocks_fetch_each_byte_once(on_s3, name, shuffles):
    bucket = on_s3(name, 3, 45 * BLOCK + 5)
    source, block = bucket.indexed(), "row_group" if name == "parquet" else BLOCK
    source = source.shuffle(block=block, window=1) if shuffles else source
    bucket.server.forget()
    found = epoch_on_two_ranks(lambda i: source.shard(i, 16, block=block))
    assert sorted(bucket.numbers(found)) == list(range(bucket.count))
    assert bucket.server.bytes_sent <= 1.1 * bucket.size
    assert len(bucket.server.requests) <= 3 * bucket.count / BLOCK


@pytest.mark.slow_except("parquet")
@pytest.mark.parametrize("name", INDEXED)
def test_a_block_shuffle_takes_a_request_for_a_block_and_a_restore_goes_on(on_web, name):
    bucket = on_web(name, 4, 8 * BLOCK)
    shuffled = bucket.indexed().shuffle(block=BLOCK, window=4)
    bucket.server.forget()
    found = bucket.numbers(shuffled)
    assert found == read(its.range(bucket.count).shuffle(block=BLOCK, window=4))
    assert len(bucket.server.requests) <= 32 + 4
    assert bucket.server.bytes_sent <= 1.1 * bucket.size
    assert bucket.numbers(restored(shuffled, state_after(shuffled, 700))) == found[700:]


CHAINS = {
    "shuffle": lambda p: p.shuffle(),
    "shard": lambda p: p.shard(1, 3),
    "shuffle, shard": lambda p: p.shuffle().shard(1, 3),
    "shard, shuffle": lambda p: p.shard(1, 3).skip(5).shuffle().take(100),
    "batches": lambda p: p.shuffle().batch(7, collate=list).shard(1, 2).flat_map(list),
    "repeat, shuffle": lambda p: p.shuffle().repeat(2).shuffle(),
    "concat": lambda p: its.concat(p.take(50), p.skip(200)).shuffle(),
    "skip": lambda p: p.shuffle().repeat(2).skip(400),
}


@pytest.mark.slow_except("shuffle-jsonl")
@pytest.mark.parametrize("name", ["jsonl", "parquet", "records", "tokens"])
@pytest.mark.parametrize("chain", CHAINS)
def test_remote_records_come_in_the_order_of_any_other_source(on_web, name, chain):
    bucket = on_web(name, 3, 100)
    pipeline = CHAINS[chain](bucket.indexed())
    expected = read(CHAINS[chain](its.range(bucket.count)))
    assert bucket.numbers(pipeline) == expected
    assert bucket.numbers(restored(pipeline, state_after(pipeline, 60))) == expected[60:]


def test_a_shuffled_shard_fetches_its_own_records_side_by_side(on_web):
    bucket = on_web("tokens", 2, 200)
    pipeline, barrier = bucket.indexed().shuffle().shard(0, 8), threading.Barrier(8)
    bucket.server.forget()
    waits = iter(range(8))  # The first eight requests are answered only once all have come.
    bucket.server.fault = lambda _: None if next(waits, None) is None else str(barrier.wait(20))
    assert len(list(pipeline)) == 50
    assert not barrier.broken
    assert bucket.server.bytes_sent == 50 * SIZE


@pytest.mark.parametrize("name", ["jsonl", "tar", "parquet"])
@pytest.mark.parametrize("interleaves", [False, True])
def test_the_next_file_is_requested_before_it_is_opened(on_web, name, interleaves):
    bucket = on_web(name)
    paths = bucket.paths().shuffle()
    second = list(paths)[1] if interleaves else "/001.bin"
    pipeline = paths.interleave(bucket.reader, cycle=1) if interleaves else bucket.stream()
    bucket.server.forget()
    with pipeline.iterate() as iterator:
        next(iterator)
        wait_for(lambda: any(one.path.endswith(second[-8:]) for one in bucket.server.requests))
        assert len(list(iterator)) == bucket.count - 1
    assert len(bucket.server.requests) == 4


def test_files_that_a_filter_drops_are_not_fetched_on_and_on(on_web, monkeypatch):
    monkeypatch.setenv("ITERSTATE_READ_AHEAD_MIB", "2")
    bucket = on_web("jsonl", 40, 100)
    kept = bucket.paths().filter(lambda path: int(path[-7:-4]) % 4 == 0)
    bucket.server.forget()
    assert len(list(kept.interleave(its.read_jsonl, cycle=1))) == 1000
    assert bucket.server.bytes_sent < 0.6 * bucket.size


@pytest.mark.parametrize("lanes", [1, 4])
def test_what_is_fetched_ahead_stays_within_the_bound(on_web, monkeypatch, lanes):
    monkeypatch.setenv("ITERSTATE_READ_AHEAD_MIB", "4")
    bucket = on_web("lines", 4, 5000)
    paths = bucket.paths()
    pipeline = its.lanes(lambda i: paths.shard(i, lanes).interleave(its.read_lines, cycle=1), lanes)
    bucket.server.forget()
    with pipeline.iterate() as iterator:
        take(iterator, 3000)
        settle()
        assert 1 << 19 < bucket.server.bytes_sent - 3000 * SIZE <= 4 << 20


def test_a_bound_that_is_no_number_is_refused(on_web, monkeypatch):
    monkeypatch.setenv("ITERSTATE_READ_AHEAD_MIB", "1G")
    with pytest.raises(ValueError, match="ITERSTATE_READ_AHEAD_MIB must be a whole number"):
        read(on_web("lines").stream())


@pytest.mark.parametrize("name", ["jsonl", "parquet", "tokens"])
def test_with_a_bound_of_zero_the_stream_is_the_same(on_web, monkeypatch, name):
    monkeypatch.setenv("ITERSTATE_READ_AHEAD_MIB", "0")
    bucket = on_web(name)
    assert bucket.numbers(bucket.stream()) == list(range(bucket.count))


@pytest.mark.parametrize("how", ["stream", "interleave", "indexed"])
@pytest.mark.parametrize("name", ["jsonl", "parquet"])
def test_an_error_in_a_later_file_comes_at_its_position_and_loses_nothing(on_web, how, name):
    bucket = on_web(name)
    pipeline = {
        "stream": bucket.stream,
        "interleave": lambda: bucket.paths().interleave(bucket.reader, cycle=1),
        "indexed": bucket.indexed,
    }[how]()
    bucket.server.fail(503, 999, lambda request: request.path.endswith("002.bin"))
    with pipeline.iterate() as iterator:
        found = take(iterator, 2 * PER_FILE)
        with pytest.raises(OSError, match=r'could not read ".*002.bin"'):
            next(iterator)
        bucket.server.fail(None, 0)
        assert bucket.numbers([*found, *iterator]) == list(range(bucket.count))


def test_a_fault_that_is_over_when_the_bytes_are_needed_is_no_error(on_web):
    bucket = on_web("jsonl")
    pipeline = bucket.stream()
    bucket.server.fail(403, 999, lambda request: request.path.endswith("001.bin"))
    with pipeline.iterate() as iterator:
        first = next(iterator)
        wait_for(lambda: any(one.path.endswith("001.bin") for one in bucket.server.requests))
        settle()
        bucket.server.fail(None, 0)
        assert bucket.numbers([first, *iterator]) == list(range(bucket.count))


@pytest.mark.soak_except("gzip")
@pytest.mark.parametrize("name", ["gzip", "tar", "parquet", "tokens"])
def test_requests_that_fail_stall_or_are_cut_short_change_nothing(on_s3, monkeypatch, name):
    monkeypatch.setenv("ITERSTATE_READ_AHEAD_MIB", "2")
    bucket, faults = on_s3(name, 6, 700), itertools.cycle([500, "stall", "cut", "drop", 503])
    bucket.options["config_kwargs"]["read_timeout"] = 1
    if name in ("parquet", "tokens"):
        pipeline = bucket.indexed().shuffle(block=BLOCK, window=4)
    else:
        pipeline = bucket.paths().shuffle().interleave(bucket.reader, cycle=2)
    expected, spoiled = bucket.numbers(pipeline), set()

    def fault(request):  # Each range fails once, so no request runs out of attempts.
        if (key := (request.path, span_of(request))) not in spoiled:
            spoiled.add(key)
            return next(faults)

    bucket.server.fault = fault
    assert bucket.numbers(restored(pipeline, state_after(pipeline, 1500))) == expected[1500:]
    assert len(spoiled) >= 4


@pytest.mark.slow
def test_a_restore_fetches_its_open_compressed_files_side_by_side(on_web):
    bucket = on_web("gzip", 4, 9000)
    pipeline = bucket.paths().interleave(its.read_jsonl, cycle=4)
    state = state_after(pipeline, 32_000)
    settle()
    bucket.server.forget()
    with restored(pipeline, state) as iterator:
        settle()
        assert bucket.server.bytes_sent >= 0.9 * bucket.size
        assert len(list(iterator)) == 4000
    assert bucket.server.bytes_sent <= 1.1 * bucket.size


@pytest.mark.parametrize("rest", [1, 4096, 4097])
def test_a_last_request_may_lie_inside_the_sample_of_the_end(web, monkeypatch, rest):
    monkeypatch.setenv("ITERSTATE_READ_AHEAD_MIB", "0")
    web.files["f"] = content = b"line\n" * 100 + b"x" * ((256 << 10) + rest - 500)
    assert read(its.read_lines(f"{web.url}/f")) == content.decode().split()


def test_a_parser_that_jumps_about_fetches_little(web):
    web.files["f"] = content = np.arange(4 << 20, dtype="<u4").tobytes()
    offsets = random.Random(0).sample(range(0, len(content), 4), 12)

    def parse(file):
        for offset in offsets:
            file.seek(offset)
            yield int.from_bytes(file.read(4), "little") * 4

    assert read(its.read_files(f"{web.url}/f", parse)) == offsets
    assert web.bytes_sent < 1.5 * len(content)


def test_closing_drops_the_requests_that_have_not_begun(on_web):
    bucket, before = on_web("tokens", 2, 4000), our_threads()
    pipeline, gate = bucket.indexed().shuffle().shard(0, 4), threading.Event()
    with pipeline.iterate() as iterator:
        next(iterator)
        bucket.server.fault = lambda _: gate.wait(20) and None
    bucket.server.forget()
    gate.set()
    wait_for(lambda: our_threads() == before)
    assert len(bucket.server.requests) <= 64


@pytest.mark.slow
def test_a_forked_child_reads_on_while_requests_are_in_flight(on_web):
    bucket = on_web("lines", 4, 3000)
    code = """
        import os, sys, iterstate as its
        iterator = iter(its.read_lines(sys.argv[1]))
        next(iterator)
        if not (child := os.fork()):
            os._exit(sum(1 for _ in iterator) != 11_999)
        print(sum(1 for _ in iterator), os.waitpid(child, 0)[1])
    """
    assert python(code, bucket.pattern).split() == ["11999", "0"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_process_whose_requests_have_stalled(on_web, number):
    bucket, gate = on_web("lines"), threading.Event()
    is_stalled = lambda one: one.method == "GET" and one.path.endswith("002.bin")  # noqa: E731
    bucket.server.fault = lambda request: (is_stalled(request) and gate.wait(60) and None) or None
    code = """
        import sys, iterstate as its
        for count, line in enumerate(its.read_lines(sys.argv[1]), 1):
            if count == 512:
                print("waiting", flush=True)
    """
    with spawn(code, bucket.pattern) as process:
        assert process.stdout.readline().strip() == "waiting"
        os.kill(process.pid, number)
        assert process.wait(30) == -number
    gate.set()
