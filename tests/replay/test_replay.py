"""`Saver.replay` and `Saver.origins` give what the loop gave, or an error."""

import contextlib
import importlib
import random
import shutil
import threading

import numpy as np
import pytest

import iterstate as its
from iterstate.checkpoint.folder.manifest import decode

from ..support import flip, on_ranks, plain, state_after, unseen

pytestmark = pytest.mark.filterwarnings("ignore:(restored although|rank . ran out|the source has)")


def as_list(batch):
    return np.asarray(batch).tolist()


DATA = its.range(1000).shuffle(buffer=20).batch(2).map(as_list)


def run(folder, pipeline=DATA, wrap=iter, at=None, dies_at=None, group=None, keep=None, **options):
    """Return what a loop gave. `at` has functions of the source and the saver, by step."""
    data, given = wrap(pipeline), {}
    with its.Saver(folder, {"data": data}, keep=keep, group=group) as saver:
        for step, element in saver.loop(data, **{"every_steps": 5} | options):
            given[step] = element
            if step == dies_at:
                break
            (at or {}).get(step, lambda *_: None)(data, saver)
    return given


def reader(folder, pipeline=DATA, wrap=iter):
    return its.Saver(folder, {"data": wrap(pipeline)})


def replayed(saver, steps, **options):
    return {step: saver.replay(step, "data", **options) for step in steps}


def records(saver, step, **options):
    return [row["record"] for row in saver.origins(step, "data", **options)]


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def journal(folder):
    path = max(folder.glob("*.manifest"))
    return decode(path.read_bytes(), int(path.stem)).journal["entries"]


def test_steps_before_between_and_after_the_checkpoints_are_replayed_with_no_write(tmp_path):
    given = run(tmp_path, dies_at=8) | run(tmp_path, dies_at=18)
    before, saver = files(tmp_path), reader(tmp_path)
    assert replayed(saver, range(1, 19)) == given
    assert {step: records(saver, step) for step in given} == given
    assert files(tmp_path) == before and saver.step == 0


def test_a_run_that_only_reads_on_has_one_entry_and_no_note(tmp_path):
    for dies_at in 12, 33, 64:
        run(tmp_path, its.range(7), its.Loader, dies_at=dies_at, epochs=99, accumulate=2)
        assert len(journal(tmp_path)) == 1 and not (tmp_path / "journal").exists()


def test_a_replay_in_the_loop_disturbs_neither_it_nor_the_global_generators(tmp_path):
    def draws(x):
        return random.seed(x) or x

    data = iter(its.range(99).shuffle(buffer=9).map(draws))
    saver, given = its.Saver(tmp_path, {"data": data}), []
    for step, element in saver.loop(data, every_steps=4, until=10):
        given.append(element)
        state = random.getstate()
        assert saver.replay(step, "data") == element and records(saver, step) == [element]
        assert random.getstate() == state
    assert given == list(its.range(99).shuffle(buffer=9))[:10]


