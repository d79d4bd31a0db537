"""Signatures and storage options follow a URL through a pipeline, and are never stored."""

import base64
import json
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import iterstate as its
from iterstate.store import codec, frames

from .. import servers
from ..support import plain, read, restored, state_after


def stored(state):
    """All that a state holds, as text."""
    return repr(codec.unpack(frames.entry_of(base64.b64decode(state["iterstate"])).packed))


def from_manifest(urls, put):
    path = put("".join(json.dumps({"url": url}) + "\n" for url in urls), "manifest")
    return its.read_jsonl(path).shuffle(buffer=2).map(lambda record: record["url"])


SOURCES = {
    "a list": lambda urls: its.from_sequence(urls),
    "a shuffled list of records": lambda urls: (
        its.from_sequence([{"url": url} for url in urls]).shuffle().map(lambda row: row["url"])
    ),
    "an array": lambda urls: its.from_sequence(np.array(urls)),
    "a generator": lambda urls: its.from_iterable(lambda: iter(urls)),
    "a function": lambda urls: its.range(6).map(urls.__getitem__).repeat(2),
    "bytes": lambda urls: its.from_sequence(urls).map(str.encode).map(bytes.decode),
    "batches of an array": lambda urls: its.from_sequence(urls).batch(3).map(np.array).unbatch(),
    "files for each URL": lambda urls: its.from_sequence(urls).interleave(its.files, cycle=2),
    "an interleave": lambda urls: its.range(3).interleave(
        lambda n: its.files(urls[2 * n : 2 * n + 2]), cycle=1
    ),
}


def signed(web, signature):
    web.files |= {str(i): b"%da\n%db\n" % (i, i) for i in range(6)}
    web.signature = signature
    return [f"{web.url}/{i}?Signature={signature}" for i in range(6)]


@pytest.mark.slow_except("a list")
@pytest.mark.parametrize("source", SOURCES)
def test_a_signature_is_never_stored_and_a_new_one_takes_its_place(web, source):
    def make(signature):
        paths = SOURCES[source](signed(web, signature)).shuffle(buffer=4)
        return paths.interleave(its.read_lines, cycle=2)

    whole = read(make("hidden-old"))
    for count in 1, 7:
        state = state_after(make("hidden-old"), count)
        iterator = restored(make("hidden-new"), state)
        assert "hidden" not in stored(state) + stored(iterator.state_dict())
        assert list(iterator) == whole[count:]


@pytest.mark.parametrize("source", ["a list", "an array", "a generator", "an interleave"])
def test_a_signature_is_not_stored_although_no_reader_opens_it(web, source):
    def make(signature):
        return SOURCES[source](signed(web, signature)).shuffle(buffer=5)

    state = state_after(make("hidden-old"), 2)
    assert "hidden" not in stored(state)
    assert list(restored(make("hidden-new"), state)) == read(make("hidden-new"))[2:]


def test_a_signature_is_not_stored_as_part_of_a_row_or_an_array(web):
    rows = its.from_arrays({"url": np.array(signed(web, "hidden"))})
    batches = rows.map(lambda row: row["url"]).batch(2, collate=np.array)
    for pipeline in rows.shuffle(buffer=3), batches.shuffle(buffer=3):
        state = state_after(pipeline, 1)
        assert "hidden" not in stored(state).replace("\\x00", "")
        assert plain(list(restored(pipeline, state))) == plain(read(pipeline)[1:])


def test_the_unparsed_lines_of_a_manifest_are_stored_without_signatures(web, put):
    pipeline = from_manifest(signed(web, "hidden"), put).flat_map(its.read_lines)
    state = state_after(pipeline, 3)
    assert "hidden" not in stored(state)
    assert list(restored(pipeline, state)) == read(pipeline)[3:]


def test_urls_that_differ_only_in_their_secret_are_told_apart(web):
    pipeline = its.from_sequence([f"{web.url}/get?token=hidden{i}" for i in range(600)])
    pipeline = pipeline.shuffle(buffer=20)
    state = state_after(pipeline, 400)
    assert "hidden" not in stored(state)
    assert list(restored(pipeline, state)) == read(pipeline)[400:]


