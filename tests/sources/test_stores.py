"""Listing, reading and saving on real HTTP, S3 and SFTP servers, and on mocks of other stores."""

import base64
import errno
import functools
import gzip
import http.server
import io
import json
import os
import random
import re
import threading
import traceback
import zipfile
from unittest import mock

import pytest

import iterstate as its

from .. import formats
from ..support import assert_exact, on_ranks, read, restored, state_after
from .sample_files import failing


def lines(count, width=1000, label="a"):
    return [f"{label}{i:0{width - 2}}" for i in range(count)]


def text(rows):
    return "".join(f"{row}\n" for row in rows).encode()


def covers_a_late_byte(request):
    first, last = map(int, re.findall(r"\d+", request.headers.get("range", "0-0")))
    return first <= 4_400_000 <= last


@mock.patch.dict(os.environ, ITERSTATE_READ_AHEAD_MIB="1")
def assert_replacement_is_noticed(url, options, write):
    write(text(lines(4500)))
    with its.read_lines(url, storage_options=options, on_error="skip").iterate() as iterator:
        found = [next(iterator)]
        write(text(lines(4500, label="b")))
        # A request that reads ahead may find the file half written.
        with pytest.raises(its.DataError, match="was rewritten|went from 4500000 to"):
            found.extend(iterator)
    assert found == lines(len(found))


def test_a_mount_needs_renames_but_no_hard_links(tmp_path):
    with failing("link", errno.EPERM):
        (saver := its.Saver(tmp_path, {})).save(1)
        with failing("replace", errno.ENOSYS), pytest.raises(its.Error, match="bucket's URL"):
            saver.save(2)
    assert saver.steps() == [1]


def test_every_format_is_read_and_resumed_on_s3(form, s3):
    (reader, sample), (url, options, fs) = form, s3
    elements, content = sample(40)
    fs.pipe({f"{url}/d/0": content, f"{url}/d/1": b"", f"{url}/d/2": gzip.compress(content)})
    assert read(its.files(f"{url}/d/*", storage_options=options)) == [
        f"{url}/d/{i}" for i in range(3)
    ]
    assert read(reader(f"{url}/d/*", storage_options=options)) == elements * 2
    assert_exact(lambda: reader(f"{url}/d/{{0..2}}", storage_options=options), every=27)


def test_a_remote_file_that_is_replaced_is_never_spliced(store):
    url, options, _, write = store
    assert_replacement_is_noticed(f"{url}/f", options, functools.partial(write, "f"))


def test_a_remote_file_that_is_rewritten_at_its_size_is_indexed_anew(proxied_s3, cache):
    url, options, _, fs = proxied_s3
    text = "".join(f"{n}\n" for n in range(40_000))
    for content, length in (text, 40_000), (text.replace("\n10000\n", "\n10\n11\n"), 40_001):
        fs.pipe(f"{url}/a", content.encode())
        assert len(its.read_jsonl(f"{url}/a", indexed=True, storage_options=options)) == length


@mock.patch.dict(os.environ, ITERSTATE_READ_AHEAD_MIB="1")
def test_a_remote_file_that_shrinks_is_a_data_error(store):
    url, options, _, write = store
    write("f", text(lines(4500)))
    with its.read_lines(f"{url}/f", storage_options=options).iterate() as iterator:
        next(iterator)
        write("f", b"short\n")
        with pytest.raises(its.DataError, match="during this run"):
            list(iterator)


@pytest.mark.parametrize("fault", [429, 503, "drop", "cut"])
def test_a_transient_fault_in_the_middle_of_a_file_is_retried(store, fault):
    url, options, server, write = store
    write("f", text(lines(4500)))
    server.fail(fault, 3, covers_a_late_byte)
    assert read(its.read_lines(f"{url}/f", storage_options=options)) == lines(4500)
    assert sum(map(covers_a_late_byte, server.requests)) == 4


@pytest.mark.parametrize("pack", [bytes, functools.partial(gzip.compress, compresslevel=0)])
def test_a_lasting_fault_is_named_is_never_skipped_and_loses_nothing(store, pack):
    url, options, server, write = store
    write("f", pack(text(lines(4500))))
    server.fail(503, 99, covers_a_late_byte)
    with its.read_lines(f"{url}/f", storage_options=options, on_error="skip").iterate() as iterator:
        found = []
        with pytest.raises(OSError, match=r'could not read ".*/f".*Service Unavailable'):
            found.extend(iterator)
        server.fail(None, 0)
        assert found + list(iterator) == lines(4500)