@pytest.mark.slow_except("None-pipeline0")
@pytest.mark.parametrize("pipeline", [its.range(11), its.range(20).filter(lambda x: x % 3)])
@pytest.mark.parametrize("accumulate", [None, 1, 4, lambda step: 1 + step // 6])
def test_epochs_and_accumulation(tmp_path, pipeline, accumulate):
    pipeline = pipeline.shuffle(buffer=4)
    given = run(tmp_path, pipeline, its.Loader, epochs=3, accumulate=accumulate)
    saver = reader(tmp_path, pipeline, its.Loader)
    assert replayed(saver, given) == given
    for step, element in given.items():
        assert records(saver, step) == (element if accumulate else [element])
    with pytest.raises(its.Error, match="last epoch ends before it"):
        saver.replay(len(given) + 1, "data")


@pytest.mark.slow_except("built_for1-2")
@pytest.mark.parametrize("accumulate", [None, 2])
@pytest.mark.parametrize("built_for", [(0, 1), (0, 3)])
def test_a_lone_process_replays_any_of_uneven_ranks(tmp_path, accumulate, built_for):
    def make(index, count):
        return its.range(16).shuffle().shard(index, count).shuffle().map(str)

    options = {"wrap": its.Loader, "epochs": 3, "accumulate": accumulate, "every_steps": 7}
    given = on_ranks(3, lambda g: run(tmp_path, make(g.rank, 3), group=g, **options))
    for rank in range(3):
        saver = reader(tmp_path, make(*built_for), its.Loader)
        assert replayed(saver, given[rank], rank=rank) == given[rank]
    assert replayed(reader(tmp_path, make(2, 3), its.Loader), given[2]) == given[2]
    with pytest.raises(its.Error, match="had no rank 3"):
        saver.replay(1, "data", rank=3)


def test_the_shards_of_a_mix_s_sources_are_those_of_the_rank(tmp_path):
    def make(index, count):
        parts = {
            name: its.range(n, n + 50).shard(index, count) for name, n in [("b", 0), ("a", 99)]
        }
        return its.mix(parts).batch(2).map(as_list)

    given = on_ranks(2, lambda g: run(tmp_path, make(g.rank, 2), group=g, until=9))
    assert replayed(reader(tmp_path, make(0, 1)), given[1], rank=1) == given[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "move",
    [
        lambda data, _: data.skip(3),
        lambda data, _: next(data),
        lambda data, _: data.load_state_dict(DATA.iterate(2).state_dict()),
        lambda data, saver: (data.skip(1), saver.save(saver.step), data.skip(2)),
    ],
)
@pytest.mark.parametrize(("step", "dies_at"), [(7, 9), (10, 13), (7, 17)])
def test_a_move_is_replayed_also_if_no_save_follows(tmp_path, move, step, dies_at):
    given = run(tmp_path, at={step: move}, dies_at=dies_at)
    assert replayed(reader(tmp_path), given) == given
    assert records(reader(tmp_path), dies_at) == given[dies_at]
    given |= run(tmp_path, dies_at=dies_at)  # The rerun does not make the move.
    assert replayed(reader(tmp_path), given) == given


def test_epochs_that_are_empty_are_passed(tmp_path):
    pipeline = its.range(9).shuffle().take(2).filter(lambda x: x < 3)
    assert [] in [list(pipeline.iterate(epoch)) for epoch in range(9)]
    given = run(tmp_path, pipeline, its.Loader, epochs=20)
    assert replayed(reader(tmp_path, pipeline, its.Loader), given) == given


def test_a_loader_that_the_script_sends_to_another_epoch(tmp_path):
    pipeline, loader = its.range(4).shuffle(), its.Loader(its.range(4).shuffle())
    saver = its.Saver(tmp_path, {"data": loader}, keep=None)
    options = {"until": 11, "on_epoch_end": lambda epoch: loader.set_epoch(epoch + 5)}
    given = dict(saver.loop(loader, every_steps=3, **options))
    assert replayed(reader(tmp_path, pipeline, its.Loader), given) == given


def test_a_source_that_moves_at_every_step_writes_few_notes_and_a_bounded_journal(tmp_path):
    moves = dict.fromkeys(range(300), lambda data, _: data.skip(1))
    given = run(tmp_path, its.range(999), at=moves, every_steps=100, dies_at=270)
    saver = reader(tmp_path, its.range(999))
    assert replayed(saver, [1, 150, 208]) == {step: given[step] for step in (1, 150, 208)}
    with pytest.raises(its.Error, match="moved too often"):
        saver.replay(209, "data")
    run(tmp_path, its.range(999), at=moves, every_steps=100, until=300)
    assert len(journal(tmp_path)) == 200 and not (tmp_path / "journal").exists()


@pytest.mark.parametrize(
    ("changed", "allow"),
    [
        (its.range(99).batch(3).map(as_list), ()),
        (its.range(99).map(str).batch(2).map(as_list), "stages"),
    ],
)
def test_each_side_of_a_change_needs_the_pipeline_that_it_had(tmp_path, changed, allow):
    first = its.range(99).batch(2).map(as_list)
    given = run(tmp_path, first, until=5)
    run(tmp_path, changed, dies_at=8, allow=allow)
    for pipeline in first, changed:
        with pytest.raises(its.Error, match="no checkpoint shows the pipeline"):
            reader(tmp_path, pipeline).replay(7, "data")
    later = run(tmp_path, changed, until=12, allow=allow)
    assert replayed(reader(tmp_path, first), given) == given
    assert replayed(reader(tmp_path, changed), later) == later
    for pipeline, step in (first, 7), (changed, 3):
        with pytest.raises(its.MismatchError, match="Build it as rank 0 of 1 had it"):
            reader(tmp_path, pipeline).replay(step, "data")


def test_a_source_that_was_started_afresh_is_not_taken_for_the_old_one(tmp_path):
    run(tmp_path, until=5)
    fresh = its.range(1000).shuffle(buffer=20, seed=1).batch(2).map(as_list)
    data = iter(fresh)
    saver = its.Saver(tmp_path, {"data": data})
    saver.restore(only=[])
    given = dict(saver.loop(data, until=8))
    assert replayed(reader(tmp_path, fresh), given) == given
    with pytest.raises(its.MismatchError):
        reader(tmp_path).replay(7, "data")


def test_a_rollback_is_in_doubt_until_it_is_saved(tmp_path):
    given = run(tmp_path, until=20, at={7: lambda data, _: data.skip(1)})
    data = iter(DATA)
    saver = its.Saver(tmp_path, {"data": data}, keep=None)
    saver.restore(5)
    for step, given[step] in saver.loop(data, until=9):
        assert saver.replay(step, "data") == given[step]
        if step > 7:
            with pytest.raises(its.Error, match="has gone back"):
                reader(tmp_path).replay(step, "data")
    assert replayed(reader(tmp_path), range(1, 10)) == {step: given[step] for step in range(1, 10)}
    with pytest.raises(its.Error, match="has not come so far"):
        reader(tmp_path).replay(10, "data")


def test_a_function_that_has_changed_is_found_out_by_the_next_checkpoint(tmp_path):
    run(tmp_path, its.range(99).filter(unseen(lambda x: x % 2)), until=10)
    with pytest.raises(its.Error, match="does not arrive at the state of checkpoint 10"):
        reader(tmp_path, its.range(99).filter(unseen(lambda x: x % 3))).replay(7, "data")


def test_a_step_far_beyond_the_newest_checkpoint_is_refused(tmp_path):
    data = iter(DATA.repeat())
    saver = its.Saver(tmp_path, {"data": data})
    for step, _ in saver.loop(data, every_seconds=600):
        saver.save(step)
        break
    with pytest.raises(its.Error, match="over 1,000,000 steps after the newest checkpoint"):
        reader(tmp_path, DATA.repeat()).replay(10**12, "data")


def test_steps_that_the_script_made_itself_are_refused(tmp_path):
    data = iter(DATA)
    saver = its.Saver(tmp_path, {"data": data, "other": iter(DATA), "model": {}}, keep=None)
    next(data), saver.save(3)
    given = dict(saver.loop(data, until=6))
    next(data), saver.save(8)
    assert replayed(saver, given) == given
    for step in 2, 7:
        with pytest.raises(its.Error, match="not made by loop"):
            saver.replay(step, "data")
    with pytest.raises(its.Error, match='source was "data"'):
        saver.replay(5, "other")
    with pytest.raises(its.Error, match="only an Iterator or"):
        saver.replay(5, "model")
    for step, item in (0, "data"), (5, "absent"):
        with pytest.raises(ValueError):
            saver.replay(step, item)


def test_pruned_and_damaged_checkpoints_are_read_past(tmp_path):
    given = run(tmp_path, until=30, keep=3, at={3: lambda data, _: data.skip(4)})
    flip(next(tmp_path.glob("*25-*/rank-0.0")))
    assert replayed(reader(tmp_path), given) == given


@pytest.mark.slow
def test_a_folder_that_a_job_is_writing_and_pruning():
    folder, given = "memory://replay/live", {}
    job = threading.Thread(
        target=lambda: given.update(run(folder, keep=1, every_steps=1, until=60))
    )
    saver, found = reader(folder), {}
    job.start()
    while job.is_alive():
        with contextlib.suppress(ValueError):  # There is no checkpoint yet, or it has been pruned.
            step = max(saver.steps()) + 1
            found[step] = saver.replay(step, "data")
    assert found and found.items() <= given.items()


def test_a_saver_that_has_gone_back_and_skipped_refuses_the_steps_to_come(tmp_path):
    given, data = run(tmp_path, until=20), iter(DATA)
    saver = its.Saver(tmp_path, {"data": data})
    saver.restore(10)
    assert saver.replay(12, "data") == given[12]
    data.skip(2), saver.save(10)
    with pytest.raises(its.Error, match="has not come so far"):
        saver.replay(12, "data")


def test_a_checkpoint_that_a_kill_left_from_an_abandoned_rollback_is_not_believed(tmp_path):
    given = run(tmp_path / "run", until=20)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    data = iter(DATA)
    saver = its.Saver(tmp_path / "copy", {"data": data}, keep=None)
    saver.restore(5), data.skip(3), saver.save(5), list(saver.loop(data, until=8))
    for path in (tmp_path / "copy").glob("*008*"):  # As if the later ones were not removed yet.
        path.rename(tmp_path / "run" / path.name)
    assert replayed(reader(tmp_path / "run"), given) == given


def test_saves_and_scores_in_the_middle_of_a_step(tmp_path):
    at = {
        3: lambda data, saver: (saver.score(1.0), data.skip(2)),
        7: lambda data, saver: (data.skip(1), saver.score(0.5)),
        10: lambda data, saver: (saver.save(10, wait=False), next(data)),
    }
    given = run(tmp_path, at=at, dies_at=13)
    saver = reader(tmp_path)
    assert replayed(saver, given) == given == {step: records(saver, step) for step in given}


def test_a_branch_replays_its_own_steps_and_those_that_led_to_it(tmp_path):
    given, data = run(tmp_path / "a", until=20), iter(DATA)
    saver = its.Saver(tmp_path / "b", {"data": data})
    saver.restore(10, source=tmp_path / "a"), data.skip(4)
    branch = dict(saver.loop(data, every_steps=5, until=18))
    assert branch[11] == given[15]
    assert replayed(reader(tmp_path / "b"), range(1, 19)) == dict([*given.items()][:10]) | branch


@pytest.mark.parametrize("size", [3, 40])
def test_a_changed_state_that_the_script_loads_is_followed_only_from_a_checkpoint(tmp_path, size):
    state = state_after(its.range(1000).shuffle(buffer=size).batch(2).map(as_list), 30)
    at = {7: lambda data, _: data.load_state_dict(state, allow="stages")}
    given, saver = run(tmp_path, at=at, until=14), reader(tmp_path)
    with pytest.raises(its.Error, match="only a checkpoint can give"):
        saver.replay(8, "data")
    assert replayed(saver, [7, 11]) == {7: given[7], 11: given[11]}
    for record, number in zip(records(saver, 11), given[11], strict=True):
        assert record in (number, None)


def test_origins_stay_unknown_where_an_earlier_start_had_another_function(tmp_path):
    def make(divisor):
        return its.range(999).filter(lambda x: x % divisor).shuffle(buffer=50)

    run(tmp_path, make(2), until=5)
    given = run(tmp_path, make(3), until=10)
    for step, number in given.items():
        assert records(reader(tmp_path, make(3)), step) in ([number], [None])


def test_nothing_is_written_to_a_cache_and_no_worker_is_started(tmp_path):
    threads = set()

    def note_thread(x):
        threads.add(threading.get_ident())
        return x

    pipeline = its.range(500).map(note_thread, workers=2).cache(tmp_path / "cache").prefetch(2)
    data = iter(pipeline)
    given = dict(its.Saver(tmp_path / "run", {"data": data}).loop(data, every_steps=9, until=20))
    data.close(), shutil.rmtree(tmp_path / "cache", ignore_errors=True), threads.clear()
    before, saver = files(tmp_path), reader(tmp_path / "run", pipeline)
    assert replayed(saver, given) == given and records(saver, 12) == [11]
    assert files(tmp_path) == before and threads == {threading.get_ident()}


@pytest.mark.slow
@pytest.mark.parametrize("save", ["contents", "replay"])
def test_hosted_lanes_with_a_mix_a_buffer_and_best_fit_packing(tmp_path, save):
    def lane(i):
        sources = {name: its.range(900).shard(2 * i + k, 8) for k, name in enumerate("ab")}
        kept = its.mix(sources).filter(lambda x: x % 5).shuffle(buffer=9, save=save)
        return kept.map(lambda x: np.full(1 + x % 6, x)).pack(12, split=False, lookahead=6)

    def make(rank, world_size):
        return its.lanes(lane, 4, rank=rank, world_size=world_size, workers=2, executor="thread")

    options = {"wrap": its.Loader, "until": 8, "every_steps": 3, "accumulate": 2}
    given = on_ranks(2, lambda group: run(tmp_path, make(group.rank, 2), group=group, **options))
    saver = reader(tmp_path, make(0, 1), its.Loader)
    for step, rows in given[1].items():
        assert plain(saver.replay(step, "data", rank=1)) == plain(rows)
        numbers = dict.fromkeys(x for row in rows for x in row["tokens"].tolist() if x)
        assert records(saver, step, rank=1) == list(numbers)


@pytest.mark.slow
def test_a_rank_does_not_answer_for_another_whose_pipeline_may_differ_unseen(tmp_path):
    def job(group):
        data = iter(its.range(9).map(lambda x: (group.rank, x)))
        saver = its.Saver(tmp_path, {"data": data}, group=group)
        given = dict(saver.loop(data, every_steps=2))
        with pytest.raises(its.Error, match="Ask on that rank"):
            saver.replay(7, "data", rank=1 - group.rank)
        return saver.replay(7, "data") == given[7]

    assert on_ranks(2, job) == [True, True]


def torch_loader():
    pytest.importorskip("torch")
    return importlib.import_module("iterstate.integrations.torch").DataLoader(list(range(9)))


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("Switch", lambda: its.Switch({"a": its.range(9)})),
        ("Ledger", lambda: its.Ledger(iter(its.range(9)))),
        pytest.param("DataLoader", torch_loader, marks=pytest.mark.slow),
    ],
)
def test_other_sources_are_refused_by_name(tmp_path, kind, make):
    source = make()
    saver = its.Saver(tmp_path, {"data": source})
    list(saver.loop(source, every_steps=2, until=5))
    for ask in saver.replay, saver.origins:
        with pytest.raises(its.Error, match=f'"data" is a {kind}'):
            ask(3, "data")
    with pytest.raises(its.Error, match="not made by loop"):
        reader(tmp_path, its.range(9)).replay(3, "data")


