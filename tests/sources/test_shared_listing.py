"""What `files` has listed is not listed again, and its signed URLs stay out of states."""

import base64
import functools

import iterstate as its

from ..support import read, restored, state_after


def test_lanes_and_their_readers_share_one_listing_and_a_later_pipeline_lists_again(proxied_s3):
    url, options, proxy, fs = proxied_s3

    def lane(number):
        paths = its.files(f"{url}/*", storage_options=options).shard(number, 4)
        return paths.interleave(functools.partial(its.read_jsonl, storage_options=options), cycle=1)

    fs.pipe({f"{url}/{i}": b"%d" % i for i in range(8)})
    assert read(its.lanes(lane, 4)) == list(range(8))
    assert [request.method for request in proxy.requests] == ["GET"] * 9
    fs.pipe_file(f"{url}/8", b"8")
    assert read(its.lanes(lane, 4)) == list(range(9))


def test_signed_urls_in_a_buffer_and_in_an_interleave_are_signed_anew(web):
    def make(signature):
        web.signature = signature
        paths = its.files([f"{web.url}/{i}?Signature={signature}" for i in range(6)])
        return paths.shuffle(buffer=3).interleave(its.read_lines, cycle=2)

    web.files |= {str(i): b"%da\n%db\n" % (i, i) for i in range(6)}
    whole, state = read(make("hidden-old")), state_after(make("hidden-old"), 3)
    assert b"hidden" not in base64.b64decode(state["iterstate"])
    assert list(restored(make("hidden-new"), state)) == whole[3:]


def test_a_path_that_waits_in_a_buffer_survives_a_change_of_folder(put, tmp_path, monkeypatch):
    for name in "abc":
        put("old", f"old/{name}"), put("new", f"new/{name}")
    monkeypatch.chdir(tmp_path / "old")
    with its.files("*").shuffle(buffer=3).interleave(its.read_lines, cycle=1).iterate() as iterator:
        next(iterator)
        monkeypatch.chdir(tmp_path / "new")
        assert list(iterator) == ["old", "old"]
