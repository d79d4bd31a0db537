import json

import numpy as np
import pytest

import iterstate as its
from tests.engine.restore.test_matching import SOURCE, changed, draw, is_odd
from tests.support import read, restored, state_after, take


def rest_exactly(iterator, pipeline):
    """Read to the end, with a restore that has no `allow` before each element."""
    out, whole = [], list(restored(pipeline, iterator.state_dict()))
    while block := take(iterator := restored(pipeline, iterator.state_dict()), 1):
        out += block
    assert repr(out) == repr(whole)
    return out


def test_held_elements_pass_no_added_stage_and_the_warning_counts_them():
    saved, present = SOURCE.shuffle(buffer=6), SOURCE.map(str).shuffle(buffer=6)
    iterator, (warning,) = changed(present, state_after(saved, 10))
    assert warning.endswith("map, was added; 5 elements held downstream will not pass through it")
    rest = rest_exactly(iterator, present)
    assert sum(type(x) is int for x in rest) == 5
    assert sorted([*read(saved, 10), *map(int, rest)]) == list(range(40))


def test_all_lanes_share_one_warning():
    def lanes(edit):
        return its.lanes(lambda _: edit(SOURCE).shuffle(buffer=6), 4)

    _, (warning,) = changed(lanes(lambda p: p.filter(is_odd)), state_after(lanes(lambda p: p), 8))
    assert "filter in the lanes, was added; 20 elements held" in warning


@pytest.mark.parametrize("size", [1, 2, 7, 30, 100])
@pytest.mark.parametrize("position", [0, 3, 35])
def test_a_buffer_of_another_size_loses_nothing(size, position):
    saved, present = SOURCE.shuffle(buffer=10), SOURCE.shuffle(buffer=size)
    state = state_after(saved, position)
    rest = rest_exactly(changed(present, state)[0], present)
    assert sorted(read(saved, position) + rest) == list(range(40))
    batches, _ = changed(present.batch(4, collate=list), state)
    assert [x for batch in batches for x in batch] == rest


def test_a_buffer_of_unparsed_lines_is_right_when_a_map_comes_and_goes(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps({"i": i}) + "\n" for i in range(30)))
    plain, seen = its.read_jsonl(path), []
    iterator = iter(plain.shuffle(buffer=8))
    for upstream in (plain.map(dict), plain, plain.to_device(dict), plain):
        seen += take(iterator, 4)
        iterator, _ = changed(upstream.shuffle(buffer=8), iterator.state_dict())
    assert sorted(x["i"] for x in [*seen, *iterator]) == list(range(30))
    encoded = plain.map(lambda x: b"1").shuffle(buffer=8)
    with pytest.raises(its.MismatchError, match="holds bytes"):
        changed(plain.shuffle(buffer=8), state_after(encoded, 2))


DOCUMENTS = its.range(1, 30).map(lambda n: np.full(n % 7 + 1, n))


def tokens(rows):
    return sorted(int(x) for row in rows for x in row["tokens"][row["segment_ids"] > 0])


@pytest.mark.parametrize("options", [{}, {"split": False}, {"split": False, "lookahead": 5}])
@pytest.mark.parametrize("length", [7, 20])
def test_a_pack_of_another_length_loses_no_token(options, length):
    saved, present = DOCUMENTS.pack(9, **options), DOCUMENTS.pack(length, **options)
    rest = rest_exactly(changed(present, state_after(saved, 4))[0], present)
    assert {len(row["tokens"]) for row in rest} == {length}
    assert tokens(read(saved, 4) + rest) == tokens(read(saved))


def test_a_shorter_pack_refuses_a_held_sequence_that_it_has_no_room_for():
    def packed(length, **options):
        return DOCUMENTS.pack(length, split=False, lookahead=9, **options)

    state = state_after(packed(9), 1)
    with pytest.raises(its.MismatchError, match="holds a sequence of 6.*too_long"):
        changed(packed(4), state)
    iterator, _ = changed(packed(4, too_long="truncate"), state)
    assert {len(row["tokens"]) for row in iterator} == {4}


def test_held_rows_of_the_old_length_need_a_batch_that_pads():
    def batches(length, **options):
        return DOCUMENTS.pack(length).shuffle(buffer=4).batch(2, **options)

    state = state_after(batches(8), 1)
    with pytest.raises(its.MismatchError, match="could not stack them.*pad"):
        changed(batches(12), state)
    iterator, (warning,) = changed(batches(12, pad=0), state)
    assert "3 elements held downstream will keep the old length" in warning
    assert tokens([*read(batches(8), 1), *iterator]) == tokens(read(batches(8)))


def test_to_device_may_be_added_before_a_buffer():
    saved = SOURCE.shuffle(buffer=6).shuffle(buffer=3)
    present = SOURCE.to_device(str).shuffle(buffer=6).shuffle(buffer=3)
    iterator, (warning,) = changed(present, state_after(saved, 4))
    assert "to_device before it was added; 7 elements held" in warning
    assert sum(type(x) is int for x in iterator) == 7


