"""The loader notices every draw from a global generator, and leaves the generators as they were."""

import random

import numpy as np
import pytest

import iterstate as its

from ....support import plain

torch = pytest.importorskip("torch")

from iterstate.integrations.torch import DataLoader  # noqa: E402

# Every other normal variate is a stored one, and does not advance the Mersenne Twister. The long
# draws take 624 words, so they leave its position where it was.
DRAWS = {
    "random": lambda: random.random(),
    "random, normal": lambda: random.gauss(0, 1),
    "random, long": lambda: random.getrandbits(624 * 32) % 2**40,
    "numpy": lambda: np.random.random(),
    "numpy, normal": lambda: np.random.randn(),
    "numpy, long": lambda: np.random.random(312).sum().item(),
    "torch": lambda: torch.rand(()).item(),
    "torch, normal": lambda: torch.randn(()).item(),
}


class Drawing:
    def __init__(self, draw, when):
        self.draw, self.when, self.loads = draw, when, 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.loads += 1
        return self.draw() if index in self.when else 0


@pytest.fixture
def pcg64():
    original = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64())
    yield
    np.random.set_bit_generator(original)


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def assert_a_rare_draw_is_exact(draw, batch):
    always = list(DataLoader(Drawing(draw, range(12)), 3, collate_fn=list, seed=0))
    expected = [[0, 0, 0] for _ in range(4)]
    expected[batch][1] = always[batch][1]
    seed_all(7)
    numbers, state = [draw() for _ in range(5)], plain(its.GlobalRNG().state_dict())
    seed_all(7)
    loader = DataLoader(Drawing(draw, [3 * batch + 1]), 3, collate_fn=list, seed=0)
    first, steps = draw(), [(samples, draw()) for samples in loader]
    assert [samples for samples, _ in steps] == expected
    assert [first, *(number for _, number in steps)] == numbers
    assert plain(its.GlobalRNG().state_dict()) == state


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("batch", [0, 2, 3])
def test_a_rare_draw_is_seeded_and_the_training_loop_keeps_its_numbers(draw, batch):
    assert_a_rare_draw_is_exact(draw, batch)


@pytest.mark.parametrize("name", ["random", "numpy", "torch"])
def test_draws_are_noticed_when_numpy_has_another_bit_generator(pcg64, name):
    assert_a_rare_draw_is_exact(DRAWS[name], 2)


def test_a_data_set_that_never_draws_is_loaded_once_while_the_loop_draws():
    dataset = Drawing(None, ())
    for _, draw in zip(DataLoader(dataset, 2), DRAWS.values(), strict=False):
        draw()
    assert dataset.loads == 12


def test_samples_are_loaded_on_one_thread_and_the_count_is_put_back_after_an_error():
    threads = torch.get_num_threads()
    assert list(DataLoader(Drawing(torch.get_num_threads, range(12)), None)) == [1] * 12
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(Drawing(lambda: 1 / 0, [5])))
    assert torch.get_num_threads() == threads
