"""Added and removed files, case by case. test_runs.py draws whole runs."""

import hashlib
import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

import iterstate as its
from iterstate.engine import history

from ... import frozen
from ...support import on_ranks, read, restored, state_after, take

pytestmark = pytest.mark.filterwarnings("ignore:restored although")
DATA = {"allow": {"data"}}


@pytest.fixture
def folder(put, tmp_path):
    """It has the files b to k, with the lines b0, b1, b2 and so on."""
    for name in "bcdefghijk":
        add(put, name)
    return tmp_path / "d"


def add(put, name):
    put("".join(f"{name}{i}\n" for i in range(3)), f"d/{name}")


def names(paths):
    return paths.map(os.path.basename)


def merged(make, counts):
    return its.merge_states([state_after(make(i), n) for i, n in enumerate(counts)])


def test_shards_in_different_passes_keep_their_order_and_then_run_the_new_pipeline(folder, put):
    def make(index):
        return names(its.files(folder / "*").shuffle().repeat(4).shard(index, 2))

    old, state = [read(make(i)) for i in range(2)], merged(make, (2, 7))
    (folder / "e").unlink(), add(put, "a")
    for index, done in enumerate((2, 7)):
        with pytest.warns(UserWarning, match='"e" is gone.*"a" is new.*in pass 2 of epoch 0'):
            rest = list(restored(make(index), state, **DATA))
        assert rest == [x for x in old[index][done:10] if x != "e"] + read(make(index))[10:]


def test_the_history_leaves_the_state_when_all_lanes_have_left_the_old_order(folder):
    def make():
        return its.lanes(lambda i: its.files(folder / "*").shuffle().repeat().shard(i, 2), 2)

    state = state_after(make(), 3)
    (folder / "e").unlink()
    lanes = restored(make(), state, **DATA)
    assert "history" in lanes._saved_form(lanes._snapshot())
    take(lanes, 10)
    assert "history" not in lanes._saved_form(lanes._snapshot())


@pytest.mark.parametrize(("fn", "batch_size"), [(str, None), (list, 3)])
def test_ranks_in_step_stay_in_step_and_can_change_the_world_size(folder, put, fn, batch_size):
    def make(rank, size):
        paths = its.files(folder / "*").map(fn, batch_size=batch_size).shuffle().repeat()
        return paths.shard(rank, size).map(lambda path: Path(path).read_text()[0])

    order = read(make(0, 1), 10)
    state = merged(lambda rank: make(rank, 2), (1, 1))
    (folder / order[3]).unlink(), add(put, "a")
    ranks = [restored(make(rank, 2), state, **DATA) for rank in range(2)]
    assert [next(rank) for rank in ranks] == [order[2], order[4]]
    state = its.merge_states([rank.state_dict() for rank in ranks])
    assert [next(restored(make(rank, 3), state)) for rank in range(3)] == order[5:8]


def test_new_files_join_in_the_first_epoch_that_no_rank_has_begun(folder, put, tmp_path):
    def job(group, done=None):
        loader = its.Loader(names(its.files(folder / "*").shuffle().shard(group.rank, 2)))
        saver = its.Saver(tmp_path / "run", {"data": loader}, group=group)
        if done:
            seen = [(loader.epoch, next(iter(loader))) for _ in range(done[group.rank])]
            return saver.save(1), seen
        saver.restore(**DATA)
        return None, [(epoch, x) for epoch in range(loader.epoch, 4) for x in loader]

    before = on_ranks(2, lambda group: job(group, (2, 10)))
    add(put, "a")
    seen = [pair for _, pairs in before + on_ranks(2, job) for pair in pairs]
    epochs = ["".join(sorted(x for epoch, x in seen if epoch == e)) for e in range(4)]
    assert epochs == ["bcdefghijk"] * 2 + ["abcdefghijk"] * 2