@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize("pattern", ["top/*/*.txt", "top/**", "top/b/1.txt"])
def test_a_failed_listing_is_not_taken_for_a_missing_file(store, pattern, status):
    url, options, server, write = store
    write("top/a/1.txt", b"a"), write("top/b/1.txt", b"b")
    server.fail(status, 99, lambda request: "top/b" in request.path or "prefix" in request.query)
    with pytest.raises(OSError, match="Forbidden|Service Unavailable") as caught:
        its.files(f"{url}/{pattern}", storage_options=options)
    assert not isinstance(caught.value, FileNotFoundError)


def test_globs_and_braces_match_remote_files(store):
    url, options, _, write = store
    for name in ["d/a/0.txt", "d/a/1.txt", "d/b/0.txt", "d/b/1.txt", "d/b/1.bin", "d/{x,y}"]:
        write(name, name.encode())
    expected = ["d/a/0.txt", "d/a/1.txt", "d/b/0.txt", "d/b/1.txt"]
    for pattern in ("d/*/*.txt", "d/**/*.txt", "d/{a,b}/{0..1}.txt", "d/{a,b}/*.txt"):
        assert read(its.read_lines(f"{url}/{pattern}", storage_options=options)) == expected
    assert read(its.read_lines(f"{url}/d/{{x,y}}", storage_options=options)) == ["d/{x,y}"]
    assert_exact(lambda: its.read_lines(f"{url}/d/b/*", storage_options=options))


