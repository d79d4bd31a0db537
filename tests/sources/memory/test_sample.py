import collections
import datetime
import functools
import pathlib
import random
import types

import numpy as np
import pytest

import iterstate as its

from ...support import python, restored, state_after


class Record:
    def __init__(self, path):
        self.path = path


class Images:
    """It stands for a data set that decodes and augments, so it must not be asked for a sample."""

    def __init__(self, paths):
        self.paths, self.decoded = paths, [None] * len(paths)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.decoded[index] = random.random()
        return self.paths[index]


class Holder:
    """A data set of 100 items that keeps its data in any form, in a private attribute."""

    def __init__(self, data):
        self._data = data

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return index


def need(name):
    return pytest.importorskip(name)


FORMS = {
    "list": list,
    "paths": lambda paths: tuple(map(pathlib.Path, paths)),
    "dicts": lambda paths: [{"image": path, "split": "train"} for path in paths],
    "objects": lambda paths: list(map(Record, paths)),
    "array": np.array,
    "data set": Images,
    "series": lambda paths: need("pandas").Series(paths),
    "frame": lambda paths: need("pandas").DataFrame({"image": paths}),
    "arrow": lambda paths: need("pyarrow").table({"image": paths}),
    "hugging face": lambda paths: need("datasets").Dataset.from_dict({"image": paths}),
    "column": lambda paths: FORMS["hugging face"](paths)["image"],
    "concat": lambda paths: need("torch.utils.data").ConcatDataset([paths[:9], paths[9:]]),
    "private": Holder,
    "extension array": lambda paths: Holder(need("pandas").array(paths, "string")),
    "columns": lambda paths: Holder({"image": paths}),
    "mapping of columns": lambda paths: Holder(collections.UserDict(image=paths)),
    "list of series": lambda paths: Holder([need("pandas").Series([path, 1]) for path in paths]),
    "tuple of arrays": lambda paths: Holder((np.array(paths), np.zeros(100))),
    "helper": lambda paths: Holder(types.SimpleNamespace(inner=Record(paths))),
    "shards": lambda paths: Holder([paths[:50], paths[50:]]),
    "tokens": lambda paths: Holder(np.repeat([int(path.split("/")[-2]) for path in paths], 8)),
    "text": lambda paths: Holder("".join(path.split("/")[-2] * 50 for path in paths)),
}


def paths_in(folder):
    return [f"{folder}/{label}/image.png" for label in range(100)]


@pytest.mark.parametrize("form", FORMS)
def test_another_order_is_refused_and_a_move_of_the_files_is_not(form):
    def source(paths):
        return its.from_sequence(FORMS[form](paths))

    state = state_after(source(paths_in("/old")), 3)
    assert restored(source(paths_in("new/place")), state).position == 3
    with pytest.raises(its.MismatchError, match="other items.*another order"):
        restored(source(paths_in("/old")[::-1]), state)
    with pytest.warns(UserWarning, match="another order"):
        restored(source(paths_in("/old")[::-1]), state, allow={"data"})


def test_urls_that_are_signed_anew_are_the_same_items():
    old, new = ([f"s3://bucket/{i}?signature={key}" for i in range(5)] for key in "ab")
    assert next(restored(its.from_sequence(new), state_after(its.from_sequence(old), 1))) == new[1]


def test_the_sample_asks_a_data_set_for_no_item():
    images = Images(paths_in("/data"))
    state = state_after(its.from_sequence(images), 2)
    restored(its.from_sequence(images), state)
    assert images.decoded[2:] == [None] * 98


@pytest.mark.parametrize("read_before", [(0, 100), (100, 0), (1, 1), (40, 1)])
def test_caches_counters_and_folders_are_not_taken_for_data(read_before):
    def source(folder, count):
        data = Holder(paths_in(folder))
        data.root, data.pattern = pathlib.Path(folder), folder * 20
        data.calls, data.hits, data._cache = count, np.zeros(100), np.random.rand(100)
        data.log, data.by_index, data._slots = [], {}, [None] * 100
        for index in range(count):
            data.hits[index] = data.by_index[index] = data._slots[index] = random.random()
            data.log.append(random.random())
        data.itself = data
        return its.from_sequence(data)

    state = state_after(source("/old" * 120, read_before[0]), 3)
    assert next(restored(source("/new" * 120, read_before[1]), state)) == 3


def test_a_split_that_was_made_with_another_seed_is_refused():
    torch, datasets = need("torch"), need("datasets")
    table, calls = datasets.Dataset.from_dict({"n": range(100)}), []

    def hugging_face(seed):
        split = table.train_test_split(0.2, seed=seed)["train"]
        return split.with_transform(lambda rows: calls.append(rows) or rows)

    def subset(seed):
        generator = torch.Generator().manual_seed(seed)
        return torch.utils.data.random_split(range(100), [80, 20], generator)[0]

    for split in (hugging_face, subset):
        state = state_after(its.from_sequence(split(0)), 1)
        assert restored(its.from_sequence(split(0)), state).position == 1
        with pytest.raises(its.MismatchError, match="other items"):
            restored(its.from_sequence(split(1)), state)
    assert len(calls) == 1


@pytest.mark.slow
def test_the_sample_is_the_same_in_another_process():
    code = """
        rows = [{"tags": {"a", "b", "c"}, **dict.fromkeys({"x", "y", "z"}, i)} for i in range(9)]
        print(iter(its.from_sequence([*rows, object(), np.ones((2, 0)), b"x"])).state_dict())
    """
    assert python(code, env={"PYTHONHASHSEED": "1"}) == python(code, env={"PYTHONHASHSEED": "2"})


def test_items_of_unusual_types_can_be_sampled():
    items = [10**5000, datetime.date, datetime.date.min, 1j, np.array("a"), np.zeros(3, "i,f")]
    pipeline = its.from_sequence(items)
    assert next(restored(pipeline, state_after(pipeline, 1))) is datetime.date


def test_a_cached_property_that_has_filled_is_no_change_of_the_data():
    class Document:
        def __init__(self, name):
            self.name = name

        @functools.cached_property
        def text(self):
            return self.name.upper()

    documents = list(map(Document, "abc"))
    state = state_after(its.from_sequence(documents).map(lambda d: d.text), 1)
    assert list(restored(its.from_sequence(documents).map(lambda d: d.text), state)) == ["B", "C"]
