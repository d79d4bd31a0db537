"""Reading token files, and restoring when they have changed."""

import os
import pickle
import shutil
import struct
import tracemalloc

import numpy as np
import pytest

import iterstate as its
from iterstate.sources.tokens import elements
from iterstate.testing import check_resume

from ...support import assert_exact, python, read, restored, state_after, take
from ...token_files import datatrove, documents, llmc, megatron

DOCS = documents(30)


def lists(elements):
    return [element.tolist() for element in elements]


@pytest.fixture(params=["mapped", "not mapped"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "not mapped":
        monkeypatch.setattr(elements, "MAX_MAPS", 0)
    (folder := tmp_path / "set").mkdir()
    megatron(folder / "a", DOCS[:10], sequence=3), megatron(folder / "b", [])
    datatrove(folder / "c.ds", DOCS[10:20]), megatron(folder / "d", DOCS[20:])
    return folder


@pytest.mark.slow
def test_documents_and_windows_resume_exactly(folder):
    assert lists(read(its.read_tokens(folder))) == DOCS
    shuffled = lists(read(its.read_tokens(folder).shuffle()))
    assert shuffled == [DOCS[n] for n in read(its.range(30).shuffle())]
    assert_exact(lambda: its.read_tokens(folder), every=3)
    assert_exact(lambda: its.read_tokens(folder).shuffle(), every=3)
    check_resume(lambda: its.read_tokens(folder, length=9).shuffle().repeat(2).shard(1, 2).batch(3))


@pytest.mark.parametrize("length", [None, 4])
def test_an_element_may_be_changed_in_place(folder, length):
    def negate(tokens):
        return np.invert(tokens, out=tokens)

    source = its.read_tokens(folder, length=length, stride=length and 1)
    for pipeline in (source, source.batch(1)):
        assert lists(read(pipeline.map(negate).repeat(2))) == lists(~x for x in read(pipeline)) * 2


@pytest.mark.parametrize(("name", "offset"), [("d.idx", 34 + 40 + 8 * 5), ("c.ds.index", 8 * 4)])
@pytest.mark.parametrize("value", [-2, 10**12])
def test_a_damaged_entry_is_an_error_at_its_own_document(folder, name, offset, value):
    with open(folder / name, "r+b") as file:
        file.seek(offset), file.write(struct.pack("<q", value))
    first = 24 if name == "d.idx" else 14
    bad = {first, first + 1}
    for pipeline, order in [
        (its.read_tokens(folder), list(range(30))),
        (its.read_tokens(folder).shuffle(), read(its.range(30).shuffle())),
    ]:
        before = min(map(order.index, bad))
        with iter(pipeline) as iterator:
            assert lists(take(iterator, before)) == [DOCS[n] for n in order[:before]]
            with pytest.raises(its.DataError, match=f'{name}" is damaged: .* document [45] '):
                next(iterator)


@pytest.mark.parametrize("sequence", [3, 1000])
def test_many_documents_are_read_and_checked_at_once(tmp_path, sequence):
    docs = documents(300)
    megatron(tmp_path / "a", DOCS), megatron(tmp_path / "b", docs, sequence=sequence)
    for pipeline, expected in [
        (its.read_tokens(tmp_path), DOCS + docs),
        (its.read_tokens(tmp_path / "b").shuffle(), [docs[n] for n in its.range(300).shuffle()]),
    ]:
        assert [x for batch in pipeline.batch(60, collate=lists) for x in batch] == expected
    with open(tmp_path / "b.idx", "r+b") as index:
        index.seek(34 + 4 * 200), index.write(struct.pack("<i", 99))
    with pytest.raises(its.DataError, match='b.idx" is damaged'):
        read(its.read_tokens(tmp_path / "b").batch(60, collate=list))


def test_a_file_that_is_cut_during_the_run_is_an_error_and_no_crash(tmp_path):
    code = """
        from tests.token_files import megatron
        for suffix, length in [(".bin", None), (".idx", None), (".bin", 8)]:
            prefix = megatron(sys.argv[1], [[1] * 8] * 5000)
            batches = iter(its.read_tokens(prefix, length=length).shuffle().batch(8))
            next(batches), next(batches)
            os.truncate(prefix + suffix, 100)
            try:
                next(batches)
            except its.DataError as error:
                print(f'a{suffix}" went from' in str(error))
    """
    assert python(code, tmp_path / "a").split() == ["True"] * 3


def test_a_file_that_is_rewritten_during_the_run_is_an_error(folder):
    with iter(its.read_tokens(folder).batch(2, collate=list)) as iterator:
        next(iterator)
        os.utime(folder / "a.bin", (1, 1))
        with pytest.raises(its.DataError, match='a.bin" was rewritten'):
            next(iterator)


def test_a_restore_follows_a_move_and_notices_other_data(folder):
    state = state_after(its.read_tokens(folder), 12)
    moved = shutil.move(folder, folder.with_name("moved"))
    assert lists(restored(its.read_tokens(moved), state)) == DOCS[12:]
    with pytest.raises(its.MismatchError, match="length"):
        restored(its.read_tokens(moved, length=2), state)
    megatron(moved / "d", [[9] * len(doc) for doc in DOCS[20:]])
    with pytest.raises(its.MismatchError, match='the bytes of "d.bin"'):
        restored(its.read_tokens(moved), state)


@pytest.mark.parametrize(
    "order", [lambda p: p, lambda p: p.shuffle()], ids=["in order", "shuffled"]
)
def test_only_files_added_at_the_end_join_the_pass_under_way(folder, order):
    before = order(its.read_tokens(folder))
    state, rest = state_after(before, 12), lists(read(before))[12:]
    megatron(folder / "e", added := documents(5, 30))
    with pytest.raises(its.MismatchError, match='"e.bin" is new'):
        restored(order(its.read_tokens(folder)), state)
    with pytest.warns(UserWarning, match="is new"):
        found = lists(restored(order(its.read_tokens(folder)), state, allow={"data"}))
    assert (found[:18], sorted(found[18:])) == (rest, added)
    megatron(folder / "0", added)
    for path in folder.glob("e.*"):
        path.unlink()
    with pytest.warns(UserWarning, match='"0.bin" is new'):
        assert lists(restored(order(its.read_tokens(folder)), state, allow={"data"})) == rest


def test_a_disk_cache_is_not_used_for_other_tokens(tmp_path):
    for token in (1, 1, 2):
        prefix = megatron(tmp_path / "a", [[token]])
        assert lists(read(its.read_tokens(prefix).cache(tmp_path / "cache"))) == [[token]]
    assert len(list((tmp_path / "cache").iterdir())) == 2


@pytest.mark.parametrize(
    "executor", ["process", pytest.param("dask", marks=[pytest.mark.slow, pytest.mark.soak])]
)
def test_lanes_give_the_same_documents_in_workers(tmp_path, executor, request):
    if executor == "dask":
        distributed = pytest.importorskip("distributed")
        cluster = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
        executor = distributed.Client(processes=False, protocol="tcp://", **cluster)
        request.addfinalizer(executor.close)
    prefix = megatron(tmp_path / "a", DOCS)

    def lane(i):
        return its.read_tokens(prefix).shuffle().shard(i, 3)

    expected = lists(read(its.lanes(lane, 3)))
    assert sorted(expected) == DOCS
    assert lists(read(pickle.loads(pickle.dumps(lane(0))))) == expected[::3]
    state = state_after(its.lanes(lane, 3), 7)
    with restored(its.lanes(lane, 3, workers=1, executor=executor), state) as iterator:
        assert lists(iterator) == expected[7:]


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="descriptors cannot be counted")
def test_lanes_that_shuffle_a_thousand_files_hold_few_descriptors(tmp_path):
    docs = documents(1000)
    for number in range(500):
        megatron(tmp_path / f"{number:03}", docs[2 * number : 2 * number + 2])
    before = len(os.listdir("/proc/self/fd"))
    with iter(
        its.lanes(lambda i: its.read_tokens(tmp_path).shuffle().shard(i, 50), 50)
    ) as iterator:
        assert sorted(lists(take(iterator, 1000))) == docs
        assert len(os.listdir("/proc/self/fd")) <= before + 64
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_billion_documents_take_little_memory(tmp_path):
    with open(tmp_path / "a.ds.index", "wb") as index:  # All but the last document are empty.
        index.seek(8 * (10**9 - 1)), index.write(struct.pack("<Q", 2))
    np.array([5, 6], "u2").tofile(tmp_path / "a.ds")
    tracemalloc.start()
    try:
        source = its.read_tokens(tmp_path)
        assert lists(read(source.shuffle(), 3)) == [[]] * 3
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert (len(source), lists(read(source.skip(10**9 - 1)))) == (10**9, [[5, 6]])


@pytest.mark.slow
def test_a_remote_store_is_read_by_ranges(proxied_s3, tmp_path, monkeypatch):
    url, options, proxy, fs = proxied_s3
    docs = [[n] * 500 for n in range(6000)]
    megatron(tmp_path / "a", docs), datatrove(tmp_path / "b.ds", docs[:3])
    for path in tmp_path.iterdir():
        fs.pipe(f"{url}/set/{path.name}", path.read_bytes())
    assert len(its.read_tokens(f"{url}/set", storage_options=options)) == 6003
    proxy.forget()
    source = its.read_tokens(f"{url}/set/a", storage_options=options)
    assert len(proxy.requests) < 25 and proxy.bytes_sent < 50_000
    windows = its.read_tokens(f"{url}/set/a.bin", length=500, storage_options=options)
    order = [docs[n] for n in read(its.range(6000).shuffle(), 20)]
    for pipeline, expected in (windows.shuffle(), order), (source.shuffle(), order), (source, docs):
        proxy.forget()
        assert lists(read(pipeline, len(expected))) == expected
        assert len(proxy.requests) <= 35 and proxy.bytes_sent <= 6_130_000
    monkeypatch.setenv("ITERSTATE_READ_AHEAD_MIB", "0")
    with iter(windows.shuffle()) as iterator:
        next(iterator)
        fs.pipe(f"{url}/set/a.bin", bytes(6_000_000))
        with pytest.raises(its.DataError, match='a.bin" was rewritten'):
            list(iterator)


def test_a_length_above_every_files_is_an_error(tmp_path):
    for size in 5, 9:
        np.arange(size, dtype="u2").tofile(tmp_path / f"{size}.bin")

    def opened(length):
        paths = its.files(tmp_path / "*.bin")
        return paths.interleave(lambda p: its.read_tokens(p, length=length, dtype="u2"), cycle=1)

    with pytest.raises(its.DataError, match="length=10 .* has 9 tokens"):
        its.read_tokens(tmp_path, length=10, dtype="u2")
    with pytest.raises(its.DataError, match="length=10"):
        read(opened(10))
    assert len(its.read_tokens(tmp_path, length=9, dtype="u2")) == len(read(opened(9))) == 1


def flat(docs):
    return [token for doc in docs for token in doc]


def write(folder, number, start):
    np.arange(start, start + 100, dtype="u2").tofile(folder / f"{number:02}.bin")


def windows(folder):
    return its.read_tokens(folder, length=10, dtype="u2").map(np.ndarray.tolist)


@pytest.mark.slow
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
