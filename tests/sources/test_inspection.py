import random

import numpy as np
import pytest

import iterstate as its

from ..support import read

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


@pytest.mark.parametrize(
    ("dataset", "place"),
    [
        (Rows(np.random.default_rng(0)), "dataset.transform is"),
        (Rows(Rows([np.random.RandomState(0)])), r"dataset.transform.transform\[0\] is"),
        (Rows(closure(random.Random(0))), "transform's rng is"),
        (Rows(random.Random(0).random), "transform.__self__ is"),
        (UsesGlobal(), "__getitem__'s GLOBAL is"),
    ],
)
def test_a_generator_that_a_data_set_keeps_is_named_in_a_warning(dataset, place):
    with pytest.warns(UserWarning, match=f"{place} a random generator.*random_map"):
        its.from_sequence(dataset)


@pytest.mark.filterwarnings("error")
def test_the_global_generators_cause_no_warning():
    dataset = Rows([random.random, np.random.normal, closure(np.random)])
    assert read(its.from_sequence(dataset)) == [0, 1, 2]
