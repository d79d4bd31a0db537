"""Where a map's tasks run. A worker holds no state: it runs a job on the inputs that it is sent."""

from typing import Any

from ...core.node import Node, Run
from .pool import Borrowed, Inline, Pool, Threaded


def pool_for(run: Run, node: Node) -> Any:
    """The pool of a map. The same stage of every lane, pass and epoch gets the same one."""
    workers, executor = node.options.get("workers", 0), node.options.get("executor")
    if not workers:
        return Inline()
    if not isinstance(executor, str):
        return Borrowed(executor)
    from .process import Subprocess

    kind = Threaded if executor == "thread" else Subprocess
    return run.pool((executor, workers, node.number), lambda: Pool(kind, workers))
