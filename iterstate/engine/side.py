"""Running a pipeline on the side of a live one, as `Saver.replay` and `Saver.origins` do.

It has the usual stream and states, but starts no threads or workers, and writes to no cache.
"""

from __future__ import annotations

from typing import Any, ClassVar, TypeVar

from .blocks import Block, Offsets
from .context import Context
from .iterator import Iterator
from .node import Node
from .recipe import Plan, Recipe, keyed, make_recipe
from .stage import Stage
from .tracers import Selected

T = TypeVar("T", covariant=True)


class SideNode(Node):
    """Runs the stand-in for its stage. The pipelines that the stage opens get such nodes too."""

    is_passing = True  # Whether nobody wants the origins of the elements that are being read.

    def __init__(
        self, recipe: Recipe, context: Context, lazy: bool = False, meter: Any = None
    ) -> None:
        super().__init__(_stand_in(recipe), context, lazy, meter)


class SideIterator(Iterator[T]):
    """An iterator whose stages all run in nodes of `_node_class`."""

    _node_class: ClassVar[type[SideNode]] = SideNode

    def __init__(self, recipe: Recipe, epoch: int = 0) -> None:
        root = make_recipe(_Root, _without_reading_ahead(recipe), self._node_class)
        super().__init__(root, epoch)


class _Direct(Stage):
    """Runs in place of a stage that does nothing but read ahead."""

    one_to_one, tracer = True, Selected

    def read(self, n: int) -> Block:
        return self.upstream.read(n)  # type: ignore[no-any-return]

    def read_selected(self, n: int, offsets: Offsets) -> tuple[Block, int]:
        return self.upstream.read_selected(n, offsets)  # type: ignore[no-any-return]


class _Root(_Direct):
    """The last stage, which has no state. It builds its upstream again, from side nodes."""

    @classmethod
    def plan(cls, upstream: Recipe, node_class: type[SideNode]) -> Plan:
        return Plan("replay", speed_only=True)

    def __init__(self, upstream: Node, node_class: type[SideNode]) -> None:
        self.node.close_input(upstream)
        self.upstream = node_class(self.node.recipe.inputs[0], self.node.context)
        self.node.inputs.append(self.upstream)


def _stand_in(recipe: Recipe) -> Recipe:
    """Return the recipe with a last stage that gives the same stream without side effects."""
    if recipe.plan.speed_only and recipe.plan.reads_ahead:
        recipe = recipe._replace(stage=_Direct, args=(), kwargs={})
    return recipe.stage.for_tracing(recipe)  # type: ignore[no-any-return]


def _without_reading_ahead(recipe: Recipe) -> Recipe:
    """Return the recipe with no stage that reads ahead, so that `skip` keeps the running stages."""
    inputs = {key: _without_reading_ahead(one) for key, one in keyed(recipe.upstream).items()}
    upstream = [*inputs.values()] if type(recipe.upstream) is list else inputs.get(None, inputs)
    recipe = _stand_in(recipe)._replace(upstream=upstream or None, inputs=(*inputs.values(),))
    return recipe._replace(plan=recipe.plan._replace(reads_ahead=False))
