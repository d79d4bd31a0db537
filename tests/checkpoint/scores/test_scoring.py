import cProfile
import math
import warnings

import numpy as np
import pytest

import iterstate as its
from iterstate.checkpoint.scores.files import Score

from ...support import on_ranks, python
from ..helpers import saved


def scored(folder, scores, **options):
    saver, box = saved(folder, [], **({"keep": 1, "keep_best": 1} | options))
    for box["step"], score in enumerate(scores, saver.step + 1):
        saver.save(box["step"])
        saver.score(score)
    return saver, box


def test_the_best_are_kept_and_nothing_is_left_of_the_others(place):
    scores = [math.nan, 5, -1e-30, 1e30, 2, 2, 7]
    saver, _ = scored(place[0], scores, keep_best=2, storage_options=place[1])
    assert (saver.best, saver.steps()) == (3, [3, 5, 7])
    assert len(saver._coordinator.store.names()) == 3 * 3 + 1


@pytest.mark.parametrize("best_is", ["lowest", "highest"])
def test_nan_is_never_best_and_the_earlier_of_equals_is(tmp_path, best_is):
    saver, _ = scored(tmp_path, [math.nan] * 2, best_is=best_is)
    assert (saver.best, saver.steps()) == (None, [2])
    saver, _ = scored(tmp_path, [math.inf, math.inf, math.nan], best_is=best_is)
    assert (saver.best, saver.steps(), its.Saver(tmp_path, {}).best) == (3, [3, 5], 3)


def test_the_latest_score_of_a_checkpoint_counts(tmp_path):
    saver, _ = scored(tmp_path, [1, 2], keep=2)
    saver.score(3, step=1)
    assert saver.best == 2


def test_a_score_may_be_an_array_or_a_tensor_of_one_number(tmp_path):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(1.0, dtype=torch.bfloat16, requires_grad=True)
    saver, _ = scored(tmp_path, [np.float32(3), np.array([2]), tensor, np.int64(4)])
    assert saver.best == 3
    for bad in ("1", None, [1], np.ones(2), torch.ones(2), 1j):
        with pytest.raises(TypeError, match="one number"):
            saver.score(bad)
    with pytest.raises(ValueError, match=r"Call save\(9\) first"):
        saver.score(1, step=9)
    with pytest.raises(ValueError, match="best_is"):
        its.Saver(tmp_path, {}, best_is="max")


@pytest.mark.parametrize("length", [its.range(3), its.range(3).filter(lambda _: True)])
@pytest.mark.parametrize("every_steps", [None, 1])
def test_a_score_in_on_epoch_end_is_saved_with_the_rest_of_it(tmp_path, length, every_steps):
    data, log = its.Loader(length), []
    saver = its.Saver(tmp_path, {"data": data, "log": log}, keep=1, keep_best=2)

    def validate(epoch):
        saver.score([2, 3, 4, 1][epoch])
        log.append(epoch)

    list(saver.loop(data, epochs=4, every_steps=every_steps, on_epoch_end=validate))
    assert (saver.best, saver.steps()) == (12, [3, 12])
    assert [its.load(tmp_path, step)["log"] for step in (3, 12)] == [[0], [0, 1, 2, 3]]


@pytest.mark.slow_except("1-2-step")
@pytest.mark.parametrize("where", ["step", "on_epoch_end"])
@pytest.mark.parametrize("dies_in", [2, 4, 6])
@pytest.mark.parametrize("size", [1, 2])
def test_a_crash_just_after_a_score_loses_nothing_of_its_step(tmp_path, where, dies_in, size):
    def job(group, dies_in=None):
        data, log = its.Loader(its.range(2 * size).shard(group.rank, size)), []
        saver = its.Saver(tmp_path, {"data": data, "log": log}, keep=1, keep_best=1, group=group)

        def validate(place):
            if place == where and saver.step % 2 == 0:
                saver.score(abs(saver.step - 4))
                if saver.step == dies_in:
                    raise InterruptedError
            log.append(f"{place} {saver.step}")

        for _ in saver.loop(data, epochs=3, on_epoch_end=lambda _: validate("on_epoch_end")):
            validate("step")
        return log, saver.best, saver.steps()

    with pytest.raises(InterruptedError):
        on_ranks(size, lambda group: job(group, dies_in))
    whole = [x for n in (2, 4, 6) for x in (f"step {n - 1}", f"step {n}", f"on_epoch_end {n}")]
    assert on_ranks(size, job) == [(whole, 4, [4, 6])] * size


