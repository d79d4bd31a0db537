"""What a hurried user does with a split gives the same parts, or an error."""

import pytest

import iterstate as its

from ..support import on_ranks, state_after

NUMBERS = its.range(200)


@pytest.mark.parametrize("key", [None, str])
def test_names_and_order_do_not_move_the_training_part(key):
    expected = list(NUMBERS.split([0.9, 0.1], key=key)[0])
    for fractions, part in [
        ([0.1, 0.9], 1),
        ({"train": 0.9, "val": 0.1}, "train"),
        ({"train": 0.9, "test": 0.1}, "train"),
        ({"dev": 0.05, "train": 0.9, "test": 0.05}, "train"),
    ]:
        assert list(NUMBERS.split(fractions, key=key)[part]) == expected


def test_a_key_that_calls_hash_is_refused():
    with pytest.raises(ValueError, match=r"uses hash\(\), which gives other results"):
        NUMBERS.split([0.5, 0.5], key=lambda n: hash(str(n)))


def test_an_edited_map_before_a_keyed_split_needs_a_word_that_it_gives_the_same():
    def part(fn, keep=lambda n: n > 1):
        return NUMBERS.filter(keep).map(fn).split([0.5, 0.5], key=str)[0]

    def same(n):
        return n

    state = state_after(part(same), 5)
    with pytest.raises(its.MismatchError, match=r'may change the keys.*allow=\{"functions"\}'):
        iter(part(lambda n: n + 1)).load_state_dict(state)
    with pytest.warns(match="filter"):
        iter(part(same, lambda n: n > 2)).load_state_dict(state)


@pytest.mark.parametrize("change", ["dtypes", "fill_null", "added map", "removed map"])
def test_no_allowed_change_of_stages_moves_keys_between_the_parts(tmp_path, change):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (csv := tmp_path / "a.csv").write_text("id\n" + "".join(f"{i}\n" for i in range(50)))
    parquet.write_table(arrow.table({"id": [*range(49), None]}), table := tmp_path / "a.parquet")
    rows = its.read_csv(csv)
    numbered = rows.map(lambda row: {"id": int(row["id"])})
    sources = {
        "dtypes": (rows, its.read_csv(csv, dtypes={"id": int})),
        "fill_null": (its.read_parquet(table, format="numpy", fill_null=x) for x in (-1, -2)),
        "added map": (rows, numbered),
        "removed map": (numbered, rows),
    }
    old, new = (one.split([0.8, 0.2], key=lambda row: row["id"])[0] for one in sources[change])
    state = state_after(old, 5)
    with pytest.raises(its.MismatchError, match="may change the keys.*after the split"):
        iter(new).load_state_dict(state, allow={"stages"})
    with pytest.warns(match="restored although"):
        iter(new).load_state_dict(state, allow={"stages", "functions"})


def test_ranks_that_split_with_other_seeds_are_refused(tmp_path):
    def job(group):
        mine = NUMBERS.shuffle().shard(group.rank, 2)
        data = iter(mine.split([0.9, 0.1], key=str, seed=group.rank)[0])
        return list(its.Saver(tmp_path, {"data": data}, group=group).loop(data, until=2))

    for error in on_ranks(2, job, errors=True):
        assert "rank 1 has split([0.9, 0.1], seed=1)" in str(error)


def test_the_length_of_a_pair_of_text_and_label_is_no_size():
    with pytest.raises(ValueError, match="counts the fields"):
        list(its.from_sequence([("some text", 1)]).dynamic_batch(len, 900))