def test_going_back_to_an_earlier_epoch_forgets_the_old_order(folder, put):
    def make():
        return its.Loader(its.files(folder / "*").shuffle())

    (old := make()).set_epoch(1), next(iter(old)), add(put, "a")
    (new := make()).load_state_dict(old.state_dict(), **DATA)
    new.set_epoch(0)
    assert list(new) == list(make())


def test_a_shard_that_cannot_see_the_others_asks_for_their_states(folder):
    state = state_after(its.files(folder / "*").shuffle().shard(0, 2), 2)
    (folder / "e").unlink()
    with pytest.raises(its.MismatchError, match="merge_states"):
        restored(its.files(folder / "*").shuffle().shard(0, 2), state, **DATA)


def test_a_filter_before_shards_that_stand_apart_refuses_a_removal_but_not_an_addition(folder, put):
    def make(index):
        return names(its.files(folder / "*").filter(bool).shard(index, 2))

    state = merged(make, (1, 3))
    add(put, "d2")
    assert [list(restored(make(i), state, **DATA)) for i in range(2)] == [list("dfhj"), list("ik")]
    (folder / "e").unlink()
    with pytest.raises(its.MismatchError, match="stage 2, filter, stands between"):
        restored(make(0), state, **DATA)


@pytest.mark.parametrize(
    ("counts", "gone", "fits"),
    [((1, 3), "j", True), ((4, 7), "b", True), ((2, 3), "c", True), ((1, 5), "c", False)],
)
def test_shards_of_records_lose_a_file_unless_it_lies_between_them(folder, counts, gone, fits):
    def make(index):
        return its.read_lines(folder / "*").shard(index, 2)

    lines, state = read(its.read_lines(folder / "*")), merged(make, counts)
    seen = [x for i, n in enumerate(counts) for x in read(make(i), n)]
    (folder / gone).unlink()
    if not fits:
        with pytest.raises(its.MismatchError, match="different sides"):
            restored(make(0), state, **DATA)
        return
    seen += [x for i in range(2) for x in restored(make(i), state, **DATA)]
    assert sorted(x for x in seen if x[0] != gone) == [x for x in lines if x[0] != gone]


@pytest.mark.parametrize("wrap", [str, Path, lambda path: {"path": path, "label": 1}])
def test_held_paths_of_a_file_that_only_left_the_list_are_dropped(folder, wrap):
    def make(paths):
        held = its.files(paths).map(wrap).shuffle(buffer=5)
        return held.interleave(
            lambda x: its.read_lines(x["path"] if type(x) is dict else x), cycle=2
        )

    paths = sorted(folder.iterdir())
    lines, state = read(make(paths)), state_after(make(paths), 1)
    for path in paths[:5]:
        rest = restored(make([one for one in paths if one != path]), state, **DATA)
        assert sorted(rest) == sorted(x for x in lines[1:] if x[0] != path.name)


def test_a_held_batch_of_paths_is_not_dropped_for_one_of_them(folder):
    def make():
        return its.files(folder / "*").batch(3, collate=list).interleave(its.read_lines, cycle=1)

    state = state_after(make(), 1)
    (folder / "c").unlink()
    with pytest.raises(its.MismatchError, match="of a removed file and of others"):
        restored(make(), state, **DATA)


def test_a_zip_goes_on_only_if_its_inputs_change_alike(folder, tmp_path):
    def make(order=lambda paths: paths):
        return its.zip(*(names(order(its.files(one / "*"))) for one in (folder, labels)))

    labels = shutil.copytree(folder, tmp_path / "labels")
    state, shuffled = state_after(make(), 3), state_after(make(its.Pipeline.shuffle), 3)
    (folder / "c").unlink()
    with pytest.raises(its.MismatchError, match="misaligned"):
        restored(make(), state, **DATA)
    (labels / "c").unlink()
    state = restored(make(), state, **DATA).state_dict()
    assert list(restored(make(), state)) == [(name, name) for name in "efghijk"]
    with pytest.raises(its.MismatchError, match="misalign a zip"):
        restored(make(its.Pipeline.shuffle), shuffled, **DATA)


