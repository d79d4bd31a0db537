"""What a hurried user does with a split gives the same parts, or an error."""

from operator import itemgetter

import pytest

import iterstate as its

from ..support import on_ranks, restored, state_after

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


@pytest.mark.parametrize("table", ["dict", "Series", "Index", "DataFrame"])
@pytest.mark.parametrize("is_in_key", [False, True])
def test_another_vocabulary_before_a_keyed_split_is_refused(table, is_in_key):
    pandas = pytest.importorskip("pandas")

    def part(words):
        ids, index = {word: i for i, word in enumerate(words)}, pandas.Index(words)
        series, frame = pandas.Series(ids), pandas.DataFrame({"id": ids})
        encode = {
            "dict": lambda word: ids[word],
            "Series": lambda word: series[word],
            "Index": lambda word: index.get_loc(word),
            "DataFrame": lambda word: frame.loc[word, "id"],
        }[table]
        rows = its.range(20).map(str)
        rows, key = (rows, encode) if is_in_key else (rows.map(encode), int)
        return rows.split([0.5, 0.5], key=key)[0]

    words = list(map(str, range(20)))
    state = state_after(part(words), 3)
    assert list(restored(part(words[:]), state)) == list(part(words))[3:]
    with pytest.raises(its.MismatchError, match="another value"):
        restored(part(sorted(words)), state)


def test_an_itemgetter_of_another_column_is_refused():
    rows = its.from_sequence([{"user": i % 7, "item": i} for i in range(20)])
    old, new = (rows.split([0.5, 0.5], key=itemgetter(name))[0] for name in ("user", "item"))
    with pytest.raises(its.MismatchError, match="another value"):
        restored(new, state_after(old, 3))


@pytest.mark.parametrize("edit", ["dtypes", "seed", "fractions"])
@pytest.mark.parametrize("when", ["between epochs", "as a buffer drains"])
def test_a_split_is_guarded_while_an_interleave_has_no_input_open(tmp_path, edit, when):
    pytest.importorskip("pyarrow")

    def write(name):
        (tmp_path / f"{name}.csv").write_text("id\n" + "".join(f"{name}{i}\n" for i in range(9)))

    def loader(dtypes=None, seed=0, fractions=(0.7, 0.3)):
        def part(rows):
            return rows.split(fractions, key=itemgetter("id"), seed=seed)[0]

        def rows_of(path):
            return its.read_csv(path, dtypes=dtypes)

        paths = its.files(tmp_path / "*.csv")
        if edit == "dtypes":
            return its.Loader(part(paths.interleave(rows_of, cycle=2)).shuffle(buffer=99))
        parts = paths.interleave(lambda path: part(rows_of(path)), cycle=2)
        return its.Loader(parts.shuffle(buffer=99))

    write(2), write(3)
    first = loader()
    list(first) if when == "between epochs" else next(iter(first))
    state = first.state_dict()
    edits = {"dtypes": {"id": int}, "seed": 1, "fractions": (0.5, 0.5)}
    with pytest.raises(its.MismatchError, match="held-out"):
        loader(**{edit: edits[edit]}).load_state_dict(state)
    (same := loader()).load_state_dict(state)
    assert list(same) == list(first)
    write(1)
    (tmp_path / "2.csv").unlink()
    with pytest.warns(match="restored although"):
        loader().load_state_dict(state, allow={"data"})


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


def test_an_id_is_in_one_part_however_a_csv_file_writes_it(tmp_path):
    for name, form in {"plain": "{}", "with_gaps": "{}.0"}.items():
        rows = "".join(f"{form.format(n)},x\n" for n in range(200))
        (tmp_path / f"{name}.csv").write_text(f"user,other\n{rows}")
    parts = its.read_csv(f"{tmp_path}/*.csv").split([0.5, 0.5], key=itemgetter("user"))
    for part, expected in zip(parts, NUMBERS.split([0.5, 0.5], key=int), strict=True):
        assert [float(row["user"]) for row in part] == 2 * list(expected)


@pytest.mark.parametrize(
    ("rows", "fractions", "key"),
    [(NUMBERS, [0.8, 0.2], None), (its.range(300), [0.9, 0.1], None), (NUMBERS, [0.9, 0.1], str)],
)
def test_a_refusal_does_not_advise_keeping_the_model(tmp_path, rows, fractions, key):
    def saver(part):
        return its.Saver(tmp_path, {"data": its.Loader(part), "model": {}})

    saver(NUMBERS.split([0.9, 0.1])[0]).save(1)
    with pytest.raises(its.MismatchError, match="use a new folder") as caught:
        saver(rows.split(fractions, key=key)[0]).restore()
    assert "only=" not in str(caught.value)
