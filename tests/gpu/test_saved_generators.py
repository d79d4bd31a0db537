"""Each run is a new process, as CUDA is initialized only once in one."""

import pytest

from ..support import python

RUN = """
    import torch
    folder, device, last, has_item = sys.argv[1:]
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(64, 1))
    saver = its.Saver(folder, {"model": model} | ({"rng": its.GlobalRNG()} if has_item else {}))
    first = (saver.restore() or 0) + 1
    model.to(device)  # Only now is CUDA used, and set_device is never called.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(first, int(last) + 1):
        optimizer.zero_grad()
        model(torch.ones(64, device=device)).backward()
        optimizer.step()
        saver.save(step)
    print(model[1].weight.tolist())
"""


def assert_resumes(folder, device, has_item):
    python(RUN, folder / "broken", device, 2, has_item)
    resumed = python(RUN, folder / "broken", device, 4, has_item)
    assert resumed == python(RUN, folder / "whole", device, 4, has_item)


@pytest.mark.gpu
@pytest.mark.parametrize("has_item", ["", "yes"])
def test_a_restore_before_the_first_use_of_cuda_outlasts_the_seed(tmp_path, has_item):
    assert_resumes(tmp_path, "cuda", has_item)


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("has_item", ["", "yes"])
def test_dropout_resumes_on_a_device_that_is_not_the_current_one(tmp_path, has_item):
    assert_resumes(tmp_path, "cuda:1", has_item)
