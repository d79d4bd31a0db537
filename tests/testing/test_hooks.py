"""check_resume compares each optional hook with plain reads, and names the one that is wrong."""

import pytest

import iterstate as its
from iterstate.engine import LazyBlock, Plan
from iterstate.testing import check_resume


class AddPosition(its.Stage):
    """Has every way to read, and all are right. Each subclass gets one wrong."""

    one_to_one = True
    count = 0

    def read(self, n):
        block = [x + i for i, x in enumerate(self.upstream.read(n), self.count)]
        self.count += len(block)
        return block

    def read_at(self, positions):
        pairs = zip(self.upstream.read_at(positions), positions.tolist(), strict=True)
        return list(map(sum, pairs))

    def read_selected(self, n, offsets):
        block, passed = self.upstream.read_selected(n, offsets)
        block = [x + self.count + i for x, i in zip(block, offsets, strict=False)]
        self.count += passed
        return block, passed

    def read_available(self):
        def add(elements):
            for x in elements:
                self.count += 1
                yield x + self.count - 1

        if (inputs := self.upstream.read_available()) is None:
            return None
        start = self.count
        return LazyBlock(inputs, add, save_after=lambda n: (start + n, inputs.save_after(n)))

    def save(self):
        return self.count

    def restore(self, state):
        self.count = state


class Halves(its.Stage):
    one_to_one = True

    def read(self, n):
        return self.upstream.read(2 * n)[::2]


class RoundsDown(Halves):
    one_to_one = False

    @classmethod
    def plan(cls, upstream):
        return Plan(length=upstream.length // 2)


class SortsPositions(AddPosition):
    def read_at(self, positions):
        return sorted(super().read_at(positions))


class MovesInReadAt(AddPosition):
    def read_at(self, positions):
        self.count += 1
        return super().read_at(positions)


class CountsOnlySelected(AddPosition):
    def read_selected(self, n, offsets):
        block, passed = super().read_selected(n, offsets)
        self.count -= passed - len(block)
        return block, passed


class SelectsNothing(AddPosition):
    def read_selected(self, n, offsets):
        return [], super().read_selected(n, offsets)[1]


class PassesAvailableThrough(AddPosition):
    def read_available(self):
        inputs = self.upstream.read_available()
        return LazyBlock(inputs, iter, save_after=lambda n: (self.count, inputs.save_after(n)))


class SavesOneBehind(AddPosition):
    def read_available(self):
        block = super().read_available()
        after = block.save_after
        block.save_after = lambda n: (after(n)[0] - 1, after(n)[1])
        return block


class ClaimsStateless(AddPosition):
    @classmethod
    def plan(cls, upstream):
        return Plan(allows_resharding=True)


class Stateless(its.Stage):
    @classmethod
    def plan(cls, upstream):
        return Plan(allows_resharding=True, length=(upstream.length + 1) // 2)

    read = Halves.read


class Sums(its.Stage):
    def read(self, n):
        return list(map(sum, zip(*(one.read(n) for one in self.upstream), strict=False)))


PLACES = {
    "alone": lambda p: p,
    "under combine": lambda p: its.combine(Sums, [its.range(30), p]),
    "in the second lane": lambda p: its.lanes(lambda lane: p if lane else its.range(5), 2),
    "inside interleave": lambda p: its.range(2).interleave(lambda _: p, cycle=2),
}


def check(pipeline):
    check_resume(lambda: pipeline, limit=30, fresh_process=False)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("stage", "hook"),
    [
        (Halves, "one_to_one"),
        (RoundsDown, "length"),
        (SortsPositions, "read_at"),
        (MovesInReadAt, "read_at"),
        (CountsOnlySelected, "read_selected"),
        (SelectsNothing, "read_selected"),
        (PassesAvailableThrough, "read_available"),
        (SavesOneBehind, "read_available"),
        (ClaimsStateless, "allows_resharding"),
    ],
)
def test_a_wrong_hook_is_named_with_its_stage(stage, hook, place):
    with pytest.raises(AssertionError, match=f"^stage 2, {stage.__name__}, .*has a wrong {hook}:"):
        check(PLACES[place](its.range(15).apply(stage)))


@pytest.mark.slow_except("AddPosition-0-alone")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("length", [0, 15, 30, 1000])
@pytest.mark.parametrize("stage", [AddPosition, Stateless])
def test_right_hooks_pass(stage, length, place):
    check(PLACES[place](its.range(length).apply(stage)))


@pytest.mark.parametrize("follow", [lambda p: p.shuffle(), lambda p: p.shard(1, 3).prefetch(2)])
def test_right_hooks_pass_where_the_pipeline_uses_them(follow):
    check(follow(its.range(40).apply(AddPosition).apply(AddPosition)))


def test_one_to_one_is_checked_behind_an_endless_upstream():
    with pytest.raises(AssertionError, match="one_to_one: the stage gives 15 elements for 30"):
        check(its.range(9).repeat().apply(Halves))


def test_the_hooks_of_a_stage_over_several_inputs_are_checked():
    class PassesFirstOnly(Sums):
        def read_selected(self, n, offsets):
            return self.upstream[0].read_selected(n, offsets)

    with pytest.raises(AssertionError, match="PassesFirstOnly, has a wrong read_selected"):
        check(its.combine(PassesFirstOnly, [its.range(9), its.range(9)]))


def test_a_wrong_hook_is_not_blamed_on_the_stage_after_it():
    with pytest.raises(AssertionError, match="^stage 2, SortsPositions"):
        check(its.range(15).apply(SortsPositions).apply(AddPosition))


def test_a_failing_element_that_the_pipeline_never_reaches_is_no_fault():
    check(its.range(15).map(lambda x: 1 // (9 - x)).apply(AddPosition).take(5))
