from itertools import islice

import pytest

from ..support import python

torch = pytest.importorskip("torch")

from iterstate.integrations.torch import DataLoader  # noqa: E402

# Without a GPU, `pin_memory` changes nothing, and the rest is checked all the same.
PINS = [False, pytest.param(True, marks=pytest.mark.gpu)]


def make(workers, pin_memory):
    rows = [{"x": torch.full([3], i), "name": str(i)} for i in range(12)]
    return DataLoader(rows, 2, shuffle=True, seed=0, num_workers=workers, pin_memory=pin_memory)


def values(batches):
    return [(batch["x"].tolist(), batch["name"]) for batch in batches]


@pytest.mark.parametrize("pins", PINS)
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned_and_otherwise_the_same_also_after_a_restore(workers, pins):
    with make(workers, pins) as first, make(workers, pins) as second:
        batches = list(islice(unfinished := iter(first), 2))
        second.load_state_dict(first.state_dict())
        batches += second
        assert len(list(unfinished)) == len(batches) - 2
    assert values(batches) == values(make(0, False))
    assert {batch["x"].is_pinned() for batch in batches} == {pins}


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("workers", [0, 2])
def test_pinning_for_the_second_gpu_makes_no_context_on_the_first(workers):
    code = """
        import torch
        from iterstate.integrations.torch import DataLoader
        torch.cuda.set_device(1)
        loader = DataLoader(list(range(8)), 2, num_workers=int(sys.argv[1]), pin_memory=True)
        print({batch.is_pinned() for batch in loader}, torch._C._cuda_hasPrimaryContext(0))
    """
    assert python(code, workers) == "{True} False\n"
