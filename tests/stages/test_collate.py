import collections
import dataclasses
import types

import numpy as np
import pytest

import iterstate as its

from ..support import (
    plain,
    read,
)

Pair = collections.namedtuple("Pair", "a b")


Box = dataclasses.make_dataclass("Box", ["a"])


def batch(elements, **options):
    return read(its.from_sequence(elements).batch(len(elements), **options))[0]


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ([1, 2], np.array([1, 2])),
        ([1, 2.5], np.array([1, 2.5])),
        ([0.5, 2.5], np.array([0.5, 2.5])),
        ([1, None], [1, None]),
        ([True, False], np.array([True, False])),
        ([np.float32(1), np.float32(2)], np.array([1, 2], "f4")),
        (["a", "b"], ["a", "b"]),
        ([b"a", None], [b"a", None]),
        ([["a"], ["b", "c"]], [["a"], ["b", "c"]]),
        ([[[1, 2]], [[3, 4]]], np.array([[[1, 2]], [[3, 4]]])),
        ([[], []], np.zeros((2, 0), int)),
        ([np.ones(1, "u1"), np.ones(1, "f4")], np.ones((2, 1), "f4")),
        ([Pair(1, {"k": "x"}), Pair(2, {"k": "y"})], Pair(np.array([1, 2]), {"k": ["x", "y"]})),
        ([types.MappingProxyType({"k": 1}), collections.UserDict(k=2)], {"k": np.array([1, 2])}),
        ([Box("x"), Box("y")], Box(["x", "y"])),
    ],
)
def test_numbers_are_stacked_and_structures_are_kept(elements, expected):
    assert plain(batch(elements)) == plain(expected)


