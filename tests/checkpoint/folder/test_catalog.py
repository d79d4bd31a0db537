import cProfile
import shutil

import pytest

import iterstate as its

from ...support import python
from ..helpers import saved


def test_pruning_spares_the_newest_and_the_multiples_of_keep_every(place):
    saver, _ = saved(place[0], range(1, 12), keep=2, keep_every=4, storage_options=place[1])
    assert saver.steps() == [4, 8, 10, 11]
    assert len(saver._coordinator.store.names()) == 8


def test_later_checkpoints_are_set_aside_and_can_be_brought_back(tmp_path):
    saver, box = saved(tmp_path, [1, 2, 3])
    saver.restore(1)
    assert saver.steps() == [1, 2, 3]
    for step in (2, 4, 5, 6):
        saver.save(step)
    assert saver.steps() == [4, 5, 6]
    for path in tmp_path.glob("*.set-aside"):
        path.rename(tmp_path / f"{path.name[:12]}.manifest")
    assert [saver.restore(step) and box["step"] for step in (2, 3)] == [2, 3]


@pytest.mark.timeout(20)
def test_a_manifest_that_links_to_nothing_is_damage(tmp_path):
    saver, box = saved(tmp_path, [1])
    (tmp_path / "000000000002.manifest").symlink_to("nowhere")
    (tmp_path / "0000000000003.manifest").touch()  # No save gives a step that name.
    with pytest.raises(its.CorruptError, match="link to nothing"):
        saver.restore(2)
    with pytest.warns(UserWarning, match="Checkpoint 2 is damaged"):
        assert list(its.Saver(tmp_path, {"box": {}}).follow(timeout=0)) == [1]
    with pytest.warns(UserWarning, match="Checkpoint 2 is damaged"):
        assert saver.restore() == 1
    saver.save(2)
    assert (saver.restore(), box) == (2, {"step": 1})


def test_the_work_of_a_save_hardly_grows_with_the_checkpoints_kept(tmp_path):
    def calls(count):
        folder = tmp_path / str(count)
        saver, _ = saved(folder, [count], keep=None)
        for step in range(count):
            (folder / f"{step:012}.manifest").touch()
            (folder / f"{step:012}-{0:012}").mkdir()
        saver.save(count + 1)
        with cProfile.Profile() as profile:
            saver.save(count + 2)
        return sum(row.callcount for row in profile.getstats() if "len" not in str(row.code))

    assert calls(1000) < 1.2 * calls(100)


def copy(source, target, *left_out):
    """Copy a run as `aws s3 sync` or `rsync` does by default, without deleting anything."""
    shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*left_out))


@pytest.mark.parametrize("step", [25, 30])
def test_a_mirror_without_deletions_follows_the_run_back(tmp_path, step):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    saver, box = saved(run, [10, 20, 30, 40, 50], keep=None)
    copy(run, mirror)
    saver.restore(20)
    box["step"] = "new"
    saver.save(step)
    copy(run, mirror)
    assert its.load(mirror) == {"box": {"step": "new"}}
    saver, box = saved(mirror, [], keep=2)
    assert (saver.step, box, saver.steps()) == (step, {"step": "new"}, [10, 20, step])
    saver.save(40)
    assert saver.steps() == [step, 40]
    next(mirror.glob("*50-*.set-aside")).rename(mirror / "000000000050.manifest")
    assert (saver.restore(), box) == (50, {"step": 50})


def test_a_checkpoint_counts_if_the_save_that_set_it_aside_was_killed(tmp_path):
    saved(tmp_path, [1, 2, 3])
    shutil.copy(tmp_path / "000000000003.manifest", f"{next(tmp_path.glob('*3-*'))}.set-aside")
    saver, _ = saved(tmp_path, [4])
    assert saver.steps() == [2, 3, 4]


def test_a_checkpoint_whose_data_is_copied_late_can_be_brought_back(tmp_path):
    run, partial = tmp_path / "run", tmp_path / "copy"
    saved(run, [1, 5])
    copy(run, partial, "*5-*")
    with pytest.warns(UserWarning, match="Checkpoint 5 is damaged"):
        saver, box = saved(partial, [2])
    copy(run, partial, "*.manifest")
    saver.save(6), saver.save(7)
    next(partial.glob("*.set-aside")).rename(partial / "000000000005.manifest")
    assert (saver.restore(5), box) == (5, {"step": 5})


def test_data_whose_manifest_is_copied_late_is_noticed_and_never_deleted(tmp_path):
    run, partial = tmp_path / "run", tmp_path / "copy"
    saved(run, [1, 5])
    copy(run, partial, "*.manifest")
    with pytest.raises(its.CorruptError, match="000000000005-.*, but not its manifest"):
        saved(partial, [])
    copy(run, partial, "*5.manifest")
    with pytest.warns(UserWarning, match="but not its manifest"):
        saver, box = saved(partial, [2, 5, 6, 7, 8, 9])
    copy(run, partial)
    assert (saver.restore(5), box) == (5, {"step": 5})


def test_what_a_killed_first_save_left_is_no_obstacle_and_is_cleared(tmp_path):
    code = """
        from iterstate.checkpoint.folder.catalog import Catalog
        Catalog.publish = lambda *_: os.kill(os.getpid(), 9)
        its.Saver(sys.argv[1], {"box": {}}).save(1)
    """
    python(code, tmp_path, code_is=-9)
    assert list(tmp_path.glob("*/rank-0.0"))
    saved(tmp_path, [1])
    assert len(list(tmp_path.iterdir())) == 2


def test_a_late_save_is_kept_in_place_of_the_due_one_across_restarts(tmp_path):
    for step, due in [(12, [9, 10, 11]), (16, [13, 14]), (17, []), (18, [])]:
        saver, _ = saved(tmp_path, [], keep=1, keep_every=10)
        saver._coordinator.writer.put_off += due
        saver.save(step)
        assert not saver._coordinator.writer.put_off
    assert saver.steps() == [12, 18]
    saved(tmp_path, [19], keep=1)
    assert len(list(tmp_path.iterdir())) == 2
