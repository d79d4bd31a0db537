"""Branching: `restore(source=...)`."""

import os
import shutil
from pathlib import Path

import pytest

import iterstate as its

from ..support import flip, on_ranks, take
from .helpers import job, saved

DATA = its.range(100).shuffle()
ORDER = list(DATA)


def listing(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in paths}


def branch(folder, source, step, until, **options):
    """Run the script of the docs. Return its saver, and the steps that it made."""
    data = iter(DATA)
    saver = its.Saver(folder, {"data": data, "model": {"log": []}}, keep=1, **options)
    saver.restore() or saver.restore(step, source=source)
    return saver, list(saver.loop(data, every_steps=2, until=until))


@pytest.fixture
def trunk(tmp_path):
    """A run with the checkpoints 2, 4 and 6."""
    job(tmp_path / "a", iter(DATA), every_steps=2, until=6)
    return tmp_path / "a"


def test_a_branch_goes_on_from_the_source_and_never_touches_it(trunk, tmp_path):
    (trunk / "000000000001-0123456789ab").mkdir()  # What a killed save leaves.
    before = listing(trunk)
    saver, steps = branch(tmp_path / "b", trunk, 2, until=5)
    assert steps == [(3, ORDER[2]), (4, ORDER[3]), (5, ORDER[4])]
    assert (saver.steps(), listing(trunk)) == ([5], before)
    shutil.rmtree(trunk)
    assert branch(tmp_path / "b", trunk, 2, until=6)[1] == [(6, ORDER[5])]


def test_a_branch_that_dies_before_its_first_save_branches_again(trunk, tmp_path):
    data = iter(DATA)
    saver = its.Saver(tmp_path / "b", {"data": data, "model": {}})
    assert saver.restore(source=trunk) == saver.step == 6
    assert not (tmp_path / "b").exists()
    for _ in saver.loop(data):
        break
    assert branch(tmp_path / "b", trunk, None, until=7)[1] == [(7, ORDER[6])]


def test_a_branch_that_makes_no_step_still_gets_a_checkpoint(trunk, tmp_path):
    assert branch(tmp_path / "b", trunk, 4, until=4)[0].steps() == [4]


def test_a_source_in_a_bucket_gets_the_saver_s_storage_options(s3, place):
    (url, options, _), data = s3, iter(DATA)
    take(data, 3)
    its.Saver(f"{url}/a", {"data": data, "model": {}}, storage_options=options).save(3)
    assert branch(place[0], f"{url}/a", 3, 4, storage_options=options)[1] == [(4, ORDER[3])]


def test_a_stopped_source_does_not_stop_the_branch(tmp_path):
    data = iter(DATA)
    saver = its.Saver(tmp_path / "a", {"data": data, "model": {}})
    for _ in saver.loop(data):
        saver.stop()
    assert branch(tmp_path / "b", tmp_path / "a", 1, until=2)[1] == [(2, ORDER[1])]
    assert branch(tmp_path / "b", tmp_path / "a", 1, until=3)[1] == [(3, ORDER[2])]


def test_a_run_whose_own_checkpoint_is_step_zero_does_not_branch_again(tmp_path):
    source, _ = saved(tmp_path / "a", [0])
    box = {}
    saver = its.Saver(tmp_path / "b", {"box": box})
    assert (saver.restore() or saver.restore(source=tmp_path / "a")) == 0
    box["own"] = True
    saver.save(0), source.save(9)
    saver = its.Saver(tmp_path / "b", {"box": (box := {})})
    assert (saver.restore() or saver.restore(source=tmp_path / "a")) == 0
    assert box == {"step": 0, "own": True}
    with pytest.warns(UserWarning, match="goes on from its own checkpoint 0"):
        assert (saver.restore() or saver.restore(source=tmp_path / "other")) == 0


