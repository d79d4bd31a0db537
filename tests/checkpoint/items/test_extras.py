import random

import numpy as np
import pytest

import iterstate as its

from ...support import flip, on_ranks

torch = pytest.importorskip("torch")


def draw():
    return random.random(), np.random.standard_normal(), torch.rand(1).item()


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


@pytest.mark.parametrize("wait", [True, False])
def test_dropout_resumes_without_an_item_for_the_generators(tmp_path, wait):
    def train(folder, last):
        seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with its.Saver(tmp_path / folder, {"model": model}) as saver:
            for step in range((saver.restore() or 0) + 1, last + 1):
                optimizer.zero_grad()
                model(torch.full([8], sum(draw()))).backward()
                optimizer.step()
                saver.save(step, wait=wait)
        return model[1].weight.tolist()

    train("broken", 2)
    assert train("broken", 4) == train("whole", 4)


def test_only_a_whole_restore_of_the_run_itself_moves_the_generators(tmp_path):
    saver = its.Saver(tmp_path / "run", {"a": {}})
    seed(1), saver.save(1)
    after_save, _, untouched = draw(), seed(2), draw()
    for restore in [
        lambda: saver.restore(only=["a"]),
        lambda: its.Saver(tmp_path / "branch", {"a": {}}).restore(source=tmp_path / "run"),
        lambda: list(saver.follow(timeout=0)),
        lambda: on_ranks(
            2, lambda g: its.Saver(tmp_path / "run", {"a": {}}, group=g, replicated=["a"]).restore()
        ),
        lambda: its.load(tmp_path / "run"),
    ]:
        seed(2), restore()
        assert draw() == untouched
    assert (saver.restore(1), draw()) == (1, after_save)
    assert list(its.load(tmp_path / "run")) == ["a"]


def test_generators_that_an_item_holds_are_not_stored_again(tmp_path):
    its.Saver(tmp_path, {"rng": its.GlobalRNG()}).save(1)
    assert [path.name for path in tmp_path.glob("*/*")] == ["rank-0.0"]


@pytest.mark.parametrize("own", [{}, {"rng": its.GlobalRNG()}])
def test_an_item_that_draws_as_it_loads_does_not_move_the_generators(tmp_path, own):
    saver = its.Saver(tmp_path, own | {"files": its.External(str, lambda folder: draw())})
    saver.save(1)
    expected = draw()
    assert (saver.restore(), draw()) == (1, expected)


def test_a_draw_between_two_saves_of_a_step_keeps_its_score(tmp_path):
    saver = its.Saver(tmp_path, {"a": {}}, keep_best=1)
    saver.save(1, score=0.5), draw(), saver.save(1)
    assert saver.best == 1


def test_damaged_generators_make_a_damaged_checkpoint(tmp_path):
    saver = its.Saver(tmp_path, {})
    saver.save(1), saver.save(2)
    flip(next(tmp_path.glob("*2-*/extras-0.0")))
    with pytest.warns(UserWarning, match="Checkpoint 2 is damaged"):
        assert saver.restore() == 1


def test_each_rank_has_its_own_counts_in_a_replicated_model(tmp_path):
    tm = pytest.importorskip("torchmetrics")

    def job(group):
        model = torch.nn.ModuleDict({"seen": tm.SumMetric()})
        saver = its.Saver(tmp_path, {"model": model}, group=group, replicated=["model"])
        step = saver.restore() or 0
        model["seen"].update(10.0 ** getattr(group, "rank", 0))
        saver.save(step + 1)
        return model["seen"].sum_value.item()

    assert [on_ranks(2, job), on_ranks(2, job)] == [[1, 10], [2, 20]]
    with pytest.warns(UserWarning, match='metrics in "model" are left as they are'):
        assert job(None) == 1
