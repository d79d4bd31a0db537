"""Ranks lose or repeat records if their slices of the files overlap, or are sharded again."""

import shutil

import pytest

import iterstate as its

from ...support import on_ranks


@pytest.fixture
def paths(tmp_path):
    for i in range(4):  # They have one size, as files of tokens often do.
        (tmp_path / f"{i}.txt").write_text("".join(f"{i}{n}\n" for n in range(8)))
    return sorted(tmp_path.glob("*.txt"))


def run(folder, make, world_size):
    def job(group):
        data = iter(make(group.rank))
        return [x for _, x in its.Saver(folder / "run", {"data": data}, group=group).loop(data)]

    return on_ranks(world_size, job, errors=True)


@pytest.mark.parametrize("interleaves", [False, True])
def test_a_slice_and_a_shard_are_refused(tmp_path, paths, interleaves):
    def make(rank):
        own = paths[rank::2]
        lines = its.files(own).interleave(its.read_lines, cycle=2)
        return (lines if interleaves else its.read_lines(own)).shard(rank, 2)

    for error in run(tmp_path, make, 2):
        assert "list different files, and read only 1 of the 2 shards" in str(error)


@pytest.mark.parametrize("layout", ["machines", "copies", "lanes"])
def test_other_files_on_each_rank_are_accepted_if_all_shards_are_read(tmp_path, paths, layout):
    def lane(i):
        return its.read_lines(paths[i % 2 :: 2]).shard(i // 2, 4)

    def make(rank):
        if layout == "machines":
            return its.read_lines(paths[rank // 2 :: 2]).shard(rank % 2, 2)
        if layout == "lanes":
            return its.lanes(lane, 8, rank=rank, world_size=4)
        copies = [shutil.copy(path, f"{path}.{rank}") for path in paths]
        return its.read_lines(copies).shard(rank, 4)

    found = [line for lines in run(tmp_path, make, 4) for line in lines]
    assert sorted(found) == list(its.read_lines(paths))


@pytest.mark.parametrize("interleaves", [False, True])
def test_slices_that_overlap_are_refused(tmp_path, paths, interleaves):
    def make(rank):
        own = [paths[rank], paths[2]]
        lines = its.files(own).interleave(lambda path: its.read_lines(path), cycle=2)
        return (
            (lines if interleaves else its.read_lines(own))
            .filter(bool)
            .shuffle(buffer=4, seed=rank)
        )

    for error in run(tmp_path, make, 2):
        assert "rank 0 and rank 1" in str(error) and "2.txt" in str(error)


def test_ranks_may_divide_a_file_that_both_list(tmp_path, paths):
    def make(rank):
        return its.read_lines(paths[rank : rank + 2]).skip(4 * rank).take(12)

    first, second = run(tmp_path, make, 2)
    assert first + second == list(its.read_lines(paths[:3]))