def test_a_skip_does_not_skip_again_after_a_removal(folder):
    state = state_after(names(its.files(folder / "*").skip(3)), 1)
    (folder / "b").unlink(), (folder / "c").unlink()
    assert list(restored(names(its.files(folder / "*").skip(3)), state, **DATA)) == list("fghijk")


def test_a_list_in_another_order_is_finished_in_the_old_one(folder):
    paths = sorted(folder.iterdir())
    lines, state = read(its.read_lines(paths)), state_after(its.read_lines(paths).repeat(2), 4)
    rest = list(restored(its.read_lines(paths[::-1]).repeat(2), state, **DATA))
    assert rest == lines[4:] + read(its.read_lines(paths[::-1]))


def test_a_repeat_goes_on_when_all_its_old_files_are_gone(folder, put):
    state = state_after(its.files(folder / "*").shuffle().repeat(), 10)
    shutil.rmtree(folder), add(put, "a")
    assert take(restored(its.files(folder / "*").shuffle().repeat(), state, **DATA), 1) != []


def test_a_new_folder_that_repeats_the_names_is_not_taken_for_a_move(folder, tmp_path):
    def make():
        return its.files(tmp_path / "*/*").shuffle()

    order, state = read(make()), state_after(make(), 3)
    shutil.copytree(folder, tmp_path / "a"), os.remove(order[5])
    assert list(restored(make(), state, **DATA)) == order[3:5] + order[6:]


def test_files_may_move_as_they_change(folder, tmp_path):
    def make(root):
        return its.files(root / "*/*").shuffle().interleave(its.read_lines, cycle=2)

    lines, state = read(make(tmp_path)), state_after(make(tmp_path), 3)
    shutil.move(folder, moved := tmp_path / "new" / "d"), shutil.copytree(moved, moved.parent / "a")
    (moved / lines[-1][0]).unlink()
    rest = restored(make(tmp_path / "new"), state, **DATA)
    assert sorted(rest) == sorted(x for x in lines[3:] if x[0] != lines[-1][0])


def test_a_file_that_moves_to_another_lane_is_refused(folder):
    def make():
        return its.lanes(lambda i: its.read_lines(sorted(folder.iterdir())[i::2]), 2)

    state = state_after(make(), 9)
    (folder / "b").unlink()
    with pytest.raises(its.MismatchError, match="Another lane or rank had"):
        restored(make(), state, **DATA)


def test_a_rewritten_indexed_file_is_refused_beside_a_removal(folder, put, tmp_path):
    def make():
        return its.read_lines(folder / "*", indexed=True, index_dir=tmp_path / "index").shuffle()

    state = state_after(make(), 3)
    (folder / "b").unlink(), put("x0\nx1\nx2\n", "d/c")
    with pytest.raises(its.MismatchError, match='"c" is altered.*another name'):
        restored(make(), state, **DATA)


def test_the_old_order_goes_into_a_new_mix_and_waits_in_one_that_drops_it(folder, put):
    def make(*chosen):
        sources = {"files": names(its.files(folder / "*").shuffle()), "x": its.range(99).map(str)}
        return its.mix({name: sources[name] for name in chosen}) if chosen else sources["files"]

    order, state = read(make()), state_after(make(), 2)
    (folder / order[3]).unlink(), add(put, "a")
    state = restored(make(), state, **DATA).state_dict()
    for chosen in ("files", "x"), ("x",):
        state = restored(make(*chosen), state, allow={"mix", "stages"}).state_dict()
    (folder / order[4]).unlink()
    rest = list(restored(make("files"), state, allow={"mix", "data"}))
    assert rest == [order[2], *order[5:]]


