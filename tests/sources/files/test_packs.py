"""Many items in few files."""

import os
import random

import pytest

from iterstate.sources.files import packs

from ...support import flip, on_ranks


def contents(folder, ids):
    def blob(item):
        with open(item.path, "rb") as file:
            return os.pread(file.fileno(), item.size, item.offset)

    return {id_: (item.value, blob(item)) for id_, item in packs.find_items(folder, ids).items()}


@pytest.mark.slow
def test_the_latest_items_outlast_merges_and_old_ones_free_their_space(tmp_path):
    draw, expected = random.Random(0), {}
    ids = [0, 2**64 - 1, *(draw.getrandbits(64) for _ in range(200))]
    for _ in range(150):
        chosen = draw.sample(ids, draw.choice([1, 2, 40]))
        items = {id_: (draw.randbytes(9), draw.randbytes(draw.randrange(99))) for id_ in chosen}
        packs.add_items(str(tmp_path), items, overrules=draw.random() < 0.5)
        expected |= items
        assert contents(str(tmp_path), ids) == expected and len(os.listdir(tmp_path)) <= 9
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 3 * 100 * len(ids)


@pytest.mark.slow
def test_one_item_is_found_in_a_large_pack(tmp_path):
    packs.add_items(str(tmp_path), {2 * n: (b"%d" % n, b"") for n in range(1, 20_000)}, False)
    for n in 1, 777, 19_999:
        assert contents(str(tmp_path), [2 * n]) == {2 * n: (b"%d" % n, b"")}
    assert not any(contents(str(tmp_path), [absent]) for absent in (0, 7, 10**9))


def test_damage_never_gives_a_wrong_value(tmp_path):
    items = {n: (bytes([n]) * 3, b"") for n in range(4)}
    packs.add_items(str(tmp_path), items, False)
    (path,) = tmp_path.iterdir()
    sound = path.read_bytes()
    for offset in range(len(sound)):
        flip(path, offset)
        assert contents(str(tmp_path), list(items)).items() <= items.items()
        path.write_bytes(sound[:offset])
        assert not contents(str(tmp_path), list(items))
        path.write_bytes(sound)


def test_writers_at_once_lose_nothing(tmp_path):
    def write(rank):
        for n in range(30):
            packs.add_items(str(tmp_path), {100 * rank + n: (b"v", b"")}, overrules=n % 2)

    ranks = iter(range(4))
    on_ranks(4, lambda _: write(next(ranks)))
    assert len(contents(str(tmp_path), list(range(400)))) == 120