def test_ragged_values_are_padded():
    rows = [{"x": [1], "y": np.ones((1, 2), "f4")}, {"x": [], "y": np.ones((2, 1), "f4")}]
    y = np.array([[[1, 1], [9, 9]], [[1, 9], [1, 9]]], "f4")
    assert plain(batch(rows, pad={"x": -1, "y": 9})) == plain({"x": np.array([[1], [-1]]), "y": y})
    assert batch([[[1], [2, 3]], [[4]]], pad=0).tolist() == [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_tensors_stay_tensors(library):
    make = pytest.importorskip(library).asarray
    assert plain(batch([make([1, 2]), make([3, 4])])) == plain(make([[1, 2], [3, 4]]))
    assert plain(batch([make([1, 2]), make([3])], pad=7)) == plain(make([[1, 2], [3, 7]]))
    with pytest.raises(ValueError, match="different types"):
        batch([make([1]), np.ones(1)])


@pytest.mark.parametrize(
    ("elements", "options", "message"),
    [
        ([{"x": [1]}, {"x": [1, 2]}], {}, r"element\['x'\] has different shapes.*pad="),
        ([{"x": [1]}, {"x": [1, 2]}], {"pad": {"y": 0}}, r"element\['x'\] has different shapes"),
        ([np.ones(1), np.ones((1, 1))], {"pad": 0}, "different shapes"),
        ([{"x": 1}, {"y": 1}], {}, r"different keys.*\['x'\] and \['y'\]"),
        ([{"x": 1}, {"x": 1, "y": 1}], {}, "different keys"),
        ([{"x": 1}, 3], {}, "different types"),
        ([(1,), 3], {}, "different types"),
        ([np.ones(1), None], {}, "different types"),
        ([2**63, -1], {}, "64 bits"),
        ([0.5, 2**64], {}, "64 bits"),
        ([np.ones(1, "u1"), np.ones(2, "u1")], {"pad": -100}, "pad=-100 does not fit"),
    ],
)
def test_what_cannot_be_stacked_is_named(elements, options, message):
    with pytest.raises(ValueError, match=message):
        batch(elements, **options)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
@pytest.mark.parametrize(("dtype", "pad"), [("uint8", -100), ("int32", 0.5), ("bool", 2)])
def test_a_pad_that_does_not_fit_a_tensor_is_refused(library, dtype, pad):
    module = pytest.importorskip(library)
    rows = [module.ones(n, dtype=getattr(module, dtype)) for n in (1, 2)]
    with pytest.raises(ValueError, match=f"pad={pad} does not fit"):
        read(its.from_sequence(rows).batch(2, pad=pad))


def test_a_misspelt_key_of_pad_is_named():
    rows = its.from_sequence([{"labels": [1]}, {"labels": [1, 2, 3]}])
    for pipeline in (rows.pack(4, pad={"label": -100}), rows.batch(2, pad={"label": -100})):
        with pytest.raises(ValueError, match=r"pad has the keys \['label'\]"):
            read(pipeline)


BIG = 2**63 + 1


@pytest.mark.parametrize(
    "pipeline",
    [
        its.from_sequence([BIG, 5]).batch(2),
        its.from_sequence([np.uint64(BIG), 5]).batch(2),
        its.from_sequence([[BIG, 5]]).batch(1),
        its.from_sequence([[BIG], [5]]).batch(2),
        its.from_sequence([[BIG, 5]]).pack(2).map(lambda row: row["tokens"]),
        its.from_sequence([[BIG], [5]]).pack(2).map(lambda row: row["tokens"]),
    ],
)
def test_large_integers_stay_exact(pipeline):
    (array,) = read(pipeline)
    assert (array.dtype, array.ravel().tolist()) == (np.uint64, [BIG, 5])


@pytest.mark.parametrize("values", [[BIG, -1], [2**53 + 1, 0.5], [2**64, 1]])
def test_integers_that_would_be_rounded_are_refused(values):
    apart = its.from_sequence([[value] for value in values])
    for pipeline in (apart.batch(2), apart.pack(2), its.from_sequence([values]).pack(2)):
        with pytest.raises(ValueError, match="64 bits"):
            read(pipeline)


def examples(convert=list, **more):
    rows = [{"ids": convert([5] * n), "labels": convert([7] * n)} for n in (1, 2)]
    return its.from_sequence([row | more for row in rows])


@pytest.mark.parametrize(
    ("pad", "ids", "labels"),
    [(0, 0, -100), (9, 9, -100), ({"ids": 9}, 9, -100), ({"ids": 9, "labels": 0}, 9, 0)],
)
@pytest.mark.parametrize("kind", ["list", "int8", "torch"])
def test_labels_are_padded_with_the_ignored_label_unless_the_pad_names_them(pad, ids, labels, kind):
    convert = {"list": list, "int8": np.int8}.get(kind) or pytest.importorskip("torch").tensor
    rows = examples(convert)
    for batches in rows.batch(2, pad=pad), rows.bucket(lambda _: 1, [], [2], pad=pad):
        (batch,) = read(batches)
        assert batch["ids"].tolist() == [[5, ids], [5, 5]]
        assert batch["labels"].tolist() == [[7, labels], [7, 7]]
    (row,) = read(rows.pack(4, pad=pad))
    assert (row["ids"].tolist(), row["labels"].tolist()) == ([5, 5, 5, ids], [7, 7, 7, labels])
    assert (row["segment_ids"][-1], row["positions"][-1]) == (0, 0)


def test_labels_inside_other_containers_are_padded_alike():
    Example = dataclasses.make_dataclass("Example", ["labels"])
    (batch,) = read(examples().map(lambda x: (x, Example(x["labels"]))).batch(2, pad=0))
    assert batch[0]["labels"].tolist() == batch[1].labels.tolist() == [[7, -100], [7, 7]]


@pytest.mark.parametrize("convert", [np.uint16, np.float32])
def test_labels_that_are_no_signed_integers_get_the_given_pad(convert):
    assert read(examples(convert).batch(2, pad=3))[0]["labels"].tolist() == [[7, 3], [7, 7]]
    assert read(examples(convert).pack(4))[0]["labels"].tolist() == [7, 7, 7, 0]


def test_ragged_labels_are_an_error_in_a_batch_that_does_not_pad():
    with pytest.raises(ValueError, match="Give pad="):
        read(examples().map(lambda x: {"labels": x["labels"]}).batch(2))
