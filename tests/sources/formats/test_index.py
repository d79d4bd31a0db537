"""Indexes on disk: built once, shared, and never trusted."""

import errno
import fcntl
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import termios
import tracemalloc
from functools import partial
from unittest import mock

import numpy as np
import pytest
import xxhash

import iterstate as its
from iterstate.sources.files import catalog, file_set
from iterstate.sources.formats import indexing

from ...executors import DASK, dask_warns, executor_of
from ...support import ROOT, flip, on_ranks, python, read, restored, spawn, take
from ..sample_files import READERS, halve, payloads

pytestmark = pytest.mark.usefixtures("cache")
jsonl = partial(its.read_jsonl, indexed=True)


def numbers(stop):
    return "".join(f"{n}\n" for n in range(stop))


def descriptors():
    return len(os.listdir("/dev/fd"))


@pytest.fixture
def builds():
    with mock.patch.object(indexing, "build", side_effect=indexing.build) as build:
        yield build


def test_an_index_is_built_once_and_again_when_its_file_changes(put, cache, builds):
    path = put(numbers(40_000))
    assert len(jsonl(path)) == len(jsonl(path)) == 40_000 and builds.call_count == 1
    before = path.stat()
    path.write_text(numbers(40_000).replace("\n10000\n", "\n10\n11\n"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(jsonl(path).skip(10_000), 3) == [10, 11, 10_001] and builds.call_count == 2
    assert sorted(one.suffix for one in cache.rglob("*.*")) == [".index", ".pack"]


@pytest.mark.slow_except("3-pack")
@pytest.mark.parametrize(("count", "suffix"), [(3, "pack"), (11_000, "index")])
def test_an_index_with_any_damage_is_rebuilt(put, tmp_path, builds, count, suffix):
    path, folder = put(numbers(count)), tmp_path / "indexes"
    earlier = jsonl(path, index_dir=folder)
    (stored,) = folder.rglob(f"*.{suffix}")
    offsets = range(0, stored.stat().st_size, 5 if count == 3 else 90_001)
    for harm in [*(partial(flip, offset=at) for at in offsets), halve, os.unlink]:
        for make in lambda: jsonl(path, index_dir=folder), lambda: earlier.shuffle():
            stored, before = max(folder.rglob(f"*.{suffix}")), builds.call_count
            harm(stored)
            assert sorted(read(make())) == list(range(count))
            assert builds.call_count <= before + 1


def test_lanes_share_one_index_and_one_open_file(put, builds):
    path, before = put(numbers(640)), descriptors()
    with mock.patch.object(file_set, "File", side_effect=file_set.File) as opened:
        lanes = its.lanes(lambda i: jsonl(path).shuffle().shard(i, 64), 64)
        with lanes.iterate() as iterator:
            head = take(iterator, 200)
            assert descriptors() <= before + 2
            assert sorted(head + list(iterator)) == list(range(640))
    assert (builds.call_count, opened.call_count) == (1, 2) and descriptors() <= before


@pytest.fixture
def descriptor_limit():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield lambda limit: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("blob_bytes", [0, 1000])
def test_a_shuffle_opens_each_of_many_files_once(put, tmp_path, descriptor_limit, blob_bytes):
    for n in range(200):
        put(numbers(10), f"many/{n}")
    descriptor_limit(1024)
    with mock.patch.object(indexing, "_BLOB_BYTES", blob_bytes):
        pipeline = jsonl(tmp_path / "many/*").shuffle().batch(50)
        with (
            mock.patch.object(file_set, "File", side_effect=file_set.File) as data,
            mock.patch.object(indexing, "Descriptor", side_effect=indexing.Descriptor) as indexes,
        ):
            assert sorted(np.concatenate(read(pipeline))) == sorted(list(range(10)) * 200)
    assert (data.call_count, indexes.call_count) == (200, 1 if blob_bytes else 200)


@pytest.mark.slow
def test_readers_share_half_of_the_descriptors(put, tmp_path, descriptor_limit):
    for n in range(600):
        put(f"{2 * n}\n{2 * n + 1}\n", f"{n % 3}/{n}")
    descriptor_limit(256)
    before, found = descriptors(), []
    for three in its.zip(*(jsonl(tmp_path / f"{n}/*").shuffle() for n in range(3))):
        found += three
        assert descriptors() <= before + 128
    assert sorted(found) == list(range(1200)) and descriptors() <= before


@pytest.mark.slow
def test_many_indexes_take_few_inodes_and_a_start_opens_no_data(put, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(catalog, "SETTLING_SECONDS", (0, 0))
    paths = [put(f"{n}\n", f"many/{n % 50}/{n}") for n in range(3000)]
    assert len(jsonl(tmp_path / "many/*/*")) == 3000
    assert len(list(cache.rglob("*"))) <= 12
    with mock.patch.object(file_set, "File", side_effect=file_set.File) as opened:
        assert len(jsonl(tmp_path / "many/*/*")) == 3000 and len(jsonl(paths[7])) == 1
    assert not opened.called
    assert read(jsonl(paths)) == list(range(3000))


def test_an_edit_that_leaves_all_times_alone_is_noticed(put, monkeypatch):
    """A file system with coarse times gives them to two writes in a row."""
    monkeypatch.setattr(catalog, "SETTLING_SECONDS", (60, 60))
    path, stat = put("1\n2\n"), os.stat
    frozen = stat(path)
    monkeypatch.setattr(
        os, "stat", lambda at, **more: frozen if at == str(path) else stat(at, **more)
    )
    assert len(jsonl(path)) == 2
    path.write_text("123\n")
    os.utime(path, ns=(frozen.st_atime_ns, frozen.st_mtime_ns))
    assert len(jsonl(path)) == 1


def test_the_files_before_a_bad_one_keep_their_indexes(put, builds):
    paths = [put("1\n", "a"), put("bad\n", "b")]
    with pytest.raises(its.DataError):
        jsonl(paths)
    put("2\n", "b")
    assert read(jsonl(paths)) == [1, 2] and builds.call_count == 3


def test_entries_come_from_the_index_and_lie_inside_the_file(put, cache):
    lines = [f"{n}\n".encode() for n in range(12_000)]
    data = b"".join(lines)
    files = jsonl(put(data))._recipe.plan.inventory
    for wanted in [], [5], [9, 3, 3, 4], [11_999, 0]:
        rows = files.entries(0, np.array(wanted, np.int64)).tolist()
        assert [int(data[at : at + size]) for at, size, _ in rows] == wanted
        for number, (at, size, digest) in zip(wanted, rows, strict=True):
            assert xxhash.xxh3_64_intdigest(data[at : at + size], number) == digest
    flip(next(cache.rglob("*.index")), 14)
    assert files.entries(0, np.array([0]))[0, 1] <= 2


@pytest.mark.slow
def test_building_takes_little_memory(put):
    path = put((b'"' + b"x" * 200 + b'"\n') * 60_000)
    jsonl(put("1\n", "small"))
    tracemalloc.start()
    try:
        assert len(jsonl(path)) == 60_000 and tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()


def test_ranks_build_each_index_once_between_them(put, builds):
    paths = [put(numbers(5000), name) for name in "abc"]
    assert on_ranks(4, lambda _: len(jsonl(paths))) == [15_000] * 4 and builds.call_count == 3


def test_ranks_need_no_locks(put):
    path = put(numbers(20_000))
    with mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOLCK, "no locks")):
        assert on_ranks(4, lambda _: read(jsonl(path))) == [list(range(20_000))] * 4


@pytest.mark.slow
def test_a_builder_that_is_killed_leaves_nothing_in_the_way(put, cache):
    path = put(numbers(50_000) + "bad\n1\n")
    code = """
        import logging
        class Stall(logging.Handler):
            def emit(self, record):
                print(flush=True), sys.stdin.read()
        logging.getLogger("iterstate").addHandler(Stall())
        its.read_jsonl(sys.argv[1], indexed=True, on_error="skip")
    """
    with spawn(code, path) as builder:
        assert builder.stdout.readline() == "\n"
        builder.send_signal(signal.SIGKILL)
    assert list(cache.rglob("*.tmp")) and not list(cache.rglob("*.pack"))
    assert len(jsonl(path, on_error="skip")) == 50_001 and not list(cache.rglob("*.tmp"))


@pytest.mark.slow
def test_progress_shows_on_a_terminal_and_not_in_a_pipe(put):
    code = "import sys, iterstate; iterstate.read_lines(sys.argv[1], indexed=True)"
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run([sys.executable, "-c", code, put("a", "a")], stderr=theirs, cwd=ROOT, check=True)
    os.write(theirs, b".")
    shown = os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert b"Indexing" in shown
    after = "import multiprocessing; multiprocessing.set_start_method('spawn')"
    assert python(f"sys.stderr = sys.stdout; {code}; {after}", put("b", "b")) == ""


@pytest.mark.slow
@dask_warns
@pytest.mark.parametrize("kind", ["thread", "process", DASK])
def test_workers_with_another_cache_build_their_own_index(put, tmp_path, monkeypatch, kind):
    path = str(put(numbers(400)))

    def lanes(**options):
        return its.lanes(lambda i: jsonl(path).shuffle().shard(i, 4), 4, **options)

    whole, theirs = read(lanes()), tmp_path / "theirs"
    monkeypatch.setenv("XDG_CACHE_HOME", str(theirs))
    with executor_of(kind) as executor:
        pipeline = lanes(workers=2, executor=executor)
        shutil.rmtree(theirs)
        with pipeline.iterate() as iterator:
            head, state = take(iterator, 150), iterator.state_dict()
            assert head + list(iterator) == whole and list(theirs.rglob("*.pack"))
    assert list(restored(lanes(), state)) == whole[150:]


@pytest.mark.parametrize("kind", ["jsonl", "tfrecord", "webdataset"])
def test_a_remote_file_is_read_by_ranges_and_watched(proxied_s3, builds, kind):
    url, options, proxy, fs = proxied_s3
    reader, element, write = READERS[kind]
    elements = list(map(element, payloads(300, 200)))
    fs.pipe(f"{url}/a", write(elements))
    make = partial(reader, f"{url}/a", indexed=True, storage_options=options)
    pipeline = make()
    proxy.forget()
    assert read(pipeline) == elements and len(proxy.requests) == 1
    assert read(pipeline.shard(1, 3)) == elements[1::3] and len(proxy.requests) == 2
    with make().shuffle().iterate() as iterator:
        assert take(iterator, 5) == read(its.from_sequence(elements).shuffle(), 5)
        assert builds.call_count == 1
        fs.pipe(f"{url}/a", write(elements[::-1]))
    with pytest.raises(its.DataError, match="during this run"):
        read(pipeline.shuffle())
    assert read(make()) == elements[::-1]


@pytest.mark.slow
def test_an_index_holds_when_only_permissions_or_links_change(put, tmp_path, builds):
    path = put(numbers(40_000))
    running = jsonl(path).iterate()
    assert take(running, 2) == [0, 1]
    for mode in 0o444, 0o444, 0o644:
        path.chmod(mode)
        assert len(jsonl(path)) == 40_000
    os.link(path, tmp_path / "link")
    assert len(jsonl(path)) == 40_000 and list(running) == list(range(2, 40_000))
    assert builds.call_count == 1
    before = path.stat()
    path.write_text(numbers(40_000).replace("\n10000\n", "\n10\n11\n"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len(jsonl(path)) == 40_001
