"""A Hugging Face stream resumes exactly even if its own state would make random rows again."""

import random

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("first_random", [pytest.param(0, marks=pytest.mark.soak), 5])
def test_a_random_batched_map_resumes_exactly_at_every_position(first_random):
    datasets = pytest.importorskip("datasets")
    from iterstate.integrations.torch import DataLoader

    def noisy(rows):
        return {"x": [x + (random.random() if x >= first_random else 0.0) for x in rows["x"]]}

    def make():
        stream = datasets.Dataset.from_dict({"x": range(15)}).to_iterable_dataset()
        return DataLoader(stream.map(noisy, batched=True, batch_size=5), 2, collate_fn=list)

    loader, whole, states = make(), [], []
    for _ in range(2):
        for batch in loader:
            whole.append(batch)
            states.append((loader.state_dict(), random.getstate()))
    for count, (state, generator) in enumerate(states, 1):
        loader = make()
        loader.load_state_dict(state)
        random.setstate(generator)
        assert [batch for _ in range(loader.epoch, 2) for batch in loader] == whole[count:]
