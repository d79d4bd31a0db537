"""The elements that a function accepts."""

from collections.abc import Callable
from typing import Any

from ..core import args
from ..core.node import Node
from ..core.stage import Block, Unary


def plan(upstream: Node, fn: Callable[[Any], Any]) -> Node:
    return Node("filter", Filter, (upstream,), options={"fn": args.function("fn", fn)})


class Filter(Unary):
    def produce(self, n: int) -> Block:
        fn, kept = self.node.options["fn"], list[Any]()
        while asked := n - len(kept):
            start = self.upstream.position
            block = self.upstream.read(asked)
            for position, element in enumerate(block, start):
                try:
                    if fn(element):
                        kept.append(element)
                except Exception as error:
                    raise self.blame(error, position)
            if len(block) < asked:
                break
        return kept
