"""What earlier releases stored, and the orders that they gave. These tests never change."""

import json

import numpy as np
import pytest

import iterstate as its

from . import frozen, frozen_loaders
from .support import on_ranks, plain, read, restored, take

FORMATS = sorted(frozen.FIXTURES.glob("format-*"))
STATES = [
    pytest.param(name, case, id=f"{home.name} {name}")
    for home in FORMATS
    for name, case in json.loads((home / "states.json").read_text()).items()
]


def test_a_seed_keeps_its_order():
    orders = json.loads((frozen.FIXTURES / "orders.json").read_text())
    assert {name: take(make(), 12) for name, make in frozen.ORDERS.items()} == orders


@pytest.mark.parametrize(("name", "case"), STATES)
def test_a_stored_state_resumes(name, case):
    make = frozen.PIPELINES[name]
    assert frozen.text(list(make().iterate(1))) == case["head"] + case["rest"]
    assert frozen.text(list(restored(make(), case["state"]))) == case["rest"] != []


def test_every_stage_and_reader_is_frozen():
    kinds = {recipe.kind for make in frozen.PIPELINES.values() for recipe in make()._recipe.walk()}
    methods = {name for name in vars(its.Pipeline) if name[0] != "_"}
    functions = {name for name in its.__all__ if name.islower()}
    others = {
        "apply",
        "combine",
        "iterate",
        "element_spec",
        "load",
        "merge_states",
        "parse_example",
        "register_type",
    }
    assert kinds == (methods | functions) - others | {"Running", "Alternate", "Noisy"}
    assert {case.values[0] for case in STATES} == set(frozen.PIPELINES)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("home", FORMATS, ids=lambda home: home.name)
def test_a_stored_checkpoint_opens_whole(home, world_size):
    def load(group):
        loaded = []
        found = frozen.items(group, loaded)
        assert frozen.saver(home / "checkpoint", group, found).restore() == 3
        assert plain(found["values"]) == plain(frozen.VALUES)
        assert (found["ref"].value, loaded) == (frozen.Pair(1, [2.5]), ["external"])
        assert found["generator"].random() == np.random.default_rng(5).random(2)[1]
        assert list(found["loader"]) == read(frozen.lanes())[6 + group.rank :: world_size]
        assert list(found["switch"]) == read(frozen.shard(0, 1))[6 + group.rank :: world_size]

    on_ranks(world_size, load)


@pytest.mark.parametrize("home", FORMATS, ids=lambda home: home.name)
def test_stored_tensors_and_generators(home):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    arrays, draws = {}, []
    for _ in range(2):
        its.Saver(home / "frameworks", {"arrays": arrays, "rng": its.GlobalRNG()}).restore()
        draws.append((torch.rand(()).item(), np.random.random()))
    expected = [torch.arange(3, dtype=torch.bfloat16), jax.numpy.arange(3, dtype="bfloat16")]
    assert plain(list(arrays.values())) == plain(expected) and draws[0] == draws[1]


@pytest.mark.parametrize("home", FORMATS[1:], ids=lambda home: home.name)
def test_a_stored_run_keeps_its_scores_journal_tickets_and_counts(home):
    found = frozen.long_run_items()
    saver = its.Saver(home / "long-run", found)
    assert (saver.restore(), saver.best, found["ledger"].pending) == (12, 3, [3, 7, 11])
    assert [saver.replay(step, "data") for step in range(4, 13)] == found["given"][3:]
    assert its.load(home / "long-run", 3, only=["given"]) == {"given": found["given"][:3]}

    unbroken = frozen.long_run_items()["data"]
    take(unbroken, 14)
    ours, theirs = ([row.get("sources") for row in x.stats()] for x in (found["data"], unbroken))
    assert ours == theirs and any(ours)


@pytest.mark.filterwarnings("ignore:this DataLoader was saved after its loop was left")
@pytest.mark.parametrize("name", frozen_loaders.CASES)
def test_a_stored_loader_or_skipped_failure_goes_on_with_the_same_elements(name):
    if "DataLoader" in name:
        pytest.importorskip("torch")
    stored = [json.loads(path.read_text()) for path in frozen.FIXTURES.glob("*/loaders.json")]
    cases = [one[name] for one in stored if name in one]
    make, _ = frozen_loaders.CASES[name]
    assert cases
    for case in cases:
        assert case["rest"][0] and frozen_loaders.rest(make, case["state"]) == case["rest"]
