import cProfile

import pytest

import iterstate as its

from .helpers import saved


def test_pruning_spares_the_newest_and_the_multiples_of_keep_every(place):
    saver, _ = saved(place[0], range(1, 12), keep=2, keep_every=4, storage_options=place[1])
    assert saver.steps() == [4, 8, 10, 11]
    assert len(saver._context.store.names()) == 8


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
