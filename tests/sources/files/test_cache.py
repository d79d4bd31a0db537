import contextlib
import errno
import logging
import os
import random
import shutil
import signal
import stat
import subprocess
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import iterstate as its
from iterstate.sources.files import cache_folder
from iterstate.sources.files.cache_settings import CacheSettings
from iterstate.sources.files.file_set import FileSet
from iterstate.sources.files.listing import Listing

from ... import servers
from ...support import flip, python, read, restored, spawn, state_after, wait_for

MB = 1 << 20
CONTENT = random.Random(0).randbytes(10 * MB + 123)
SMALL = CONTENT[: MB + 7]

# It waits for a line, reads a whole file in seeded ranges on 8 threads, and prints its digest.
READER = """
    import hashlib, random
    from concurrent.futures import ThreadPoolExecutor
    from iterstate.sources.files.cache_settings import CacheSettings
    from iterstate.sources.files.file_set import FileSet
    from iterstate.sources.files.listing import Listing

    url, folder, limit, seed = sys.argv[1:]
    listing = Listing([url], None, CacheSettings(folder, json.loads(limit)))
    file, draw, edges = FileSet(listing).open(0), random.Random(seed), [0]
    while edges[-1] < file.size:
        edges.append(min(file.size, edges[-1] + draw.randint(100, 300_000)))
    print("ready", flush=True)
    sys.stdin.readline()
    with ThreadPoolExecutor(8) as pool:
        parts = pool.map(lambda a, b: file.access.read(a, b - a)[0], edges, edges[1:])
        print(hashlib.sha1(b"".join(parts)).hexdigest())
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def site(web):
    """A server with a large and a small file, whose ETags are computed only once."""
    web.files = {"a": CONTENT, "b": SMALL}
    digests = {id(web.files[name]): web.digest(name) for name in web.files}
    web.digest = lambda name: digests.get(id(web.files[name])) or servers.Web.digest(web, name)
    return web


@pytest.fixture
def start(site, folder):
    """Start processes that each read the file "a", and let them go at once."""
    with contextlib.ExitStack() as stack:

        def start(count, limit="null"):
            url = f"{site.url}/a"
            programs = [spawn(READER, url, folder, limit, seed) for seed in range(count)]
            children = list(map(stack.enter_context, programs))
            assert all(child.stdout.readline() for child in children)
            for child in children:
                print(file=child.stdin, flush=True)
            return children

        yield start


def assert_finish(children, site):
    for child in children:
        assert child.communicate(timeout=120) == (site.digest("a") + "\n", None)


def opened(url, folder, limit=None, options=None):
    return FileSet(Listing([url], options, CacheSettings(str(folder), limit))).open(0)


def read_all(url, folder, limit=None, step=300_001, options=None):
    with opened(url, folder, limit, options) as file:
        starts = range(0, file.size, step)
        return b"".join(file.access.read(at, min(step, file.size - at))[0] for at in starts)


def entries(folder):
    return sorted(folder.glob("iterstate-*/*-*"))


def disk_use(folder):
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


def data_requests(server):
    return [request for request in server.requests if "range" in request.headers]


# Arguments


@pytest.mark.parametrize(
    ("given", "error", "text"),
    [
        ({"cache_limit": 5}, ValueError, "without cache_dir"),
        ({"cache_dir": "s3://bucket/cache"}, ValueError, "folder on a disk"),
        ({"cache_dir": ""}, ValueError, "folder on a disk"),
        ({"cache_dir": 5}, TypeError, "must be a path"),
        ({"cache_dir": "c", "cache_limit": -1}, ValueError, "at least 0"),
        ({"cache_dir": "c", "cache_limit": "5G"}, TypeError, "number of bytes"),
    ],
)
def test_bad_arguments_are_refused_before_any_listing(given, error, text):
    for reader in its.files, its.read_lines, its.read_csv, its.read_parquet, its.read_tokens:
        with pytest.raises(error, match=text):
            reader("missing", **given)


def test_local_files_ignore_it(put, folder):
    paths = its.files(put("one\n"), cache_dir=folder)
    assert type(read(paths)[0]) is str
    assert read(paths.flat_map(its.read_lines)) == ["one"]
    assert not folder.exists()


def test_local_archives_and_urls_with_a_cache_of_fsspec_ignore_it(web, folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a", "one")
    web.files["a"], options = b"one", {"simplecache": {"cache_storage": str(tmp_path / "copies")}}
    assert read_all(f"zip://a::{tmp_path}/a.zip", folder) == b"one"
    assert read_all(f"simplecache::{web.url}/a", folder, options=options) == b"one"
    assert not folder.exists()


def test_every_reader_fetches_nothing_the_second_time(form, web, folder):
    reader, sample = form
    elements, web.files["a"] = sample(200)
    for _ in range(2):
        web.forget()
        assert read(reader(f"{web.url}/a", cache_dir=folder)) == elements
    assert web.bytes_sent == 0


def test_tokens_and_indexed_readers_use_it(web, folder, tmp_path):
    web.files = {"a.bin": np.arange(40_000, dtype="uint16").tobytes(), "b": b"line\n" * 9000}
    for seed in range(2):
        web.forget()
        windows = its.read_tokens(f"{web.url}/a.bin", length=400, dtype="uint16", cache_dir=folder)
        assert sorted(w[0] for w in read(windows.shuffle(seed=seed))) == [*range(0, 40_000, 400)]
        index = {"indexed": True, "index_dir": tmp_path / str(seed)}
        assert read(its.read_lines(f"{web.url}/b", **index, cache_dir=folder)) == ["line"] * 9000
    assert web.bytes_sent == 0


def read_whole(url):
    return read(its.read_lines(url))


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        lambda paths: paths.interleave(its.read_lines, cycle=2),
        lambda paths: paths.flat_map(lambda url: its.read_lines(str(url))),
        lambda paths: paths.flat_map(lambda u: its.read_lines(u, storage_options={"timeout": 99})),
        lambda paths: paths.map(read_whole, workers=1, executor="process"),
        lambda paths: paths.flat_map(its.read_lines).prefetch(1, executor="process"),
    ],
)
def test_the_cache_of_files_reaches_readers(use, web, folder):
    web.files = {"a": b"one\n", "b": b"two\n"}
    pipeline = use(its.files(f"{web.url}/{{a,b}}", cache_dir=folder))
    assert np.ravel(read(pipeline)).tolist() == ["one", "two"]
    assert len(entries(folder)) == 2


def test_it_is_no_part_of_a_state(web, tmp_path):
    web.files = {name: f"{name}1\n{name}2\n".encode() for name in "abcdef"}

    def make(**cache):
        paths = its.files(f"{web.url}/{{a..f}}", **cache).shuffle(buffer=4)
        return paths.interleave(its.read_lines, cycle=2)

    expected, state = read(make()), state_after(make(), 3)
    assert state_after(make(cache_dir=tmp_path / "x", cache_limit=MB), 3) == state
    with restored(make(cache_dir=tmp_path / "y"), state) as iterator:
        assert list(iterator) == expected[3:]
    assert len(entries(tmp_path / "y")) >= 5  # The URLs that the buffer held have it too.


def test_it_is_no_part_of_the_key_of_the_cache_stage(web, folder, tmp_path):
    web.files = {"a": b"one\n"}
    url, kept, names = f"{web.url}/a", tmp_path / "kept", []
    for cache in {}, {"cache_dir": folder}:
        assert read(its.read_lines(url, **cache).cache(kept)) == ["one"]
        assert read(its.files(url, **cache).flat_map(its.read_lines).cache(kept)) == ["one"]
        names.append(sorted(kept.rglob("*")))
    assert names[0] == names[1]


# What is fetched


@pytest.mark.slow
def test_a_restart_with_other_edges_fetches_nothing(site, folder, start):
    assert read_all(f"{site.url}/a", folder, step=8 * MB - 1) == CONTENT
    site.forget()
    assert_finish(start(1), site)
    assert site.bytes_sent == 0
    assert len(entries(folder)) == 2


@pytest.mark.slow
def test_four_processes_fetch_each_byte_once(site, start):
    assert_finish(start(4), site)
    assert site.bytes_sent == len(CONTENT)


@pytest.mark.slow
def test_64_threads_look_the_version_up_once(site, folder):
    draw = random.Random(1)
    ranges = [(draw.randrange(9 * MB), draw.choice([100, 5000, MB])) for _ in range(200)]
    files = FileSet(Listing([f"{site.url}/a"], None, CacheSettings(str(folder), None)))
    site.forget()
    with files.open(0) as file, ThreadPoolExecutor(64) as pool:
        found = pool.map(lambda one: file.access.read(*one)[0], ranges)
        assert all(x == CONTENT[at : at + n] for x, (at, n) in zip(found, ranges, strict=True))
    assert len(site.requests) - len(data_requests(site)) == 1


def test_ranks_with_caches_of_their_own_fetch_little_more_than_their_blocks(site, tmp_path):
    def lane(index):
        with opened(f"{site.url}/a", tmp_path / str(index % 2)) as file:
            for at in range(index * 100_000, 100 * 100_000, 16 * 100_000):
                assert file.access.read(at, 100_000)[0] == CONTENT[at : at + 100_000]

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lane, range(16)))
    assert site.bytes_sent <= 1.05 * 100 * 100_000


@pytest.mark.slow
def test_scattered_records_cost_little(site, folder):
    with opened(f"{site.url}/a", folder) as file:
        for at in range(1000, 5 * MB, 100_000):
            assert file.access.read(at, 4000)[0] == CONTENT[at : at + 4000]
        assert site.bytes_sent <= 53 * 8192
        assert len(entries(folder)) == 1
        assert disk_use(folder) < MB
        site.forget()
        assert file.access.read(0, 5 * MB)[0] == CONTENT[: 5 * MB]
        assert len(site.requests) <= 8


def test_reads_that_share_a_page_run_side_by_side(site, folder):
    both = threading.Barrier(2, timeout=20)

    def meet(request):
        if len(data_requests(site)) <= 2 and "range" in request.headers:
            both.wait()

    with opened(f"{site.url}/b", folder) as file, ThreadPoolExecutor(2) as pool:
        file.access.read(MB, 1)  # The first request to a server goes alone.
        site.forget()
        site.fault = meet
        parts = pool.map(lambda at: file.access.read(at, 100_000)[0], [0, 100_000])
        assert b"".join(parts) == SMALL[:200_000]
    assert not both.broken


def test_a_hit_reads_each_segment_twice_and_takes_no_lock(site, folder, monkeypatch):
    calls, pread = [], os.pread
    with opened(f"{site.url}/a", folder) as file:
        file.access.read(0, len(CONTENT))
        monkeypatch.setattr(os, "pread", lambda *given: calls.append(given) or pread(*given))
        monkeypatch.delattr(cache_folder.CacheFolder, "lock")
        assert file.access.read(MB + 1, 8 * MB)[0] == CONTENT[MB + 1 : 9 * MB + 1]
    assert len(calls) == 4  # The checksums and the data.


def test_epochs_and_a_restore_on_s3_fetch_the_data_once(proxied_s3, folder):
    url, options, proxy, fs = proxied_s3
    fs.pipe({f"{url}/{name}": CONTENT[at : at + MB] for name, at in [("a", 0), ("b", MB)]})

    def make(**cache):
        records = its.read_records(f"{url}/*", 65536, storage_options=options, **cache)
        return records.shuffle(seed=1).repeat(2)

    expected = read(make())
    pipeline = make(cache_dir=folder)
    proxy.forget()
    state = state_after(pipeline, 40)
    assert proxy.bytes_sent <= 1.1 * 2 * MB
    proxy.forget()
    with restored(make(cache_dir=folder), state) as iterator:
        assert list(iterator) == expected[40:]
    assert not data_requests(proxy)


# Versions


def test_a_replaced_file_is_not_served(proxied_s3, folder):
    url, options, proxy, fs = proxied_s3
    fs.pipe(f"{url}/a", b"old\n")
    options |= {"use_listings_cache": True}
    lines = its.read_lines(f"{url}/*", storage_options=options, cache_dir=folder)
    assert read(lines) == ["old"]
    proxy.forget()
    assert read(lines) == ["old"]
    assert not data_requests(proxy)
    fs.pipe(f"{url}/a", b"new\n")
    assert read(lines) == ["new"]


def test_a_change_during_a_run_is_reported(site, folder):
    with opened(f"{site.url}/b", folder) as file:
        assert file.read(0, 10) == SMALL[:10]
        site.files["b"] = SMALL[::-1]
        with pytest.raises(its.DataError, match="rewritten"):
            file.read(MB // 2, 10)
    assert read_all(f"{site.url}/b", folder) == SMALL[::-1]
    site.files["b"] = SMALL
    assert read_all(f"{site.url}/b", folder) == SMALL


def test_a_store_without_versions_is_not_cached(web, folder):
    web.reply = lambda request: web.content("a", request.headers.get("range"), {})
    for web.files["a"] in b"old", b"new":
        assert read_all(f"{web.url}/a", folder) == web.files["a"]
    assert not entries(folder)


def test_another_endpoint_has_other_entries(proxied_s3, s3, folder):
    url, options, _, fs = proxied_s3
    fs.pipe(f"{url}/a", b"same")
    for one in options, s3[1]:
        assert read_all(f"{url}/a", folder, options=one) == b"same"
    assert len(entries(folder)) == 2


def test_a_new_signature_finds_the_same_entry(site, folder):
    for site.signature in "first-secret", "second-secret":
        site.forget()
        assert read_all(f"{site.url}/b?Signature={site.signature}", folder) == SMALL
    assert site.bytes_sent == 0
    assert not any(b"-secret" in path.read_bytes() for path in folder.glob("*/*"))


def test_sftp_is_cached(sftp, put, folder):
    os.utime(put(SMALL[:50_000]), (1, 1))
    for _ in range(2):
        sftp.bytes_sent = 0
        assert read_all(f"{sftp.url}/data", folder, options=sftp.options) == SMALL[:50_000]
    assert sftp.bytes_sent == 0


def test_a_file_replaced_within_the_second_of_its_version_is_not_served(
    sftp, put, folder, monkeypatch
):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    for content in b"old", b"new":
        os.utime(put(content), (now, now))
        assert read_all(f"{sftp.url}/data", folder, options=sftp.options) == content


# Faults


@pytest.mark.parametrize(
    "damage",
    [
        flip,
        lambda path: flip(path, -1),
        lambda path: os.truncate(path, path.stat().st_size - 11),
        lambda path: os.truncate(path, 5000),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: path.unlink(),
        lambda path: shutil.rmtree(path.parent.parent),
    ],
)
def test_damage_is_mended(damage, site, folder):
    with opened(f"{site.url}/b", folder) as file:
        file.access.read(0, len(SMALL))
        damage(*entries(folder))
        for is_fetched in True, False:
            site.forget()
            assert file.access.read(0, len(SMALL))[0] == SMALL
            assert bool(site.bytes_sent) == is_fetched


@pytest.mark.slow
def test_damage_while_threads_read_changes_nothing(site, folder, monkeypatch):
    monkeypatch.setattr(cache_folder, "PAUSE_SECONDS", 0)
    draw = random.Random(2)
    harms = flip, os.unlink, lambda path: shutil.rmtree(folder), lambda path: os.truncate(path, 9)
    steps = [(draw.randrange(MB // 2), draw.randrange(1, 99_999), n % 16) for n in range(400)]

    def step(at, size, harm):
        if harm < len(harms):
            with contextlib.suppress(OSError, IndexError):
                harms[harm](sorted(folder.glob("*/*"))[at % 3])
        return file.access.read(at, size)[0] == SMALL[at : at + size]

    with opened(f"{site.url}/b", folder, 400_000) as file, ThreadPoolExecutor(8) as pool:
        assert all(pool.map(step, *zip(*steps, strict=True)))


def test_an_entry_under_the_name_of_another_is_not_served(web, folder):
    web.files = {"a": b"one", "b": b"two"}
    for _ in range(2):
        assert [read_all(f"{web.url}/{name}", folder) for name in "ab"] == [b"one", b"two"]
        shutil.copy(*entries(folder))


@pytest.mark.slow
def test_a_killed_process_leaves_a_usable_cache(site, folder, start):
    for requests in 3, 12:
        site.forget()
        (child,) = start(1)
        wait_for(lambda: len(data_requests(site)) >= requests)  # noqa: B023
        child.kill()
        child.wait()
    assert read_all(f"{site.url}/a", folder) == CONTENT
    assert not cache_folder.cache_folder(CacheSettings(str(folder), None)).stalled


@pytest.mark.slow
def test_a_stopped_process_does_not_hang_others(site, folder, start, monkeypatch):
    monkeypatch.setattr(cache_folder, "LOCK_SECONDS", 0.1)
    stopped = threading.Event()

    def hold(request):
        if len(data_requests(site)) > 1:
            stopped.wait(60)

    site.fault = hold
    (child,) = start(1)
    wait_for(lambda: len(data_requests(site)) >= 4)
    child.send_signal(signal.SIGSTOP)
    stopped.set()
    assert read_all(f"{site.url}/a", folder) == CONTENT
    assert cache_folder.cache_folder(CacheSettings(str(folder), None)).stalled
    child.send_signal(signal.SIGCONT)
    assert_finish([child], site)


def test_a_held_eviction_lock_only_stops_caching(site, folder, monkeypatch, caplog):
    monkeypatch.setattr(cache_folder, "LOCK_SECONDS", 0.1)
    with cache_folder.CacheFolder(CacheSettings(str(folder), MB)).lock(range(1)):
        assert read_all(f"{site.url}/b", folder, MB) == SMALL
    assert "keeps it locked" in caplog.text


def test_a_forked_child_keeps_no_lock(folder):
    code = """
        from iterstate.sources.files.cache_folder import CacheFolder

        folder, (reading, writing) = CacheFolder((sys.argv[1], None)), os.pipe()
        with folder.lock(range(5, 9)):
            if not (pid := os.fork()):
                os.close(writing)
                os._exit(len(os.read(reading, 1)))
        with folder.lock(range(5, 9), wait=False) as held:
            print(held)
        os.close(writing)
        os.waitpid(pid, 0)
    """
    assert python(code, folder).strip() == "range(5, 9)"


@pytest.mark.slow
def test_writes_that_the_kernel_refuses_only_stop_caching(site, folder):
    code = """
        import hashlib, logging, resource
        logging.basicConfig(stream=sys.stdout)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        for _ in range(2):
            (data,) = its.read_files(sys.argv[1], lambda f: [f.read()], cache_dir=sys.argv[2])
        print(hashlib.sha1(data).hexdigest())
    """
    line, digest = python(code, f"{site.url}/a", folder).splitlines()
    assert "cannot add to the cache" in line
    assert digest == site.digest("a")


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_still_serves_hits(number, site, folder, monkeypatch, caplog):
    read_all(f"{site.url}/b", folder)
    real_open = os.open

    def refuse(path, flags, *rest, **named):
        if flags & os.O_ACCMODE and str(path).startswith(str(folder)):
            raise OSError(number, os.strerror(number))
        return real_open(path, flags, *rest, **named)

    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr(cache_folder, "PAUSE_SECONDS", 0)
    site.forget()
    assert read_all(f"{site.url}/a", folder, step=MB) == CONTENT
    assert read_all(f"{site.url}/b", folder) == SMALL
    assert site.bytes_sent == len(CONTENT)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_a_file_in_place_of_the_folder_only_stops_caching(site, put, caplog):
    assert read_all(f"{site.url}/b", path := put("mine")) == SMALL
    assert path.read_text() == "mine"
    assert len(caplog.records) == 1


# The limit


@pytest.mark.slow
def test_processes_together_keep_to_the_limit(site, folder, start):
    children, peak = start(3, limit=3 * MB), 0
    while any(child.poll() is None for child in children):
        peak = max(peak, disk_use(folder))
        with contextlib.suppress(subprocess.TimeoutExpired):
            children[0].wait(0.005)
    assert_finish(children, site)
    assert 0 < peak <= 3 * MB + 3 * 8 * 310_000


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("limit", [0, 1, 70_000, 400_000, 3 * MB])
def test_one_reader_never_passes_the_limit(limit, site, folder):
    draw = random.Random(limit)
    with opened(f"{site.url}/a", folder, limit) as file:
        for _ in range(60):
            at, size = draw.randrange(9 * MB), draw.choice([100, 9000, 300_000])
            assert file.access.read(at, size)[0] == CONTENT[at : at + size]
            assert disk_use(folder) <= max(limit, 4096)  # An empty folder takes a block.


def test_the_least_recently_used_go_first_and_other_files_stay(web, folder):
    web.files = {name: name.encode() * 300_000 for name in "abcd"}
    read_all(f"{web.url}/a", folder, 1_150_000)
    others = [folder / f"{'0' * 32}-0", entries(folder)[0].with_name("notes")]
    for path in others:
        path.write_text("mine")
    for name in "bcad":
        for path in entries(folder):  # The file system's clock may be coarse.
            os.utime(path, (0, path.stat().st_mtime - 10))
        read_all(f"{web.url}/{name}", folder, 1_150_000)
    for name in "acdb":
        web.forget()
        read_all(f"{web.url}/{name}", folder, 1_150_000)
        assert bool(web.bytes_sent) == (name == "b")
    assert all(path.read_text() == "mine" for path in others)


def test_a_lost_count_is_made_again(site, folder):
    read_all(f"{site.url}/b", folder, 2 * MB)
    next(folder.glob("*/usage")).unlink()
    with opened(f"{site.url}/a", folder, 2 * MB) as file:
        file.access.read(0, 3 * MB // 2)
    assert MB < disk_use(folder) <= 2 * MB


def test_by_default_a_tenth_of_the_disk_stays_free(site, folder, monkeypatch):
    def disk_of_4_mb(path):
        free = (4 * MB - disk_use(folder)) // 4096
        return os.statvfs_result((4096, 4096, 1024, free, free, 0, 0, 0, 0, 255))

    monkeypatch.setattr(os, "statvfs", disk_of_4_mb)
    with opened(f"{site.url}/a", folder) as file:
        sizes = [
            file.access.read(at, MB // 4) and disk_use(folder) for at in range(0, MB * 9, MB // 4)
        ]
    assert 3 * MB < max(sizes) <= 3.6 * MB


def test_the_folder_is_not_scanned_for_each_read(site, folder, monkeypatch):
    scans, scan = [], cache_folder.CacheFolder.scan
    monkeypatch.setattr(cache_folder.CacheFolder, "scan", lambda f: scans.append(1) or scan(f))
    assert read_all(f"{site.url}/b", folder, 100 * MB, step=20_000) == SMALL
    assert len(scans) == 1


# Permissions


@pytest.mark.parametrize(("mode", "allowed"), [(0o755, 0), (0o1777, 0), (0o2775, 0o060)])
def test_entries_are_private_unless_the_folder_is_a_groups(mode, allowed, site, folder):
    folder.mkdir()
    folder.chmod(mode)
    read_all(f"{site.url}/b", folder)
    (own,) = folder.iterdir()
    assert {stat.S_IMODE(path.stat().st_mode) for path in own.iterdir()} == {0o600 | allowed}
    assert own.stat().st_mode & 0o077 == (allowed and 0o070)


def test_a_link_in_place_of_the_subfolder_is_not_followed(site, folder, tmp_path, caplog):
    folder.mkdir()
    (target := tmp_path / "elsewhere").mkdir()
    (folder / f"iterstate-{os.geteuid()}").symlink_to(target)
    assert read_all(f"{site.url}/b", folder) == SMALL
    assert not list(target.iterdir())
    assert "is not a folder" in caplog.text