def test_a_held_url_that_is_not_given_any_more_is_refused(web):
    urls = signed(web, "hidden")
    state = state_after(its.from_sequence(urls).shuffle(buffer=6), 1)
    others = [url.replace("?", "x?") for url in urls]
    with pytest.raises(its.MismatchError, match="saved without its signature"):
        restored(its.from_sequence(others).shuffle(buffer=6), state, allow={"data"})


def test_urls_in_the_records_of_web_pages_are_data(web):
    signed(web, "hidden")
    web.files["pages"] = b"".join(b"https://shop.invalid/?token=%d\n" % i for i in range(9))
    pipeline = its.read_lines(f"{web.url}/pages?Signature=hidden").shuffle(buffer=5)
    assert "shop.invalid/?token=" in stored(state_after(pipeline, 1))


def test_a_disk_cache_keeps_no_signature(web, tmp_path):
    urls = signed(web, "hidden")
    assert read(its.files(urls).cache(tmp_path / "cache")) == urls
    assert not list(tmp_path.rglob("*.piece"))


@pytest.fixture
def two_stores(s3, offline, monkeypatch):
    """Files in a bucket, while the default endpoint is another server, which must stay unused."""
    url, options, fs = s3
    fs.pipe({f"{url}/{i}.bin": b"%da\n%db\n" % (i, i) for i in range(4)})
    with servers.Web() as default:
        monkeypatch.setenv("AWS_ENDPOINT_URL", default.url)
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", default.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "default-test-key")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "default-test-secret")
        fs.clear_instance_cache()  # One that fsspec has kept would not see those variables.
        yield lambda: its.files(f"{url}/*", storage_options=options)
        fs.clear_instance_cache()
        assert not default.requests


LINES = [f"{i}{letter}" for i in range(4) for letter in "ab"]
WAYS = {
    "interleave": lambda files: files().shuffle(buffer=3).interleave(its.read_lines, cycle=2),
    "a copy": lambda files: files().interleave(lambda url: its.read_lines(f"{url}"), cycle=2),
    "flat_map": lambda files: files().shuffle(buffer=3).flat_map(its.read_lines),
    "batches": lambda files: files().batch(2).flat_map(its.read_lines),
    "a list": lambda files: its.from_sequence(list(files())).flat_map(its.read_lines),
    "an ended interleave": lambda files: (
        its.range(1).interleave(lambda _: files(), cycle=1).shuffle(buffer=9)
    ).interleave(its.read_lines, cycle=2),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_options_of_files_reach_a_reader_and_are_not_stored(two_stores, way):
    whole, state = read(WAYS[way](two_stores)), state_after(WAYS[way](two_stores), 3)
    assert sorted(whole) == LINES and "test-secret" not in stored(state)
    assert list(restored(WAYS[way](two_stores), state)) == whole[3:]


def test_the_options_reach_token_files_and_pass_a_cache(two_stores, tmp_path):
    for _ in range(2):
        paths = two_stores().cache(tmp_path / "cache")
        windows = paths.interleave(lambda url: its.read_tokens(url, length=6, dtype="u1"), cycle=1)
        assert b"".join(windows).decode().split() == LINES
    assert b"test-secret" not in pickle.dumps(list(two_stores()))


def test_the_options_reach_a_worker(two_stores):
    def lines(url):
        return list(its.read_lines(url))

    assert read(two_stores().map(lines, workers=1, executor="process").unbatch()) == LINES
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert read(two_stores().map(lines, executor=pool).unbatch()) == LINES


def test_one_url_with_two_sets_of_options_keeps_each_through_a_restore(web):
    web.files["a"] = b""
    sources = [its.files(f"{web.url}/a", storage_options={"headers": {"A": n}}) for n in "123"]
    paths = its.concat(*sources).shuffle(buffer=3)
    pipeline = paths.map(lambda url: url.options["headers"]["A"])
    assert list(restored(pipeline, state_after(pipeline, 1))) == read(pipeline)[1:]
    with pytest.raises(ValueError, match="different storage_options"):
        its.read_lines(list(paths))
