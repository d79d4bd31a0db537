"""A Sharded item whose optimizer keeps its settings on a GPU."""

import pytest

import iterstate as its

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cuda:0", marks=pytest.mark.gpu),
        pytest.param("cuda:1", marks=pytest.mark.gpu(count=2)),
    ],
)
def test_a_tensor_for_lr_comes_back_on_the_device_of_the_rank_that_restores(tmp_path, device):
    import torch

    from iterstate.integrations.torch import Sharded

    def make(device, lr):
        model, lr = torch.nn.Linear(2, 2, device=device), torch.tensor(lr, device=device)
        optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
        return model, optimizer, its.Saver(tmp_path, {"model": Sharded(model, optimizer)})

    def train(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones_like(model.weight)).sum().backward()
        optimizer.step()

    first, optimizer, saver = make("cuda:0", 0.125)
    optimizer.param_groups[0]["initial_lr"] = torch.tensor(0.25, device="cuda:0")
    train(first, optimizer)
    saver.save(1)
    train(first, optimizer)

    second, optimizer, saver = make(device, 0.5)
    lr = optimizer.param_groups[0]["lr"]
    assert saver.restore() == 1
    (group,) = optimizer.param_groups
    assert group["lr"] is lr and (str(lr.device), lr.item()) == (device, 0.125)
    assert (str(group["initial_lr"].device), group["initial_lr"].item()) == (device, 0.25)
    train(second, optimizer)
    torch.testing.assert_close(second.weight.cpu(), first.weight.cpu())
