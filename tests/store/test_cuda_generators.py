"""CUDA's generators without a GPU: torch's own Python, over imitations of its calls into C."""

import pytest

import iterstate as its

torch = pytest.importorskip("torch")


@pytest.fixture
def new_process(monkeypatch):
    """A function that makes CUDA look uninitialized, and returns the devices' generators."""
    cuda = torch.cuda

    def start(count):
        generators, current = tuple(torch.Generator() for _ in range(count)), [0]
        calls = {"getDeviceCount": lambda: count, "init": lambda: None}
        calls |= {"getDevice": lambda: current[0], "setDevice": lambda i: current.insert(0, i)}
        for name, call in calls.items():
            monkeypatch.setattr(torch._C, f"_cuda_{name}", call, raising=False)
        replaced = {
            "_initialized": False,
            "_queued_calls": [],
            "_lazy_seed_tracker": type(cuda._lazy_seed_tracker)(),
            "_cudart": object(),
            "default_generators": generators,
            "is_available": lambda: True,
            "device_count": lambda: count,
        }
        for name, value in replaced.items():
            monkeypatch.setattr(cuda, name, value)
        monkeypatch.setattr(cuda.random, "device_count", lambda: count)
        return generators

    return start


def draw(generator):
    torch.cuda.init()
    return torch.rand(1, generator=generator).item()


@pytest.mark.parametrize("items", [{}, {"rng": its.GlobalRNG()}])
@pytest.mark.parametrize("count", [1, 2])
def test_a_queued_seed_does_not_undo_the_restore_of_any_device(tmp_path, new_process, items, count):
    generators = new_process(count)
    torch.manual_seed(0)
    draw(generators[-1])
    its.Saver(tmp_path, items).save(1)
    expected = list(map(draw, generators))
    generators = new_process(count)
    torch.manual_seed(0)
    its.Saver(tmp_path, items).restore()
    assert list(map(draw, generators)) == expected


@pytest.mark.parametrize(("count", "device"), [(1, 0), (2, 0), (4, 3)])
def test_the_state_of_a_rank_goes_with_it_to_another_device(tmp_path, new_process, count, device):
    generator = new_process(2)[1]
    torch.manual_seed(0), draw(generator), torch.cuda.set_device(1)
    its.Saver(tmp_path, {}).save(1)
    expected, generator = draw(generator), new_process(count)[device]
    torch.cuda.init(), torch.cuda.set_device(device)
    its.Saver(tmp_path, {}).restore()
    assert draw(generator) == expected


def test_a_run_that_does_not_use_cuda_never_initializes_it(tmp_path, new_process):
    new_process(2)
    its.Saver(tmp_path, {}).save(1)
    assert its.Saver(tmp_path, {}).restore() == 1
    assert not torch.cuda.is_initialized()
