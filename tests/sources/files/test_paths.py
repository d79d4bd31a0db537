"""The `files` source, when its data moves or grows or its URLs are signed anew."""

import base64
import shutil

import numpy as np
import pytest

import iterstate as its

from ...support import read, restored, state_after


def test_the_listed_files_are_read_after_a_change_of_folder(put, tmp_path, monkeypatch):
    put("1", "old/a"), put("2", "new/a")
    monkeypatch.chdir(tmp_path / "old")
    assert read(paths := its.files("*")) == ["a"]
    monkeypatch.chdir(tmp_path / "new")
    assert read(paths.interleave(its.read_lines, cycle=1)) == ["1"]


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


def test_data_may_move_and_be_touched(put, tmp_path):
    def make(folder):
        paths = its.files(tmp_path / folder / "**").filter(bool).shuffle(buffer=3)
        return paths.interleave(its.read_lines, cycle=2)

    for i in range(6):
        put(f"{i}a\n{i}b\n", f"here/{i % 2}/{i}")
    whole, state = read(make("here")), state_after(make("here"), 3)
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "here")
    assert list(restored(make("there"), state)) == whole[3:]


@pytest.mark.parametrize(("new", "gone"), [("a", ""), ("", "b"), ("z", "")])
def test_with_allow_files_go_on_by_name_and_a_shuffle_takes_in_later_ones(put, tmp_path, new, gone):
    def make(order=lambda paths: paths):
        return order(its.files(tmp_path / "*")).interleave(its.read_lines, cycle=1)

    for name in "bcde":
        put(f"{name}1\n{name}2\n", name)
    state, shuffled = state_after(make(), 3), state_after(make(its.Pipeline.shuffle), 3)
    order = read(make(its.Pipeline.shuffle))
    put(f"{new}1", new) if new else (tmp_path / gone).unlink()
    with pytest.warns(UserWarning, match="other data"):
        assert list(restored(make(), state, allow={"data"})) == ["c2", "d1", "d2", "e1", "e2"] + [
            "z1"
        ] * (new == "z")
        if new == "z":
            rest = restored(make(its.Pipeline.shuffle), shuffled, allow={"data"})
            assert sorted([*order[:3], *rest]) == read(make())
    if new != "z":
        with pytest.warns(UserWarning, match="joins in epoch 1" if new else "goes on without"):
            rest = list(restored(make(its.Pipeline.shuffle), shuffled, allow={"data"}))
        assert rest == [line for line in order[3:] if line[0] != gone]


@pytest.mark.parametrize("count", [4, 40])
def test_shards_that_are_rewritten_at_the_same_size_are_refused(tmp_path, count):
    def make(seed):
        for i, shard in enumerate(np.random.default_rng(seed).permutation(400).reshape(count, -1)):
            np.save(tmp_path / f"{i}.npy", shard)
        return its.files(tmp_path / "*.npy").flat_map(np.load)

    whole, state = read(make(0)), state_after(make(0), 130)
    assert list(restored(make(0), state)) == whole[130:]
    with pytest.raises(its.MismatchError, match='the bytes of "0.npy"'):
        restored(make(1), state)
    with pytest.warns(UserWarning, match="the bytes of"):
        assert len(list(restored(make(1), state, allow={"data"}))) == 270
