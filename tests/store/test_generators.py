import numpy as np
import pytest

from iterstate.store.generators import borrowed


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_a_seed_decides_the_next_normal_value_and_the_spare_one_is_put_back(kind, monkeypatch):
    monkeypatch.setattr("iterstate.store.generators.torch_generator", lambda: None)
    original, draws = np.random.get_bit_generator(), []
    np.random.set_bit_generator(kind(5))
    try:
        first = np.random.randn()
        with borrowed() as seed:
            for _ in range(3):
                seed(7 << 32)
                draws.append(np.random.randn())
        assert len(set(draws)) == 1
        assert [first, np.random.randn()] == np.random.RandomState(kind(5)).randn(2).tolist()
    finally:
        np.random.set_bit_generator(original)