def test_a_score_in_an_epoch_s_last_step_leaves_on_epoch_end_free(tmp_path):
    data, log = its.Loader(its.range(2)), []
    saver = its.Saver(tmp_path, {"data": data, "log": log}, keep=1, keep_best=1)
    for step, _ in saver.loop(data, epochs=3, every_steps=2, on_epoch_end=log.append):
        saver.score(abs(step - 4))
    assert its.load(tmp_path, saver.best)["log"] == [0, 1]


def test_a_script_s_own_loop_saves_with_its_score_and_is_warned_of_the_wrong_order(tmp_path):
    data = iter(its.range(9))
    saver = its.Saver(tmp_path, {"data": data}, keep=1, keep_best=1)
    for step, score in enumerate([3, 1, 2], 1):
        next(data)
        saver.save(step, wait=False, score=score)
    saver.wait()
    assert (saver.best, saver.steps()) == (2, [2, 3])
    next(data)
    saver.score(5, step=3)
    with pytest.warns(UserWarning, match="goes to checkpoint 3, but the data has moved on"):
        saver.score(0)


def test_a_score_after_more_training_is_refused_and_one_after_an_evaluation_is_not(tmp_path):
    torch = pytest.importorskip("torch")
    data, optimizer = iter(its.range(9)), torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    saver = its.Saver(tmp_path, {"data": data, "optimizer": optimizer}, keep_best=1)
    optimizer.step(), saver.save(1), next(data), saver.score(2), optimizer.step()
    with pytest.raises(ValueError, match="optimizer has stepped.*step=1"):
        saver.score(1)
    saver.save(2, score=1)
    assert saver.best == 2


def test_pruning_the_best_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="checkpoint 2 .* had the best score.*keep_best") as caught:
        scored(tmp_path, [3, 1, 2, 4, 5], keep=2, keep_best=0)
    assert len(caught) == 1


def test_a_reader_that_leaves_out_best_is_goes_by_the_folder(tmp_path):
    scored(tmp_path, [1, 3, 2], best_is="highest")
    assert its.Saver(tmp_path, {"x": {}}, keep_best=2).best == 2


@pytest.mark.parametrize(
    ("saved_as", "asked", "best"), [("highest", "lowest", 1), ("lowest", "highest", 2)]
)
def test_a_reader_that_gives_best_is_goes_by_that(tmp_path, saved_as, asked, best):
    scored(tmp_path, [1, 3, 2], best_is=saved_as, keep=None)
    assert its.Saver(tmp_path, {}, best_is=asked).best == best


def test_ranks_score_together_with_a_background_save_under_way(tmp_path):
    def job(group):
        data = iter(its.range(12).shard(group.rank, 2))
        saver = its.Saver(tmp_path, {"data": data}, keep=1, keep_best=1, group=group)
        for step, _ in saver.loop(data, every_steps=1):
            saver.score(abs(step - 2))
        with pytest.raises(its.Error if group.rank else TypeError, match="one number"):
            saver.score(1 if group.rank else None)
        return saver.best, saver.steps()

    assert on_ranks(2, job) == [(2, [2, 6])] * 2


@pytest.mark.slow
def test_a_score_survives_a_kill_and_the_rerun_repeats_its_step(tmp_path):
    code = """
        data, log = iter(its.range(9)), []
        saver = its.Saver(sys.argv[1], {"data": data, "log": log}, keep=1, keep_best=1)
        for step, _ in saver.loop(data, every_steps=2):
            if step == 3:
                saver.score(0.5)
                os.kill(os.getpid(), int(sys.argv[2]))
            log.append(step)
    """
    python(code, tmp_path, "9", code_is=-9)
    assert (its.Saver(tmp_path, {}).best, its.Saver(tmp_path, {}).steps()) == (3, [2, 3])
    python(code, tmp_path, "0")
    assert (its.Saver(tmp_path, {}).best, its.Saver(tmp_path, {}).steps()) == (3, [3, 9])
    assert its.load(tmp_path)["log"] == list(range(1, 10))


