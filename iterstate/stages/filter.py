"""The elements that a function accepts."""

from collections.abc import Callable
from typing import Any

from .. import args
from ..engine.recipe import Node
from ..engine.stage import Block, Unary


def plan(upstream: Node, fn: Callable[[Any], Any]) -> Node:
    return Node("filter", Filter, (upstream,), options={"fn": args.function("fn", fn)})


class Filter(Unary):
    def produce(self, n: int) -> Block:
        kept: list[Any] = []
        fn, upstream = self.node.options["fn"], self.upstream
        while asked := n - len(kept):
            position, block = upstream.position, upstream.read(asked)
            try:
                for element in block:
                    if fn(element):
                        kept.append(element)
                    position += 1
            except Exception as error:
                raise self.blame(error, position)
            if len(block) < asked:
                break
        return kept
