import random

import numpy as np
import pytest

import iterstate as its
from iterstate.checkpoint.folder import manifest
from iterstate.store import frames
from iterstate.store.storage import Folder

from ..servers import Proxy


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def drop_tables(folder):
    """Leave the manifest as in format 1, which has no tables of frames."""
    path = next(folder.glob("*.manifest"))
    path.write_bytes(manifest.decode(path.read_bytes(), 1)._replace(tables={}).encode())


@pytest.fixture
def sizes_read(monkeypatch):
    sizes, get = [], Folder.get

    def counting(*args):
        sizes.append(len(data := get(*args)))
        return data

    monkeypatch.setattr(Folder, "get", counting)
    return sizes


def neighbours(order):
    large = {"whole": noise(5 << 20), "pieces": [noise(70_000, seed) for seed in range(40)]}
    return dict([("large", large), ("small", {"w": noise(1000)})][::order])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("has_tables", [True, False])
def test_a_small_item_is_read_without_its_large_neighbour(tmp_path, sizes_read, order, has_tables):
    its.Saver(tmp_path, neighbours(order)).save(1)
    if not has_tables:
        drop_tables(tmp_path)
    small = {}
    its.Saver(tmp_path, {"small": small}).restore(only=["small"])
    assert (small["w"] == noise(1000)).all()
    assert (its.load(tmp_path, only=["small"])["small"]["w"] == small["w"]).all()
    assert sum(sizes_read) < 4000


@pytest.mark.parametrize("order", [1, -1])
def test_s3_sends_only_the_small_item(s3, order):
    url, options, _ = s3
    its.Saver(url, neighbours(order), storage_options=options).save(1)
    with Proxy(options["endpoint_url"]) as proxy:
        options = options | {"endpoint_url": proxy.url}
        found = its.load(url, only=["small"], storage_options=options)
        its.Saver(url, {"small": {}}, storage_options=options).restore(only=["small"])
    assert (found["small"]["w"] == noise(1000)).all() and proxy.bytes_sent < 10_000


@pytest.mark.parametrize("has_tables", [True, False])
def test_any_choice_of_items_is_right_or_refused_after_any_damage(
    tmp_path, monkeypatch, has_tables
):
    monkeypatch.setattr(manifest, "_FILE_BYTES", 150_000)
    monkeypatch.setattr(frames, "_FRAME_BYTES", 50_000)
    rng, tied = random.Random(0), noise(70_000)
    items = {
        str(n): {"w": noise(size, n)} for n, size in enumerate([0, 9, 200_000, 40_000, 40_000])
    }
    items |= {"zeros": {"w": np.zeros(20_000)}, "first": {"w": tied}, "tied": {"w": tied}}
    its.Saver(tmp_path, items).save(1)
    if not has_tables:
        drop_tables(tmp_path)

    def check(only):
        for name, value in its.load(tmp_path, only=only).items():
            assert np.array_equal(value["w"], items[name]["w"])

    for name in items:
        check([name]), check([name, rng.choice(list(items))])
    refused = 0
    for file in sorted(tmp_path.glob("*/rank-0.*")):
        whole = file.read_bytes()
        headers = [at for at in range(len(whole)) if whole.startswith(b"ITST", at)]
        for at in [header + offset for header in headers for offset in (-1, 6, 10, 11, 30)]:
            damaged = bytearray(whole)
            damaged[at % len(whole)] ^= 1
            file.write_bytes(damaged if rng.random() < 0.9 else whole[:at])
            try:
                check(rng.sample(list(items), 2))
            except its.CorruptError:
                refused += 1
        file.write_bytes(whole)
    assert refused > 10
