"""`allow` through the saver, and what checkpoints record of the changes that it accepted."""

import warnings

import pytest

import iterstate as its
from iterstate.checkpoint.records.history import History

from ...support import on_ranks
from ..helpers import history

pytestmark = pytest.mark.filterwarnings("ignore:restored although")


def outline(folder):
    return [(event["step"], event["kind"], event["item"]) for event in history(folder)]


def run(folder, pipeline, until, dies_at=None, group=None, **options):
    data, seen = iter(pipeline), []
    saver = its.Saver(folder, {"data": data, "model": {}}, keep=1, group=group, replicated="model")
    with saver:
        for step, element in saver.loop(data, every_steps=2, until=until, **options):
            if step == dies_at:
                break
            seen.append(element)
    return seen


def test_a_script_that_keeps_its_allow_records_the_change_once_whenever_it_dies(tmp_path):
    run(tmp_path, its.range(50), 2)
    changed = its.range(50).map(str)
    with pytest.raises(its.MismatchError, match='allow={"stages"}'):
        run(tmp_path, changed, 9)
    for dies_at, seen in (4, ["2"]), (5, ["2", "3"]):  # Before its first save, and after it.
        with pytest.warns(UserWarning, match="restored although") as caught:
            assert run(tmp_path, changed, 9, dies_at, allow={"stages"}) == seen
    with warnings.catch_warnings(action="error"):
        assert run(tmp_path, changed, 9, allow={"stages"}) == list("45678")
    assert outline(tmp_path) == [(2, "change", "data")]
    assert str(caught[0].message) == f"restored although {history(tmp_path)[0]['text']}"


def test_loop_checks_its_allow_also_after_a_restore(tmp_path):
    data = iter(its.range(5))
    saver = its.Saver(tmp_path, {"data": data})
    saver.restore()
    with pytest.raises(ValueError, match="allow has"):
        saver.loop(data, allow={"stage"})


def test_a_branch_inherits_the_history_and_adds_to_it(tmp_path):
    run(tmp_path / "a", its.range(50), 2)
    run(tmp_path / "a", its.range(60), 4, allow="data")
    data = iter(its.range(70))
    saver = its.Saver(tmp_path / "b", {"data": data, "model": {}})
    saver.restore(4, source=tmp_path / "a", allow="data", only=["data"])
    assert list(saver.loop(data, until=5)) == [(5, 4)]
    assert outline(tmp_path / "b") == [
        (2, "change", "data"),
        (4, "branch", None),
        (4, "left out", "model"),
        (4, "change", "data"),
    ]
    events = history(tmp_path / "b")
    assert [event["number"] for event in events] == [1, 2, 3, 4]
    assert events[1]["source"] == str(tmp_path / "a")


def test_a_rollback_drops_what_happened_after_its_checkpoint(tmp_path):
    its.Saver(tmp_path, {"data": iter(its.range(5))}).save(1)
    saver = its.Saver(tmp_path, {"data": iter(its.range(6))})
    saver.restore(allow="data"), saver.save(2)
    saver = its.Saver(tmp_path, {"data": iter(its.range(5))})
    saver.restore(1), saver.save(2)
    assert history(tmp_path) == []


def test_items_that_are_restored_by_separate_calls_are_not_left_out(tmp_path):
    run(tmp_path, its.range(50), 2)
    for until, more in (2, []), (4, [(2, "left out", "data")]):
        data = iter(its.range(60))
        saver = its.Saver(tmp_path, {"data": data, "model": {}})
        saver.restore(only=["data"], allow="data")
        for _ in saver.loop(data, until=until):
            break
        saver.restore(only=["model"]), saver.save(2)
        assert outline(tmp_path) == [(2, "change", "data"), *more]


def test_the_changes_of_a_switch_s_pipelines_are_recorded(tmp_path):
    its.Saver(tmp_path, {"data": its.Switch({"train": its.range(5)})}).save(1)
    saver = its.Saver(tmp_path, {"data": its.Switch({"train": its.range(6)})})
    saver.restore(allow="data"), saver.save(2)
    assert outline(tmp_path) == [(1, "change", "data")]


def test_a_change_is_recorded_if_a_switch_gets_its_pipeline_after_the_restore(tmp_path):
    for step, size in (1, 7), (2, 8):
        switch = its.Switch({"train": its.range(5)})
        saver = its.Saver(tmp_path, {"data": switch})
        saver.restore(allow="data"), switch.add("late", its.range(size)), saver.save(step)
    assert outline(tmp_path) == [(1, "change", "data")]


def test_all_ranks_and_lanes_make_one_entry_and_a_new_world_size_another(tmp_path):
    def job(group, size, until):
        options = {"rank": group.rank, "world_size": group.world_size}
        lanes = its.lanes(lambda lane: its.range(size), 64, **options)
        return run(tmp_path, lanes, until, group=group, allow="data")

    on_ranks(2, lambda group: job(group, 50, 32))
    on_ranks(4, lambda group: job(group, 60, 34))
    resized, change = history(tmp_path)
    assert (resized["kind"], resized["before"], resized["after"]) == ("world size", 2, 4)
    assert (change["step"], change["kind"]) == (32, "change")


def test_a_change_on_another_rank_alone_is_recorded(tmp_path):
    on_ranks(2, lambda group: run(tmp_path, its.range(group.rank, 9), 2, group=group))
    on_ranks(2, lambda g: run(tmp_path, its.range(g.rank, 9 + g.rank), 4, group=g, allow="data"))
    assert outline(tmp_path) == [(2, "change", "data")]


def test_the_table_of_a_refusal_reaches_every_rank(tmp_path):
    def changed(group):
        return run(
            tmp_path, its.range(1, 9).map(str) if group.rank else its.range(9), 4, group=group
        )

    on_ranks(2, lambda group: run(tmp_path, its.range(group.rank, 9), 2, group=group))
    other, own = on_ranks(2, changed, errors=True)
    assert "map" in own.comparison and other.comparison == own.comparison
    assert str(own).endswith(f"afresh.\n\n{own.comparison}") and str(other) == f"on rank 1: {own}"


@pytest.mark.slow
def test_the_history_is_bounded_and_says_what_it_omits():
    log, texts = History([], 1), [f'"{n}.txt" {"x" * 9999}' for n in range(50)]
    for log.step in range(30):
        events = log.manifest_fields(None, [{"data": texts}])["history"]
    assert len(events) == 200 and max(len(event["text"]) for event in events) < 700
    assert [event["number"] for event in events] == list(range(431, 631))
    assert (events[0]["kind"], events[0]["step"]) == ("omitted", 20)
    assert events[-1]["text"] == "30 more differences were accepted"


def test_the_history_holds_no_secret_of_a_url():
    url = "https://me:hunter2@example.invalid/a.txt?X-Amz-Signature=hunter2"
    (event,) = History([], 1).manifest_fields(None, [{"data": [f'lacks "{url}"']}])["history"]
    assert event["text"] == 'lacks "https://me@example.invalid/a.txt"'
