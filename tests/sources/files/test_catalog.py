"""What is learned about files is kept, so that a restart makes no request for each."""

import shutil
import struct
import threading
import time
from functools import partial

import numpy as np
import pytest

import iterstate as its
from iterstate.sources.files import catalog
from iterstate.sources.files.file_set import FileSet
from iterstate.sources.files.listing import Listing

from ...support import flip, on_ranks, read
from ...token_files import datatrove, documents, megatron
from ..sample_files import halve

pytestmark = pytest.mark.usefixtures("cache")
COUNT = 12
SOURCES = {
    "indexed": partial(its.read_lines, indexed=True),
    "records": partial(its.read_records, record_bytes=2),
    "tokens": partial(its.read_tokens, length=1, dtype="u2"),
}


def for_files(proxy):
    """The requests that are not listings."""
    return [request for request in proxy.requests if "list-type" not in request.query]


def plain(pipeline):
    return [one.tolist() if isinstance(one, np.ndarray) else one for one in read(pipeline)]


@pytest.fixture(params=SOURCES)
def bucket(request, proxied_s3):
    """A function that builds a source over some files, the proxy, and one that replaces a file."""
    url, options, proxy, fs = proxied_s3
    fs.pipe({f"{url}/{n:02}.bin": b"a\nb\n" for n in range(COUNT)})
    make = partial(SOURCES[request.param], f"{url}/*.bin", storage_options=options)
    return make, proxy, partial(fs.pipe, f"{url}/05.bin")


def test_a_restart_opens_only_the_file_that_was_replaced(bucket):
    make, proxy, replace = bucket
    expected = plain(earlier := make())
    proxy.forget()
    again = make()
    assert not for_files(proxy) and len(proxy.requests) <= 3
    assert plain(again) == expected
    replace(b"xyz\n")
    proxy.forget()
    later = make()
    assert {request.path[-6:] for request in for_files(proxy)} == {"05.bin"}
    with pytest.raises(its.DataError, match='05.bin" was rewritten'):
        read(earlier)
    assert plain(later) != expected


def test_damage_to_what_is_kept_changes_nothing(bucket, tmp_path):
    make, folder = partial(bucket[0], index_dir=tmp_path / "kept"), tmp_path / "kept"
    expected = plain(make())
    for harm in partial(flip, offset=9), halve:
        for path in folder.rglob("*.pack"):
            harm(path)
        assert plain(make()) == expected


def test_files_are_inspected_concurrently(bucket):
    make, proxy, _ = bucket
    barrier, waiting = threading.Barrier(3, timeout=20), {"01.bin", "02.bin", "03.bin"}

    def meet(request):
        if request.path[-6:] in waiting:
            waiting.remove(request.path[-6:])
            barrier.wait()

    proxy.fault = meet
    make()
    assert not waiting and not barrier.broken


@pytest.mark.parametrize("kind", ["records", "tokens"])
def test_only_a_folder_that_was_named_has_to_be_writable(web, cache, kind):
    web.files["a.bin"] = b"aabb"
    cache.touch()
    assert len(read(SOURCES[kind](f"{web.url}/a.bin"))) == 2
    with pytest.raises(OSError, match="could not write an index"):
        SOURCES[kind](f"{web.url}/a.bin", index_dir=cache)
    with pytest.raises(ValueError, match="folder on a disk"):
        SOURCES[kind](f"{web.url}/a.bin", index_dir="memory://x")


def test_ranks_inspect_each_file_once_between_them(put, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "SETTLING_SECONDS", (0, 0))
    paths, calls = [str(put("", f"d/{n}")) for n in range(1100)], []

    def inspect(_):
        files = FileSet(Listing(paths, None))
        return catalog.inspect_each(files, None, ("k",), lambda at: calls.append(at) or (at,))

    assert on_ranks(3, inspect) == [[[n] for n in range(1100)]] * 3
    assert sorted(calls) == list(range(1100))


def test_a_local_file_that_is_replaced_after_it_was_inspected_is_an_error(put):
    pipeline = SOURCES["tokens"](path := put("aabb", "a.bin"))
    while path.stat().st_mtime_ns == pipeline._recipe.plan.inventory.inspected[0].version:
        path.write_text("ccdd")
    with pytest.raises(its.DataError, match="was rewritten"):
        read(pipeline)


def test_a_recent_time_is_no_version_to_rely_on():
    now = time.time()
    for pattern in "%Y-%m-%d %H:%M:%S+00:00", "%a, %d %b %Y %H:%M:%S GMT", "%Y%m%d%H%M%S":
        assert not catalog.is_settled(time.strftime(pattern, time.gmtime(now + 60)))
        assert catalog.is_settled(time.strftime(pattern, time.gmtime(now - 60)))
    assert not catalog.is_settled(str(now + 60)) and not catalog.is_settled(None)
    assert catalog.is_settled("1735689600123456") and catalog.is_settled("9b2cf535f27731c97")


def test_equal_urls_in_two_stores_are_kept_apart(put):
    listing, ids = Listing([str(put(""))], None), []
    listing.public_locations = ["s3://bucket/a"]
    for host, key in ("a", "1"), ("a", "2"), ("b", "1"):
        listing.options = {"key": key, "client_kwargs": {"endpoint_url": host}}
        ids += catalog.ids_of(listing, [[0]])
    assert ids[0] == ids[1] != ids[2]


