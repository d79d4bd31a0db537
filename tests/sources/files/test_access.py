"""Reading byte ranges from a disk and from servers, with faults and with few requests."""

import contextlib
import errno
import random
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import iterstate as its
from iterstate.sources.files.access import open_access
from iterstate.store import clients, remote
from iterstate.store.storage import Folder

from ...support import read
from ..sample_files import failing

CONTENT = random.Random(0).randbytes(64_000)


def assert_threads_read_it(url, options=None):
    with contextlib.closing(open_access(url, options)) as access, ThreadPoolExecutor(64) as pool:
        parts, stamps = zip(
            *pool.map(access.read, range(0, 64_000, 1000), [1000] * 64), strict=True
        )
    assert b"".join(parts) == CONTENT
    assert [stamp.size for stamp in set(stamps)] == [64_000]


def test_a_stale_nfs_handle_is_opened_again(put, tmp_path):
    path, faults = put("1\n2\n"), iter([True, False, True])
    with failing("pread", errno.ESTALE, lambda *args: next(faults, False)):
        assert read(its.read_lines(path)) == ["1", "2"]
    faults = iter([True])
    with failing("listdir", errno.ESTALE, lambda *args: next(faults, False)):
        assert Folder(str(tmp_path)).names() == ["data"]


def test_threads_share_a_file_with_one_request_for_each_read(store):
    url, options, server, write = store
    write("f", CONTENT)
    open_access(f"{url}/f", options).close()
    assert_threads_read_it(f"{url}/f", options)
    assert len(server.requests) == 64


@pytest.mark.parametrize("cloud", ["gcs", "azure"], indirect=True)
def test_a_read_of_a_cloud_store_is_one_request(cloud):
    server, url, options = cloud
    server.files["f"] = CONTENT
    assert_threads_read_it(f"{url}/f", options)
    assert len(server.requests) == 64


def test_threads_share_a_file_on_a_disk_in_an_archive_and_on_sftp(sftp, put, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("f", CONTENT)
    assert_threads_read_it(str(put(CONTENT, "f")))
    assert_threads_read_it(f"zip://f::{tmp_path}/a.zip")
    assert_threads_read_it(f"{sftp.url}/f", sftp.options)
    assert len(sftp.connections) == 1


def test_threads_download_once_from_a_server_without_ranges(web):
    web.files["f"], web.ranges = CONTENT, False
    assert_threads_read_it(f"{web.url}/f")
    assert len(web.requests) == 1


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_of_fsspec_moves_a_file_once_and_makes_no_request_for_a_read(store, cache):
    url, options, server, write = store
    write("f", CONTENT)
    for _ in range(2):
        assert_threads_read_it(f"{cache}::{url}/f", options and {"s3": options})
    assert server.bytes_sent == len(CONTENT)
    assert len(server.requests) <= 7


def test_a_cached_copy_that_was_cut_off_is_not_read(store, tmp_path):
    url, options, server, write = store
    write("f", CONTENT)
    options = {"cache_storage": str(tmp_path)} | ({"s3": options} if options else {})
    server.fail("cut", 2, lambda request: request.method == "GET")
    assert_threads_read_it(f"simplecache::{url}/f", options)
    (copy,) = tmp_path.glob("[!.]*")
    copy.write_bytes(CONTENT[:9])
    assert_threads_read_it(f"simplecache::{url}/f", options)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stall", "hang"])
def test_a_request_that_stalls_is_tried_again(store, fault, monkeypatch):
    url, options, server, write = store
    write("f", CONTENT)
    if options:
        options["config_kwargs"]["read_timeout"] = 0.5
    monkeypatch.setattr(clients, "STALL_SECONDS", 0.5)
    options = options or {"skip_instance_cache": True}
    server.fail(fault, 1)
    with contextlib.closing(open_access(f"{url}/f", options)) as access:
        assert access.read(0, 1000)[0] == CONTENT[:1000]
    assert len(server.requests) >= 2


def test_a_read_stops_retrying_once_its_file_is_closed(web, monkeypatch):
    def refuse(request):
        asked.set()
        return 503

    asked, web.fault = threading.Event(), refuse
    monkeypatch.setattr(remote, "FIRST_PAUSE", 1000)
    with ThreadPoolExecutor() as pool:
        result = pool.submit((access := open_access(f"{web.url}/f", None)).read, 0, 1)
        asked.wait()
        access.close()
        assert isinstance(result.exception(), OSError)
    assert len(web.requests) == 1


def test_the_pool_of_connections_is_large_unless_the_user_sets_it(proxied_s3):
    url, options, _, _ = proxied_s3
    for given, size in ({}, 128), ({"max_pool_connections": 3}, 3):
        connection = clients.SharedConnection(url, options | {"config_kwargs": given})
        assert connection.fs.s3.meta.config.max_pool_connections == size