@pytest.mark.parametrize(
    ("edit", "then", "message"),
    [
        (lambda p: p.filter(is_odd), lambda p: its.zip(p, SOURCE), "zip, takes by position"),
        (lambda p: p.map(abs), lambda p: its.zip(p.filter(is_odd), SOURCE), "takes by position"),
        (lambda p: p.random_map(draw), lambda p: p.shuffle(), "another order"),
        (lambda p: p.map(abs), lambda p: p.shuffle(buffer=4, save="replay"), "read it again"),
        (lambda p: p.map(abs), lambda p: p.cache(), "read it again"),
        (lambda p: p.filter(is_odd), lambda p: p.shard(0, 2), "would overlap"),
        (lambda p: p.random_map(draw), lambda p: p.shuffle(buffer=4).shard(0, 2), "would overlap"),
        (
            lambda p: p.random_map(draw),
            lambda p: p.interleave(lambda _: SOURCE.shuffle(), cycle=2),
            "other draws",
        ),
    ],
)
def test_an_edit_that_would_shift_a_later_stage_is_refused(edit, then, message):
    for saved, present in [(SOURCE, edit(SOURCE)), (edit(SOURCE), SOURCE)]:
        with pytest.raises(its.MismatchError, match=message):
            changed(then(present), state_after(then(saved), 3))


@pytest.mark.parametrize(
    "then", [lambda p: its.zip(p.batch(2), SOURCE), lambda p: p.shuffle().repeat(2).shard(0, 2)]
)
def test_a_map_shifts_nothing(then):
    present = then(SOURCE.map(float))
    iterator, _ = changed(present, state_after(then(SOURCE), 3))
    assert repr(list(iterator)) == repr(read(present)[3:])


def test_shards_that_stood_together_take_a_filter_and_a_new_world_size():
    state = its.merge_states([state_after(SOURCE.shard(rank, 2), 4) for rank in range(2)])
    for size in (2, 3):
        ranks = [SOURCE.filter(is_odd).shard(rank, size).map(abs) for rank in range(size)]
        rest = [x for rank in ranks for x in changed(rank, state)[0]]
        assert sorted(rest) == list(range(9, 40, 2))
    apart = its.merge_states([state_after(SOURCE.shard(rank, 2), 4 + rank) for rank in range(2)])
    with pytest.raises(its.MismatchError, match="would overlap"):
        changed(SOURCE.filter(is_odd).shard(0, 2), apart)


def test_lanes_keep_their_turns_when_their_last_filter_is_removed():
    def lanes(filtered, rank=0, world_size=1):
        def lane(i):
            source = its.range(100 * i, 100 * i + 30)
            return source.filter(lambda x: x % (i + 1) == 0) if filtered else source

        return its.lanes(lane, 4, rank=rank, world_size=world_size)

    iterator, _ = changed(lanes(False), state_after(lanes(True), 12))
    assert take(iterator, 8) == [3, 105, 208, 309, 4, 106, 209, 310]
    state = iterator.state_dict()
    assert take(restored(lanes(False), state), 4) == [5, 107, 210, 311]
    halves = [restored(lanes(False, rank, 2), state) for rank in range(2)]
    merged = its.merge_states([half.state_dict() for half in halves])
    assert take(restored(lanes(False), merged), 4) == [5, 107, 210, 311]


def test_a_loader_ends_its_epoch_where_the_changed_data_ends():
    saved, present = its.Loader(SOURCE), its.Loader(SOURCE.batch(4, collate=list))
    take(iter(saved), 30)
    with pytest.warns(UserWarning, match="batch, was added"):
        present.load_state_dict(saved.state_dict(), allow={"stages"})
    assert list(present) == [[30, 31, 32, 33], [34, 35, 36, 37], [38, 39]]
    assert (present.epoch, len(list(present))) == (1, 10)


def test_elements_held_after_the_lanes_are_counted_once():
    def lanes(edit):
        return its.lanes(lambda _: edit(SOURCE), 4).shuffle(buffer=6)

    _, (warning,) = changed(lanes(lambda p: p.map(str)), state_after(lanes(lambda p: p), 1))
    assert "; 5 elements held" in warning


def test_shards_at_one_position_of_different_epochs_did_not_stand_together():
    ranks = [SOURCE.shard(rank, 2).iterate(epoch=rank) for rank in range(2)]
    assert [next(rank) for rank in ranks] == [0, 1]
    state = its.merge_states([rank.state_dict() for rank in ranks])
    with pytest.raises(its.MismatchError, match="would overlap"):
        changed(SOURCE.filter(is_odd).shard(0, 2), state)


def test_shards_inside_an_interleave_have_to_agree_on_the_positions_of_its_inputs():
    def opened(upstream):
        return upstream.interleave(lambda _: SOURCE.shuffle().shard(0, 2), cycle=1)

    with pytest.raises(its.MismatchError, match="other draws"):
        changed(opened(SOURCE.filter(is_odd)), state_after(opened(SOURCE), 3))


@pytest.mark.filterwarnings("ignore:restored although")
def test_to_device_never_gets_the_place_of_a_removed_file(tmp_path):
    def shard(rank):
        return its.files(tmp_path / "*").shuffle().to_device(lambda p: p[-1]).shard(rank, 2)

    for name in "abcdef":
        (tmp_path / name).touch()
    state = its.merge_states([state_after(shard(0), 1), state_after(shard(1), 0)])
    first, gone = read(shard(0), 2)
    (tmp_path / gone).unlink()
    rest = [x for rank in range(2) for x in restored(shard(rank), state, allow={"data"})]
    assert sorted([first, gone, *rest]) == list("abcdef")


def test_a_map_cannot_move_past_held_elements():
    before, after = SOURCE.map(str).shuffle(buffer=6), SOURCE.shuffle(buffer=6).map(str)
    with pytest.raises(its.MismatchError, match="would pass through it twice.*two steps"):
        changed(after, state_after(before, 3))
    with pytest.raises(its.MismatchError, match="would miss it"):
        changed(before, state_after(after, 3))
    assert list(changed(before, state_after(after, 0))[0]) == read(before)
