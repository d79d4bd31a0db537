"""The sources that read no files."""

import collections

import numpy as np
import pytest

import iterstate as its

from ..support import assert_exact, plain, read, restored, state_after


@pytest.mark.parametrize("arguments", [(5,), (-2,), (3, 9), (9, -4, -3), (2**70, 2**70 + 3)])
def test_range(arguments):
    assert read(its.range(*arguments)) == sorted(
        read(its.range(*arguments).shuffle()), key=range(*arguments).index
    )
    assert (read(its.range(*arguments)), len(its.range(*arguments))) == (
        list(range(*arguments)),
        len(range(*arguments)),
    )


@pytest.mark.parametrize(
    "array",
    [
        np.arange(7),
        np.arange(42.0).reshape(6, 7).T,
        np.arange(14, dtype=">u2").reshape(7, 2),
        np.array(list("abcdefg")),
        np.array([None, *"abcdef"], object),
        np.arange(7).astype("M8[s]"),
        np.zeros((0, 3)),
    ],
    ids=range(7),
)
def test_gathered_rows_equal_stacked_rows(array):
    source = its.from_arrays({"a": array, "t": (array, list(range(len(array))))}).shuffle()
    assert plain(read(source.batch(3))) == plain(read(source.map(lambda row: row).batch(3)))
    assert plain([row["a"] for row in read(source)]) == plain(
        [array[row["t"][1]] for row in read(source)]
    )


def test_rows_are_copies_also_of_a_memmap(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((4, 2)))
    for array in (np.ones((4, 2)), np.load(tmp_path / "a.npy", "r")):
        for row in read(its.from_arrays(array)) + read(its.from_arrays(array).batch(4)):
            assert type(row) is np.ndarray
            row += 1
        assert array.sum() == 8


def test_tensors():
    torch = pytest.importorskip("torch")
    source = its.from_arrays(torch.arange(12).reshape(6, 2)).shuffle()
    assert plain(read(source.batch(4))) == plain(read(source.map(lambda x: x).batch(4)))
    read(source.map(torch.Tensor.zero_))
    assert sum(read(source)).sum() == 66


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (np.arange(9), r"int64\[8\]"),
        (np.arange(8.0), "float64"),
        (np.arange(8)[::-1], "sample of tree"),
    ],
)
def test_other_arrays_are_refused(other, message):
    with pytest.raises(its.MismatchError, match=message):
        restored(its.from_arrays(other), state_after(its.from_arrays(np.arange(8)), 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: its.from_arrays((np.ones(2), np.ones(3))), "one length"),
        (lambda: its.from_arrays({"x": [np.ones(2)]}), r"tree\['x'\] must be an array"),
        (lambda: its.from_sequence(iter([])), "from_iterable"),
        (lambda: its.from_sequence({"x": [1]}), "from_arrays"),
        (lambda: its.from_iterable([1]), "takes a function"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_sequence_hands_out_copies_of_all_containers():
    def make():
        return [
            {
                "s": {1},
                "b": bytearray(1),
                "d": collections.deque([[1]]),
                "o": collections.OrderedDict(k=[1]),
            }
        ]

    items = make()
    (item,) = read(its.from_sequence(items))
    for part in (item["s"], item["b"], item["d"][0], item["o"]["k"]):
        part.clear()
    assert items == make()


def test_getitems_is_used_and_an_error_is_located():
    class Table(list):
        def __getitems__(self, indices):
            return [len(indices)] * min(len(indices), 3)

    assert read(its.from_sequence(Table(range(5))).batch(3, collate=list)) == [[3, 3, 3], [2, 2]]
    with pytest.raises(TypeError, match="one item for each"):
        read(its.from_sequence(Table(range(5))).batch(4))
    with pytest.raises(KeyError) as caught:
        read(its.from_sequence({0: "a", 2: "c"}).batch(2))
    assert caught.value.__notes__ == ["in stage 1, from_sequence, at position 1"]


def test_a_generator_that_reuses_its_buffer_and_is_closed():
    closed = []

    def generate():
        buffer = np.zeros(1)
        try:
            for buffer[0] in range(9):
                yield buffer
        finally:
            closed.append(True)

    assert read(its.from_iterable(generate).batch(3), 1)[0].ravel().tolist() == [0, 1, 2]
    assert closed


class Counting:
    """The iterator has the state methods, and its iterable does not."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        if self.at > 700:
            raise StopIteration
        return self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_state_methods_on_the_iterator():
    iterable = type("Iterable", (), {"__iter__": lambda _: Counting()})
    assert assert_exact(lambda: its.from_iterable(iterable), every=64) == 700
    state = state_after(its.from_iterable(iterable), 600)
    assert next(restored(its.from_iterable(lambda: range(1, 701)), state)) == 601


@pytest.mark.parametrize(
    ("other", "message"), [(range(1, 9), "another element"), (range(3), "only 3")]
)
def test_an_iterable_that_gives_other_data_is_refused(other, message):
    state = state_after(its.from_iterable(lambda: range(8)), 5)
    with pytest.raises(its.MismatchError, match=message):
        restored(its.from_iterable(lambda: other), state)


def test_a_generator_that_is_given_twice():
    generator = (x for x in range(3))
    with pytest.raises(ValueError, match="read already"):
        read(its.from_iterable(lambda: generator).repeat(2))