def lanes(rank, world_size):
    def lane(i):
        return its.range(i * 1000, i * 1000 + 999).shuffle(buffer=5).filter(lambda x: x % 7)

    return its.lanes(lane, 4, rank=rank, world_size=world_size).batch(2).map(as_list)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed",
    [
        *range(4),
        *(pytest.param(n, marks=[pytest.mark.slow, pytest.mark.soak]) for n in range(4, 60)),
    ],
)
def test_with_skips_rollbacks_and_resizes_each_answer_is_right_or_an_error(tmp_path, seed):
    rng, given, answers = random.Random(seed), {}, 0

    def job(group, back_to, length, skips):
        data, steps = iter(lanes(group.rank, group.world_size)), {}
        with its.Saver(tmp_path, {"data": data}, keep=None, group=group) as saver:
            saver.restore(back_to)
            loop = saver.loop(data, every_steps=4, accumulate=lambda step: 1 + step // 15)
            for number, (step, given) in zip(range(length), loop, strict=False):
                steps[step] = given
                data.skip(skips.get(number, 0))
        return steps

    saver = reader(tmp_path, lanes(0, 1))
    for _ in range(5):
        back_to = rng.choice(saver.steps()) if saver.steps() and rng.random() < 0.3 else None
        plan = back_to, rng.randint(2, 11), {rng.randrange(12): rng.randint(1, 3)}
        ranks = on_ranks(rng.choice([1, 2, 2, 4]), lambda group, plan=plan: job(group, *plan))
        latest = {step: [own[step] for own in ranks] for step in ranks[0]}
        truth = {step: x for step, x in given.items() if step < min(latest)} | latest
        if (saver.steps() and back_to is None) or any(step % 4 == 0 for step in [*latest][:-1]):
            given = truth  # Else the next run goes on from the steps that this one had left.
        for step, elements in truth.items():
            rank = rng.randrange(len(elements))
            try:
                found = saver.replay(step, "data", rank=rank)
                traced = records(saver, step, rank=rank)
            except its.Error as error:  # Only a step that no checkpoint has passed may be refused.
                assert step > max(saver.steps(), default=0) or "has gone back" in str(error)
                continue
            answers += 1
            numbers = [x % 1000 for batch in elements[rank] for x in batch]
            assert found == elements[rank], (step, rank)
            assert traced == numbers or (None in traced and set(traced) <= {None, *numbers})
    assert answers
