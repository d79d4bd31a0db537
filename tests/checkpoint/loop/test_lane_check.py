"""Lanes that do not divide the data are refused at the loop's first step, also in one process."""

import pytest

import iterstate as its

RECORDS = its.from_sequence([f"record {number}" for number in range(48)])


def epoch(folder, lane):
    records = iter(its.lanes(lane, 4))
    return [record for _, record in its.Saver(folder, {"data": records}).loop(records)]


@pytest.mark.parametrize(
    ("lane", "message"),
    [
        (lambda i: RECORDS.shuffle(seed=i).shard(i, 4), r"lane 0 has shuffle\(seed=0.*lane 1 has"),
        (lambda i: RECORDS.shard(i, 8, block=2), r"only 4 of the 8 shards.*shard\(i, 4\)"),
        (lambda i: RECORDS.shuffle(), "each would come 4 times"),
        (lambda i: RECORDS.shuffle(seed=i).map(str.upper), "each would come 4 times"),
        (lambda i: RECORDS.shuffle().shard(0, 2), "each would come 4 times"),
    ],
)
def test_lanes_that_repeat_or_lose_records_are_refused(tmp_path, lane, message):
    with pytest.raises(its.MismatchError, match=message):
        epoch(tmp_path, lane)


@pytest.mark.parametrize(
    "lane",
    [
        lambda i: RECORDS.shuffle().shard(i, 4).shuffle(seed=i),
        lambda i: RECORDS.shard(i // 2, 2).shard(i % 2, 2),
        lambda i: RECORDS.filter(lambda record: int(record[7:]) % 4 == i),
        lambda i: RECORDS.skip(12 * i).take(12),
        lambda i: RECORDS.take(1).interleave(lambda _: RECORDS.shard(i, 4), cycle=1),
    ],
)
def test_lanes_may_divide_the_data_in_any_way(tmp_path, lane):
    assert sorted(epoch(tmp_path, lane)) == sorted(RECORDS)
