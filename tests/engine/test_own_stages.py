"""The stages in docs/examples/own_stages.py, and what guards users' stages against mistakes."""

import heapq
import runpy

import pytest

import iterstate as its
from iterstate.engine import Plan
from iterstate.testing import check_resume

from ..support import ROOT, read, restored, state_after, take

EXAMPLE = runpy.run_path(str(ROOT / "docs" / "examples" / "own_stages.py"))
NUMBERS = its.range(8)


@pytest.fixture
def fasta(tmp_path):
    for i in range(2):
        (tmp_path / f"{i}.fa").write_text("".join(f">{i}.{n}\nAC\n{'G' * n}\n" for n in range(9)))
    return tmp_path / "*.fa"


def pipelines(fasta, start):
    numbers = its.range(start, 30)
    return {
        "window": numbers.apply(EXAMPLE["Window"], 3, step=2),
        "drop": numbers.apply(EXAMPLE["RandomDrop"], 0.4),
        "merge": its.combine(EXAMPLE["MergeSorted"], [numbers, its.range(0, 40, 7)]),
        "fasta": EXAMPLE["read_fasta"](fasta),
    }


def test_the_examples_give_the_right_elements(fasta):
    found = {name: read(pipeline) for name, pipeline in pipelines(fasta, 0).items()}
    assert found["window"] == [[i, i + 1, i + 2] for i in range(0, 28, 2)]
    assert 8 < len(found["drop"]) < 28 and found["drop"] == sorted(set(found["drop"]))
    assert found["merge"] == list(heapq.merge(range(30), range(0, 40, 7)))
    assert [record["sequence"] for record in found["fasta"]] == [
        "AC" + "G" * n for n in range(9)
    ] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["window", "drop", "merge", "fasta"])
def test_each_example_resumes_alone_and_in_lanes(fasta, name):
    check_resume(lambda: pipelines(fasta, 0)[name], limit=40, fresh_process=False)
    check_resume(lambda: its.lanes(lambda i: pipelines(fasta, i)[name], 2), limit=40)


class Zip(its.Stage):
    @classmethod
    def plan(cls, upstream):
        return Plan(allows_resizing=True)

    def read(self, n):
        return list(zip(*(node.read(n) for node in self.upstream.values()), strict=False))


def test_a_stage_with_its_own_plan_refuses_inputs_in_another_order():
    state = state_after(its.combine(Zip, {"a": NUMBERS, "b": NUMBERS}), 2)
    with pytest.raises(its.MismatchError, match=r"inputs=\['a', 'b'\]"):
        restored(its.combine(Zip, {"b": NUMBERS, "a": NUMBERS}), state)


def test_skip_never_shifts_one_input_of_a_combined_stage():
    iterator = iter(its.combine(Zip, {"a": NUMBERS.map(lambda x: x // x), "b": NUMBERS}))
    with pytest.raises(ZeroDivisionError, match="move the map after those"):
        iterator.skip(1)


def test_allowing_a_new_batch_size_does_not_allow_a_new_world_size():
    class Pairs(its.Stage):
        plan = classmethod(lambda cls, upstream: Plan(allows_resizing=True))

        def read(self, n):
            return self.upstream.read(2 * n)[::2]

    ranks = [iter(NUMBERS.shard(rank, 2).apply(Pairs)) for rank in range(2)]
    state = its.merge_states([take(rank, 1) and rank.state_dict() for rank in ranks])
    with pytest.raises(its.MismatchError, match="world size"):
        restored(NUMBERS.shard(0, 1).apply(Pairs), state)


def test_a_state_that_is_a_function_is_encoded_before_its_stage_is_closed():
    class Seen(its.Stage):
        def __init__(self, upstream, cls):
            self.upstream, self.seen = upstream, cls()

        def read(self, n):
            self.seen += (block := self.upstream.read(n))
            return block

        def save(self):
            count = len(self.seen)
            return lambda: self.seen[:count]

        def restore(self, state):
            restored_states.append(state)

        def close(self):
            self.seen.clear()

    restored_states, pipeline = [], its.range(3).apply(Seen, cls=list).shuffle(buffer=9)
    restored(pipeline, state_after(pipeline, 2))
    assert restored_states == [[0, 1, 2]]
