import numpy as np
import pytest

import iterstate as its

from ...support import read, restored, state_after
from ...token_files import datatrove, documents, llmc, megatron


def flat(docs):
    return [token for doc in docs for token in doc]


def write(folder, number, start):
    np.arange(start, start + 100, dtype="u2").tofile(folder / f"{number:02}.bin")


def windows(folder):
    return its.read_tokens(folder, length=10, dtype="u2").map(np.ndarray.tolist)


def test_a_restore_names_any_one_of_many_files_that_was_rewritten(tmp_path):
    for number in range(40):
        write(tmp_path, number, 100 * number)
    state = state_after(windows(tmp_path), 15)
    for number in range(40):
        write(tmp_path, number, 9000)
        with pytest.raises(its.MismatchError, match=f'of "{number:02}.bin"'):
            restored(windows(tmp_path), state)
        write(tmp_path, number, 100 * number)
    assert next(restored(windows(tmp_path), state))[0] == 150


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("files", [3, 40])
def test_swapped_files_are_refused_by_a_shuffle_that_is_under_way(tmp_path, files, added):
    for number in range(files):
        write(tmp_path, number, 100 * number)
    in_order = state_after(windows(tmp_path), 15)
    shuffled = state_after(windows(tmp_path).shuffle(), 15)
    write(tmp_path, 1, 200), write(tmp_path, 2, 100)
    if added:
        write(tmp_path, files, 9000)
    with pytest.raises(its.MismatchError, match="order is lost.* finish this epoch first"):
        restored(windows(tmp_path).shuffle(), shuffled, allow={"data"})
    with pytest.warns(UserWarning) as caught:
        assert next(restored(windows(tmp_path), in_order, allow={"data"}))[0] == 250
    assert "some may be lost or repeated" in str(caught[-1].message)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("save", "length"),
    [
        (lambda at, docs: np.array(flat(docs), "u2").tofile(at / "a.bin"), 4),
        (lambda at, docs: np.save(at / "a.npy", np.array(flat(docs), "u2")), 4),
        (lambda at, docs: llmc(at / "a.bin", flat(docs)), 4),
        (lambda at, docs: megatron(at / "a", docs, sequence=3), None),
        (lambda at, docs: datatrove(at / "a.ds", docs), None),
    ],
    ids=["bare", "npy", "llm.c", "Megatron", "datatrove"],
)
def test_the_last_file_may_grow_at_its_end_only(tmp_path, save, length, shuffled):
    def make(shuffled=shuffled):
        source = its.read_tokens(tmp_path, length=length, dtype="u2").map(np.ndarray.tolist)
        return source.shuffle() if shuffled else source

    old, new = documents(20), documents(9, 20)
    save(tmp_path, old)
    whole, state = read(make()), state_after(make(), 5)
    save(tmp_path, old + new)
    with pytest.raises(its.MismatchError, match="accept that with allow"):
        restored(make(), state)
    with pytest.warns(UserWarning, match=r"now has \d+$"):
        found = whole[:5] + list(restored(make(), state, allow={"data"}))
    assert found[: len(whole)] == whole and sorted(found) == sorted(read(make(False)))
    save(tmp_path, new + old)
    with pytest.raises(its.MismatchError, match="is lost"):
        restored(make(), state, allow={"data"})
