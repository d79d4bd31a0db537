"""What a block shuffle and a block shard need of the stages before them, checked when planned."""

from collections.abc import Iterator
from typing import Any

from .. import args
from ..engine import Recipe
from ..engine.edges import ROW_GROUP, Blocks, BlockSize
from ..engine.recipe import ENDLESS


def checked_block(upstream: Recipe, block: Any) -> BlockSize:
    """Check the argument `block`, and that the pipeline has such blocks."""
    if not isinstance(block, str):
        return args.whole("block", block, 1)
    if block != ROW_GROUP:
        raise ValueError(f'block must be a number of elements or "row_group", not {block!r}')
    if upstream.edge_source(ROW_GROUP):
        return ROW_GROUP
    if not any(one.plan.block == ROW_GROUP for one in upstream.walk()):
        raise ValueError(
            'block="row_group" needs read_parquet(..., indexed=True). For other data, give block '
            "a number of elements"
        )
    while upstream.keeps_order or upstream.role.repeats:
        upstream = upstream.inputs[0]
    raise ValueError(
        f'block="row_group" cannot follow {upstream.label}, after which the row groups are not '
        "known. They are kept only by map, enumerate, repeat, a shard of row groups, and a shuffle "
        "of row groups with window=1. Move that stage behind this one, or give block a number"
    )


def edge_chain(upstream: Recipe, block: BlockSize) -> Iterator[Recipe]:
    """Yield the stages through which a shard learns the edges of its blocks, the nearest first."""
    while upstream.edge_source(block):
        yield upstream
        if upstream.role.shuffles or not upstream.inputs:
            return
        upstream = upstream.inputs[0]


def check_none_reads_ahead(upstream: Recipe, block: BlockSize) -> None:
    """Raise for a stage whose upstream is ahead of it, and so cannot say where its block ends."""
    chain = list(edge_chain(upstream, block))
    for stage in (one for one in chain if one.keeps_order and one.plan.reads_ahead):
        source = stage.edge_source(block) or stage
        raise ValueError(
            f"{stage.label}, reads ahead, so it cannot stand between shard(block={block!r}) and "
            f"{source.label}, whose blocks that deals out. Move it behind the shard, where it "
            "also has only this shard's elements to work on"
        )


def can_read_at(recipe: Recipe, block: BlockSize) -> bool:
    """Return whether blocks can be read by position, even if their length differs by epoch."""
    if recipe.indexed:
        return True
    hands_on = recipe.keeps_order and not recipe.plan.reads_ahead
    if not recipe.inputs or not (hands_on or recipe.plan.block == block):
        return False
    return recipe.stage._implements("read_at") and can_read_at(recipe.inputs[0], block)


def blocks_in_a_pass(recipe: Recipe, block: BlockSize) -> int | None:
    """Return the fewest blocks that a pass has, or None if that is not known before it runs."""
    if not (source := recipe.edge_source(block)):
        return None if recipe.length in (None, ENDLESS) else -(-recipe.length // int(block))
    if not source.inputs:
        return known.count if (known := row_groups_of(source)) else None
    found = blocks_in_a_pass(source.inputs[0], block)
    return found and found // (source.plan.shard or (0, 1))[1]


def row_groups_of(source: Recipe) -> Blocks | None:
    """Return the row groups of a source of files that has such."""
    has_them = source.plan.block == ROW_GROUP and source.plan.inventory
    return source.plan.inventory.row_groups if has_them else None


def too_few_blocks(found: int, block: BlockSize, count: int) -> ValueError:
    what, advice = f"blocks of {block} elements", "Give a smaller block"
    if block == ROW_GROUP:
        what, advice = "row groups", "Write smaller row groups, give block a number of rows"
    return ValueError(
        f"there are fewer {what} in a pass than shards: {found} for {count}. {advice}, or use "
        "fewer shards or lanes"
    )
