"""What needs a GPU, against a mock of torch's documented calls."""

import threading
from unittest import mock

import pytest

import iterstate as its
from iterstate.store import frameworks

from ..support import on_ranks

torch = pytest.importorskip("torch")


def test_a_copy_to_cuda_runs_on_a_side_stream_and_is_complete_when_delivered(monkeypatch):
    gpu, device = mock.MagicMock(), torch.device("cuda", 0)
    for name in ("is_available", "Stream", "device", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(gpu, name))
    monkeypatch.setattr(torch.Tensor, "pin_memory", gpu.pin_memory)
    monkeypatch.setattr(frameworks, "_copy_stream", frameworks._copy_stream.__wrapped__)
    moved = next(iter(its.range(1).map(torch.tensor).to_device(device)))
    calls = [(name, args, kwargs) for name, args, kwargs in gpu.mock_calls if "avail" not in name]
    assert calls[:12] == [
        ("Stream", (device,), {}),
        ("device", (device,), {}),
        ("device().__enter__", (), {}),
        ("stream", (gpu.Stream.return_value,), {}),
        ("stream().__enter__", (), {}),
        ("pin_memory", (), {}),
        ("pin_memory().to", (device,), {"non_blocking": True}),
        ("stream().__exit__", (None, None, None), {}),
        ("device().__exit__", (None, None, None), {}),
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


def test_the_buffer_of_a_replicated_pipeline_goes_to_each_rank_s_device(monkeypatch, tmp_path):
    def job(group):
        rows = iter(its.range(9).map(torch.tensor).shuffle(buffer=4))
        with its.Saver(tmp_path, {"rows": rows}, group=group, replicated=["rows"]) as saver:
            ranks[threading.get_ident()] = group.rank
            if not saver.restore():
                next(rows)
                saver.save(1)

    def make_tensor(description, data, place=True):  # There may be no second GPU to go to.
        places.add((ranks[threading.get_ident()], place))
        return real(description, data, place)

    ranks, places, real = {}, set(), frameworks.make_tensor
    on_ranks(2, job)
    monkeypatch.setattr(frameworks, "make_tensor", make_tensor)
    on_ranks(2, job)
    assert places == {(0, True), (1, "local")}


def test_a_tensor_whose_elements_overlap_is_made_dense_before_it_is_pinned(monkeypatch):
    gpu, pinned = mock.MagicMock(), []
    for name in ("is_available", "Stream", "device", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(gpu, name))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned.append(self) or gpu)
    monkeypatch.setattr(frameworks, "_copy_stream", frameworks._copy_stream.__wrapped__)
    image = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    for tensor in (torch.arange(3).expand(2, 3), image):
        frameworks.mover("cuda:1")(tensor)
    assert [tensor.stride() for tensor in pinned] == [(3, 1), image.stride()]


@pytest.mark.parametrize("make", [iter, lambda pipeline: iter(its.Loader(pipeline))])
def test_a_tensor_is_recorded_on_the_stream_of_the_step_that_gets_it(monkeypatch, make):
    local, default, recorded = threading.local(), mock.Mock(), []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, on: recorded.append((int(x), on)))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: getattr(local, "stream", default))
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: default)
    moved = its.range(1, 5).filter(bool).batch(1).to_device("cpu")
    batches = make(moved.map(lambda x: {"x": [x]}).prefetch(2))
    for step in range(1, 5):
        local.stream = mock.Mock()
        next(batches)
        assert (step, local.stream) in recorded
        local.stream.wait_stream.assert_called_with(default)
    assert not list(batches)