@pytest.mark.parametrize(("count", "requests"), [(70, 2), (3000, 2), (9000, 16)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_each_byte_of_a_remote_file_is_fetched_about_once(store, count, requests, encoding):
    url, options, server, write = store
    rows = [{"a": line} for line in lines(count)]
    write("f", content := text(map(json.dumps, rows)).decode().encode(encoding))
    assert read(its.read_jsonl(f"{url}/f", storage_options=options)) == rows
    assert len(server.requests) <= requests
    assert server.bytes_sent <= 1.01 * len(content)


@pytest.mark.parametrize("columns", [None, ["c3"], ["c3", "c4", "c9"]])
def test_parquet_on_s3_costs_about_what_pyarrow_needs(proxied_s3, columns):
    import pyarrow.parquet
    import s3fs

    url, options, proxy, fs = proxied_s3
    rng = random.Random(0)
    rows = [{f"c{c}": rng.randbytes(200) for c in range(20)} for _ in range(2000)]
    fs.pipe_file(f"{url}/f", formats.parquet(rows, row_group_size=200))
    with s3fs.S3FileSystem(**options).open(f"{url}/f", cache_type="none") as file:
        expected = pyarrow.parquet.ParquetFile(file, pre_buffer=True).read(columns).to_pylist()
    requests, size = len(proxy.requests), proxy.bytes_sent
    proxy.forget()
    assert read(its.read_parquet(f"{url}/f", columns=columns, storage_options=options)) == expected
    assert len(proxy.requests) <= 3 * requests
    assert proxy.bytes_sent <= 1.2 * size


@pytest.mark.parametrize("pattern", ["d/*", "d/**", "*/*.txt", "d/{00..19}.txt"])
def test_shards_on_s3_take_one_listing_and_one_request_each(proxied_s3, pattern):
    url, options, proxy, fs = proxied_s3
    fs.pipe({f"{url}/d/{i:02}.txt": b"%d" % i for i in range(20)})
    found = read(its.read_lines(f"{url}/{pattern}", storage_options=options))
    assert found == list(map(str, range(20)))
    assert [request.method for request in proxy.requests] == ["GET"] * 21


def test_a_range_of_shards_needs_no_permission_to_list(proxied_s3):
    url, options, proxy, fs = proxied_s3
    fs.pipe({f"{url}/{i}": b"%d" % i for i in range(5)})
    proxy.fail(403, 99, lambda request: "list-type" in request.query)
    assert read(its.read_lines(url + "/{0..4}", storage_options=options)) == list("01234")


def test_a_server_without_ranges_is_read_with_one_download(offline, put, tmp_path):
    put(text(lines(4500)), "a.txt")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/*.txt"
            assert read(its.read_lines(url)) == lines(4500)
            state = state_after(its.read_lines(url), 4400)
            assert list(restored(its.read_lines(url), state)) == lines(4500)[4400:]
        finally:
            server.shutdown()


def test_globs_work_in_chained_urls(s3, put, tmp_path, monkeypatch):
    url, options, fs = s3
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name in ("1.txt", "2.txt", "3.bin"):
            file.writestr(name, f"{name}\nend\n")
            fs.pipe_file(f"{url}/{name}", f"{name}\nend\n".encode())
    put(archive.getvalue(), "a.zip"), fs.pipe_file(f"{url}/a.zip", archive.getvalue())
    cache = {"s3": options, "simplecache": {"cache_storage": str(tmp_path / "cache")}}
    monkeypatch.chdir(tmp_path)
    for pattern, nested in [
        ("zip://*.txt::a.zip", None),
        (f"zip://*.txt::{url}/a.zip", {"s3": options}),
        (f"simplecache::{url}/*.txt", cache),
    ]:
        reader = functools.partial(its.read_lines, storage_options=nested)
        assert read(reader(pattern)) == ["1.txt", "end", "2.txt", "end"]
        paths = its.files(pattern, storage_options=nested)
        assert read(paths) == [pattern.replace("*", number) for number in "12"]
        assert assert_exact(functools.partial(paths.interleave, reader, cycle=2)) == 4


def test_a_url_that_is_signed_anew_resumes_and_its_signature_is_never_shown(web, caplog):
    def make(signature):
        web.signature = signature
        return its.read_jsonl(f"{web.url}/f?part=1&Expires={len(signature)}&Signature={signature}")

    web.files["f"] = b"1\n2\n3\nbad\n"
    state = state_after(make("hidden/old"), 1)
    shown = [base64.b64decode(state["iterstate"]).decode("latin-1"), repr(make("hidden-new"))]
    with restored(make("hidden-new"), state) as iterator:
        assert [next(iterator), next(iterator)] == [2, 3]
        with pytest.raises(its.DataError, match=r'/f\?part=1", line 4') as caught:
            next(iterator)
    shown += traceback.format_exception(caught.value)
    for status in (403, 404, 503):
        pipeline = make("hidden-new")
        web.fail(status, 99)
        for action in (functools.partial(read, pipeline), functools.partial(make, "hidden-new")):
            with pytest.raises(OSError) as caught:
                action()
            shown += traceback.format_exception(caught.value)
        web.fail(None, 0)
    assert "trying again" in caplog.text
    assert "hidden" not in "".join([*shown, caplog.text])


def test_a_presigned_s3_url_resumes_with_another_signature(s3):
    url, _, fs = s3
    fs.pipe_file(f"{url}/f", text(lines(100)))
    state = state_after(its.read_lines(fs.url(f"{url}/f", expires=600)), 40)
    assert list(restored(its.read_lines(fs.url(f"{url}/f", expires=900)), state)) == lines(100)[40:]


def test_sftp_is_globbed_read_and_resumed_and_its_password_is_not_stored(sftp, put, tmp_path):
    put("1\n2\n", "d/a/1.txt"), put(gzip.compress(b"3\n4\n"), "d/b/2.txt")
    (tmp_path / "d/b/3.txt").symlink_to("2.txt")
    make = functools.partial(its.read_lines, f"{sftp.url}/d/*/*.txt", storage_options=sftp.options)
    assert read(make()) == list("123434")
    assert_exact(make)
    assert b"test-password" not in base64.b64decode(state_after(make(), 1)["iterstate"])
    assert "test-password" not in repr(make())


def test_sftp_raises_for_a_folder_that_cannot_be_listed(sftp, put):
    def deny(operation, path):
        if operation == "list" and path.endswith("/b"):
            raise PermissionError(13, "Permission denied")

    put("1", "d/a/1.txt"), put("2", "d/b/2.txt")
    sftp.fault = deny
    with pytest.raises(PermissionError):
        its.files(f"{sftp.url}/d/*/*.txt", storage_options=sftp.options)


@mock.patch.dict(os.environ, ITERSTATE_READ_AHEAD_MIB="1")
def test_sftp_connects_again_when_the_connection_drops_in_a_file(sftp, put):
    def drop_once(operation, offset):
        if operation == "read" and offset > 4_300_000 and len(sftp.connections) == 1:
            sftp.disconnect()

    put(content := text(lines(4500)), "f")
    pipeline = its.read_lines(f"{sftp.url}/f", storage_options=sftp.options)
    with pipeline.iterate() as iterator:
        found, sftp.fault = [next(iterator)], drop_once
        assert found + list(iterator) == lines(4500)
    assert len(sftp.connections) == 2
    assert sftp.bytes_sent < 1.2 * len(content)


def test_a_file_that_is_replaced_on_sftp_is_never_spliced(sftp, put):
    times = iter([1, 2])
    assert_replacement_is_noticed(
        f"{sftp.url}/f", sftp.options, lambda data: os.utime(put(data, "f"), (0, next(times)))
    )


def test_ranks_save_prune_and_restore_over_sftp(sftp, tmp_path):
    def job(group):
        item, url = {}, f"{sftp.url}/a/b/run"
        saver = its.Saver(url, {"a": item}, keep=1, group=group, storage_options=sftp.options)
        for step in (1, 2, 2):
            item["value"] = group.rank, step
            saver.save(step)
        item.clear()
        return saver.restore(), item["value"]

    assert on_ranks(3, job) == [(2, (rank, 2)) for rank in range(3)]
    assert len(list((tmp_path / "a/b/run").iterdir())) == 2


@pytest.mark.parametrize("fault", [503, "drop"])
def test_a_save_to_s3_outlasts_transient_faults(proxied_s3, fault):
    url, options, proxy, _ = proxied_s3

    def puts_of_a_save(folder):
        before = len(proxy.requests)
        its.Saver(folder, {"a": {"x": 1}}, storage_options=options).save(1)
        return sum(request.method == "PUT" for request in proxy.requests[before:])

    usual, url = puts_of_a_save(f"{url}/calm"), f"{url}/faulty"
    proxy.fail(fault, 3, lambda request: request.method == "PUT")
    assert puts_of_a_save(url) == usual + 3
    assert its.Saver(url, {"a": (item := {})}, storage_options=options).restore() == 1
    assert item == {"x": 1}


@pytest.mark.parametrize("cloud", ["gcs", "azure"], indirect=True)
def test_cloud_stores_are_globbed_and_a_replaced_file_is_never_spliced(cloud):
    server, url, options = cloud
    server.files |= {"d/1.txt": b"1\n2\n", "d/2.txt": b"3\n", "d/3.bin": b"4\n"}
    assert read(its.files(f"{url}/d/*.txt", storage_options=options)) == [
        f"{url}/d/{number}.txt" for number in (1, 2)
    ]
    assert read(its.read_lines(f"{url}/d/*.txt", storage_options=options)) == ["1", "2", "3"]
    write = functools.partial(server.files.__setitem__, "d/f")
    assert_replacement_is_noticed(f"{url}/d/f", options, write)


@pytest.mark.parametrize("cloud", ["gcs", "azure", "hub"], indirect=True)
def test_cloud_stores_are_cached_until_a_file_is_replaced(cloud, tmp_path):
    server, url, options = cloud
    for letter, is_fetched in ("a", True), ("a", False), ("b", True):
        server.files["f"] = letter.encode() * 50_000
        server.forget()
        pipeline = its.read_lines(f"{url}/f", storage_options=options, cache_dir=tmp_path)
        assert list(pipeline) == [letter * 50_000]
        assert (server.bytes_sent >= 50_000) == is_fetched


@pytest.mark.parametrize("cloud", ["gcs"], indirect=True)
def test_new_metadata_on_gcs_is_no_change_of_the_data(cloud):
    server, url, options = cloud
    server.files["f"] = text(lines(4500))
    with its.read_lines(f"{url}/f", storage_options=options).iterate() as iterator:
        next(iterator)
        server.updated = "2026-01-01T00:00:00.000Z"
        assert list(iterator) == lines(4500)[1:]


@pytest.mark.parametrize("cloud", ["gcs", "azure"], indirect=True)
def test_a_mistyped_bucket_is_named_and_is_not_taken_for_a_new_run(cloud):
    _, url, options = cloud
    assert its.Saver(f"{url}/run", {}, storage_options=options).steps() == []
    typo = url.replace("bucket", "buckte")
    with pytest.raises(its.Error, match='the bucket "buckte" does not exist'):
        its.Saver(f"{typo}/run", {}, storage_options=options).restore()
    for pattern in ("*.txt", "a.txt"):
        with pytest.raises(its.DataError, match='the bucket "buckte" does not exist'):
            its.files(f"{typo}/{pattern}", storage_options=options)
