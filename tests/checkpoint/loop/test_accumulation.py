"""Scripts that accumulate gradients by hand, over several steps of the loop."""

import contextlib
import signal

import pytest

import iterstate as its
from iterstate.checkpoint.loop import loop as loop_module

from ...support import on_ranks

torch = pytest.importorskip("torch")


def train(folder, every=4, events=(), zero=None, group=None, keep_every=None, **options):
    """Return the weights and the saver. `events` has a function of the saver for some steps."""
    model = torch.nn.Linear(1, 1)
    torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
    rank, size = (group.rank, group.world_size) if group else (0, 1)
    data = iter(its.range(200).shard(rank, size))
    items = {"data": data, "model": model, "optimizer": optimizer}
    keep = 1 if keep_every else None
    saver = its.Saver(folder, items, keep=keep, keep_every=keep_every, group=group)
    with contextlib.suppress(its.Preempted, InterruptedError):
        for step, x in saver.loop(data, **{"until": 12} | options):
            if zero == "first" and step % every == 1:
                optimizer.zero_grad()
            model(torch.tensor([x / 10])).square().sum().backward()
            if step % every == 0:
                if zero == "graph":  # As the replay of a CUDA graph, this runs no hook.
                    model.bias.data -= 0.1
                else:
                    optimizer.step()
                if zero in (None, "fill"):
                    optimizer.zero_grad(set_to_none=zero is None)
            dict(events).get(step, id)(saver)
    return [weight.item() for weight in model.parameters()], saver


def preempt(_):
    signal.raise_signal(signal.SIGTERM)


def crash(_):
    raise InterruptedError


@pytest.mark.parametrize("zero", [None, "fill", "first"])
def test_a_signal_waits_for_the_optimizer_s_step(tmp_path, zero):
    whole, _ = train(tmp_path / "whole", zero=zero)
    assert train(tmp_path / "run", events={2: preempt}, zero=zero)[1].steps() == [4]
    assert train(tmp_path / "run", zero=zero)[0] == whole


def test_a_due_save_waits_and_counts_for_keep_every(tmp_path):
    whole, saver = train(tmp_path / "whole", every_steps=5, until=18)
    assert saver.steps() == [8, 12, 16, 18]
    train(tmp_path / "run", events={11: crash}, every_steps=5, keep_every=10, until=18)
    weights, saver = train(tmp_path / "run", every_steps=5, keep_every=10, until=18)
    assert (weights, saver.steps()) == (whole, [12, 18])
    assert train(tmp_path / "timed", every_seconds=0)[1].steps() == [4, 8, 12]


def test_no_save_waits_if_the_optimizer_steps_each_time_or_steps_unseen(tmp_path):
    assert train(tmp_path / "a", 1, zero="never", every_steps=5)[1].steps() == [5, 10, 12]
    assert train(tmp_path / "b", 1, zero="graph", every_steps=5)[1].steps() == [6, 11, 12]


def test_stop_save_and_score_never_wait(tmp_path):
    events = {1: lambda s: s.save(1), 2: lambda s: s.score(0.5), 3: lambda s: s.stop()}
    assert train(tmp_path, events=events)[1].steps() == [1, 2, 3]


def test_a_run_does_not_go_on_from_a_score_that_lacks_the_gradients(tmp_path):
    whole, _ = train(tmp_path / "whole")
    train(tmp_path / "run", events={6: lambda s: s.score(1), 7: crash}, every_steps=4)
    assert train(tmp_path / "run")[0] == whole


def test_a_save_that_waits_for_64_steps_is_an_error(tmp_path):
    assert train(tmp_path / "a", 64, every_steps=1, until=66)[1].steps() == [64, 66]
    with pytest.raises(its.Error, match="step 2 has waited for 64 steps.*accumulate="):
        train(tmp_path / "b", 99, every_steps=2, until=99)


@pytest.mark.parametrize(("seconds", "last_step"), [(0, 3), (1000, 67)])
def test_a_signal_does_not_wait_for_ever(tmp_path, monkeypatch, caplog, seconds, last_step):
    monkeypatch.setattr(loop_module, "_SECONDS_AFTER_SIGNAL", seconds)
    _, saver = train(tmp_path, 99, events={3: preempt}, until=99)
    assert (saver.step, saver.steps()) == (last_step, [])
    assert "without a new checkpoint" in caplog.text


def test_all_ranks_wait_for_the_one_that_accumulates(tmp_path):
    def job(group):
        return train(tmp_path, 4 if group.rank else 1, group=group, every_steps=5)[1].steps()

    assert on_ranks(2, job) == [[8, 12]] * 2
