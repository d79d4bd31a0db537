import pytest

import iterstate as its
from iterstate.store.buffers import Buffers

from ..support import python

torch = pytest.importorskip("torch")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_background_save_holds_the_values_from_when_it_began(tmp_path, device):
    def tensors(number):
        large = torch.full([1024, 1024], number, dtype=torch.float32, device=device)
        return {"large": large, "half": large.bfloat16().T, "sparse": large[:2, :2].to_sparse()}

    old, new = tensors(1), tensors(9)
    with its.Saver(tmp_path, {"tensors": old}) as saver:
        for _ in range(3):  # On a GPU, these may still be queued when the save begins.
            for tensor in old.values():
                tensor.mul_(2)
        saver.save(1, wait=False)
        for tensor in old.values():
            tensor.zero_()
    held = list(new.values())
    its.Saver(tmp_path, {"tensors": new}).restore()
    assert all(t.device.type == device and (t.to_dense() == 8).all() for t in held)
    assert all(tensor.is_cpu for tensor in its.load(tmp_path)["tensors"].values())


@pytest.mark.parametrize("device", DEVICES)
def test_kept_buffers_get_the_results_of_work_that_is_still_queued(tmp_path, device):
    side = 4096 if device == "cuda" else 256
    weights = torch.zeros(side, side, device=device)
    with its.Saver(tmp_path, {"w": {"w": weights, "t": weights.T}}, keep=None) as saver:
        for step in range(1, 5):
            for _ in range(200):
                weights.add_(1)
            saver.save(step, wait=step == 3)
        weights.zero_()
    for step in range(1, 5):
        assert all((t == 200 * step).all() for t in its.load(tmp_path, step)["w"].values())


@pytest.mark.gpu
@pytest.mark.parametrize("can_pin", [True, False])
def test_a_copy_from_a_gpu_is_complete_on_return_and_pinned_if_possible(monkeypatch, can_pin):
    def refuse(*args, **options):
        raise RuntimeError("CUDA error: out of memory")

    buffers, addresses = Buffers(), set()
    weights = torch.zeros(4096, 4096, device="cuda")
    if not can_pin:
        monkeypatch.setattr(torch, "empty", refuse)
    for step in 1, 2:
        for _ in range(200):
            weights.add_(1)
        buffers.collect()
        copy = buffers.copy_tensor(weights)
        assert copy[-1, -1] == 200 * step
        assert copy.is_pinned() == can_pin
        addresses.add(copy.data_ptr())
        del copy
    assert len(addresses) == 1
    buffers.free()


@pytest.mark.parametrize("device", DEVICES)
def test_training_that_goes_on_during_its_saves_resumes_bit_for_bit(tmp_path, device):
    def train(folder, last):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(256, 256)).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        with its.Saver(tmp_path / folder, {"model": model, "optimizer": optimizer}) as saver:
            for step in range((saver.restore() or 0) + 1, last + 1):
                optimizer.zero_grad()
                model(torch.randn(4, 256, device=device)).square().mean().backward()
                optimizer.step()
                if step % 2 == 0:
                    saver.save(step, wait=False)
        return model[1].weight

    train("broken", 5)
    assert train("broken", 8).equal(train("whole", 8))


@pytest.mark.gpu
def test_closing_the_saver_gives_the_pinned_memory_back(tmp_path):
    code = """
        import torch
        def pinned_mib():
            return torch.cuda.host_memory_stats()["allocated_bytes.current"] >> 20
        weights = {"w": torch.zeros(4096, 4096, device="cuda")}
        with its.Saver(sys.argv[1], {"weights": weights}) as saver:
            for step in range(3):
                saver.save(step, wait=False)
            print(pinned_mib())
        print(pinned_mib())
    """
    assert python(code, tmp_path).split() == ["64", "0"]