def test_a_step_that_is_saved_again_keeps_its_score_only_with_the_same_contents(tmp_path):
    saver, box = scored(tmp_path, [2, 1])
    saver.save(2)
    assert saver.best == 2
    box["weights"] = "other"
    with pytest.warns(UserWarning, match="step 2 .* has lost its score"):
        saver.save(2)
    assert saver.best is None


def test_the_score_of_a_set_aside_step_stays_with_its_weights(tmp_path):
    saver, _ = scored(tmp_path, [2, 1], keep=2)
    evaluator, _ = saved(tmp_path, [])
    saver.restore(1)
    saver.save(2)
    with pytest.warns(UserWarning, match="saved again since it was read"):
        evaluator.score(0)
    saver.save(3), saver.save(4)
    assert (saver.best, saver.steps()) == (1, [1, 3, 4])
    next(tmp_path.glob("*.set-aside")).rename(tmp_path / "000000000002.manifest")
    assert saver.best == 2


def test_an_evaluator_never_saves_and_is_warned_when_it_is_late(tmp_path):
    trainer, box = saved(tmp_path, [0, 1], keep=2, keep_best=1)
    its.Saver(tmp_path, {}).score(2, step=0)
    evaluator = its.Saver(tmp_path, {"box": {}})
    assert next(evaluator.follow()) == 1
    trainer.save(2)
    evaluator.score(1)
    trainer.save(3), trainer.save(4)
    with pytest.warns(UserWarning, match="checkpoint 2 .* is already pruned"):
        evaluator.score(0, step=2)
    assert (trainer.best, trainer.steps()) == (1, [1, 3, 4])
    its.load(tmp_path, 4)
    box["weights"] = "other"
    trainer.save(4)
    with pytest.warns(UserWarning, match="saved again since it was read"):
        evaluator.score(0, step=4)


def test_an_evaluator_is_told_that_the_trainer_keeps_no_best(tmp_path):
    saved(tmp_path, [1])
    with pytest.warns(UserWarning, match="the trainer's saver lacks keep_best=1"):
        its.Saver(tmp_path, {}, keep_best=1).score(1, step=1)


@pytest.mark.parametrize(
    ("options", "kept"), [({"keep_best": 0}, []), ({"best_is": "highest"}, [3])]
)
def test_a_rerun_that_forgets_or_flips_the_rule_keeps_the_best(tmp_path, options, kept):
    scored(tmp_path, [1, 2])
    with pytest.warns(UserWarning, match="delete the file keep-best-1-lowest") as caught:
        saver, _ = scored(tmp_path, [9, 3, 4], **options)
    assert (len(caught), saver.steps()) == (1, [1, *kept, 5])
    (tmp_path / "keep-best-1-lowest").unlink()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "checkpoint 1 .* had the best score")
        saver.save(6)
    assert saver.steps() == [*kept, 6]


def test_a_rerun_may_keep_fewer(tmp_path):
    scored(tmp_path, [1, 2, 3], keep_best=2)
    assert scored(tmp_path, [4])[0].steps() == [1, 4]


def test_the_work_of_a_save_hardly_grows_with_the_scores(tmp_path):
    def calls(count):
        folder = tmp_path / str(count)
        saver, _ = saved(folder, [2 * count + 1], keep=1, keep_every=2, keep_best=1)
        saver.score(-1)
        for step in range(0, 2 * count, 2):
            (folder / f"{step:012}.manifest").touch()
            (folder / Score(step, "0" * 16, 1, repr(float(step))).name).touch()
        saver.save(2 * count + 3)
        with cProfile.Profile() as profile:
            saver.save(2 * count + 5)
        return sum(row.callcount for row in profile.getstats() if "len" not in str(row.code))

    assert calls(1000) < 1.2 * calls(100)
