"""What needs a GPU, against a mock of torch's documented calls."""

from unittest import mock

import pytest

import iterstate as its
from iterstate.store import frameworks

torch = pytest.importorskip("torch")


def test_a_copy_to_cuda_runs_on_a_side_stream_and_is_complete_when_delivered(monkeypatch):
    gpu, device = mock.MagicMock(), torch.device("cuda", 0)
    for name in ("is_available", "Stream", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(gpu, name))
    monkeypatch.setattr(torch.Tensor, "pin_memory", gpu.pin_memory)
    monkeypatch.setattr(frameworks, "_copy_stream", frameworks._copy_stream.__wrapped__)
    moved = next(iter(its.range(1).map(torch.tensor).to_device(device)))
    calls = [(name, args, kwargs) for name, args, kwargs in gpu.mock_calls if "avail" not in name]
    assert calls[:9] == [
        ("Stream", (device,), {}),
        ("stream", (gpu.Stream.return_value,), {}),
        ("stream().__enter__", (), {}),
        ("pin_memory", (), {}),
        ("pin_memory().to", (device,), {"non_blocking": True}),
        ("stream().__exit__", (None, None, None), {}),
        ("Stream().synchronize", (), {}),
        ("current_stream", (device,), {}),
        ("pin_memory().to().record_stream", (gpu.current_stream.return_value,), {}),
    ]
    assert moved is gpu.pin_memory.return_value.to.return_value


@pytest.mark.parametrize(("place", "target"), [(True, "cuda:0"), ("local", "cuda")])
def test_a_new_replicated_tensor_goes_to_the_current_device(monkeypatch, place, target):
    description, data = frameworks.tensor_parts(torch.ones(2), copy=True)
    description[2] = "cuda:0"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.Tensor, "to", to := mock.Mock())
    frameworks.make_tensor(description, data, place)
    to.assert_called_once_with(target)
