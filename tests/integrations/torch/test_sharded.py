import copy
import subprocess
import sys

import pytest

import iterstate as its
from iterstate.cli.inspect import verify

from ...support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def saver_of(folder, *parts, **options):
    from iterstate.integrations.torch import Sharded

    return its.Saver(folder, {"model": Sharded(*parts)}, **options)


def train(torch, model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(6.0).reshape(3, 2)).square().sum().backward()
    optimizer.step()


def run_job(scenario, folder, saves=True):
    command = [
        sys.executable,
        "-m",
        "tests.integrations.programs.sharded_torch_job",
        scenario,
        folder,
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    assert not saves or verify(str(folder / "run")).ok


@pytest.mark.soak
@pytest.mark.usefixtures("torch")
def test_fsdp_is_saved_while_it_trains_survives_a_kill_and_resumes_on_other_ranks(tmp_path):
    run_job("kill_and_resize", tmp_path)


@pytest.mark.soak
@pytest.mark.usefixtures("torch")
def test_a_save_left_running_at_exit_resumes_with_another_layout(tmp_path):
    run_job("other_layouts", tmp_path)


@pytest.mark.usefixtures("torch")
def test_each_rank_gets_its_own_buffers_and_unsharded_parameters_back(tmp_path):
    run_job("values_that_differ_by_rank", tmp_path)


@pytest.mark.soak
@pytest.mark.usefixtures("torch")
def test_a_group_waits_as_long_as_the_job_does(tmp_path):
    run_job("timeouts", tmp_path, saves=False)


def test_a_tensor_for_lr_comes_back_into_its_own_whatever_device_saved_it(
    torch, tmp_path, monkeypatch
):
    def make(*rates):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        groups = [{"params": x.parameters(), "lr": lr} for x, lr in zip(model, rates, strict=True)]
        return model, torch.optim.AdamW(groups, betas=(rates[0] + 0.5, rates[1] + 0.5))

    model, optimizer = make(torch.tensor(0.125), torch.tensor(0.25))
    optimizer.param_groups[0]["initial_lr"] = torch.tensor(0.5)
    with monkeypatch.context() as patch:  # The file says that a GPU which is absent had them.
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:77")
        saver_of(tmp_path, model, optimizer).save(1)
    one, other, shared = (torch.tensor(0.375) for _ in range(3))
    for rates in (one, other), (shared, shared), (0.1, 0.1):
        model, optimizer = make(*rates)
        saver_of(tmp_path, model, optimizer).restore()
        first, second = optimizer.param_groups
        assert [first["lr"], second["lr"], first["initial_lr"]] == [0.125, 0.25, 0.5]
        assert first["betas"] == (0.625, 0.75)
        assert (first["lr"] is rates[0]) == torch.is_tensor(rates[0])
    assert (one, other) == (0.125, 0.25)


@pytest.mark.parametrize("kind", ["AdamW", "Adafactor"])
def test_a_new_optimizer_goes_on_exactly_from_each_kind_of_store(torch, place, kind):
    def make(lr):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        return model, getattr(torch.optim, kind)([{"params": x.parameters()} for x in model], lr)

    first, second = make(0.1), make(0.5)
    train(torch, *first)
    with saver_of(place[0], *first, storage_options=place[1]) as saver:
        saver.save(1, wait=False)
        train(torch, *first)
    assert saver_of(place[0], *second, storage_options=place[1]).restore() == 1
    train(torch, *second)
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)


def test_an_optimizer_that_has_not_stepped_is_saved_and_restored_without_state(torch, tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    saver = saver_of(tmp_path, model, optimizer)
    saver.save(0)
    assert not optimizer.state
    train(torch, model, optimizer)
    assert saver.restore() == 0 and not optimizer.state


def test_extra_state_and_wrappers_survive_and_torch_reads_the_weights(torch, tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    class Layer(torch.nn.Linear):
        extra = None

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    first = torch.nn.Sequential(Layer(2, 2), Layer(2, 2))
    second = torch.nn.Sequential(checkpoint_wrapper(Layer(2, 2)), Layer(2, 2))
    first[0].extra, first[1].extra = {1: {}, "list": [{}]}, torch.arange(3)
    saver_of(tmp_path / "run", first, torch.optim.SGD(first.parameters())).save(1)
    saver_of(tmp_path / "run", second, torch.optim.SGD(second.parameters())).restore()
    assert second[0].extra == {1: {}, "list": [{}]} and second[1].extra.tolist() == [0, 1, 2]
    assert second[0].weight.equal(first[0].weight)
    dcp_to_torch_save(next(tmp_path.glob("run/*/external-0")), tmp_path / "whole.pt")
    assert torch.load(tmp_path / "whole.pt")["model"]["1.bias"].equal(first[1].bias)


def test_a_model_or_optimizer_that_does_not_fit_is_refused_and_nothing_changes(torch, tmp_path):
    from iterstate.integrations.torch import Sharded

    Linear, Adam = torch.nn.Linear, torch.optim.Adam
    saved, other, larger = Linear(2, 2), Linear(2, 2), Linear(2, 2)
    larger.register_buffer("more", torch.ones(1))
    items = {"box": {"n": 1}, "model": Sharded(saved, Adam(saved.parameters()))}
    its.Saver(tmp_path, items).save(1)
    for model, optimizer, message in [
        (Linear(2, 2, bias=False), None, 'the checkpoint has "bias" and the model does not'),
        (larger, None, 'the model has "more" and the checkpoint does not'),
        (Linear(3, 2), None, r'"weight" was torch.float32\[2, 2\] and now is .*\[2, 3\]'),
        (Linear(2, 2).bfloat16(), None, "now is torch.bfloat16"),
        (other, torch.optim.SGD(other.parameters()), 'was "Adam" and now is "SGD"'),
        (other, Adam([other.weight]), '"bias" has left parameter group 0'),
        (other, Adam([{"params": p} for p in other.parameters()]), "had 1 parameter groups"),
    ]:
        before, box = copy.deepcopy(model.state_dict()), {"n": 0}
        with pytest.raises(its.MismatchError, match=f'1 does not fit "model": .*{message}'):
            its.Saver(tmp_path, {"box": box, "model": Sharded(model, optimizer)}).restore()
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert box == {"n": 0}
    assert saver_of(tmp_path, other).restore(only=["model"]) == 1
    assert other.weight.equal(saved.weight)


def test_what_cannot_work_is_refused_by_name(torch, tmp_path):
    model = torch.nn.Linear(2, 2)
    with pytest.raises(TypeError, match="model must be"):
        saver_of(tmp_path, {})
    with pytest.raises(TypeError, match="optimizer must be"):
        saver_of(tmp_path, model, model)
    with pytest.raises(ValueError, match="a parameter that the model lacks"):
        saver_of(tmp_path, model, torch.optim.SGD([torch.ones(1)])).save(1)
    saver_of(tmp_path, model).save(1)
    with pytest.raises(its.MismatchError, match="saved without an optimizer"):
        saver_of(tmp_path, model, torch.optim.SGD(model.parameters())).restore()
    with pytest.raises(ValueError, match="meta device"):
        saver_of(tmp_path, torch.nn.Linear(2, 2, device="meta")).restore()
    its.Saver(tmp_path / "other", {"model": its.External(len, len)}).save(1)
    with pytest.raises(its.MismatchError, match="not saved by torch's Sharded"):
        saver_of(tmp_path / "other", model).restore()