# Token files


def upload(fs, url, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    fs.pipe({f"{url}/{path.relative_to(folder)}": path.read_bytes() for path in files})


def token_files(*args, **options):
    return its.read_tokens(*args, **options)._recipe.plan.inventory


def test_megatron_files_take_few_requests_and_none_at_a_restart(proxied_s3, tmp_path):
    url, options, proxy, fs = proxied_s3
    for n in range(COUNT):
        for prefix in f"flat/{n:02}", f"deep/{n:02}/a":
            (tmp_path / "set" / prefix).parent.mkdir(parents=True, exist_ok=True)
            megatron(tmp_path / "set" / prefix, documents(5))
        (tmp_path / f"set/flat/bare{n}.bin").write_bytes(b"ab")
    upload(fs, url, tmp_path / "set")
    make = partial(its.read_tokens, storage_options=options)
    assert len(make(f"{url}/flat/[01]*.bin")) == len(make(f"{url}/deep/*/a.bin")) == 5 * COUNT
    assert len(for_files(proxy)) <= 2 * (2 * COUNT + 16)
    make(f"{url}/flat/bare*", length=1, dtype="u2")
    for paths, more in [
        (f"{url}/flat/[01]*.bin", {}),
        (f"{url}/flat/*.idx", {}),
        (f"{url}/deep/*/a.bin", {}),
        (f"{url}/flat/{{00..11}}", {}),
        ([f"{url}/flat/{n:02}" for n in range(COUNT)], {}),
        (f"{url}/flat/bare*", {"length": 1, "dtype": "u2"}),
    ]:
        proxy.forget()
        make(paths, **more)
        assert len(proxy.requests) < 10, paths


@pytest.mark.parametrize("name", ["a.bin", "b.bin", "c.ds"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_spans_are_those_of_the_documents_and_windows(web, tmp_path, name, is_remote):
    docs = [list(range(n % 7)) for n in range(4000)]
    (folder := tmp_path / "set").mkdir()
    megatron(folder / "a", docs), megatron(folder / "b", docs, sequence=2)
    datatrove(folder / "c.ds", docs)
    web.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    path, data = f"{web.url if is_remote else folder}/{name}", web.files[name]

    def tokens(files, numbers):
        spans = zip(*files.spans(0, np.array(numbers, np.int64)), strict=True)
        return [
            np.frombuffer(data[at : at + n], files.layouts[0].dtype).tolist() for at, n in spans
        ]

    files = token_files(path)
    for numbers in [], [0], [3999, 5, 5], np.random.default_rng(0).permutation(4000).tolist():
        assert tokens(files, numbers) == [docs[n] for n in numbers]
    flat = [token for doc in docs[:20] for token in doc]
    assert tokens(token_files(path, length=4, stride=3), [7, 0]) == [flat[21:25], flat[:4]]


def test_a_remote_index_is_copied_once_and_is_not_trusted(web, tmp_path, cache):
    def publish(docs):
        megatron(tmp_path / "a", docs)
        web.files = {name: (tmp_path / name).read_bytes() for name in ("a.bin", "a.idx")}
        return token_files(f"{web.url}/a.bin")

    def sizes_and_requests(files):
        web.forget()
        found = on_ranks(3, lambda _: (files.spans(0, np.arange(3))[1] // 2).tolist())
        assert found[0] == found[1] == found[2]
        return found[0], len(web.requests)

    docs = [[1], [2, 2], [3, 3, 3]]
    files = publish(docs)
    assert sizes_and_requests(files) == ([1, 2, 3], 1)
    assert sizes_and_requests(publish(docs)) == ([1, 2, 3], 0)
    for harm in partial(flip, offset=40), halve:
        harm(next(cache.rglob("*.copy")))
        assert sizes_and_requests(files) == ([1, 2, 3], 1)
    assert sizes_and_requests(publish(docs[::-1])) == ([3, 2, 1], 1)
    assert len(list(cache.rglob("*.copy"))) == 1
    with pytest.raises(its.DataError, match='a.idx" was rewritten'):
        files.spans(0, np.arange(3))
    shutil.rmtree(cache), cache.touch()
    assert sizes_and_requests(publish(docs))[0] == [1, 2, 3]


@pytest.mark.parametrize("offset", [34 + 4 * 4, 34 + 40 + 8 * 5, 34 + 120 + 8 * 5])
@pytest.mark.parametrize("value", [-2, 10**9])
def test_spans_name_a_damaged_entry(tmp_path, offset, value):
    megatron(tmp_path / "a", [[n] * 3 for n in range(10)])
    with open(tmp_path / "a.idx", "r+b") as file:
        file.seek(offset), file.write(struct.pack("<i" if offset < 74 else "<q", value))
    files = token_files(tmp_path / "a")
    assert files.spans(0, np.array([3, 6]))[0].tolist() == [18, 36]
    with pytest.raises(its.DataError, match='a.idx" is damaged: its entry for document 4 does not'):
        files.spans(0, np.arange(10))
