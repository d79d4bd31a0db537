import collections

import numpy as np
import pytest

import iterstate as its

from ...support import python, read, unseen


def fingerprint(source):
    with iter(source) as iterator:
        return iterator._runner.node.stage.data_fingerprint()


class Record:
    def __init__(self, x):
        self.x = x


class Squares:
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return [self.x**2][index]


def need(name):
    return pytest.importorskip(name)


def long_list(x):
    return [0] * 5000 + [x] + [0] * 5001


SOURCES = {
    "plain objects": lambda x: its.from_sequence([Record(x)]),
    "nested objects": lambda x: its.from_sequence([{"r": Record({Record.__name__, x})}]),
    "one item of many": lambda x: its.from_sequence(long_list(x)),
    "deque": lambda x: its.from_sequence(collections.deque([x])),
    "data set": lambda x: its.from_sequence(Squares(x)),
    "series": lambda x: its.from_sequence(need("pandas").Series(long_list(x))),
    "frame": lambda x: its.from_sequence(need("pandas").DataFrame({"a": long_list(x), "b": "t"})),
    "arrow": lambda x: its.from_sequence(need("pyarrow").table({"a": long_list(x)})),
    "hugging face": lambda x: its.from_sequence(
        need("datasets").Dataset.from_dict({"a": long_list(x)})
    ),
    "tensors": lambda x: its.from_sequence(
        need("torch.utils.data").TensorDataset(need("torch").tensor(long_list(x)))
    ),
    "array of objects": lambda x: its.from_arrays(np.array(list(map(Record, long_list(x))))),
    "jax": lambda x: its.from_arrays(need("jax.numpy").array(long_list(x))),
    "iterable": lambda x: its.from_iterable(lambda: [Record(x)]),
}


@pytest.mark.slow_except("plain objects")
@pytest.mark.parametrize("name", SOURCES)
def test_a_disk_cache_is_shared_by_equal_data_and_no_other(name, tmp_path):
    def first(x, label):
        return read(SOURCES[name](x).take(1).map(unseen(lambda _: label)).cache(tmp_path))

    assert [first(1, "one"), first(2, "two"), first(1, "again")] == [["one"], ["two"], ["one"]]


def test_a_change_anywhere_in_a_large_array_gives_another_digest():
    array = np.zeros((70, 1 << 20), np.uint8)
    before = fingerprint(its.from_arrays(array))
    array[33, 1] = 1
    assert fingerprint(its.from_arrays(array)) != before


def test_a_large_memmap_is_known_by_its_file(tmp_path):
    import os

    def digest(rows=slice(None)):
        return fingerprint(its.from_arrays(np.load(tmp_path / "a.npy", "r")[rows]))

    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (70, 1 << 20))
    assert digest() == digest() and digest(slice(1, None)) != digest(slice(-1))
    before = digest()
    os.utime(tmp_path / "a.npy", (0, 0))
    assert digest() != before


def test_a_change_to_a_file_that_an_item_names_gives_another_digest(tmp_path):
    source, digests = its.from_sequence([Record(tmp_path / "a")]), set()
    for text in "xy":
        (tmp_path / "a").write_text(text)
        digests.add(fingerprint(source))
    assert len(digests) == 2


def test_there_is_no_digest_of_data_that_cannot_be_seen(tmp_path):
    elsewhere = type("Elsewhere", (), {"__len__": lambda _: 1, "__getitem__": lambda *_: 0})
    sources = [
        its.from_sequence(elsewhere()),
        its.from_sequence(Squares(tmp_path)),
        its.from_sequence([lambda: 1]),
        its.from_iterable(lambda: (yield 1)),
        its.from_iterable(lambda: iter([1])),
    ]
    assert [fingerprint(source) for source in sources] == [None] * 5


@pytest.mark.slow
def test_the_digest_is_the_same_in_another_process():
    code = """
        class Record:
            def __init__(self):
                self.tags, self.pixels = set("abcdef"), np.ones(3)
        iterator = iter(its.from_sequence([Record()]))
        print(iterator._runner.node.stage.data_fingerprint())
    """
    first, second = (python(code, env={"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second != "None\n"
