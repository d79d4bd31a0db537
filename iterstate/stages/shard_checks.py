"""Whether the shards of one stream still divide it after a change upstream.

Shards that meet a change at different places would overlap from then on. So each looks at where the
others stood, in the states of all ranks.
"""

from collections.abc import Iterable
from typing import Any

from ..engine import Edit, Node, Recipe, RestoreRules, SavedStage
from ..engine.history import Passes
from ..engine.saved import to_saved
from ..errors import MismatchError


class Siblings:
    """The known shards of the stream that one shard divides.

    Attributes:
        shards: Each saved shard, with its epoch and the passes of the repeats downstream. There are
            none if `reshard` made the saved state, and then that has checked them.
    """

    def __init__(self, node: Node, saved: SavedStage, rules: RestoreRules) -> None:
        self.node, self.saved, self.rules = node, saved, rules
        self.count: int = node.recipe.settings["count"]
        epochs = [state["epoch"] for state in rules.past.states()] if rules.past else []
        ranks = zip(rules.all_ranks(), epochs, strict=False)
        found = [pair for tree, epoch in ranks for pair in _shards_in(tree, (epoch,))]
        outline = repr(saved.inputs[0].outline())
        self.shards = [
            (shard, passes)
            for shard, passes in (found if any(shard is saved for shard, _ in found) else ())
            if shard.settings["count"] == self.count and repr(shard.inputs[0].outline()) == outline
        ]

    def check_shift(self, edit: Edit) -> None:
        if not self.stood_together(exactly=True):
            name = self.rules.name(self.node.recipe)
            raise MismatchError(
                f"{edit.text}. That shifts the elements that {name} deals "
                "out, so shards that stood at different places would overlap. Put it back to "
                "resume, and make the change after the shard. If they all stood at one place, show "
                "that by loading all ranks' states, with its.merge_states or a Saver's group"
            )

    def check_changed_data(self) -> None:
        saved, recipe, outcome = self.saved, self.node.recipe, self.rules.outcome
        present = to_saved(self.node.inputs[0].snapshot())
        if recipe.indexed and _listed(saved) == _listed(present):
            return  # It deals out the same paths, whatever those files now hold.
        moved = outcome.shifted_sources > 0 or _leading_parts(saved) != _leading_parts(present)
        stages = list(recipe.inputs[0].walk(every_lane=True))
        if not all(map(_holds_nothing, stages)):
            moved |= len({passes for _, passes in self.shards}) > 1
            moved |= any(_has_begun(shard) for shard, _ in self.shards)
        # One that has seen the end stands inside a round. `phase` checks that if all are known.
        is_cut_short = saved.inputs[0].position % self.count and len(self.shards) < self.count
        is_divided = any(stage.role.shuffles for stage in stages) and not self.keep_one_order()
        needs_check = moved or is_divided or is_cut_short or _passes(saved.walk())
        subject = f"{outcome.warnings[0]}. {self.rules.name(recipe).capitalize()}"
        if needs_check and not self.stood_together(exactly=moved):
            raise MismatchError(
                f"{subject} can accept that only "
                "if all shards stood at one place, or they would overlap from then on. Put it back "
                "to resume, and make the change at a later checkpoint. If they did, show that by "
                "loading all ranks' states, with its.merge_states or a Saver that has a group"
            )
        first = min((passes for _, passes in self.shards), default=())
        under_way = [one for one, passes in self.shards if passes == first or _has_begun(one)]
        if len({self.phase(one.inputs[0]) for one in under_way}) > 1:
            raise MismatchError(
                f"{subject} cannot accept that "
                "while only some shards have begun their shuffle or reached the end, as they would "
                "overlap. Put it back to resume, and make the change at a later checkpoint"
            )

    def check_changed_blocks(self) -> None:
        """The same for shards of whole blocks, whose edges must not move once any has begun."""
        saved, recipe = self.saved, self.node.recipe
        present = to_saved(self.node.inputs[0].snapshot())
        if recipe.inputs[0].indexed and _listed(saved) == _listed(present):
            return
        if any(map(_has_begun, [saved, *(shard for shard, _ in self.shards)])):
            raise MismatchError(
                f"{self.rules.outcome.warnings[0]}. {self.rules.name(recipe).capitalize()} has "
                "begun to deal out the blocks of the old data, so the shards would overlap. Put it "
                "back to resume, and change it where an epoch begins. Whole files can be added or "
                "removed at any time"
            )
        if self.count > 1:
            self.check_changed_data()

    def stood_together(self, exactly: bool) -> bool:
        """Whether all shards stood in one pass of their repeats, or `exactly` at one position."""
        places, indices = set(), set()
        for shard, passes in self.shards:
            (stream,) = shard.inputs
            position = stream.position if exactly else stream.position > 0
            places.add((position, passes, _passes(stream.walk())))
            indices.add(shard.settings["index"])
        return not places or (len(places) == 1 and len(indices) == self.count)

    def keep_one_order(self) -> bool:
        """Whether in each pass all shards will shuffle data that has grown in the same way.

        A pass that has begun keeps its old order, so the next pass has to be the same for all. A
        shard that does not know where the others stood has to be at the edge of a pass itself.
        """
        shards = self.shards
        if len({shard.settings["index"] for shard, _ in shards}) < self.count:
            return all(_left_to_shuffle(one) < self.count for one, _ in shards if _has_begun(one))
        return len({(*passes[:-1], passes[-1] + _has_begun(one)) for one, passes in shards}) == 1

    def phase(self, stream: SavedStage) -> tuple[Any, ...]:
        """What the shards must have in common to go on dividing a stream that has grown.

        A shard that has reached the end stands inside a round. A shuffle that has begun keeps its
        old order, and one that has not takes the new.
        """
        begun = [stage.position > 0 for stage in stream.walk() if stage.role.shuffles]
        return stream.position % self.count, *begun


