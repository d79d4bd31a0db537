"""Changes to data that look harmless, or like another change, and would lose or repeat records."""

import glob
import os
import shutil
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pytest

import iterstate as its

from ...support import on_ranks, read, restored, state_after, take

pytestmark = pytest.mark.filterwarnings("ignore:restored although")
DATA = {"allow": {"data"}}


def write(path, count=4, start=0):
    """Add lines of six bytes to a file. Each has the last letters of its folder and its name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        for i in range(start, start + count):
            file.write(f"{path.parent.name[-1]}{path.name[-1]}{i:03}\n")


def lines(*paths):
    return [line for path in paths for line in Path(path).read_text().split()]


def opened(paths):
    return paths.interleave(its.read_lines, cycle=1)


def tokens(paths):
    """A pattern would match only files with the suffix of a token file."""
    listed = paths if isinstance(paths, list) else sorted(glob.glob(str(paths)))
    windows = its.read_tokens(listed, length=3, dtype="uint16")
    return windows.map(lambda x: x.astype("uint16").tobytes().decode().strip())


SOURCES = {
    "reader": its.read_lines,
    "indexed": lambda paths: its.read_lines(paths, indexed=True),
    "records": lambda paths: its.read_records(paths, 6).map(lambda x: x.decode().strip()),
    "tokens": tokens,
    "interleave": lambda paths: opened(its.files(paths)),
    "flat_map": lambda paths: its.files(paths).flat_map(lines),
}
each_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


@pytest.fixture
def folder(tmp_path):
    for name in "abc":
        write(tmp_path / "d" / name)
    return tmp_path / "d"


def stopped(make, counts):
    """Return what shards have given after `counts` steps, and their merged state."""
    seen = [x for i, n in enumerate(counts) for x in read(make(i), n)]
    return seen, its.merge_states([state_after(make(i), n) for i, n in enumerate(counts)])


# Files that grow


@pytest.mark.slow_except("False-a-reader")
@each_source
@pytest.mark.parametrize("name", "abc")
@pytest.mark.parametrize("adds_a_file", [False, True])
def test_an_appended_line_never_makes_shards_overlap(source, folder, name, adds_a_file):
    def make(index):
        return source(folder / "*").shard(index, 2)

    old, accepted = lines(*folder.iterdir()), []
    states = {counts: stopped(make, counts) for counts in [(1, 3), (5, 1), (3, 5), (3, 3), (6, 5)]}
    write(folder / name, 1, 4)
    if adds_a_file:
        write(folder / "z")
    for counts, (seen, state) in states.items():
        try:
            seen += [x for index in range(2) for x in restored(make(index), state, **DATA)]
        except its.MismatchError:
            continue
        accepted.append(counts)
        assert set(Counter(seen).values()) == {1} and set(old) <= set(seen), counts
    assert (3, 3) in accepted or source is SOURCES["tokens"]


def test_shards_of_records_accept_a_longer_file_that_does_not_lie_between_them(folder):
    def make(index):
        return its.read_lines(folder / "*").shard(index, 2)

    (seen, behind), (_, around) = stopped(make, (1, 2)), stopped(make, (1, 5))
    write(folder / "b", 1, 4)
    seen += [x for index in range(2) for x in restored(make(index), behind, **DATA)]
    assert sorted(seen) == sorted(lines(*folder.iterdir()))
    with pytest.raises(its.MismatchError, match="different sides"):
        restored(make(0), around, **DATA)


def test_a_longer_file_among_many_is_found_beside_a_removal(tmp_path):
    def make():
        return its.files(tmp_path / "*")

    for number in range(600):
        (tmp_path / f"{number:03}").write_bytes(b"x" * (number + 1))
    state = state_after(make(), 1)
    for number in range(600):
        (tmp_path / f"{number:03}").write_bytes(b"x" * (number + 2))
    (tmp_path / "599").unlink()
    with pytest.raises(its.MismatchError, match="594 more files are altered"):
        restored(make(), state)


# Other files with the same names


@each_source
@pytest.mark.parametrize("names", ["a", "abc"])
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("month", ["m0", "m2"])
def test_a_folder_with_the_old_names_and_sizes_is_new(source, tmp_path, names, listed, month):
    def make():
        return source(sorted(tmp_path.glob("*/*")) if listed else tmp_path / "*/*")

    for name in names:
        write(tmp_path / "m1" / name)
    state = state_after(make(), 2 * len(names))
    shutil.rmtree(tmp_path / "m1")
    for name in names:
        write(tmp_path / month / name)
    with pytest.raises(its.MismatchError, match="is gone.*is new"):
        restored(make(), state)
    state = restored(make(), state, **DATA).state_dict()
    assert list(restored(make(), state)) == lines(*sorted(tmp_path.glob("*/*")))


@each_source
def test_a_renamed_folder_is_still_a_move(source, folder, tmp_path):
    whole, state = read(source(tmp_path / "*/*")), state_after(source(tmp_path / "*/*"), 6)
    folder.rename(tmp_path / "e")
    assert list(restored(source(tmp_path / "*/*"), state)) == whole[6:]


@pytest.mark.parametrize("kind", ["reader", "indexed", "records", "interleave"])
def test_a_single_file_may_move_and_grow(kind, folder, tmp_path):
    state = state_after(SOURCES[kind](folder / "a"), 2)
    write(path := folder.rename(tmp_path / "e") / "a", 2, 4)
    assert list(restored(SOURCES[kind](path), state, **DATA)) == lines(path)[2:]


def test_shuffled_shards_take_a_look_alike_folder_at_the_next_pass(folder, tmp_path):
    def make(index):
        return opened(its.files(tmp_path / "*/*").shuffle().repeat(3).shard(index, 2))

    _, state = stopped(make, (5, 1))
    shutil.rmtree(folder)
    for name in "abc":
        write(tmp_path / "e" / name)
    states = [restored(make(index), state, **DATA).state_dict() for index in range(2)]
    rest = [x for index in range(2) for x in restored(make(index), states[index])]
    assert sorted(rest) == sorted(lines(*tmp_path.glob("*/*")))


def test_with_no_samples_a_pattern_that_covers_both_folders_has_new_files(tmp_path):
    store, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe({f"{root}/m1/{name}": b"old" for name in "abc"})
    state = state_after(its.files(f"{root}/*/*"), 2)
    store.rm(root, recursive=True)
    store.pipe({f"{root}/m2/{name}": b"new" for name in "abc"})
    assert len(list(restored(its.files(f"{root}/*/*"), state, **DATA))) == 3
    assert len(list(restored(its.files(f"{root}/m2/*"), state))) == 1


# Files that come back


@each_source
@pytest.mark.parametrize(("gone", "steps"), [("a", 4), ("b", 8), ("c", 12), ("ab", 8), ("ac", 4)])
@pytest.mark.parametrize("comes_last", [False, True])
def test_a_file_that_is_put_back_comes_once_in_a_pass(source, folder, gone, steps, comes_last):
    paths = sorted(folder.iterdir())
    kept = [path for path in paths if path.name not in gone]
    again = kept + [path for path in paths if path not in kept] if comes_last else paths
    seen, state = read(source(paths), steps), state_after(source(paths).repeat(2), steps)
    for listed in kept, again:
        state = restored(source(listed).repeat(2), state, **DATA).state_dict()
    counts = Counter(seen + list(restored(source(again).repeat(2), state)))
    if comes_last and gone == "ac":  # "c" waits for the next pass, along with "a".
        counts.update(lines(folder / "c"))
    assert counts == Counter(lines(*paths) * 2)


@each_source
def test_a_file_that_was_open_at_its_removal_does_not_start_again(source, folder):
    paths = sorted(folder.iterdir())
    state = state_after(source(paths), 6)
    for listed in paths[::2], paths:
        state = restored(source(listed), state, **DATA).state_dict()
    assert list(restored(source(paths), state)) == lines(paths[2])


# Slices


def sliced(source, items, folder, steps=None):
    def job(group):
        iterator = iter(source(items[group.rank :: 2]))
        saver = its.Saver(folder, {"data": iterator}, group=group)
        saver.restore(**DATA)
        seen = take(iterator, steps)
        return saver.save(1) if steps else None, seen

    return [x for _, seen in on_ranks(2, job) for x in seen]


@each_source
@pytest.mark.parametrize("names", [["b", "c"], ["b", "c", "d", "e"], ["b/x", "c/x"]])
def test_a_file_that_goes_to_another_rank_is_refused(source, tmp_path, names):
    paths = [str(tmp_path / "d" / name) for name in ("a/x", *names)]
    for path in paths:
        write(Path(path))
    sliced(source, paths[1:], tmp_path / "run", 2)
    with pytest.raises(its.MismatchError, match="lost or repeated"):
        sliced(source, paths, tmp_path / "run")


@pytest.mark.parametrize(
    "source",
    [
        lambda numbers: its.from_sequence(list(numbers)),
        lambda numbers: its.from_arrays(np.array(numbers)),
        lambda numbers: its.range(numbers.start, numbers.stop, numbers.step),
    ],
)
def test_slices_of_other_data_may_only_grow_at_their_ends(source, tmp_path):
    seen = sliced(source, range(1, 50), tmp_path, 3)
    with pytest.raises(its.MismatchError, match="from one slice to another"):
        sliced(source, range(50), tmp_path)
    assert sorted(seen + sliced(source, range(1, 60), tmp_path)) == list(range(1, 60))


# Shards of data that grows


@pytest.mark.slow_except("True-shuffle")
@pytest.mark.parametrize(
    "order",
    [lambda p: p, its.Pipeline.shuffle, lambda p: p.shuffle(buffer=4), lambda p: p.batch(2)],
)
@pytest.mark.parametrize("alone", [False, True])
def test_shards_of_data_that_grows_never_overlap(order, alone):
    def loader(length, index):
        return its.Loader(order(its.range(length)).shard(index, 2))

    def advance(loader, n, epochs):
        while n and loader.epoch < 3:
            epochs[loader.epoch].extend(np.ravel(next(iter(loader))).tolist())
            n -= 1

    accepted = 0
    for counts in [(a, b) for a in (0, 1, 3, 4, 6, 8) for b in (0, 2, 4, 5, 7)]:
        epochs, old = [[], [], []], [loader(11, index) for index in range(2)]
        for one, n in zip(old, counts, strict=True):
            advance(one, n, epochs)
        if alone and abs(counts[0] - counts[1]) > 2 and not any(x.position for x in old):
            continue  # Each is at the start of another epoch, and cannot know of the other.
        states, new = [one.state_dict() for one in old], [loader(20, index) for index in range(2)]
        try:
            for one, own in zip(new, states, strict=True):
                one.load_state_dict(own if alone else its.merge_states(states), **DATA)
        except its.MismatchError:
            continue
        accepted += 1
        for one in new:
            advance(one, 99, epochs)
        for epoch in epochs:
            assert len(epoch) == len(set(epoch)) and set(range(11)) <= set(epoch), counts
    assert accepted


def test_iterators_of_single_epochs_refuse_new_files_while_their_epochs_differ(folder):
    def make(index):
        return its.files(folder / "*").shuffle().shard(index, 2)

    ranks = [make(index).iterate(index) for index in range(2)]
    state = its.merge_states([rank.state_dict() for rank in ranks if next(rank)])
    write(folder / "0")
    with pytest.raises(its.MismatchError, match="begun a later epoch"):
        restored(make(0), state, **DATA)


# Held elements


def test_buffered_records_that_carry_the_path_of_a_removed_file_stay(folder):
    def make():
        records = its.files(folder / "*").flat_map(lambda p: [(p, x) for x in lines(p)])
        return records.shuffle(buffer=6).map(lambda record: record[1])

    whole, state = read(make()), state_after(make(), 1)
    (folder / "a").unlink()
    assert sorted(restored(make(), state, **DATA)) == sorted(whole[1:])


def test_an_element_that_may_or_may_not_have_been_read_is_refused(folder):
    def make():
        return its.files(folder / "*").map(lambda p: (p, lines(p))).shuffle(buffer=3)

    whole, last = read(make()), state_after(make(), 1)
    mapped = state_after(make().map(len), 1)
    os.remove(whole[1][0])
    assert sorted(restored(make(), last, **DATA)) == sorted(whole[1:])
    with pytest.raises(its.MismatchError, match="cannot tell whether a function has read"):
        restored(make().map(len), mapped, **DATA)


def test_a_stage_that_cannot_drop_the_path_of_a_removed_file_refuses(folder):
    class OneBehind(its.Stage):
        held = ()

        def read(self, n):
            found = [*self.held, *self.upstream.read(n + 1 - len(self.held))]
            self.held = found[n:]
            return found[:n]

        def save(self):
            return self.held

        def restore(self, state):
            self.held = state

    state = state_after(its.files(folder / "*").apply(OneBehind), 1)
    (folder / "b").unlink()
    with pytest.raises(its.MismatchError, match="cannot drop it"):
        restored(its.files(folder / "*").apply(OneBehind), state, **DATA)


# Lengths


@pytest.mark.parametrize("order", [lambda p: p, its.Pipeline.shuffle])
@pytest.mark.parametrize(("gone", "new"), [("a", ""), ("c", ""), ("", "0"), ("", "z"), ("b", "01")])
def test_the_length_of_a_loader_is_that_of_its_present_epoch(folder, order, gone, new):
    def make():
        return its.Loader(order(its.read_lines(folder / "*", indexed=True)).batch(2))

    take(old := make(), 3)
    for name in gone:
        (folder / name).unlink()
    for name in new:
        write(folder / name)
    (loader := make()).load_state_dict(old.state_dict(), **DATA)
    length = len(loader)
    assert length == 3 + sum(1 for _ in loader)
    assert len(loader) == sum(1 for _ in loader) == len(make())


# Zips


@pytest.mark.slow_except("0-False")
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("name", "0bz")
def test_a_file_that_both_sides_of_a_shuffled_zip_gain_joins_them(tmp_path, indexed, name):
    def side(folder):
        paths = tmp_path / folder / "*"
        return its.read_lines(paths, indexed=True) if indexed else its.files(paths).map(lines)

    def make():
        return its.zip(side("x"), side("y")).shuffle().repeat(3)

    for one in "acde":
        write(tmp_path / "x" / one), write(tmp_path / "y" / one)
    old, state = read(make()), state_after(make(), 2)
    write(tmp_path / "x" / name)
    with pytest.raises(its.MismatchError, match="misaligned"):
        restored(make(), state, **DATA)
    write(tmp_path / "y" / name)
    state, new = restored(make(), state, **DATA).state_dict(), read(make())
    rest, length = list(restored(make(), state)), len(old) // 3
    assert rest[: length - 2] == old[2:length]
    later = new[len(new) // 3 :]
    # A file that comes after all others joins the pass that is under way.
    assert rest[length - 2 + (name == "z") * (len(new) // 3 - length) :] == later
