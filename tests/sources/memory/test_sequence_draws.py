import json
import random

import numpy as np
import pytest

import iterstate as its

from ...support import ROOT, read

GLOBAL = random.Random(0)


class Rows:
    def __init__(self, transform=None):
        self.transform = transform

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index


class UsesGlobal(Rows):
    def __getitem__(self, index):
        return GLOBAL.random()


def closure(rng):
    return lambda x: x + rng.random()


class Noisy(Rows):
    def __getitem__(self, index):
        return index + float(self.transform())


class Batched(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Lazy(Rows):
    def __getitem__(self, index):
        self.transform = self.transform or np.random.default_rng(0)
        return self.transform.random()


class Reseeds(Rows):
    def __getitem__(self, index):
        self.transform.seed(index)
        return self.transform.random()


def with_torch():
    torch = pytest.importorskip("torch")
    generator = torch.Generator()
    return Noisy(lambda: torch.rand((), generator=generator))


DRAWING = {
    "Generator": lambda: Noisy(np.random.default_rng(0).random),
    "RandomState": lambda: Noisy(np.random.RandomState(0).normal),
    "Random": lambda: Noisy(random.Random(0).random),
    "torch": with_torch,
    "batched": lambda: Batched(random.Random(0).random),
    "lazy": Lazy,
    "global variable": UsesGlobal,
}


@pytest.mark.parametrize("kind", DRAWING)
def test_a_draw_from_a_generator_that_a_data_set_keeps_is_refused(kind):
    pipeline = its.from_sequence(DRAWING[kind]()).repeat(2)
    for variant in pipeline, pipeline.prefetch(2):
        with pytest.raises(ValueError, match=r"draws from dataset\.(transform|.*GLOBAL).*_seed"):
            read(variant)


@pytest.mark.parametrize("kind", DRAWING)
def test_global_seed_makes_such_a_data_set_resume_exactly(kind):
    def start():
        return iter(its.from_sequence(DRAWING[kind](), global_seed=1).repeat(2))

    before, whole, first, resumed = GLOBAL.getstate(), list(start()), start(), start()
    head = [next(first), next(first)]
    resumed.load_state_dict(first.state_dict())
    assert head + list(resumed) == whole and len(set(whole)) == 6
    assert GLOBAL.getstate() == before


def test_generators_that_are_unused_global_or_seeded_for_each_item_are_accepted():
    unused = [np.random.default_rng(0), closure(random.Random(0)), random.SystemRandom()]
    assert read(its.from_sequence(Rows(unused))) == [0, 1, 2]
    assert len(read(its.from_sequence(Noisy(np.random.normal)))) == 3
    expected = [random.Random(index).random() for index in range(3)]
    assert read(its.from_sequence(Reseeds(random.Random()))) == expected


def test_an_old_state_of_such_a_data_set_opens_with_global_seed():
    state = json.loads((ROOT / "fixtures/format-2/upgrades/own-generator/state.json").read_text())
    pipeline = its.from_sequence(DRAWING["Random"](), global_seed=0)
    resumed = iter(pipeline)
    with pytest.warns(UserWarning, match="global_seed"):
        resumed.load_state_dict(state, allow={"stages"})
    assert list(resumed) == read(pipeline)[1:]
