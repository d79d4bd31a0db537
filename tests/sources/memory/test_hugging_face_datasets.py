"""Hugging Face's map-style data sets and streams as sources."""

import json

import pytest

import iterstate as its

from ...support import assert_exact, read, restored, state_after

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def test_a_map_style_data_set_is_shuffled_and_resumes_exactly(datasets):
    table = datasets.Dataset.from_dict({"n": list(range(30)), "text": list(map(str, range(30)))})
    assert sorted(row["n"] for row in read(its.from_sequence(table).shuffle())) == list(range(30))
    assert_exact(lambda: its.from_sequence(table).shuffle().batch(4))


@pytest.fixture
def stream(datasets, tmp_path):
    for i in range(2):
        (tmp_path / f"{i}.jsonl").write_text(
            "".join(json.dumps({"n": 700 * i + n}) + "\n" for n in range(700))
        )
    return datasets.IterableDataset.from_json(
        [str(tmp_path / f"{i}.jsonl") for i in range(2)], cache_dir=tmp_path
    )


def test_a_stream_that_is_not_shuffled_keeps_its_order_and_resumes(stream):
    pipeline = its.from_iterable(lambda: stream).repeat(4)
    assert [row["n"] for row in read(pipeline)] == list(range(1400)) * 4
    assert_exact(lambda: pipeline, every=999)


def test_a_shuffled_stream_follows_the_epoch_and_resumes_anywhere(stream):
    shuffled, oracle = (stream.shuffle(seed=0, buffer_size=100) for _ in range(2))
    pipeline, epochs = its.from_iterable(lambda: shuffled), []
    loader = its.Loader(pipeline)
    for epoch in range(2):
        oracle.set_epoch(epoch)
        epochs.append(list(oracle))
        assert list(loader) == epochs[-1]
    assert epochs[0] != epochs[1] and shuffled.epoch == 0
    twice, both = pipeline.repeat(2), epochs[0] + epochs[1]
    for position in (10, 256, 700, 1390, 1410, 2100):
        assert list(restored(twice, state_after(twice, position))) == both[position:]