def _holds_nothing(recipe: Recipe) -> bool:
    """Whether a stage gives the same elements in the same order up to its upstream's end.

    One that holds or groups elements gives others once it has seen that end, or opened a file.
    """
    plan = recipe.plan
    return recipe.role.is_stateless or not recipe.inputs or plan.passes_holes or plan.speed_only


def _listed(tree: SavedStage) -> list[Any]:
    """The data of the sources, and for those that give paths, only the names."""
    sources = (stage for stage in tree.walk() if not stage.inputs)
    return [one.data["_names"] if one.role.gives_paths else one.data for one in sources]


def _has_begun(shard: SavedStage) -> bool:
    return any(stage.position for stage in shard.walk())


def _left_to_shuffle(shard: SavedStage) -> int:
    """How many elements the full shuffles before a shard have yet to give."""
    lengths = ((stage.role.order_length, stage.position) for stage in shard.walk())
    return sum(length - position for length, position in lengths if length is not None)


def _passes(stages: Iterable[SavedStage]) -> Passes:
    return tuple(one.role.pass_number for one in stages if one.role.pass_count != 1)


def _shards_in(saved: SavedStage, passes: Passes) -> list[tuple[SavedStage, Passes]]:
    """Each shard of a saved pipeline, with `passes` and then those of the repeats downstream."""
    inner_passes = (*passes, *_passes([saved]))
    found = [pair for inner in saved.inputs for pair in _shards_in(inner, inner_passes)]
    return found + [(saved, passes)] * saved.role.is_shard


def _leading_parts(tree: SavedStage) -> str:
    """The parts whose change moves later elements: any mix, and a concat's inputs but its last."""
    parts = [inner for s in tree.walk() if s.role.concatenates for inner in s.inputs[:-1]]
    return repr([s.outline() for s in parts + [s for s in tree.walk() if s.role.mixes]])