def test_closing_and_skipping_keep_the_old_order(folder, put):
    order = read(its.files(folder / "*").shuffle())
    state = state_after(its.files(folder / "*").shuffle(), 2)
    os.remove(order[3]), add(put, "a")
    paths = restored(its.files(folder / "*").shuffle(), state, **DATA)
    paths.skip(2), paths.close()
    assert list(paths) == order[5:]


def test_a_state_without_its_long_list_says_to_save_first(put, tmp_path, monkeypatch):
    paths = [put("x", f"{i:02}") for i in range(20)]
    with monkeypatch.context() as patch:  # As in format 1.
        patch.setattr(history, "saved_form", lambda *_: {})
        state = state_after(its.files(paths).shuffle(), 2)
    with pytest.raises(its.MismatchError, match='"00" is gone.*restore and save'):
        restored(its.files(paths[1:]).shuffle(), state, **DATA)
    state = restored(its.files(paths).shuffle(), state).state_dict()
    assert len(list(restored(its.files(paths[1:]).shuffle(), state, **DATA))) in (17, 18)


@pytest.mark.parametrize(
    "count", [2000, pytest.param(100_000, marks=[pytest.mark.slow, pytest.mark.soak])]
)
def test_random_names_take_under_ten_bytes_each_for_all_lanes_together(tmp_path, count):
    def make():
        return its.lanes(lambda i: its.files(tmp_path / "*").shuffle().repeat().shard(i, 64), 64)

    def touch(number):
        (path := tmp_path / hashlib.sha1(b"%d" % number).hexdigest()).touch()
        return path

    paths = list(map(touch, range(count)))
    old = make().iterate()
    seen, state = Counter(take(old, 100)), old.state_dict()
    for number in range(count // 10):
        paths[number].unlink(), touch(count + number)
    with pytest.warns(UserWarning, match=f"{count // 10} files are gone") as caught:
        lanes = restored(make(), state, **DATA)
    assert len(caught) == 1 and len(lanes.state_dict()["iterstate"]) < 9 * count + 4000
    seen.update(take(lanes, count // 2))
    assert set(seen.values()) == {1} and set(seen) <= set(map(str, paths))


def test_a_stored_state_with_a_history_resumes():
    (case,) = json.loads((frozen.FIXTURES / "format-2/changes.json").read_text()).values()
    assert list(restored(frozen.changed_lanes(frozen.CHANGED_FILES), case["state"])) == case["rest"]


@pytest.mark.filterwarnings("ignore:restored although")
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_new_folder_with_the_old_names_is_not_taken_for_a_move(tmp_path, monkeypatch, shuffled):
    def write_month(month, count):
        (tmp_path / month).mkdir(exist_ok=True)
        for name in "abcd":
            lines = [f"{month} {name} {i}\n" for i in range(count)]
            (tmp_path / month / name).write_text("".join(lines))

    def make():
        opened = its.files("*/*").shuffle().interleave(its.read_lines, cycle=2)
        return (opened if shuffled else its.read_lines("*/*")).repeat(2)

    monkeypatch.chdir(tmp_path)
    write_month("01", 5)
    state = state_after(make(), 12)
    write_month("01", 6)  # Files that all grow in their own folder are still the same files.
    assert len(list(restored(make(), state, allow={"data"}))) >= 24 + 20 - 12
    assert len(list(restored(make(), state, allow={"data"}))) < 24 + 24
    shutil.rmtree("01")
    write_month("02", 6)
    counts = Counter(restored(make(), state, allow={"data"}))
    assert (len(counts), set(counts.values())) == (24, {1 if shuffled else 2})


def test_the_warning_for_a_rewritten_file_says_what_may_be_lost(tmp_path):
    (path := tmp_path / "a").write_text("1\n2\n3\n4\n")
    state = state_after(its.read_lines(path), 2)
    path.write_text("2\n3\n4\n")
    with pytest.warns(UserWarning, match="other data") as caught:
        assert list(restored(its.read_lines(path), state, allow={"data"})) == ["4"]
    assert "after its first 2 records, so records are lost" in str(caught[-1].message)
