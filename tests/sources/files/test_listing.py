"""Sharing a list of files, and telling how it differs from a saved one."""

import functools
import os
import shutil

import pytest

import iterstate as its

from ...support import read, restored, state_after
from ..sample_files import halve, payloads, rewrite


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("nested", [False, True])
def test_a_new_folder_that_sorts_last_is_accepted(put, tmp_path, count, nested):
    def make():
        if nested:
            return its.files(tmp_path / "*/*").shuffle().interleave(its.read_lines, cycle=1)
        return its.read_lines(tmp_path / "*/*")

    for i in range(count):
        put(f"{i}a\n{i}b\n", f"2024/{i:02}")
    before, state = read(make()), state_after(make(), 3)
    put("new\n", "2025/00")
    with pytest.warns(UserWarning, match="is new"):
        rest = list(restored(make(), state, allow={"data"}))
    assert sorted(rest) == sorted([*before[3:], "new"])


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


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (halve, r'"a" had \d+ bytes and now has'),
        (rewrite, 'bytes of "a"'),
        (os.remove, '"a" is gone'),
    ],
)
def test_a_restore_names_a_file_that_was_edited_halved_or_removed(
    put, tmp_path, harm, message, nested
):
    def make():
        pattern = tmp_path / "*"
        return (
            its.files(pattern).interleave(its.read_lines, cycle=1)
            if nested
            else its.read_lines(pattern)
        )

    paths = [put("\n".join(payloads(9)), name) for name in "abc"]
    state = state_after(make(), 3)
    harm(paths[0])
    with pytest.raises(its.MismatchError, match=message):
        restored(make(), state)
    with pytest.warns(UserWarning) as caught:
        rest = list(restored(make(), state, allow={"data"}))
    assert "other data" in str(caught[0].message)
    if not (nested and harm is os.remove):
        left = paths[0].read_text().split()[3:] if paths[0].exists() else []
        assert rest == left + payloads(9) * 2


@pytest.mark.slow
@pytest.mark.soak
def test_the_state_of_100_000_files_is_small_and_names_the_one_that_changed(tmp_path):
    for i in range(100_000):
        path = f"{tmp_path}/{i // 1000:02}-{i:06}"
        os.link(f"{tmp_path}/{i // 1000:02}-{i - i % 1000:06}", path) if i % 1000 else open(
            path, "w"
        ).close()
    (tmp_path / "x").write_text("1\n2\n")
    state = state_after(its.files(tmp_path / "*"), 5)
    assert len(state["iterstate"]) < 200_000
    (tmp_path / "x").write_text("1\n")
    with pytest.raises(its.MismatchError, match='"x" had 4 bytes and now has 2'):
        restored(its.files(tmp_path / "*"), state)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda paths: paths[1:], '"00" is gone'),
        (lambda paths: [*paths, paths[0].with_name("new")], '"new" is new'),
        (lambda paths: paths[2:], '"00" is gone; the file "01" is gone'),
        (lambda paths: paths[::-1], "another order"),
    ],
)
def test_changes_in_a_long_list_are_named(put, change, message):
    paths = [put("x", f"{i:02}") for i in range(30)]
    put("x", "new")
    with pytest.raises(its.MismatchError, match=message):
        restored(its.read_lines(change(paths)), state_after(its.read_lines(paths), 1))
