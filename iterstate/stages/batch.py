"""Consecutive elements, stacked."""

from collections.abc import Callable, Sequence
from typing import Any

from .. import args
from ..engine.blocks import Rows
from ..engine.recipe import ENDLESS, Node
from ..engine.stage import Block, Builtin, Unary
from .collate import check_pad, stack


def plan(
    upstream: Node, size: int, drop_remainder: bool, pad: Any, collate: Callable[..., Any] | None
) -> Node:
    size = args.whole("size", size, 1)
    if collate is not None and pad is not None:
        raise ValueError("pad has no effect with your own collate. Give one of them")
    settings = {"size": size, "drop_remainder": bool(drop_remainder)}
    node = Node("batch", Batch, (upstream,), settings, collating(pad, collate))
    node.resizable, node.passive, node.reshards = ("size",), True, True
    node.length = upstream.length
    if upstream.length not in (None, ENDLESS):
        node.length = _batches(upstream.length, size, drop_remainder)
    return node


def collating(pad: Any, collate: Callable[..., Any] | None) -> dict[str, Any]:
    """The options that `collated` reads."""
    if collate is not None:
        return {"collate": args.function("collate", collate)}
    return {} if pad is None else {"pad": check_pad(pad)}


def collated(stage: Builtin, block: Block, position: int) -> Any:
    options = stage.node.options
    try:
        if "collate" in options:
            return options["collate"](list(block))
        return block.stacked() if type(block) is Rows else stack(block, options.get("pad"))
    except Exception as error:
        raise stage.blame(error, position)


def _batches(count: int, size: int, drop_remainder: bool) -> int:
    return count // size if drop_remainder else -(-count // size)


class Batch(Unary):
    def setup(self) -> None:
        self.size, self.drop_remainder = self.node.settings.values()

    def produce(self, n: int) -> Block:
        out: list[Any] = []
        while len(out) < n:
            block = self.upstream.read(self.size)
            count = len(block)
            if count == self.size or (count and not self.drop_remainder):
                out.append(collated(self, block, self.position + len(out)))
            if count < self.size:
                break
        return out

    def pick(self, n: int, wanted: Sequence[int] = ()) -> tuple[Block, int]:
        size = self.size
        offsets = [offset for i in wanted for offset in range(i * size, (i + 1) * size)]
        block, count = self.upstream.pick(n * size, offsets)
        passed = _batches(count, size, self.drop_remainder)
        out = [
            collated(self, block[k * size : (k + 1) * size], self.position + i)
            for k, i in enumerate(wanted)
            if i < passed
        ]
        self.position += passed
        return out, passed