@pytest.mark.parametrize("own", [[1], [9], [1, 4, 5, 9]])
def test_the_folder_s_own_checkpoints_are_set_aside_by_the_first_save(tmp_path, own):
    saved(tmp_path / "a", [4]), saved(tmp_path / "b", own, keep=None)
    saver = its.Saver(tmp_path / "b", {"box": (box := {})}, keep=1)
    with pytest.warns(UserWarning, match=f"up to step {own[-1]}, and the next save sets"):
        assert saver.restore(source=tmp_path / "a") == 4
    assert saver.steps() == own
    saver.save(5), saver.save(6)
    assert (saver.restore(), box, saver.steps()) == (6, {"step": 4}, [6])
    aside = list((tmp_path / "b").glob("*.set-aside"))
    assert len(aside) == len(own) and all(path.with_suffix("").is_dir() for path in aside)


def test_the_own_folder_as_the_source_is_an_ordinary_restore(tmp_path):
    saver, box = saved(tmp_path / "a", [1, 2, 3])
    os.symlink(tmp_path / "a", tmp_path / "link")
    assert (saver.restore(2, source=tmp_path / "link"), box) == (2, {"step": 2})
    saver.save(4)
    assert saver.steps() == [1, 2, 4]


@pytest.mark.parametrize("name", ["missing", "empty", "b"])
@pytest.mark.parametrize("step", [None, 5])
def test_a_source_without_checkpoints_is_an_error_that_names_it(tmp_path, name, step):
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match=f'{name}" does not exist, or holds no checkpoint'):
        its.Saver(tmp_path / "b", {}).restore(step, source=tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]


def test_a_refused_branch_names_the_source_and_changes_nothing(trunk, tmp_path):
    data = iter(its.range(100).shuffle(seed=1))
    saver = its.Saver(tmp_path / "b", {"data": data, "model": {}})
    with pytest.raises(ValueError, match=r'a" has no checkpoint 3, only \[2, 4, 6\]'):
        saver.restore(3, source=trunk)
    with pytest.raises(its.MismatchError, match=r'checkpoint 4 of ".*a" does not fit "data"'):
        saver.restore(4, source=trunk)
    flip(next(trunk.glob("*4-*/rank-0.0")), 30)
    with pytest.raises(its.CorruptError, match=r'Checkpoint 4 of ".*a" is damaged'):
        saver.restore(4, source=trunk)
    with pytest.raises(ValueError, match="source is an empty"):
        saver.restore(source="")
    with pytest.raises(TypeError, match="source must be a folder"):
        saver.restore(source=data)
    assert [step for step, _ in saver.loop(data, until=1)] == [1]


def test_a_branch_may_take_only_some_items(trunk, tmp_path):
    data, model = iter(its.range(5)), {}
    saver = its.Saver(tmp_path / "b", {"data": data, "model": model})
    saver.restore(2, source=trunk, only=["model"])
    assert (list(saver.loop(data, until=3)), len(model["log"])) == ([(3, 0)], 2)


def test_reading_between_a_branch_and_its_loop_is_taken_back(trunk, tmp_path):
    data = iter(DATA)
    saver = its.Saver(tmp_path / "b", {"data": data, "model": {}})
    saver.restore(source=trunk)
    first = next(data)
    assert next(saver.loop(data))[1] == first


def test_ranks_branch_at_another_world_size_with_an_external_item(tmp_path):
    def run(group, name, until):
        data, notes = iter(DATA.shard(group.rank, group.world_size)), []
        external = its.External(
            lambda folder: Path(folder, f"{group.rank}.txt").write_text(name),
            lambda folder: notes.append(Path(folder, "0.txt").read_text()),
        )
        saver = its.Saver(tmp_path / name, {"data": data, "notes": external}, group=group)
        if name == "b":
            saver.restore() or saver.restore(2, source=tmp_path / "a")
        return list(saver.loop(data, until=until)), notes

    on_ranks(2, lambda group: run(group, "a", 2))
    for step, first, note in (3, 4, "a"), (4, 7, "b"):
        found = on_ranks(3, lambda group, step=step: run(group, "b", step))
        assert found == [([(step, element)], [note]) for element in ORDER[first : first + 3]]
